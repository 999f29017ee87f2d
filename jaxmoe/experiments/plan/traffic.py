"""The collectives of one step, and the links that they cross."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxmoe.dispatch import AllGather, AllToAll, Auto, RaggedAllToAll, slot_rows
from jaxmoe.errors import UsageError
from jaxmoe.experiments.plan.persistent import PersistentMemory
from jaxmoe.experiments.plan.trace import Call
from jaxmoe.utils.collectives import sent_bytes


class Exchange(NamedTuple):
    """One call's dispatch on one device, with every peer's load within its slot."""

    call: Call
    peers: int
    tokens: int
    gathers: bool  # or else it is an all-to-all
    rows: int  # in the buffer that the experts work on
    padded: bool  # whether empty rows travel too
    parts: int  # that the tokens travel in; the other counts are of all together

    @property
    def local_experts(self) -> float:
        return self.call.experts / self.peers


class Transfer(NamedTuple):
    """`times` collectives over the ranks in `group`, of `size` bytes per device in all."""

    kind: str
    group: range
    size: float
    times: float

    @property
    def sent(self) -> float:
        return sent_bytes(self.kind, self.size, len(self.group))

    def axis(self, expert: int) -> str:
        along_data, along_expert = self.group[-1] >= expert, self.group.step < expert
        return ("both" if along_expert else "data") if along_data else "expert"

    def share_between_hosts(self, devices_per_host: int) -> float:
        """Sums and gathers cross the network once for each host; an all-to-all, for each peer."""
        size = len(self.group)
        hosts = min(size, self.group[-1] // devices_per_host + 1)
        return (size - size / hosts if self.kind == "all-to-all" else hosts - 1) / (size - 1)


def exchange(call: Call, rows: int, expert: int) -> Exchange:
    """For a microbatch of `rows` rows per device, on an `expert` axis of that size."""
    peers = expert if call.sliced else min(call.experts, expert)
    tokens = math.ceil(call.tokens * rows)
    dispatcher = call.dispatcher or Auto()
    if isinstance(dispatcher, Auto):
        dispatcher = dispatcher.choose(call.k, 1 if call.sliced else peers, call.fused)
    if not isinstance(dispatcher, AllToAll | AllGather):
        raise UsageError(
            f"A plan cannot tell what the dispatcher {type(dispatcher).__name__} sends. Plan with "
            "a built-in one, or measure yours with a sweep."
        )
    gathers, padded = isinstance(dispatcher, AllGather), not isinstance(dispatcher, RaggedAllToAll)
    held = call.experts if call.sliced else call.experts / peers
    parts = dispatcher.count_parts(tokens, tokens * call.k / held) if peers > 1 else 1
    choices = math.ceil(tokens / parts) * call.k
    if call.sliced:
        room = choices * peers
    elif gathers:
        room = slot_rows(choices * peers, peers, dispatcher.margin)
    else:
        room = peers * slot_rows(choices, peers, dispatcher.margin)
    return Exchange(call, peers, tokens, gathers, room * parts, padded, parts)


def token_transfers(moves: Exchange, devices: int, microbatches: int) -> Iterator[Transfer]:
    call, peers = moves.call, range(moves.peers)
    row = call.width * call.itemsize

    def transfer(
        kind: str, group: range, size: float, times: int, parts: int = moves.parts
    ) -> Transfer:
        return Transfer(kind, group, size * times * microbatches, times * microbatches * parts)

    # Loads and mean probabilities, for the balance loss and the statistics.
    yield transfer("all-reduce", range(devices), 3 * 4 * call.experts, call.sends, parts=1)
    if moves.gathers:
        rows, weights = moves.tokens * row, moves.tokens * call.k * 4
        yield transfer("all-gather", peers, rows + 2 * weights, call.sends)
        yield transfer("reduce-scatter", peers, rows * moves.peers, call.returns)
        yield transfer("all-gather", peers, rows, call.layers)
        yield transfer("reduce-scatter", peers, (rows + weights) * moves.peers, call.layers)
    else:
        rows = moves.rows if moves.padded else moves.tokens * call.k
        yield transfer("all-to-all", peers, rows * (row + 4), call.sends + call.layers)
        yield transfer("all-to-all", peers, rows * row, call.returns + call.layers)


def weight_transfers(held: PersistentMemory, devices: int, microbatches: int) -> Iterator[Transfer]:
    zero = held.zero.for_microbatches(microbatches)
    reductions = microbatches if zero.reduces_in_backward or zero.stage == 2 else 1
    for block in held.blocks:
        if zero.stage < 3:
            gathers = 1.0
        else:  # a stack's block is gathered again for the backward pass, unless it was kept
            gathers = microbatches * (
                2 - block.prefetch_plan.keep / block.depth if block.stacked else 1
            )
        # Small tensors share buckets, so each block and group counts as one collective.
        share = (block.depth if zero.reduces_in_backward else 1) / max(len(block.tensors), 1)
        for tensor in block.tensors:
            replicas = range(0, devices, tensor.ways)
            if tensor.trained:
                size = tensor.shard * tensor.wire * reductions
                kind, parts = (
                    ("reduce-scatter", tensor.copies) if tensor.sharded else ("all-reduce", 1)
                )
                yield Transfer(kind, replicas, size * parts, share * reductions)
            if tensor.sharded and (tensor.trained or zero.stores_shards):
                size = tensor.shard * tensor.itemsize
                yield Transfer("all-gather", replicas, size * gathers, share * gathers)
