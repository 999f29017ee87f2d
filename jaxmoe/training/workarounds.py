"""The options that XLA compiles a step with."""

import os
import re

from jax.sharding import Mesh

GPU_OPTIONS: dict[str, bool | int | str] = {"xla_gpu_enable_latency_hiding_scheduler": True}


def compiler_options(mesh: Mesh) -> dict[str, bool | int | str]:
    """The options for the mesh's devices, present or not, less those that `XLA_FLAGS` sets."""
    if mesh.devices.flat[0].platform != "gpu":
        return {}
    given = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: value for name, value in GPU_OPTIONS.items() if name not in given}
