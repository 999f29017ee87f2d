"""Reading a preference record as two supervised ones, which the same template then renders."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxmoe.data.chat.answers import common_prefix
from jaxmoe.data.chat.conversation import (
    CHAT_KEYS,
    Message,
    as_messages,
    is_plain_pair,
    objects,
    parsed,
    read_conversation,
    without_nulls,
)
from jaxmoe.data.chat.dialects import PREFERENCE_KEYS, QUESTION_KEYS, VERDICTS, standard_record
from jaxmoe.data.chat.encoding import Chat, Example
from jaxmoe.data.chat.scoring import TrainOn
from jaxmoe.errors import UsageError

_JSON_MESSAGES = re.compile(r'\s*(\[\s*)?\{\s*"(role|from|content|value)"\s*:')
_CONSUMED = {"completion", "output", *CHAT_KEYS, *PREFERENCE_KEYS, *QUESTION_KEYS, *VERDICTS}
# The keys that a chat template reads beside the messages.
TEMPLATE_KEYS = (
    *("system", "system_prompt", "tools", "functions"),
    *("documents", "chat_template_kwargs"),
)

Turns = str | list[Message]


def is_preference(names: Collection[str]) -> bool:
    """Tell whether records with these keys hold a better and a worse answer."""
    swift = any(key in names for key in CHAT_KEYS) and any(k in names for k in PREFERENCE_KEYS[2:])
    return swift or ("chosen" in names and "rejected" in names)


def has_template_column(names: Collection[str]) -> bool:
    """Tell whether a record's text needs the template. Empty cells count, so that rows agree."""
    return any(name.lower() in (*TEMPLATE_KEYS, *CHAT_KEYS, "history") for name in names)


def pair_sides(
    record: Mapping[str, Any], prompt_keys: tuple[str, ...] = (), templated: bool = False
) -> list[dict[str, Any]]:
    """Return the chosen and the rejected answer as supervised records, if they share a prompt.

    With `templated`, even a prompt of plain text is a user's message.
    """
    templated, record = templated or has_template_column(record), without_nulls(record)
    text, answers = _prompt_and_answers(record, prompt_keys)
    prompt = as_messages(text, "user") if templated else text
    others = {key: value for key, value in record.items() if key.lower() not in _CONSUMED}
    return [others | {"prompt": prompt, "completion": answer} for answer in answers]


def pair_examples(
    record: Mapping[str, Any],
    chat: Chat,
    train_on: TrainOn,
    prompt_keys: tuple[str, ...] = (),
    templated: bool = False,
) -> list[Example]:
    """Return the chosen and the rejected example, or [] if they are not two answers to a prompt."""
    sides = pair_sides(record, prompt_keys, templated)
    both_ways = zip(sides, reversed(sides), strict=True)
    examples = [chat.examples(side, train_on, beside=[other]) for side, other in both_ways]
    if any(len(each) > 1 for each in examples):
        raise UsageError(
            "An answer has several turns, and the chat template shows some in full only as the "
            'last turn. Set data.train_on = "last".'
        )
    if not (examples and all(examples)):
        return []
    (chosen,), (rejected,) = examples
    if np.array_equal(chosen.tokens, rejected.tokens):
        return []
    if is_plain_pair(standard_record(sides[0]) or {}):
        # If one answer's first token takes in the prompt's end, score the other from there too.
        first = min(chosen.scored.argmax(), rejected.scored.argmax())
        chosen.scored[first:] = rejected.scored[first:] = True
    return [chosen, rejected]


def _prompt_and_answers(
    record: Mapping[str, Any], prompt_keys: tuple[str, ...]
) -> tuple[Turns, list[Turns]]:
    """Separate the prompt from the two answers. There are none if their prompts differ."""
    history = next((read_turns(record[key], key) for key in CHAT_KEYS if record.get(key)), None)
    if "chosen" in record and "rejected" in record:
        answers = [read_turns(record[key], key) for key in ("chosen", "rejected")]
    else:  # ms-swift's form, whose conversation ends in the chosen answer
        key = next(key for key in PREFERENCE_KEYS[2:] if key in record)
        rejected = read_turns(record[key], key)
        history = objects(history or [], "messages")
        answers = [history if _has_question(rejected) else history[-1:], rejected]
    chosen, rejected = answers
    if _has_question(chosen) and _has_question(rejected):
        return _split_conversations(objects(chosen, "chosen"), objects(rejected, "rejected"))
    if _has_question(chosen) or _has_question(rejected):
        if not (chosen and rejected):
            return "", []
        raise UsageError(
            "One of the two answers repeats the prompt, and the other does not. Give both as whole "
            "conversations, or both as answers alone."
        )
    if prompt := _prompt(record, history, prompt_keys):
        return prompt, answers
    if prompt is not None or not (chosen and rejected):
        return "", []
    shared = chosen[: common_prefix(chosen, rejected)]
    if isinstance(shared, str) and (prompt := shared.removesuffix(" ")):
        return prompt, [chosen[len(prompt) :], rejected[len(prompt) :]]
    raise UsageError(
        f'The answers share no prompt, and there is no "prompt" among {list(record)[:10]!s:.200}. '
        "Name its key with data.prompt_key."
    )


def _prompt(
    record: Mapping[str, Any], history: Turns | None, prompt_keys: tuple[str, ...]
) -> Turns | None:
    """Find an explicit prompt. As in supervised data, only "prompt" may be plain text."""
    prompt = read_turns(record["prompt"], "prompt") if "prompt" in record else None
    if not prompt_keys:
        if isinstance(history, list) and not isinstance(prompt, list):
            return history[:-1] if _normalised(history)[-1]["role"] == "assistant" else history
        if prompt is not None:
            return prompt
        prompt_keys = tuple(key for key in QUESTION_KEYS if key in record)
        prompt_keys = ("instruction", "input") if "instruction" in record else prompt_keys[:1]
    parts = [read_turns(record[key], key) for key in prompt_keys if record.get(key)]
    if all(isinstance(part, str) for part in parts):
        question = [{"role": "user", "content": "\n\n".join(map(str, parts))}] if parts else []
        return question if prompt_keys else None
    if len(parts) > 1:
        raise UsageError("Only texts can be joined into a prompt. Name one data.prompt_key.")
    return parts[0]


def _split_conversations(
    chosen: list[Message], rejected: list[Message]
) -> tuple[list[Message], list[Turns]]:
    """Take the messages that two conversations begin with as their prompt."""
    sides = [
        [(m["role"], m.get("content"), m.get("tool_calls"), m.get("thinking")) for m in messages]
        for messages in map(_normalised, (chosen, rejected))
    ]
    for at, (better, worse) in enumerate(zip(*sides, strict=False)):
        if better != worse:
            answered = better[0] == worse[0] == "assistant"
            return chosen[:at], [chosen[at:], rejected[at:]] if answered else []
    return [], []


def read_turns(value: object, name: str) -> Turns:
    """Read text, a message or a list of messages, which a table may store as JSON."""
    if isinstance(value, str) and _JSON_MESSAGES.match(value):
        try:
            decoded = parsed(value, name)
            _normalised(objects([decoded] if isinstance(decoded, Mapping) else decoded, name))
        except UsageError:  # an answer that only looks like a message
            return value
        value = decoded
    if isinstance(value, str | int | float):
        return str(value)
    return objects([value] if isinstance(value, Mapping) else value, name)


def _has_question(turns: Turns) -> bool:
    """Tell whether `turns` is a whole conversation, and not an answer alone."""
    return isinstance(turns, list) and bool(turns) and _normalised(turns)[0]["role"] != "assistant"


def _normalised(messages: list[Message]) -> list[Message]:
    return read_conversation(standard_record({"messages": messages}) or {}).messages
