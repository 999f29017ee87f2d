"""Records with a prompt of plain text, beside others that need the chat template."""

import pytest

from jaxmoe.data.config import DataConfig
from jaxmoe.data.sources import load_dataset
from jaxmoe.data.vocabulary import Vocabulary
from tests.data.corpora import json_lines, word_tokenizer, write

ANSWERS = {False: {"completion": " b"}, True: {"chosen": " b", "rejected": " c"}}
PLAIN, OTHER, SYSTEM = {"prompt": "a"}, {"prompt": "c"}, {"prompt": "d", "system": "c"}


def as_message(record):
    return record | {"prompt": [{"role": "user", "content": record["prompt"]}]}


@pytest.fixture(params=[False, True], ids=["sft", "dpo"])
def tokens(request, tmp_path_factory):
    """Give a function from the records of some files to a hash of their tokens and masks."""
    model = word_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    vocabulary = Vocabulary(16, lambda: model["tokenizer"], model["chat"])

    def read(version=4, **files):
        folder, pairs, said = tmp_path_factory.mktemp("data"), request.param, []
        for name, records in files.items():
            write(folder, f"{name}.jsonl", json_lines(r | ANSWERS[pairs] for r in records))
        held_out = {"eval_path": str(folder / "other.jsonl")} if "other" in files else {}
        config = DataConfig(path=str(folder), seq_len=32, batch_size=1, **held_out)
        how = {"version": version, "pairs": pairs, "say": said.append}
        corpora = load_dataset(config, vocabulary, seed=0, **how).corpora
        read.said = " ".join(said)
        return [corpus.tokens.notes["fingerprint"] for corpus in corpora]

    return read


@pytest.mark.parametrize(
    "files",
    [
        {"train": [PLAIN, SYSTEM], "validation": [OTHER]},
        {"train": [PLAIN], "validation": [SYSTEM]},
        {"train": [PLAIN, SYSTEM], "other": [OTHER]},
    ],
)
def test_all_records_get_the_template_if_one_needs_it(files, tokens):
    expected = tokens(**{name: list(map(as_message, rows)) for name, rows in files.items()})
    assert "chat template" not in tokens.said
    assert tokens(**files) == expected
    assert "Using the chat template for 1 plain prompt" in tokens.said
    assert tokens(version=3, **files) != expected  # a stored run keeps its tokens


def test_plain_data_stays_plain(tokens):
    files = {"train": [PLAIN, SYSTEM | {"train": False}], "validation": [OTHER]}
    assert tokens(**files) == tokens(version=3, **files)
