"""Where the answers are in a rendered conversation.

Stock templates mark no spans. Nor do the lengths of rendered prefixes give them, as some templates
rewrite history: they drop the reasoning of earlier turns, or end the last turn differently.

So the whole conversation is rendered once more, as an outline, with a marker in place of each
message that is not the assistant's. Between two markers stand the generation prompt, the answer
with its end token, and the opening of the next message. The answer is cut from there and looked up
in the real text.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

from jaxmoe.data.chat.records import Conversation, Message
from jaxmoe.data.chat.template import Template
from jaxmoe.errors import UsageError

Span = tuple[int, int]

_MARKER = "JaxmoeMarker{}End"
_ANY_MARKER = re.compile(_MARKER.format(r"\d+"))
_TAGGED = re.compile(r"(<\w+>).*(</\w+>)", re.DOTALL)
_QUESTION = {"role": "user", "content": _MARKER.format(0)}
_ANSWER = {"role": "assistant", "content": _MARKER.format(1)}


class Answers:
    """Finds answers in the text of one template, whose habits it learns from small probes.

    Args:
        template: The template.
        added_tokens: The tokenizer's added tokens, among which are those that end an answer.
        stop_tokens: The tokens at which the model's settings stop generation.
    """

    def __init__(
        self, template: Template, added_tokens: Collection[str], stop_tokens: Collection[str]
    ) -> None:
        self.template = template
        self._added = _any_of([token for token in added_tokens if token.strip()])
        self._stop_tokens = list(stop_tokens)

    def find(self, conversation: Conversation, text: str) -> dict[int, Span]:
        """The characters of `text` that each answer takes, by the number of its message."""
        messages, variables = conversation.messages, conversation.variables
        outline = [_outlined(message, number) for number, message in enumerate(messages)]
        outline_text = self.template.render(outline, variables)
        prompts: dict[tuple[str, str], str] = {}
        spans: dict[int, Span] = {}
        position = 0
        for numbers in _answer_runs(messages):
            question, marker = outline[numbers[0] - 1], _MARKER.format(numbers[0] - 1)
            if marker not in outline_text:
                raise UsageError(
                    f"The model's chat template leaves out message {numbers[0]}, of the role "
                    f'"{question["role"]}". Remove it, or use a template that knows this role.'
                )
            kind = question["role"], question["content"].replace(marker, "")
            if kind not in prompts:
                prefix = self.template.render(outline[: numbers[0]], variables, prompt=True)
                prompts[kind] = prefix.rpartition(marker)[2]
            gap = _ANY_MARKER.split(outline_text.rpartition(marker)[2], maxsplit=1)[0]
            start = self._start(gap, prompts[kind])
            end = self._end(gap, start, "tool_calls" in messages[numbers[-1]])

            # What closes the question may depend on its content, as a string's quotes do.
            first_token = self._added.search(gap, 0, start)
            anchor = first_token.start() if first_token else len(gap) - len(gap.lstrip('" \n'))
            found = text.find(gap[anchor:end], position)
            if found < 0:
                raise UsageError(
                    f"The answer in message {numbers[0] + 1} cannot be found in the text of the "
                    'chat template. Set data.train_on = "all" to score every token.'
                )
            shift = found - anchor
            position = end + shift
            spans |= self._split(text, (start + shift, position), numbers)
        return spans

    @cached_property
    def end_token(self) -> str:
        """What ends the last answer of a conversation; empty if nothing does."""
        closing = self.template.render([_QUESTION, _ANSWER], {}).rpartition(_ANSWER["content"])[2]
        token = self._added.search(closing)
        return token[0] if token else closing.strip()

    @cached_property
    def takes_string_arguments(self) -> bool:
        """Whether a call's arguments may be a string of JSON. Others would quote it again."""
        return '{"a":1}' in self._render_call('{"a":1}')

    @cached_property
    def takes_object_arguments(self) -> bool:
        """Whether a call's arguments may be an object."""
        return bool(self._render_call({"a": 1}))

    @cached_property
    def _between(self) -> str:
        """What stands between an earlier answer and the next question."""
        again = {"role": "user", "content": _MARKER.format(2)}
        text = self.template.render([_QUESTION, _ANSWER, again], {})
        return text.rpartition(_ANSWER["content"])[2].partition(again["content"])[0]

    @cached_property
    def _header(self) -> str:
        """What stands between an end token and an answer that follows another."""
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
        return _any_of(ends)

    @cached_property
    def _call_ends(self) -> re.Pattern[str]:
        closing = self._render_call({"a": 1}).partition(_ANSWER["content"])[2]
        if self._answer_ends.search(closing):
            return self._answer_ends
        return _any_of(self._added.findall(closing)[-1:] + self._stop_tokens)

    def _render_call(self, arguments: object) -> str:
        """A conversation that ends in a tool call; empty if the template refuses it."""
        function = {"name": _ANSWER["content"], "arguments": arguments}
        call = {"type": "function", "id": "a" * 9, "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            return self.template.render([_QUESTION, answer], {})
        except UsageError:
            return ""

    def _start(self, gap: str, prompt: str) -> int:
        """Where the answer starts: where it parts from the prompt, but not inside a token."""
        start = common_prefix(prompt, gap)
        cut = (token for token in self._added.finditer(gap) if token.start() < start < token.end())
        return next((token.start() for token in cut), start)

    def _end(self, gap: str, start: int, is_call: bool) -> int:
        """Where the answer ends: after its last end token, or else before the next question."""
        patterns = [self._call_ends, self._answer_ends] if is_call else [self._answer_ends]
        for pattern in patterns:
            if ends := [match.end() for match in pattern.finditer(gap, start)]:
                return ends[-1]
        return max(start, len(gap.removesuffix(self._between)))

    def _split(self, text: str, span: Span, numbers: list[int]) -> dict[int, Span]:
        """Cut answers that follow one another apart, and leave out the headers between them."""
        start, end = span
        cuts = []
        if len(numbers) > 1:
            ends = self._answer_ends.finditer(text, start, end - 1)
            cuts = [match.end() for match in ends if text.startswith(self._header, match.end())]
        if len(cuts) != len(numbers) - 1:  # the template made one turn of them
            return {numbers[-1]: span}
        starts = [start] + [cut + len(self._header) for cut in cuts]
        return dict(zip(numbers, zip(starts, [*cuts, end], strict=True), strict=True))


def common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two sequences start with in common."""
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
    """The numbers of each run of assistant messages. One that opens the chat answers nothing."""
    by_role = itertools.groupby(range(len(messages)), lambda number: messages[number]["role"])
    runs = (list(numbers) for role, numbers in by_role if role == "assistant")
    return (numbers for numbers in runs if numbers[0] > 0)


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`, and nothing if there are none."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
