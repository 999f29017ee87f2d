"""Which kernel runs, given the device being compiled for and the dtype."""

import functools
import importlib.util
import logging

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmoe.errors import UsageError, check_choice
from jaxmoe.kernels.device import compute_capability, device_kind, is_present

KERNELS = ("auto", "triton", "tokamax", "portable", "xla")
_HALF = (jnp.bfloat16, jnp.float16)
_WIDEST_HEAD = 256


def choose_grouped(kernel: str, dtype: DTypeLike) -> str:
    """The grouped matmul that will run: "triton", "tokamax", "batched", "tiles" or "ragged_dot"."""
    check_choice("kernel", kernel, KERNELS)
    if kernel == "xla":
        return "ragged_dot"
    obstacles = {"triton": triton_obstacle(dtype), "tokamax": tokamax_obstacle(dtype)}
    if kernel in obstacles:
        if obstacles[kernel]:
            raise UsageError(f'kernel="{kernel}" {obstacles[kernel]}. Use kernel="auto".')
        return kernel
    if device_kind() == "cpu":
        return "tiles"
    if kernel == "portable":
        return "batched"
    chosen = next((name for name, obstacle in obstacles.items() if not obstacle), "batched")
    if chosen != "triton":
        _say_once(f"The experts use the {chosen} kernel: the fused one {obstacles['triton']}.")
    return chosen


def choose_attention(kernel: str, q: Array, v: Array, *, segments: bool, sinks: bool) -> str:
    """The attention that will run: "cudnn", "triton" or "portable". Only shapes are read."""
    check_choice("kernel", kernel, KERNELS)
    no_triton = triton_obstacle(q.dtype)
    if max(q.shape[-1], v.shape[-1]) > _WIDEST_HEAD:
        no_triton = f"takes heads of up to {_WIDEST_HEAD} features"
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size > 1 and not mesh.manual_axes:
        no_triton = "runs on one device at a time, as in a Trainer or a shard_map"
    if kernel == "triton":
        if no_triton:
            raise UsageError(f'Attention with kernel="triton" {no_triton}. Use kernel="auto".')
        return kernel
    if kernel == "portable" or device_kind() == "cpu":
        return "portable"
    no_cudnn = cudnn_obstacle(q, v, segments, sinks)
    if not (no_cudnn or segments):
        return "cudnn"
    if not no_triton:
        return "triton"
    if not no_cudnn:
        _say_once(f"Attention gives cuDNN a dense mask: the kernel that needs none {no_triton}.")
        return "cudnn"
    _say_once(f"Attention uses the portable form: cuDNN {no_cudnn}, and Triton {no_triton}.")
    return "portable"


def triton_obstacle(dtype: DTypeLike) -> str | None:
    """Why the Triton kernels cannot run, if they cannot. On CPUs they are interpreted."""
    if jax.__version_info__ >= (0, 12, 2):
        return f"needs JAX below 0.12.2, not {jax.__version__} (pip install 'jax<0.12.2')"
    if device_kind() != "cpu" and compute_capability() < 8:
        return f"needs an NVIDIA GPU, Ampere or later, not {device_kind()}"
    if jnp.dtype(dtype) not in (*_HALF, jnp.float32):
        return f"needs bf16, fp16 or fp32, not {jnp.dtype(dtype).name}"
    return None


def tokamax_obstacle(dtype: DTypeLike) -> str | None:
    """Why Tokamax's grouped matmul cannot run, if it cannot."""
    if compute_capability() != 9 or not is_present():
        return "needs an NVIDIA Hopper GPU to be present"
    if jnp.dtype(dtype) not in _HALF:
        return f"needs bf16 or fp16, not {jnp.dtype(dtype).name}"
    if importlib.util.find_spec("tokamax") is None:
        return "is not installed (pip install tokamax)"
    return None


def cudnn_obstacle(q: Array, v: Array, segments: bool, sinks: bool) -> str | None:
    """Why cuDNN's attention cannot take these inputs, if it cannot."""
    capability, length, width = compute_capability(), q.shape[1], q.shape[-1]
    widest = 256 if capability == 9 else 128
    if capability < 8 or not is_present():
        return "needs an NVIDIA GPU, Ampere or later, to be present"
    if q.dtype not in _HALF:
        return f"needs bf16 or fp16, not {q.dtype.name}"
    if width != v.shape[-1] or width % 8 or width > widest:
        return f"needs one head size for keys and values, a multiple of 8 up to {widest}"
    if sinks:
        return "has no attention sinks"
    if length == 1 or (segments and length % 2):
        return "needs more than one position, and an even number of them with a mask"
    return None


@functools.cache
def _say_once(message: str) -> None:
    logging.getLogger("jaxmoe").warning(message)
