"""Reading prompts for a model to answer, with the other columns of their records."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmoe.data.chat import Chat
from jaxmoe.data.chat.conversation import Message, is_alpaca
from jaxmoe.data.chat.dialects import PREFERENCE_KEYS
from jaxmoe.data.chat.encoding import check_text
from jaxmoe.data.chat.preferences import Turns
from jaxmoe.data.chat.prompting import (
    PROMPT_KEYS,
    asked,
    conversation_for,
    is_answered,
    messages_of,
    prompt_of,
)
from jaxmoe.data.config import DataConfig, as_tuple
from jaxmoe.data.corpus import shuffled
from jaxmoe.data.files import find_files
from jaxmoe.data.formats import DATA_KEYS
from jaxmoe.data.holdout import digest_of
from jaxmoe.data.hub import data_name
from jaxmoe.data.readers import read_records
from jaxmoe.data.records import CHAT, kind_of
from jaxmoe.data.splits import SPLITS, TRAIN, VALIDATION, of_one_split
from jaxmoe.data.tokenizer import load_tokenizer
from jaxmoe.errors import UsageError
from jaxmoe.models import Source


class Found(NamedTuple):
    """A record with its place in a file, and its prompt, which is None if that is empty."""

    where: str
    record: Mapping[str, Any]
    value: Turns | None


class Prompt(NamedTuple):
    """A prompt as plain text or messages, its tokens, and the other columns of its record."""

    value: str | list[Message]
    tokens: list[int]
    columns: dict[str, Any]


class PromptTokenizer:
    """Encodes prompts and decodes answers with a model's tokenizer and chat template."""

    def __init__(self, files: Source, eos_id: int | None, date: str) -> None:
        self.plain, self.chat = load_tokenizer(files, eos_id), Chat(files, eos_id, date=date)
        self._tokenizer = files.tokenizer()
        stated = [token for _, ids in files.end_tokens() for token in ids] if eos_id is None else []
        self._end_ids = {self.plain.eos_id, *stated}

    def encode(self, value: str | list[Message], record: Mapping[str, Any]) -> list[int]:
        """Tokenize text as it is, and messages with the template's generation prompt."""
        if isinstance(value, str):
            check_text(value)
            bos = [self.plain.bos_id] * (self.plain.bos_id != self.plain.eos_id)
            (ids,) = self.plain.encode([value])
            return ids if ids[:1] == bos else bos + ids
        conversation = conversation_for(value, record)
        return self.chat.prompt(conversation.messages, **conversation.variables)

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=not special)

    def end_ids(self, chats: bool) -> list[int]:
        """Return the tokens that end an answer. In `chats`, the template's do too."""
        ends = self._end_ids | ({self.chat.end_id} if chats else set())
        return sorted(token for token in ends if token is not None)


@dataclass(frozen=True)
class Prompts:
    """The prompts to train on and those held out. A step's are a pure function of the step."""

    name: str
    train: list[Prompt]
    held_out: list[Prompt]

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self.train + self.held_out)

    @property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(name for prompt in self for name in prompt.columns))

    @property
    def has_chats(self) -> bool:
        return any(not isinstance(prompt.value, str) for prompt in self)

    @property
    def fingerprint(self) -> str:
        """Return a hash of the tokens and columns, which does not depend on the files' paths."""
        state = hashlib.sha256(str(len(self.train)).encode())
        for _, tokens, columns in self:
            filled = sorted((key, value) for key, value in columns.items() if value is not None)
            state.update(json.dumps([tokens, filled], default=str).encode())
        return state.hexdigest()

    def take(self, start: int, count: int, seed: int) -> list[Prompt]:
        """Return `count` prompts from `start` on, of a stream that is reshuffled each epoch."""
        epochs, index = np.divmod(np.arange(start, start + count), len(self.train))
        for epoch in np.unique(epochs).tolist():
            index[epochs == epoch] = shuffled(index[epochs == epoch], len(self.train), seed, epoch)
        return [self.train[i] for i in index]


def load_prompts(
    config: DataConfig, tokenizer: PromptTokenizer, room: int | None, say: Callable[[str], None]
) -> Prompts:
    """Read and split the prompts of `data.path`, each of at most `room` tokens.

    The held-out ones are `data.eval_path`, or else the validation split, or else a share of all.
    """
    if config.sources or not config.path:
        raise UsageError("Give the prompts with --data, which takes several files; not as sources.")
    paths, eval_paths = as_tuple(config.path), as_tuple(config.eval_path)
    needed = (TRAIN, VALIDATION) if config.holdout and not eval_paths else (TRAIN,)
    name, found = data_name(paths), find_files(paths, config.exclude, eval_paths, fetch=needed)

    held_files = found.validation if config.holdout else []
    if eval_paths:
        other = find_files(eval_paths, config.exclude, evaluating=True, fetch=SPLITS)
        held_files = other.validation or other.test or other.train
    splits = [
        find_prompts(_records(files, config), lambda record: _prompt_of(record, config))
        for files in (found.train, held_files)
    ]
    chats = has_chats(itertools.chain(*splits))
    train, held = (
        _tokenized(files, split, chats, config, tokenizer, room, say) if files else []
        for files, split in zip((found.train, held_files), splits, strict=True)
    )
    count = config.holdout_rows
    reserved = held or sorted(_distinct(train), key=_digest)
    if not held:
        share = max(round(config.holdout * len(reserved)), 1) if config.holdout else 0
        reserved = reserved[: min(share, count, len(reserved) - 1)]
    excluded = {tuple(prompt.tokens) for prompt in reserved}
    kept = [prompt for prompt in train if tuple(prompt.tokens) not in excluded]
    if not kept:
        raise UsageError(f"All of {name} is also in the held-out data. Hold out other prompts.")
    if copies := len(train) - len(kept) - (0 if held else len(reserved)):
        say(f"Left out {copies:,} of the prompts of {name}, which duplicate held-out ones.")
    if found.test and not eval_paths:
        say(f"Skipped the test split of {name}. To measure on it, give it as data.eval_path.")
    return Prompts(name, kept, sorted(reserved, key=_digest)[:count])


def holds_prompts(config: DataConfig) -> bool:
    """Tell whether the data has prompts alone, and nothing that supervised training would read.

    The first record that is not empty decides.
    """
    if not config.path or config.answer_key or config.text_key != DataConfig().text_key:
        return False
    if config.prompt_key:
        return True
    paths, eval_paths = as_tuple(config.path), as_tuple(config.eval_path)
    files = find_files(paths, config.exclude, eval_paths, fetch=[TRAIN]).train
    asks = False
    try:
        for where, record in _records(files, config):
            if _is_supervised(where, record, config):
                return False
            asks = asks or bool(_prompt_of(record, config))
            # A later row may fill a column that is null in this one.
            if asks and {config.text_key, "output", *DATA_KEYS}.isdisjoint(_nulls(record)):
                break
    except UsageError:
        return False  # The reader of text and conversations takes it, or says what is wrong.
    return asks


def find_prompts(
    records: Iterable[tuple[str, Mapping[str, Any]]],
    find: Callable[[Mapping[str, Any]], Turns | None],
) -> list[Found]:
    """Apply `find` to each record, and name the record in any error."""
    found = []
    for where, record in records:
        with naming(where):
            found.append(Found(where, record, find(record)))
    return found


def has_chats(found: Iterable[Found]) -> bool:
    """Tell whether any prompt needs the chat template, in which case all get it."""
    return any(isinstance(each.value, list) for each in found)


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Put a record's place before any error about it."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _nulls(record: Mapping[str, Any]) -> list[str]:
    return [key for key, value in record.items() if value is None]


def _is_supervised(where: str, record: dict[str, Any], config: DataConfig) -> bool:
    """Tell whether supervised training would find tokens to score in a record."""
    try:
        kind = kind_of(where, record, config)
    except UsageError:
        return False
    if kind != CHAT or is_alpaca(record) or record.get("completion") is not None:
        return kind is not None
    return is_answered(messages_of(record) or "")


def _records(files: Sequence[Path], config: DataConfig) -> Iterator[tuple[str, Any]]:
    for file in files:
        yield from of_one_split(read_records(file, config))


def _tokenized(
    files: Sequence[Path],
    found: Sequence[Found],
    chats: bool,
    config: DataConfig,
    tokenizer: PromptTokenizer,
    room: int | None,
    say: Callable[[str], None],
) -> list[Prompt]:
    prompts, empty, too_long = [], 0, 0
    for where, record, value in found:
        if not value:
            empty += 1
            continue
        value = asked(value) if chats else value
        with naming(where):
            tokens = tokenizer.encode(value, record)
        if room is None or len(tokens) <= room:
            columns = {key: cell for key, cell in record.items() if key != "prompt"}
            prompts.append(Prompt(value, tokens, columns))
        elif config.too_long == "drop":
            too_long += 1
        else:
            raise UsageError(
                f"{where}: the prompt has {len(tokens):,} tokens, but only {room:,} fit beside an "
                "answer, and a prompt is never cut. Lower objective.max_completion_length, raise "
                'data.seq_len, or set data.too_long = "drop".'
            )
    names = files[0].name + f" and {len(files) - 1:,} more" * (len(files) > 1)
    left_out = {"empty": empty, f"longer than {room} tokens": too_long}
    notes = "".join(f"; left out {count:,} {why}" for why, count in left_out.items() if count)
    if not prompts:
        raise UsageError(f"There is no prompt in {names}{notes}. Give data that has some.")
    say(f"Read {len(prompts):,} prompt{'s' * (len(prompts) > 1)} from {names}{notes}.")
    return prompts


def _prompt_of(record: Mapping[str, Any], config: DataConfig) -> Turns | None:
    """Return a record's prompt, or None if it is empty. Refuse another objective's data."""
    supervised = "which is data for --set objective=sft"
    filled = {key for key, value in record.items() if value not in (None, "", [])}
    if not config.prompt_key and (key := next((k for k in PREFERENCE_KEYS if k in filled), None)):
        raise UsageError(
            f'a record with "{key}" is a preference pair, which is data for --set objective=dpo. '
            "To use only its prompt, name that with data.prompt_key."
        )
    if not config.prompt_key and record.keys().isdisjoint(PROMPT_KEYS):
        is_supervised = is_alpaca(record) or {config.text_key, "input_ids"} & filled
        raise UsageError(
            f'no key "prompt" among {list(record)[:10]!s:.200}'
            + f", {supervised}" * bool(is_supervised)
            + ". Name the prompt's key with data.prompt_key."
        )
    if (value := prompt_of(record, config.prompt_key)) and is_answered(value):
        raise UsageError(
            f"the conversation ends with the assistant's answer, {supervised}. A prompt ends with "
            "the message that the model is to answer."
        )
    return value


def _distinct(prompts: Sequence[Prompt]) -> list[Prompt]:
    return list({tuple(prompt.tokens): prompt for prompt in prompts}.values())


def _digest(prompt: Prompt) -> int:
    """Hash a prompt, so that what is held out depends on neither the seed nor the files' order."""
    return digest_of(np.array(prompt.tokens))
