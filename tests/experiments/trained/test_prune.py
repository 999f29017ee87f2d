"""`jaxmoe prune`, from its scores to the export of the run that heals its result."""

import dataclasses
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxmoe import UsageError, load, make_mesh
from jaxmoe.experiments.config import format_override
from jaxmoe.experiments.report.expert_findings import find
from jaxmoe.experiments.trained.evaluation import evaluate_model
from jaxmoe.experiments.trained.export import export_run
from jaxmoe.experiments.trained.pruning import SCORES, Pruned, Pruner, prune_model
from jaxmoe.models import read_config, read_source
from tests.data.test_hub import NAME, hub, publish  # noqa: F401
from tests.experiments.run.test_distill import WORDS, save
from tests.models.checkpoints import bits, edit_tensors, tensors
from tests.models.test_prediction import DEEPSEEK
from tests.models.test_pruning import assert_keeps_bits
from tests.models.tiny import jaxmoe

slow = pytest.mark.slow
STORED = Path(__file__).parents[2] / "cli" / "stored_8f63599"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model with a prediction layer, some text, and some answers in other words."""
    folder, rng = tmp_path_factory.mktemp("it's $a folder"), np.random.default_rng(0)
    save(folder / "model", **DEEPSEEK, mtp_layers=1)
    # Smaller selection biases, so that every expert serves some tokens.
    biases = {name: t / 10 for name, t in tensors(folder / "model").items() if "e_score" in name}
    edit_tensors(folder / "model", biases)
    (folder / "model" / "hf_token.txt").write_text("private")

    def text(words):
        return " ".join(rng.choice(words, 7))

    records = {
        "text": [{"text": text(WORDS[1:20])} for _ in range(60)],
        "answers": [
            {"prompt": text(WORDS[20:]), "completion": f" {text(WORDS[20:])}"} for _ in range(30)
        ],
        "held out": [{"text": text(WORDS[1:])} for _ in range(4)],
    }
    records["pairs"] = [
        {"prompt": text(WORDS[1:]), "chosen": f" {text(WORDS[1:])}", "rejected": " " + WORDS[1]}
        for _ in range(60)
    ]
    for name, rows in records.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the command sets JAX's variables
    monkeypatch.setattr("jaxmoe.utils.caches.keep_compiled_programs", lambda: None)
    return lambda *args: (jaxmoe(*args), *capsys.readouterr())


def kept_of(folder):
    card = (folder / "README.md").read_text().partition("The base model's card")[0]
    listed = re.findall(r"layer (\d+)`: `(.*)`", card)
    return {int(layer): json.loads(experts) for layer, experts in listed}


def printed_commands(out):
    return [shlex.split(line) for line in re.findall(r"^  (?:Try: )?jaxmoe (.*)", out, re.M)]


def documents(rows):
    return {
        tuple(tokens[mask & (segments == segment)].tolist())
        for batch in rows.batches()
        for tokens, mask, segments in zip(
            *(np.asarray(batch[k]) for k in ("tokens", "mask", "segments")), strict=True
        )
        for segment in np.unique(segments[mask])
    }


@slow
@pytest.mark.full
def test_the_printed_command_heals_the_pruned_model_and_its_run_exports(
    files, command, tmp_path, monkeypatch
):
    # A random model's loss may fall, and then no healing would be advised.
    monkeypatch.setattr("jaxmoe.experiments.trained.pruning.LEAST_CHANGE", -np.inf)
    data = "--data", files / "text.jsonl", "--data", files / "answers.jsonl"
    nf4 = "--set", "lora.quantize=nf4"
    status, out, _ = command("prune", files / "model", "my pruned", *data, "--experts", 3, *nf4)
    assert status == 0 and len(re.findall(r"Held-out loss on .*: [\d.]+ -> [\d.]+", out)) == 2
    pruned = tmp_path / "my pruned"
    names = {file.name for file in pruned.iterdir()}
    assert names == {"README.md", "config.json", "model.safetensors", "tokenizer.json"}
    kept = kept_of(pruned)
    assert kept.keys() == {0, 1} and str(files) not in (pruned / "README.md").read_text()
    assert_keeps_bits(files / "model", pruned, kept, 4)

    train, export = printed_commands(out)
    status, _, said = command(*train, "--mesh", "1x1")
    assert status == 0, said
    assert command(*export)[0] == 0
    Path("my pruned-healed").rename("healed")
    assert read_config("healed") == read_config(pruned)
    assert bits(tmp_path / "healed").keys() == bits(pruned).keys()
    assert bits(tmp_path / "healed") != bits(pruned)

    # That run has adapters on NF4 experts, and only carries the prediction layer.
    trained_on = "--set", f"data.eval_path={files / 'answers.jsonl'}"
    again = "my pruned-healing", "again", *data[:2], "--experts", 2, *trained_on
    status, out, said = command("prune", *again)
    assert re.search(r"holds 2\d of .*30 held-out documents", said)
    assert status == 0 and "only carries" in said and "lora.quantize=nf4" in out
    kept = kept_of(tmp_path / "again") | {1: [0, 1]}
    assert_keeps_bits(tmp_path / "healed", tmp_path / "again", kept, 3)


@slow
def test_the_losses_and_sizes_are_those_of_the_folders_on_a_mesh_that_the_result_cannot_use(
    files, tmp_path, monkeypatch
):
    held, keys = files / "held out.jsonl", {"data.seq_len": 16}
    options = {"overrides": keys | {"data.eval_path": str(held)}}
    data = [files / "text.jsonl"]
    result = prune_model(files / "model", tmp_path, data, 3, mesh=make_mesh(2, 2), **options)
    folders, one = (files / "model", tmp_path), make_mesh(1, 1)
    expected = [evaluate_model(folder, held, mesh=one, overrides=keys).loss for folder in folders]
    assert result.losses == {str(held): pytest.approx(expected, rel=1e-5)}
    assert expected[0] != pytest.approx(expected[1], rel=1e-3)
    assert [*result.sizes] == [sum(len(t[2]) for t in bits(folder).values()) for folder in folders]
    (usage,) = Pruner(folders[0], data, 3, mesh=one, **options).measure()
    by_load = prune_model(folders[0], tmp_path / "load", data, 3, by="load", mesh=one, **options)
    assert str(result.kept) != str(by_load.kept)
    assert result.tokens == {str(held): 4 * 8}
    for kept, scores in ((result.kept, usage.saliency), (by_load.kept, usage.load)):
        dropped = [{*range(4)} - {*experts.tolist()} for experts in kept.values()]
        assert dropped == [{layer.argmin()} for layer in scores]

    # Here load and saliency give one loss, so the other ranking is the reverse.
    monkeypatch.setitem(SCORES, "load", lambda _: np.negative(usage.saliency))
    both = {
        by: prune_model(folders[0], tmp_path / f"by {by}", data, 3, by=by, mesh=one, **options)
        for by in SCORES
    }
    best, worst = sorted(both, key=lambda by: both[by].losses[str(held)][1])
    assert not both[best].better
    assert both[worst].better == {best: {str(held): both[best].losses[str(held)][1]}}


@slow
def test_a_run_that_moved_its_experts_is_pruned_as_its_export(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "placed", tmp_path / "placed"))
    count = load("run").config.layers[0].num_experts
    result = prune_model("run", "pruned", ["text.jsonl"], count - 1, mesh=make_mesh(1, 1))
    export_run(Path("run"), Path("whole"))
    assert_keeps_bits(Path("whole"), Path("pruned"), result.kept, count)
    assert "objective.teacher_step=2" in result.healing[0]
    assert read_source("pruned").tokenizer().get_vocab()


def test_the_held_out_documents_are_never_measured_and_tokens_limits_both(files):
    pruner = Pruner(files / "model", [files / "answers.jsonl"] * 2, 3)
    (measured,), (held,) = pruner.measured.values(), pruner.held_out.values()
    seen, unseen = documents(measured), documents(held)
    assert unseen and seen.isdisjoint(unseen) and len(seen | unseen) == 30
    keys = {"data.seq_len": 16, "data.holdout": 0.3}
    few = Pruner(files / "model", [files / "text.jsonl"], 3, tokens=128, overrides=keys)
    assert [rows.count for rows in (*few.measured.values(), *few.held_out.values())] == [8, 2]


@slow
def test_the_command_that_experts_advises_prunes_for_the_same_pairs(files, command, monkeypatch):
    def with_a_spare(usages):
        found = find(usages)
        return dataclasses.replace(found, spare=found.exists)

    monkeypatch.setattr("jaxmoe.experiments.report.expert_findings.find", with_a_spare)
    data = "--data", files / "pairs.jsonl", "--data", files / "held out.jsonl"
    flags = "--tokens", "512", "--set", "data.seq_len=32"
    _, out, said = command("experts", files / "model", *data, *flags)
    assert re.search(r"a random 3\d\d of the 1,\d+ tokens of pairs.jsonl. --tokens", said)
    assert "Measuring 32 tokens of held out.jsonl.\n" in said
    (prune,) = printed_commands(out)
    assert prune[2:] == ["pruned-3", "--experts", "3", "--data", str(data[1]), *flags]
    status, out, said = command(*prune)
    assert status == 0 and "tokens, which are too few" in out and not printed_commands(out), said


def test_healing_leaves_out_pairs_and_writes_beside_the_model(files):
    text, pairs = files / "text.jsonl", files / "pairs.jsonl"
    said = []
    pruner = Pruner(files / "model", [pairs, text], 3, say=said.append)
    train, export = map(shlex.split, pruner.healing_commands("-a b/"))
    assert format_override("data.path", str(text)) in train and "leave out" in said[-1]
    assert export[2:] == [train[train.index("--out") + 1], "./-a b-healed"]


@pytest.mark.parametrize(("after", "tokens"), [(2.00001, 999), (1.9, 1000), (2.5, 1000)])
def test_the_result_says_what_its_loss_supports(command, monkeypatch, files, after, tokens):
    better = {"load": {"a": 1.5}}
    result = Pruned({}, {"a": (2, after)}, {"a": tokens}, better, (2, 1), (2, 1), ["jaxmoe train"])
    monkeypatch.setattr("jaxmoe.experiments.trained.pruning.prune_model", lambda *_, **__: result)
    out = command("prune", files / "model", "out", "--data", "a", "--experts", 3)[1]
    assert f"over {tokens:,} tokens" in out and ("too few" in out) == (tokens < 1000)
    assert "With --by load it would be 1.5000" in out
    assert bool(printed_commands(out)) == ("KL" in out) == (after == 2.5)


def test_healing_names_the_commit_of_a_hub_data_set(files, hub):  # noqa: F811
    publish(hub, {"train.jsonl": (files / "text.jsonl").read_bytes()})
    healing, _ = Pruner(files / "model", [NAME], 3).healing_commands("pruned")
    assert re.search(f"data.path={NAME}@[0-9a-f]{{40}} ", healing)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("held out", {}, "too few to rank 4 experts. It takes 128 .* Give more data"),
        ("text", {"tokens": 9, "overrides": {"data.seq_len": 16}}, "16 tokens .* Raise --tokens"),
        ("text", {"overrides": {"data.holdout": 0}}, "Nothing of .* is held out"),
        ("text", {"overrides": {"steps": 3}}, "steps cannot be set in pruning"),
        ("text", {"overrides": {"data.seq_len": 2 * 10**9}}, "Lower data.seq_len"),
        ("text", {"step": "best"}, "not a run's folder"),
    ],
)
def test_bad_input_is_refused_before_a_weight_is_read(files, data, options, message):
    with pytest.raises(UsageError, match=message):
        Pruner(files / "model", [files / f"{data}.jsonl"], 3, **options)


def test_the_number_and_the_folder_are_checked_from_the_config_alone(files, command, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(files / "model" / "config.json", tmp_path / "model")
    for out, experts, message in (("out", 4, "Keep 2 or 3"), ("model", 3, "not an empty folder")):
        status, _, said = command("prune", "model", out, "--data", "none", "--experts", experts)
        assert status == 2 and message in said
    assert not (tmp_path / "out").exists()
