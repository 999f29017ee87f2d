"""The chat encoding of data versions 1 and 2, kept so that stored runs resume on the same tokens.

Those versions took a record as it came, rendered it once, and scored what the template showed.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxmoe.data.chat.answers import AnswerFinder, CharSpan, any_of, common_prefix
from jaxmoe.data.chat.conversation import Message, is_plain_pair, parsed, read_conversation
from jaxmoe.data.chat.conversion import PROBE, call_message
from jaxmoe.data.chat.encoding import Chat, Example, TrainOn, tokenize
from jaxmoe.models import Source
from jaxmoe.models.hf.assets import TOKENIZER_CONFIG


def legacy_source(source: Source) -> Source:
    """Return a tokenizer's files without the added tokens that only tokenizer_config.json lists."""
    files = dict(source.assets)
    if b"added_tokens_decoder" in files.get(TOKENIZER_CONFIG, b""):
        settings: dict[str, Any] = source.json(TOKENIZER_CONFIG) | {"added_tokens_decoder": {}}
        files[TOKENIZER_CONFIG] = json.dumps(settings).encode()
    return replace(source, assets=tuple(files.items()))


class _LegacyFinder(AnswerFinder):
    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        return self.template.render(messages, variables)

    def convert(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        return message | {
            "tool_calls": [self._convert_call(call) for call in message["tool_calls"]]
        }

    def _convert_call(self, call: Message) -> Message:
        arguments = call["function"].get("arguments") or {}
        if not self._takes_string_arguments:
            arguments = parsed(arguments, "arguments")
        elif not (isinstance(arguments, str) or self._rendered_call):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": {**call["function"], "arguments": arguments}}

    @cached_property
    def end_token(self) -> str:
        token = self._added.search(self._closing)
        return token[0] if token else self._closing.strip()

    @cached_property
    def call_end_token(self) -> str:
        return self.end_token

    @cached_property
    def _takes_string_arguments(self) -> bool:
        return '{"a":1}' in self.converter.render(call_message('{"a":1}', "", PROBE))

    @cached_property
    def _rendered_call(self) -> str:
        return self.converter.render(call_message({"a": 1}, "", PROBE))

    @cached_property
    def _call_ends(self) -> re.Pattern[str]:
        closing = self._rendered_call.partition(PROBE)[2]
        if self._answer_ends.search(closing):
            return self._answer_ends
        return any_of(self._added.findall(closing)[-1:] + self._model_stops)

    def _start(self, gap: str, prompt: str) -> int:
        return self._token_start(gap, common_prefix(prompt, gap))

    def _split(
        self, text: str, span: CharSpan, numbers: list[int], first: Message
    ) -> dict[int, CharSpan]:
        spans = super()._split(text, span, numbers, {})
        return {numbers[-1]: span} if spans[numbers[0]] == span else spans


class LegacyChat(Chat):
    """The `Chat` of data versions 1 and 2, which makes one example of each record."""

    _version = 1
    _finder_type = _LegacyFinder

    def examples(
        self, record: Mapping[str, Any], train_on: TrainOn = "assistant", **_: object
    ) -> list[Example]:
        if is_plain_pair(record):
            return [self._encode_pair(record, train_on)]
        conversation = read_conversation(record)
        finder = self._finder_for(conversation.variables)
        assert isinstance(finder, _LegacyFinder)
        messages = [finder.convert(message) for message in conversation.messages]
        return [self._encode_whole(replace(conversation, messages=messages), finder, train_on)]

    def _tokenize(self, text: str) -> Int32[np.ndarray, "n 3"]:
        return tokenize(self._tokenizer, text, window=len(text))
