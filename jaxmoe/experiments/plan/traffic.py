"""The collectives of one step, and the links that they cross."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxmoe.dispatch import AllGather, AllToAll, Auto, RaggedAllToAll, slot_rows
from jaxmoe.errors import UsageError
from jaxmoe.experiments.plan.layout import Layout
from jaxmoe.experiments.plan.persistent import PersistentMemory, WeightGroup
from jaxmoe.experiments.plan.probes import AttentionCall, MoECall
from jaxmoe.experiments.plan.trace import Trace
from jaxmoe.mesh import MeshShape
from jaxmoe.utils.collectives import sent_bytes


class Exchange(NamedTuple):
    """The token dispatch of one MoE call on one device, assuming that it takes one round."""

    call: MoECall
    peers: int
    tokens: int
    gathers: bool  # whether it is an all-gather, and not an all-to-all
    rows: int  # the size of the buffer that the experts work on
    padded: bool  # whether padding rows are sent too
    parts: int  # the chunks that the tokens are sent in; other counts cover all chunks
    resends: bool  # whether extra rounds send the tokens again
    in_place: bool  # whether the kernel reads the experts in their stack, with no copy

    @property
    def local_experts(self) -> float:
        return self.call.experts / self.peers

    @property
    def matrix_bytes(self) -> float:
        """Return the bytes of the device's expert matrices, as the kernel reads them."""
        return sum(map(math.prod, self.call.matrices)) * self.local_experts * self.call.itemsize

    @property
    def bytes_in_place(self) -> float:
        """Return the bytes of expert weights that the kernel reads without a copy."""
        return self.matrix_bytes * self.in_place

    @property
    def may_overflow(self) -> bool:
        """Return whether the program has a loop for extra dispatch rounds."""
        return self.rows < self.tokens * self.call.k * self.peers


class Transfer(NamedTuple):
    """A collective run `times` times over the ranks in `group`, on `size` bytes a device in all."""

    kind: str
    group: range
    size: float
    times: float

    @property
    def sent(self) -> float:
        return sent_bytes(self.kind, self.size, len(self.group))

    def axis(self, mesh: MeshShape) -> str:
        """Name the mesh axis that it crosses, as `Collective.axis` does."""
        if mesh.pipeline > 1 and self.group == _stages(mesh):
            return "pipeline"
        if self.group == range(mesh.context) and mesh.context != mesh.expert:
            return "context"
        along_data, along_expert = self.group[-1] >= mesh.expert, self.group.step < mesh.expert
        return ("both" if along_expert else "data") if along_data else "expert"

    def share_between_hosts(self, devices_per_host: int) -> float:
        """Return the fraction of its bytes that cross between hosts.

        Reductions and gathers cross once for each host, and an all-to-all once for each peer.
        """
        size = len(self.group)
        hosts = min(size, self.group[-1] // devices_per_host + 1)
        if self.kind == "collective-permute":  # the slowest step of the ring sets the pace
            return float(hosts > 1)
        return (size - size / hosts if self.kind == "all-to-all" else hosts - 1) / (size - 1)


def exchange(call: MoECall, layout: Layout) -> Exchange:
    """Describe one microbatch's dispatch. Call this inside `choosing_for`."""
    peers = layout.mesh.expert if call.sliced else min(call.experts, layout.mesh.expert)
    tokens = math.ceil(call.tokens * layout.rows)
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
    parts = dispatcher.count_parts(tokens, call.k, held, peers) if peers > 1 else 1
    choices = math.ceil(tokens / parts) * call.k
    if call.sliced:
        room = choices * peers
    elif gathers:
        room = slot_rows(choices * peers, peers, dispatcher.margin)
    else:
        room = peers * slot_rows(choices, peers, dispatcher.margin)
    resends = not isinstance(dispatcher, AllGather) or dispatcher.resends(parts)
    gathered = layout.gathers_base and layout.mesh.devices != peers
    in_place = call.fused and not (call.packed or gathered)
    return Exchange(call, peers, tokens, gathers, room * parts, padded, parts, resends, in_place)


def token_transfers(moves: Exchange, layout: Layout) -> Iterator[Transfer]:
    """Yield the collectives that send tokens to their experts and back."""
    call, peers, turns = moves.call, range(moves.peers), layout.turns
    row = call.width * call.itemsize

    def transfer(kind: str, size: float, times: int) -> Transfer:
        return Transfer(kind, peers, size * times * turns, times * turns * moves.parts)

    if moves.gathers:
        rows, weights = moves.tokens * row, moves.tokens * call.k * 4
        yield transfer("all-gather", rows + 2 * weights, call.sends)
        yield transfer("reduce-scatter", rows * moves.peers, call.returns)
        yield transfer("all-gather", rows, call.layers)
        yield transfer("reduce-scatter", (rows + weights) * moves.peers, call.layers)
    else:
        rows = moves.rows if moves.padded else moves.tokens * call.k
        yield transfer("all-to-all", rows * (row + 4), call.sends + call.layers)
        yield transfer("all-to-all", rows * row, call.returns + call.layers)
    # Loads and mean probabilities, for the balance loss and the statistics.
    stage, times = range(layout.mesh.devices // layout.mesh.pipeline), call.sends * turns
    yield Transfer("all-reduce", stage, 3 * 4 * call.experts * times, times)


def head_bytes(call: AttentionCall, layout: Layout) -> float:
    """Count a device's bytes of queries, keys, values and output in a context-parallel call."""
    keys = math.lcm(call.key_heads, layout.mesh.context) * call.key_bytes
    return (call.head_bytes + keys) * call.length * layout.rows


def context_transfers(traced: Trace, layout: Layout) -> Iterator[Transfer]:
    """Yield context parallelism's all-to-alls around attention, and gathers of router logits."""
    context, turns = range(layout.mesh.context), layout.turns
    for attention in traced.attention:
        times = (attention.sends + attention.layers) * turns
        yield Transfer("all-to-all", context, head_bytes(attention, layout) * times, 2 * times)
    for call in traced.calls:
        logits, times = 4 * call.experts * call.tokens * layout.rows, call.sends * turns
        yield Transfer("all-gather", context, logits * times, times)


def ring_transfers(traced: Trace, layout: Layout) -> Iterator[Transfer]:
    """Yield the pipeline's transfers: activations to the next stage, and gradients back."""
    stages, count = _stages(layout.mesh), layout.mesh.pipeline
    for loop in traced.loops:
        if layout.pipelines(loop.depth):
            size, times = loop.input_bytes * layout.rows, 2 * layout.turns
            ticks = layout.ticks(loop.depth)
            yield Transfer("collective-permute", stages, size * ticks * times, ticks * times)
            yield Transfer("all-gather", stages, size * times, times)
            yield Transfer("all-to-all", stages, size * count * times, times)


def weight_transfers(held: PersistentMemory, layout: Layout) -> Iterator[Transfer]:
    """Yield ZeRO's gathers of weights and reductions of gradients."""
    zero, turns = layout.zero.for_microbatches(layout.microbatches), layout.turns
    reductions = turns if zero.reduces_in_backward or zero.stage == 2 else 1
    for block in held.blocks:
        if block.stacked and layout.pipelines(block.depth):
            yield from _staged_weights(block, layout)
            continue
        if zero.stage < 3:
            gathers = 1.0
        else:  # a stack's block is gathered again for the backward pass, unless it was kept
            gathers = turns * (2 - block.prefetch_plan.keep / block.depth if block.stacked else 1)
        count = block.depth if zero.reduces_in_backward else 1  # collectives per kind
        for tensors in block.tensors:
            replicas = range(0, layout.mesh.devices, tensors.ways)
            if tensors.trained:
                size = tensors.shard * tensors.wire * reductions
                kind, parts = (
                    ("reduce-scatter", tensors.copies) if tensors.sharded else ("all-reduce", 1)
                )
                yield Transfer(kind, replicas, size * parts, count * reductions)
            if tensors.sharded and (tensors.trained or zero.stores_shards):
                size = tensors.shard * tensors.itemsize
                yield Transfer("all-gather", replicas, size * gathers, count * gathers)
            elif block.stacked and not tensors.trained and layout.offload_base:
                size = tensors.unsharded * tensors.itemsize // tensors.copies
                yield Transfer("all-gather", replicas, 2 * turns * size, 2 * turns * block.depth)


def _staged_weights(block: WeightGroup, layout: Layout) -> Iterator[Transfer]:
    """Yield a pipelined stack's transfers: each lap, stages swap shards and gather a block."""
    mesh, stages = layout.mesh, _stages(layout.mesh)
    laps = math.ceil(block.depth / mesh.pipeline) * layout.turns
    for tensors in block.tensors:
        replicas = range(0, mesh.devices // mesh.pipeline, tensors.ways)
        dealt = tensors.shard / block.depth * mesh.pipeline * laps
        if tensors.sharded:
            yield Transfer("all-to-all", stages, 2 * dealt * tensors.itemsize, 2 * laps)
            yield Transfer("all-gather", replicas, 2 * dealt * tensors.itemsize, 2 * laps)
        if tensors.sharded and tensors.trained:
            yield Transfer("reduce-scatter", replicas, dealt * len(replicas) * tensors.wire, laps)
            yield Transfer("all-to-all", stages, dealt * tensors.wire, laps)


def placement_transfers(held: PersistentMemory, layout: Layout) -> Iterator[Transfer]:
    """Yield the per-step transfers of moved experts: gradients to the masters, weights back."""
    for tensors in held.tensors:
        if tensors.experts and tensors.trained:
            reads_weights = layout.zero.reuse_fp32_param or tensors.itemsize == 4
            size = tensors.shard * (4 + tensors.itemsize * (2 if reads_weights else 1))
            yield Transfer("all-to-all", range(tensors.ways), 2 * size, 4)


def _stages(mesh: MeshShape) -> range:
    return range(0, mesh.devices, mesh.devices // mesh.pipeline)
