"""Attention from one new token in each row to that row's cache, reading only the filled slots.

Both forms take an online softmax (arXiv:1805.02867) over blocks of slots.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmoe.kernels.backends import TRITON
from jaxmoe.kernels.choice import obstacle, on_cpu
from jaxmoe.kernels.common import ceil_div, vary, varying_axes, wide
from jaxmoe.kernels.interface import KernelChoice, lazy
from jaxmoe.kernels.online_softmax import CachedOperands, Sums, accumulate, no_sums

# XLA:CPU copies what it slices, so the slots are read in blocks that stay in the processor's cache.
_CPU_BLOCK = 128


@jax.named_scope("attention")
def cached_attention(
    operands: CachedOperands,
    scale: float,
    sinks: Float[Array, " H"] | None,
    kernel: str | KernelChoice,
) -> Float[Array, "batch heads group v_dim"]:
    """Attend to each row's filled slots. A row that has none gives zero."""
    q = operands.q
    usable = kernel != "portable" and not obstacle(TRITON, "experts", q.dtype)
    if usable and (kernel == TRITON.name or not on_cpu()):
        top, total, mixed = lazy("triton.cached_attention:split_sums")(operands, scale)
    else:
        sums = (_by_blocks if on_cpu() else _all_slots)(operands, scale)
        top, total, mixed = (x[None] for x in sums)
    # A sink is one more score, which has no value.
    highest = top.max(0)
    if sinks is not None:
        sinks = sinks.reshape(q.shape[1:3]).astype(top.dtype)
        highest = jnp.maximum(highest, sinks)
    decay = jnp.exp(top - highest)
    total = (total * decay).sum(0) + (0 if sinks is None else jnp.exp(sinks - highest))
    return ((mixed * decay[..., None]).sum(0) / jnp.maximum(total, 1)[..., None]).astype(q.dtype)


def _by_blocks(operands: CachedOperands, scale: float) -> Sums:
    """Loop over each row's filled blocks. On a GPU every iteration would wait for the host."""
    q, latent_q, keys, values, index, filled = operands
    _, rows, heads, slots, v_dim = values.shape
    size = min(_CPU_BLOCK, slots)
    add = jax.vmap(partial(accumulate, scale=scale), (0, 0, 0, 0, 0, None))
    start = vary(no_sums(q.shape[1:3], v_dim, wide(q.dtype)), varying_axes(operands))

    def one_row(inputs: tuple) -> Sums:
        row, q, latent_q, filled = inputs

        def block(number: Int[Array, ""], sums: Sums) -> Sums:
            first = jnp.minimum(number * size, slots - size)  # the last block overlaps
            k, v = (
                lax.dynamic_slice(x, (index, row, 0, first, 0), (1, 1, heads, size, x.shape[-1]))
                for x in (keys, values)
            )
            slot = first + jnp.arange(size)
            return add(
                sums, q, latent_q, k[0, 0], v[0, 0], (slot >= number * size) & (slot < filled)
            )

        return lax.fori_loop(0, ceil_div(filled, size), block, start)

    return lax.map(one_row, (jnp.arange(rows, dtype=jnp.int32), q, latent_q, filled))


def _all_slots(operands: CachedOperands, scale: float) -> Sums:
    """Read every slot under a mask, for accelerators that cannot run the Triton kernel."""
    q, latent_q, keys, values, index, filled = operands
    add = jax.vmap(jax.vmap(partial(accumulate, scale=scale), (0, 0, 0, 0, 0, None)))
    start = no_sums(q.shape[:3], values.shape[-1], wide(q.dtype))
    visible = jnp.arange(keys.shape[3]) < filled[:, None]
    return add(start, q, latent_q, keys[index], values[index], visible)
