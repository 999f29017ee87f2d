"""The pipeline schedule: one microbatch from each stage travels round the ring of stages.

Lane `i` is stage `i`'s microbatch, a tick is the time of one block, and a lap is `P` ticks.
Block `b` runs on stage `b % P`. At tick `t`, with `lap, lane = divmod(t - s, P)`, stage `s` runs
block `lap * P + s` on that lane, and passes the result on. With 5 blocks and
the microbatches a, b and c:

    tick      0    1    2  |  3    4    5  |  6
    stage 0   0a   0b   0c |  3a   3b   3c |
    stage 1        1a   1b |  1c   4a   4b |  4c
    stage 2             2a |  2b   2c      |

At each bar all stages gather their next block together, and each starts on it when lane 0 arrives.
The backward pass reads the table from right to left. It is written by hand because autodiff would
keep every gathered block, and its gradient, until the end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.extend import core
from jaxtyping import Array, Bool, Int

from jaxmoe.errors import UsageError
from jaxmoe.kernels.common import ceil_div
from jaxmoe.layers.host_arrays import fetch_block, is_on_host
from jaxmoe.layers.residuals import (
    cotangent_at,
    floats,
    instantiated,
    leave_out,
    put_back,
    with_floats,
    zeros,
    zeros_of,
)
from jaxmoe.mesh import Axes, group_size, rank

Index = Int[Array, ""]
Weights = dict[str, Array]


class RingInputs(NamedTuple):
    """The ring's inputs on one device."""

    x: Any  # the first block's input, for each lane
    per_lane: list[Array]  # the blocks' other inputs that differ by microbatch
    common: list[Array]  # their inputs that are the same for all microbatches
    state: Any  # for each block: the buffers that one microbatch passes to the next
    shards: Weights  # for each block: this device's part of its weights
    proxies: Weights  # for each block: arrays whose cotangents collect the weights' gradients


class RingOutputs(NamedTuple):
    """The ring's outputs on one device."""

    y: Any  # the last block's output for each lane, on that block's stage
    reports: Any  # the block's other outputs, by lap and tick
    proxies: Weights  # unchanged: the backward pass adds to their cotangent


@dataclass(frozen=True, eq=False)
class Ring:
    """A pipeline of `depth` blocks over the stages along `axes`.

    Attributes:
        block: `y, report, state = block(x, weights, per_lane, common, state, index)`. Stages skip
            it while they wait, so none of its collectives may cross them.
        gather: Takes the shards of one block for each stage, and gathers this stage's block.
        reduce: Reduce-scatters that block's gradient: the reverse of `gather`.
    """

    block: Callable
    gather: Callable[[Weights], Weights]
    reduce: Callable[[Weights], Weights]
    depth: int
    axes: Axes

    @property
    def stages(self) -> int:
        return group_size(self.axes)

    @property
    def blocks_per_stage(self) -> int:
        """Return how many blocks the first stage runs. Later stages may run one fewer."""
        return ceil_div(self.depth, self.stages)

    @property
    def laps(self) -> int:
        """Return how many laps cover the `depth + stages - 1` ticks."""
        return ceil_div(self.depth + self.stages - 1, self.stages)

    def ticks(self, lap: Index | int) -> Int[Array, " stages"]:
        """Return a lap's ticks, which are also the indices of the blocks that start in it."""
        return lap * self.stages + jnp.arange(self.stages)

    def at(self, tick: Index) -> tuple[Index, Index, Bool[Array, ""]]:
        """Return this stage's block and lane at `tick`, and whether that block exists."""
        stage = rank(self.axes)
        lap, lane = jnp.divmod(tick - stage, self.stages)
        index = lap * self.stages + stage
        return index, lane, (index >= 0) & (index < self.depth)

    def shift(self, x: Any, by: int) -> Any:
        """Send `x` to the stage that is `by` further round the ring."""
        pairs = [(stage, (stage + by) % self.stages) for stage in range(self.stages)]
        return map_collective(lambda v: lax.ppermute(v, self.axes, pairs), x)

    def load(self, shards: Weights, lap: Index | int) -> Weights:
        """Gather the weights of the block that this stage starts in `lap`."""
        blocks = self.ticks(lap)

        def take(x: Array) -> Array:
            if is_on_host(x):
                return jnp.stack([fetch_block(x, index) for index in blocks])
            return x.at[blocks].get(mode="clip")

        return self.gather(jax.tree.map(take, shards))


def map_collective(collective: Callable[[Array], Array], tree: Any) -> Any:
    """Apply `collective` to each array. Random keys go as raw bits, as JAX cannot send keys."""

    def one(x: Array) -> Array:
        if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return collective(x)
        bits = collective(jax.random.key_data(x))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(x))

    return jax.tree.map(one, tree)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_ring(ring: Ring, inputs: RingInputs) -> RingOutputs:
    """Run every microbatch through all blocks."""
    return _forward(ring, inputs, lambda *args: (*ring.block(*args), None))[0]


def _forward(ring: Ring, inputs: RingInputs, block: Callable) -> tuple[RingOutputs, Any]:
    """Run the schedule. Return the outputs, and each tick's residuals: `block`'s fourth result."""

    def run_lap(carry: tuple, lap: Index) -> tuple[tuple, tuple]:
        older, *rest = carry
        newer = _or_zeros(lap < ring.blocks_per_stage, lambda: ring.load(inputs.shards, lap))

        def run_tick(carry: tuple, tick: Index) -> tuple[tuple, tuple]:
            x, states, ys = carry
            index, lane, busy = ring.at(tick)
            weights = _where(index // ring.stages == lap, newer, older)
            x = _where(index == 0, _get(inputs.x, lane), x)
            per_lane, state = _get(inputs.per_lane, lane), _get(states, index)
            # An idle stage must not run on zeros, which would all be routed to the same experts.
            y, report, state, kept = _or_zeros(
                busy, lambda: block(x, weights, per_lane, inputs.common, state, index)
            )
            states = _put(states, index, state, when=busy)
            ys = _put(ys, lane, y, when=index == ring.depth - 1)
            return (ring.shift(y, 1), states, ys), (report, kept)

        carried, kept = lax.scan(run_tick, tuple(rest), ring.ticks(lap))
        return (newer, *carried), kept

    x, weights, ys = zeros((_get(inputs.x, 0), ring.load(inputs.shards, 0), inputs.x))
    start: tuple = weights, x, inputs.state, ys
    (*_, ys), (reports, kept) = lax.scan(run_lap, start, jnp.arange(ring.laps))
    return RingOutputs(ys, reports, inputs.proxies), kept


def _forward_with_residuals(ring: Ring, primals: RingInputs) -> tuple[RingOutputs, tuple]:
    """Run the forward pass, and save each tick's VJP for the backward pass."""
    inputs = custom_vjp_primal_tree_values(primals)
    inputs = inputs._replace(proxies=_first_order_only(inputs.proxies))
    wanted = [i for i, primal in enumerate(primals.per_lane) if primal.perturbed]  # type: ignore[attr-defined]

    def block(x: Any, weights: Weights, per_lane: list, common: list, *others: Any) -> tuple:
        def run(stream: Any, trained: Weights, perturbed: dict[int, Array]) -> tuple[tuple, tuple]:
            mine = [perturbed.get(i, value) for i, value in enumerate(per_lane)]
            y, report, state = ring.block(
                with_floats(x, stream), weights | trained, mine, common, *others
            )
            return (floats(y), report), (y, state)

        trained = {name: weights[name] for name in inputs.proxies}
        perturbed = {i: per_lane[i] for i in wanted}
        (_, report), pull, (y, state) = jax.vjp(run, floats(x), trained, perturbed, has_aux=True)
        return y, report, state, leave_out(pull, (weights, per_lane, common))

    outputs, pulls = _forward(ring, inputs, block)
    perturbed = {i: inputs.per_lane[i] for i in wanted}
    return outputs, (pulls, inputs.per_lane, perturbed, inputs.common, inputs.shards)


def _backward(ring: Ring, residuals: tuple, d: RingOutputs) -> tuple[RingInputs]:
    pulls, per_lane, perturbed, common, shards = residuals
    d_ys, d_proxies = jax.tree.map(instantiated, (floats(d.y), d.proxies))

    def run_lap(carry: tuple, kept: tuple) -> tuple:
        (d_proxies, newer, *rest), (lap, pulls) = carry, kept
        older = _or_zeros(lap > 0, lambda: ring.load(shards, lap - 1))

        def run_tick(carry: tuple, kept: tuple) -> tuple:
            (sums, dx, d_xs, d_perturbed), (tick, pull) = carry, kept
            index, lane, busy = ring.at(tick)
            started = index // ring.stages
            weights = _where(started == lap, newer, older)
            dy = _where(index == ring.depth - 1, _get(d_ys, lane), ring.shift(dx, -1))
            d_report = jax.tree.map(partial(cotangent_at, (lap, tick % ring.stages)), d.reports)
            pull = put_back(pull, (weights, _get(per_lane, lane), common))
            dx, d_weights, d_mine = _or_zeros(busy, lambda: pull((dy, d_report)))
            d_xs = _put(d_xs, lane, dx, when=index == 0)
            return (
                _add(sums, started % 2, d_weights),
                dx,
                d_xs,
                _add(d_perturbed, lane, d_mine),
            ), None

        (sums, *rest), _ = lax.scan(run_tick, tuple(rest), (ring.ticks(lap), pulls), reverse=True)
        # The blocks that started in this lap have now seen every lane.
        reduced = _or_zeros(lap < ring.blocks_per_stage, lambda: ring.reduce(_get(sums, lap % 2)))
        d_proxies = jax.tree.map(
            lambda total, term: total.at[ring.ticks(lap)].add(term, mode="drop"), d_proxies, reduced
        )
        return (d_proxies, older, _put(sums, lap % 2, zeros(_get(sums, 0))), *rest), None

    weights = ring.load(shards, ring.blocks_per_stage - 1)
    if (
        ring.laps > ring.blocks_per_stage
    ):  # no block starts in the last lap, which loads this one itself
        weights = zeros(weights)
    # A stage works on two blocks in a lap, so even and odd laps each have a gradient sum.
    pairs = {name: jnp.stack([weights[name]] * 2) for name in d_proxies}
    sums, d_perturbed = zeros((pairs, perturbed), jnp.float32)
    start = d_proxies, weights, sums, zeros(_get(d_ys, 0)), zeros(d_ys), d_perturbed
    (d_proxies, *_, d_xs, d_perturbed), _ = lax.scan(
        run_lap, start, (jnp.arange(ring.laps), pulls), reverse=True
    )
    d_per_lane = [
        d_perturbed[i].astype(x.dtype) if i in perturbed else None for i, x in enumerate(per_lane)
    ]
    return (RingInputs(d_xs, d_per_lane, None, None, None, d_proxies),)  # type: ignore[arg-type]


run_ring.defvjp(_forward_with_residuals, _backward, symbolic_zeros=True)


@jax.custom_jvp
def _first_order_only(proxies: Weights) -> Weights:
    """Return the argument, but refuse a second derivative, which would miss it and be wrong."""
    return proxies


@_first_order_only.defjvp
def _refuse(primals: tuple, tangents: tuple) -> tuple:
    raise UsageError(
        "loss_fn takes a gradient through a pipelined Stack, which has no second derivative. "
        "Take it inside the block, or leave pipeline out of the mesh."
    )


def _or_zeros(condition: Bool[Array, ""], f: Callable[[], Any]) -> Any:
    """Run `f()` only if `condition` holds. Otherwise return zeros of the same types."""
    traced, shapes = jax.make_jaxpr(f, return_shape=True)()
    leaves = lax.cond(
        condition, core.jaxpr_as_fun(traced), lambda: list(map(zeros_of, traced.out_avals))
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _where(condition: Bool[Array, ""], new: Any, old: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), new, old)


def _get(tree: Any, index: Index | int) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), tree)


def _put(tree: Any, index: Index, new: Any, when: Bool[Array, ""] | None = None) -> Any:
    if when is not None:
        new = _where(when, new, _get(tree, index))
    return jax.tree.map(partial(lax.dynamic_update_index_in_dim, index=index, axis=0), tree, new)


def _add(tree: Any, index: Index, terms: Any) -> Any:
    return _put(tree, index, jax.tree.map(jnp.add, _get(tree, index), terms))
