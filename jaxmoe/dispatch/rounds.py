"""A differentiable sum over a number of rounds that is known only at run time.

The first round keeps its residuals and later ones are recomputed, so skewed routing costs
time, never memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Int

from jaxmoe.kernels.common import Perturbed

Round = Callable[[Int[Array, ""], Any, Any], Any]


def sum_rounds(one_round: Round, count: Int[Array, ""] | None, inputs: Any, fixed: Any) -> Any:
    """Sum `one_round(i, inputs, fixed)` over `i < max(count, 1)`; `fixed` takes no gradient.

    A `count` of None says that one round always suffices, which leaves the loop out. A round gives
    an array, or the parts of one in a list.
    """
    if count is None:
        return one_round(jnp.int32(0), inputs, fixed)
    # Jitted, so that the three uses of the round share one trace.
    return _looped(jax.jit(one_round), count, inputs, fixed)


def _add_later(term: Callable[[Int[Array, ""]], Any], count: Int[Array, ""], first: Any) -> Any:
    def add(index: Int[Array, ""], so_far: Any) -> Any:
        return jax.tree.map(jnp.add, so_far, term(index))

    return lax.fori_loop(jnp.int32(1), count.astype(jnp.int32), add, first)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _looped(one_round: Round, count: Int[Array, ""], inputs: Any, fixed: Any) -> Any:
    first = one_round(jnp.int32(0), inputs, fixed)
    return _add_later(lambda index: one_round(index, inputs, fixed), count, first)


def _vjp(one_round: Round, index: Array, inputs: Any, fixed: Any, perturbed: Perturbed) -> tuple:
    return perturbed.vjp(lambda inputs: one_round(index, inputs, fixed), inputs)


def _forward(one_round: Round, *primals: Any) -> tuple:
    count, inputs, fixed = custom_vjp_primal_tree_values(primals)
    perturbed = Perturbed.of(primals[1])
    first, pull_first = _vjp(one_round, jnp.int32(0), inputs, fixed, perturbed)
    y = _add_later(lambda index: one_round(index, inputs, fixed), count, first)
    return y, (pull_first, count, inputs, fixed, perturbed)


def _backward(one_round: Round, saved: tuple, d_y: Any) -> tuple:
    if all(isinstance(d, SymbolicZero) for d in jax.tree.leaves(d_y)):
        return None, None, None
    pull_first, count, *arguments = saved

    def pull(index: Int[Array, ""]) -> Any:
        return _vjp(one_round, index, *arguments)[1](d_y)[0]

    return None, _add_later(pull, count, pull_first(d_y)[0]), None


_looped.defvjp(_forward, _backward, symbolic_zeros=True)
