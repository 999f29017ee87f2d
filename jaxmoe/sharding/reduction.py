"""The collectives on gradients and weights. All of them run inside `shard_map`.

A gradient is summed over its parameter's replicas and over nothing else: all devices for a dense
weight, the devices that hold the same experts for an expert's. With no replicas there is no
collective. Tensors with the same replicas and dtype share collectives, in buckets.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxmoe.layers.host_arrays import on_device
from jaxmoe.mesh import Axes, Grid, group_size, rank, total, varying
from jaxmoe.sharding.layout import Shape, TensorLayout
from jaxmoe.sharding.zero import Zero

Tensors = dict[str, Array]
Collective = Callable[[list[Array], list[TensorLayout]], list[Array]]  # on one bucket


@dataclass(frozen=True, eq=False)
class Reducer:
    """Reduces gradients and gathers weights. Buckets follow the order of `layouts`."""

    layouts: Mapping[str, TensorLayout]
    zero: Zero
    reduce_dtypes: Mapping[str, Any]  # the dtype that each trainable gradient is summed in

    @jax.named_scope("reduce")
    def reduce(self, grads: Tensors) -> Tensors:
        """Sum local gradients over their replicas, into float32 shards where ZeRO has them."""
        return self._reduce(grads, _reduce_scatter, _all_reduce)

    def reduce_after_backward(self, grads: Tensors) -> Tensors:
        """Reduce once all of `grads` exist. XLA would otherwise start on each as it appears."""
        return self.reduce(lax.optimization_barrier(grads))

    @jax.named_scope("gather")
    def gather(self, shards: Tensors, to: str = "varying") -> Tensors:
        """All-gather the replicas' shards into unsharded weights."""
        return self._gather(dict(shards), shards, functools.partial(_all_gather, to=to))

    @jax.named_scope("gather")
    def gather_for_stage(self, shards: Tensors) -> Tensors:
        """Gather this pipeline stage's block, given the shards of one block for each stage."""
        local = {name: x[rank(Grid.current().stages)] for name, x in shards.items()}
        return varying(self._gather(local, shards, _gather_for_stage))

    @jax.named_scope("reduce")
    def reduce_from_stages(self, grads: Tensors) -> Tensors:
        """Reduce each stage's gradient of its block, into shards of all the stages' blocks."""
        return self._reduce(grads, _reduce_scatter_from_stages, _all_reduce_from_stages)

    def norm(self, grads: Tensors) -> Float[Array, ""]:
        """Compute the global norm of reduced gradients, counting each element once."""
        squares: Any = 0.0
        for name, grad in grads.items():
            layout = self.layouts[name]
            counts = True if layout.cut else rank(layout.replicas) == 0
            squares += varying(jnp.where(counts, jnp.square(grad).sum(), 0))
        return jnp.sqrt(total(jnp.asarray(squares, jnp.float32), Grid.current().all))

    def zeros(self, reduced: bool) -> Tensors:
        """Return float32 zeros with the shapes and varying axes of local or reduced gradients."""

        def one(layout: TensorLayout) -> Array:
            axes: Axes = layout.owners if reduced and not layout.cut else Grid.current().all
            return varying(jnp.zeros(layout.local_shape(reduced), jnp.float32), axes)

        return {name: one(self.layouts[name]) for name in self.reduce_dtypes}

    def compute_specs(self) -> dict[str, P]:
        """Return the partitioning of the compute parameters between steps."""
        return {name: lay.spec(self.stores_shards(name)) for name, lay in self.layouts.items()}

    def stores_shards(self, name: str) -> bool:
        """Check whether a compute parameter is in its sharded, stored form between steps."""
        return self.zero.stores_shards or self.layouts[name].offloaded

    def unsharded(self, params: Tensors) -> Tensors:
        """Gather those of the compute parameters that are stored as shards."""
        return params | self.gather({n: x for n, x in params.items() if self.stores_shards(n)})

    def _reduce(self, grads: Tensors, sharded: Collective, unsharded: Collective) -> Tensors:
        out = {name: grad.astype(self.reduce_dtypes[name]) for name, grad in grads.items()}
        for names in self._buckets(out, _size):
            layouts, parts = [self.layouts[n] for n in names], [out[n] for n in names]
            summed = (sharded if layouts[0].cut else unsharded)(parts, layouts)
            out.update(zip(names, summed, strict=True))
        return {name: grad.astype(jnp.float32) for name, grad in out.items()}

    def _gather(self, out: Tensors, shards: Tensors, collective: Collective) -> Tensors:
        """Replace each sharded tensor in `out` with the result of `collective` on its `shards`."""
        sharded = {name: x for name, x in out.items() if self.layouts[name].cut}
        for names in self._buckets(sharded, _unsharded_size):
            layouts, parts = [self.layouts[n] for n in names], [shards[n] for n in names]
            out.update(zip(names, collective(on_device(parts), layouts), strict=True))
        return out

    def _buckets(
        self, tensors: Tensors, size: Callable[[Array, TensorLayout], int]
    ) -> Iterator[list]:
        kinds = defaultdict(list)
        for name, layout in self.layouts.items():
            if name in tensors and layout.replicas:
                kinds[layout.replicas, bool(layout.cut), tensors[name].dtype].append(name)
        for (_, _, dtype), names in kinds.items():
            # No cache_bytes: the cache keeps whole blocks, so it favours no size of chunk.
            plan = self.zero.packing.plan(
                [size(tensors[name], self.layouts[name]) for name in names],
                itemsize=dtype.itemsize,
                group_size=self.layouts[names[0]].copies,
            )
            yield from ([names[i] for i in group] for group in plan.groups)


def _all_reduce(grads: list[Array], layouts: list[TensorLayout]) -> list[Array]:
    summed = lax.psum(jnp.concatenate([grad.ravel() for grad in grads]), layouts[0].replicas)
    return _split_bucket(summed, [grad.shape for grad in grads])


def _reduce_scatter(grads: list[Array], layouts: list[TensorLayout]) -> list[Array]:
    copies = layouts[0].copies
    shards = [_by_replica(lay.store(grad), lay) for grad, lay in zip(grads, layouts, strict=True)]
    bucket = jnp.concatenate([shard.reshape(copies, -1) for shard in shards], axis=1)
    return _split_bucket(
        lax.psum_scatter(bucket, layouts[0].replicas), [s.shape[1:] for s in shards]
    )


def _all_gather(shards: list[Array], layouts: list[TensorLayout], to: str) -> list[Array]:
    bucket = jnp.concatenate([shard.ravel() for shard in shards])
    parts = _split_bucket(
        lax.all_gather(bucket, layouts[0].replicas, to=to), [s.shape for s in shards]
    )
    return [lay.logical(_from_replicas(x, lay)) for x, lay in zip(parts, layouts, strict=True)]


def _gather_for_stage(shards: list[Array], layouts: list[TensorLayout]) -> list[Array]:
    """Send each stage the shards of its block, then all-gather them within the stage."""
    stages, within = _across_and_within_stages(layouts[0])
    bucket = jnp.concatenate([shard.reshape(len(shard), -1) for shard in shards], axis=1)
    bucket = lax.all_to_all(bucket, stages, 0, 0, tiled=True)
    if within:
        bucket = lax.collapse(lax.all_gather(bucket, within, axis=1), 0, 2)
    parts = _split_bucket(bucket, [shard.shape[1:] for shard in shards])
    return [lay.logical(_from_replicas(x, lay)) for x, lay in zip(parts, layouts, strict=True)]


def _reduce_scatter_from_stages(grads: list[Array], layouts: list[TensorLayout]) -> list[Array]:
    """Transpose `_gather_for_stage`: reduce-scatter within each stage, then send shards home."""
    stages, within = _across_and_within_stages(layouts[0])
    shards = [_by_replica(lay.store(grad), lay) for grad, lay in zip(grads, layouts, strict=True)]
    bucket = jnp.concatenate([shard.reshape(len(shard), -1) for shard in shards], axis=1)
    if within:
        bucket = bucket.reshape(group_size(stages), group_size(within), -1)
        bucket = lax.psum_scatter(bucket, within, scatter_dimension=1)
    bucket = lax.all_to_all(bucket, stages, 0, 0, tiled=True)
    return _split_bucket(bucket, [shard.shape[1:] for shard in shards])


def _all_reduce_from_stages(grads: list[Array], layouts: list[TensorLayout]) -> list[Array]:
    stages, within = _across_and_within_stages(layouts[0])
    summed = total(jnp.concatenate([grad.ravel() for grad in grads]), within)
    shared = lax.all_gather(summed, stages, to="invarying")
    return _split_bucket(shared, [grad.shape for grad in grads])


def _across_and_within_stages(layout: TensorLayout) -> tuple[Axes, Axes]:
    stages = Grid.current().stages  # always among the replicas' axes, and the major ones
    return stages, layout.replicas[len(stages) :]


def _by_replica(x: Array, layout: TensorLayout) -> Array:
    """Stack a stored tensor's shards along a new leading axis."""
    axis = x.ndim + layout.axis
    shape = (*x.shape[:axis], layout.copies, x.shape[axis] // layout.copies, *x.shape[axis + 1 :])
    return jnp.moveaxis(x.reshape(shape), axis, 0)


def _from_replicas(x: Array, layout: TensorLayout) -> Array:
    axis = x.ndim - 1 + layout.axis
    return lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)


def _split_bucket(bucket: Array, shapes: list[Shape]) -> list[Array]:
    parts = jnp.split(bucket, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=-1)
    return [x.reshape(bucket.shape[:-1] + shape) for x, shape in zip(parts, shapes, strict=True)]


def _size(x: Array, layout: TensorLayout) -> int:
    return x.size


def _unsharded_size(shard: Array, layout: TensorLayout) -> int:
    """Return the unpadded size of the tensor that `shard` belongs to."""
    return shard.size // shard.shape[layout.axis] * layout.length
