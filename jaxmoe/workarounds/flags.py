"""XLA's flags and compiler options. One that the user has set in `XLA_FLAGS` is left alone."""

import os
import re

import jax
from jax.sharding import Mesh
from jaxlib import version as jaxlib

Options = dict[str, bool | int | str]


def step_options(mesh: Mesh, offloads: bool = False) -> Options:
    """Return the compiler options for a training step on the mesh's devices, present or not.

    On GPUs, the latency-hiding scheduler overlaps computation with collectives. It is turned on for
    every version. It overlaps only two copies from host memory at a time, but a model that
    `offloads` has one for each weight of a block. Seen on JAX 0.10.2.
    """
    options: Options = {"xla_gpu_enable_latency_hiding_scheduler": True}
    if offloads:
        options["xla_gpu_experimental_parallel_async_compute_limit"] = 1024
    return _not_given(options) if mesh.devices.flat[0].platform == "gpu" else {}


def run_once_options(mesh: Mesh) -> Options:
    """Return the compiler options for a program that runs once, such as a model's initialisation.

    XLA:CPU spends longer optimising it than running it. Level 0 would be quicker still, but rounds
    the weights differently. Seen on JAX 0.10.2.
    """
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    return _not_given({"xla_backend_optimization_level": 1}) if on_cpu else {}


def allow_ragged_all_to_all_between_hosts() -> None:
    """Let `ragged_all_to_all` fall back on NCCL's sends and receives. Call it before JAX starts.

    Without that, the XLA of jaxlib 0.11.1 to 0.12.2 refuses it at run time between hosts. The range
    is closed because XLA aborts on a flag that it does not know.
    """
    if (0, 11, 1) <= jaxlib.__version_info__[:3] <= (0, 12, 2):
        _add_flags({"xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": "true"})


def extend_cpu_collective_timeouts() -> None:
    """Give simulated devices time to reach a collective. Call it before JAX starts.

    They take turns on few cores, and XLA aborts the process if one is 40 s late. Seen on JAX
    0.10.2.
    """
    timeouts: Options = {
        "xla_cpu_collective_call_warn_stuck_timeout_seconds": 300,
        "xla_cpu_collective_call_terminate_timeout_seconds": 1800,
    }
    if _not_given(timeouts) == timeouts:  # if the user set one, our other might not suit it
        _add_flags(timeouts)


def autotune_separately() -> None:
    """Keep one process's compilation cache hit from hanging the others. Call it before JAX starts.

    XLA splits a GPU program's autotuning among the processes, and each waits for all the results.
    One that finds the program in its cache never sends its part, and only process 0 writes a cache.
    This has not been seen on a GPU, so it is done on every version.
    """
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] and settings["jax_enable_compilation_cache"]:
        _add_flags({"xla_gpu_shard_autotuning": "false"})


def _not_given(options: Options) -> Options:
    given = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: value for name, value in options.items() if name not in given}


def _add_flags(flags: Options) -> None:
    for name, value in _not_given(flags).items():
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --{name}={value}".strip()
