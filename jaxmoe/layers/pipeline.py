"""Pipeline parallelism for a `Stack`, behind the interface of its usual scan.

It hands each stage's microbatch to the schedule in `ring`, and returns the results to that stage.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.extend import core
from jaxtyping import Array

from jaxmoe.errors import UsageError
from jaxmoe.layers.host_arrays import fetch_block
from jaxmoe.layers.ring import Index, Ring, RingInputs, Weights, map_collective, run_ring
from jaxmoe.layers.state import Path, changes, path_name
from jaxmoe.layers.weight_gather import Pipeline, WeightGather
from jaxmoe.mesh import Axes, Grid, rank, varies_over, varying


def check_state_unchanged(block: nnx.Module, pipeline: Pipeline) -> None:
    """Refuse a pipelined call if the block's state was assigned earlier in this microbatch."""
    for path in changes(block, pipeline.state):
        raise UsageError(
            f"A pipelined Stack is called after its block's {path_name(path)} was assigned, as by "
            "an earlier call. Microbatches would no longer meet that state one after the other. "
            "Call the stack once, or leave pipeline out of the mesh."
        )


def run_on_stages(
    run: Callable,
    remat: Callable[[Callable], Callable],
    weight_gather: WeightGather,
    pipeline: Pipeline,
    x: Any,
    buffers: nnx.State,
    slices: list,
) -> tuple[Any, Any]:
    """Pipeline `x, (stats, changed) = run(x, weights, buffers, slices)` over the blocks."""
    axes, names = Grid.current().stages, list(weight_gather.inputs)

    def block(x: Any, weights: Weights, state: dict[Path, Any], index: Index) -> tuple:
        own_buffers, own_slices = jax.tree.map(lambda v: jnp.asarray(v)[index], (buffers, slices))
        listed = [weights[name] for name in names]
        y, (stats, changed) = run(x, listed, _with_values(own_buffers, state), own_slices)
        left = {
            path: pipeline.checked(path, changed[path], old) if path in changed else old
            for path, old in state.items()
        }
        return varying((y, (stats, changed), left), axes)

    x, states = jax.tree.map(jnp.asarray, x), varying(pipeline.state, axes)
    stacked = dict(zip(names, weight_gather.stacked, strict=True))
    example = x, *fetch_block((stacked, states), 0), rank(axes)
    block, per_lane, common = _without_closure(block, example, axes)
    ring = Ring(remat(block), pipeline.gather, pipeline.reduce, len(stacked[names[0]]), axes)

    xs, per_lane = map_collective(lambda v: lax.all_gather(v, axes), (x, per_lane))
    inputs = RingInputs(xs, per_lane, common, states, weight_gather.inputs, weight_gather.proxies)
    ys, reports, proxies = run_ring(ring, inputs)
    weight_gather.record_proxies(proxies)
    last = (ring.depth - 1) % ring.stages
    y = map_collective(lambda v: lax.all_to_all(v, axes, 0, 0, tiled=True)[last], ys)
    stats, changed = map_collective(lambda v: _return_to_owner(ring, v), reports)
    pipeline.assigned.extend(changed[path] for path in changed if path in pipeline.state)
    return y, (stats, changed)


def _without_closure(block: Callable, example: tuple, axes: Axes) -> tuple[Callable, list, list]:
    """Turn the arrays that `block` closes over into arguments, as `Ring.block` takes them.

    They are the stack's arguments, its keys and any shared module's weights. Return the new
    function, the arrays that differ by stage and so travel with a microbatch, and the common ones.
    """
    traced, shapes = jax.make_jaxpr(block, return_shape=True)(*example)
    jaxpr, read = traced.jaxpr, traced.consts
    follows = [not varies_over(value).isdisjoint(axes) for value in read]

    def closed(x: Any, weights: Weights, per_lane: list, common: list, *others: Any) -> tuple:
        sources = {True: iter(per_lane), False: iter(common)}
        function = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, [next(sources[f]) for f in follows]))
        results = function(*jax.tree.leaves((x, weights, *others)))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    per_lane = [value for value, f in zip(read, follows, strict=True) if f]
    common = [value for value, f in zip(read, follows, strict=True) if not f]
    return closed, per_lane, common


def _return_to_owner(ring: Ring, by_tick: Array) -> Array:
    """Return each microbatch's block outputs to the stage that owns it, in block order."""
    by_tick = lax.collapse(by_tick, 0, 2)
    padded = jnp.pad(by_tick, [(0, ring.stages)] + [(0, 0)] * (by_tick.ndim - 1))
    mine = lax.dynamic_slice_in_dim(padded, rank(ring.axes), ring.blocks_per_stage * ring.stages)
    by_lane = mine.reshape(ring.blocks_per_stage, ring.stages, *mine.shape[1:])
    by_block = lax.all_to_all(by_lane, ring.axes, 1, 1, tiled=True)
    return lax.collapse(by_block, 0, 2)[: ring.depth]


def _with_values(buffers: nnx.State, values: dict[Path, Any]) -> nnx.State:
    def replace(path: Path, old: Any) -> Any:
        if path not in values:
            return old
        return old.replace(values[path]) if isinstance(old, nnx.Variable) else values[path]

    return nnx.map_state(replace, buffers)
