import json
import subprocess
import sys

import numpy as np
import pytest

from parity.speed.timing import Timing, disagreement, shortlist, take_turns
from parity.speed.workloads import LayerWork


def test_contenders_alternate():
    order = []
    turns = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
    assert take_turns(turns, 3) == {"a": [1, 4, 5], "b": [2, 3, 6]}


def test_only_hopeless_baselines_are_left_out():
    assert list(shortlist({"a": lambda: 1.0, "b": lambda: 1.9, "c": lambda: 2.1})) == ["a", "b"]


def test_the_ratio_is_the_median_of_the_rounds():
    assert Timing("", "", 1.0, ours=[1, 2, 10], theirs=[2, 6, 1]).ratio == 2


@pytest.mark.parametrize(("ours", "agrees"), [(2.0, True), (2.01, False), (np.nan, False)])
def test_wrong_results_disagree(ours, agrees):
    error = disagreement({"a": 1.0, "b": ours}, {"a": 1.0, "b": 2.0})
    assert Timing("", "", 1.0, [1], [1], error, 1e-4).agrees == agrees


def test_the_workload_s_routing_is_uniform_or_all_to_k_experts():
    def load(skewed):
        arrays = LayerWork(4096, 1, 8, 2, d_model=16).arrays(skewed)
        return np.bincount(np.argsort(arrays["x"] @ arrays["gate"])[:, -2:].ravel(), minlength=8)

    assert np.abs(load(False) - 1024).max() < 128
    assert sorted(load(True)) == [0] * 6 + [4096] * 2


@pytest.mark.slow
@pytest.mark.full
def test_the_command_at_toy_sizes(tmp_path):
    pytest.importorskip("torch")
    flags = "--tiny --cpu --repeats 1 --no-torch-compile --only wide --only step --only parallel"
    command = [sys.executable, "-m", "parity", "speed", *flags.split(), "--json", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    assert "no guide to accelerators" in done.stdout
    rows = json.loads((tmp_path / "out").read_text())["rows"]
    assert [row["error"] is not None for row in rows] == [True, False, True, False, True, True]
    assert all(row["agrees"] and row["ratio"] > 0 for row in rows)
