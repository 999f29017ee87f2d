"""Gradient accumulation: the float32 sums over microbatches, weighted by their examples."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxmoe.mesh import Grid, varying
from jaxmoe.sharding.reduction import Tensors
from jaxmoe.training.loss import per_weight


class Accumulator(NamedTuple):
    """The sum of the microbatches' gradients, each times its weight over `unit`.

    Gradients join the sums inside the backward pass, so the loss is weighed before it. A weight
    counts tokens, and the unit keeps that factor near 1.
    """

    grads: Tensors
    unit: Float[Array, ""]

    def admit(self, weight: ArrayLike, dtype: Any) -> tuple["Accumulator", Float[Array, ""]]:
        """The sums, ready for a microbatch of `weight`, and the factor on its loss.

        The unit is the first weight above 0. In float16, whose range is narrow, it is the largest
        so far, so that no factor exceeds 1, at the cost of a pass over the sums. The stages of
        a pipeline add to the same sums at once, so they share the unit.
        """
        weight = largest = jnp.asarray(weight)
        if stages := Grid.current().stages:
            weight = varying(weight, stages)
            largest = lax.pmax(weight, stages)
        if dtype == jnp.float16:
            unit = jnp.maximum(self.unit, largest)
            grads = jax.tree.map(lambda g: g * per_weight(self.unit, unit), self.grads)
        else:
            unit, grads = jnp.where(self.unit > 0, self.unit, largest), self.grads
        return Accumulator(grads, unit), per_weight(weight, unit)

    def mean(self, total_weight: ArrayLike) -> Tensors:
        """The weighted mean of the gradients."""
        return jax.tree.map(lambda g: g * per_weight(self.unit, total_weight), self.grads)
