"""What the chunked recurrences share: the loop over chunks, their decays, and the convolution.

Each document in `segments` must be contiguous. A call can resume from the state that an earlier one
returned: it applies to a row's first document, and the new one is from its last.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmoe.kernels.common import ceil_div, vary_together, wide

State = Float[Array, "B H Dk Dv"]

# The tokens of a chunk are handled together, by matrix products.
_CHUNK = 64
# The backward pass keeps one state for each span of this many chunks, and recomputes the rest.
_SPAN = 16
# A log decay whose exponential is exactly 0, even in float64. Unlike -inf, times 0 it is not NaN.
_FORGET = -1e3


def in_spans(
    span: Callable[..., tuple[Array, Array]],
    q: Float[Array, "B S Hk Dk"],
    k: Float[Array, "B S Hk Dk"],
    v: Float[Array, "B S H Dv"],
    log_decay: Float[Array, "B S H"],
    strength: Float[Array, "B S H"],
    segments: Int[Array, "B S"] | None,
    state: State | None,
) -> tuple[Float[Array, "B S H Dv"], State]:
    """Scan `state, outputs = span(state, q, k, v, log_decay, strength)` over spans of chunks.

    `span` gets its inputs in at least float32, as `[chunks, B, Hk, R, C, width]`, where `R` counts
    the value heads of a key head. A document's first token decays the state to zero.
    """
    batch, length, key_heads, key_dim = k.shape
    heads, value_dim = v.shape[2:]
    dtype = wide(v.dtype)
    if state is None:
        state = jnp.zeros((batch, heads, key_dim, value_dim), dtype)
    log_decay = jnp.maximum(log_decay.astype(dtype), _FORGET)
    if segments is not None:
        opens = jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0
        log_decay = jnp.where(opens[..., None], _FORGET, log_decay)

    size = min(_CHUNK, length)
    spans = ceil_div(length, size * _SPAN)
    chunks = ceil_div(length, size * spans)

    def cut(x: Array) -> Array:
        # Zeros fill the last span. They neither decay the state nor write to it.
        x = x.reshape(batch, length, x.shape[2], -1)
        x = jnp.pad(x, ((0, 0), (0, spans * chunks * size - length), (0, 0), (0, 0)))
        return x.reshape(batch, spans, chunks, size, key_heads, -1, x.shape[-1]).swapaxes(0, 1)

    @jax.checkpoint
    def step(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        state, outputs = span(state, *(x.astype(dtype).transpose(1, 0, 3, 4, 2, 5) for x in inputs))
        return state, outputs.transpose(1, 0, 4, 2, 3, 5).astype(v.dtype)

    first = state.astype(dtype).reshape(batch, key_heads, -1, key_dim, value_dim)
    first, inputs = vary_together((first, tuple(map(cut, (q, k, v, log_decay, strength)))))
    last, outputs = lax.scan(step, first, inputs)
    outputs = outputs.swapaxes(0, 1).reshape(batch, -1, heads, value_dim)
    return outputs[:, :length], last.reshape(state.shape)


def decays(log_decay: Float[Array, "*b C 1"]) -> tuple[Float[Array, "*b C 1"], Array]:
    """Return the decay up to token `i` from the chunk's start, and from each token `j <= i`.

    Each exponent is a sum of its own terms, as in Mamba-2 (arXiv:2405.21060). The difference of two
    running sums would lose the weak decays that follow a strong one.
    """
    size = log_decay.shape[-2]
    after = log_decay * jnp.tri(size, k=-1, dtype=log_decay.dtype)  # column j: the tokens after j
    return jnp.exp(log_decay.cumsum(-2)), jnp.tril(jnp.exp(after.cumsum(-2)))


@jax.named_scope("short_convolution")
def short_convolution(
    x: Float[Array, "B S H W"],
    taps: Float[Array, "K H W"],
    bias: Float[Array, "H W"] | None = None,
    *,
    dilation: int = 1,
    segments: Int[Array, "B S"] | None = None,
    history: Float[Array, "B reach H W"] | None = None,
) -> tuple[Float[Array, "B S H W"], Float[Array, "B reach H W"]]:
    """Apply a causal depthwise convolution and SiLU. Also return the inputs that a next call needs.

    The last tap is for the token itself, and the taps are `dilation` tokens apart. What precedes a
    document's start counts as zero.
    """
    (batch, length), reach, dtype = x.shape[:2], (len(taps) - 1) * dilation, wide(x.dtype)
    if history is None:
        history = jnp.zeros((batch, reach, *x.shape[2:]), x.dtype)
    inputs = jnp.concatenate([history.astype(x.dtype), x], axis=1)

    def seen(start: int, stop: int, by: slice) -> Array:
        """Return `inputs[:, start:stop]`, zeroed outside the documents of the tokens `by`."""
        if segments is None:
            return inputs[:, start:stop]
        ids = jnp.pad(segments, ((0, 0), (reach, 0)), mode="edge")
        same = ids[:, start:stop] == segments[:, by]
        return jnp.where(same[..., None, None], inputs[:, start:stop], 0)

    terms = [
        seen(start, start + length, slice(None)).astype(dtype) * taps[i].astype(dtype)
        for i, start in enumerate(range(0, reach + 1, dilation))
    ]
    if bias is not None:
        terms.append(bias.astype(dtype))
    outputs = jax.nn.silu(sum(terms[1:], terms[0]))
    return outputs.astype(x.dtype), seen(length, length + reach, slice(-1, None))
