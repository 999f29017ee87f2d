"""Mamba-2's selective state-space recurrence, in its chunked form (SSD)."""

import jax
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmoe.kernels.recurrence import State, decays, in_spans


@jax.named_scope("state_space")
def state_space(
    q: Float[Array, "B S G N"],
    k: Float[Array, "B S G N"],
    v: Float[Array, "B S H P"],
    log_decay: Float[Array, "B S H"],
    step: Float[Array, "B S H"],
    *,
    segments: Int[Array, "B S"] | None = None,
    state: State | None = None,
) -> tuple[Float[Array, "B S H P"], State]:
    """Run this recurrence (arXiv:2405.21060) in at least float32. Return outputs and last state.

        state = exp(log_decay) * state + step * outer(k, v)
        output = q @ state

    The paper calls `q`, `k` and `v` C, B and x. Each group of `q` and `k` serves `H / G`
    neighbouring heads. The state is zero at the start of each document.
    """
    return in_spans(_span, q, k, v, log_decay, step, segments, state)


def _span(
    state: Float[Array, "B G R N P"], q: Array, k: Array, v: Array, log_decay: Array, step: Array
) -> tuple[Float[Array, "B G R N P"], Float[Array, "chunks B G R C P"]]:
    """Run one span of chunks: attention within each chunk, and the state between them."""
    since_start, between = decays(log_decay)
    until_end, written = between[..., -1:, :].mT, step * v

    def chunk(state: Array, parts: tuple[Array, Array]) -> tuple[Array, Array]:
        decay, added = parts
        return decay * state + added, state

    state, states = lax.scan(chunk, state, (since_start[..., -1:, :], k.mT @ (until_end * written)))
    return state, since_start * (q @ states) + ((q @ k.mT) * between) @ written
