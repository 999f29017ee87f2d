"""The divergence between two models' predictions, in chunks, so that no full logits are stored."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, Float

from jaxmoe.kernels.common import contract, vary_together
from jaxmoe.kernels.cross_entropy import (
    UNSCALED,
    LogitScale,
    head_gradient_zero,
    in_chunks,
    over_chunks,
    rounded,
)

# Keeps small fp16 gradients from underflow. It is lower than the cross-entropy's, because a
# logit's gradient here grows with the gap between the log-probabilities and can exceed 1.
_HEADROOM = 2.0**8


class _Options(NamedTuple):
    beta: float
    scale: LogitScale
    teacher_scale: LogitScale


@jax.named_scope("loss")
def summed_divergence(
    hidden: Float[Array, "*batch D"],
    head: Float[Array, "D V"],
    teacher_hidden: Float[Array, "*batch T"],
    teacher_head: Float[Array, "T V"],
    scored: Bool[Array, "*batch"],
    *,
    beta: float,
    scale: LogitScale = UNSCALED,
    teacher_scale: LogitScale = UNSCALED,
) -> Float[Array, ""]:
    """Sum the generalised Jensen-Shannon divergence over the tokens where `scored` is true.

    At a `beta` of 0 it is KL(teacher, student), and at 1 KL(student, teacher), as in "On-Policy
    Distillation of Language Models" (arXiv:2306.13649). The teacher gets no gradient. The forward
    pass computes the student's while it has a chunk's logits, so neither head is applied twice.
    """
    teacher_hidden, teacher_head = lax.stop_gradient((teacher_hidden, teacher_head))
    hidden, head, scored, teacher_hidden = in_chunks(hidden, head, scored, teacher_hidden)
    arrays = vary_together((hidden, head, teacher_hidden, teacher_head, scored))
    return _summed(_Options(beta, scale, teacher_scale), *arrays)


def _divergence(
    student: Float[Array, "N V"], teacher: Float[Array, "N V"], beta: float
) -> tuple[Float[Array, " N"], Float[Array, "N V"]]:
    """Return each row's divergence, and its gradient with respect to the student's logits."""
    log_p, log_q = jax.nn.log_softmax(student), jax.nn.log_softmax(teacher)
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    if beta == 0:
        return (q * (log_q - log_p)).sum(-1), p - q
    if beta == 1:
        return _kl(p, log_p - log_q)
    log_mixture = jnp.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
    # The gradient through the mixture is the same for every probability, so the softmax drops it.
    kl, gradient = _kl(p, log_p - log_mixture)
    return (1 - beta) * kl + beta * (q * (log_q - log_mixture)).sum(-1), (1 - beta) * gradient


def _kl(
    p: Float[Array, "N V"], log_ratio: Float[Array, "N V"]
) -> tuple[Float[Array, " N"], Float[Array, "N V"]]:
    """Return the KL divergence of `p` from a fixed distribution, and its logits' gradient."""
    kl = (p * log_ratio).sum(-1)
    return kl, p * (log_ratio - kl[:, None])


def _chunk(
    options: _Options, head: Array, teacher_head: Array, x: Array, target: Array, scored: Array
) -> tuple[Float[Array, ""], Float[Array, "N V"]]:
    """Return one chunk's summed divergence, and its logits' gradient."""
    student = options.scale(contract(x, head))
    teacher = options.teacher_scale(contract(target, teacher_head))
    value, d_logits = _divergence(student, teacher, options.beta)
    d_logits = options.scale.through_cap(d_logits, student)
    return jnp.where(scored, value, 0).sum(), jnp.where(scored[:, None], d_logits, 0)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(
    options: _Options, hidden: Array, head: Array, target: Array, teacher_head: Array, scored: Array
) -> Array:
    chunk = partial(_chunk, options, head, teacher_head)
    return lax.map(lambda inputs: chunk(*inputs)[0], (hidden, target, scored)).sum()


def _summed_fwd(options: _Options, *primals: CustomVJPPrimal) -> tuple[Array, Any]:
    hidden, head, target, teacher_head, scored = custom_vjp_primal_tree_values(primals)

    def chunk(total: Array | None, inputs: Any) -> tuple[Array | None, Any]:
        value, d_logits = _chunk(options, head, teacher_head, *inputs)
        # Without the barrier, XLA computes it inside both products.
        d_logits = lax.optimization_barrier((d_logits * _HEADROOM).astype(head.dtype))
        total = None if total is None else total + contract(inputs[0], d_logits, 0, 0)
        return total, (value, contract(d_logits, head, 1, 1))

    zero = head_gradient_zero(primals[1])
    d_head, (values, d_hidden) = over_chunks(chunk, zero, head, (hidden, target, scored))
    return values.sum(), ((d_hidden, d_head), head[:0])


def _summed_bwd(options: _Options, saved: Any, d_sum: Array) -> tuple:
    if isinstance(d_sum, SymbolicZero):
        return (None,) * 5
    (gradients, no_head), factor = saved, d_sum * (options.scale.factor / _HEADROOM)
    d_hidden, d_head = jax.tree.map(lambda d: d * factor, gradients)
    return *rounded(d_hidden, d_head, no_head.dtype), None, None, None


_summed.defvjp(_summed_fwd, _summed_bwd, symbolic_zeros=True)
