"""The mesh of devices, and its axes grouped by role."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmoe.errors import UsageError, check_count, either
from jaxmoe.mesh.shape import (
    CONTEXT,
    DATA,
    EXPERT,
    PIPELINE,
    AnyMesh,
    MeshShape,
    divisors,
    has_role,
)

Axes = tuple[str, ...]


@dataclass(frozen=True)
class Grid:
    """A mesh's axes, grouped by the work that they divide. Each group lists its major axis first.

    Unless the mesh has a `pipeline` or a `context`, both `data` and `expert` divide the rows: data
    parallelism, with expert parallelism inside it. On one device every group is empty.

    Attributes:
        stages: Devices along these run different microbatches.
        rows: Devices along these hold different sequences of one microbatch.
        context: Devices along these hold different parts of one sequence.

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
        stages = tuple(name for name in names if has_role(name, PIPELINE))
        context = tuple(name for name in names if has_role(name, CONTEXT))
        return Grid(stages, tuple(name for name in names if name not in stages + context), context)

    @property
    def tokens(self) -> Axes:
        """The axes of the devices that share one microbatch."""
        return self.rows + self.context

    @property
    def all(self) -> Axes:
        """Every axis."""
        return self.stages + self.tokens


def make_mesh(
    data: int = 1,
    expert: int = 1,
    *,
    context: int = 1,
    pipeline: int = 1,
    devices: Sequence | None = None,
) -> Mesh:
    """A mesh over the first `data * expert` devices. One of those two may be -1, for the rest.

    Neighbours along `expert` are neighbours on a host, where exchanging tokens is cheapest.
    `context` and `pipeline` add no devices and move no weights. They share out a `Trainer`'s work.

    Args:
        data: How many times the experts are replicated.
        expert: Over how many devices each layer's experts are split.
        context: How many neighbours share each row, in consecutive parts.
        pipeline: Into how many stages `data` is cut. They take a `Stack`'s blocks in turn.
        devices: By default all, in the order of their processes.

    Examples:
        >>> import jaxmoe
        >>> dict(jaxmoe.make_mesh(data=2, expert=4).shape)
        {'data': 2, 'expert': 4}
        >>> jaxmoe.make_mesh(data=2, expert=4, context=4).size
        8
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
    axes = MeshShape(data, expert, context, pipeline).axes()
    return Mesh(np.array(devices[: data * expert]).reshape(*axes.values()), tuple(axes))
