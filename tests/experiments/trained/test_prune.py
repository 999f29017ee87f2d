"""`jaxmoe prune`, from its scores to the export of the run that heals its result."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxmoe import UsageError, load, make_mesh
from jaxmoe.experiments.trained.evaluation import evaluate_model
from jaxmoe.experiments.trained.export import export_run
from jaxmoe.experiments.trained.pruning import Pruner, prune_model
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
def test_the_printed_command_heals_the_pruned_model_and_its_run_exports(files, command, tmp_path):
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

    status, _, said = command(*shlex.split(out.splitlines()[-1])[1:], "--mesh", "1x1")
    assert status == 0, said
    assert command("export", "runs/001", "healed")[0] == 0
    assert read_config("healed") == read_config(pruned)
    assert bits(tmp_path / "healed").keys() == bits(pruned).keys()
    assert bits(tmp_path / "healed") != bits(pruned)

    # That run has adapters on NF4 experts, and only carries the prediction layer.
    status, out, said = command("prune", "runs/001", "again", *data[:2], "--experts", 2)
    assert status == 0 and "only carries" in said and "lora.quantize=nf4" in out
    kept = kept_of(tmp_path / "again") | {1: [0, 1]}
    assert_keeps_bits(tmp_path / "healed", tmp_path / "again", kept, 3)


@slow
def test_the_losses_and_sizes_are_those_of_the_folders_on_a_mesh_that_the_result_cannot_use(
    files, tmp_path
):
    held, keys = files / "held out.jsonl", {"data.seq_len": 16}
    options = {"overrides": keys | {"data.eval_path": str(held)}}
    data = [files / "text.jsonl"]
    result = prune_model(files / "model", tmp_path, data, 3, mesh=make_mesh(2, 2), **options)
    folders, one = (files / "model", tmp_path), make_mesh(1, 1)
    expected = [evaluate_model(folder, held, mesh=one, overrides=keys).loss for folder in folders]
    assert result.losses == {"data.eval_path": pytest.approx(expected, rel=1e-5)}
    assert expected[0] != pytest.approx(expected[1], rel=1e-3)
    assert [*result.sizes] == [sum(len(t[2]) for t in bits(folder).values()) for folder in folders]
    (usage,) = Pruner(folders[0], data, 3, mesh=one, **options).measure()
    by_load = prune_model(folders[0], tmp_path / "load", data, 3, by="load", mesh=one, **options)
    assert str(result.kept) != str(by_load.kept)
    for kept, scores in ((result.kept, usage.saliency), (by_load.kept, usage.load)):
        dropped = [{*range(4)} - {*experts.tolist()} for experts in kept.values()]
        assert dropped == [{layer.argmin()} for layer in scores]


@slow
def test_a_run_that_moved_its_experts_is_pruned_as_its_export(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "placed", tmp_path / "placed"))
    count = load("run").config.layers[0].num_experts
    result = prune_model("run", "pruned", ["text.jsonl"], count - 1, mesh=make_mesh(1, 1))
    export_run(Path("run"), Path("whole"))
    assert_keeps_bits(Path("whole"), Path("pruned"), result.kept, count)
    assert "objective.teacher_step=2" in result.healing
    assert read_source("pruned").tokenizer().get_vocab()


def test_the_held_out_documents_are_never_measured_and_tokens_limits_both(files):
    pruner = Pruner(files / "model", [files / "answers.jsonl"] * 2, 3)
    (measured,), (held,) = pruner.measured.values(), pruner.held_out.values()
    seen, unseen = documents(measured), documents(held)
    assert unseen and seen.isdisjoint(unseen) and len(seen | unseen) == 30
    keys = {"data.seq_len": 16, "data.holdout": 0.3}
    few = Pruner(files / "model", [files / "text.jsonl"], 3, tokens=128, overrides=keys)
    assert [rows.count for rows in (*few.measured.values(), *few.held_out.values())] == [8, 2]


def test_healing_names_the_commit_of_a_hub_data_set(files, hub):  # noqa: F811
    publish(hub, {"train.jsonl": (files / "text.jsonl").read_bytes()})
    healing = Pruner(files / "model", [NAME], 3).healing_command("pruned")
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
