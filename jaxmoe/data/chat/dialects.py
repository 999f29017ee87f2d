"""Normalising the record formats of other tools into the one that conversation.py parses.

Records that are not supervised text, such as preference pairs or those with images, are refused.
"""

import contextlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from jaxmoe.data.chat.conversation import (
    CHAT_KEYS,
    REASONING_KEYS,
    Message,
    as_messages,
    is_alpaca,
    is_plain_pair,
    objects,
    parsed,
    without_nulls,
)
from jaxmoe.errors import UsageError

# Keys of a message or a record, with the value that says "do not train on this".
FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "loss_scale", "loss_weight"), False),
    **dict.fromkeys(("train", "training", "trainable", "step_loss_mask"), False),
    **dict.fromkeys(("mask", "masked"), True),
}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_SPAN_FLAGS = ("train_detail", "training_detail")
VERDICTS = ("label", "kto_tag")
PREFERENCE_KEYS = ("chosen", "rejected", "rejected_response", "rejected_messages")
_USE_DPO = "To train on the preferences, use jaxmoe train with --set objective=dpo."
_MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_SYSTEM_KEYS = ("system", "system_prompt")

ALPACA_KEYS = ("instruction", "input", "output", "history")
# Common column names, from which `key_advice` suggests settings.
QUESTION_KEYS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
_CONTEXT_KEYS = ("context", "input", "passage")
_ANSWER_KEYS = (
    *("chosen", "response", "solution", "answer"),
    *("output", "completion", "target", "targets"),
)

# Columns that Parquet and Arrow readers must load along with the messages.
EXTRA_KEYS = (
    *("tools", "functions", "documents", "chat_template_kwargs"),
    *(*_SYSTEM_KEYS, *ALPACA_KEYS, *FLAGS, *VERDICTS, *PREFERENCE_KEYS, *_MEDIA),
)


def standard_record(record: Mapping[str, Any]) -> dict[str, Any] | None:
    """Normalise a record. Return None if it is empty, or flagged as not to be trained on."""
    # A spreadsheet's header may say "System" or "Weight".
    record = without_nulls(record)
    record = {k.lower(): v for k, v in record.items() if k.lower() in EXTRA_KEYS} | record
    _refuse_preferences(record)
    _refuse_media(record)
    # A record's "loss" or "mask" may also be a score or a name, which says nothing of training.
    notes = [k for k, v in record.items() if isinstance(v, str | float | int) and _truth(v) is None]
    if _is_excluded({k: v for k, v in record.items() if k == "weight" or k not in notes}):
        return None
    if is_alpaca(record):
        record |= _from_alpaca(record)
    tools = [
        _standard_tool(tool)
        for key in ("tools", "functions")
        for tool in objects(parsed(record.get(key) or [], key) or [], key)
    ]
    options = {key: record.get(key) for key in ("documents", "chat_template_kwargs")}
    options["tools"] = tools
    system = next((_system_text(record[key]) for key in _SYSTEM_KEYS if record.get(key)), "")

    if keys := [key for key in CHAT_KEYS if key in record]:
        key = next((key for key in keys if record[key]), keys[0])
        context, rest = [], _standard_messages(parsed(record[key] or [], key), key)
        if rest and "completion" in record and rest[-1].get("role") == "user":
            context, rest = rest, _messages_in(record, "completion", "assistant")
    elif not {"prompt", "completion"} <= record.keys():
        return record  # which `read_conversation` refuses
    elif is_plain_pair(record) and not (system or _history(record) or any(options.values())):
        return record
    else:
        context, rest = (
            _messages_in(record, "prompt", "user"),
            _messages_in(record, "completion", "assistant"),
        )
        if rest[: len(context)] == context:  # the completion repeats its prompt
            rest = rest[len(context) :]
        context = _history(record) + context
    if not rest:
        return None
    if system:
        (context or rest)[:1] = _with_system(system, (context or rest)[0])
    return options | ({"prompt": context, "completion": rest} if context else {"messages": rest})


def key_advice(names: Collection[str]) -> str:
    """Say how to read records whose keys or columns are `names`, to train or to evaluate."""
    spelled = {name.casefold(): name for name in names}
    question, context, answer = (
        [spelled[key] for key in keys if key in spelled][:1]
        for keys in (QUESTION_KEYS, _CONTEXT_KEYS, _ANSWER_KEYS)
    )
    pairs = "name their keys with data.prompt_key and data.answer_key"
    if question and answer:
        prompt = json.dumps(question[0] if context in ([], question) else question + context)
        pairs = f'set data.prompt_key = {prompt} and data.answer_key = "{answer[0]}"'
    if "chosen" in spelled:
        return (
            f"These are preference pairs, not supervised data. {_USE_DPO} To use the chosen ones "
            f"alone, {pairs}."
        )
    advice = f"For questions and answers, {pairs}. For plain text, name its key with data.text_key."
    sampling = (
        " To sample answers, use jaxmoe generate with --prompts. To also reward them, use jaxmoe "
        "train with --set objective=grpo."
    )
    return advice + sampling * bool(question)


def _refuse_preferences(record: Mapping[str, Any]) -> None:
    """Refuse a record that holds a bad answer, which supervised training would teach."""
    for key in PREFERENCE_KEYS:
        if record.get(key):
            raise UsageError(
                f'A record with "{key}" is a preference pair, not supervised data. {_USE_DPO} '
                "To train on the better answers alone, name their keys, as in data.prompt_key = "
                '"prompt" and data.answer_key = "chosen".'
            )
    for key in VERDICTS:
        if _truth(record.get(key)) is False:
            raise UsageError(
                f'"{key}" is {record[key]!r}, which marks a bad answer, and supervised training '
                "would teach it. Remove such records, or that key if it means something else."
            )


def _refuse_media(table: Mapping[str, Any]) -> None:
    for key in _MEDIA:
        if table.get(key) not in (None, "", "[]", []):
            raise UsageError(
                f'The conversation has "{key}", but only text can be trained on. Remove such '
                "records, or that key if the answers do not depend on it."
            )


def _truth(value: object) -> bool | None:
    """Parse a boolean flag, which CSV gives as a string. Return None for any other value."""
    return _TRUTH.get(str(value).strip().lower())


def has_skip_flag(record: Mapping[str, Any]) -> bool:
    """Tell whether a record of text or ids has a flag that says not to train on it."""
    flags = ((key.lower(), value) for key, value in record.items() if key.lower() in FLAGS)
    return any(_truth(v) == FLAGS[key] for key, v in flags if isinstance(v, str | int | float))


def _is_excluded(table: Mapping[str, Any]) -> bool:
    """Tell whether a message or a conversation is flagged as not to be trained on."""
    flags = {key: _truth(table[key]) for key in FLAGS if table.get(key) is not None}
    for key, flag in flags.items():
        if flag is None:
            raise UsageError(
                f'"{key}" is {table[key]!r:.40}, but an answer is either scored in full or not at '
                "all. Make it true or false, or remove it."
            )
    return any(flag == FLAGS[key] for key, flag in flags.items())


def _from_alpaca(record: Mapping[str, Any]) -> dict[str, Any]:
    question = "\n\n".join(str(record[key]) for key in ("instruction", "input") if record.get(key))
    answer = record["output"]
    last = _turn(question, str(answer) if isinstance(answer, int | float) else answer)
    return {"messages": _history(record) + last}


def _history(record: Mapping[str, Any]) -> list[Message]:
    """Return the earlier turns, which are messages or pairs of a question and its answer."""
    history = parsed(record.get("history") or [], "history")
    if isinstance(history, list) and all(isinstance(t, list) and len(t) == 2 for t in history):
        history = [message for pair in history for message in _turn(*pair)]
    return _standard_messages(history, "history")


def _turn(question: object, answer: object) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _system_text(value: object) -> str:
    content = _standard_message({"content": value})["content"]
    if not isinstance(content, str):
        raise UsageError(f'"system" must be text, not {value!r:.60}.')
    return content


def _with_system(system: str, first: Message) -> list[Message]:
    """Put a record's system prompt before its first message, unless that is the same prompt."""
    if str(first.get("role", first.get("from"))).strip().lower() != "system":
        return [{"role": "system", "content": system}, first]
    if first.get("content") != system:
        raise UsageError('"system" differs from the system message. Keep one of them.')
    return [first]


def _messages_in(record: Mapping[str, Any], key: str, role: str) -> list[Message]:
    return _standard_messages(as_messages(record[key], role), key)


def _standard_messages(value: object, name: str) -> list[Message]:
    return [_standard_message(without_nulls(message)) for message in objects(value, name)]


def _standard_message(message: Message) -> Message:
    _refuse_media(message)
    if key := next((key for key in _SPAN_FLAGS if message.get(key)), None):
        raise UsageError(f'"{key}" scores a part of an answer, which is not supported. Remove it.')
    if _is_excluded(message) or _truth(message.get("label")) is False:
        message["weight"] = 0
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")

    thoughts = [message[key] for key in REASONING_KEYS if message.get(key)]
    if parts := _typed_parts(message.get("content")):
        thoughts += [_part_text(part) for part in parts if part.get("type") in REASONING_KEYS]
        texts = (_part_text(part) for part in parts if part.get("type") not in REASONING_KEYS)
        message["content"] = "".join(texts)
    if not all(isinstance(thought, str) for thought in thoughts):
        raise UsageError(f"An answer's reasoning must be text, not {thoughts!r:.60}.")
    if thoughts:
        message |= dict.fromkeys(REASONING_KEYS, "\n\n".join(dict.fromkeys(thoughts)))
        message.setdefault("content", "")

    if str(message.get("role", message.get("from"))).strip().lower() == "function_call":
        message |= {"role": "assistant", "function_call": message.pop("content", None)}
    calls = []
    for key in ("tool_calls", "function_call"):
        value = parsed(message.pop(key, None) or [], key) or []
        calls += objects([value] if isinstance(value, Mapping) else value, key)
    if calls:
        message["tool_calls"] = [_standard_call(without_nulls(call)) for call in calls]
    # Drop values that are not JSON, such as a table's dates and decimals. No template reads them.
    return {k: v for k, v in message.items() if k in ("content", "tool_calls") or _is_json(v)}


def _typed_parts(content: object) -> list[Message]:
    """Return a content's typed parts, or [] if it is a string or a tool's arbitrary JSON."""
    items = content if isinstance(content, list) else [content]
    parts: list[Any] = [
        {"type": "text", "text": item} if isinstance(item, str) else item for item in items
    ]
    kinds = ("text", "input_text", "output_text", *REASONING_KEYS, *_MEDIA, "input_image")
    typed = all(isinstance(part, Mapping) and part.get("type") in kinds for part in parts)
    return parts if typed and any(isinstance(item, Mapping) for item in items) else []


def _part_text(part: Message) -> str:
    if _is_excluded(part):
        raise UsageError(
            "A part of a message is marked as not to be trained on, but an answer is either scored "
            "in full or not at all. Mark the whole message."
        )
    texts = [part.get(key) for key in ("text", "value", "content", *REASONING_KEYS)]
    text = next((text for text in texts if isinstance(text, str)), None)
    if text is None or part["type"] in (*_MEDIA, "input_image"):
        raise UsageError(f'A message\'s "content" must be text, not {part!r:.60}.')
    return text


def _standard_call(call: Message) -> Message:
    function = parsed(call.get("function", call), "function")
    if not isinstance(function, Mapping):
        return call  # which `read_conversation` refuses
    names = ("arguments", "parameters", "args", "input")
    arguments: Any = next((function[key] for key in names if function.get(key)), {})
    with contextlib.suppress(UsageError):  # some templates take any string
        if isinstance(inner := parsed(arguments, "arguments"), str):
            arguments = inner
    function = {"name": function.get("name"), "arguments": arguments}
    others = {key: value for key, value in call.items() if key not in ("name", *names)}
    return others | {"type": "function", "function": function}


def _standard_tool(tool: Message) -> Message:
    if tool.get("function") is not None or "name" not in tool:
        return tool
    fields = without_nulls(tool).items()
    function = {"parameters" if k == "input_schema" else k: v for k, v in fields if k != "type"}
    return {"type": "function", "function": function}


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return True
