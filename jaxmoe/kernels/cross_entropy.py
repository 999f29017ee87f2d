"""The language-model loss, taken over a few rows of logits at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmoe.kernels.common import ceil_div, contract, vary_together, wide, zeros

# A chunk holds about 4 MiB of logits, but enough rows to pay for its pass over the head.
_CHUNK_LOGITS, _MIN_ROWS, _MAX_CHUNKS = 2**20, 128, 16


def cross_entropy(
    hidden: Float[Array, "*batch D"],
    head: Float[Array, "D V"],
    labels: Int[Array, "*batch"],
    *,
    logit_scale: float = 1.0,
) -> Float[Array, "*batch"]:
    """The float32 negative log-likelihood of `labels` under `hidden @ head * logit_scale`.

    Logits exist one chunk at a time and are recomputed in the backward pass. A label outside the
    vocabulary gives NaN, which a `where` on the result removes from value and gradient alike.
    """
    dtype = jnp.result_type(hidden, head)
    tokens = labels.size
    most = max(_MIN_ROWS, _CHUNK_LOGITS // head.shape[1], ceil_div(tokens, _MAX_CHUNKS))
    chunks = max(1, ceil_div(tokens, most))
    rows = ceil_div(tokens, chunks)

    def chunked(x: Array) -> Array:
        padding = [(0, chunks * rows - tokens)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(chunks, rows, *x.shape[1:])

    inputs = (
        chunked(hidden.astype(dtype).reshape(tokens, hidden.shape[-1])),
        head.astype(dtype),
        chunked(labels.astype(jnp.int32).reshape(tokens)),
    )
    return _nll(logit_scale, *vary_together(inputs)).reshape(-1)[:tokens].reshape(labels.shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _nll(scale: float, hidden: Array, head: Array, labels: Array) -> Array:
    return _nll_fwd(scale, hidden, head, labels)[0]


def _nll_fwd(scale: float, hidden: Array, head: Array, labels: Array) -> tuple[Array, Any]:
    def chunk(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        x, label = inputs
        logits = contract(x, head) * scale
        top = logits.max(-1, keepdims=True)
        log_total = top + jnp.log(jnp.exp(logits - top).sum(-1, keepdims=True))
        chosen = jnp.take_along_axis(logits, label[:, None], -1, mode="clip")
        known = (label >= 0) & (label < head.shape[1])
        return jnp.where(known, (log_total - chosen)[:, 0], jnp.nan), log_total

    nll, log_totals = lax.map(chunk, (hidden, labels))
    return nll, (hidden, head, labels, log_totals)


def _nll_bwd(scale: float, saved: Any, d_nll: Array) -> tuple[Array, Array, None]:
    hidden, head, labels, log_totals = saved

    def chunk(d_head: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        x, label, log_total, d = inputs
        probs = jnp.exp(contract(x, head) * scale - log_total)
        chosen = label[:, None] == jnp.arange(head.shape[1])
        d_logits = ((probs - chosen) * (d * scale)[:, None]).astype(x.dtype)
        return d_head + contract(x, d_logits, 0, 0), contract(d_logits, head, 1, 1).astype(x.dtype)

    d_head = zeros(head.shape, wide(head.dtype), like=head)
    d_head, d_hidden = lax.scan(chunk, d_head, (hidden, labels, log_totals, d_nll))
    return d_hidden, d_head.astype(head.dtype), None


_nll.defvjp(_nll_fwd, _nll_bwd)
