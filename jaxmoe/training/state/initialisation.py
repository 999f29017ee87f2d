"""Make a first state that is partly offloaded, without holding all of it on the devices."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxmoe.sharding.bucketing import Buckets

Tree = TypeVar("Tree")
_PARTS = 12


def in_parts(program: Callable[..., Tree], args: tuple, shapes: Tree) -> Tree:
    """`program(*args)`, placed as `shapes` says, with the host's results made a few at a time.

    They are computed on the devices, where all of them together might not fit.
    """
    leaves, structure = jax.tree.flatten(shapes)
    on_host = [i for i, x in enumerate(leaves) if x.sharding.memory_kind == "pinned_host"]
    sizes = [leaves[i].size * leaves[i].dtype.itemsize for i in on_host]
    groups = Buckets(sum(sizes) // _PARTS + 1).plan(sizes, itemsize=1, group_size=1).groups
    parts = [[on_host[i] for i in group] for group in groups]
    traced_once = jax.jit(program)
    results: dict[int, jax.Array] = {}
    for part in [*parts, sorted(set(range(len(leaves))) - set(on_host))]:

        def some(*args: Any, part: list[int] = part) -> list[jax.Array]:
            everything = jax.tree.leaves(traced_once(*args))
            return [everything[i] for i in part]

        made = jax.jit(some, out_shardings=[leaves[i].sharding for i in part])(*args)
        results.update(zip(part, jax.block_until_ready(made), strict=True))
    return jax.tree.unflatten(structure, [results[i] for i in range(len(leaves))])
