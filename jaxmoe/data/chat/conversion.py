"""Converting messages into a form that a template can render, found by rendering small probes."""

import re
from dataclasses import replace
from functools import cached_property

from jaxmoe.data.chat.conversation import (
    REASONING_KEYS,
    RESULT_ROLES,
    Conversation,
    Message,
    parsed,
    to_json,
)
from jaxmoe.data.chat.template import Template
from jaxmoe.errors import UsageError

PROBE = "JaxmoeProbe"
QUESTION = {"role": "user", "content": "Q"}
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


class MessageConverter:
    """Rewrites the messages that one template would drop or garble."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def convert(self, conversation: Conversation) -> Conversation:
        """Return the conversation in the template's form, which may take more messages."""
        messages, context = conversation.messages, conversation.context
        prompt, rest = self._convert(messages[:context]), self._convert(messages[context:])
        return replace(conversation, messages=prompt + rest, context=len(prompt))

    def call(self, *names: str) -> Message:
        """Make an answer that calls each of `names`, with `PROBE` as its argument."""
        return self._convert_message(call_message({"a": PROBE}, "", *names))

    def render(self, *messages: Message) -> str:
        """Render a question and then `messages`. Return "" if the template refuses them."""
        return self._render([QUESTION, *messages])

    def _render(self, messages: list[Message]) -> str:
        try:
            return self._template.render(messages, {})
        except UsageError:
            return ""

    def _convert(self, messages: list[Message]) -> list[Message]:
        if (
            any(len(m.get("tool_calls", ())) > 1 for m in messages)
            and not self._takes_several_calls
        ):
            messages = _one_call_at_a_time(messages)
        return [self._convert_message(message) for message in messages]

    def _convert_message(self, message: Message) -> Message:
        if message["role"] == "assistant":
            message = self._convert_reasoning(message)
        content = message.get("content")
        if message["role"] == "developer" and not self._knows_developer:
            return message | {"role": "system"}
        if message["role"] in RESULT_ROLES:
            if not (isinstance(content, str) or self._encodes_results):
                message = message | {"content": to_json(content)}
            return message | {"role": "tool"}
        if "tool_calls" not in message:
            return message
        calls = [self._convert_call(call) for call in message["tool_calls"]]
        if content and message.get("thinking") and self._has_one_text_beside_calls:
            content = f"{message['thinking']}\n\n{content}"
            message = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return message | {"content": content or self._empty_content, "tool_calls": calls}

    def _convert_reasoning(self, answer: Message) -> Message:
        inline = _INLINE_REASONING.match(answer.get("content") or "")
        if not inline or answer.get("thinking") or not self._needs_reasoning_key:
            return answer
        reasoning = dict.fromkeys(REASONING_KEYS if inline[1].strip() else (), inline[1].strip())
        return answer | reasoning | {"content": inline.string[inline.end() :]}

    def _convert_call(self, call: Message) -> Message:
        arguments = call["function"].get("arguments") or {}
        if not self._takes_string_arguments:
            arguments = parsed(arguments, "arguments")
        elif not (isinstance(arguments, str) or self._takes_object_arguments):
            arguments = to_json(arguments)
        return call | {"function": {**call["function"], "arguments": arguments}}

    @cached_property
    def _empty_content(self) -> str | None:
        """Return the content of a call with no text. Some templates need None, some a string."""
        for content in ("", None):
            calls = (call_message(arguments, content, PROBE) for arguments in ({"a": 1}, "{}"))
            if any(PROBE in self.render(call) for call in calls):
                return content
        return ""

    @cached_property
    def _needs_reasoning_key(self) -> bool:
        """Tell whether the template reads reasoning only from a key, not from `<think>` tags."""
        answer = {"role": "assistant", "content": "A"}
        apart = self.render(answer | dict.fromkeys(REASONING_KEYS, PROBE))
        inline = self.render(answer | {"content": f"<think>\n{PROBE}\n</think>\n\nA"})
        return PROBE in apart and inline != apart

    @cached_property
    def _takes_string_arguments(self) -> bool:
        """Tell whether arguments may be a JSON string. Most templates requote or misread one."""
        forms = {"a": PROBE}, to_json({"a": PROBE})
        as_object, as_string = (
            self.render(call_message(f, self._empty_content, "f")) for f in forms
        )
        return as_string == as_object or not self._takes_object_arguments

    @cached_property
    def _takes_object_arguments(self) -> bool:
        text = self.render(call_message({"a": PROBE}, self._empty_content, "f"))
        return PROBE in text and str({"a": PROBE}) not in text

    @cached_property
    def _takes_several_calls(self) -> bool:
        return f"{PROBE}2" in self.render(self.call("f", f"{PROBE}2"))

    @cached_property
    def _has_one_text_beside_calls(self) -> bool:
        """Tell whether a call may have content or reasoning but not both, as in gpt-oss."""
        call = call_message({}, PROBE, "f")
        return PROBE in self.render(call) and not self.render(call | {"thinking": "R"})

    @cached_property
    def _encodes_results(self) -> bool:
        """Tell whether the template writes a tool's result as JSON, which quotes a string."""
        return f'\\"{PROBE}' in self.render(self.call("f"), result_message(f'"{PROBE}'))

    @cached_property
    def _knows_developer(self) -> bool:
        """Tell whether the template handles the developer role, rather than printing any role."""
        shown = [
            PROBE in self._render([{"role": role, "content": PROBE}, QUESTION])
            for role in ("developer", "unknown")
        ]
        return shown == [True, False]


def result_message(content: str) -> Message:
    """Make the result of the call that `MessageConverter.call` makes."""
    return {"role": "tool", "content": content, "tool_call_id": "a" * 9}


def call_message(arguments: object, content: str | None, *names: str) -> Message:
    """Make an answer that calls each of `names`."""
    functions = ({"name": name, "arguments": arguments} for name in names)
    calls = [{"type": "function", "id": "a" * 9, "function": function} for function in functions]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Give each call an answer of its own, followed by its result."""
    remaining, done = messages[::-1], []
    while remaining:
        message = remaining.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            done.append(message)
            continue
        results = []
        while remaining and remaining[-1]["role"] in RESULT_ROLES:
            results.append(remaining.pop())
        if len(results) != len(calls):
            raise UsageError(
                f"An answer makes {len(calls)} calls and gets {len(results)} results. The model's "
                "chat template takes one call at a time, each followed by its result. Give each "
                "call a result, or an answer of its own."
            )
        ids = [call.get("id") for call in calls]
        if all(result.get("tool_call_id", PROBE) in ids for result in results):
            results.sort(key=lambda result: ids.index(result["tool_call_id"]))
        for call, result in zip(calls, results, strict=True):
            done += [message | {"tool_calls": [call]}, result]
            message = {key: message[key] for key in ("role", "weight") if key in message}
    return done
