"""The memory that a step needs besides its state, at the fullest of three moments.

The counts of buffers follow what XLA assigns to the built-in kernels, on CPUs and on Hopper GPUs.
`benchmarks/check_plan.py` holds them against the compiler.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jaxmoe.experiments.plan.persistent import PersistentMemory, WeightGroup
from jaxmoe.experiments.plan.trace import Trace
from jaxmoe.experiments.plan.traffic import Exchange


class TransientMemory(NamedTuple):
    """Bytes on one device. `weights` are copies, gathered or rearranged."""

    weights: float
    gradients: float
    activations: float = 0
    dispatch: float = 0


def transient_memory(
    held: PersistentMemory,
    traced: Trace,
    exchanges: Sequence[Exchange],
    rows: int,
    microbatches: int,
    cpu: bool,
) -> TransientMemory:
    transposes = not cpu and not any(moves.call.fused for moves in exchanges)
    backward = TransientMemory(
        _weights(held, cpu, transposes, microbatches), _gradients(held, microbatches)
    )
    kept, working = _dispatch(exchanges, cpu)
    moments = [
        backward._replace(activations=traced.activation_bytes * rows, dispatch=kept),
        backward._replace(
            activations=traced.activation_bytes_at_experts * rows, dispatch=kept + working
        ),
        TransientMemory(0, _reduction(held, microbatches)),
    ]
    return max(moments, key=sum)


def _one(block: WeightGroup, trained: bool = False) -> float:
    """The bytes of one of a stack's blocks, unsharded."""
    tensors = (t for t in block.tensors if t.trained or not trained)
    return sum(t.unsharded * t.itemsize for t in tensors) / block.depth


def _weights(held: PersistentMemory, cpu: bool, transposes: bool, microbatches: int) -> float:
    outside, *stacks = held.blocks
    zero = held.zero
    # The running block is sliced or gathered, and then laid out again for the backward pass.
    copies = 1 if cpu and zero.stage < 3 else 2
    size = max(
        (_one(block) * (copies + block.prefetch_plan.prefetch) for block in stacks), default=0
    )
    if zero.stage == 3:
        size += _one(outside) / (2 if stacks else 1)
        return size + sum(_one(block) * block.prefetch_plan.keep for block in stacks)
    if zero.overlap_param_gather:
        size += sum(t.unsharded * t.itemsize for t in held.tensors)
    if cpu and microbatches > 1:  # about a copy of the stacks' weights lasts through their loop
        size += sum(_one(block) * block.depth for block in stacks)
    if transposes:  # one of the experts' matrices is transposed for all blocks at once
        size += sum(max(t.unsharded * t.itemsize for t in block.tensors) for block in stacks)
    return size


def _gradients(held: PersistentMemory, microbatches: int) -> float:
    """During the backward pass."""
    outside, *stacks = held.blocks
    zero, trained = held.zero.for_microbatches(microbatches), [t for t in held.tensors if t.trained]
    shards = 4 * sum(t.shard for t in trained)
    # Of the weights around the stacks, about half come after them and have their gradients by now.
    size = 4 * sum(t.unsharded for t in outside.tensors if t.trained) / (2 if stacks else 1)
    size += max((_one(block, trained=True) for block in stacks), default=0)
    if zero.reduces_in_backward:
        return size + shards
    if microbatches > 1 and zero.stage < 2:  # each block's joins its sum at once
        return size + 4 * sum(t.unsharded for t in trained)
    size += sum(_one(block, trained=True) * block.depth for block in stacks)
    return size + shards * (microbatches > 1)


def _reduction(held: PersistentMemory, microbatches: int) -> float:
    """While the gradients are summed over their replicas, and applied."""
    zero, trained = held.zero.for_microbatches(microbatches), [t for t in held.tensors if t.trained]
    shards = 4 * sum(t.shard for t in trained)
    if zero.reduces_in_backward:
        return shards
    size = sum(
        (t.unsharded + t.shard) * t.wire if t.copies > 1 else t.unsharded * t.itemsize
        for t in trained
    )
    return size + shards * (microbatches > 1 and zero.stage == 2)


def _dispatch(exchanges: Sequence[Exchange], cpu: bool) -> tuple[float, float]:
    """What the forward pass keeps of all layers, and what one's backward pass adds at most."""
    kept = working = 0.0
    recomputed: Counter[int | None] = Counter()
    for moves in exchanges:
        call, recomputes = moves.call, moves.call.sends > moves.call.layers
        row = float(moves.rows * call.itemsize)
        tokens = row * call.width
        hidden = row * (sum(shape[-1] for shape in call.shapes if len(shape) > 1) - call.width)
        hidden = max(hidden, 0) / (moves.peers if call.sliced else 1)
        gathered = moves.tokens * moves.peers * call.width * moves.gathers
        if not cpu and call.fused:
            exchanged = 0 if moves.gathers or moves.peers == 1 else tokens
            residuals, most = exchanged + hidden, 3 * exchanged + tokens + 2.5 * hidden
        elif not cpu:
            residuals = 2.5 * tokens + 1.75 * hidden
            most = max(2 * tokens + 3 * hidden, 6 * tokens + hidden)
        elif moves.gathers or moves.peers == 1:  # the tiles read and write the tokens themselves
            residuals = most = hidden
        else:
            residuals, most = tokens + hidden, 4 * tokens + hidden
        residuals += gathered * call.itemsize
        most += gathered * (4 + call.itemsize)
        if not recomputes:
            kept += residuals * call.layers
            working = max(working, most)
        else:
            kept += (hidden + tokens * (not cpu)) * call.layers * (call.products == call.layers)
            working = max(working, recomputed[call.scope] + most)
            recomputed[call.scope] += round(residuals)
    return kept, working
