"""The device mesh, where experts live on it, and the axis groups that collectives run over."""

from jaxmoe.mesh.axes import (
    group_size,
    rank,
    total,
    varies_over,
    varying,
)
from jaxmoe.mesh.grid import Axes, Grid, make_mesh
from jaxmoe.mesh.placement import Placement, expert_axes, placement, refine
from jaxmoe.mesh.sequence import (
    context_size,
    heads_to_positions,
    join_sequence,
    own_heads,
    positions_to_heads,
    split_sequence,
)
from jaxmoe.mesh.shape import (
    CONTEXT,
    DATA,
    EXPERT,
    PIPELINE,
    AnyMesh,
    MeshShape,
    divisors,
    mesh_sizes,
    parse_mesh_shape,
)

__all__ = [
    "CONTEXT",
    "DATA",
    "EXPERT",
    "PIPELINE",
    "AnyMesh",
    "Axes",
    "Grid",
    "MeshShape",
    "Placement",
    "context_size",
    "divisors",
    "expert_axes",
    "group_size",
    "heads_to_positions",
    "join_sequence",
    "make_mesh",
    "mesh_sizes",
    "own_heads",
    "parse_mesh_shape",
    "placement",
    "positions_to_heads",
    "rank",
    "refine",
    "split_sequence",
    "total",
    "varies_over",
    "varying",
]
