"""A step's peak temporary memory, beyond the training state.

The buffer counts follow what XLA assigns to the built-in kernels, on CPUs and on Hopper GPUs.
`benchmarks/check_plan.py` checks them against the compiler.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxmoe.experiments.plan.layout import Layout
from jaxmoe.experiments.plan.persistent import PersistentMemory, WeightGroup
from jaxmoe.experiments.plan.trace import Trace
from jaxmoe.experiments.plan.traffic import Exchange, head_bytes
from jaxmoe.kernels.cross_entropy import count_chunks

# XLA:GPU packs buffers of different lifetimes into one arena, with gaps.
_GAPS = 1.05
# A pipeline stage holds two blocks and their float32 gradients, and copies the one that it runs.
_RING_WEIGHTS, _RING_GRADIENTS = 3, 2
_FETCHED_BLOCKS = 2  # of an offloaded base: the block that runs, and the next
_TILE_ROWS = 1024  # about the most rows that the CPU kernel works on at once


class TransientMemory(NamedTuple):
    """Temporary bytes on one device. `weights` are gathered or rearranged copies."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    dispatch: float = 0


def transient_memory(
    layout: Layout, traced: Trace, held: PersistentMemory, exchanges: Sequence[Exchange], cpu: bool
) -> TransientMemory:
    step = _Step(layout, traced, held, exchanges, cpu)
    peak = max(step.moments(), key=sum)
    gaps = 1 if cpu else _GAPS
    return peak._replace(activations=peak.activations * gaps, dispatch=peak.dispatch * gaps)


@dataclass
class _Step:
    layout: Layout
    traced: Trace
    held: PersistentMemory
    exchanges: Sequence[Exchange]
    cpu: bool

    def __post_init__(self) -> None:
        self.zero = self.layout.zero.for_microbatches(self.layout.microbatches)
        self.outside, self.stacks = self.held.outside(self.layout), self.held.blocks[1:]
        self.trained = [tensors for tensors in self.held.tensors if tensors.trained]
        self.shards = 4 * sum(tensors.shard for tensors in self.trained)

    def moments(self) -> list[TransientMemory]:
        traced, rows = self.traced, self.layout.rows
        kept, working = self._dispatch()
        ring, sums = self._ring(), self._sums()
        weights, gradients = self._block_weights(), sums + self._backward_gradients()
        return [
            TransientMemory(  # the loss
                weights=self._lasting_weights() + self._gathered_outside(),
                gradients=sums + self._head_gradient(),
                activations=traced.activation_bytes_at_loss * rows + ring + self._logits(),
                dispatch=kept,
            ),
            TransientMemory(  # the backward pass, outside the experts
                weights=weights,
                gradients=gradients + self._block_reduction(),
                activations=traced.activation_bytes * rows + ring + self._context(),
                dispatch=kept,
            ),
            TransientMemory(  # the experts' backward pass
                weights=weights + self._widened_experts(),
                gradients=gradients + self._expert_gradients(),
                activations=traced.activation_bytes_at_experts * rows + ring + self._context(),
                dispatch=kept + working,
            ),
            TransientMemory(gradients=sums + self._outside_reduction()),
            TransientMemory(gradients=self._reduction()),
            TransientMemory(gradients=self.shards, optimizer=self._fetched_state()),  # the update
        ]

    def _gathered_outside(self) -> float:
        """Count ZeRO-3's gathered weights outside the stacks. Each end needs about half."""
        tables = sum(t.unsharded * t.itemsize for t in self.outside.tensors if t.lookup)
        size = (_bytes(self.outside) + tables) / 2 if self.stacks else _bytes(self.outside)
        return size if self.zero.stage == 3 else 0

    def _trains_outside(self) -> bool:
        return _elements(self.outside) >= self.traced.head_size

    def _head_gradient(self) -> float:
        """Count the head's float32 gradient. Only XLA:CPU also reduces it during the loss."""
        size = 4 * self.traced.head_size * self._trains_outside()
        return self._outside_reduction() if self.cpu else size

    def _outside_reduction(self) -> float:
        """Count the gradients of the head and the tables, and the copies made to reduce them."""
        copies = 3 if self.zero.reduces_in_backward else 2
        tables = sum(t.unsharded for t in self.outside.tensors if t.lookup and t.trained)
        return 4 * (self.traced.head_size * self._trains_outside() + tables) * copies

    def _lasting_weights(self) -> float:
        """Count the copies of weights that live through the forward and backward passes."""
        size = sum(_bytes(block) * block.prefetch_plan.keep for block in self.stacks)
        if self.zero.overlap_param_gather:
            size += sum(t.unsharded * t.itemsize for t in self.held.tensors)
        if self.cpu and self.zero.stage < 3 and self.layout.turns > 1:
            size += sum(_bytes(block) * block.depth for block in self.stacks)
        return size

    def _block_weights(self) -> float:
        """Count the copies of the running block, of prefetched ones, and the lasting copies."""

        def copies(block: WeightGroup) -> int:
            rearranged = self.zero.stage == 3 and self.cpu
            running = _RING_WEIGHTS if self.layout.pipelines(block.depth) else 1
            return running + rearranged + block.prefetch_plan.prefetch

        def in_place(block: WeightGroup) -> float:
            """Count the packed weights that are widened straight from their stack."""
            gathers = self.layout.gathers_base
            packed = (t for t in block.tensors if t.widened and not (gathers and t.copies > 1))
            return sum(t.unsharded * t.itemsize for t in packed) / block.depth

        size = max((_bytes(b) * copies(b) - in_place(b) for b in self.stacks), default=0)
        unmoved: Counter[int | None] = Counter()  # by block, which may hold several MoE layers
        for moves in self.exchanges:
            unmoved[moves.call.scope] += round(moves.bytes_in_place)
        size = max(size - max(unmoved.values(), default=0), 0)
        size += max((_widened(block) + self._fetched(block) for block in self.stacks), default=0)
        return size + self._lasting_weights() + (0 if self.stacks else self._gathered_outside())

    def _widened_experts(self) -> float:
        """Count the widened copy of packed experts. Only one layer's exists at a time."""
        return max((moves.matrix_bytes * moves.call.packed for moves in self.exchanges), default=0)

    def _fetched(self, block: WeightGroup) -> float:
        """Count the blocks of an offloaded base that are on the device at once."""
        share = min(_FETCHED_BLOCKS / block.depth, 1) * self.layout.offload_base
        return share * block.offloaded_bytes

    def _sums(self) -> float:
        """Count the float32 gradients that accumulate across microbatches."""
        if self.layout.turns == 1:
            return 0
        if self.zero.stage >= 2 or self.zero.reduces_in_backward:
            return self.shards
        return 4 * sum(tensors.unsharded for tensors in self.trained)

    def _backward_gradients(self) -> float:
        """Count the other gradients that live through a backward pass, such as the head's."""
        size = 4.0 * _elements(self.outside)
        if self.traced.head_size and self._trains_outside() and self.stacks and not self.cpu:
            # The head's gradient is cast at once, and the embedding's comes after all the blocks'.
            size = max(t.itemsize for t in self.outside.tensors) * self.traced.head_size
        elif self._trains_outside():
            size = max(size, 8 * self.traced.head_size)  # a tied embedding has both gradients
        if self.zero.reduces_in_backward:
            return size + self.shards * (self.layout.turns == 1)
        if self.layout.turns > 1 and self.zero.stage < 2:  # each is accumulated at once
            return size / 2
        return size + sum(_bytes(block, trained=True) * block.depth for block in self.stacks)

    def _block_reduction(self) -> float:
        """Count one block's gradients, and their float32 copies if they are summed at once."""

        def size(block: WeightGroup) -> float:
            widened = self.zero.reduces_in_backward or self.layout.turns > 1
            copies = _RING_GRADIENTS if self.layout.pipelines(block.depth) else int(widened)
            return _bytes(block, trained=True) + 4 * _elements(block) * copies

        return max(map(size, self.stacks), default=0)

    def _expert_gradients(self) -> float:
        """Count the experts' gradients. Extra dispatch rounds make copies of their own."""
        size = 0.0
        for moves in self.exchanges:
            one = moves.call.trained * moves.local_experts * moves.call.itemsize
            size = max(size, one * (1 + min(moves.parts, 2) * moves.may_overflow))
        staged = (block for block in self.stacks if self.layout.pipelines(block.depth))
        return size + max((8 * _elements(block) for block in staged), default=0)

    def _reduction(self) -> float:
        """Count the gradients' bytes while they are summed over their replicas."""
        if self.zero.reduces_in_backward:
            return self.shards
        size = sum(t.unsharded * (t.wire if t.copies > 1 else t.itemsize) for t in self.trained)
        # The peak is at the start (the largest is copied into shard order) or end (all shards).
        sharded = [t for t in self.trained if t.sharded]
        size += max(
            [sum(t.shard * t.wire for t in sharded), *(t.largest * t.wire for t in sharded)]
        )
        return size + self.shards * (self.layout.turns > 1 and self.zero.stage == 2)

    def _fetched_state(self) -> float:
        """Count the offloaded state on the device in the update, one parameter at a time."""
        largest = max(t.largest / (t.copies if t.sharded else 1) for t in self.trained)
        return self.held.optimizer_bytes(self.zero)[1] * largest / (self.shards / 4)

    def _logits(self) -> float:
        """Count one chunk of float32 logits and its gradient."""
        traced = self.traced
        if not traced.vocabulary:
            return 0
        tokens = math.ceil(traced.scored_tokens * self.layout.rows)
        return tokens / count_chunks(tokens, traced.vocabulary, self.cpu) * traced.vocabulary * 8

    def _ring(self) -> float:
        """Count a pipeline's extra activations. It saves one set a tick, not one a block."""
        stages, size = self.layout.mesh.pipeline, 0.0
        for loop in self.traced.loops:
            if self.layout.pipelines(loop.depth):
                ticks = self.layout.ticks(loop.depth) + stages
                size += (ticks - loop.depth) * loop.kept_bytes + 3 * stages * loop.input_bytes
        return size * self.layout.rows

    def _context(self) -> float:
        """Count context parallelism's copy of attention's inputs, and whole rows' router logits."""
        if self.layout.mesh.context == 1:
            return 0
        heads = max((head_bytes(call, self.layout) for call in self.traced.attention), default=0)
        logits = max((moves.tokens * moves.call.experts for moves in self.exchanges), default=0)
        return heads / 2 + 2 * 4 * logits * self.layout.mesh.context

    def _dispatch(self) -> tuple[float, float]:
        """Return the MoE bytes saved by all layers, and the most that one backward pass adds."""
        kept = working = 0.0
        recomputed: Counter[int | None] = Counter()
        for moves in self.exchanges:
            call, buffers = moves.call, _buffers(moves, self.cpu)
            if call.packed:
                buffers = _Buffers(0, buffers.residuals - buffers.products, buffers.most)
            if call.sends == call.forward:
                kept += buffers.residuals * call.layers
                working = max(working, buffers.most - buffers.residuals)
            else:
                kept += buffers.products * call.layers * (call.products == call.forward)
                working = max(working, recomputed[call.scope] + buffers.most)
                recomputed[call.scope] += round(buffers.residuals)
        return kept, working


class _Buffers(NamedTuple):
    """The sizes of one MoE layer's buffers, in bytes."""

    products: float  # the matmul outputs, which remat="matmuls" saves
    residuals: float  # everything that its backward pass reads
    most: float  # the peak during that pass, including the residuals


def _buffers(moves: Exchange, cpu: bool) -> _Buffers:
    call = moves.call
    routed = moves.rows * call.width * call.itemsize
    widths = max(sum(shape[-1] for shape in call.matrices) - call.width, 0)
    hidden = moves.rows * widths * call.itemsize / (moves.peers if call.sliced else 1)
    gathered = moves.tokens * moves.peers * call.width * call.itemsize * moves.gathers
    arrived = 0 if moves.gathers or moves.peers == 1 else routed
    if cpu:  # the tiles read and write the tokens themselves
        tile = min(1 / moves.local_experts, _TILE_ROWS / moves.rows)
        most = 4 * arrived + hidden * (1 + 2 * tile) + gathered * (1 + 4 / call.itemsize)
        return _Buffers(hidden, arrived + hidden + gathered, most)
    if not call.fused:
        most = max(2 * routed + 3 * hidden, 6 * routed + hidden) + 3 * gathered
        return _Buffers(hidden + routed, 2.5 * routed + 1.75 * hidden + gathered, most)
    # The kernel keeps only the hidden rows. Its backward pass makes 1.5 times as many again.
    if moves.gathers:  # each chunk finishes its rounds before the next starts
        most = 2.25 * gathered + hidden + (1.5 * hidden + routed) / moves.parts
    else:
        most = 2 * arrived + routed / moves.parts + (1.5 + 1 / moves.parts) * hidden
    return _Buffers(hidden, hidden + arrived + gathered, most)


def _bytes(block: WeightGroup, trained: bool = False) -> float:
    """Count the unsharded bytes of one block of a stack."""
    tensors = (t for t in block.tensors if t.trained or not trained)
    return sum(t.unsharded * t.itemsize for t in tensors) / block.depth


def _widened(block: WeightGroup) -> float:
    """Count the bytes that one block's packed dense weights take once they are widened."""
    return sum(t.unsharded * t.widened for t in block.tensors if not t.experts) / block.depth


def _elements(block: WeightGroup) -> float:
    """Count the unsharded trained elements of one block of a stack."""
    return sum(t.unsharded for t in block.tensors if t.trained) / block.depth
