"""Data sets on the hub, laid out as published ones are, from a stand-in on 127.0.0.1."""

import io
import re
import shutil
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from huggingface_hub import constants

from jaxmoe.data.config import DataConfig, anchored
from jaxmoe.data.files import find_files
from jaxmoe.data.prompts import holds_prompts
from jaxmoe.data.splits import SPLITS
from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.dataset import pin_data
from tests.data.corpora import in_order, json_lines, load, write
from tests.models.hf.mock_hub import NAME, serving


def card(subsets):
    configs = [
        {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}
        for name, splits in subsets.items()
    ]
    return f"---\n{yaml.safe_dump({'license': 'mit', 'configs': configs})}---\n# A data set\n"


def shard(folder, split, number=0, of=1):
    return f"{folder}/{split}-{number:05}-of-{of:05}.parquet"


CHAT_SPLITS = ("train_sft", "test_sft", "train_gen", "test_gen")
CHAT = {shard("data", split): None for split in CHAT_SPLITS}
CHAT["README.md"] = card({"default": {split: f"data/{split}-*" for split in CHAT_SPLITS}})
MAIN = [shard("main", "train", 0, 2), shard("main", "train", 1, 2)]
MAIN += [shard("main", "validation"), shard("main", "test")]
MATH = dict.fromkeys([*MAIN, shard("other", "train"), "assets/logo.png"])
MATH["README.md"] = card(
    {"main": {s: f"main/{s}-*" for s in SPLITS}, "other": {"train": "other/train-*"}}
)
BARE = dict.fromkeys(["train [v2].jsonl", "test.jsonl", "train.csv", "plot.png", "build.py"])
CONVERTED = dict.fromkeys(f"{s}/partial-train/0000.parquet" for s in ("de", "en"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "cache") as server:
        server.is_dataset = True
        yield server


def publish(hub, files, ref="main", mark=""):
    """Push files. Where the content is None, a file gets records that spell its name."""
    folder = Path(tempfile.mkdtemp(dir="."))
    for name, content in (files | {".gitattributes": "*.parquet filter=lfs"}).items():
        records = [{"text": f"{mark}{name}, record {number}"} for number in range(3)]
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), table := io.BytesIO())
            content = table.getvalue()
        write(folder, name, content or json_lines(records))
    hub.push(folder, ref)
    return folder


def downloaded(hub):
    return sorted(set(hub.sent) - {"README.md", ".gitattributes"})


def splits(given, evaluating=False, exclude=()):
    found = find_files([given], exclude, evaluating=evaluating, fetch=SPLITS)
    return [[re.sub(r".*/[0-9a-f]{40}/", "", str(f)) for f in getattr(found, s)] for s in SPLITS]


@pytest.mark.parametrize(
    ("files", "parts", "evaluating", "expected"),
    [
        (MATH, ":main", False, [MAIN[:2], MAIN[2:3], MAIN[3:]]),
        (MATH, ":main", True, [[], MAIN[2:3], []]),
        (MATH, ":main:test", False, [MAIN[3:], [], []]),
        (MATH, ":main:train", True, [MAIN[:2], [], []]),
        (MATH, ":main/train-00001*", False, [MAIN[1:2], [], []]),
        (MATH, ":main/*", False, [MAIN[:2], MAIN[2:3], MAIN[3:]]),
        (
            CHAT,
            ":train_sft",
            False,
            [[shard("data", "train_sft")], [], [shard("data", "test_sft")]],
        ),
        (BARE, "", False, [["train [v2].jsonl"], [], ["test.jsonl"]]),
        (BARE, ":test", True, [["test.jsonl"], [], []]),
        (CONVERTED, ":en", False, [["en/partial-train/0000.parquet"], [], []]),
    ],
)
def test_only_the_files_that_are_read_are_downloaded(files, parts, evaluating, expected, hub):
    publish(hub, files)
    assert splits(NAME + parts, evaluating) == expected
    assert downloaded(hub) == sorted(name for names in expected for name in names)


def test_a_data_set_gives_the_tokens_of_its_folder_and_says_its_size(hub, capsys):
    folder = publish(hub, MATH)
    remote, local = load(f"{NAME}:main", holdout=0.1), load(folder / "main", holdout=0.1)
    assert in_order(remote) == in_order(local) and remote.fingerprint == local.fingerprint
    size = sum((folder / name).stat().st_size for name in MAIN)
    out, err = capsys.readouterr()
    assert re.fullmatch(
        rf"Downloading 4 files of {NAME}:main@\w{{8}}, {size / 1e3:.3g} kB, .*\n", err
    )
    assert "Downloading" not in out
    assert splits(f"{NAME}:main", exclude=["train-00000*"])[0] == MAIN[1:2]


def test_prompts_come_from_the_hub_too(hub):
    publish(hub, {"train.jsonl": json_lines([{"prompt": "2 + 2 ="}]), "test.jsonl": None})
    assert holds_prompts(DataConfig(path=NAME))
    assert downloaded(hub) == ["train.jsonl"]


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        (MATH, NAME, f"2 subsets and no default.* as in {NAME}:main: main or other"),
        (MATH, f"{NAME}:mian", "no subset 'mian'.*main or other"),
        (MATH, f"{NAME}:main:dev", f"no split 'dev'.*{NAME}:main:train: train, validation or test"),
        (MATH, f"{NAME}:main@v9", "has no revision 'v9'.*/datasets/"),
        (MATH, "owner/typo", "not a file or folder, and the .* hub has no such data set"),
        (CHAT, NAME, f"as in {NAME}:train_sft: train_sft, test_sft, train_gen or test_gen"),
        (CHAT, f"{NAME}:train_sft[:10%]", f"slices are not supported. Give {NAME}:train_sft, "),
        (MATH, f"{NAME}:main:train[5:-5]@main", f"not supported. Give {NAME}:main:train, "),
        ({"test.jsonl": None}, NAME, f"only held-out data.*{NAME}:test"),
        ({"train_val.jsonl": None}, NAME, f"which files are held out.*{NAME}:train_val.jsonl"),
        ({"model.py": None, "README.md": "# A"}, NAME, "loading script.*@refs/convert/parquet"),
        ({"images.zip": None}, NAME, "has no text, JSON.*only images.zip"),
        (MATH | {"README.md": card({"a": {"train": "gone/*"}})}, NAME, "matches its card's subset"),
    ],
)
def test_a_refusal_downloads_no_data_and_says_what_to_type(files, given, message, hub):
    publish(hub, files)
    with pytest.raises(UsageError, match=message):
        splits(given)
    assert not downloaded(hub)


@pytest.mark.parametrize(
    ("files", "parts", "expected"),
    [(CHAT, "", "test_sft"), (MATH, ":main:dev", "main:validation")],
)
def test_an_evaluation_is_pointed_to_held_out_rows(files, parts, expected, hub):
    publish(hub, files)
    with pytest.raises(UsageError, match=f"as in {NAME}:{expected}:"):
        splits(NAME + parts, evaluating=True)


def test_a_gated_data_set_and_one_too_large_for_the_disk_are_refused(hub, monkeypatch):
    publish(hub, MATH)
    usage = shutil.disk_usage(".")._replace(free=1000)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=r"4 files.* 1 kB free"):
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        splits(f"{NAME}:main")
    hub.gated = True
    with pytest.raises(UsageError, match=f"is gated. Ask for access at .*/datasets/{NAME}"):
        splits(f"{NAME}:main")
    assert not downloaded(hub)


@pytest.mark.parametrize("cut", ["silent", "down", "offline"])
def test_the_cache_serves_without_the_hub_but_never_a_part_of_a_split(cut, hub, monkeypatch):
    publish(hub, MATH)
    expected, _ = splits(f"{NAME}:other"), splits(f"{NAME}:{MAIN[0]}")
    setattr(hub, cut, True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cut == "offline")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    monkeypatch.setattr("jaxmoe.models.hf.repository._silent_until", {})
    assert splits(f"{NAME}:other") == expected
    if cut != "down":  # for which the client retries each file
        with pytest.raises((UsageError, RunError), match="not complete in the cache"):
            splits(f"{NAME}:main")


def test_files_that_another_tool_cached_are_read_offline_with_a_warning(hub, monkeypatch):
    from huggingface_hub import snapshot_download

    publish(hub, MATH)
    snapshot_download(NAME, repo_type="dataset")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="Without the hub"):
        assert splits(f"{NAME}:main")[0] == MAIN[:2]


def test_pinned_data_outlasts_a_push_and_needs_no_request(hub):
    publish(hub, MATH)
    sources = [{"path": f"{NAME}:main", "weight": 3}, {"path": [f"{NAME}:other@main", "a.txt"]}]
    data = pin_data(load_config(None, {"data.sources": sources})).data
    first, commit = data.sources[0].path, hub.refs["main"]
    assert (first, data.sources[0].weight) == (f"{NAME}:main@{commit}", 3)
    assert data.sources[1].path == (f"{NAME}:other@{commit}", "a.txt")
    with pytest.raises(UsageError, match="not complete in the cache"):
        find_files([first], [])  # as when `eval` looks for a run's training data
    before = load(None, sources=data.sources[:1])
    assert before.sources[0].name == "model:main"
    publish(hub, MATH, mark="new ")
    hub.asked = 0
    assert in_order(load(first)) == in_order(before) and not hub.asked
    assert in_order(load(f"{NAME}:main")) != in_order(before)


def test_a_local_path_wins_and_a_mistyped_one_never_reaches_the_hub(hub, tmp_path):
    publish(hub, BARE)
    local = write(tmp_path, f"{NAME}/a.txt", "local")
    write(tmp_path, "configs/data/train/a.txt", "beside the config")
    assert find_files([NAME], [], fetch=SPLITS).train[0].samefile(local)
    for given, message in [
        ("owner/modle", f"Did you mean {NAME}.*hf://datasets/owner/modle"),
        ("nowhere/train.jsonl", "does not exist"),
        ("corpus", "does not exist.*OWNER/NAME"),
        (anchored("data/trian", tmp_path / "configs"), "Did you mean .*data/train"),
        (f"{constants.ENDPOINT}/datasets/{NAME}/viewer", f"Give the data set's name, {NAME},"),
    ]:
        with pytest.raises(UsageError, match=message):
            splits(given)
    assert not hub.asked
    assert splits(f"hf://datasets/{NAME}")[0] == ["train [v2].jsonl"]
