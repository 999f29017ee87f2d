"""On every template that trl ships, all of a record reaches the tokens, or it is refused."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from jaxmoe import UsageError
from jaxmoe.data.chat import Chat
from jaxmoe.data.chat.preferences import pair_examples
from tests.data.conversations import TOOLS, bot, files, letters, stock, user

trl = importlib.util.find_spec("trl") or pytest.skip(
    "The real templates come with the trl package.", allow_module_level=True
)
TEMPLATES = sorted(Path(trl.origin).with_name("chat_templates").glob("*.jinja"))
NAMES = [path.stem for path in TEMPLATES if not path.stem.endswith("_training")]
CONTROL = r"<[|\uff5c][\w▁]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]+\]|</?(?:think|assistant|\w+_of_\w+)>"
STOPS = (
    r"</s>|<\|(im_end|eot_id|eot|end|return|call|user|observation|END_OF_TURN_TOKEN)\|>|<turn\|>"
    r"|<\|tool_response>|<.end▁of▁sentence.>|<end_of_\w+>|</assistant>|<\|content_model_end_sampling\|>"
)


def parts(text):
    return [{"type": "text", "text": text}]


def calls(*numbers, content=None, **more):
    functions = [{"name": f"add{n}", "arguments": {"x": f"Said{n}"}} for n in numbers]
    return bot(content, tool_calls=[{"id": "a" * 9, "function": f} for f in functions], **more)


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": "a" * 9}


# What is "Said" must be scored once. What is "Heard" must be there, and never be scored.
RECORDS = {
    "turns": [
        *({"role": "developer", "content": parts("Heard1")}, user(parts("Heard2")), bot("Said1")),
        *(user("Heard3"), bot("Heard4", loss=False), user("Heard5"), bot(parts("Said2"))),
    ],
    "reasoning": [
        *(user("Heard1"), bot("Said1", reasoning_content="Said2")),
        *(user("Heard2"), bot("<think>Said3</think>Said4")),
    ],
    "calls": [
        *(user("Heard1"), calls(1), result(parts("Heard2"))),
        *(calls(2, 3), result("Heard3"), result({"y": "Heard4"}), bot("Said4")),
    ],
    "agent": [
        *(user("Heard1"), calls(1, content="Said2", thinking="Said3"), result("Heard2")),
        *(bot("Said4", reasoning="Said5"), user("Heard3"), calls(6)),
    ],
}
# The records that popular templates must take.
TAKEN = {
    **dict.fromkeys(("qwen3", "qwen3_6", "gptoss", "glm4moe", "glm5"), (*RECORDS,)),
    **dict.fromkeys(("gemma4_v10", "nemotron_3_nano", "nemotron_3_super", "qwen3_8"), (*RECORDS,)),
    **dict.fromkeys(("qwen3_coder", "qwen2_5", "llama3_1", "gemma4"), ("turns", "calls")),
    **dict.fromkeys(("smollm2", "phi4", "gemma3", "mistral"), ("turns",)),
    "deepseekv3": ("turns", "reasoning", "calls"),
}


def chat_of(name):
    text, tokenizer = stock(name), letters()
    tokenizer.add_special_tokens(re.findall(CONTROL, text))
    eos = re.search(r"<\|(END_OF_TURN_TOKEN|content_model_end_sampling)\|>|</s>", text + "</s>")[0]
    return Chat(files(tokenizer, text, eos_token=eos))


def context(example):
    return example.tokens[: example.scored.argmax()].tolist()


@pytest.mark.parametrize("name", NAMES)
def test_every_part_reaches_the_tokens_and_every_answer_stops(name):
    chat = chat_of(name)
    for kind, messages in RECORDS.items():
        try:
            examples = chat.examples({"messages": messages, "tools": TOOLS * (kind == "agent")})
        except UsageError:
            assert kind not in TAKEN.get(name, ())
            continue
        runs = [run for example in examples for run in chat.show(example)]
        answers, heard = ([text for text, is_scored in runs if is_scored == x] for x in (1, 0))
        words = re.findall(r"(?:Said|Heard)\d", json.dumps(messages))
        said = sorted(word for word in words if "Said" in word)
        assert sorted(re.findall(r"(?:Said|Heard)\d", "".join(answers))) == said
        assert all(word in "".join(heard) for word in words if "Heard" in word)
        assert not re.search(r"'(type|text|x|y)'|\"text\": \"Heard", "".join(answers + heard))
        assert all(re.search(rf"({STOPS})\Z", answer) for answer in answers)
        assert name != "gptoss" or not any(answer.endswith("<|end|>") for answer in answers)


@pytest.mark.parametrize("name", ["gemma4_v8", "gemma4_v10"])
@pytest.mark.parametrize("kind", ["turns", "calls"])
@pytest.mark.parametrize("thinking", [False, True])
def test_gemma_trains_on_the_tokens_of_trls_training_template(name, kind, thinking):
    record = {"messages": RECORDS[kind], "chat_template_kwargs": {"enable_thinking": thinking}}
    ours, patched = chat_of(name), chat_of(f"{name}_training")
    assert [*map(ours.show, ours.examples(record))] == [
        *map(patched.show, patched.examples(record))
    ]


@pytest.mark.parametrize(
    ("answer", "thinking"),
    [
        (bot("<b>"), False),
        (bot("A", reasoning_content="R"), True),
        (bot("<think>R</think>A"), True),
    ],
)
def test_gemmas_answer_follows_the_prompt_that_it_is_served_with(answer, thinking):
    chat, question = chat_of("gemma4_v10"), [user("Q")]
    served = chat.prompt(question, enable_thinking=thinking)
    assert context(chat.encode({"messages": [*question, answer]})) == served
    pair = {"prompt": question, "chosen": [answer], "rejected": [bot("B")]}
    assert [*map(context, pair_examples(pair, chat, "assistant"))] == [served, served]


@pytest.mark.parametrize("name", ["gemma4_v10", "deepseekv3"])
def test_an_answer_that_starts_like_the_prompts_next_token_is_scored_whole(name):
    chat = chat_of(name)
    example = chat.encode({"messages": [user("Q"), bot("<b>"), user("Q"), bot("<i>")]})
    assert [text[:3] for text, scored in chat.show(example) if scored] == ["<b>", "<i>"]
