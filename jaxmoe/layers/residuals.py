"""Tools for loops whose backward pass is written by hand, so that it loads weights again."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad
from jaxtyping import Array

from jaxmoe.mesh import varying


@jax.tree_util.register_static
@dataclass(frozen=True)
class _LeftOut:
    """A placeholder in the residuals for an array that the backward pass has, such as a weight."""

    position: int


def leave_out(pull: Any, arrays: Any) -> Any:
    """Replace `arrays` by placeholders in the residuals of `pull`, a function from `jax.vjp`."""
    marks = {id(array): _LeftOut(i) for i, array in enumerate(jax.tree.leaves(arrays))}
    return jax.tree.map(lambda leaf: marks.get(id(leaf), leaf), pull)


def put_back(pull: Any, arrays: Any) -> Any:
    """Undo `leave_out`, with equal `arrays`."""

    def is_mark(node: Any) -> bool:
        return isinstance(node, _LeftOut)

    leaves = jax.tree.leaves(arrays)
    return jax.tree.map(lambda x: leaves[x.position] if is_mark(x) else x, pull, is_leaf=is_mark)


def cotangent_at(index: tuple, d: Any) -> Any:
    """Slice out one iteration's cotangent. A zero stays symbolic, as 0 times infinity is NaN."""
    if not isinstance(d, SymbolicZero):
        return d[index]
    aval: Any = d.aval
    for _ in index:
        aval = core.mapped_aval(aval.shape[0], 0, aval)
    return ad.Zero(aval)


def instantiated(d: Any) -> Array:
    """Turn a symbolic zero into an array."""
    return zeros_of(d.aval) if isinstance(d, SymbolicZero) else d


def zeros(tree: Any, dtype: Any = None) -> Any:
    """Return zeros of the types of `tree`'s arrays."""
    return jax.tree.map(lambda x: zeros_of(jax.typeof(x), dtype), tree)


def zeros_of(aval: Any, dtype: Any = None) -> Array:
    """Return zeros of this type, which vary over the same mesh axes."""
    axes = tuple(sorted(aval.manual_axis_type.varying))
    return varying(jnp.zeros(aval.shape, dtype or aval.dtype), axes)


def floats(tree: Any) -> Any:
    """Replace the arrays that can have no gradient by None."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, tree)


def with_floats(tree: Any, new: Any) -> Any:
    """Return `tree` with the arrays of `new`, wherever that does not hold None."""
    return jax.tree.map(lambda old, value: old if value is None else value, tree, new)
