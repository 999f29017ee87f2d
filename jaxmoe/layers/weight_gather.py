"""The hooks by which a trainer gathers a `Stack`'s weights, and takes its gradients, by block."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Int

from jaxmoe.kernels import Stacked
from jaxmoe.layers.host_arrays import is_on_host
from jaxmoe.layers.state import Path

# The (weight, stacked weight) pairs of the block being traced, and that block's index.
_slices: ContextVar[tuple[Sequence[tuple[Array, Array]], Any]] = ContextVar(
    "slices", default=((), None)
)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """The collectives and state with which a `Stack` runs its blocks as a pipeline.

    Attributes:
        gather: Gathers this stage's block, given the shards of one block for each stage.
        reduce: The transpose of `gather`, for that block's gradient. It sums over the stage.
        state: The initial values of the buffers that each microbatch passes on to the next.
        checked: `checked(path, new, old)` checks and casts the new value of such a buffer.
        assigned: The stack appends the values that it assigns to those buffers.
    """

    gather: Callable[[dict], dict]
    reduce: Callable[[dict], dict]
    state: dict[Path, Any]
    checked: Callable[[Path, Any, Any], Any]
    assigned: list = field(default_factory=list, init=False)


@dataclass(frozen=True, eq=False)
class WeightGather:
    """The source of each block's weights. A trainer sets one on a `Stack` to gather or reduce.

    Attributes:
        inputs: Arrays with a leading depth axis. They may be in host memory.
        load: Turns one block's slices of `inputs` and `proxies` into its parameters, in the
            order of its pytree leaves.
        stacked: The stack's parameters when this was made. If they have been replaced by the time
            the stack is called, it uses the new ones and ignores this.
        gathered: The positions in `stacked` of those that this device holds only shards of.
        gathers: Whether `load` gathers, so that its result must not outlive the block.
        keep: How many of the last blocks keep their gathered weights for the backward pass.
        prefetch: How many later blocks' weights may be loaded while a block runs.
        proxies: Zeros with a leading depth axis, which receive the weights' gradients.
        pipeline: Given if the blocks are pipelined. It then takes the place of `load`, `keep` and
            `prefetch`, and `inputs` is a dict in the order of `stacked`.
    """

    inputs: Any
    load: Callable[[Any, Any], list]
    stacked: Sequence[Any] = ()
    gathered: Collection[int] = ()
    gathers: bool = False
    keep: int = 0
    prefetch: int = 0
    proxies: Any = None
    pipeline: Pipeline | None = None
    _returned: list = field(default_factory=list, init=False)
    _trace: Any = field(default_factory=get_opaque_trace_state, init=False)

    def held_whole(self) -> dict[int, Array]:
        """Return the stacked parameters that a kernel may read in place, by their positions."""
        held = {n: x for n, x in enumerate(self.stacked) if n not in self.gathered}
        return lax.stop_gradient({n: x for n, x in held.items() if not is_on_host(x)})

    def record_proxies(self, proxies: Any) -> None:
        """Record the proxies that a scan returned, unless they belong to an inner trace."""
        if get_opaque_trace_state() == self._trace:
            self._returned.append(proxies)

    def returned_proxies(self) -> Any:
        """Return the proxies as outputs, to whose cotangent the blocks add gradients in place.

        A stack that was called several times returns the inputs: some calls may need no backward
        pass, and a cotangent would force one.
        """
        return self._returned[0] if len(self._returned) == 1 else self.proxies


@contextmanager
def slices_of(stacks: dict[int, Array], weights: list, index: Int[Array, ""]) -> Iterator[None]:
    """Tell `find_in_stack` that each `weights[n]` equals `stacks[n][index]`."""
    token = _slices.set(([(weights[n], stack) for n, stack in stacks.items()], index))
    try:
        yield
    finally:
        _slices.reset(token)


def find_in_stack(weights: Sequence[Array]) -> Stacked | None:
    """Return the stacks that hold these weights of the running block, if all have one.

    They are matched by identity, so a weight that the block has changed is never found.
    """
    pairs, index = _slices.get()
    stacks = {id(weight): stack for weight, stack in pairs}
    if any(id(weight) not in stacks for weight in weights):
        return None
    return Stacked(tuple(stacks[id(weight)] for weight in weights), index)


@jax.custom_vjp
def take(stacked: Any, index: Int[Array, ""]) -> tuple[Any, Any]:
    """Return `stacked[index]` and `stacked`. The backward pass touches only that slice."""
    return jax.tree.map(lambda x: x[index], stacked), stacked


def _add_slice(index: Int[Array, ""], cotangents: tuple[Any, Any]) -> tuple[Any, None]:
    # XLA:GPU adds in place only if it can see that the slice and the update have one index.
    index = lax.optimization_barrier(index)

    def add(part: Array, total: Array) -> Array:
        part = part[None] + lax.dynamic_slice_in_dim(total, index, 1, allow_negative_indices=False)
        return lax.dynamic_update_slice_in_dim(total, part, index, 0, allow_negative_indices=False)

    return jax.tree.map(add, *cotangents), None


take.defvjp(lambda stacked, index: (take(stacked, index), index), _add_slice)
