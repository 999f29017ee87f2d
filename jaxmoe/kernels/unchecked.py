"""Call a GPU kernel, which knows nothing of varying types, inside a checked `shard_map`.

The check cannot be turned off for part of a `shard_map`. So the kernel is traced on plain shapes
and carried by a primitive that hides it until lowering, where types no longer matter.
JAX 0.10.2 to 0.12.1 need this for cuDNN's, Mosaic's and Triton's kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxmoe.kernels.common import vary, varying_axes


@dataclass(frozen=True, eq=False)
class _Kernel:
    """A jaxpr in a box, where JAX's passes do not look for one."""

    traced: Any


_opaque = core.Primitive("unchecked")
_opaque.multiple_results = True
_opaque.def_abstract_eval(lambda *_, kernel: kernel.traced.out_avals)


def _lower(context: Any, *args: Any, kernel: _Kernel) -> Any:
    plain = context.replace(avals_in=kernel.traced.in_avals)
    return mlir.lower_fun(core.jaxpr_as_fun(kernel.traced))(plain, *args)


mlir.register_lowering(_opaque, _lower)


def unchecked(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. Not differentiable: call it from both rules of a `custom_vjp`."""
    axes = varying_axes(args)
    if not axes:
        return function(*args)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    traced, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    leaves = jax.jit(partial(_opaque.bind, kernel=_Kernel(traced)))(*jax.tree.leaves(args))
    return vary(jax.tree.unflatten(jax.tree.structure(results), leaves), axes)
