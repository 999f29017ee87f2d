"""Named axes as seen from inside `shard_map`, and sums over them."""

from typing import Any, TypeVar

import jax
from jax import lax
from jaxtyping import Array, Int

from jaxmoe.mesh.grid import Axes, Grid

Tree = TypeVar("Tree")


def rank(axes: Axes) -> Int[Array, ""] | int:
    """This device's index along `axes`."""
    return lax.axis_index(axes) if axes else 0


def group_size(axes: Axes) -> int:
    """The number of devices along `axes`."""
    return lax.axis_size(axes) if axes else 1


def varies_over(x: Any) -> frozenset[str]:
    """The axes along which the type of `x` says that it may differ between devices."""
    return jax.typeof(x).manual_axis_type.varying


def varying(tree: Tree, axes: Axes | None = None) -> Tree:
    """Mark arrays as differing between devices, as the carry of a `scan` or an RNN must be.

    It changes types, never values, and does nothing outside `shard_map`.
    """
    wanted = Grid.current().all if axes is None else axes

    def mark(x: Any) -> Any:
        missing = tuple(name for name in wanted if name not in varies_over(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)


def total(tree: Tree, axes: Axes | None = None) -> Tree:
    """Sum each device's part over `axes`: by default, over the devices that share a microbatch."""
    axes = Grid.current().tokens if axes is None else axes
    return lax.psum(varying(tree, axes), axes) if axes else tree
