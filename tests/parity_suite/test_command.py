import json
import subprocess
import sys
from dataclasses import replace

import jax
import pytest

from jaxmoe import UsageError
from parity import __main__ as command
from parity.compare import machine as machines
from parity.compare.results import Comparison, NearTie
from parity.reference.launch import RankError
from parity.suite import cases, runner

WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = sys.modules["transformers"] = None
runpy.run_module("parity", run_name="__main__")
"""


def run(*args, prefix=("-m", "parity")):
    return subprocess.run(
        [sys.executable, *prefix, *map(str, args)], capture_output=True, text=True, timeout=1200
    )


@pytest.fixture
def main(monkeypatch, capsys, machine):
    """Return a function that runs the command in this process, whose JAX is already set up."""
    monkeypatch.setattr(machines, "configure", lambda cpu: None)

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["parity", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            command.main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


@pytest.mark.slow
def test_the_command_prints_a_table_and_writes_json(machine, tmp_path):
    path = tmp_path / "new" / "parity.json"
    done = run("-k", "layer-2x2", "--dtype", "fp32", "--cpu", "--json", path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "layer-2x2-fp32" in done.stdout and "ran on cpu, over gloo" in done.stdout
    (case,) = json.loads(path.read_text())["cases"]
    assert case["passed"] and case["scenario"] is None and 0 < case["error"] <= case["tolerance"]


def test_without_torch_help_works_and_a_run_names_the_extra():
    assert "--full" in run("--help", prefix=("-c", WITHOUT_TORCH)).stdout
    done = run(prefix=("-c", WITHOUT_TORCH))
    assert done.returncode == 2 and "jaxmoe[parity]" in done.stderr
    assert "Traceback" not in done.stderr


def test_failures_near_ties_and_dead_ranks_are_reported_apart(main, monkeypatch, tmp_path):
    def wrong(setup):
        result = Comparison(near_ties=[NearTie("layer 0", 7, 1e-7)])
        result.close("some gradient", [2.0], [1.0])
        return result

    def dead(setup):
        raise RankError("Rank 2 of 4 died (SIGKILL).")

    (real,) = cases.select(["groups-1x1"])
    planted = [replace(real, subject=check.__name__, check=check) for check in (wrong, dead)]
    monkeypatch.setattr(cases, "CASES", [*planted, real])
    code, text = main("--json", tmp_path / "out.json")
    assert code == 1 and "1 of 3 cases passed" in text
    assert "FAIL   some gradient" in text and "layer 0, token 7" in text and "Rank 2 of 4" in text
    written = json.loads((tmp_path / "out.json").read_text())
    assert [case["passed"] for case in written["cases"]] == [False, False, True]


def test_mistakes_stop_the_command_before_it_runs(main, tmp_path):
    for args, message in [
        (["--json", tmp_path], "needs a file"),
        (["--timeout", "0"], "--timeout"),
        (["--mesh", "5x5"], "No case has the mesh"),
        (["--full", "speed"], "after `speed`"),
    ]:
        code, text = main(*args)
        assert code == 2 and message in text and "passed" not in text


def test_cases_too_large_for_the_machine_are_named_not_passed(machine, capsys):
    small = replace(machine, devices=1)
    assert runner.run_suite(cases.select(["groups-1x1", "groups-1x2"]), small, None)
    assert "groups-1x2" in capsys.readouterr().out.split("Not run")[1]
    with pytest.raises(UsageError, match="--cpu"):
        runner.run_suite(cases.select(["groups-1x2"]), small, None)


def test_cases_that_lack_a_package_are_named_not_passed(machine, capsys, tmp_path):
    (real,) = cases.select(["groups-1x1"])
    lacking = replace(real, subject="lacking", needs=("json", "absent_peer"))
    assert runner.run_suite([real, lacking], machine, tmp_path / "out.json")
    assert "Not run, as they need absent-peer (pip install" in capsys.readouterr().out
    assert json.loads((tmp_path / "out.json").read_text())["not_run"] == [lacking.name]
    with pytest.raises(UsageError, match="need absent-peer"):
        runner.run_suite([lacking], machine, None)


@pytest.mark.parametrize(
    ("platform", "torch_gpus", "accepted"),
    [("gpu", 0, False), ("cpu", 8, False), ("gpu", 4, False), ("tpu", 0, False), ("gpu", 8, True)],
)
def test_both_sides_must_see_the_same_gpus(platform, torch_gpus, accepted, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(machines, "launch", lambda *args, **kwargs: [torch_gpus])
    if accepted:
        assert machines.detect().gpu
    else:
        with pytest.raises(UsageError, match="--cpu"):
            machines.detect()


@pytest.mark.gpu
def test_the_default_set_on_gpus():
    pytest.importorskip("torch")
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    done = run()
    assert done.returncode == 0 and "over NCCL" in done.stdout, done.stdout + done.stderr
