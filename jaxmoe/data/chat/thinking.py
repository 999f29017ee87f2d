"""Rendering a model's thinking as it is served, where the template's own rendering differs."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxmoe.data.chat.conversation import REASONING_KEYS, Conversation, Message
from jaxmoe.data.chat.conversion import PROBE, QUESTION, MessageConverter
from jaxmoe.data.chat.template import Template

_ANSWER = {"role": "assistant", "content": PROBE}
_REASONED = {"role": "assistant", "content": "A"} | dict.fromkeys(REASONING_KEYS, PROBE)
_SWITCH = {"enable_thinking": True}
_THINK_END = "JaxmoeThinkEnd"
_TWO_TAGS = re.compile(r"<[^<>]+>[^<>]*<[^<>]+>\s*")


class Thinking:
    """Makes an answer follow the prompt that one template gives the model when it is served."""

    def __init__(self, template: Template, converter: MessageConverter) -> None:
        self._template, self._converter = template, converter

    def switched_on(
        self, conversation: Conversation, others: Iterable[Conversation]
    ) -> Conversation:
        """Ask for thinking if an answer here or in `others` reasons, unless the record decides."""
        answers = (m for c in (conversation, *others) for m in c.messages[c.context :])
        if any(answer.get("thinking") for answer in answers) and self._has_switch:
            return replace(conversation, variables=_SWITCH | conversation.variables)
        return conversation

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Render a conversation whose latest answer starts as the generation prompt ends."""
        text = self._template.render(self._with_reasoning_inline(messages), variables)
        return self._with_empty_thought(text.replace(_THINK_END, "</think>"), messages, variables)

    def _with_reasoning_inline(self, messages: list[Message]) -> list[Message]:
        last = messages[-1]
        if last["role"] != "assistant":
            return messages
        content, reasoning = last.get("content") or "", last.get("reasoning_content")
        if not ((reasoning or "</think>" in content) and self._missing_think_tag):
            return messages
        if reasoning:
            content = f"{reasoning}\n</think>\n\n{content}"
        content = self._missing_think_tag + content.lstrip().removeprefix("<think>").lstrip()
        return [*messages[:-1], last | {"content": content.replace("</think>", _THINK_END)}]

    def _with_empty_thought(
        self, text: str, messages: list[Message], variables: dict[str, Any]
    ) -> str:
        asked = max((i + 1 for i, m in enumerate(messages) if m["role"] == "user"), default=0)
        if not (0 < asked < len(messages) and self._empty_thought):
            return text
        prompt = self._template.render(messages[:asked], variables, prompt=True)
        header = prompt.removesuffix(self._empty_thought)
        if messages[asked].get("thinking") or not text.startswith(header):
            return text
        return prompt + text.removeprefix(header)

    @cached_property
    def _prompt(self) -> str:
        return self._template.render([QUESTION], {}, prompt=True)

    @cached_property
    def _missing_think_tag(self) -> str:
        """Return the prompt's `<think>` if the template never renders reasoning, or else "".

        DeepSeek-R1's template is like that, as it was written only for serving.
        """
        plain = self._converter.render(_REASONED)
        opening = re.search(r"<think>\s*\Z", self._prompt)
        return opening[0] if opening and PROBE not in plain and "</think>" not in plain else ""

    @cached_property
    def _empty_thought(self) -> str:
        """Return the closed thought that ends Gemma 4's prompt but starts no answer, or else ""."""
        rest = self._prompt.removeprefix(self._converter.render(_ANSWER).partition(PROBE)[0])
        return rest if rest != self._prompt and _TWO_TAGS.fullmatch(rest) else ""

    @cached_property
    def _has_switch(self) -> bool:
        """Tell whether the text before an answer says that thinking is on, as in Gemma 4."""
        messages = [QUESTION, _REASONED]
        return self._template.render(messages, _SWITCH) != self._template.render(messages, {})
