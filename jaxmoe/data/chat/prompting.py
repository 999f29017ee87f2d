"""Finding the prompt in a record, for training on sampled answers and for `jaxmoe generate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxmoe.data.chat.conversation import (
    CHAT_KEYS,
    Conversation,
    Message,
    objects,
    parsed,
    read_conversation,
)
from jaxmoe.data.chat.dialects import standard_record
from jaxmoe.data.chat.preferences import TEMPLATE_KEYS, Turns, has_template_column, read_turns
from jaxmoe.errors import UsageError

_QUESTION_KEYS = ("question", "problem", "query")
PROMPT_KEYS = ("prompt", *CHAT_KEYS, *_QUESTION_KEYS)
_MEDIA_KEYS = ("image", "images", "audio", "video")  # passed on so that they are refused


def prompt_of(record: Mapping[str, Any], keys: Sequence[str] | None = None) -> Turns | None:
    """Return a record's prompt, which `keys` may name, or None if it has none."""
    if keys:
        return _named_prompt(record, keys)
    prompt, chat = _first(record, ["prompt"]), messages_of(record)
    if isinstance(prompt, list):
        return prompt
    if prompt and chat:  # The string is a copy of the question, without the other turns.
        return (chat[:-1] if is_answered(chat) else chat) or asked(prompt)
    if prompt:
        return asked(prompt) if has_template_column(record) else prompt
    question = _first(record, _QUESTION_KEYS)
    return asked(question) if question and (not chat or is_answered(chat)) else chat


def messages_of(record: Mapping[str, Any]) -> list[Message] | None:
    """Return a record's conversation, which a table may store as JSON."""
    found = (objects(parsed(record.get(key) or [], key) or [], key) for key in CHAT_KEYS)
    return next(filter(None, found), None)


def asked(prompt: Turns) -> list[Message]:
    """Wrap a text as a user's message."""
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]


def conversation_for(prompt: Turns, record: Mapping[str, Any]) -> Conversation:
    """Put a prompt together with its record's system message, tools and template options."""
    # Only these keys: a column such as "label" or "weight" is for the rewards, and is no flag.
    context = {k: v for k, v in record.items() if k.lower() in (*TEMPLATE_KEYS, *_MEDIA_KEYS)}
    return read_conversation(standard_record(context | {"messages": asked(prompt)}) or {})


def is_answered(prompt: Turns) -> bool:
    """Tell whether a prompt ends with the assistant's message."""
    return conversation_for(prompt, {}).messages[-1]["role"] == "assistant"


def _first(record: Mapping[str, Any], keys: Sequence[str]) -> Turns | None:
    found = (read_turns(record[key], key) for key in keys if record.get(key) is not None)
    return next(filter(None, found), None)


def _named_prompt(record: Mapping[str, Any], keys: Sequence[str]) -> list[Message] | None:
    """Return the messages under one key, or else the keys' texts as one user message."""
    if missing := [key for key in keys if key not in record]:
        names = list(record)[:10]
        raise UsageError(f"no key {missing[0]!r} among {names!s:.200}. Correct data.prompt_key.")
    if len(filled := [key for key in keys if record[key] not in (None, "", [])]) == 1:
        return asked(read_turns(record[filled[0]], filled[0]))
    return asked("\n\n".join(str(record[key]) for key in filled)) if filled else None
