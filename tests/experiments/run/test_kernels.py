"""Runs on a pretend card: their kernels are raced, stored and kept, and change no result."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxmoe
from jaxmoe import KernelChoice
from jaxmoe.data.documents import builtin_documents
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.run import kernels, train
from jaxmoe.kernels import Kernel, choice
from jaxmoe.kernels.triton.products import MatmulBlocks
from jaxmoe.tuning import tune
from tests.tuning.planted import Blocks, Card

pytestmark = pytest.mark.slow
MODEL = {"d_model": 16, "num_heads": 2, "d_hidden": 16, "num_layers": 2, "num_experts": 4}
SLOW, FAST = Blocks(0.3), Blocks(0.2)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXMOE_CACHE", "cache")
    (tmp_path / "text.txt").write_text("\n".join(builtin_documents())[:5000], "utf-8")


@pytest.fixture
def card(monkeypatch, tmp_path):
    card = Card(monkeypatch, tmp_path)
    card.blocks = [SLOW, FAST]

    def tuner(step, say, warn):
        return tune.Tuner(step, say, warn, lambda: card.now)

    monkeypatch.setattr(kernels, "Tuner", tuner)
    return card


def run(out, resume=False, **settings):
    data = {"path": "text.txt", "seq_len": 24, "batch_size": 4, "holdout": 0}
    common = {"steps": 3, "mesh": "1x1", "data": data, "schedule.warmup_steps": 0}
    return train(load_config(None, common | settings), out, resume=resume)


def dense_run(**settings):
    result = run("run", model=MODEL | {"num_layers": 1, "num_experts": 0}, **settings)
    return result.trainer.model(result.state).config.kernel.attention.blocks


def column(result, name):
    return [row[name] for row in RunFolder(result.folder).read_metrics()]


@pytest.mark.full
def test_full_training_and_lora_through_the_tuned_kernels_have_the_portable_losses(monkeypatch):
    full = {"model": MODEL, "mesh": "2x2"}
    expected = run("portable", kernel="portable", **full)
    jaxmoe.to_hf(jaxmoe.load("portable"), "base")
    lora = {
        "init": "base",
        "lora.rank": 2,
        "optimizer.learning_rate": 0.01,
        "data.tokenizer": "bytes",
    }
    cases = (full, expected), (lora, run("portable-lora", kernel="portable", **lora))

    monkeypatch.setattr(choice, "on_cpu", lambda: False)  # so the real kernels run, interpreted
    blocks = MatmulBlocks.candidates("float32")[-1]  # not the default; more would be slow
    monkeypatch.setattr(MatmulBlocks, "candidates", lambda _: [blocks])
    for number, (settings, expected) in enumerate(cases):
        result = run(f"tuned-{number}", **settings)
        kernel = result.trainer.model(result.state).config.kernel
        assert (kernel.experts, kernel.attention.backend) == (Kernel("triton", blocks), "triton")
        stored = RunFolder(result.folder).read_info()["kernels"]
        assert stored["experts"]["kernel"] == str(kernel.experts)
        assert not any(verdict["dropped"] for verdict in stored.values())
        for name in ("loss", "grad_norm"):
            np.testing.assert_allclose(column(result, name), column(expected, name), rtol=1e-4)
        # What leaves the run knows nothing of the card.
        assert not isinstance(jaxmoe.load(result.folder).config.kernel, KernelChoice)
        assert load_config(result.folder / "config.toml").kernel == "auto"


def test_a_resume_keeps_the_choice_on_the_same_card_only(card, tmp_path, capsys):
    assert dense_run(steps=1) == FAST
    shutil.rmtree("cache")
    card.blocks = [SLOW, FAST, Blocks(0.1)]
    assert dense_run(steps=2, resume=True) == FAST

    path = tmp_path / "run/run.json"
    info = json.loads(path.read_text())
    path.write_text(json.dumps(info | {"device_kind": "another"}))
    assert dense_run(steps=3, resume=True) == Blocks(0.1)

    del info["kernels"]  # as in a folder from before there was a race
    path.write_text(json.dumps(info))
    assert dense_run(steps=4, resume=True) == Blocks(0.1)
    assert "from an earlier race" in capsys.readouterr().err


@pytest.mark.parametrize("first", [990 * 10**6, ValueError("no such layout")])
def test_a_winner_gives_way_if_the_step_has_no_room_or_fails(first, card, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "peak_bytes", mock.Mock(side_effect=[first, 900 * 10**6]))
    assert dense_run(steps=1, memory=10**9) == SLOW
    said = capsys.readouterr().err
    assert "Using the default kernels, with which the step needs 900 MB" in said
    assert ("no such layout" in said) == isinstance(first, ValueError)
    assert "seconds=0.3" in RunFolder(Path("run")).read_info()["kernels"]["attention"]["kernel"]
