"""Index arithmetic: which buffer row each of a token's choices occupies, round by round."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class Moves(NamedTuple):
    """A pairing of choices with buffer rows, in both directions. Out of range means unpaired."""

    choice_of_row: Int[Array, " N"]  # token * K + k
    row_of_choice: Int[Array, "T K"]


class Queue(NamedTuple):
    """A device's choices sorted by expert, and so by the peer that holds the expert."""

    peer: Int[Array, "T K"]  # P for a choice that goes nowhere
    place: Int[Array, "T K"]  # each choice's place in the order
    order: Int[Array, " TK"]
    counts: Int[Array, "P L"]

    def rounds(self, slot: int) -> Int[Array, ""]:
        """How many rounds of `slot` rows a peer empty the queue."""
        return (self.counts.sum(1).max() + slot - 1) // slot

    def window(self, index: Int[Array, ""] | int, slot: int) -> Moves:
        """Round `index`, in a buffer of `slot` rows for each peer."""
        peers, lengths = len(self.counts), self.counts.sum(1)
        ends = lengths.cumsum()
        first = ends - lengths + index * slot
        places = first[:, None] + jnp.arange(slot)
        chosen = self.order.at[places].get(mode="clip")
        choice_of_row = jnp.where(places < ends[:, None], chosen, self.order.size)
        row = self.place - first.at[self.peer].get(mode="clip")
        inside = (self.peer < peers) & (row >= 0) & (row < slot)
        return Moves(choice_of_row.ravel(), jnp.where(inside, self.peer * slot + row, peers * slot))


def enqueue(experts: Int[Array, "T K"], peers: int, local_experts: int) -> Queue:
    """Sort choices by expert. One outside `[0, peers * local_experts)` goes nowhere."""
    count = peers * local_experts
    ids = jnp.where((experts >= 0) & (experts < count), experts, count).ravel()
    order = jnp.argsort(ids, stable=True)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(ids.size), unique_indices=True)
    # Choices that go nowhere are not counted: on a GPU, most would wait for that one counter.
    counts = jnp.zeros_like(ids, shape=count).at[ids].add(1, mode="drop")
    return Queue(
        peer=ids.reshape(experts.shape) // local_experts,
        place=place.reshape(experts.shape),
        order=order,
        counts=counts.reshape(peers, local_experts),
    )


def counts_in_round(
    counts: Int[Array, "P L"], index: Int[Array, ""] | int, slot: int
) -> Int[Array, "P L"]:
    """How many rows of each expert fall into round `index` of each peer's slot."""
    ends = counts.cumsum(1) - index * slot
    return ends.clip(0, slot) - (ends - counts).clip(0, slot)


def by_expert(counts: Int[Array, "P L"], slot: int) -> Moves:
    """Regroup the peers' slots, each in expert order, by expert. With the counts, no sort."""
    peers, local_experts = counts.shape
    rows, ends = peers * slot, counts.cumsum(1)
    # How far each peer's run of each expert moves.
    shift = counts.T.cumsum().reshape(local_experts, peers).T - ends
    expert = (jnp.arange(slot)[:, None] >= ends[:, None]).sum(-1)
    place = jnp.arange(slot) + jnp.take_along_axis(shift, expert, 1, mode="clip")
    place = jnp.where(expert < local_experts, place, rows).ravel()
    source = jnp.full_like(place, rows).at[place].set(jnp.arange(rows), mode="drop")
    return Moves(source, place[:, None])
