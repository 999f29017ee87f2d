"""What every command does with its flags, its environment and Ctrl-C."""

import os
import subprocess
import sys

import jax
import pytest

from jaxmoe.cli import main
from jaxmoe.distributed import devices
from jaxmoe.utils import caches
from jaxmoe.workarounds.flags import autotune_separately

# Ctrl-C arrives inside an import that would swallow it, as a garbage-collection callback does.
INTERRUPTED_IMPORT = """
import runpy, signal, sys

class Finder:
    def find_spec(self, name, *_):
        if name == module:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                pass

module, sys.argv[1:] = sys.argv[1], ["train", "--check"]
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
runpy.run_module("jaxmoe", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["typer", "jax"])
def test_ctrl_c_while_starting_ends_the_command_quietly(module):
    command = [sys.executable, "-c", INTERRUPTED_IMPORT, module]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("train --steps 3 --steps -1", "--steps is given as 3 and as -1. Using the last, -1"),
        ("train --set steps=3 --set steps=-1", "steps is given as 3 and as -1. Using -1"),
        ("train --steps -1 --set steps=3", "steps is given as 3 and as -1. Using -1"),
        ("export absent out --step 1 --step=2", "--step is given as 1 and as 2"),
    ],
)
def test_a_repeated_flag_says_which_value_is_used(args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match=message), pytest.raises(SystemExit):
        main(args.split())


@pytest.mark.parametrize(
    ("given", "fraction"),
    [
        ({}, "0.92"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, "0.5"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, None),  # JAX refuses both at once
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, None),
    ],
)
def test_the_command_takes_the_whole_card_unless_told_otherwise(
    tiny, command, monkeypatch, given, fraction
):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(devices, "host_memory", lambda: 2**41)
    command(tiny, "--check", "--data", "absent")
    assert os.environ.get("XLA_CLIENT_MEM_FRACTION") == fraction
    assert os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] == "1638"  # 80% of the host


@pytest.mark.parametrize(
    ("cache", "before", "after"),
    [
        ("a", "--other", "--other --xla_gpu_shard_autotuning=false"),
        ("a", "--xla_gpu_shard_autotuning=true", "--xla_gpu_shard_autotuning=true"),
        (None, "--other", "--other"),
    ],
)
def test_processes_with_a_cache_do_not_share_autotuning(monkeypatch, cache, before, after):
    monkeypatch.setenv("XLA_FLAGS", before)
    earlier = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", cache)
    try:
        autotune_separately()
    finally:
        jax.config.update("jax_compilation_cache_dir", earlier)
    assert os.environ["XLA_FLAGS"] == after


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXMOE_CACHE", str(tmp_path / "file"))
    earlier = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        with pytest.warns(UserWarning, match=r"cannot be kept in .*file.*Set JAXMOE_CACHE"):
            caches.keep_compiled_programs()
        assert jax.config.jax_compilation_cache_dir is None
    finally:
        jax.config.update("jax_compilation_cache_dir", earlier)


def test_notes_on_a_gpus_arithmetic(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    tf32, order = devices.gpu_notes("tf32", resumed=True)
    assert "TF32" in tf32 and "deterministic" in order
    assert devices.gpu_notes("bf16", resumed=False) == []
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert devices.gpu_notes("fp32", resumed=True) == []


@pytest.mark.parametrize("words", ["train --out", "sweep --out", "export run", "upcycle dense"])
def test_a_url_is_not_taken_for_a_local_folder(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the command sets JAX's variables
    monkeypatch.setattr("jaxmoe.utils.caches.keep_compiled_programs", lambda: None)
    with pytest.raises(SystemExit, match="2"):
        main([*words.split(), "s3://bucket/run"])
    assert "s3://bucket/run is a URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
