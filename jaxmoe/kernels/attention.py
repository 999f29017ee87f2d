"""Causal attention with grouped queries, packed segments, a sliding window and sinks."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmoe.errors import UsageError, check_choice, check_count
from jaxmoe.kernels.common import ceil_div, wide
from jaxmoe.kernels.grouped import KERNELS

# Queries are taken in blocks, each against only the keys it can see.
_MIN_BLOCK, _MAX_BLOCKS = 128, 8
# Above this many keys, scores are recomputed in the backward pass rather than kept.
_KEEP_SCORES = 1024


def attention(
    q: Float[Array, "B S H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv Dv"],
    *,
    scale: float,
    segments: Int[Array, "B S"] | None = None,
    window: int | None = None,
    sinks: Float[Array, " H"] | None = None,
    kernel: str = "auto",
) -> Float[Array, "B S H Dv"]:
    """Each position attends to itself and to earlier ones, with a float32 softmax.

    It sees only positions with its own number in `segments`, and only the last `window`, itself
    included. `sinks` are logits, one a head, that take a share of the softmax and give no value.
    """
    check_choice("kernel", kernel, KERNELS)
    if window is not None:
        check_count("window", window)
    if q.shape[2] % k.shape[2]:
        raise UsageError(
            f"{q.shape[2]} query heads cannot share {k.shape[2]} key heads. "
            "Use a number of key heads that divides the query heads."
        )
    return _portable(q, k, v, segments, sinks, scale, window)


def _portable(
    q: Array,
    k: Array,
    v: Array,
    segments: Array | None,
    sinks: Array | None,
    scale: float,
    window: int | None,
) -> Array:
    batch, length, heads, _ = q.shape
    q = q.reshape(batch, length, k.shape[2], -1, q.shape[-1]).transpose(0, 2, 3, 1, 4)
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    block = max(_MIN_BLOCK, ceil_div(length, _MAX_BLOCKS))
    outputs = []
    for start in range(0, length, block):
        stop = min(start + block, length)
        first = 0 if window is None else max(0, start - window + 1)
        attend = partial(_block, scale=scale, window=window)
        if length > _KEEP_SCORES:
            attend = jax.checkpoint(attend)  # type: ignore[assignment]
        ids = None if segments is None else segments[:, first:stop]
        outputs.append(
            attend(q[:, :, :, start:stop], k[:, :, first:stop], v[:, :, first:stop], ids, sinks)
        )
    return jnp.concatenate(outputs, 3).transpose(0, 3, 1, 2, 4).reshape(batch, length, heads, -1)


def _block(
    q: Float[Array, "B Hkv R Q D"],
    k: Float[Array, "B Hkv K D"],
    v: Float[Array, "B Hkv K Dv"],
    segments: Int[Array, "B K"] | None,
    sinks: Float[Array, " H"] | None,
    *,
    scale: float,
    window: int | None,
) -> Float[Array, "B Hkv R Q Dv"]:
    """Attention for queries that stand at the last Q of the K positions."""
    queries, keys = q.shape[3], k.shape[2]
    distance = jnp.arange(keys - queries, keys)[:, None] - jnp.arange(keys)
    visible = (distance >= 0) & (distance < (window or keys))
    if segments is not None:
        visible &= (segments[:, -queries:, None] == segments[:, None, :])[:, None, None]
    scores = jnp.einsum("bhrqd,bhkd->bhrqk", q, k, preferred_element_type=wide(q.dtype))
    scores = jnp.where(visible, scores * scale, -jnp.inf)
    sink = -jnp.inf if sinks is None else sinks.astype(scores.dtype).reshape(*q.shape[1:3], 1, 1)
    top = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sink))
    weights = jnp.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + jnp.exp(sink - top)
    mixed = jnp.einsum(
        "bhrqk,bhkd->bhrqd", weights.astype(v.dtype), v, preferred_element_type=scores.dtype
    )
    return (mixed / total).astype(v.dtype)
