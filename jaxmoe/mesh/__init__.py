"""The device mesh, where experts live on it, and the axis groups that collectives run over."""

from jaxmoe.mesh.axes import (
    group_size,
    rank,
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
    "divisors",
    "expert_axes",
    "group_size",
    "make_mesh",
    "mesh_sizes",
    "placement",
    "rank",
    "refine",
    "total",
    "varies_over",
    "varying",
]
