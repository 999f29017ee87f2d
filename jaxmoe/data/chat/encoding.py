"""From a record to its tokens, and to the mask of those that the loss scores."""

import datetime
import hashlib
import itertools
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import tokenizers
from jaxtyping import Bool, Int32

from jaxmoe.data.chat.answers import Answers, common_prefix
from jaxmoe.data.chat.records import Conversation, is_plain_pair, parsed, read_conversation
from jaxmoe.data.chat.template import Template, find_templates, special_tokens
from jaxmoe.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from jaxmoe.errors import UsageError, check_choice
from jaxmoe.models import Source

TrainOn = Literal["assistant", "last", "all"]

_VERSION = 1  # of the tokens and masks; raise it when they change, as stores are keyed by it
# A field of the data, and the words of which a template that shows it has at least one.
_OPTIONAL_FIELDS = {
    "tools": ("tools",),
    "tool_calls": ("tool_calls",),
    "reasoning_content": ("reasoning", "thinking"),
}


class Example(NamedTuple):
    """A conversation's tokens, and which of them are targets. The first never is."""

    tokens: Int32[np.ndarray, " length"]
    scored: Bool[np.ndarray, " length"]


class Chat:
    """Turns conversations into the tokens that transformers' `apply_chat_template` gives.

    Args:
        source: The model's tokenizer files. None stands for the tokenizer of bytes.
        eos_id: The token after a plain completion, in place of the one that the files name.
        date: What a template that prints the date is told, as "2025-01-31". By default today's.

    Examples:
        >>> from jaxmoe.data.chat import Chat
        >>> chat = Chat(None)
        >>> chat.show(chat.encode({"prompt": "2 + 2 =", "completion": " 4"}))
        [('2 + 2 =', False), (' 4\\\\xff', True)]
    """

    def __init__(
        self, source: Source | None, eos_id: int | None = None, *, date: str | None = None
    ) -> None:
        self._source = source or Source()
        self._is_bytes = source is None
        self._eos_id = eos_id
        self._date = date or datetime.date.today().isoformat()
        self._answers: dict[str, Answers] = {}
        self._warned: set[str] = set()

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides the tokens and masks, but for the tokenizer itself."""
        dated = any("strftime_now" in text for text in self._templates.values())
        parts = _VERSION, self._templates, special_tokens(self._source), dated and self._date
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def end_id(self) -> int | None:
        """The token with which the template ends an answer, if it is a single one."""
        end_token = self._answers_for({}).end_token
        return self._tokenizer.token_to_id(end_token)

    def encode(self, record: Mapping[str, Any], train_on: TrainOn = "assistant") -> Example:
        """A record's tokens. `train_on` scores every answer, the last one, or all tokens."""
        check_choice("train_on", train_on, get_args(TrainOn))
        if is_plain_pair(record):
            tokens, scored = self._encode_pair(record["prompt"], record["completion"])
        else:
            tokens, scored = self._encode_conversation(read_conversation(record), train_on)
        scored |= train_on == "all"
        scored[:1] = False
        return Example(tokens, scored)

    def prompt(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> list[int]:
        """The tokens after which the model writes its answer. A string is one user's message."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        record = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
        conversation = read_conversation(record)
        answers = self._answers_for(conversation.variables)
        conversation = self._adapt(conversation, answers)
        text = answers.template.render(conversation.messages, conversation.variables, prompt=True)
        return self._tokenize(text).ids

    def show(self, example: Example) -> list[tuple[str, bool]]:
        """An example as runs of text, each with whether it is scored."""
        pairs = zip(example.tokens.tolist(), example.scored.tolist(), strict=True)
        runs = itertools.groupby(pairs, lambda pair: bool(pair[1]))
        return [(self._decode([token for token, _ in run]), scored) for scored, run in runs]

    def _encode_pair(self, prompt: str, completion: str) -> Example:
        _check_text(prompt + completion)
        plain = self._plain_tokenizer
        opening = [plain.bos_id] if plain.bos_id != plain.eos_id else []
        # They are encoded together, as a token may span the joint.
        alone, joined = (list(ids) for ids in plain.encode([prompt, prompt + completion]))
        shared = common_prefix(alone, joined)
        tokens = np.array([*opening, *joined, plain.eos_id], np.int32)
        return Example(tokens, np.arange(len(tokens)) >= len(opening) + shared)

    def _encode_conversation(self, conversation: Conversation, train_on: TrainOn) -> Example:
        answers = self._answers_for(conversation.variables)
        conversation = self._adapt(conversation, answers)
        text = answers.template.render(conversation.messages, conversation.variables)
        encoding = self._tokenize(text)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        scored = np.zeros(len(starts), bool)
        spans = {} if train_on == "all" else answers.find(conversation, text)
        if spans and not answers.end_token:
            self._warn("puts no end token after the last answer, so that answer teaches no stop.")
        numbers = [
            number
            for number in spans
            if number >= conversation.context and conversation.messages[number].get("weight") != 0
        ]
        for number in numbers[-1:] if train_on == "last" else numbers:
            start, end = spans[number]
            scored |= (ends > start) & (starts < end)
        return Example(np.array(encoding.ids, np.int32), scored)

    def _adapt(self, conversation: Conversation, answers: Answers) -> Conversation:
        """Give calls their arguments in a form that the template takes, and say what it drops."""
        fields = set(conversation.variables).union(*conversation.messages)
        for field in sorted(fields.intersection(_OPTIONAL_FIELDS)):
            if not any(word in answers.template.source for word in _OPTIONAL_FIELDS[field]):
                self._warn(f'does not read "{field}", so that part of the data is left out.')
        messages = [
            message | {"tool_calls": [_adapt_call(call, answers) for call in message["tool_calls"]]}
            if "tool_calls" in message
            else message
            for message in conversation.messages
        ]
        return replace(conversation, messages=messages)

    def _warn(self, fault: str) -> None:
        if fault not in self._warned:
            self._warned.add(fault)
            warnings.warn(f"The model's chat template {fault}", stacklevel=2)

    def _answers_for(self, variables: Mapping[str, Any]) -> Answers:
        name = "tool_use" if "tools" in variables and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise UsageError(
                "The tokenizer has no chat template, which conversations need. Use an instruct "
                "model, or put a chat_template.jinja beside the tokenizer.json."
            )
        if name not in self._answers:
            template = Template(self._templates[name], special_tokens(self._source), self._date)
            added = {i: t.content for i, t in self._tokenizer.get_added_tokens_decoder().items()}
            stops = [added[i] for _, ids in self._source.end_tokens() for i in ids if i in added]
            self._answers[name] = Answers(template, added.values(), stops)
        return self._answers[name]

    def _tokenize(self, text: str) -> tokenizers.Encoding:
        _check_text(text)
        try:
            return self._tokenizer.encode(text, add_special_tokens=False)
        except Exception as error:  # The library raises nothing narrower.
            raise UsageError(f"The tokenizer cannot encode the conversation ({error}).") from None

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


def _adapt_call(call: dict[str, Any], answers: Answers) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if not answers.takes_string_arguments:
        arguments = parsed(arguments, "arguments")
    elif not (isinstance(arguments, str) or answers.takes_object_arguments):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": {**call["function"], "arguments": arguments}}


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"The text holds half of a surrogate pair, {text[error.start]!a}. Remove it."
        ) from None
