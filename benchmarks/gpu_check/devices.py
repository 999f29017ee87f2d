"""Find the GPUs. Without one that JAX can use, nothing else runs."""

from importlib import metadata

import jax
import jax.numpy as jnp

from benchmarks.gpu_check.findings import Machine, Report
from benchmarks.gpu_check.sizes import LEAST_MEMORY

_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "tokamax", "torch", "transformers")


def check(report: Report) -> None:
    session, devices = report.session, jax.devices()
    card, memory = devices[0].device_kind, 0
    if not session.rehearsal:
        if devices[0].platform != "gpu":
            advice = (
                "JAX found no GPU. Check nvidia-smi and install the cuda13 or cuda12 extra, or "
                "run the same code on the CPU with ARGS=--rehearse."
            )
            return report.check("a GPU", False, advice)
        memory = devices[0].memory_stats()["bytes_limit"]
        if memory < LEAST_MEMORY:
            sizes = f"JAX may use {memory / 1e9:.0f} GB, and needs {LEAST_MEMORY / 1e9:.0f}."
            return report.check("enough memory", False, sizes)
    ones = [jnp.ones((64, 64), jnp.bfloat16, device=device) for device in devices]
    works = all(bool((x @ x == 64).all()) for x in ones)
    report.check("JAX multiplies on each device", works, f"{len(devices)} x {card}")
    versions = {
        name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)
    }
    session.describe(Machine(card, len(devices), memory, versions))
