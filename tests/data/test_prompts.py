"""Reading prompts, and holding some out."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from jaxmoe import UsageError
from jaxmoe.data.config import DataConfig
from jaxmoe.data.prompts import PromptTokenizer, holds_prompts, load_prompts
from tests.data.conversations import SIMPLE, bot, files, letters, user

TOKENIZER = PromptTokenizer(files(letters(), SIMPLE), None, "2026-01-01")
ASKED = "<user> Q <end> <bot>"


def written(folder, records, **keys):
    (folder / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return DataConfig(path=str(folder), **keys)


def read(config, room=None):
    return load_prompts(config, TOKENIZER, room, lambda _: None)


@pytest.mark.parametrize(
    ("record", "keys", "value", "text"),
    [
        ({"prompt": "Q", "label": False}, {}, "Q", "Q"),
        ({"prompt": "Q"}, {"prompt_key": "prompt"}, [user("Q")], ASKED),
        ({"prompt": [user("Q")], "weight": 0.5}, {}, [user("Q")], ASKED),
        ({"prompt": "Q", "system": "S"}, {}, [user("Q")], f"<user> S <end> {ASKED}"),
        ({"messages": [user("Q")], "ground_truth": "4"}, {}, [user("Q")], ASKED),
        ({"prompt": "Q", "System": "S"}, {}, [user("Q")], f"<user> S <end> {ASKED}"),
        ({"prompt": "Q", "system": ""}, {}, [user("Q")], ASKED),
        ({"prompt": "Q", "tools": None}, {}, [user("Q")], ASKED),
        ({"prompt": "P", "messages": [user("Q")]}, {}, [user("Q")], ASKED),
        ({"prompt": json.dumps([user("Q")])}, {}, [user("Q")], ASKED),
        ({"messages": json.dumps([user("Q")])}, {}, [user("Q")], ASKED),
        ({"ask": json.dumps([user("Q")])}, {"prompt_key": "ask"}, [user("Q")], ASKED),
    ],
)
def test_each_form_of_prompt_is_read_with_its_columns(tmp_path, record, keys, value, text):
    config = written(tmp_path, [record], **keys)
    (prompt,) = read(config).train
    assert prompt.value == value and TOKENIZER.decode(prompt.tokens, special=True) == text
    assert prompt.columns == {key: cell for key, cell in record.items() if key != "prompt"}
    assert holds_prompts(config)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "objective=dpo"),
        ({"messages": [user("Q"), bot("A")]}, "objective=sft"),
        ({"messages": json.dumps([user("Q"), bot("A")])}, "objective=sft"),
        ({"text": "Once"}, "objective=sft"),
        ({"instruction": "Q", "output": "A"}, "objective=sft"),
        ({"ask": "Q"}, r"among \['ask'\]. Name the prompt's key with data.prompt_key"),
    ],
)
def test_other_data_is_refused_with_the_objective_that_takes_it(tmp_path, record, message):
    config = written(tmp_path, [record])
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        read(config)
    assert not holds_prompts(config)


@pytest.mark.parametrize(
    ("records", "value"),
    [
        ([{"prompt": "P", "prompt_id": "x", "messages": [user("Q"), bot("A")]}], [user("Q")]),
        ([{"problem": "Q", "messages": [user("P"), bot("A")]}], [user("Q")]),
        ([{"prompt": "Q", "text": "A"}], "Q"),
        ([{"prompt": "Q", "input_ids": [1, 2]}], "Q"),
        ([{"prompt": "Q", "instruction": "P", "output": "A"}], "Q"),
        ([{"prompt": "Q", "completion": None}, {"prompt": "Q", "completion": "A"}], "Q"),
    ],
)
def test_supervised_data_with_a_prompt_column_is_not_prompts_alone(tmp_path, records, value):
    config = written(tmp_path, records)
    assert not holds_prompts(config)
    assert read(config).train[0].value == value


def test_if_one_prompt_needs_the_template_all_get_it(tmp_path):
    (tmp_path / "validation.jsonl").write_text(json.dumps({"prompt": "P", "system": "S"}))
    prompts = read(written(tmp_path, [{"prompt": "Q"}]))
    assert [prompt.value for prompt in prompts] == [[user("Q")], [user("P")]]


def test_gsm8ks_layout_is_read_and_its_test_split_is_left_alone(tmp_path):
    for split, count in (("train", 40), ("test", 3)):
        rows = [{"question": f"{split} {i}?", "answer": f"So\n#### {i}"} for i in range(count)]
        file = tmp_path / f"{split}-00000-of-00001.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    prompts = read(DataConfig(path=str(tmp_path)))
    assert (len(prompts.train), len(prompts.held_out)) == (38, 2)
    assert prompts.column_names == ["question", "answer"]
    tested = read(DataConfig(path=str(tmp_path), eval_path=str(tmp_path)))
    assert (len(tested.train), len(tested.held_out)) == (40, 3)


def test_held_out_prompts_and_their_copies_are_never_trained_on(tmp_path):
    records = [{"prompt": f"{i % 10}"} for i in range(20)]
    forwards, backwards = (
        read(written(tmp_path, r, holdout=0.3)) for r in (records, records[::-1])
    )
    assert forwards.held_out == backwards.held_out and len(forwards.held_out) == 3
    epochs = [[p.value for p in forwards.take(start, 14, seed=0)] for start in (0, 14)]
    kept = {*"0123456789"} - {prompt.value for prompt in forwards.held_out}
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted([*kept] * 2) and epochs[0] != epochs[1]


def test_a_long_prompt_is_refused_unless_it_may_be_dropped(tmp_path):
    records = [{"prompt": "abc"}, {"prompt": None}, {"prompt": "abcd"}]
    with pytest.raises(UsageError, match="line 3: the prompt has 4 tokens, but only 3 fit"):
        read(written(tmp_path, records), room=3)
    assert [p.value for p in read(written(tmp_path, records, too_long="drop"), room=3)] == ["abc"]
