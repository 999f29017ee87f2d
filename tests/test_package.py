"""The package as a user meets it: imported, installed, and through its examples."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmoe

ROOT = Path(__file__).parents[1]


def run(*command, cwd=ROOT):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_only_the_core_and_starts_no_backend():
    code = "from jaxmoe import *; import sys, jax; jax.config.update('jax_num_cpu_devices', 3)"
    code += "; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code).split())
    extras = {
        "torch",
        "typer",
        "pydantic",
        "safetensors",
        "huggingface_hub",
        "tokenizers",
        "matplotlib",
    }
    assert not loaded & extras


def test_the_command_starts_without_jax_and_packages_are_attributes():
    code = "import sys, jaxmoe.cli.commands; print('jax' in sys.modules, jaxmoe.errors.__name__)"
    assert run(sys.executable, "-c", code).split() == ["False", "jaxmoe.errors"]
    assert jaxmoe.__getattr__("routing").TopK is jaxmoe.TopK
    assert {*jaxmoe.__all__} <= {*dir(jaxmoe)} and not hasattr(jaxmoe, "absent")


@pytest.mark.slow
def test_the_own_model_example_learns():
    losses = re.findall(r"loss (\S+)", run(sys.executable, "examples/own_model.py"))
    assert float(losses[-1]) < 1  # from ln 256 = 5.5


@pytest.mark.slow
def test_the_own_experts_example_agrees_across_meshes():
    assert float(run(sys.executable, "examples/own_experts.py").split()[-1]) < 1e-5


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git") or not (ROOT / ".git").exists(), reason="needs a clone")
def test_it_trains_without_torch_when_installed_from_a_wheel_or_a_git_url(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path)
    run(sys.executable, "-m", "venv", tmp_path / "env")
    pip, command = (tmp_path / "env/bin" / name for name in ("pip", "jaxmoe"))
    run(pip, "install", "--no-compile", *tmp_path.glob("*.whl"))
    assert "torch" not in run(pip, "list")
    run(command, "train", "--steps", "2", "--out", "wheel", cwd=tmp_path)
    assert len((tmp_path / "wheel/metrics.jsonl").read_text().splitlines()) == 2
    run(pip, "install", "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
    run(command, "train", "--steps", "2", "--out", "git", cwd=tmp_path)
    assert len((tmp_path / "git/metrics.jsonl").read_text().splitlines()) == 2
