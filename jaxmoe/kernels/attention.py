"""Causal attention with grouped queries, packed segments, a sliding window and sinks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmoe.errors import UsageError, check_count
from jaxmoe.kernels.choice import choose_attention
from jaxmoe.kernels.common import ceil_div, vary_together, wide
from jaxmoe.kernels.unchecked import unchecked
from jaxmoe.mesh import (
    context_size,
    heads_to_positions,
    join_sequence,
    own_heads,
    positions_to_heads,
)

# Queries are taken in blocks, each against only the keys it can see.
# Each block has its own shape to compile, so there are few.
_MIN_BLOCK, _MAX_BLOCKS = 128, 4
# A longer block is a loop over slices, whose scores the backward pass recomputes.
_SLICE = 256


@jax.named_scope("attention")
def attention(
    q: Float[Array, "B S H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv Dv"],
    *,
    scale: float | None = None,
    segments: Int[Array, "B S"] | None = None,
    window: int | None = None,
    sinks: Float[Array, " H"] | None = None,
    kernel: str = "auto",
) -> Float[Array, "B S H Dv"]:
    """Each position attends to itself and to earlier ones, with a float32 softmax.

    On a mesh with a `context`, the arguments and the result are this device's part of each row.
    The devices trade positions for heads, so that each attends over whole rows with its share of
    the heads, as in DeepSpeed Ulysses (arXiv:2309.14509).

    Args:
        q: The queries.
        k: The keys. Each of their heads serves as many consecutive query heads.
        v: The values.
        scale: Multiplies the scores. By default `D ** -0.5`.
        segments: A position sees only those with its own number. Give padding a number of its own.
        window: A position sees only this many, itself included.
        sinks: Logits, one a head, that take a share of the softmax and give no value.
        kernel: "auto", "triton", or "portable" to turn the GPU kernels off.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import jaxmoe
        >>> q, kv = jnp.ones((2, 5, 4, 8)), jnp.ones((2, 5, 2, 8))
        >>> jax.eval_shape(jaxmoe.attention, q, kv, kv).shape
        (2, 5, 4, 8)
    """
    _check_shapes(q, k, v, segments, sinks)
    if window is not None:
        check_count("window", window)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    segments = None if segments is None else jnp.asarray(segments)
    if (copies := context_size() // math.gcd(context_size(), k.shape[2])) > 1:
        k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))  # so that no device lacks one
    q, k, v = positions_to_heads((q, k, v))
    out = _whole_rows(q, k, v, join_sequence(segments), own_heads(sinks), scale, window, kernel)
    return heads_to_positions(out)


def _check_shapes(
    q: Array, k: Array, v: Array, segments: Array | None, sinks: Array | None
) -> None:
    alike = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]
    if not alike or (*q.shape[:2], q.shape[3]) != (*k.shape[:2], k.shape[3]):
        raise UsageError(
            "q, k and v must be [rows, positions, heads, features] for the same positions, where k "
            f"has the features of q and the heads of v. They are {q.shape}, {k.shape}, {v.shape}."
        )
    if q.shape[2] % k.shape[2]:
        raise UsageError(
            f"{q.shape[2]} query heads cannot share {k.shape[2]} key heads. "
            "Use a number of key heads that divides the query heads."
        )
    if segments is not None and jnp.shape(segments) != q.shape[:2]:
        raise UsageError(
            f"q is {q.shape}, so segments must be {q.shape[:2]}, not {jnp.shape(segments)}."
            + " Pass it through split_sequence too." * (context_size() > 1)
        )
    if sinks is not None and sinks.shape != q.shape[2:3]:
        raise UsageError(f"q is {q.shape}, so sinks must be {q.shape[2:3]}, not {sinks.shape}.")


def _whole_rows(
    q: Array,
    k: Array,
    v: Array,
    segments: Array | None,
    sinks: Array | None,
    scale: float,
    window: int | None,
    kernel: str,
) -> Array:
    chosen = choose_attention(kernel, q, v, segments=segments is not None, sinks=sinks is not None)
    if chosen == "triton":
        from jaxmoe.kernels.triton.attention import flash_attention

        return flash_attention(q, k, v, segments, sinks, scale=scale, window=window)
    if chosen == "cudnn":
        return _cudnn(scale, window, *vary_together((q, k, v, segments)))
    return _portable(q, k, v, segments, sinks, scale, window)


def _fused(
    scale: float, window: int | None, segments: Array | None, q: Array, k: Array, v: Array
) -> Array:
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=None if segments is None else (segments[:, :, None] == segments[:, None])[:, None],
        scale=scale,
        is_causal=True,
        local_window_size=None if window is None or window >= q.shape[1] else (window - 1, 0),
        implementation="cudnn",
    )


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _cudnn(
    scale: float, window: int | None, q: Array, k: Array, v: Array, segments: Array | None
) -> Array:
    return unchecked(partial(_fused, scale, window), segments, q, k, v)


def _cudnn_fwd(scale: float, window: int | None, *inputs: Any) -> tuple[Array, Any]:
    def forward(q: Array, k: Array, v: Array, segments: Array | None) -> Any:
        return jax.vjp(partial(_fused, scale, window, segments), q, k, v)

    return unchecked(forward, *inputs)


def _cudnn_bwd(scale: float, window: int | None, pull: Any, dy: Array) -> tuple:
    return (*unchecked(lambda pull, dy: pull(dy), pull, dy), None)


_cudnn.defvjp(_cudnn_fwd, _cudnn_bwd)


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
        ids = None if segments is None else segments[:, first:stop]
        seen = k[:, :, first:stop], v[:, :, first:stop], ids
        attend = partial(_attend, scale, window, sinks, *seen)
        outputs.append(_in_slices(attend, q[:, :, :, start:stop], jnp.arange(start, stop) - first))
    return jnp.concatenate(outputs, 3).transpose(0, 3, 1, 2, 4).reshape(batch, length, heads, -1)


def _in_slices(attend: Callable[[Array, Array], Array], q: Array, positions: Array) -> Array:
    count = len(positions)
    if count <= _SLICE:
        return attend(q, positions)
    # The last slice is filled up with repeats of the last query.
    index = jnp.arange(ceil_div(count, _SLICE) * _SLICE).clip(max=count - 1).reshape(-1, _SLICE)
    slices = jnp.moveaxis(q[:, :, :, index], 3, 0), positions[index]
    mixed = jnp.moveaxis(lax.map(jax.checkpoint(lambda x: attend(*x)), slices), 0, 3)
    return mixed.reshape(*q.shape[:3], index.size, -1)[:, :, :, :count]


def _attend(
    scale: float,
    window: int | None,
    sinks: Float[Array, " H"] | None,
    k: Float[Array, "B Hkv K D"],
    v: Float[Array, "B Hkv K Dv"],
    segments: Int[Array, "B K"] | None,
    q: Float[Array, "B Hkv R Q D"],
    positions: Int[Array, " Q"],
) -> Float[Array, "B Hkv R Q Dv"]:
    """Attention for queries that stand at `positions` among the keys."""
    keys = k.shape[2]
    distance = positions[:, None] - jnp.arange(keys)
    visible = (distance >= 0) & (distance < (window or keys))
    if segments is not None:
        visible &= (segments[:, positions, None] == segments[:, None, :])[:, None, None]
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
