"""The data x expert mesh of devices, and its axes grouped by role."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxmoe.errors import UsageError, check_count, either

Axes = tuple[str, ...]
AnyMesh = Mesh | AbstractMesh

DATA, EXPERT = "data", "expert"


@dataclass(frozen=True)
class Grid:
    """A mesh's axes, grouped by the work that they divide. Each group lists its major axis first.

    Both of today's axes divide the batch: data parallelism, with expert parallelism inside it.
    On one device every group is empty.

    Attributes:
        stages: Devices along these run different microbatches. No mesh has any yet.
        rows: Devices along these hold different sequences of one microbatch.
        context: Devices along these hold different parts of one sequence. No mesh has any yet.

    Examples:
        >>> from jaxmoe.mesh import Grid, make_mesh
        >>> Grid.of(make_mesh(data=2, expert=4)).tokens
        ('data', 'expert')
        >>> Grid.current().all  # outside `shard_map`
        ()
    """

    stages: Axes = ()
    rows: Axes = ()
    context: Axes = ()

    @staticmethod
    def of(mesh: AnyMesh) -> "Grid":
        """The groups of `mesh`."""
        return Grid._from_names(mesh.axis_names if mesh.size > 1 else ())

    @staticmethod
    def current() -> "Grid":
        """The groups of the running `shard_map`. They are empty outside one."""
        mesh = jax.sharding.get_abstract_mesh()
        return Grid._from_names([name for name in Grid.of(mesh).all if name in mesh.manual_axes])

    @staticmethod
    def _from_names(names: Sequence[str]) -> "Grid":
        return Grid(rows=tuple(names))

    @property
    def tokens(self) -> Axes:
        """The axes of the devices that share one microbatch."""
        return self.rows + self.context

    @property
    def all(self) -> Axes:
        """Every axis."""
        return self.stages + self.tokens


def make_mesh(data: int = 1, expert: int = 1, *, devices: Sequence | None = None) -> Mesh:
    """A mesh over the first `data * expert` devices. A size of -1 takes the rest.

    Neighbours along `expert` are neighbours on a host, where exchanging tokens is cheapest.

    Examples:
        >>> import jaxmoe
        >>> dict(jaxmoe.make_mesh(data=2, expert=4).shape)
        {'data': 2, 'expert': 4}
    """
    if devices is None:
        devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    count = len(devices)
    if data == expert == -1:
        raise UsageError("Only one of data and expert can be -1. Give the other a size.")
    for name, size in ((DATA, data), (EXPERT, expert)):
        if size != -1:
            check_count(f"The mesh's {name} size", size)
    if -1 in (data, expert):
        given = -data * expert
        if count % given:
            raise UsageError(
                f"data={data}, expert={expert}: {count} devices cannot be split by {given}. "
                f"Use {either(divisors(count))}."
            )
        data, expert = (count // given if size == -1 else size for size in (data, expert))
    if data * expert > count:
        raise UsageError(
            f"data={data}, expert={expert} needs {data * expert} devices, but there are {count}. "
            f"Use a smaller mesh, or simulate them with --cpu-devices {data * expert} (in Python, "
            f'jax.config.update("jax_num_cpu_devices", {data * expert}) before any computation).'
        )
    return Mesh(np.array(devices[: data * expert]).reshape(data, expert), (DATA, EXPERT))


def is_expert_axis(name: str) -> bool:
    """Whether `name` is the expert axis, or one of the factors that `refine` splits it into."""
    return name.partition(".")[0] == EXPERT


def mesh_sizes(mesh: AnyMesh) -> tuple[int, int]:
    """The sizes of `data` and `expert`. An absent axis has size 1; any other is refused."""
    for name, size in mesh.shape.items():
        if size > 1 and name != DATA and not is_expert_axis(name):
            raise UsageError(
                f"The mesh has an axis {name!r} of size {size}, but jaxmoe knows only 'data' and "
                "'expert': there is no tensor or pipeline parallelism. "
                "Use jaxmoe.make_mesh(data=..., expert=...)."
            )
    expert = math.prod(size for name, size in mesh.shape.items() if is_expert_axis(name))
    return mesh.shape.get(DATA, 1), expert


def divisors(n: int) -> list[int]:
    """The divisors of `n`, ascending."""
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})
