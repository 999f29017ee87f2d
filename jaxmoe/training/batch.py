"""Place a global batch on the mesh. Microbatch `i` is its `i`-th block of rows, on every mesh."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from jaxmoe.errors import UsageError
from jaxmoe.mesh import AnyMesh, Grid


@dataclass(frozen=True)
class PlacedBatch:
    """A batch that is on a trainer's devices already, cut into its microbatches."""

    arrays: Any
    mesh: Mesh
    microbatches: int


def batch_spec(x: Any, mesh: AnyMesh, microbatches: int) -> P:
    """Rows are split over all devices, behind a microbatch axis if there are several."""
    if not x.shape:
        return P()
    grid = Grid.of(mesh)
    rows = grid.stages + grid.rows
    return P(None, rows) if microbatches > 1 else P(rows)


def microbatch(batch: Any, index: Int[Array, ""] | int, microbatches: int) -> Any:
    """One microbatch of a placed batch. Scalars belong to all of them."""
    return jax.tree.map(lambda x: x[index] if x.ndim else x, batch) if microbatches > 1 else batch


def check_batch_size(
    rows: int,
    devices: int,
    microbatches: int = 1,
    advice: Callable[[int, list[int]], str] | None = None,
) -> None:
    """Refuse a batch that does not give each device the same number of rows in each microbatch.

    `advice(multiple, nearest)` is the message's last sentence. It is given what the size must be a
    multiple of, and the one or two nearest sizes that work, ascending.
    """
    multiple = devices * microbatches
    if rows > 0 and rows % multiple == 0:
        return
    below = rows - rows % multiple
    nearest = [size for size in (below, below + multiple) if size > 0]
    parts = f"{devices} devices" + (f" x {microbatches} microbatches" if microbatches > 1 else "")
    usual = f"Use a multiple of {multiple}, such as {nearest[-1]}."
    fix = advice(multiple, nearest) if advice else usual
    raise UsageError(f"A batch of {rows} rows cannot be split over {parts}. {fix}")


def batch_shapes(batch: Any, mesh: Mesh, microbatches: int) -> Any:
    """The shapes and shardings that `place_batch` gives."""
    batch = jax.tree.map(_array_like, batch)
    for at, x in jax.tree.leaves_with_path(batch):
        if not _is_numeric(x.dtype):
            raise UsageError(
                f"batch{jax.tree_util.keystr(at)} has dtype {x.dtype}. A batch holds NumPy or JAX "
                "arrays of numbers: convert it, or leave it out."
            )
    sizes = {
        jax.tree_util.keystr(at): x.shape[0]
        for at, x in jax.tree.leaves_with_path(batch)
        if x.shape
    }
    if len(set(sizes.values())) > 1:
        raise UsageError(f"Every array of a batch must have the same number of rows, not {sizes}.")
    for rows in set(sizes.values()):
        check_batch_size(rows, mesh.size, microbatches)

    def describe(x: Any) -> jax.ShapeDtypeStruct:
        shape = tuple(x.shape)
        if shape and microbatches > 1:
            shape = (microbatches, shape[0] // microbatches, *shape[1:])
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        sharding = NamedSharding(mesh, batch_spec(x, mesh, microbatches))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    return jax.tree.map(describe, batch)


def place_batch(batch: Any, mesh: Mesh, microbatches: int) -> Any:
    """Put the batch on the devices. Of a host array, a process reads only its devices' rows."""

    def place(x: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
        if isinstance(x, jax.Array) or not x.shape:
            return put(x.reshape(target.shape), target.sharding)
        rows = x.shape[0] // microbatches

        def read(index: Any) -> np.ndarray:
            row_axis = 1 if microbatches > 1 else 0
            start, stop, _ = index[row_axis].indices(rows)
            parts = [x[i * rows + start : i * rows + stop] for i in range(microbatches)]
            return np.asarray(parts if microbatches > 1 else parts[0], target.dtype)

        return jax.make_array_from_callback(target.shape, target.sharding, read)

    batch = jax.tree.map(_array_like, batch)
    return jax.tree.map(place, batch, batch_shapes(batch, mesh, microbatches))


def put(x: Any, sharding: Any) -> jax.Array:
    """`device_put`, also for a value that each of several processes holds all of."""
    if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
        return jax.device_put(x, sharding)
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


def _is_numeric(dtype: Any) -> bool:
    try:
        kinds = (np.number, np.bool_, jax.dtypes.prng_key)
        return any(jax.dtypes.issubdtype(dtype, kind) for kind in kinds)
    except TypeError:  # another framework's dtype
        return False


def _array_like(x: Any) -> Any:
    return x if hasattr(x, "shape") and hasattr(x, "dtype") else np.asarray(x)
