"""The language-model loss, computed in chunks so that the full logits are never stored."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, Float, Int

from jaxmoe.kernels.common import ceil_div, contract, vary_together, wide, zeros
from jaxmoe.kernels.device import device_kind

# A chunk holds about 4 MiB of logits, but enough rows to pay for its pass over the head.
_CHUNK_LOGITS, _MIN_ROWS_CPU, _MIN_ROWS, _MAX_CHUNKS = 2**20, 128, 1024, 16
# The loss scale is not known in the forward pass. This keeps small fp16 gradients from underflow.
_HEADROOM = 2.0**14


class LogitScale(NamedTuple):
    """Turns the head's products into logits: a `factor`, then `cap * tanh(x / cap)` if capped."""

    factor: float = 1.0
    cap: float | None = None

    def __call__(self, products: Float[Array, "*s"]) -> Float[Array, "*s"]:
        logits = products * self.factor
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)

    def at(self, temperature: float) -> "LogitScale":
        """Return the scale whose logits are these divided by `temperature`."""
        return LogitScale(self.factor / temperature, self.cap and self.cap / temperature)

    def through_cap(self, gradient: Array, logits: Array) -> Array:
        """Take the gradient of `logits` back to before the cap. It leaves out the factor."""
        return gradient if self.cap is None else gradient * (1 - jnp.square(logits / self.cap))


UNSCALED = LogitScale()


def cross_entropy(
    hidden: Float[Array, "*batch D"],
    head: Float[Array, "D V"],
    labels: Int[Array, "*batch"],
    *,
    scale: LogitScale = UNSCALED,
) -> Float[Array, "*batch"]:
    """Return the float32 negative log-likelihood of `labels` under `scale(hidden @ head)`.

    Logits exist one chunk at a time and are recomputed in the backward pass. A label outside the
    vocabulary gives NaN, which a `where` on the result removes from value and gradient alike.
    """
    nll = _nll(scale, *in_chunks(hidden, head, labels.astype(jnp.int32)))
    return nll.reshape(-1)[: labels.size].reshape(labels.shape)


@jax.named_scope("loss")
def summed_cross_entropy(
    hidden: Float[Array, "*batch D"],
    head: Float[Array, "D V"],
    labels: Int[Array, "*batch"],
    scored: Bool[Array, "*batch"],
    *,
    scale: LogitScale = UNSCALED,
) -> Float[Array, ""]:
    """Sum `cross_entropy` over the tokens where `scored` is true.

    A sum's gradient is known up to a scalar factor, so the forward pass computes it while it has
    the logits. That takes three matmuls with the head instead of four.
    """
    labels = jnp.where(scored, labels.astype(jnp.int32), 0)
    return _summed(scale, *in_chunks(hidden, head, labels, scored))


def count_chunks(tokens: int, vocabulary: int, cpu: bool) -> int:
    """Return the number of chunks that the logits of `tokens` tokens are computed in."""
    least = _MIN_ROWS_CPU if cpu else _MIN_ROWS
    most = max(least, _CHUNK_LOGITS // vocabulary, ceil_div(tokens, _MAX_CHUNKS))
    return max(1, ceil_div(tokens, most))


def in_chunks(hidden: Array, head: Array, *by_token: Array) -> tuple[Array, ...]:
    """Return the arguments with the tokens split into equal chunks, the last padded with zeros."""
    dtype, tokens = jnp.result_type(hidden, head), by_token[0].size
    chunks = count_chunks(tokens, head.shape[1], cpu=device_kind() == "cpu")
    rows = ceil_div(tokens, chunks)

    def chunked(x: Array) -> Array:
        x = x.reshape(tokens, *x.shape[by_token[0].ndim :])
        padding = [(0, chunks * rows - tokens)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(chunks, rows, *x.shape[1:])

    hidden, *others = map(chunked, (hidden.astype(dtype), *by_token))
    return vary_together((hidden, head.astype(dtype), *others))


def _score(logits: Float[Array, "N V"], labels: Int[Array, " N"]) -> tuple[Array, Array]:
    """Return each label's negative log-likelihood, and each row's log-sum-exp."""
    top = logits.max(-1, keepdims=True)
    log_total = top + jnp.log(jnp.exp(logits - top).sum(-1, keepdims=True))
    chosen = jnp.take_along_axis(logits, labels[:, None], -1, mode="clip")
    known = (labels >= 0) & (labels < logits.shape[1])
    return jnp.where(known, (log_total - chosen)[:, 0], jnp.nan), log_total


def _gradients(
    x: Array, head: Array, logits: Array, log_total: Array, labels: Array, factor: Array, total: Any
) -> tuple[Array, Array | None]:
    """Return the gradient of `x`, and `total` plus the head's. `factor` weights each logit."""
    chosen = labels[:, None] == jnp.arange(head.shape[1])
    d_logits = ((jnp.exp(logits - log_total) - chosen) * factor).astype(x.dtype)
    d_logits = lax.optimization_barrier(d_logits)  # or XLA computes it inside both products
    d_x = contract(d_logits, head, 1, 1)
    return d_x, None if total is None else total + contract(x, d_logits, 0, 0)


def head_gradient_zero(head: CustomVJPPrimal) -> Float[Array, ""] | None:
    """Return the zero that the head's gradient is summed from, or None if the head is frozen."""
    # XLA would share plain zeros with their other users, and then copy them for the loop.
    zero = zeros((), wide(head.value.dtype), like=head.value)
    return lax.optimization_barrier(zero) if head.perturbed else None


def over_chunks(chunk: Callable, zero: Array | None, head: Array, inputs: tuple) -> tuple:
    """Scan `chunk`, whose carry is the head's gradient."""
    return lax.scan(chunk, None if zero is None else jnp.broadcast_to(zero, head.shape), inputs)


def rounded(d_hidden: Array, d_head: Array | None, dtype: Any) -> tuple[Array, Array | None]:
    """Cast both gradients now, or XLA keeps the head's in float32 until the backward pass ends."""
    return lax.optimization_barrier(jax.tree.map(lambda d: d.astype(dtype), (d_hidden, d_head)))


def _scores(scale: LogitScale, hidden: Array, head: Array, labels: Array) -> tuple[Array, Array]:
    def chunk(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        return _score(scale(contract(inputs[0], head)), inputs[1])

    return lax.map(chunk, (hidden, labels))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _nll(scale: LogitScale, hidden: Array, head: Array, labels: Array) -> Array:
    return _scores(scale, hidden, head, labels)[0]


def _nll_fwd(scale: LogitScale, *primals: CustomVJPPrimal) -> tuple[Array, Any]:
    inputs = custom_vjp_primal_tree_values(primals)
    nll, log_totals = _scores(scale, *inputs)
    return nll, (*inputs, log_totals, head_gradient_zero(primals[1]))


def _nll_bwd(scale: LogitScale, saved: Any, d_nll: Array) -> tuple:
    if isinstance(d_nll, SymbolicZero):
        return None, None, None
    hidden, head, labels, log_totals, zero = saved

    def chunk(total: Array | None, inputs: tuple[Array, ...]) -> tuple[Array | None, Array]:
        x, label, log_total, d = inputs
        logits = scale(contract(x, head))
        factor = scale.through_cap(d[:, None] * scale.factor, logits)
        d_x, total = _gradients(x, head, logits, log_total, label, factor, total)
        return total, d_x.astype(x.dtype)

    d_head, d_hidden = over_chunks(chunk, zero, head, (hidden, labels, log_totals, d_nll))
    return *rounded(d_hidden, d_head, head.dtype), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(scale: LogitScale, hidden: Array, head: Array, labels: Array, scored: Array) -> Array:
    return jnp.where(scored, _scores(scale, hidden, head, labels)[0], 0).sum()


def _summed_fwd(scale: LogitScale, *primals: CustomVJPPrimal) -> tuple[Array, Any]:
    hidden, head, labels, scored = custom_vjp_primal_tree_values(primals)

    def chunk(total: Array | None, inputs: Any) -> tuple[Array | None, Any]:
        x, label, counts = inputs
        logits = scale(contract(x, head))
        factor = scale.through_cap(jnp.where(counts[:, None], _HEADROOM, 0), logits)
        nll, log_total = _score(logits, label)
        d_x, total = _gradients(x, head, logits, log_total, label, factor, total)
        return total, (nll, d_x)

    zero = head_gradient_zero(primals[1])
    d_head, (nll, d_hidden) = over_chunks(chunk, zero, head, (hidden, labels, scored))
    return jnp.where(scored, nll, 0).sum(), ((d_hidden, d_head), head[:0])


def _summed_bwd(scale: LogitScale, saved: Any, d_sum: Array) -> tuple:
    if isinstance(d_sum, SymbolicZero):
        return None, None, None, None
    (gradients, no_head), factor = saved, d_sum * (scale.factor / _HEADROOM)
    d_hidden, d_head = jax.tree.map(lambda d: d * factor, gradients)
    return *rounded(d_hidden, d_head, no_head.dtype), None, None


_nll.defvjp(_nll_fwd, _nll_bwd, symbolic_zeros=True)
_summed.defvjp(_summed_fwd, _summed_bwd, symbolic_zeros=True)
