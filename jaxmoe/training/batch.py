"""Shard a global batch over the mesh. On any mesh, microbatch `i` is its `i`-th block of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from jaxmoe.errors import UsageError
from jaxmoe.mesh import AnyMesh, Grid, MeshShape


@dataclass(frozen=True)
class PlacedBatch:
    """A batch that is on a trainer's devices already, cut into its microbatches."""

    arrays: Any
    mesh: Mesh
    microbatches: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shared:
    """An array of a batch that has no rows: every device and microbatch gets all of it.

    The loss function sees the array itself.

    Examples:
        >>> import jaxmoe, numpy as np, optax
        >>> from flax import nnx
        >>> from jaxmoe.training import Shared
        >>> def loss_fn(model, batch):
        ...     return 0 * model(batch["x"]).mean() + batch["table"].sum()
        >>> model, mesh = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), jaxmoe.make_mesh(data=2)
        >>> trainer = jaxmoe.Trainer(model, loss_fn, optax.sgd(0.1), mesh=mesh, microbatches=2)
        >>> batch = {"x": np.ones((4, 2), np.float32), "table": Shared(np.arange(3.0))}
        >>> float(trainer.evaluate(trainer.init(), batch)["loss"])
        3.0
    """

    array: Any


def _is_shared(x: Any) -> bool:
    return isinstance(x, Shared)


def _has_rows(x: Any) -> bool:
    return not _is_shared(x) and bool(x.shape)


def microbatches_per_stage(mesh: AnyMesh | MeshShape, microbatches: int) -> int:
    """Count the microbatches that a device runs, one in each turn of the accumulation loop.

    In turn `t`, stage `s` of a pipeline of `P` runs microbatch `t * P + s`.
    """
    stages = (mesh if isinstance(mesh, MeshShape) else MeshShape.of(mesh)).pipeline
    if microbatches % stages:
        raise UsageError(
            f"With pipeline={stages}, each stage runs microbatches of its own, so their number "
            f"must be a multiple of {stages}, not {microbatches}. "
            f"Use microbatches={microbatches + -microbatches % stages}."
        )
    return microbatches // stages


def batch_specs(batch: Any, mesh: AnyMesh, microbatches: int) -> Any:
    """Partition the rows over the devices, after a leading axis of turns if there are several.

    The devices of one context-parallel group all get the same, whole rows.
    """
    grid = Grid.of(mesh)
    rows = grid.stages + grid.rows

    def spec(x: Any) -> Any:
        if not _has_rows(x):
            return jax.tree.map(lambda _: P(), x)
        return P(None, rows) if microbatches_per_stage(mesh, microbatches) > 1 else P(rows)

    return jax.tree.map(spec, batch, is_leaf=_is_shared)


def microbatch(batch: Any, turn: Int[Array, ""] | int, turns: int) -> Any:
    """Select this device's microbatch for `turn`. Scalars are shared by all microbatches."""

    def select(x: Any) -> Any:
        if _is_shared(x):
            return x.array
        return x[turn] if x.ndim and turns > 1 else x

    return jax.tree.map(select, batch, is_leaf=_is_shared)


def check_batch_size(
    rows: int,
    devices: int | MeshShape,
    microbatches: int = 1,
    advice: Callable[[int, list[int]], str] | None = None,
) -> None:
    """Refuse a batch that does not give each device the same number of rows in each microbatch.

    `advice(multiple, nearest)` writes the message's last sentence, from the number that the size
    must be a multiple of and the one or two nearest valid sizes, ascending.
    """
    shape = devices if isinstance(devices, MeshShape) else MeshShape(data=devices)
    microbatches_per_stage(shape, microbatches)
    multiple = shape.row_shards * microbatches
    if rows > 0 and rows % multiple == 0:
        return
    below = rows - rows % multiple
    nearest = [size for size in (below, below + multiple) if size > 0]
    parts = f"{shape.row_shards} devices"
    if shape.context > 1:
        parts = f"{shape.row_shards} groups of context={shape.context} devices"
    parts += " in a stage" if shape.pipeline > 1 else ""
    parts += f" x {microbatches} microbatches" if microbatches > 1 else ""
    usual = f"Use a multiple of {multiple}, such as {nearest[-1]}."
    fix = advice(multiple, nearest) if advice else usual
    raise UsageError(f"A batch of {rows} rows cannot be split over {parts}. {fix}")


def batch_shapes(batch: Any, mesh: Mesh, microbatches: int) -> Any:
    """Check `batch`, and return the shapes and shardings that `place_batch` would give it."""
    batch = jax.tree.map(_array_like, batch)
    for at, x in jax.tree.leaves_with_path(batch):
        if not _is_numeric(x.dtype):
            raise UsageError(
                f"batch{jax.tree_util.keystr(at)} has dtype {x.dtype}. A batch holds NumPy or JAX "
                "arrays of numbers: convert it, or leave it out."
            )
    sizes = {
        jax.tree_util.keystr(at): x.shape[0]
        for at, x in jax.tree.leaves_with_path(batch, is_leaf=_is_shared)
        if _has_rows(x)
    }
    if len(set(sizes.values())) > 1:
        raise UsageError(f"Every array of a batch must have the same number of rows, not {sizes}.")
    for rows in set(sizes.values()):
        check_batch_size(rows, MeshShape.of(mesh), microbatches)
    turns = microbatches_per_stage(mesh, microbatches)

    def describe(x: Any, spec: P) -> jax.ShapeDtypeStruct:
        shape = tuple(x.shape)
        if spec and turns > 1:
            shape = (turns, shape[0] // turns, *shape[1:])
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(describe, batch, batch_specs(batch, mesh, microbatches))


def place_batch(batch: Any, mesh: Mesh, microbatches: int) -> Any:
    """Copy the batch to the devices. A process reads only its own devices' rows of a host array."""
    turns = microbatches_per_stage(mesh, microbatches)

    def place(x: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
        if isinstance(x, jax.Array) or not target.sharding.spec:
            return put(x.reshape(target.shape), target.sharding)
        rows = x.shape[0] // turns

        def read(index: Any) -> np.ndarray:
            row_axis = 1 if turns > 1 else 0
            start, stop, _ = index[row_axis].indices(rows)
            parts = [x[i * rows + start : i * rows + stop] for i in range(turns)]
            return np.asarray(parts if turns > 1 else parts[0], target.dtype)

        return jax.make_array_from_callback(target.shape, target.sharding, read)

    batch = jax.tree.map(_array_like, batch)
    return jax.tree.map(place, batch, batch_shapes(batch, mesh, microbatches))


def put(x: Any, sharding: Any) -> jax.Array:
    """Call `device_put`, or its equivalent where several processes each hold the whole value."""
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
