"""The device mesh, where experts live on it, and the axis groups that collectives run over."""

from jaxmoe.mesh.axes import (
    batch_axes,
    group_size,
    rank,
    split_axes,
    total,
    varies_over,
    varying,
)
from jaxmoe.mesh.grid import DATA, EXPERT, AnyMesh, Axes, Grid, divisors, make_mesh, mesh_sizes
from jaxmoe.mesh.placement import Placement, expert_axes, placement, refine

__all__ = [
    "DATA",
    "EXPERT",
    "AnyMesh",
    "Axes",
    "Grid",
    "Placement",
    "batch_axes",
    "divisors",
    "expert_axes",
    "group_size",
    "make_mesh",
    "mesh_sizes",
    "placement",
    "rank",
    "refine",
    "split_axes",
    "total",
    "varies_over",
    "varying",
]
