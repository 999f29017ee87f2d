"""Helpers for kernels: float32 accumulation, varying types in `shard_map`, and frozen inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmoe.mesh import varies_over, varying

Tree = TypeVar("Tree")

# The `checkpoint_name` of the residuals that a fused attention kernel saves for its backward pass.
ATTENTION_OUTPUT = "attention_output"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Perturbed:
    """Records which leaves of a `custom_vjp`'s argument need gradients, for its backward rule."""

    flags: tuple[bool, ...]

    @classmethod
    def of(cls, primals: Any) -> "Perturbed":
        """Read the flags that a forward rule gets under `symbolic_zeros=True`."""
        return cls(tuple(leaf.perturbed for leaf in jax.tree.leaves(primals)))

    def select(self, tree: Any) -> Any:
        """Replace the leaves that need no gradient with None."""
        leaves, structure = jax.tree.flatten(tree)
        pairs = zip(leaves, self.flags, strict=True)
        return jax.tree.unflatten(structure, [leaf if flag else None for leaf, flag in pairs])

    def vjp(self, function: Callable[[Any], Any], inputs: Any) -> tuple:
        """Differentiate with respect to only the inputs that need it: no frozen weights."""

        def of_perturbed(chosen: Any) -> Any:
            return function(jax.tree.map(lambda a, b: a if b is None else b, inputs, chosen))

        return jax.vjp(of_perturbed, self.select(inputs))


def contract(
    a: Float[Array, "_ _"], b: Float[Array, "_ _"], a_axis: int = 1, b_axis: int = 0
) -> Float[Array, "_ _"]:
    """Multiply two matrices over the given axes, accumulating and returning at least float32."""
    dims = (((a_axis,), (b_axis,)), ((), ()))
    return lax.dot_general(a, b, dims, preferred_element_type=wide(a.dtype))


def contract_rows(a: Float[Array, "N K"], b: Float[Array, "N M"]) -> Float[Array, "K M"]:
    """Return `a.T @ b`, or the transpose of `b.T @ a` if that moves fewer values.

    XLA:CPU's fast matmul needs a transpose to be a copy, which is slow (seen on JAX 0.10.2).
    """
    if b.size + a.shape[1] * b.shape[1] < a.size:
        return lax.optimization_barrier(contract(lax.optimization_barrier(b.T), a)).T
    return contract(lax.optimization_barrier(a.T), b)


def wide(dtype: DTypeLike) -> jnp.dtype:
    """Return the type that sums of `dtype` accumulate in: at least float32."""
    return jnp.promote_types(dtype, jnp.float32)


def varying_axes(tree: Any) -> frozenset[str]:
    """Return the mesh axes along which any leaf varies. There are none outside `shard_map`."""
    return frozenset().union(*map(varies_over, jax.tree.leaves(tree)))


def vary(tree: Tree, axes: frozenset[str]) -> Tree:
    """Mark every leaf as varying along `axes`."""
    return varying(tree, tuple(sorted(axes)))


def vary_together(tree: Tree) -> Tree:
    """Give all leaves the same varying axes for a `custom_vjp`. Autodiff then sums over them."""
    return vary(tree, varying_axes(tree))


def zeros(shape: tuple[int, ...], dtype: DTypeLike, *, like: Array) -> Array:
    """Return zeros that vary over the same mesh axes as `like`, to start a loop's carry."""
    return vary(jnp.zeros(shape, dtype), varying_axes(like))


def ceil_div(a: Any, b: int) -> Any:
    return (a + b - 1) // b


@dataclass(frozen=True, eq=False)
class HiddenJaxpr:
    """A primitive's parameter that holds a jaxpr, where code that walks a program will not look."""

    traced: Any


_opaque = core.Primitive("unchecked")
_opaque.multiple_results = True
_opaque.def_abstract_eval(lambda *_, kernel: kernel.traced.out_avals)


def _lower(context: Any, *args: Any, kernel: HiddenJaxpr) -> Any:
    plain = context.replace(avals_in=kernel.traced.in_avals)
    return mlir.lower_fun(core.jaxpr_as_fun(kernel.traced))(plain, *args)


mlir.register_lowering(_opaque, _lower)


def unchecked(function: Callable[..., Any], *args: Any) -> Any:
    """Call a GPU kernel that has no varying types inside a `shard_map` with `check_vma=True`.

    The check cannot be turned off for part of a `shard_map`. So the kernel is traced on plain
    shapes, and hidden in a primitive until lowering, where the types no longer matter.
    JAX 0.10.2 to 0.12.1 need this for cuDNN's, Mosaic's and Triton's kernels.
    It is not differentiable: call it from both rules of a `custom_vjp`.
    """
    axes = varying_axes(args)
    if not axes:
        return function(*args)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    traced, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    leaves = jax.jit(partial(_opaque.bind, kernel=HiddenJaxpr(traced)))(*jax.tree.leaves(args))
    return vary(jax.tree.unflatten(jax.tree.structure(results), leaves), axes)
