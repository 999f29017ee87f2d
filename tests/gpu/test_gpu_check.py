"""Tests that `make gpu-check` can fail. `make test-rehearsal` runs all of it on the CPU."""

import json
import math
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil
import pytest

from benchmarks.gpu_check import schedule, supervisor
from benchmarks.gpu_check.findings import Machine, Report, Session, summarise
from benchmarks.gpu_check.programs import check_fast_kernels, largest_error
from benchmarks.gpu_check.schedule import Part, Stage

ROOT = Path(__file__).parents[2]
PARTS = """
import os, subprocess, sys, time

def fine(report): report.check("it", True)
def idle(report): report.figure("it", 1.0, "")
def raises(report): raise ValueError("wrong")

def dies(report):
    report.check("before", True)
    os._exit(3)

def busy(report):
    (report.session.scratch / "busy").touch()
    time.sleep(1)
    report.check("it", True)

def timed(report):
    while not (report.session.scratch / "busy").exists():
        time.sleep(0.01)
    with report.session.alone_on_the_card():
        report.check("it", True)

also_timed = timed

def hangs(report):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    report.figure("child", child.pid, "")
    time.sleep(600)
"""


@pytest.fixture
def session(tmp_path):
    session = Session(tmp_path / "out", tmp_path, rehearsal=False, torch_compile=True)
    session.begin()
    return session


def run(session, monkeypatch, *stages):
    (session.scratch / "parts.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", str(session.scratch))
    stages = [Stage(limit, tuple(Part(n, f"parts:{n}") for n in names)) for limit, names in stages]
    supervisor.run_stages(stages, session, 1)
    return session.findings()


def test_a_part_that_raises_dies_or_checks_nothing_fails_and_hides_no_other(session, monkeypatch):
    found = run(session, monkeypatch, (600, ["raises", "dies", "idle"]), (600, ["fine"]))
    assert {(f.part, f.detail) for f in found if f.status == "FAILED"} == {
        ("raises", "ValueError: wrong"),
        ("dies", "Its process ended with status 3."),
        ("idle", "It checked nothing."),
    }
    assert [f.part for f in found if f.status == "passed"] == ["dies", "fine"]
    assert "ValueError: wrong" in session.log.read_text()
    assert "FAILED: 2 checks passed and 3 failed" in summarise(session, ())


@pytest.mark.slow
def test_a_part_that_hangs_is_ended_with_its_children(session, monkeypatch):
    child, ending, after = run(session, monkeypatch, (10, ["hangs"]), (600, ["fine"]))
    assert (ending.status, after.status) == ("FAILED", "passed")
    assert "in hangs" in session.log.read_text()
    time.sleep(0.5)
    pid = int(child.value)
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_timed_work_waits_for_other_parts_and_not_for_more_of_its_kind(session, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    found = run(session, monkeypatch, (600, ["timed", "also_timed", "busy"]))
    assert found[0].part == "busy" and [f.status for f in found] == 3 * ["passed"]


def test_the_limits_for_one_gpu_add_up_to_less_than_the_promise(session):
    session.describe(Machine("card", 1, 80 * 10**9, {}))
    assert sum(stage.seconds for stage in schedule.stages(session, ())) < 60 * schedule.MINUTES
    list(schedule.stages(session, ["collectives"]))
    assert [finding.status for finding in session.findings()] == ["not run", "FAILED"]


def test_nan_and_the_portable_kernels_fail_but_a_missed_target_does_not(session):
    report, x = Report(session, "part"), jnp.ones(3)
    report.within("nan", largest_error([x, x.at[1].set(math.nan)], [x, x]), 1.0)
    check_fast_kernels(report, "abs", jax.jit(abs).lower(x))
    report.target("speed", 1.2, 1.3, "x")
    assert [finding.status for finding in session.findings()] == ["FAILED", "FAILED", "missed"]


@pytest.mark.skipif(not find_spec("torch"), reason="needs the parity extra")
def test_without_a_gpu_it_fails_and_says_so(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--out", tmp_path, "--minutes", "60"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1
    assert "JAX found no GPU" in (tmp_path / "summary.txt").read_text()
    assert json.loads((tmp_path / "results.jsonl").read_text())["status"] == "FAILED"
