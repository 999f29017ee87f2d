"""Causal attention in plain XLA operations, for any device. The GPU kernels must agree with it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmoe.kernels.common import ceil_div, wide

# Queries are taken in blocks, each against only the keys it can see.
# Each block has its own shape to compile, so there are few.
_MIN_BLOCK, _MAX_BLOCKS = 128, 4
# A longer block is a loop over slices, whose scores the backward pass recomputes.
_SLICE = 256


class Selection(NamedTuple):
    """The blocks of keys that each query attends to. Blocks are numbered along the whole row.

    Attributes:
        blocks: Each key's block.
        open_from: For each query, the first block that is not yet complete. It sees that too.
        chosen: Each query's complete blocks.
    """

    blocks: Int[Array, "B K"]
    open_from: Int[Array, "B S"]
    chosen: Int[Array, "B S budget"]

    def visible(self, queries: Int[Array, " Q"]) -> Bool[Array, "B Q K"]:
        """Return the mask of some queries. It leaves causality and documents to the caller."""
        chosen = self.chosen[:, queries]
        none = jnp.zeros((*chosen.shape[:2], self.blocks.shape[1]), bool)
        picked = jnp.put_along_axis(none, chosen, True, -1, inplace=False, mode="drop")
        in_picked = jax.vmap(lambda picked, blocks: picked[:, blocks])(picked, self.blocks)
        return in_picked | (self.blocks[:, None] >= self.open_from[:, queries, None])


def portable_attention(
    q: Float[Array, "B S H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv Dv"],
    segments: Int[Array, "B S"] | None,
    sinks: Float[Array, " H"] | None,
    *,
    scale: float,
    window: int | None,
    selection: Selection | None = None,
) -> Float[Array, "B S H Dv"]:
    """Compute `kernels.attention` for whole rows, a block of queries at a time."""
    assert selection is None or window is None
    batch, length, heads, _ = q.shape
    q = q.reshape(batch, length, k.shape[2], -1, q.shape[-1]).swapaxes(1, 2)
    # With keys as columns, their gradient needs a transpose of the queries and not of the scores.
    k, v = lax.optimization_barrier(k.transpose(0, 2, 3, 1)), v.swapaxes(1, 2)
    block = max(_MIN_BLOCK, ceil_div(length, _MAX_BLOCKS))
    starts, outputs = list(range(0, length, block)), []
    for start, queries in zip(starts, jnp.split(q, starts[1:], axis=2), strict=True):
        stop = min(start + block, length)
        first = 0 if window is None else max(0, start - window + 1)
        ids = None if segments is None else segments[:, first:stop]
        selected = selection and selection._replace(blocks=selection.blocks[:, :stop])
        seen = k[..., first:stop], v[:, :, first:stop], ids, selected
        attend = partial(_attend, scale, window, sinks, *seen)
        outputs.append(_in_slices(attend, queries, jnp.arange(start, stop) - first))
    return jnp.concatenate(outputs, 2).swapaxes(1, 2).reshape(batch, length, heads, -1)


def _in_slices(attend: Callable[[Array, Array], Array], q: Array, positions: Array) -> Array:
    count = len(positions)
    if count <= _SLICE:
        return attend(q, positions)
    # The last slice is filled up with repeats of the last query.
    index = jnp.arange(ceil_div(count, _SLICE) * _SLICE).clip(max=count - 1).reshape(-1, _SLICE)
    slices = jnp.moveaxis(q[:, :, index], 2, 0), positions[index]
    mixed = jnp.moveaxis(lax.map(jax.checkpoint(lambda x: attend(*x)), slices), 0, 2)
    return mixed.reshape(*q.shape[:2], index.size, *mixed.shape[-2:])[:, :, :count]


def _attend(
    scale: float,
    window: int | None,
    sinks: Float[Array, " H"] | None,
    k: Float[Array, "B Hkv D K"],
    v: Float[Array, "B Hkv K Dv"],
    segments: Int[Array, "B K"] | None,
    selection: Selection | None,
    q: Float[Array, "B Hkv Q R D"],
    positions: Int[Array, " Q"],
) -> Float[Array, "B Hkv Q R Dv"]:
    """Attend with queries whose indices among the keys are `positions`."""
    batch, kv_heads, count, group, _ = q.shape
    # A key head's queries are the rows of one matrix. With an axis for the group, XLA:CPU copies
    # the scores between layouts (seen on JAX 0.10.2).
    rows, repeated = q.reshape(batch, kv_heads, count * group, -1), jnp.repeat(positions, group)
    distance = repeated[:, None] - jnp.arange(k.shape[3])
    visible = (distance >= 0) & (distance < (window or k.shape[3]))
    if segments is not None:
        visible &= (segments[:, repeated, None] == segments[:, None, :])[:, None]
    if selection is not None:
        visible &= jnp.repeat(selection.visible(positions), group, axis=1)[:, None]
    scores = jnp.einsum("bhqd,bhdk->bhqk", rows, k, preferred_element_type=wide(q.dtype))
    if sinks is not None:
        sinks = jnp.tile(sinks.astype(scores.dtype).reshape(kv_heads, group), count)[..., None]
    weights, _ = _softmax(scores * scale, visible, sinks)
    mixed = jnp.einsum(
        "bhqk,bhkd->bhqd", weights.astype(v.dtype), v, preferred_element_type=scores.dtype
    )
    return mixed.astype(v.dtype).reshape(*q.shape[:4], -1)


@jax.custom_jvp
def _softmax(scores: Array, visible: Array, sinks: Array | None) -> tuple[Array, Array]:
    """Return the weights of the visible keys and of the sinks.

    Its derivative needs only these, where autodiff would also keep the mask and the sums.
    """
    scores, sink = jnp.where(visible, scores, -jnp.inf), -jnp.inf if sinks is None else sinks
    top = jnp.maximum(scores.max(-1, keepdims=True), sink)
    weights, sunk = jnp.exp(scores - top), jnp.exp(sink - top)
    total = weights.sum(-1, keepdims=True) + sunk
    return weights / total, sunk / total


@_softmax.defjvp
def _softmax_jvp(primals: tuple, tangents: tuple) -> tuple:
    (weights, sunk), (d_scores, _, d_sinks) = _softmax(*primals), tangents
    mean = (weights * d_scores).sum(-1, keepdims=True)
    if d_sinks is None:
        return (weights, sunk), (weights * (d_scores - mean), jnp.zeros_like(sunk))
    mean += sunk * d_sinks
    return (weights, sunk), (weights * (d_scores - mean), sunk * (d_sinks - mean))
