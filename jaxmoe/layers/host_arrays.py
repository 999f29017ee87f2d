"""Read and write stacked arrays in host memory, a block at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.compute_on import compute_on
from jax.extend import backend
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmoe.kernels.common import wide
from jaxmoe.workarounds.host_memory import host_index, in_host_memory, on_one_device, starting_early

Tree = TypeVar("Tree")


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
    offloaded = list(filter(is_on_host, jax.tree.leaves(stacks)))
    blocks = iter(_fetch(offloaded, index) if offloaded else ())
    return jax.tree.map(lambda x: next(blocks)[0] if is_on_host(x) else x[index], stacks)


def take_rows(
    table: Float[Array, "parts rows width"], parts: Int[Array, "*s"], rows: Int[Array, "*s"]
) -> Float[Array, "*s width"]:
    """Return `table[parts, rows]` on the device. The host itself reads a table in its memory."""
    if not is_on_host(table):
        # Looked up in fp32, so that a frequent row's gradient is not summed in half precision.
        return jnp.asarray(table, wide(table.dtype))[parts, rows].astype(table.dtype)
    indices = jax.device_put(jnp.stack([parts, rows], -1), jax.memory.Space.Host)
    dimensions = lax.GatherDimensionNumbers((parts.ndim,), (0, 1), (0, 1))
    with compute_on("device_host"):
        found = lax.gather(table, indices, dimensions, (1, 1, table.shape[2]), mode="clip")
    return on_device(found)


def map_blocks(f: Callable[..., Array], like: Any, *stacks: Any, donate: bool = False) -> Array:
    """Build a stack like `like` in host memory, from `f(*blocks)`. Blocks keep a depth axis of 1.

    With `donate` it takes the memory of the first of `stacks`.
    """
    result = stacks[0] if donate else host_zeros(like)
    for index in range(like.shape[0]):
        sources = (result, *stacks[1:]) if donate else stacks
        blocks = [
            _fetch([x], index)[0] if isinstance(x, jax.Array) else x[index, None] for x in sources
        ]
        result = write_block(result, f(*blocks), index)
    return result


def host_zeros(like: Any) -> Array:
    """Return zeros in host memory, without using a device's. NumPy's take no memory until set."""
    sharding = host_sharding(like)
    shard = np.zeros(sharding.shard_shape(like.shape), like.dtype)
    return jax.make_array_from_callback(like.shape, sharding, lambda _: shard)


def write_block(stack: Array, block: Array, index: int) -> Array:
    """Set `stack[index]`, in host memory. It donates `stack`."""
    write = jax.jit(with_block, donate_argnums=0, out_shardings=stack.sharding)
    return jax.block_until_ready(write(stack, block, index))


def with_block(stack: Array, block: Array, index: Int[Array, ""]) -> Array:
    """Return `stack` with `block` at `index`. It is `write_block`'s program."""
    block = jax.device_put(block.reshape(1, *stack.shape[1:]), jax.memory.Space.Host)
    return lax.dynamic_update_slice_in_dim(stack, block, index, 0, allow_negative_indices=False)


def host_sharding(x: Any) -> NamedSharding:
    """Return the sharding of an array or shape, by default one device's, in host memory."""
    return in_host_memory(x.sharding or on_one_device(backend.get_default_device()))


@jax.jit
def _fetch(stacks: list[Array], index: Int[Array, ""]) -> list[Array]:
    """Copy one block of each array to the device. An index past either end is clamped."""
    at = host_index(jnp.asarray(index))
    with starting_early():
        blocks = [lax.dynamic_slice_in_dim(x, at, 1, allow_negative_indices=False) for x in stacks]
    return on_device(blocks)
