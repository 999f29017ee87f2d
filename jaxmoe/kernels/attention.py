"""Causal attention with grouped queries, packed segments, a sliding window and sinks."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmoe.errors import UsageError, check_count
from jaxmoe.kernels.backends import BACKENDS
from jaxmoe.kernels.choice import attention_kernel
from jaxmoe.kernels.interface import AttentionShape, KernelChoice
from jaxmoe.kernels.portable_attention import Selection, portable_attention
from jaxmoe.mesh import (
    context_size,
    heads_to_positions,
    join_sequence,
    own_heads,
    positions_to_heads,
)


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
    kernel: str | KernelChoice = "auto",
) -> Float[Array, "B S H Dv"]:
    """Compute causal attention, with a float32 softmax.

    On a mesh with a `context`, the arguments and the result are this device's part of each row.
    The devices trade positions for heads, so that each attends over whole rows with its share of
    the heads, as in DeepSpeed Ulysses (arXiv:2309.14509).

    Args:
        q: The queries.
        k: The keys. Each key head is shared by `H / Hkv` consecutive query heads.
        v: The values.
        scale: Multiplies the scores. By default `D ** -0.5`.
        segments: Document ids. A position attends only to its own id, so give padding another.
        window: The sliding window: how many positions a query attends to, itself included.
        sinks: Attention sinks: a logit for each head, which joins the softmax but has no value.
        kernel: "auto", "triton", "portable" to turn the GPU kernels off, or a `KernelChoice`.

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
    q, k, v = _whole_rows(q, k, v)
    segments, sinks = join_sequence(segments), own_heads(sinks)
    given = {"segments": segments is not None, "sinks": sinks is not None}
    chosen = attention_kernel(kernel, AttentionShape.of(q, v, window=window, **given))
    kernels = BACKENDS[chosen.backend].attention
    assert kernels is not None
    out = kernels.attend(q, k, v, segments, sinks, scale=scale, window=window, **chosen.options)
    return heads_to_positions(out)


@jax.named_scope("attention")
def selected_attention(
    q: Float[Array, "B S H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv Dv"],
    *,
    selection: Selection,
    scale: float,
    segments: Int[Array, "B S"] | None,
) -> Float[Array, "B S H Dv"]:
    """Do as `attention`, over the `selection` of whole rows. It masks the portable kernel."""
    rows = *_whole_rows(q, k, v), join_sequence(segments), None
    return heads_to_positions(
        portable_attention(*rows, scale=scale, window=None, selection=selection)
    )


def _whole_rows(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    """Trade this device's positions for its share of the heads."""
    if (copies := context_size() // math.gcd(context_size(), k.shape[2])) > 1:
        k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))  # at least one key head per device
    return positions_to_heads((q, k, v))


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
