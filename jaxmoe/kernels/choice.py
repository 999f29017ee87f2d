"""Which kernel runs, given the device being compiled for and the dtype."""

import functools
import importlib.util
import logging
import re

import jax
import jax.numpy as jnp
from jax.extend import backend
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmoe.errors import check_choice

KERNELS = ("auto", "portable", "xla")
_HALF = (jnp.bfloat16, jnp.float16)
# The cards on which Tokamax has all three products of a training step.
_HOPPER = re.compile(r"\bG?H(20|100|200|800)\b")


def device_kind() -> str:
    """The kind of device in the current mesh, which need not be present, or else the default's."""
    device = jax.sharding.get_abstract_mesh().abstract_device or backend.get_default_device()
    return device.device_kind


def choose_grouped(kernel: str, dtype: DTypeLike) -> str:
    """The grouped matmul that will run: "tiles", "tokamax", "batched" or "ragged_dot"."""
    check_choice("kernel", kernel, KERNELS)
    kind = device_kind()
    if kernel == "xla":
        return "ragged_dot"
    if kind == "cpu":
        return "tiles"
    if kernel == "portable":
        return "batched"
    if not _HOPPER.search(kind):
        obstacle = f"needs an NVIDIA Hopper GPU, not {kind}"
    elif jnp.dtype(dtype) not in _HALF:
        obstacle = f"needs bf16 or fp16, not {jnp.dtype(dtype).name}"
    elif importlib.util.find_spec("tokamax") is None:
        obstacle = "is not installed (pip install 'jaxmoe[cuda12]')"
    else:
        return "tokamax"
    _say_once(f"The experts use the portable grouped matmul: Tokamax's kernel {obstacle}.")
    return "batched"


def cudnn_applies(q: Array, v: Array, segments: bool, sinks: bool) -> bool:
    """Whether cuDNN's fused attention takes these inputs on this device."""
    if device_kind() == "cpu":
        return False
    device, width = backend.get_default_device(), q.shape[-1]
    capability = float(device.compute_capability) if "NVIDIA" in device.device_kind else 0
    widest = 256 if 9 <= capability < 10 else 128
    if capability < 8:
        obstacle = "needs an NVIDIA GPU, Ampere or later, to be present"
    elif q.dtype not in _HALF:
        obstacle = f"needs bf16 or fp16, not {q.dtype.name}"
    elif width != v.shape[-1] or width % 8 or width > widest:
        obstacle = f"needs one head size for keys and values, a multiple of 8 up to {widest}"
    elif sinks:
        obstacle = "has no attention sinks"
    elif segments and q.shape[1] % 2:
        obstacle = "needs an even sequence length for masked or packed batches"
    else:
        return True
    _say_once(f"Attention uses the portable form: cuDNN's kernel {obstacle}.")
    return False


@functools.cache
def _say_once(message: str) -> None:
    logging.getLogger("jaxmoe").warning(message)
