"""One tensor's layout on the mesh: split by expert, and sharded over its data-parallel replicas."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jaxmoe.layers import MoE
from jaxmoe.layers.offload import is_offloaded
from jaxmoe.layers.params import LookupTable, Split, expert_split, stacked_axes
from jaxmoe.layers.state import Path, variables
from jaxmoe.mesh import AnyMesh, Axes, Grid, expert_axes, refine
from jaxmoe.workarounds.host_memory import in_host_memory

Shape = tuple[int, ...]
AnyArray = TypeVar("AnyArray", Array, np.ndarray)

# Flattening costs the optimizer a collective, so it must save this much padding.
_FLATTEN_SHARE, _FLATTEN_ELEMENTS = 0.05, 1024


@dataclass(frozen=True)
class TensorLayout:
    """A tensor's partitioning and padding on the mesh.

    The *logical* form is the model's own shape. The *stored* form pads one axis to a multiple of
    `copies`, for ZeRO to shard. If every axis needs much padding, the trailing ones are first
    merged. `store` and `logical` count axes from the end, so they also work on one device's experts
    and on one block of a stack.

    Attributes:
        shape: The logical shape.
        split: The axis that expert parallelism splits, and how many ways.
        owners: The mesh axes of that split.
        replicas: The other mesh axes. Its gradient is summed over these.
        copies: The number of replicas.
        cut: The axes of `shape` that ZeRO merges and shards; empty if it is never sharded.
        offloaded: Whether it is in host memory. It is then sharded at every ZeRO stage, so that the
            host holds it once, and each device fetches only its shard.
    """

    shape: Shape
    split: Split
    owners: Axes
    replicas: Axes
    copies: int
    cut: range
    offloaded: bool = False

    @property
    def axis(self) -> int:
        """The sharded axis of the stored form, counted from the end."""
        return self.cut.stop - len(self.shape) - 1

    @property
    def length(self) -> int:
        """The length of the sharded axis, without padding."""
        return math.prod(self.shape[dim] for dim in self.cut)

    @property
    def stored_shape(self) -> Shape:
        """The global shape of the stored form."""
        if not self.cut:
            return self.shape
        padded = self.length + -self.length % self.copies
        return (*self.shape[: self.cut.start], padded, *self.shape[self.cut.stop :])

    @property
    def padded(self) -> bool:
        """Whether the stored form differs from the logical one."""
        return self.stored_shape != self.shape

    def local_shape(self, sharded: bool) -> Shape:
        """Return one device's shape: a shard of the stored form, or a logical replica."""
        shape = list(self.stored_shape if sharded else self.shape)
        if sharded and self.cut:
            shape[self.axis] //= self.copies
        if self.owners:
            shape[self.split.dim] //= self.split.ways
        return tuple(shape)

    def spec(self, sharded: bool) -> P:
        """Return the partitioning of the sharded stored form, or of the replicated logical one."""
        spec: list[Any] = [None] * len(self.stored_shape if sharded else self.shape)
        if sharded and self.cut:
            spec[self.axis] = self.replicas
        if self.owners:
            spec[self.split.dim] = self.owners
        return P(*spec)

    def sharding(self, mesh: AnyMesh, sharded: bool) -> NamedSharding:
        """Return `spec` on `mesh`, in the memory that holds the tensor."""
        sharding = NamedSharding(mesh, self.spec(sharded))
        return in_host_memory(sharding) if self.offloaded else sharding

    @property
    def logical_spec(self) -> P:
        """The widest partitioning that the logical shape allows."""
        return self.spec(sharded=not self.padded)

    def store(self, x: AnyArray) -> AnyArray:
        """Convert `x` from the logical form to the stored one."""
        if not self.padded:
            return x
        stop = x.ndim + self.axis + 1
        x = x.reshape(*x.shape[: stop - len(self.cut)], self.length, *x.shape[stop:])
        widths = [(0, 0)] * x.ndim
        widths[self.axis] = (0, -self.length % self.copies)
        return np.pad(x, widths) if isinstance(x, np.ndarray) else jnp.pad(x, widths)

    def logical(self, x: AnyArray) -> AnyArray:
        """Convert `x` from the stored form to the logical one."""
        if not self.padded:
            return x
        axis = x.ndim + self.axis
        x = x[(slice(None),) * axis + (slice(self.length),)]
        return x.reshape(*x.shape[:axis], *(self.shape[d] for d in self.cut), *x.shape[axis + 1 :])


def lay_out(
    shape: Shape, split: Split, depth_axes: int, mesh: AnyMesh, shard: bool
) -> TensorLayout:
    """Choose a tensor's layout on a refined mesh. Depth axes are never sharded."""
    copies = mesh.size // split.ways
    # With one copy, the other axes have size 1. Counting them as owners leaves nothing to sum.
    owners = expert_axes(mesh, split.ways) if copies > 1 else Grid.of(mesh).all
    replicas = tuple(axis for axis in Grid.of(mesh).all if axis not in owners)

    def cutting(cut: range) -> TensorLayout:
        return TensorLayout(shape, split, owners, replicas, copies, cut)

    def stored(layout: TensorLayout) -> int:
        return math.prod(layout.stored_shape)

    free = [dim for dim in range(depth_axes, len(shape)) if not (owners and dim == split.dim)]
    if not (shard and free and copies > 1 and math.prod(shape)):
        return cutting(range(0))
    best = min((cutting(range(dim, dim + 1)) for dim in free), key=stored)
    if trailing := range(split.dim + 1 if owners else depth_axes, len(shape)):
        flat = cutting(trailing)
        if stored(best) - stored(flat) > max(_FLATTEN_SHARE * stored(flat), _FLATTEN_ELEMENTS):
            return flat
    return best


def model_layouts(
    model: nnx.Module, mesh: Any, shard: bool
) -> tuple[Any, dict[Path, TensorLayout]]:
    """Refine the mesh for this model's expert counts, and lay out each parameter on it."""
    params = variables(model, nnx.Param)
    depth = {id(p): stacked_axes(p) for p in params.values()}
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, MoE):  # its gate also reveals axes that a user's `vmap` added
            depth |= {id(p): layer.gate.ndim - 2 for p in variables(layer, nnx.Param).values()}
    splits = {path: expert_split(p, mesh, depth[id(p)]) for path, p in params.items()}
    fine = refine(mesh, [split.ways for split in splits.values()])

    def layout(path: Path, param: Any) -> TensorLayout:
        offloaded = is_offloaded(path, param)
        # The host reads an offloaded table for each device, which may want any of its rows.
        sharded = not isinstance(param, LookupTable) if offloaded else shard
        found = lay_out(tuple(param.shape), splits[path], depth[id(param)], fine, sharded)
        return replace(found, offloaded=offloaded)

    return fine, {path: layout(path, param) for path, param in params.items()}


def param_shardings(model: nnx.Module, mesh: AnyMesh) -> dict[Path, NamedSharding]:
    """Return a sharding that spreads each unpadded parameter over as many devices as it can.

    Examples:
        >>> from jaxmoe import make_mesh
        >>> from jaxmoe.sharding.layout import param_shardings
        >>> from flax import nnx
        >>> model = nnx.Linear(8, 3, rngs=nnx.Rngs(0))
        >>> param_shardings(model, make_mesh(data=4))["kernel",].shard_shape((8, 3))
        (2, 3)
    """
    fine, layouts = model_layouts(model, mesh, shard=True)
    return {path: layout.sharding(fine, not layout.padded) for path, layout in layouts.items()}
