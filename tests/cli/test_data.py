"""Conversations, mixtures and epochs through the command."""

import itertools
import json
import math
import shlex
from datetime import date
from types import SimpleNamespace

import numpy as np
import pytest

from jaxmoe.data.batches import Rows
from jaxmoe.experiments.config import load_config, parse_override
from jaxmoe.experiments.dataset import evaluation_data
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.plan.estimate import Estimate
from jaxmoe.experiments.plan.request import read_request
from jaxmoe.experiments.sweep.targets import ConfigTarget
from jaxmoe.experiments.trained.export import export_run
from tests.data.corpora import TEMPLATE, conversation, json_lines, spelled, word_tokenizer, write


def test_a_mixture_trains_for_epochs_with_a_loss_for_each_source(tiny, command, compiled, tmp_path):
    pairs = [{"prompt": f"{n} + 1 =", "completion": f" {n + 1}"} for n in range(40)]
    write(tmp_path, "sums.jsonl", json_lines(pairs))
    write(tmp_path, "web/a.csv", "text\n" + "".join(f"Page {n} of it.\n" for n in range(40)))
    sources = 'data.sources=[{path = "w*/*.csv", weight = 3, name = "web"}, {path = "sums.jsonl"}]'
    settings = ["--set", sources, "--set", "data.path=", "--set", "steps="]
    status, said = command(tiny, *settings, "--set", "epochs=0.5", "--out", "run")
    assert status == 0 and "web: 75.0%" in said, said
    rows = int(said.partition(" rows to train on")[0].split()[-1])
    folder = RunFolder(tmp_path / "run")
    last = list(folder.read_metrics())[-1]
    assert last["step"] == load_config(folder.config).steps == math.ceil(rows / 2 / 8)
    mean = 0.75 * last["eval_loss/web"] + 0.25 * last["eval_loss/sums.jsonl"]
    assert last["eval_loss"] == pytest.approx(mean)
    assert command("--resume", "--out", "run", "--set", "epochs=1")[0] == 0
    assert list(folder.read_metrics())[-1]["step"] == math.ceil(rows / 8)


def test_check_marks_the_scored_tokens_of_two_files(tiny, command, tmp_path):
    word_tokenizer(tmp_path / "words")
    for name in "ab":
        write(tmp_path, f"{name}.jsonl", json_lines([conversation(name, "c d")] * 20))
    data = ["--data", "a.jsonl", "--data", "b.jsonl", "--set", "data.tokenizer=words"]
    status, said = command(tiny, *data, "--check")
    assert status == 0 and "Read 2 jsonl files: a.jsonl, b.jsonl" in said
    assert "<user> a </s> <bot>[[c d </s>]]" in said


def test_a_run_keeps_the_reading_that_it_started_with(tiny, command, compiled, tmp_path):
    """The first release trained on all of a CSV file as text, and stored no number."""
    table = write(tmp_path, "text.csv", (tiny.parent / "text.txt").read_bytes())
    assert "no column 'text'" in command(tiny, "--data", table, "--check")[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxmoe.experiments.dataset.DATA_VERSION", 1)
        assert command(tiny, "--data", table, "--steps", 1, "--out", "run")[0] == 0
    info = json.loads((tmp_path / "run/run.json").read_text())
    del info["data"]["reading"]
    (tmp_path / "run/run.json").write_text(json.dumps(info))
    assert command("--resume", "--out", "run", "--check")[0] == 0


def test_a_run_does_not_resume_without_its_validation_split(tiny, command, compiled, tmp_path):
    write(tmp_path, "set/train.txt", (tiny.parent / "text.txt").read_bytes())
    validation = write(tmp_path, "set/validation.txt", "Other words.")
    assert command(tiny, "--data", "set", "--steps", 1, "--out", "run")[0] == 0
    validation.unlink()
    status, said = command("--resume", "--out", "run", "--steps", 2)
    assert status == 2 and "its held-out files have changed" in said


def test_evaluation_scores_each_token_of_a_file_once(tmp_path):
    path = write(tmp_path, "a.txt", "Shorter than a batch.")
    config = load_config(None, {"data.path": path, "data.seq_len": 4, "data.batch_size": 4})
    loader, table, parsed = evaluation_data(config, 256, None, print)
    corpus = loader.lay_out(parsed, table)
    batches = Rows(corpus, 0, corpus.rows).batches()
    labels = np.concatenate([np.asarray(b["labels"])[np.asarray(b["mask"])] for b in batches])
    assert labels.tolist() == [*b"Shorter than a batch.", 255]


def test_a_chat_run_keeps_its_date_and_its_export_stops_after_an_answer(
    tiny, command, compiled, tmp_path, monkeypatch
):
    """The template prints the day, and ends an answer with another token than the tokenizer's."""
    word_tokenizer(tmp_path / "words")
    day = "{{ 'a ' * (strftime_now('%d') | int) }}"
    write(tmp_path, "words/chat_template.jinja", day + TEMPLATE.replace("</s>", "<s>"))
    write(tmp_path, "chat.jsonl", json_lines([conversation("a", "b")] * 40))
    data = ["--data", "chat.jsonl", "--set", "data.tokenizer=words"]

    def today_is(day):
        clock = SimpleNamespace(date=SimpleNamespace(today=lambda: date(2030, 1, day)))
        monkeypatch.setattr("jaxmoe.experiments.dataset.datetime", clock)

    today_is(1)
    assert command(tiny, *data, "--steps", 1, "--out", "run")[0] == 0
    today_is(2)
    assert "a a <user>" in command(tiny, *data, "--check")[1]
    status, said = command("--resume", "--out", "run", "--check")
    assert status == 0 and "a <user>" in said and "a a <user>" not in said
    export_run(tmp_path / "run", tmp_path / "tuned")
    stops = json.loads((tmp_path / "tuned/config.json").read_text())["eos_token_id"]
    assert spelled(stops) == "</s> <s>"


def test_plan_and_sweep_take_several_paths(tiny, tmp_path):
    text = (tiny.parent / "text.txt").read_text("utf-8")
    paths = [str(write(tmp_path, f"{name}.txt", name + text)) for name in "ab"]
    sources = [{"path": paths, "weight": 3}, {"path": str(tmp_path / "b.*")}]
    for data in ({"data.path": paths}, {"data.path": None, "data.sources": sources}):
        request = read_request(load_config(tiny, data), {}, devices=4, cpu=True)
        layout = Estimate(2, 2, 0, 1, {}, 0, 0, {}, {}, 1.0, 1, 1, "none", 0.0, False, {}, 0.0, 0.0)
        words = shlex.split(request.command(layout, cpu=True, usable_bytes=1e9))
        printed = dict(parse_override(b) for a, b in itertools.pairwise(words) if a == "--set")
        assert load_config(None, printed).data.model_dump() == request.config.data.model_dump()

        target = ConfigTarget(request.config)
        assert json.loads(json.dumps(target.describe()))
        assert {file.path.name for file in target.inputs([]).files} == {"a.txt", "b.txt"}
