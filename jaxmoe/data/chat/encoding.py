"""Encoding a conversation as tokens, with a mask of those that the loss scores."""

import datetime
import functools
import hashlib
import itertools
import json
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, get_args

import numpy as np
import tokenizers
from jaxtyping import Bool, Int, Int32

from jaxmoe.data.chat.answers import AnswerFinder, common_prefix
from jaxmoe.data.chat.conversation import Conversation, is_plain_pair, read_conversation
from jaxmoe.data.chat.dialects import standard_record
from jaxmoe.data.chat.omissions import describe, lost_context, trace
from jaxmoe.data.chat.scoring import ScoredText, TrainOn, scored_answers, scored_texts
from jaxmoe.data.chat.template import Template, find_templates, special_tokens
from jaxmoe.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from jaxmoe.errors import UsageError, check_choice
from jaxmoe.models import Source

WINDOW = 1 << 16  # characters tokenized at once, each of which takes hundreds of bytes
OVERLAP = 64  # tokens at either edge of a window, which the cut may have changed


class Example(NamedTuple):
    """A conversation's tokens, and which of them are targets. The first never is."""

    tokens: Int32[np.ndarray, " length"]
    scored: Bool[np.ndarray, " length"]


class Chat:
    """Turns conversations into the tokens that transformers' `apply_chat_template` gives.

    Args:
        source: The model's tokenizer files, or None for the byte tokenizer.
        eos_id: The token that ends a plain completion. By default, the one that the files name.
        date: The date for templates that print one, such as "2025-01-31". By default, today.

    Examples:
        >>> from jaxmoe.data.chat import Chat
        >>> chat = Chat(None)
        >>> chat.show(chat.encode({"prompt": "2 + 2 =", "completion": " 4"}))
        [('2 + 2 =', False), (' 4\\\\xff', True)]
    """

    _version = 3  # part of the token cache's key: raise it when the tokens or masks change
    _finder_type = AnswerFinder

    def __init__(
        self, source: Source | None, eos_id: int | None = None, *, date: str | None = None
    ) -> None:
        self._source = source or Source()
        self._is_bytes = source is None
        self._eos_id = eos_id
        self._date = date or datetime.date.today().isoformat()
        self._finders: dict[str, AnswerFinder] = {}

    @cached_property
    def identity(self) -> str:
        """Return a hash of all that decides the tokens and masks, except the tokenizer itself."""
        dated = any("strftime_now" in text for text in self._templates.values())
        parts = self._version, self._templates, special_tokens(self._source), dated and self._date
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def end_id(self) -> int | None:
        """Return the id that ends an answer, or None if the template's ending is not one token."""
        end_token = self._finder_for({}).end_token
        return self._tokenizer.token_to_id(end_token)

    @cached_property
    def call_end_id(self) -> int | None:
        """Return the id that ends a tool call, or None if the ending is not one token."""
        return self._tokenizer.token_to_id(self._finder_for({"tools": []}).call_end_token)

    def examples(
        self,
        record: Mapping[str, Any],
        train_on: TrainOn = "assistant",
        *,
        beside: Sequence[Mapping[str, Any]] = (),
    ) -> list[Example]:
        """Return a record's training examples: usually one, and none if nothing is scored.

        `train_on` scores every answer, only the last one, or all tokens. An answer that the
        template shows in full only as the last turn gets an example of its own. `beside` has
        other answers to the same prompt: if one of them reasons, the prompt asks for thinking.
        """
        check_choice("train_on", train_on, get_args(TrainOn))
        if (standard := standard_record(record)) is None:
            return []
        if is_plain_pair(standard):
            return [self._encode_pair(standard, train_on)]
        conversation, finder = self._read(standard)
        others = (self._read(other)[0] for other in map(standard_record, beside) if other)
        texts = scored_texts(finder.thinking.switched_on(conversation, others), finder, train_on)
        return [self._encode_text(text) for text in texts][::-1]

    def encode(self, record: Mapping[str, Any], train_on: TrainOn = "assistant") -> Example:
        """Return a record's one example. Raise if it needs several, which `examples` returns."""
        examples = self.examples(record, train_on)
        if len(examples) == 1:
            return examples[0]
        if examples:
            raise UsageError(
                "The template shows some answers in full only as the last turn, so the record "
                f"takes {len(examples)} examples. Use Chat.examples."
            )
        if (standard := standard_record(record)) is None:
            return Example(np.zeros(0, np.int32), np.zeros(0, bool))
        return self._encode_whole(*self._read(standard), train_on)

    def prompt(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> list[int]:
        """Return the token ids that prompt the model to answer. A string is one user message."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        record = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
        conversation, finder = self._read(standard_record(record) or record)
        render = functools.partial(finder.template.render, prompt=True)
        text = render(conversation.messages, conversation.variables)
        for part in lost_context(trace(conversation, render))[:1]:
            warnings.warn(describe(part), stacklevel=2)
        return self._tokenize(text)[:, 0].tolist()

    def show(self, example: Example) -> list[tuple[str, bool]]:
        """Decode an example into runs of text, each with whether it is scored."""
        pairs = zip(example.tokens.tolist(), example.scored.tolist(), strict=True)
        runs = itertools.groupby(pairs, lambda pair: bool(pair[1]))
        return [(self._decode([token for token, _ in run]), scored) for scored, run in runs]

    def _encode_pair(self, record: Mapping[str, Any], train_on: TrainOn) -> Example:
        prompt, completion = record["prompt"], record["completion"]
        check_text(prompt + completion)
        plain = self._plain_tokenizer
        bos = [plain.bos_id] if plain.bos_id != plain.eos_id else []
        # They are encoded together, as one token may span the end of the prompt.
        alone, joined = self._plain_ids(prompt), self._plain_ids(prompt + completion)
        shared = common_prefix(alone, joined)
        tokens = np.array([*bos, *joined, plain.eos_id], np.int32)
        first = 1 if train_on == "all" else max(len(bos) + shared, 1)
        return Example(tokens, np.arange(len(tokens)) >= first)

    def _plain_ids(self, text: str) -> list[int]:
        return list(text.encode()) if self._is_bytes else self._tokenize(text)[:, 0].tolist()

    def _read(self, record: Mapping[str, Any]) -> tuple[Conversation, AnswerFinder]:
        conversation = read_conversation(record)
        finder = self._finder_for(conversation.variables)
        return finder.converter.convert(conversation), finder

    def _encode_whole(
        self, conversation: Conversation, finder: AnswerFinder, train_on: TrainOn
    ) -> Example:
        """Encode a conversation as one example, scoring each answer as the template shows it."""
        text = finder.render(conversation.messages, conversation.variables)
        if train_on == "all":
            return self._encode_text(ScoredText(text, [(0, len(text))]))
        spans = finder.find(conversation, text)
        numbers = [
            number for number in scored_answers(conversation, "assistant") if number in spans
        ]
        numbers = numbers[-1:] if train_on == "last" else numbers
        return self._encode_text(ScoredText(text, [spans[number] for number in numbers]))

    def _encode_text(self, scored_text: ScoredText) -> Example:
        ids, starts, ends = self._tokenize(scored_text.text).T
        scored = np.zeros(len(ids), bool)
        spans = np.array(scored_text.spans, np.int32).reshape(-1, 2)
        firsts, stops = ends.searchsorted(spans[:, 0], "right"), starts.searchsorted(spans[:, 1])
        for first, stop in zip(firsts, stops, strict=True):
            scored[first:stop] = True
        scored[:1] = False
        return Example(ids.copy(), scored)

    def _finder_for(self, variables: Mapping[str, Any]) -> AnswerFinder:
        name = "tool_use" if "tools" in variables and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise UsageError(
                "The tokenizer has no chat template, which conversations need. Use an instruct "
                "model, or put a chat_template.jinja beside the tokenizer.json in a model's "
                "folder. For a run, first write that folder with `jaxmoe export`, and use it in "
                "the run's place. For a model from scratch, name such a folder with data.tokenizer."
            )
        if name not in self._finders:
            template = Template(self._templates[name], special_tokens(self._source), self._date)
            stops = [token for _, ids in self._source.end_tokens() for token in ids]
            eos_id = self._source.eos_id if self._eos_id is None else self._eos_id
            self._finders[name] = self._finder_type(template, self._tokenizer, stops, eos_id)
        return self._finders[name]

    def _tokenize(self, text: str) -> Int32[np.ndarray, "n 3"]:
        return tokenize(self._tokenizer, text)

    def _decode(self, tokens: list[int]) -> str:
        if self._is_bytes:
            return bytes(tokens).decode(errors="backslashreplace")
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    @cached_property
    def _templates(self) -> dict[str, str]:
        return find_templates(self._source)

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = self._source.tokenizer()
        tokenizer.post_processor = None  # it would trim spaces from the offsets
        return tokenizer

    @cached_property
    def _plain_tokenizer(self) -> Tokenizer:
        return BYTES if self._is_bytes else load_tokenizer(self._source, self._eos_id)


def tokenize(
    tokenizer: tokenizers.Tokenizer, text: str, window: int = WINDOW
) -> Int[np.ndarray, "n 3"]:
    """Return each token's id, start and end. Long text is encoded in windows, to save memory."""
    check_text(text)
    found: list[np.ndarray] = []
    start = done = 0
    while True:
        tokens = _window(tokenizer, text, start, start + window)
        if start < done and done not in tokens[:, 1]:  # no token starts where the last one ended
            start = done
            continue
        tokens = tokens[tokens[:, 1] >= done]
        if start + window >= len(text):
            return np.concatenate([*found, tokens])
        if len(tokens) < 4 * OVERLAP:
            window *= 2
            continue
        start, done = int(tokens[-2 * OVERLAP, 1]), int(tokens[-OVERLAP, 1])
        found.append(tokens[tokens[:, 1] < done])


def check_text(text: str) -> None:
    """Refuse a string with a lone surrogate, which no tokenizer accepts."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"The text holds half of a surrogate pair, {text[error.start]!a}. Remove it."
        ) from None


def _window(
    tokenizer: tokenizers.Tokenizer, text: str, start: int, end: int
) -> Int[np.ndarray, "n 3"]:
    try:
        encoding = tokenizer.encode(text[start:end], add_special_tokens=False)
    except Exception as error:  # The library raises nothing narrower.
        raise UsageError(f"The tokenizer cannot encode the conversation ({error}).") from None
    offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2) + start
    return np.column_stack([np.array(encoding.ids, np.int32), offsets])
