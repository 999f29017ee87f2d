"""Keep a `Stack`'s frozen weights in host memory, and read and write them a block at a time.

A parameter's metadata says where it is to be loaded. A program needs none of it, because an array's
type says which memory it is in.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.extend import backend
from jax.sharding import SingleDeviceSharding
from jaxtyping import Array, ArrayLike, Int

from jaxmoe.distributed.devices import PINNED_LIMIT, host_memory, pinned_limit
from jaxmoe.errors import UsageError
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.params import stacked_axes
from jaxmoe.layers.state import Path, variables
from jaxmoe.utils.units import format_bytes
from jaxmoe.workarounds.host_memory import host_index, in_host_memory, reserve_pinned

Tree = TypeVar("Tree")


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
        param.set_value(jax.device_put(value, in_host_memory(value.sharding)))


def is_on_host(x: Any) -> bool:
    """Check whether an array, traced or not, is in host memory. NumPy's count as the device's."""
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host


def on_device(tree: Tree) -> Tree:
    """Copy the arrays of `tree` that are in host memory to their devices, whole."""
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.memory.Space.Device) if is_on_host(x) else x, tree
    )


def fetch_block(stacks: Tree, index: Int[ArrayLike, ""]) -> Tree:
    """Return `x[index]` on the device for each array. Index one in host memory in no other way."""
    return jax.tree.map(lambda x: _fetch(x, index)[0] if is_on_host(x) else x[index], stacks)


def map_blocks(f: Callable[..., Array], like: Any, *stacks: Array) -> Array:
    """Build a stack in host memory from `f(*blocks)`. Each block keeps a depth axis of 1."""
    result = host_zeros(like)
    for index in range(like.shape[0]):
        blocks = (_fetch(x, index) if isinstance(x, jax.Array) else x[index, None] for x in stacks)
        result = write_block(result, f(*blocks), index)
    return result


def host_zeros(like: Any) -> Array:
    """Return zeros in host memory, without using a device's. NumPy's take no memory until set."""
    sharding = _sharding_of(like)
    shard = np.zeros(sharding.shard_shape(like.shape), like.dtype)
    return jax.make_array_from_callback(like.shape, in_host_memory(sharding), lambda _: shard)


def write_block(stack: Array, block: Array, index: int) -> Array:
    """Set `stack[index]`, in host memory. It donates `stack`."""
    return jax.block_until_ready(block_writer(stack.sharding)(stack, block, index))


@functools.cache
def block_writer(sharding: jax.sharding.Sharding) -> Any:
    """Return `write_block`'s program for a stack with this sharding."""

    def write(stack: Array, block: Array, index: Int[Array, ""]) -> Array:
        block = jax.device_put(block.reshape(1, *stack.shape[1:]), jax.memory.Space.Host)
        return lax.dynamic_update_slice_in_dim(stack, block, index, 0, allow_negative_indices=False)

    return jax.jit(write, donate_argnums=0, out_shardings=sharding)


def reserve_host_memory(arrays: Iterable[Any]) -> None:
    """Make room in host memory for arrays of these shapes and shardings, or refuse them."""
    size, devices = 0, set()
    for x in arrays:
        sharding = _sharding_of(x)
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


@jax.jit
def _fetch(stack: Array, index: Int[Array, ""]) -> Array:
    # An index past either end is clamped.
    at = host_index(jnp.asarray(index))
    return on_device(lax.dynamic_slice_in_dim(stack, at, 1, allow_negative_indices=False))


def _is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _sharding_of(x: Any) -> jax.sharding.Sharding:
    return x.sharding or SingleDeviceSharding(backend.get_default_device())
