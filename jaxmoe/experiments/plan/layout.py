"""The layouts that the planner chooses among, and which of them a model and batch allow."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxmoe.errors import UsageError
from jaxmoe.experiments.plan.trace import Trace
from jaxmoe.mesh import MeshShape, divisors
from jaxmoe.sharding import Zero


class Layout(NamedTuple):
    """A mesh, ZeRO options and microbatches for a batch. `remat=None` keeps the model's own.

    With `offload_base`, the stacks' frozen weights stay in host memory.
    """

    mesh: MeshShape
    zero: Zero
    microbatches: int
    batch_rows: int
    remat: str | None = None
    offload_base: bool = False

    @property
    def turns(self) -> int:
        """Return the number of microbatches that start on each pipeline stage."""
        return self.microbatches // self.mesh.pipeline

    @property
    def rows(self) -> float:
        """Return a device's rows of one microbatch. Context parallelism may make it a fraction."""
        return self.batch_rows / (self.mesh.devices * self.turns)

    @property
    def gathers_base(self) -> bool:
        """Return whether a stack's frozen weights are stored in shards, and gathered by block."""
        return self.zero.stage == 3 or self.offload_base

    def pipelines(self, depth: int) -> bool:
        """Return whether a stack of this depth is split over pipeline stages."""
        return 1 < self.mesh.pipeline <= depth

    def ticks(self, depth: int) -> int:
        """Return the pipeline ticks for such a stack, rounded up to a multiple of the stages."""
        stages = self.mesh.pipeline
        return math.ceil((depth + stages - 1) / stages) * stages


def shapes(data: int, expert: int, traced: Trace, depth: int) -> Iterator[MeshShape]:
    """Yield the mesh with each valid context and pipeline size. `depth` is the deepest stack's."""
    sizes = [size for call in traced.attention for size in (call.heads, call.length)]
    contexts = divisors(math.gcd(data * expert, *sizes)) if sizes else [1]
    ways = [min(call.experts, expert) for call in traced.calls if not call.sliced]
    for pipeline in (size for size in divisors(data) if size <= max(depth, 1)):
        for context in contexts:
            shape = MeshShape(data, expert, context, pipeline)
            with contextlib.suppress(UsageError):
                shape.axes(ways)
                yield shape


def microbatch_counts(mesh: MeshShape, batch_rows: int) -> list[int]:
    """List the numbers of microbatches that the batch can be split into on `mesh`."""
    rows, left_over = divmod(batch_rows * mesh.context, mesh.devices)
    turns = [] if left_over else divisors(rows)
    # If context size and rows share a factor, a smaller context gives a device as many tokens.
    return [n * mesh.pipeline for n in turns if math.gcd(rows // n, mesh.context) == 1]
