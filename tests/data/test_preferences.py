"""Preference records, in the forms in which they are published."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jaxmoe import UsageError
from jaxmoe.data.chat import Chat
from jaxmoe.data.chat.preferences import pair_examples
from jaxmoe.data.config import DataConfig
from jaxmoe.data.sources import load_dataset
from jaxmoe.data.tokenizer import load_tokenizer
from jaxmoe.data.vocabulary import Vocabulary
from tests.data.conversations import SIMPLE, TOOLS, bot, call, files, letters, stock, user, words
from tests.data.corpora import json_lines

SOURCE = files(words(), SIMPLE)
CHAT = Chat(SOURCE)
EARLIER = [user("a"), bot("b"), user("c")]
GOOD, BAD = bot("r r"), bot("s")


def share_gpt(message):
    speaker = {"user": "human", "assistant": "gpt"}[message["role"]]
    return {"from": speaker, "value": message["content"]}


def load(path, pairs=True, limit=None, fit=False, say=print, **options):
    vocabulary = Vocabulary(
        13, lambda: load_tokenizer(SOURCE), lambda: CHAT, pretrained=True, max_length=limit
    )
    table = DataConfig(path=str(path), **{"holdout": 0, "batch_size": 1} | options)
    return load_dataset(table, vocabulary, seed=0, pairs=pairs, fit=fit, say=say)


def saved(folder, records, suffix="jsonl"):
    path = folder / f"pairs.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(
                [records[0]]
                + [
                    [v if isinstance(v, str) else json.dumps(v) for v in r.values()]
                    for r in records
                ]
            )
    else:
        path.write_text(json_lines(records))
    return path


def assert_same(examples, records, chat=CHAT):
    """Check that a pair has the tokens and masks of two supervised records."""
    for example, record in zip(examples, records, strict=True):
        np.testing.assert_equal(tuple(example), tuple(chat.encode(record)))


WHOLE = {"chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]}
TEXTS = {"chosen": "r r", "rejected": "s"}
FORMS = {
    "explicit": (EARLIER, {"prompt": EARLIER, "chosen": [GOOD], "rejected": [BAD]}),
    "implicit": (EARLIER, WHOLE),
    "repeated": (EARLIER, {"prompt": EARLIER, **WHOLE}),
    "ultrafeedback": (EARLIER, {"prompt": "a", **WHOLE, "messages": WHOLE["chosen"], "label": 0}),
    "sharegpt": (
        EARLIER,
        {
            "conversations": [*map(share_gpt, EARLIER)],
            "chosen": share_gpt(GOOD),
            "rejected": share_gpt(BAD),
        },
    ),
    "messages": (EARLIER, {"messages": EARLIER, **TEXTS}),
    "swift": (EARLIER, {"messages": WHOLE["chosen"], "rejected_response": "s"}),
    "swift_whole": (EARLIER, {"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]}),
    "string_prompt": ([user("a")], {"prompt": "a", "chosen": [GOOD], "rejected": [BAD]}),
    "alpaca": ([user("a\n\nb")], {"instruction": "a", "input": "b", **TEXTS}),
    "orca": (
        [{"role": "system", "content": "d"}, user("a")],
        {"system": "d", "question": "a", **TEXTS},
    ),
    "plain": ("a b", {"prompt": "a b", "chosen": " r r", "rejected": " s"}),
    "plain_implicit": ("a b", {"chosen": "a b r r", "rejected": "a b s"}),
}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_rendered_as_supervised_data_is(form, suffix, tmp_path):
    prompt, record = FORMS[form]
    answers = (" r r", " s") if isinstance(prompt, str) else ([GOOD], [BAD])
    examples = load(saved(tmp_path, [record], suffix)).train.examples(0)
    assert_same(examples, [{"prompt": prompt, "completion": answer} for answer in answers])


@pytest.mark.parametrize("empty", [{"system": ""}, {"system_prompt": None}, {"tools": []}])
def test_a_row_with_an_empty_template_column_gets_the_template_as_the_others_do(empty):
    examples = pair_examples({"prompt": "a", **TEXTS, **empty}, CHAT, "assistant")
    assert_same(examples, [{"messages": [user("a"), answer]} for answer in (GOOD, BAD)])


def test_tool_calls_with_null_content_are_scored_and_earlier_answers_are_not():
    chat = Chat(files(letters(), stock("qwen2_5")))
    sides = [[*EARLIER, call({"x": x}) | {"content": None}] for x in (1, 2)]
    examples = pair_examples(dict(zip(TEXTS, sides, strict=True), tools=TOOLS), chat, "assistant")
    for x, example, messages in zip((1, 2), examples, sides, strict=True):
        whole = chat.encode({"messages": messages, "tools": TOOLS})
        np.testing.assert_array_equal(example.tokens, whole.tokens)
        (answer,) = [text for text, scored in chat.show(example) if scored]
        assert f'"arguments": {{"x": {x}}}' in answer and answer.endswith("<|im_end|>")


def test_both_answers_are_scored_from_a_token_that_spans_the_prompts_end():
    tokenizer = words()
    tokenizer.add_tokens(["ab"])
    chat, record = Chat(files(tokenizer, None)), {"prompt": "c a", "chosen": "b", "rejected": " d"}
    shown = [chat.show(example) for example in pair_examples(record, chat, "assistant")]
    assert shown == [[("c", False), (answer, True)] for answer in ("ab </s>", "a d </s>")]


def test_no_answer_is_cut(tmp_path):
    long = {"prompt": "a b", "chosen": " r" * 12, "rejected": " s" * 3}
    short = {"prompt": "a b", "chosen": " r", "rejected": " s"}
    path = saved(tmp_path, [long, short])
    with pytest.raises(UsageError, match=r"1 of the 2 pairs .* needs 19\. .*drop") as refusal:
        load(path, seq_len=8)
    assert "cut" not in str(refusal.value).replace(str(path), "")
    for too_long in ("drop", "cut"):
        corpus = load(path, seq_len=8, too_long=too_long).train
        assert corpus.rows == 1
        assert_same(
            corpus.examples(0),
            [short | {"completion": x, "chosen": "", "rejected": ""} for x in (" r", " s")],
        )
    # The model's limit is one answer's, so a row may be longer.
    assert load(path, limit=14, fit=True).train.tokens.notes["documents"] == 2


def test_pairs_stay_whole_when_they_are_packed_and_held_out(tmp_path):
    prompts = [" ".join("abcd"[int(d)] for d in np.base_repr(n, 4)) for n in range(60)]
    records = [{"prompt": p, "chosen": " r r", "rejected": " s"} for p in prompts]
    (source,) = load(saved(tmp_path, records), seq_len=23, holdout=0.2).sources
    found = []
    for corpus in (source.train.corpus, source.held_out.corpus):
        for row in range(corpus.rows):
            texts = [CHAT.show(example) for example in corpus.examples(row)]
            for chosen, rejected in zip(texts[::2], texts[1::2], strict=True):
                assert rejected == [chosen[0], ("s </s>", True)] and chosen[1][0] == "r r </s>"
                found.append(chosen[0][0])
    assert sorted(found) == sorted(prompts) and source.train.count < 48


def test_pairs_that_prefer_nothing_are_left_out_and_counted(tmp_path):
    useless = [
        WHOLE | {"rejected": WHOLE["chosen"]},
        WHOLE | {"rejected": [user("d"), BAD]},
        WHOLE | {"rejected": None},
        WHOLE | {"rejected": []},
        {"prompt": "a", "chosen": " r", "rejected": " r"},
    ]
    lines = []
    assert load(saved(tmp_path, [WHOLE, *useless]), say=lines.append).size == 2 * 13 - 1
    assert any(line.startswith("Left out 5 pairs") for line in lines)
    with pytest.raises(UsageError, match="has only pairs whose answers"):
        load(saved(tmp_path, useless))


@pytest.mark.parametrize(
    ("record", "pairs", "advice"),
    [
        ({"text": "a"}, True, r"objective=sft\.$"),
        ({"messages": WHOLE["chosen"]}, True, r"objective=sft\.$"),
        ({"prompt": "a", "answer": "b"}, True, "objective=grpo"),
        ({"context": "a", **TEXTS}, True, "data.prompt_key"),
        ({"chosen": WHOLE["chosen"], "rejected": [BAD]}, True, "repeats the prompt"),
        ({"prompt": "a"}, False, "objective=grpo"),
        *((record, False, "objective=dpo") for _, record in FORMS.values()),
    ],
)
def test_other_data_is_refused_with_the_objective_that_takes_it(record, pairs, advice, tmp_path):
    with pytest.raises(UsageError, match=advice):
        load(saved(tmp_path, [record]), pairs)


def test_prompt_key_names_another_column(tmp_path):
    dataset = load(saved(tmp_path, [{"context": "a", **TEXTS}]), prompt_key="context")
    records = [{"prompt": [user("a")], "completion": [answer]} for answer in (GOOD, BAD)]
    assert_same(dataset.train.examples(0), records)
