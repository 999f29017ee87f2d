"""Reading prompts for a model to answer, with the other columns of their records."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmoe.data.chat import Chat
from jaxmoe.data.chat.conversation import CHAT_KEYS, Message, is_alpaca, read_conversation
from jaxmoe.data.chat.dialects import PREFERENCE_KEYS, standard_record
from jaxmoe.data.chat.encoding import check_text
from jaxmoe.data.config import DataConfig, as_tuple
from jaxmoe.data.corpus import shuffled
from jaxmoe.data.files import find_files
from jaxmoe.data.holdout import digest_of
from jaxmoe.data.readers import read_records
from jaxmoe.data.splits import of_one_split
from jaxmoe.data.tokenizer import load_tokenizer
from jaxmoe.errors import UsageError
from jaxmoe.models import Source

_QUESTION_KEYS = ("question", "problem", "query")
# Keys that a chat template reads beside the messages, and media, which are refused.
_TEMPLATE_KEYS = ("system", "system_prompt", "tools", "documents", "chat_template_kwargs")
_MEDIA_KEYS = ("image", "images", "audio", "video")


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
        conversation = read_conversation(_as_conversation(value, record))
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
    name, found = ", ".join(paths), find_files(paths, config.exclude, eval_paths)

    def read(files: Sequence[Path]) -> list[Prompt]:
        return _read_files(files, config, tokenizer, room, say) if files else []

    train = read(found.train)
    if eval_paths:
        other = find_files(eval_paths, config.exclude, evaluating=True)
        held = read(other.validation or other.test or other.train)
    else:
        held = read(found.validation if config.holdout else [])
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
    """Tell whether the data's first record is a prompt with no answer to train on."""
    if not config.path or config.answer_key:
        return False
    files = find_files(as_tuple(config.path), config.exclude, as_tuple(config.eval_path)).train
    try:
        for _, record in _records(files, config):
            if _prompt_of(record, config):
                return record.get("completion") is None
    except UsageError:
        pass  # The reader of text and conversations takes it, or says what is wrong.
    return False


def _records(files: Sequence[Path], config: DataConfig) -> Iterator[tuple[str, Any]]:
    for file in files:
        yield from of_one_split(read_records(file, config))


def _read_files(
    files: Sequence[Path],
    config: DataConfig,
    tokenizer: PromptTokenizer,
    room: int | None,
    say: Callable[[str], None],
) -> list[Prompt]:
    prompts, empty, too_long = [], 0, 0
    for where, record in _records(files, config):
        try:
            if not (value := _prompt_of(record, config)):
                empty += 1
                continue
            tokens = tokenizer.encode(value, record)
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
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


def _prompt_of(record: Mapping[str, Any], config: DataConfig) -> str | list[Message] | None:
    """Return a record's prompt, or None if it is empty. Refuse another objective's data."""
    supervised = "which is data for --set objective=sft"
    filled = {key: value for key, value in record.items() if value not in (None, "", [])}
    value: Any
    if config.prompt_key:
        value = _named_prompt(record, config.prompt_key)
    elif key := next((key for key in PREFERENCE_KEYS if key in filled), None):
        raise UsageError(
            f'a record with "{key}" is a preference pair, which is data for --set objective=dpo. '
            "To use only its prompt, name that with data.prompt_key."
        )
    elif "prompt" in filled:
        value = filled["prompt"]
        if isinstance(value, str) and not filled.keys().isdisjoint(_TEMPLATE_KEYS):
            value = _asked(value)
    else:
        chat = next((filled[key] for key in CHAT_KEYS if key in filled), None)
        question = next((filled[key] for key in _QUESTION_KEYS if key in filled), None)
        value = _asked(question) if question and (not chat or _is_answered(chat)) else chat
        if value is None and {"prompt", *CHAT_KEYS, *_QUESTION_KEYS}.isdisjoint(record):
            is_supervised = is_alpaca(record) or {config.text_key, "input_ids"} & filled.keys()
            raise UsageError(
                f'no key "prompt" among {list(record)[:10]!s:.200}'
                + f", {supervised}" * bool(is_supervised)
                + ". Name the prompt's key with data.prompt_key."
            )
    if value and not isinstance(value, str) and _is_answered(value):
        raise UsageError(
            f"the conversation ends with the assistant's answer, {supervised}. A prompt ends with "
            "the message that the model is to answer."
        )
    return value


def _named_prompt(record: Mapping[str, Any], keys: Sequence[str]) -> list[Message] | None:
    """Return the messages under one key, or else the keys' texts as one user message."""
    if missing := [key for key in keys if key not in record]:
        names = list(record)[:10]
        raise UsageError(f"no key {missing[0]!r} among {names!s:.200}. Correct data.prompt_key.")
    values = [record[key] for key in keys if record[key] not in (None, "", [])]
    if len(values) == 1 and isinstance(values[0], list):
        return values[0]
    return _asked("\n\n".join(map(str, values))) if values else None


def _asked(question: Any) -> list[Message]:
    return question if isinstance(question, list) else [{"role": "user", "content": question}]


def _as_conversation(messages: Any, record: Mapping[str, Any]) -> dict[str, Any]:
    # Only these keys: a column such as "label" or "weight" is for the rewards, and is no flag.
    context = {key: record.get(key) for key in (*_TEMPLATE_KEYS, *_MEDIA_KEYS)}
    return standard_record(context | {"messages": messages}) or {"messages": messages}


def _is_answered(messages: Any) -> bool:
    return read_conversation(_as_conversation(messages, {})).messages[-1]["role"] == "assistant"


def _distinct(prompts: Sequence[Prompt]) -> list[Prompt]:
    return list({tuple(prompt.tokens): prompt for prompt in prompts}.values())


def _digest(prompt: Prompt) -> int:
    """Hash a prompt, so that what is held out depends on neither the seed nor the files' order."""
    return digest_of(np.array(prompt.tokens))
