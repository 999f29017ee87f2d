"""What a plan chooses, and which choices a model and its batch allow."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxmoe.errors import UsageError
from jaxmoe.experiments.plan.trace import Trace
from jaxmoe.mesh import MeshShape, divisors
from jaxmoe.training import Zero


class Layout(NamedTuple):
    """How a step on a batch of `batch_rows` is spread. A `remat` of None is the model's own."""

    mesh: MeshShape
    zero: Zero
    microbatches: int
    batch_rows: int
    remat: str | None = None

    @property
    def turns(self) -> int:
        """How many microbatches one device starts."""
        return self.microbatches // self.mesh.pipeline

    @property
    def rows(self) -> float:
        """A device's share of one microbatch. With a context, it may be a fraction of a row."""
        return self.batch_rows / (self.mesh.devices * self.turns)

    def pipelines(self, depth: int) -> bool:
        """Whether the stages share a stack of this depth."""
        return 1 < self.mesh.pipeline <= depth

    def ticks(self, depth: int) -> int:
        """How long the ring of such a stack turns, in whole laps."""
        stages = self.mesh.pipeline
        return math.ceil((depth + stages - 1) / stages) * stages


def shapes(data: int, expert: int, traced: Trace, depth: int) -> Iterator[MeshShape]:
    """That mesh with every context and pipeline size, for a deepest stack of `depth`."""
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
    """The numbers of microbatches that `mesh` can cut the batch into."""
    rows, left_over = divmod(batch_rows * mesh.context, mesh.devices)
    turns = [] if left_over else divisors(rows)
    # If a context shares a factor with its rows, a smaller one gives a device the same tokens.
    return [n * mesh.pipeline for n in turns if math.gcd(rows // n, mesh.context) == 1]
