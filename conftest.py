"""Tests and doctests get 8 simulated CPU devices, unless JAX_PLATFORMS names another platform."""

import atexit
import gc
import os
import shutil
import tempfile
from importlib.metadata import version
from importlib.util import find_spec

# A run's workers and subprocesses share this folder. `.ci/run` sets one for all of its stages.
if "TEST_RUN_DIR" not in os.environ:
    os.environ["TEST_RUN_DIR"] = tempfile.mkdtemp(prefix="jaxmoe-tests-")
    atexit.register(shutil.rmtree, os.environ["TEST_RUN_DIR"], ignore_errors=True)

# TRL imports these clients if they are installed, and both report usage by default.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")

os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":
    # The programs here are tiny, so compiling is most of the cost.
    flags = "--xla_backend_optimization_level=0"
    if version("jaxlib").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)

# Compile each program once in a run. JAX's key covers the program, its devices, XLA's version and
# its flags, but not names and source lines, nor the options that dump the compiler's output.
# The H100 tests read those, so an environment with a GPU plugin gets no cache.
if not find_spec("jax_plugins"):
    os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(os.environ["TEST_RUN_DIR"], "programs")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import jax
import pytest
from hypothesis import settings

pytest_plugins = ["tests.outcomes"]

gc.set_threshold(50_000, 20, 20)  # tracing makes many objects, and JAX's caches keep them
jax.config.update("jax_num_cpu_devices", 8)
jax.devices()  # starts the backend, so that no test can change that number
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def doctests_write_outside_the_repository(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
