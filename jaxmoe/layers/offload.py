"""Move a `Stack`'s frozen weights to host memory, if they fit there.

A parameter's metadata says where it is to be loaded. A program needs none of it, because an array's
type says which memory it is in.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx

from jaxmoe.distributed.devices import PINNED_LIMIT, host_memory, pinned_limit
from jaxmoe.errors import UsageError
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.host_arrays import host_sharding, is_on_host
from jaxmoe.layers.params import stacked_axes
from jaxmoe.layers.state import Path, variables
from jaxmoe.utils.units import format_bytes
from jaxmoe.workarounds.host_memory import reserve_pinned


def is_offloaded(path: Path, value: Any) -> bool:
    """Match the parameters that belong in host memory. It is an NNX filter."""
    return isinstance(value, nnx.Param) and value.get_metadata().get("offloaded", False)


def offload_base(model: nnx.Module) -> None:
    """Mark the parameters of `model`'s stacks, adapters aside, and move them to host memory.

    Shapes and traced arrays are only marked.
    """
    base = variables(model, nnx.All(nnx.Param, nnx.Not(is_adapter))).values()
    if not (params := [param for param in base if stacked_axes(param)]):
        raise UsageError(
            f"offload fetches the blocks of a jaxmoe.Stack in turn, and {type(model).__name__} has "
            "none with parameters. Stack its layers, or leave offload out."
        )
    for param in params:
        param.set_metadata(offloaded=True)
    moving = [p for p in params if _is_concrete(p.get_value()) and not is_on_host(p.get_value())]
    reserve_host_memory(param.get_value() for param in moving)
    for param in moving:
        value = param.get_value()
        param.set_value(jax.device_put(value, host_sharding(value)))


def reserve_host_memory(arrays: Iterable[Any]) -> None:
    """Make room in host memory for arrays of these shapes and shardings, or refuse them."""
    size = 0
    devices: set[Any] = set()
    for x in arrays:
        sharding = host_sharding(x)
        size += math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize + 256  # XLA's alignment
        devices |= sharding.addressable_devices
    if devices:
        check_host_memory(size, len(devices), pinned=next(iter(devices)).platform == "gpu")
    for device in devices:
        reserve_pinned(device, size)


def check_host_memory(size: int, devices: int, pinned: bool) -> None:
    """Refuse `size` bytes of offloaded weights for each of this machine's `devices`."""
    have, limit = host_memory(), pinned_limit()
    start = f"The offloaded base takes {format_bytes(size * devices)} of host memory"
    smaller = 'hold the experts in 4 bits with quantize = "nf4", or use a machine with more memory'
    if size * devices > have:
        raise UsageError(f"{start}, but this machine has {format_bytes(have)}. Either {smaller}.")
    if not pinned:
        return
    exact = f"{PINNED_LIMIT}={math.ceil(size / 2**30) + 1}"
    if size > limit:
        raise UsageError(
            f"{start}, but XLA may pin only {format_bytes(limit * devices)} of this machine's "
            f"{format_bytes(have)}. Set {exact} before JAX starts, {smaller}."
        )
    if (taken := devices * min(1 << (size - 1).bit_length(), limit)) > have:
        raise UsageError(
            f"{start}, which XLA would round up to {format_bytes(taken)}, but this machine has "
            f"{format_bytes(have)}. Set {exact} before JAX starts."
        )


def _is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
