"""The examples of DPO and distillation learn, and give the same losses on a mesh."""

import json
import math
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

pytestmark = pytest.mark.slow


def run(name, out, mesh):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    result = example["main"](out / mesh, mesh)
    rows = map(json.loads, (result.folder / "metrics.jsonl").read_text().splitlines())
    return result, [row for row in rows if "loss" in row]


def assert_same_start(rows, others):
    losses = [[row["loss"] for row in each[:3]] for each in (rows, others)]
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_dpo(tmp_path):
    _, rows = run("dpo", tmp_path, "2x2")
    assert rows[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)  # the model is the reference
    assert rows[-1]["loss"] < 0.3 and rows[-1]["accuracy"] == 1
    assert_same_start(rows, run("dpo", tmp_path, "1x1")[1])


def test_distillation(tmp_path):
    result, rows = run("distillation", tmp_path, "2x2")
    assert rows[-1]["kl"] < rows[0]["kl"] / 3
    states = result.trainer.init(0), result.state
    teachers = [nnx.state(result.trainer.model(state).teacher, nnx.Param) for state in states]
    jax.tree.map(np.testing.assert_array_equal, *teachers)
    assert_same_start(rows, run("distillation", tmp_path, "1x1")[1])
