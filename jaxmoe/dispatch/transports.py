"""The ways that tokens reach their experts and return. All give the same result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmoe.dispatch.rounds import sum_rounds
from jaxmoe.dispatch.rows import collect, combine, routes_of, spread
from jaxmoe.dispatch.sorting import Moves, by_expert, counts_in_round, enqueue
from jaxmoe.errors import UsageError
from jaxmoe.kernels import Routes
from jaxmoe.mesh import Axes, batch_axes, group_size, rank, varying

# Uniformly random routing overfills a slot this many deviations wide about once in 50,000.
_DEVIATIONS = 4.25


class LocalExperts(NamedTuple):
    """A device's experts as a pure function, `apply(params, state, rows, sizes, round)`."""

    apply: Callable[[Any, Any, Array, Array, Array], Array]
    params: Any
    state: Any
    number: int
    axes: Axes  # the devices that hold the layer's other experts
    sliced: bool = False  # each device holds a slice of every expert, and outputs add up
    # `mix(params, x, sizes, routes)` is spread, `apply` and combine in one, where a kernel has it.
    mix: Callable[[Any, Array, Array, Routes], Array] | None = None


class Tokens(NamedTuple):
    """A device's tokens and their choices. An expert of -1 is no choice."""

    x: Float[Array, "T D"]
    experts: Int[Array, "T K"]
    weights: Float[Array, "T K"]


Result = tuple[Float[Array, "T D"], Int[Array, ""]]  # the mixed outputs, and the rounds taken


def slot_rows(rows: int, ep: int, margin: float) -> int:
    """Room for one of `ep` equal shares of `rows`, plus a margin that covers chance."""
    share = rows / ep
    return min(rows, math.ceil(share + max(margin * share, _DEVIATIONS * math.sqrt(share))))


@dataclass(frozen=True)
class _Transport:
    margin: float = 0.25

    def __post_init__(self) -> None:
        if not 0 <= self.margin < math.inf:
            raise UsageError(f"margin must be a finite number of at least 0, not {self.margin}.")


@dataclass(frozen=True)
class AllToAll(_Transport):
    """Send each row to its expert's device, in rounds of one fixed slot for each peer.

    `margin` is the slot's room above a balanced load, as a share of it.
    """

    def __call__(self, tokens: Tokens, local: LocalExperts) -> Result:
        axes, peers = local.axes, group_size(local.axes)
        if peers == 1:
            return _serve(tokens, local, tokens.experts.size)
        slot = slot_rows(tokens.experts.size, peers, self.margin)
        queue = enqueue(tokens.experts, peers, local.number)
        incoming = lax.all_to_all(queue.counts, axes, 0, 0, tiled=True)
        run = _weighted(local)

        def one_round(index: Int[Array, ""], inputs: tuple, fixed: tuple) -> Array:
            (x, weights, params), (queue, incoming, state) = inputs, fixed
            moves = queue.window(index, slot)
            sent = counts_in_round(queue.counts, index, slot).sum(1)
            arrived = counts_in_round(incoming, index, slot)
            # Weights travel with their rows, so that the backward pass needs nothing that came
            # back: it is neither kept nor, under rematerialisation, sent again.
            outgoing = spread(x, moves), routes_of(weights, moves).weight[:, None]
            rows, weights = (self.exchange(v, sent, arrived.sum(1), axes) for v in outgoing)
            rows = run(
                params, state, rows, weights, by_expert(arrived, slot), arrived.sum(0), index
            )
            return collect(self.exchange(rows.astype(x.dtype), arrived.sum(1), sent, axes), moves)

        rounds = _agree(queue.rounds(slot))
        inputs, fixed = (tokens.x, tokens.weights, local.params), (queue, incoming, local.state)
        count = rounds if slot < tokens.experts.size else None
        return sum_rounds(one_round, count, inputs, fixed), rounds

    def exchange(
        self, rows: Float[Array, "N D"], sent: Int[Array, " P"], arrived: Array, axes: Axes
    ) -> Float[Array, "N D"]:
        """Swap slot `p` with peer `p`. Only its first `sent[p]` rows matter."""
        return lax.all_to_all(rows, axes, 0, 0, tiled=True)


@dataclass(frozen=True)
class RaggedAllToAll(AllToAll):
    """`AllToAll` without sending the slots' empty rows. It does not run on CPUs."""

    def exchange(
        self, rows: Float[Array, "N D"], sent: Int[Array, " P"], arrived: Array, axes: Axes
    ) -> Float[Array, "N D"]:
        slot = len(rows) // len(sent)
        starts = varying(jnp.arange(len(sent)) * slot)
        # Output offsets are in the receiver's buffer, where each sender has its own slot.
        there = varying(jnp.full(len(sent), rank(axes) * slot))
        # `zeros_like` keeps the varying type; plain zeros get a false psum in the gradient.
        empty = jnp.zeros_like(rows)
        return self.collective(rows, empty, starts, sent, there, arrived, axis_name=axes)

    def collective(self, *operands: Array, axis_name: Axes) -> Float[Array, "N D"]:
        """`lax.ragged_all_to_all`, apart from its offsets so that a stand-in can test those."""
        device = jax.sharding.get_abstract_mesh().abstract_device
        if device and device.device_kind == "cpu":
            raise UsageError("XLA has no ragged all-to-all for CPUs. Use the all-to-all transport.")
        return lax.ragged_all_to_all(*operands, axis_name=axis_name)


@dataclass(frozen=True)
class AllGather(_Transport):
    """Show every token to every peer, and sum their answers. Tokens move once, not `k` times."""

    def __call__(self, tokens: Tokens, local: LocalExperts) -> Result:
        axes, peers = local.axes, group_size(local.axes)
        if peers == 1:
            return _serve(tokens, local, tokens.experts.size)
        everyone = jax.tree.map(lambda v: lax.all_gather(v, axes, tiled=True), tokens)
        room = everyone.experts.size
        if not local.sliced:
            everyone = everyone._replace(experts=everyone.experts - rank(axes) * local.number)
            room = slot_rows(room, peers, self.margin)
        y, rounds = _serve(everyone, local, room)
        return lax.psum_scatter(y.astype(tokens.x.dtype), axes, tiled=True), rounds


Transport = AllToAll | AllGather


def choose_transport(k: int, ep: int) -> Transport:
    """The transport that sends fewer bytes; with `k >= ep` its buffers are no larger either."""
    return AllGather() if k >= ep else AllToAll()


def _weighted(local: LocalExperts) -> Callable[..., Float[Array, "T D"]]:
    """Copy tokens to rows by `moves`, run the experts, and sum each token's rows by weight."""
    apply, mix = local.apply, local.mix

    def run(
        params: Any, state: Any, x: Array, weights: Array, moves: Moves, sizes: Array, index: Array
    ) -> Array:
        if mix is not None:
            return mix(params, x, sizes, routes_of(weights, moves))
        return combine(apply(params, state, spread(x, moves), sizes, index), weights, moves)

    return run


def _serve(tokens: Tokens, local: LocalExperts, room: int) -> Result:
    """Run this device's experts on the choices that are theirs, `room` rows a round."""
    queue, run = enqueue(tokens.experts, 1, local.number), _weighted(local)

    def one_round(index: Int[Array, ""], inputs: tuple, fixed: tuple) -> Array:
        (x, weights, params), (queue, state) = inputs, fixed
        moves = queue.window(index, room)
        sizes = counts_in_round(queue.counts, index, room)[0]
        return run(params, state, x, weights, moves, sizes, index)

    count = _agree(queue.rounds(room)) if room < tokens.experts.size else None
    y = sum_rounds(one_round, count, (tokens.x, tokens.weights, local.params), (queue, local.state))
    return y, jnp.int32(1) if count is None else count


def _agree(rounds: Int[Array, ""]) -> Int[Array, ""]:
    # Over all devices, not just the peers: the report wants one number, and the slowest
    # group sets the pace anyway.
    return jnp.maximum(lax.pmax(rounds, batch_axes()), 1)
