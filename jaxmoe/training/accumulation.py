"""Gradient accumulation: the float32 sums over microbatches, and the way into them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmoe.sharding.reduction import Tensors
from jaxmoe.training.loss import per_weight

Collect = Callable[[Tensors], Tensors]


class Accumulator(NamedTuple):
    """The microbatches' gradients, each times its weight over `unit`.

    Gradients join the sums inside the backward pass, so the loss is weighed before it. A weight
    counts tokens, and the unit keeps that factor near 1.
    """

    grads: Tensors
    unit: Float[Array, ""]

    def admit(
        self, weight: Float[Array, ""], narrow: bool
    ) -> tuple["Accumulator", Float[Array, ""]]:
        """The sums, ready for a microbatch of `weight`, and the factor on its loss.

        The unit is the first weight above 0. Where the dtype's range is `narrow` it is the largest
        so far, so that no factor exceeds 1, at the cost of a pass over the sums.
        """
        if narrow:
            unit = jnp.maximum(self.unit, weight)
            grads = jax.tree.map(lambda g: g * per_weight(self.unit, unit), self.grads)
        else:
            unit, grads = jnp.where(self.unit > 0, self.unit, weight), self.grads
        return Accumulator(grads, unit), per_weight(weight, unit)


def divert(collect: Collect, weights: Tensors, sinks: Tensors) -> Tensors:
    """`weights`, wired so that `collect` of their gradients becomes the gradient of `sinks`."""
    return weights | _hook(collect, {n: weights[n] for n in sinks}, sinks) if sinks else weights


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _hook(collect: Collect, weights: Tensors, sinks: Tensors) -> Tensors:
    return weights


_hook.defvjp(
    lambda collect, weights, sinks: (weights, None),
    lambda collect, _, grads: (None, collect(grads)),
)
