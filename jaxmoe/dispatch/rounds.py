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
from jaxtyping import Array, Int

Round = Callable[[Int[Array, ""], Any, Any], Array]


def sum_rounds(one_round: Round, count: Int[Array, ""] | None, inputs: Any, fixed: Any) -> Array:
    """Sum `one_round(i, inputs, fixed)` over `i < max(count, 1)`; `fixed` takes no gradient.

    A `count` of None says that one round always suffices, which leaves the loop out.
    """
    if count is None:
        return one_round(jnp.int32(0), inputs, fixed)
    # Jitted, so that the three uses of the round share one trace.
    return _looped(jax.jit(one_round), count, inputs, fixed)


def _add(a: Array, b: Array) -> Array:
    return a if a.dtype == jax.dtypes.float0 else a + b  # an integer weight has no gradient


def _add_later(term: Callable[[Int[Array, ""]], Any], count: Int[Array, ""], first: Any) -> Any:
    def add(index: Int[Array, ""], so_far: Any) -> Any:
        return jax.tree.map(_add, so_far, term(index))

    return lax.fori_loop(jnp.int32(1), count.astype(jnp.int32), add, first)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _looped(one_round: Round, count: Int[Array, ""], inputs: Any, fixed: Any) -> Array:
    first = one_round(jnp.int32(0), inputs, fixed)
    return _add_later(lambda index: one_round(index, inputs, fixed), count, first)


def _forward(one_round: Round, count: Int[Array, ""], inputs: Any, fixed: Any) -> tuple:
    first, pull_first = jax.vjp(lambda v: one_round(jnp.int32(0), v, fixed), inputs)
    y = _add_later(lambda index: one_round(index, inputs, fixed), count, first)
    return y, (pull_first, count, inputs, fixed)


def _backward(one_round: Round, saved: tuple, d_y: Array) -> tuple:
    pull_first, count, inputs, fixed = saved

    def pull(index: Int[Array, ""]) -> Any:
        return jax.vjp(lambda v: one_round(index, v, fixed), inputs)[1](d_y)[0]

    return None, _add_later(pull, count, pull_first(d_y)[0]), None


_looped.defvjp(_forward, _backward)
