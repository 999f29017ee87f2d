"""Sweeps that train runs. The points run in this process, and most are only checked."""

import itertools
import json
import re
import shlex
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from jaxmoe import RunError, UsageError
from jaxmoe.cli import main
from jaxmoe.cli.sweep import _compared_by
from jaxmoe.experiments.config import load_config, parse_override
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.trackers import TRACKED_RUN
from jaxmoe.experiments.run import evaluate_model, train
from jaxmoe.experiments.run.job import prepare
from jaxmoe.experiments.sweep import Row, Sweep, sweep, sweep_runs, tracking, training
from jaxmoe.experiments.sweep.process import Failure, attempt
from jaxmoe.experiments.sweep.runs import load_sweep
from jaxmoe.experiments.sweep.versions import Versions
from jaxmoe.models import to_hf
from jaxmoe.utils.units import format_table
from tests.data.conversations import SIMPLE, bot, files, user, words
from tests.data.corpora import json_lines, write
from tests.experiments.sweep.logged import logged_run
from tests.models.hf.mock_hub import NAME, serving
from tests.models.tiny import random_model

slow = pytest.mark.slow
RATE = "optimizer.learning_rate"
CONFIG = """
steps = 12
mesh = "1x1"
eval_every = 6
schedule.warmup_steps = 4
loss.balance_coef = 0.5
model = {d_model = 8, d_hidden = 8, num_layers = 1, num_heads = 1, num_experts = 2}
data = {path = "train.txt", eval_path = "held.txt", seq_len = 8, batch_size = 4}
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, numbers in {"train": range(400), "other": range(300), "held": range(7)}.items():
        (folder / f"{name}.txt").write_text("".join(f"{n} {name} {n * n}\n" for n in numbers))
    (folder / "run.toml").write_text(CONFIG)
    model = random_model(vocab_size=13, num_layers=1)
    model.source = files(words(), SIMPLE)
    to_hf(model, folder / "base")
    asked = [user(" ".join("abcd"[int(i)] for i in np.base_repr(n, 4))) for n in range(47)]
    chats = [{"messages": [question, bot("r s")]} for question in asked]
    pairs = [{"prompt": [q], "chosen": [bot("r")], "rejected": [bot("s")]} for q in asked]
    prompts = [{"prompt": [question], "answer": "r"} for question in asked]
    for name, records in {"chats": chats, "pairs": pairs, "prompts": prompts}.items():
        (folder / f"{name}.jsonl").write_text(json_lines(records[7:]))
        (folder / f"held-{name}.jsonl").write_text(json_lines(records[:7]))
    return folder


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    def call(function, *_, **__):
        if isinstance(result := attempt(function), Failure):
            raise result
        return result

    monkeypatch.setattr(training, "call", call)
    monkeypatch.setattr(training, "keep_compiled_programs", lambda: None)


@pytest.fixture
def trained(monkeypatch):
    """Train nothing, and return the list of the configs that would have been trained."""
    configs = []
    monkeypatch.setattr(training, "_train", lambda config, *_: configs.append(config) or {})
    return configs


def fine_tune(inputs, data, **more):
    paths = {"path": inputs / f"{data}.jsonl", "eval_path": inputs / f"held-{data}.jsonl"}
    return load_config(None, {"init": inputs / "base", "data": paths, "mesh": "1x1"} | more)


def scored_labels(config):
    """Count the labels that a run of `config` would train on."""
    job = prepare(config)
    batches = map(job.task.batch, range(job.config.steps))
    return sum((np.asarray(b["mask"]) & (np.asarray(b["labels"]) >= 0)).sum() for b in batches)


@pytest.mark.parametrize(
    ("grid", "by"),
    [
        ({}, "speed"),
        ({RATE: [1, 2]}, "loss"),
        ({"seed": [0, 1]}, "loss"),
        ({RATE: [1]}, "speed"),
        ({RATE: [1, 2], "mesh": ["2x2"], "precision": ["fp32", "bf16"]}, "loss"),
        ({"precision": ["fp32", "bf16"], "microbatches": [1, 2]}, "speed"),
        ({"router.k": [1, 2], "mesh": ["2x2", "4x1"]}, "speed"),
        ({"router.k": [1, 2], "routing": ["skewed"]}, "speed"),
    ],
)
def test_the_keys_that_vary_choose_the_kind_of_sweep(tmp_path, grid, by):
    assert _compared_by(grid, tmp_path) == by


def test_a_folder_keeps_its_kind_of_sweep(inputs, trained, tmp_path):
    rows = [Row(settings={"router.k": k}, status="ok", step_seconds=k) for k in (1, 2)]
    timed = Sweep(fingerprint="", hardware="", rows=rows, commands={"": ""})
    timed.save(tmp_path)
    assert "only the fastest layout for its router.k" in timed.caveat
    assert _compared_by({"router.k": [1, 2]}, tmp_path) == "speed"
    with pytest.raises(UsageError, match="holds a sweep that times layouts"):
        sweep_runs(inputs / "run.toml", tmp_path, {RATE: [1, 2]})
    sweep_runs(inputs / "run.toml", tmp_path / "runs", {RATE: 1})
    assert _compared_by({RATE: [3]}, tmp_path / "runs") == "loss"
    with pytest.raises(UsageError, match="holds a sweep that trains runs"):
        sweep(inputs / "run.toml", tmp_path / "runs")


def test_other_batches_and_lengths_get_the_same_tokens_and_schedule(inputs, trained, tmp_path):
    sweep_runs(inputs / "run.toml", tmp_path, {"data.batch_size": [2, 4], "data.seq_len": [4, 8]})
    base = load_config(inputs / "run.toml")
    assert list(map(scored_labels, trained)) == [scored_labels(base)] * 4
    for config in trained:
        assert config.schedule.warmup_steps * 3 == config.eval_every * 2 == config.steps


def test_one_batch_size_for_all_leaves_the_steps_as_they_are(inputs, trained, tmp_path):
    sweep_runs(inputs / "run.toml", tmp_path, {"data.batch_size": 2, "seed": [0, 1]})
    assert [config.steps for config in trained] == [load_config(inputs / "run.toml").steps] * 2


def test_mixtures_are_ranked_on_an_eval_path_and_not_on_their_own_sources(
    inputs, trained, tmp_path
):
    first, second = (str(inputs / name) for name in ("train.txt", "other.txt"))
    mixtures = [[{"path": first, "weight": weight}, {"path": second}] for weight in (1, 3)]
    config = load_config(inputs / "run.toml", {"data.path": None})
    sweep_runs(config, tmp_path, {"data.sources": [*mixtures, [{"path": first}]]})
    assert [[s.weight for s in c.data.sources] for c in trained] == [[1, 1], [3, 1], [1]]
    with pytest.raises(UsageError, match="different held-out tokens"):
        own = config.replace({"data.eval_path": None})
        sweep_runs(own, tmp_path / "own", {"data.sources": mixtures})


def test_steps_and_a_path_replace_the_configs_epochs_and_sources(inputs, trained, tmp_path):
    own = {"epochs": 1, "data.path": None, "data.sources": [{"path": inputs / "train.txt"}]}
    grid = {"steps": 3, "data.path": str(inputs / "other.txt")}
    sweep_runs(load_config(inputs / "run.toml", own), tmp_path, grid)
    job = prepare(*trained)
    assert (job.config.steps, job.task.info["name"]) == tuple(grid.values())


def test_a_fine_tune_reads_one_epoch_at_any_batch_size(inputs, trained, tmp_path):
    result = sweep_runs(fine_tune(inputs, "chats"), tmp_path, {"data.batch_size": [1, 4]})
    assert list(map(scored_labels, trained)) == [40 * 3] * 2  # an answer is 2 words and its end
    assert not any(point.matched for point in result.points)


def test_grpo_reads_the_same_prompts_in_groups_of_any_size(inputs, trained, tmp_path):
    keys = {"objective": "grpo", "objective.max_completion_length": 2, "data.batch_size": 8}
    config = fine_tune(inputs, "prompts", steps=4, **keys)
    sweep_runs(config, tmp_path, {"objective.num_generations": [2, 4]})
    assert [config.steps for config in trained] == [4, 8]
    with pytest.raises(UsageError, match=r"reward measures depends on objective\.temperature"):
        sweep_runs(config, tmp_path / "other", {"objective.temperature": [0.5, 1]})


@pytest.mark.parametrize(
    ("changes", "grid", "message"),
    [
        ({}, {"data.batch_size": [4, 5]}, r"takes 9\.60 steps.* --set (steps=\d+)\.$"),
        (
            {"data.eval_path": None, "data.holdout_rows": 9},
            {"data.seq_len": [8, 16]},
            r"different held-out tokens.* --set (data\.holdout_rows=\d+) ",
        ),
        ({"data.eval_path": None}, {"data.path": ["train.txt", "other.txt"]}, "(data.eval_path)"),
    ],
)
def test_unequal_tokens_are_refused_with_a_fix_that_works(
    inputs, trained, tmp_path, monkeypatch, changes, grid, message
):
    monkeypatch.chdir(inputs)
    config = load_config("run.toml", changes)
    with pytest.raises(UsageError) as error:
        sweep_runs(config, tmp_path, grid)
    assert not trained and error.match(message)
    fix = re.search(message, str(error.value))[1]
    key, value = parse_override(fix if "=" in fix else f"{fix}=held.txt")
    assert len(sweep_runs(config, tmp_path, grid | {key: value}).points) == len(trained) == 2


@pytest.mark.parametrize(
    ("changes", "grid", "message"),
    [
        ({}, {RATE: [1, 2], "zero": [0, 3]}, "No value of zero changes the result"),
        ({}, {RATE: [1, -1]}, "greater than 0"),
        ({}, {RATE: range(1, 99), "seed": range(99)}, "more than 1,000 runs"),
        (
            {"data.eval_path": None, "data.holdout": 0, "eval_every": 0},
            {RATE: [1, 2]},
            "none is held out",
        ),
        ({}, {"router.k": [3, 4]}, "experts"),
    ],
)
def test_a_sweep_that_could_rank_nothing_is_refused(inputs, tmp_path, changes, grid, message):
    with pytest.raises(UsageError, match=message):
        sweep_runs(load_config(inputs / "run.toml", changes), tmp_path, grid)
    assert not (tmp_path / "sweep.json").exists()


def test_a_disk_too_small_for_the_checkpoints_is_refused(inputs, trained, tmp_path, monkeypatch):
    # Two runs keep AdamW's 12 bytes for each parameter, and one of them is saving again.
    need = 3 * 12 * prepare(load_config(inputs / "run.toml")).info["parameters"]
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=need - 1))
    with pytest.raises(UsageError, match="The checkpoints of 2 runs need at least"):
        sweep_runs(inputs / "run.toml", tmp_path, {"seed": [0, 1]})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=need))
    sweep_runs(inputs / "run.toml", tmp_path, {"seed": [0, 1]})
    assert [config.keep_checkpoints for config in trained] == [1, 1]


def test_a_wider_grid_trains_only_what_is_new(inputs, trained, tmp_path):
    folder = shutil.copytree(inputs, tmp_path / "inputs")
    config, out = folder / "run.toml", tmp_path / "out"
    (out / "001").mkdir(parents=True)  # the user's own
    sweep_runs(config, out, {RATE: 0.1})
    result = sweep_runs(config, out, {"router.k": [1, 2], RATE: 0.1, "seed": [0, 1], "zero": 1})
    assert [(c.seed, c.router.k) for c in trained] == [(0, 2), (0, 1), (1, 1), (1, 2)]
    assert [standing.names for standing in result.ranking.standings] == ["002, 005", "003, 004"]
    with pytest.raises(UsageError, match="another config"):
        sweep_runs(load_config(config, {"optimizer": "sgd"}), out, {RATE: 0.1})
    (folder / "held.txt").write_text("other words than before")
    with pytest.raises(UsageError, match=r"held\.txt has changed since it began"):
        sweep_runs(config, out, {RATE: 0.2})
    assert load_sweep(out) == result


@pytest.mark.parametrize("moving", ["data", "sources", "init", "teacher"])
def test_a_sweep_keeps_its_first_commit(moving, inputs, trained, tmp_path):
    repository = shutil.copytree(inputs / "base", tmp_path / "repository")
    keys, pin = {"init": NAME}, "--revision "
    if moving == "teacher":
        keys, pin = {"objective": "distill", "objective.teacher": NAME}, "teacher_revision="
    if is_data := moving in ("data", "sources"):
        repository = write(tmp_path, "set/train.jsonl", (inputs / "chats.jsonl").read_text()).parent
        keys, pin = {"data.path": NAME}, f"data.path={NAME}@"
    if moving == "sources":
        keys, pin = {"data.path": None, "data.sources": [{"path": NAME}]}, f"{NAME}@"
    config, out = fine_tune(inputs, "chats", **keys), tmp_path / "out"
    with serving(tmp_path / "cache") as hub:
        hub.is_dataset = is_data
        first = hub.push(repository)
        sweep_runs(config, out, {"seed": 0})
        write(repository, "README.md", "# Only the card is new")
        hub.push(repository)
        result = sweep_runs(config, out, {"seed": [0, 1]})
    assert [first in each.to_toml() for each in trained] == [True, True]
    assert all(pin + first in point.command.replace('"', "") for point in result.points)


@pytest.mark.parametrize("asked", [None, "best"])
def test_a_sweep_keeps_the_first_step_of_each_run(asked, tmp_path):
    keys = {"init": tmp_path, "objective": "distill", "objective.teacher": tmp_path / "teacher"}
    given, versions = load_config(None, keys | {"init_step": asked}), Versions({})
    versions.keep(given, given.replace(steps := {"init_step": 4, "objective.teacher_step": 6}))
    assert versions.pins(given.replace({"seed": 1})) == steps
    assert versions.pins(given.replace({"init_step": 2})) == {"objective.teacher_step": 6}


def test_a_default_or_the_models_own_value_trains_nothing_again(inputs, trained, tmp_path):
    config = fine_tune(inputs, "chats", lora=4)
    sweep_runs(config, tmp_path, {"seed": 0})
    own = {"router.k": 2, "router.renormalize": True, "lora.alpha": 8}
    sweep_runs(config, tmp_path, own | {"router.scale": 1, "optimizer.moments": "fp32"})
    assert len(trained) == 1
    ranking = sweep_runs(config, tmp_path, {"router": ["top_k", "sinkhorn"]}).ranking
    assert len(trained) == 2
    assert list(map(ranking.label, ranking.standings)) == ["router=top_k", "router=sinkhorn"]


def test_a_tracker_gets_the_finished_runs_that_it_lacks(inputs, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "Service", service := mock.MagicMock())
    grid, said = {"seed": [0, 1, 2]}, []
    sweep_runs(inputs / "run.toml", tmp_path, grid)
    runs = [logged_run(tmp_path / name, [2]) for name in ("001", "002")]
    for run, name in zip(runs, ("wandb", "mlflow"), strict=True):
        (run.path / TRACKED_RUN).write_text(json.dumps({name: {"id": "", "step": 1}}))
    sweep_runs(inputs / "run.toml", tmp_path, grid | {"tracker": "mlflow"}, say=said.append)
    (opened,) = service.return_value.__enter__.return_value.open.call_args_list
    assert (service.call_args.args[0], opened.args[0].path) == ("mlflow", runs[0].path)
    assert said[-2:] == [
        "Already sent to MLflow: 002.",
        "Not sent to MLflow, as their files are gone: 003.",
    ]


def test_a_sweep_shows_its_progress_and_its_time_left(inputs, trained, tmp_path, monkeypatch):
    def call(function, *_, relay, **__):
        relay("Still compiling, after 10 s")
        return function()

    monkeypatch.setattr(training, "call", call)
    monkeypatch.setattr(training, "time", SimpleNamespace(monotonic=itertools.count(0, 7).__next__))
    sweep_runs(inputs / "run.toml", tmp_path, {"seed": [0, 1, 2]}, say=(said := []).append)
    assert sum("Still compiling" in line for line in said) == 1 + 3
    assert re.findall(r"about (\d+) s left in the sweep", "".join(said)) == ["14", "7"]


def test_a_point_that_fails_stops_no_other_and_can_be_retried(inputs, tmp_path, monkeypatch):
    faults = {0: RunError("No memory (RESOURCE_EXHAUSTED)."), 1: KeyError("planted")}

    def fail(config, *_):
        if config.seed in faults:
            raise faults.pop(config.seed)
        return {}

    monkeypatch.setattr(training, "_train", fail)
    grid = {"seed": [0, 1, 2], "router.k": [1, 3]}
    for retry, first in [(False, ["out of memory", "failed", "ok"])] * 2 + [(True, ["ok"] * 3)]:
        points = sweep_runs(inputs / "run.toml", tmp_path, grid, retry=retry).points
        assert [point.status for point in points[::2]] == first
        assert {point.status for point in points[1::2]} == {"invalid"}


@slow
def test_the_command_ranks_ordinary_runs_and_resumes_one(inputs, tmp_path, monkeypatch, capsys):
    steps = []

    def interrupted(*arguments, **options):
        def note(row):
            steps.append(row["step"])
            if len(steps) == 12 + 3:
                signal.raise_signal(signal.SIGTERM)

        return train(*arguments, **options, callback=note)

    monkeypatch.setattr(training, "train", interrupted)
    out = tmp_path / "out"
    command = [
        "sweep",
        str(inputs / "run.toml"),
        "--out",
        str(out),
        "--set",
        f"{RATE}=1e30,1e-4,0.03",
    ]
    command += ["--set", "optimizer.clip_norm=0"]
    with pytest.raises(SystemExit, match="130"):
        main(command)
    assert [point.status for point in load_sweep(out).points] == ["diverged", "pending", "pending"]
    with pytest.raises(SystemExit, match="0"):
        main(command)
    assert steps[-24:] == [*range(1, 13)] * 2  # none was trained twice
    result, printed = load_sweep(out), capsys.readouterr().out
    assert [standing.names for standing in result.ranking.standings] == ["003", "002", "001"]
    assert f"Best: {RATE}=0.03" in printed and "001: diverged: its gradients are not" in printed

    # `eval` has no balance loss, which would add about 0.5.
    measured = evaluate_model(out / "003", inputs / "held.txt", overrides={"data.seq_len": 8})
    assert result.ranking.best.mean == pytest.approx(measured.loss, rel=1e-5)
    with pytest.raises(SystemExit, match="0"):
        main([*shlex.split(result.best.command)[1:], "--set", "keep_checkpoints=1", "--check"])
    assert capsys.readouterr().out == RunFolder(out / "003").config.read_text()

    shutil.rmtree(out / "002")
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(out)])
    table = format_table(result.ranking.table())
    assert table in printed and table in capsys.readouterr().out
    assert "Held-out loss by FLOPs" in Path(out, "report.html").read_text()


@slow
@pytest.mark.full
def test_students_of_different_losses_are_ranked_by_cross_entropy(inputs, tmp_path, monkeypatch):
    keys = {"objective": "distill", "objective.teacher": inputs / "base", "optimizer": "sgd"}
    config = fine_tune(inputs, "chats", steps=2, **keys, **{RATE: 0.1})
    result = sweep_runs(config, tmp_path, {"objective.temperature": [1, 4]})
    assert result.ranking.figure == "loss"
    measured = evaluate_model(tmp_path / "002", inputs / "held-chats.jsonl")
    assert result.points[1].outcome.figures["loss"] == pytest.approx(measured.loss, rel=1e-5)

    # A later sweep may start from one of these runs, as long as that stays as it was.
    monkeypatch.setattr(training, "_train", lambda *_: {})
    later = fine_tune(inputs, "chats", init=tmp_path / "001")
    sweep_runs(later, tmp_path / "later", {RATE: 0.1})
    shutil.copytree(tmp_path / "002/checkpoints", tmp_path / "001/checkpoints", dirs_exist_ok=True)
    with pytest.raises(UsageError, match="001 has changed since it began"):
        sweep_runs(later, tmp_path / "later", {RATE: 0.2})
