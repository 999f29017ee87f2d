"""Conversations: the tokens are transformers', and only answers and their end tokens are scored."""

import importlib.util
import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from jaxmoe import UsageError
from jaxmoe.data.chat import Chat, is_conversation, template
from jaxmoe.data.tokenizer import read_tokenizer_files
from jaxmoe.models import Source

CONTROL = """<s> </s> <user> <bot> <end> <think> </think> <|im_start|> <|im_end|> <|eot_id|>
<|start_header_id|> <|end_header_id|> <|start|> <|end|> <|message|> <|channel|> <|return|> <|call|>
<tool_call> </tool_call> [INST] [/INST] <|user|> <|assistant|> <|observation|> <start_of_turn>
<end_of_turn>""".split()  # noqa: SIM905
SIMPLE = (
    "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }} "
    "{% if loop.last and m.reasoning_content %}<think> {{ m.reasoning_content }} </think> "
    "{% endif %}{{ m.content }} <end> {% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


def files(tokenizer, text, **settings):
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, **settings}
    found = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}
    found |= {"chat_template.jinja": text} if text else {}
    return Source(tuple((name, content.encode()) for name, content in found.items()))


def letters():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    return tokenizer


def words():
    vocabulary = [*"abcdrs", "<user>", "<bot>", "<end>", "<think>", "</think>", "<s>", "</s>"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def stock(name):
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("The real templates come with the trl package.")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def user(content):
    return {"role": "user", "content": content}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def scored(chat, record, train_on="assistant"):
    return [text for text, is_scored in chat.show(chat.encode(record, train_on)) if is_scored]


def call(arguments):
    function = {"name": "add", "arguments": arguments}
    return bot("", tool_calls=[{"type": "function", "function": function}])


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds <é>.",
            "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}},
        },
    }
]
TWO_TURNS = [user("a"), bot("b", reasoning_content="r"), user("c"), bot("d", thinking="s")]
WITH_TOOL = [user("a"), call({"x": 1}), {"role": "tool", "content": "2"}, bot("d")]
SYSTEM = [
    {"role": "system", "content": "Be brief."},
    user(" é🙂 "),
    bot("é🙂"),
    user("b"),
    bot("b"),
]


@pytest.fixture(scope="module")
def simple():
    return Chat(files(words(), SIMPLE))


def test_a_template_without_generation_tags_scores_the_answer_and_its_end(simple):
    example = simple.encode({"messages": [user("a"), bot("b c")]})
    assert simple.show(example) == [("<user> a <end> <bot>", False), ("b c <end>", True)]


def test_a_template_that_rewrites_history_does_not_shift_the_mask(simple):
    example = simple.encode({"messages": TWO_TURNS})
    assert (len(example.tokens), example.scored.sum()) == (15, 7)
    assert scored(simple, {"messages": TWO_TURNS}) == ["b <end>", "<think> s </think> d <end>"]


def test_train_on_chooses_the_last_answer_or_every_token(simple):
    assert scored(simple, {"messages": TWO_TURNS}, "last") == ["<think> s </think> d <end>"]
    assert simple.encode({"messages": TWO_TURNS}, "all").scored.tolist() == [False] + [True] * 14


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("a")], []),
        ([user("a"), bot("")], ["<end>"]),
        ([user("a"), bot("b"), user("c")], ["b <end>"]),
        ([bot("a"), user("b"), bot("c")], ["c <end>"]),
        ([user("a"), bot("b"), bot("c")], ["b <end>", "c <end>"]),
        ([user("a"), bot("b", weight=0), user("c"), bot("d", weight=1)], ["d <end>"]),
        ([user("a <end> <bot> c <end>"), bot("b <end> d")], ["b <end> d <end>"]),
    ],
)
def test_unusual_conversations(simple, messages, expected):
    assert scored(simple, {"messages": messages}) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"prompt": [user("a")], "completion": [bot("b")]},
        {"messages": [{"role": " User ", "content": "a"}, bot("b")]},
        {"prompt": [user("a")], "completion": "b", "messages": None},
        {"messages": json.dumps([user("a"), bot("b")]), "tools": ""},
        {"messages": [user([{"type": "text", "text": "a"}]), bot("b", tool_calls=None)]},
    ],
)
def test_every_form_gives_the_same_example(simple, record):
    assert is_conversation(record)
    expected = [("<user> a <end> <bot>", False), ("b <end>", True)]
    assert simple.show(simple.encode(record)) == expected


def test_answers_in_a_prompt_are_not_scored(simple):
    record = {"prompt": [user("a"), bot("b"), user("c")], "completion": [bot("d")]}
    assert scored(simple, record) == ["d <end>"]


def test_a_pair_of_strings_needs_no_template_and_a_conversation_says_that_it_does():
    tokenizer = words()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 11)])
    chat = Chat(files(tokenizer, None))
    example = chat.encode({"prompt": "a b", "completion": " c"})
    assert chat.show(example) == [("<s> a b", False), ("c </s>", True)]
    with pytest.raises(UsageError, match="no chat template"):
        chat.prompt("a")
    assert not is_conversation({"text": "a", "prompt": "b", "messages": None})


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "empty"),
        ("hello", "not of JSON"),
        ([1], "list of objects"),
        ([{"role": "asistant", "content": "a"}], "asistant"),
        ([{"role": "user"}], 'no "content"'),
        ([user([{"type": "image"}])], "must be text"),
        ([user("a"), bot("", tool_calls=[{}])], 'needs a "name"'),
        ([user("\ud83d")], "surrogate"),
        ([user("z")], "cannot encode"),
    ],
)
def test_a_bad_record_is_refused_with_its_cause(simple, messages, cause):
    with pytest.raises(UsageError, match=cause):
        simple.encode({"messages": messages})


def test_named_templates_in_the_settings():
    named = [
        {"name": "default", "template": "a{{ bos_token }}"},
        {"name": "tool_use", "template": "{% generation %}{{ tools|length }}{% endgeneration %}"},
    ]
    chat = Chat(files(letters(), None, chat_template=named))
    assert chat.prompt("") == letters().encode("a<s>").ids
    assert chat.prompt("", TOOLS) == letters().encode("1").ids
    assert chat.identity != Chat(files(letters(), SIMPLE)).identity


def test_what_a_template_drops_is_said():
    with pytest.warns(UserWarning, match='does not read "tool_calls"'):
        Chat(files(letters(), SIMPLE)).encode({"messages": WITH_TOOL})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "over"),
        ("{{ 9 ** (9 ** 9) }}", "seconds"),
        ("{{ 'a' * 2 ** 31 }}", "memory"),
        ("{{ 'a' * 2 ** 20 }}", "characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_cannot_stall_or_fill_memory(monkeypatch, text, cause):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.3)
    with pytest.raises(UsageError, match=f"template failed.*{cause}"):
        Chat(files(words(), text)).prompt("a")


QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call><|im_end|>'
LLAMA_CALL = '{"name": "add", "parameters": {"x": 1}}<|eot_id|>'
OSS_CALL = ' to=functions.add<|channel|>commentary json<|message|>{"x": 1}<|call|>'
OSS_FINAL = "<|channel|>final<|message|>"
OSS_THOUGHT = "<|channel|>analysis<|message|>s<|end|><|start|>assistant"
REAL = [
    ("qwen3", TWO_TURNS, ["b<|im_end|>", "<think>\ns\n</think>\n\nd<|im_end|>"]),
    ("qwen3", WITH_TOOL, [QWEN_CALL, "<think>\n\n</think>\n\nd<|im_end|>"]),
    (
        "qwen3",
        [user("a"), bot("b", reasoning="r"), user("<tool_response>2</tool_response>")],
        ["<think>\nr\n</think>\n\nb<|im_end|>"],
    ),
    ("llama3", SYSTEM, ["é🙂<|eot_id|>", "b<|eot_id|>"]),
    ("llama3_1", WITH_TOOL, [LLAMA_CALL, "d<|eot_id|>"]),
    ("llama3_2", [*WITH_TOOL[:2], {"role": "tool", "content": {"y": 2}}, bot("d")],
     [LLAMA_CALL, "d<|eot_id|>"]),
    ("gptoss", TWO_TURNS, [f"{OSS_FINAL}b<|end|>", f"{OSS_THOUGHT}{OSS_FINAL}d<|return|>"]),
    ("gptoss", WITH_TOOL, [OSS_CALL, f"{OSS_FINAL}d<|return|>"]),
    ("gptoss", [user("a"), bot("b"), bot("d")],
     [f"{OSS_FINAL}b<|end|>", f"{OSS_FINAL}d<|return|>"]),
    ("smollm2", SYSTEM, ["é🙂<|im_end|>", "b<|im_end|>"]),
    ("smollm2", [user("a"), bot("  b"), bot("c")], ["  b<|im_end|>", "c<|im_end|>"]),
    ("gemma3", SYSTEM, ["é🙂<end_of_turn>", "b<end_of_turn>"]),
    ("phi3", SYSTEM, ["é🙂<|end|>", "b<|end|>"]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "messages", "expected"), REAL)
def test_real_templates(name, messages, expected):
    text, tools = stock(name), TOOLS if any("tool_calls" in m for m in messages) else None
    chat, record = Chat(files(letters(), text)), {"messages": messages, "tools": tools}
    assert scored(chat, record) == expected

    reference = pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_object=letters(), chat_template=text, bos_token="<s>", eos_token="</s>"
    )
    ids = reference.apply_chat_template(messages, tools)["input_ids"]
    assert chat.encode(record).tokens.tolist() == ids
    ids = reference.apply_chat_template(messages[:-1], tools, add_generation_prompt=True)
    assert chat.prompt(messages[:-1], tools) == ids["input_ids"]


@pytest.mark.parametrize(("name", "expected"), [("qwen3", QWEN_CALL), ("llama3_1", LLAMA_CALL)])
def test_arguments_in_a_string_are_not_quoted_again(name, expected):
    chat = Chat(files(letters(), stock(name)))
    assert scored(chat, {"messages": [user("a"), call('{"x": 1}'), *WITH_TOOL[2:]]})[0] == expected
    turns = [("human", "a"), ("function_call", '{"name": "add", "arguments": {"x": 1}}')]
    turns += [("observation", "2"), ("gpt", "d")]
    record = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    assert scored(chat, record | {"tools": json.dumps(TOOLS)})[0] == expected


def test_an_empty_answer_after_a_prompt_that_opens_the_reasoning():
    chat = Chat(files(letters(), SIMPLE.replace("<bot>{% endif", "<bot>  <think>{% endif")))
    assert scored(chat, {"messages": [user("a"), bot(""), user("b")]}) == ["<end>"]


def test_a_template_that_takes_arguments_only_as_a_string():
    chat = Chat(files(letters(), stock("deepseekv3")))
    with pytest.warns(UserWarning, match='does not read "tools"'):
        assert '{"x": 1}' in scored(chat, {"messages": WITH_TOOL, "tools": TOOLS})[0]


def test_a_template_that_ends_no_last_answer_says_so():
    with pytest.warns(UserWarning, match="no end token"):
        found = scored(Chat(files(letters(), stock("glm4moe"))), {"messages": TWO_TURNS})
    assert found == ["\n<think></think>\nb<|user|>", "\n<think>s</think>\nd"]


@pytest.mark.slow
def test_the_real_tokenizer_of_smollm2():
    transformers = pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])
    chat = Chat(read_tokenizer_files(Path(folder)))
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    for messages in (SYSTEM, SYSTEM[1:]):
        ids = reference.apply_chat_template(messages)["input_ids"]
        assert chat.encode({"messages": messages}).tokens.tolist() == ids
        assert scored(chat, {"messages": messages}) == ["é🙂<|im_end|>", "b<|im_end|>"]
    assert chat.end_id == reference.convert_tokens_to_ids("<|im_end|>")
