"""What a record holds: text, token ids, token ids with labels, or a conversation."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmoe.data.chat import Chat, Example, is_conversation
from jaxmoe.data.chat.records import CHAT_KEYS
from jaxmoe.data.config import DataConfig
from jaxmoe.data.documents import Document
from jaxmoe.data.readers import DATA_KEYS, MASK_KEYS, Record
from jaxmoe.data.token_files import check_ids
from jaxmoe.data.vocabulary import Vocabulary
from jaxmoe.errors import UsageError

TEXT, IDS, LABELLED, CHAT = "text", "token ids", "token ids with labels", "a conversation"


def kind_of(where: str, record: Record | Iterator[str], config: DataConfig) -> str | None:
    """None for a record whose content is null. Text comes first, unless `train_on` is set."""
    if not isinstance(record, dict):
        return TEXT
    key = config.text_key
    filled = {name: value for name, value in record.items() if value is not None}
    if isinstance(filled.get(key), str) and not (config.train_on and is_conversation(filled)):
        return TEXT
    if "input_ids" in filled and key not in CHAT_KEYS:
        return LABELLED if any(name in filled for name in MASK_KEYS) else IDS
    if is_conversation(filled):
        return CHAT
    if key in filled:
        raise UsageError(f"{where}: {key!r} is {filled[key]!r:.40}, not a string.")
    if any(name in record and name not in filled for name in (key, *DATA_KEYS)):
        return None
    raise UsageError(
        f"{where}: no key {key!r} among {list(record)[:10]!s:.200}. Name the key that holds the "
        "text with data.text_key, or give messages, prompt with completion, or input_ids."
    )


def text_of(where: str, record: Record | Iterator[str], key: str) -> Document:
    if not isinstance(record, dict):
        return record
    text = record[key]
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise UsageError(f"{where}: {half[0]!r} is half of a character. Mend or remove it.")
    return text


def conversation_of(where: str, record: Record, chat: Chat, config: DataConfig) -> Example:
    try:
        return chat.encode(record, config.train_on or "assistant")
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def ids_of(where: str, record: Record, vocabulary: Vocabulary, eos_id: int | None) -> Example:
    """A record of `input_ids`, without its padding. `labels` line up with them, unshifted."""
    ids = _integers(where, record, "input_ids")
    scored, real = np.ones(len(ids), bool), np.ones(len(ids), bool)
    given = [name for name in ("attention_mask", *MASK_KEYS) if record.get(name) is not None]
    for name in given:
        values = _integers(where, record, name)
        if len(values) != len(ids):
            raise UsageError(
                f"{where}: {name} has {len(values):,} entries, but input_ids has {len(ids):,}."
            )
        if name == "attention_mask":
            real = values != 0
        elif name != "labels":
            scored &= values != 0
        elif (wrong := (values >= 0) & (values != ids) & real).any():
            at = int(wrong.argmax())
            raise UsageError(
                f"{where}: label {values[at]} at position {at:,} is not its token, {ids[at]}. "
                "Each label must repeat its token, unshifted, or be -100."
            )
        else:
            scored &= values >= 0
    if "attention_mask" not in given:
        fillers = [token for token in (eos_id, vocabulary.pad_id) if token is not None]
        content = np.flatnonzero(~np.isin(ids, fillers))
        end = content[-1] + 1 if len(content) else 0
        real[end + 1 :] = False  # the first of them ends the document
    check_ids(ids[real], vocabulary, where)
    return Example(ids[real], scored[real])


def _integers(where: str, record: Record, key: str) -> np.ndarray:
    values: Any
    try:
        values = np.asarray(record[key])
    except ValueError:  # lists of uneven lengths
        values = np.asarray(None)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iub"):
        raise UsageError(f"{where}: {key} is {record[key]!r:.40}, not a list of integers.")
    return values.astype(np.int64)
