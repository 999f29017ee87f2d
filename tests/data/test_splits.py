"""Which files of a folder or a glob are trained on, and which are held out."""

import re

import pytest

from jaxmoe.data.files import find_files
from jaxmoe.errors import UsageError
from tests.data.corpora import write


def folder(path, names, card=None):
    for name in names.split() if isinstance(names, str) else names:
        write(path, name, '{"text": "a"}')
    if card:
        write(path, "README.md", f"---\nconfigs:\n- {{config_name: default, {card}}}\n---\n")
    return path


def splits(path, *patterns, **options):
    found = find_files([str(path / pattern) for pattern in patterns or [""]], [], **options)
    parts = found.train, found.validation, found.test
    return tuple(" ".join(file.relative_to(path).as_posix() for file in part) for part in parts)


def listing(**paths):
    entries = (f"{{split: {split}, path: '{path}'}}" for split, path in paths.items())
    return f"data_files: [{', '.join(entries)}]"


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize(
    "right",
    [
        ("data.jsonl", "validation.jsonl", "test.jsonl"),
        ("train.jsonl", "", "testing.jsonl"),
        ("train_test_split/train.jsonl", "", "train_test_split/test.jsonl"),
        ("chat.jsonl", "held-out.jsonl", "Test Set (2).csv"),
        ("alpaca.json", "alpaca_eval.json", "testset.jsonl.gz"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("book.txt", "book_val.txt", "test.txt"),
        ("train/a.txt", "dev/a.md", "test/night_train.txt"),
        ("train.de train.en", "valid.de", "test.en"),
        ("train/a.html", "", "test/b.html"),
        (" ".join(f"{name}.json" for name in "abcdefghi"), "", "my_test.json"),
        ("sft_train/a.parquet", "", "sft_test/a.parquet"),
    ],
    ids=" ".join,
)
def test_files_named_as_held_out_are_not_trained_on(tmp_path, right, pattern):
    names = [*right[0].split(), *filter(None, right[1:])]
    assert splits(folder(tmp_path, names), pattern) == right


@pytest.mark.parametrize(("space", "suffix"), [(" ", "txt"), ("_", "txt"), (" ", "json")])
def test_a_title_names_no_split(tmp_path, space, suffix):
    others = [f"Article {n if suffix == 'txt' and space == ' ' else 'i' * n}" for n in range(50)]
    titles = ["The Great Train Robbery", "Turing test", *others]
    folder(tmp_path, [f"{title.replace(' ', space)}.{suffix}" for title in titles])
    assert len(find_files([str(tmp_path)], []).train) == 52


CARDS = {
    listing(chat="a.jsonl", test="b.jsonl"): ("a.jsonl", "", "b.jsonl"),
    listing(train="*.jsonl", test="held/*.jsonl"): ("a.jsonl b.jsonl", "", "held/c.jsonl"),
    listing(train="**/*.jsonl", validation="held/**"): ("a.jsonl b.jsonl", "held/c.jsonl", ""),
    "data_files: '**/*.jsonl'": ("a.jsonl b.jsonl held/c.jsonl", "", ""),
    "data_dir: held": ("held/c.jsonl", "", ""),
    "data_dir: ./held/, data_files: ['*.jsonl']": ("held/c.jsonl", "", ""),
}


@pytest.mark.parametrize("card", CARDS)
def test_a_card_lists_the_splits(tmp_path, card):
    assert splits(folder(tmp_path, "a.jsonl b.jsonl held/c.jsonl", card)) == CARDS[card]


def test_a_cards_wildcard_does_not_take_in_the_test_file(tmp_path):
    folder(tmp_path, "a.jsonl test.jsonl", "data_files: '*.jsonl'")
    assert splits(tmp_path) == ("a.jsonl", "", "test.jsonl")
    folder(tmp_path, "held/b.jsonl", listing(train="*.jsonl", validation="held/*"))
    assert splits(tmp_path) == ("a.jsonl", "held/b.jsonl", "test.jsonl")


SHARDS = [f"data/{name}-00000-of-00001.parquet" for name in ("train_sft", "train_gen", "test_sft")]


@pytest.mark.parametrize(
    ("names", "card", "message"),
    [
        (SHARDS, None, 'data/train_gen-*"'),
        (SHARDS, listing(train_sft="*/train_sft*", train_gen="*/train_gen*"), "train_sft or train"),
        ("a.jsonl b.jsonl", listing(chat="a.jsonl", code="b.jsonl"), "chat or code"),
        ("a.jsonl", "data_files: [{split: test}]", "cannot be read"),
        ("test.jsonl", None, "name the file with --data"),
        ("a.jsonl train_val.jsonl", None, "names the splits train and validation"),
        ("test/train.jsonl", None, "names the splits test and train"),
        ("book.txt my_test.txt", None, "may be a document, or a held-out split"),
        (["book.txt", "book test.txt"], None, "may be a document"),
        ([f"{name}.txt" for name in [*"abcdefghi", "a_val"]], None, "may be a document"),
        ([f"{name}_train.txt" for name in "abcdefghi"] + ["z_test.txt"], None, "may be a doc"),
        ("Train.txt Test.txt a.txt b.txt c.txt", None, "but 3 other files do not"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, names, card, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        splits(folder(tmp_path, names, card))


def test_a_file_or_split_that_is_asked_for_is_read(tmp_path):
    folder(tmp_path, "book.txt my_test.txt")
    assert splits(tmp_path, "", "my_test.txt") == ("book.txt my_test.txt", "", "")
    assert splits(tmp_path, "*_test.*") == ("my_test.txt", "", "")
    assert splits(tmp_path, "*", evaluating=True) == ("book.txt my_test.txt", "", "")
    assert splits(folder(tmp_path / "set", SHARDS), evaluating=True)[2] == SHARDS[2]


def test_several_test_splits_are_not_merged_and_each_goes_with_its_training_split(tmp_path):
    names = "train_prefs", "train_sft", "test_gen", "test_prefs"
    shards = [f"data/{name}-00000-of-00001.parquet" for name in names]
    with pytest.raises(UsageError, match="evaluate on: test_gen or test_prefs") as refusal:
        splits(folder(tmp_path, shards), evaluating=True)
    (scored,) = re.findall('"(.*?)"', str(refusal.value))
    assert splits(tmp_path, scored, evaluating=True) == (shards[2], "", "")
    with pytest.raises(UsageError, match=r"--data .* --set data\.eval_path=") as refusal:
        splits(tmp_path)
    advised = re.findall('"(.*?)"', str(refusal.value))
    assert [splits(tmp_path, pattern)[0] for pattern in advised] == [shards[0], shards[3]]
    (tmp_path / shards[1]).unlink()
    assert splits(tmp_path, evaluating=True) == (shards[0], "", " ".join(shards[2:]))


def test_a_stored_run_keeps_its_files(tmp_path):
    folder(tmp_path, "data.jsonl test.jsonl")
    assert splits(tmp_path, version=2) == ("data.jsonl test.jsonl", "", "")
    folder(tmp_path, "held/c.jsonl", listing(train="*.jsonl", validation="held/*"))
    assert splits(tmp_path, version=2) == ("data.jsonl held/c.jsonl test.jsonl", "held/c.jsonl", "")


def test_megatron_files_are_split_in_pairs(tmp_path):
    folder(tmp_path, "web.bin web.idx books_valid.bin books_valid.idx")
    assert splits(tmp_path) == ("web.bin", "books_valid.bin", "")
