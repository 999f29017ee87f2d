"""The chunked gated delta rule: Gated DeltaNet's linear attention."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmoe.kernels.recurrence import State, decays, in_spans

_NORM_EPS = 1e-6


@jax.named_scope("delta_rule")
def gated_delta_rule(
    q: Float[Array, "B S Hk Dk"],
    k: Float[Array, "B S Hk Dk"],
    v: Float[Array, "B S H Dv"],
    log_decay: Float[Array, "B S H"],
    beta: Float[Array, "B S H"],
    *,
    segments: Int[Array, "B S"] | None = None,
    state: State | None = None,
) -> tuple[Float[Array, "B S H Dv"], State]:
    """Run this recurrence (arXiv:2412.06464) in at least float32. Return outputs and last state.

        state *= exp(log_decay)
        state += beta * outer(k, v - k @ state)
        output = q @ state / sqrt(Dk)

    `q` and `k` are first scaled to unit length, and each of their heads serves `H / Hk`
    neighbouring value heads. The state is zero at the start of each document.
    """
    return in_spans(_span, q, k, v, log_decay, beta, segments, state)


def _span(
    state: Float[Array, "B Hk R Dk Dv"], q: Array, k: Array, v: Array, log_decay: Array, beta: Array
) -> tuple[Float[Array, "B Hk R Dk Dv"], Float[Array, "chunks B Hk R C Dv"]]:
    """Run one span of chunks. Only the state's update is sequential; the rest is batched."""
    q, k = _unit_length(q) * q.shape[-1] ** -0.5, _unit_length(k)
    since_start, between = decays(log_decay)
    until_end = between[..., -1:, :].mT

    # A token writes `beta * (v - what its key reads)`, and reads what earlier tokens wrote. That
    # is a triangular system, whose solution is `fresh - overlap @ state` (arXiv:2406.06484).
    solved = _unit_inverse(jnp.tril(beta * (k @ k.mT) * between, -1)) * beta.mT
    fresh, overlap = solved @ v, (solved * since_start.mT) @ k

    def chunk(state: Array, parts: Any) -> tuple[Array, Any]:
        fresh, overlap, keys, decay = parts
        written = fresh - overlap @ state
        return decay * state + keys.mT @ written, (state, written)

    parts = fresh, overlap, k * until_end, since_start[..., -1:, :]
    state, stacked = lax.scan(chunk, state, parts)
    states, written = stacked
    return state, since_start * (q @ states) + ((q @ k.mT) * between) @ written


@jax.custom_jvp
def _unit_inverse(lower: Float[Array, "*b C C"]) -> Float[Array, "*b C C"]:
    """Invert `I + lower`, for a strictly lower triangle, by doubling the inverted blocks' size.

    A power series would overflow on repeated keys. `triangular_solve` can deadlock on CPUs, where
    it waits for the thread pool that it runs in (seen on JAX 0.10.2).
    """
    size = lower.shape[-1]
    # The highest bit in which two positions differ is the iteration that puts them in one block.
    differing = np.arange(size)[:, None] ^ np.arange(size)
    inverse = jnp.eye(size, dtype=lower.dtype) - jnp.where(differing == 1, lower, 0)
    for bit in range(1, (size - 1).bit_length()):
        inverse -= inverse @ jnp.where(differing >> bit == 1, lower, 0) @ inverse
    return inverse


@_unit_inverse.defjvp
def _unit_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


def _unit_length(x: Float[Array, "*b D"]) -> Float[Array, "*b D"]:
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _NORM_EPS)
