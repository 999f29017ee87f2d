"""Classifying and reading records: text, token ids, labelled token ids, or conversations."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmoe.data.chat import Chat, Example, is_conversation
from jaxmoe.data.chat.conversation import (
    CHAT_KEYS,
    as_messages,
    is_alpaca,
    is_plain_pair,
    without_nulls,
)
from jaxmoe.data.chat.dialects import (
    PREFERENCE_KEYS,
    QUESTION_KEYS,
    has_skip_flag,
    key_advice,
    standard_record,
)
from jaxmoe.data.chat.preferences import is_preference, pair_examples, pair_sides
from jaxmoe.data.config import DATA_VERSION, DataConfig
from jaxmoe.data.documents import Document
from jaxmoe.data.formats import DATA_KEYS, MASK_KEYS, Record
from jaxmoe.data.token_files import check_ids
from jaxmoe.data.vocabulary import Vocabulary
from jaxmoe.errors import UsageError, either

TEXT, IDS, LABELLED, CHAT = "text", "token ids", "token ids with labels", "a conversation"
PAIR = "a preference pair"


def kind_of(
    where: str, record: Record | Iterator[str], config: DataConfig, version: int = DATA_VERSION
) -> str | None:
    """Return a record's kind, or None if null or flagged. Text wins unless `train_on` is set."""
    if not isinstance(record, dict):
        return TEXT
    key = config.text_key
    filled = without_nulls(record)
    is_chat = is_conversation(filled) and (version >= 3 or not is_alpaca(filled))
    if config.named_keys and _has_named_keys(where, record, config):
        asks = any(name in filled for name in config.prompt_key or ())
        return CHAT if asks and config.answer_key in filled else None
    if isinstance(filled.get(key), str) and not (config.train_on and is_chat):
        return None if version >= 3 and has_skip_flag(filled) else TEXT
    if "input_ids" in filled and key not in CHAT_KEYS:
        if version >= 3 and has_skip_flag(filled):
            return None
        return LABELLED if any(name in filled for name in MASK_KEYS) else IDS
    if is_chat:
        return CHAT
    if key in filled:
        raise UsageError(f"{where}: {key!r} is {filled[key]!r:.40}, not a string.")
    nulls = any(name in record and name not in filled for name in (key, *DATA_KEYS))
    if nulls or is_conversation(dict.fromkeys(record, "")):
        return None
    raise UsageError(
        f"{where}: no key {key!r} among {list(record)[:10]!s:.200}. {key_advice(record)}"
    )


def pair_kind_of(where: str, record: Record | Iterator[str], config: DataConfig) -> str | None:
    """Return `PAIR`, or None for a null record. Refuse any other, and say what takes it."""
    if not isinstance(record, dict):
        raise not_pairs(f"{where} holds text")
    filled = without_nulls(record)
    if is_preference(filled):
        if missing := [name for name in config.prompt_key or () if name not in record]:
            raise UsageError(
                f"{where}: no key {missing[0]!r} among {list(record)[:10]!s:.200}. Correct "
                "data.prompt_key."
            )
        return PAIR
    if is_preference(record) or not filled:
        return None
    supervised = is_conversation(filled) or {config.text_key, "input_ids"} & filled.keys()
    asks = not supervised and any(name in filled for name in QUESTION_KEYS)
    raise not_pairs(f"{where} has the keys {list(record)[:10]!s:.200}", prompts=asks)


def not_pairs(found: str, prompts: bool = False) -> UsageError:
    """Build the error for data that DPO cannot use."""
    grpo = " To sample answers and reward them, use objective=grpo." * prompts
    return UsageError(
        f'{found}, but DPO needs records with "chosen" and "rejected". To train on text or '
        f"answers, use --set objective=sft.{grpo}"
    )


def pair_of(
    where: str, record: Record, chat: Chat, config: DataConfig, templated: bool
) -> list[Example]:
    try:
        train_on = config.train_on or "assistant"
        return pair_examples(record, chat, train_on, config.prompt_key or (), templated)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _has_named_keys(where: str, record: Record, config: DataConfig) -> bool:
    """Tell whether `prompt_key` and `answer_key` apply. A mixture's other records may lack both."""
    if not (config.prompt_key and config.answer_key):
        raise UsageError("data.prompt_key and data.answer_key go together. Set both.")
    missing = [name for name in config.named_keys if name not in record]
    if len(missing) == len(config.named_keys) and (config.sources or is_conversation(record)):
        return False
    if missing:
        raise UsageError(
            f"{where}: no key {missing[0]!r} among {list(record)[:10]!s:.200}. Correct "
            "data.prompt_key and data.answer_key."
        )
    return True


def _with_named_keys(record: Record, prompt_keys: tuple[str, ...], answer_key: str) -> Record:
    """Build a prompt and a completion from the named keys. Several prompt keys are joined."""

    def messages(role: str, *keys: str) -> Any:
        values = [record[key] for key in keys if record[key] not in (None, "")]
        if all(isinstance(value, str | int | float) for value in values):
            return [{"role": role, "content": "\n\n".join(map(str, values))}]
        if len(values) > 1 or not isinstance(values[0], list):
            raise UsageError(f"{either(keys)} is neither text nor messages: {values!r:.60}.")
        return values[0]

    # The keys say which answer to train on, so a preference pair's other answer is dropped.
    used = (*prompt_keys, answer_key, *CHAT_KEYS, *PREFERENCE_KEYS)
    others = {key: value for key, value in record.items() if key not in used}
    prompt, completion = messages("user", *prompt_keys), messages("assistant", answer_key)
    return others | {"prompt": prompt, "completion": completion}


def text_of(where: str, record: Record | Iterator[str], key: str) -> Document:
    if not isinstance(record, dict):
        return record
    text = record[key]
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise UsageError(f"{where}: {half[0]!r} is half of a surrogate pair. Fix or remove it.")
    return text


def conversation_of(
    where: str, record: Record, chat: Chat, config: DataConfig, templated: bool
) -> list[Example]:
    """Encode a record. With `templated`, even a prompt of plain text is a user's message."""
    try:
        record = _supervised(record, config)
        if templated and is_plain_pair(record):
            record = record | {"prompt": as_messages(record["prompt"], "user")}
        return chat.examples(record, config.train_on or "assistant")
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def needs_template(kind: str, record: Record, config: DataConfig) -> bool | None:
    """Tell whether a conversation or a pair has more than plain text. None if it is not used."""
    try:
        paired = kind == PAIR
        sides = (
            pair_sides(record, config.prompt_key or ()) if paired else [_supervised(record, config)]
        )
        standard = standard_record(sides[0]) if sides else None
    except UsageError:  # reported with its place when the record is encoded
        return None
    return None if standard is None else not is_plain_pair(standard)


def _supervised(record: Record, config: DataConfig) -> Record:
    if config.prompt_key and config.answer_key in record:
        return _with_named_keys(record, config.prompt_key, config.answer_key)
    return record


def ids_of(where: str, record: Record, vocabulary: Vocabulary, eos_id: int | None) -> Example:
    """Read a record of `input_ids`, without its padding. `labels` align with the ids, unshifted."""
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
        real[end + 1 :] = False  # keep the first EOS or pad token, which ends the document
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
