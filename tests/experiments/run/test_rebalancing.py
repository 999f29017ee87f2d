"""A run moves its experts when that pays, and decides the same after a resume."""

import dataclasses
import shutil

import numpy as np
import pytest

import jaxmoe
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.hardware import PROFILES
from jaxmoe.experiments.run import rebalancing, train
from jaxmoe.experiments.run.job import Job
from tests.cli.reading import arrays, column, rows
from tests.reference import assert_close, assert_identical

SLOW_TO_COMPUTE = dataclasses.replace(PROFILES["cpu"], fp32_flops=1e3)
STEPS, EVEN_FROM = 9, 6


def batches(step):
    """At first the two experts of device 0 take 7 in 8 tokens. Later all take the same."""
    shares = [4, 3, 1, 0] if step < EVEN_FROM else [2, 2, 2, 2]
    x = np.random.default_rng(step).standard_normal((256, 4), np.float32)
    return {"x": x, "routes": np.tile(np.repeat(np.arange(4), shares), 32)[:, None]}


def loss_fn(moe, batch):
    y, stats = moe(batch["x"], routes=batch["routes"])
    return jaxmoe.Loss(((y - batch["x"]) ** 2).mean(), stats=stats)


def model(rngs):
    return jaxmoe.MoE(4, 4, 4, router=jaxmoe.TopK(1), rngs=rngs)


@pytest.fixture(scope="module")
def trainers():
    return []


@pytest.fixture
def run(trainers, tmp_path, monkeypatch):
    """All runs share one trainer, and so its two compilations."""
    make = Job.trainer

    def trainer(job):
        trainers[:] = trainers or [make(job)]
        return trainers[0]

    def run(name, steps=STEPS, resume=False, **settings):
        schedule = {"kind": "constant", "warmup_steps": 0}
        settings |= {"mesh": "1x2", "steps": steps, "optimizer": "sgd", "schedule": schedule}
        parts = {"model": model, "loss_fn": loss_fn, "batches": batches}
        return train(load_config(None, settings), tmp_path / name, resume=resume, **parts).folder

    monkeypatch.setattr(Job, "trainer", trainer)
    return run


def moves(folder):
    return {row["step"]: row["placement"] for row in rows(folder) if "placement" in row}


def test_experts_are_placed_while_it_pays_with_or_without_a_break(run, monkeypatch, capsys):
    off = run("off", rebalance_every=0)
    monkeypatch.setitem(PROFILES, "cpu", SLOW_TO_COMPUTE)
    unbroken = run("unbroken")
    assert "has 1.00 times the mean, where it had 1.75" in capsys.readouterr().err
    assert moves(unbroken) == {2: [[0, 2, 3, 1]], 8: [[0, 1, 2, 3]]} and not moves(off)
    assert column(off, "busiest_share") == [1.75] * EVEN_FROM + [1] * 3
    assert column(unbroken, "busiest_share") == [1.75] * 2 + [1] * 7
    assert column(unbroken, "rounds") == [2] * 2 + [1] * 7
    assert rows(unbroken)[2]["busiest_share_in_order"] == 1.75
    assert_close(arrays(unbroken), arrays(off))

    run("broken", steps=1)  # between a proposal and its trial
    broken = run("broken", steps=3, resume=True)
    stopped = shutil.copytree(broken, broken.with_name("stopped"))
    run("broken", resume=True)
    assert moves(broken) == moves(unbroken) and column(broken, "loss") == column(unbroken, "loss")
    assert_identical(arrays(broken), arrays(unbroken))
    run("stopped", steps=4, resume=True, rebalance_every=0)
    assert column(stopped, "busiest_share")[2:] == [1, 1.75]


def test_a_run_says_why_experts_stay_unless_told_to_move_them(run, monkeypatch, capsys):
    assert not moves(run("small", steps=2))
    assert "would cost more than it saves" in capsys.readouterr().err
    assert list(moves(run("told", steps=2, rebalance_every=3))) == [1]
    monkeypatch.setattr(rebalancing, "device_memory", lambda _: 1)
    assert not moves(run("full", steps=2, rebalance_every=3))
    assert capsys.readouterr().err.count("No expert is moved: that needs") == 1


def test_a_run_from_before_placement_goes_on_without_it(run, monkeypatch):
    monkeypatch.setitem(PROFILES, "cpu", SLOW_TO_COMPUTE)
    with monkeypatch.context() as patch:
        patch.setattr(rebalancing.Rebalancer, "extra", lambda _: {})
        run("old", steps=1)
    run("old", steps=2, resume=True)
    assert not moves(run("old", steps=5, resume=True))
