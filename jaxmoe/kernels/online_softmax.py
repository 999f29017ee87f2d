"""The operands and the inner step that the kernels for attention over a cache share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxmoe.kernels.common import contract


class CachedOperands(NamedTuple):
    """One new token's queries in each row, grouped by key head, and the cache of a whole stack.

    Attributes:
        q: The queries.
        latent_q: For MLA, the queries' part that multiplies the values, which are also keys there.
        keys: The stored keys.
        values: The stored values.
        block: The layer's index along the stack's depth.
        filled: How many of each row's first slots are in use.
    """

    q: Float[Array, "batch heads group dim"]
    latent_q: Float[Array, "batch heads group v_dim"] | None
    keys: Float[Array, "depth batch heads slots dim"]
    values: Float[Array, "depth batch heads slots v_dim"]
    block: Int[Array, ""]
    filled: Int[Array, " batch"]


class Sums(NamedTuple):
    """A softmax in progress: the top score, and the sums of the weights and the weighted values."""

    top: Float[Array, "*queries"]
    total: Float[Array, "*queries"]
    mixed: Float[Array, "*queries v_dim"]


def no_sums(queries: tuple[int, ...], v_dim: int, dtype: DTypeLike) -> Sums:
    """Return the sums over no slots."""
    top = jnp.full(queries, jnp.finfo(dtype).min, dtype)
    return Sums(top, jnp.zeros(queries, dtype), jnp.zeros((*queries, v_dim), dtype))


def accumulate(
    sums: Sums,
    q: Float[Array, "group dim"],
    latent_q: Float[Array, "group v_dim"] | None,
    k: Float[Array, "slots dim"],
    v: Float[Array, "slots v_dim"],
    visible: Bool[Array, " slots"],
    scale: float,
) -> Sums:
    """Add the visible slots of one block, for the queries of one key head."""
    scores = contract(q, k, 1, 1)
    if latent_q is not None:
        scores += contract(latent_q, v, 1, 1)
    scores = jnp.where(visible[None], scores * scale, -jnp.inf)
    top = jnp.maximum(sums.top, scores.max(1))
    weights, decay = jnp.exp(scores - top[:, None]), jnp.exp(sums.top - top)
    mixed = sums.mixed * decay[:, None] + contract(weights.astype(v.dtype), v)
    return Sums(top, sums.total * decay + weights.sum(1), mixed)
