"""Locating the assistant's answers in a rendered conversation.

Stock templates do not mark answers. Rendering prefixes and comparing their lengths does not work
either, as some templates rewrite history: they drop the reasoning of earlier turns, or end the last
turn differently.

So the conversation is rendered once more, as an outline, with a marker in place of each message
that is not the assistant's. The gap between two markers holds the generation prompt, the answer
with its end token, and the header of the next message. The answer is cut from that gap and looked
up in the real text.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from jaxmoe.data.chat.conversation import Conversation, Message
from jaxmoe.data.chat.conversion import PROBE, MessageConverter, result_message
from jaxmoe.data.chat.template import Template
from jaxmoe.data.chat.thinking import Thinking
from jaxmoe.errors import UsageError

CharSpan = tuple[int, int]

_MARKER = "JaxmoeMarker{}End"
_ANY_MARKER = re.compile(_MARKER.format(r"(\d+)"))
_TAGGED = re.compile(r"(<\w+>).*(</\w+>)", re.DOTALL)
_QUESTION = {"role": "user", "content": _MARKER.format(0)}
_ANSWER = {"role": "assistant", "content": _MARKER.format(1)}


class AnswerFinder:
    """Finds answers in one template's output. It learns the format by rendering small probes.

    Args:
        template: The chat template.
        tokenizer: The model's tokenizer. Its added tokens include those that end an answer.
        stop_ids: The tokens at which the model's config stops generation.
        eos_id: The token to append to an answer if the template gives it no end token.
    """

    def __init__(
        self,
        template: Template,
        tokenizer: Tokenizer,
        stop_ids: Collection[int],
        eos_id: int | None,
    ) -> None:
        self.template = template
        self.converter = MessageConverter(template)
        self.thinking = Thinking(template, self.converter)
        self._tokenizer = tokenizer
        added = {i: token.content for i, token in tokenizer.get_added_tokens_decoder().items()}
        self._added = any_of([token for token in added.values() if token.strip()])
        self._model_stops = [added[i] for i in stop_ids if i in added]
        self._eos_token = "" if eos_id is None else added.get(eos_id, "")

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Render a conversation. A last answer keeps its reasoning, and ends in a stop token."""
        text, last = self.thinking.render(messages, variables), messages[-1]
        return self._ended(text, "tool_calls" in last) if last["role"] == "assistant" else text

    def find(self, conversation: Conversation, text: str) -> dict[int, CharSpan]:
        """Return the span of each answer in `text`, keyed by its message's index."""
        messages, variables = conversation.messages, conversation.variables
        outline = [_outlined(message, number) for number, message in enumerate(messages)]
        _, *pieces = _ANY_MARKER.split(self.render(outline, variables))
        gaps = dict(zip(pieces[::2], pieces[1::2], strict=True))  # what follows each marker
        prompts: dict[tuple[str, str], str] = {}
        spans: dict[int, CharSpan] = {}
        position = 0
        for numbers in _answer_runs(messages):
            question, marker = outline[numbers[0] - 1], _MARKER.format(numbers[0] - 1)
            if (gap := gaps.get(str(numbers[0] - 1))) is None:
                raise UsageError(
                    f"The model's chat template leaves out message {numbers[0]}, of the role "
                    f'"{question["role"]}". Remove it, or use a template that knows this role.'
                )
            kind = question["role"], question["content"].replace(marker, "")
            if kind not in prompts:
                prefix = self.template.render(outline[: numbers[0]], variables, prompt=True)
                prompts[kind] = prefix.rpartition(marker)[2]
            start = self._start(gap, prompts[kind])
            end = self._end(gap, start, "tool_calls" in messages[numbers[-1]])

            # Skip the question's closing text, which may depend on its content, as quotes do.
            first_token = self._added.search(gap, 0, start)
            anchor = first_token.start() if first_token else len(gap) - len(gap.lstrip('" \n'))
            found = text.find(gap[anchor:end], position)
            if found < 0:
                raise UsageError(
                    f"The answer in message {numbers[0] + 1} cannot be found in the chat "
                    'template\'s output. Set data.train_on = "all" to score every token.'
                )
            shift = found - anchor
            position = end + shift
            spans |= self._split(text, (start + shift, position), numbers, messages[numbers[0]])
        return spans

    @cached_property
    def end_token(self) -> str:
        """Return the token that ends a conversation's last answer.

        GLM's templates write nothing there: its models stop at the next question's header.
        """
        closing, between = self._closing, self._between
        always = self._added.findall(closing, 0, common_prefix(closing, between))
        stops = [token for token in always if token in self._model_stops]
        tokens = stops + self._added.findall(closing if closing.strip() else between)
        if self._tokenizer.token_to_id(closing.strip()) is not None:
            tokens.append(closing.strip())
        return tokens[0] if tokens else self._eos_token

    @cached_property
    def call_end_token(self) -> str:
        """Return the token that ends an answer that calls a tool."""
        closing = self._call_closing
        if not closing or self.end_token in closing + self._after_several_calls:
            return self.end_token
        if self._closing.strip():
            tokens = self._added.findall(closing)[-1:]
        else:
            text = self.converter.render(
                self.converter.call("f"), result_message(_MARKER.format(2))
            )
            before_result = text.rpartition(PROBE)[2].partition(_MARKER.format(2))[0]
            tokens = self._added.findall(before_result.removeprefix(closing))
        return tokens[0] if tokens else self.end_token

    @cached_property
    def stop_tokens(self) -> tuple[str, ...]:
        """Return the tokens that a scored answer may end in."""
        return tuple(filter(None, (self.end_token, self.call_end_token, *self._model_stops)))

    @cached_property
    def _closing(self) -> str:
        """Return the text that the template writes after the last answer."""
        return self.template.render([_QUESTION, _ANSWER], {}).rpartition(_ANSWER["content"])[2]

    @cached_property
    def _call_closing(self) -> str:
        """Return the text after a final tool call's argument, or "" if calls are not shown."""
        _, found, closing = self.converter.render(self.converter.call("f")).rpartition(PROBE)
        return closing if found else ""

    @cached_property
    def _after_several_calls(self) -> str:
        """Return the text that DeepSeek-R1's template writes after two calls, but not after one."""
        closing = self.converter.render(self.converter.call("f", "g")).rpartition(PROBE)[2]
        return closing.removeprefix(self._call_closing) * closing.startswith(self._call_closing)

    def _ended(self, text: str, is_call: bool) -> str:
        """Append the stop token, if the template writes none after the last answer."""
        token, closing = self.end_token, self._closing
        if is_call and self._call_closing:
            token, closing = self.call_end_token, self._call_closing
            if token not in closing and (rest := self._after_several_calls):
                return text.removesuffix(rest) + rest
        return text if token in closing else text + token

    @cached_property
    def _between(self) -> str:
        """Return the text between an earlier answer and the next question."""
        again = {"role": "user", "content": _MARKER.format(2)}
        text = self.template.render([_QUESTION, _ANSWER, again], {})
        return text.rpartition(_ANSWER["content"])[2].partition(again["content"])[0]

    @cached_property
    def _header(self) -> str:
        """Return the text between an end token and a second answer in a row."""
        again = {"role": "assistant", "content": _MARKER.format(2)}
        text = self.template.render([_QUESTION, _ANSWER, again, _QUESTION], {})
        between = text.partition(_ANSWER["content"])[2].partition(again["content"])[0]
        header = self._answer_ends.split(between, maxsplit=1)[-1]
        prompt = self.template.render([_QUESTION], {}, prompt=True)
        while not prompt.endswith(header):  # gpt-oss's model writes the rest of its header itself
            header = header[:-1]
        return header

    @cached_property
    def _answer_ends(self) -> re.Pattern[str]:
        ends = [self.end_token] if self.end_token else []
        earlier = self._added.search(self._between)
        if earlier and not (self.end_token and self.end_token in self._between):
            ends.append(earlier[0])
        return any_of(ends)

    @cached_property
    def _call_ends(self) -> re.Pattern[str]:
        same = self.call_end_token == self.end_token
        return self._answer_ends if same else any_of([self.call_end_token])

    def _ends_of(self, message: Message) -> re.Pattern[str]:
        return self._call_ends if "tool_calls" in message else self._answer_ends

    def _start(self, gap: str, prompt: str) -> int:
        """Find the answer's start: where `gap` first differs from `prompt`, not inside a token."""
        start = common_prefix(prompt, gap)
        return min(self._token_start(gap, start), self._token_start(prompt, start))

    def _token_start(self, text: str, position: int) -> int:
        """Move a position that is inside an added token to that token's start."""
        cut = (t for t in self._added.finditer(text) if t.start() < position < t.end())
        return next((token.start() for token in cut), position)

    def _end(self, gap: str, start: int, is_call: bool) -> int:
        """Find the answer's end: after its last end token, or else before the next question."""
        patterns = [self._call_ends, self._answer_ends] if is_call else [self._answer_ends]
        for pattern in patterns:
            if ends := [match.end() for match in pattern.finditer(gap, start)]:
                return ends[-1]
        return max(start, len(gap.removesuffix(self._between)))

    def _split(
        self, text: str, span: CharSpan, numbers: list[int], first: Message
    ) -> dict[int, CharSpan]:
        """Split the span of consecutive answers into one each, without the headers between."""
        start, end = span
        cuts = []
        if len(numbers) > 1:
            ends = self._ends_of(first).finditer(text, start, end - 1)
            cuts = [match.end() for match in ends if text.startswith(self._header, match.end())]
        if len(cuts) != len(numbers) - 1:  # the template merged them into one turn
            return dict.fromkeys(numbers, span)
        starts = [start] + [cut + len(self._header) for cut in cuts]
        return dict(zip(numbers, zip(starts, [*cuts, end], strict=True), strict=True))


def common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of two sequences' common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _outlined(message: Message, number: int) -> dict[str, Any]:
    if message["role"] == "assistant":
        return message
    # Qwen3 tells a tool's result from a question by the tags around it.
    tagged = _TAGGED.fullmatch(str(message.get("content")))
    opening, closing = tagged.groups() if tagged else ("", "")
    return message | {"content": opening + _MARKER.format(number) + closing}


def _answer_runs(messages: list[Message]) -> Iterator[list[int]]:
    """Yield the indices of each run of assistant messages, except one that opens the chat."""
    by_role = itertools.groupby(range(len(messages)), lambda number: messages[number]["role"])
    runs = (list(numbers) for role, numbers in by_role if role == "assistant")
    return (numbers for numbers in runs if numbers[0] > 0)


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Compile a pattern for any of `texts`, the longest first. With none, it never matches."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
