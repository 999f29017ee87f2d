"""Attention over a cache, which reads each row's filled slots in place in the stack.

As in Flash-Decoding, several programs share a row's slots if there are too few rows to fill a GPU.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxmoe.kernels.common import ceil_div
from jaxmoe.kernels.online_softmax import CachedOperands, Sums, accumulate, no_sums
from jaxmoe.kernels.triton.launch import Indices, fitted, launch, load, span, store

_QUERIES = 16  # the fewest rows that the tensor cores multiply
_PROGRAMS = 512  # enough to keep the largest GPU's memory busy
_BLOCK_BYTES = 2**14  # of the keys or the values, so that the stages fit any GPU's shared memory


def split_sums(operands: CachedOperands, scale: float) -> Sums:
    """Return the sums over several parts of each row's slots, along a new leading axis."""
    rows, heads, group, dim = operands.q.shape
    slots, v_dim = operands.values.shape[3:]
    width, v_width = (fitted(2 * size, size) for size in (dim, v_dim))
    size = fitted(min(64, _BLOCK_BYTES // (max(width, v_width) * operands.q.dtype.itemsize)), slots)
    across = ceil_div(group, _QUERIES)
    parts = min(ceil_div(_PROGRAMS, rows * heads * across), ceil_div(slots, 2 * size))

    def kernel(refs: CachedOperands, outputs: Sums) -> None:
        # Neighbouring programs share their slots, which then come from the processor's cache.
        head, chunk = lax.div(pl.program_id(0), across), lax.rem(pl.program_id(0), across)
        part, row = pl.program_id(1), pl.program_id(2)
        queries = span(chunk * _QUERIES, _QUERIES, group)
        features, v_features = span(0, width, dim), span(0, v_width, v_dim)
        index, filled = refs.block[0], refs.filled[row]
        q = load(refs.q, row, head, queries, features)
        latent_q = refs.latent_q
        latent_q = None if latent_q is None else load(latent_q, row, head, queries, v_features)

        def add(step: Array, sums: Sums) -> Sums:
            slot = span((step * parts + part) * size, size).positions
            visible = slot < filled
            k = load(refs.keys, index, row, head, Indices(slot, visible), features)
            v = load(refs.values, index, row, head, Indices(slot, visible), v_features)
            return accumulate(sums, q, latent_q, k, v, visible, scale)

        steps = lax.div(lax.div(filled + size - 1, size) + parts - 1 - part, parts)
        sums = lax.fori_loop(0, steps, add, no_sums((_QUERIES,), v_width, jnp.float32))
        store(outputs.top, part, row, head, queries, value=sums.top)
        store(outputs.total, part, row, head, queries, value=sums.total)
        store(outputs.mixed, part, row, head, queries, v_features, value=sums.mixed)

    return launch(
        kernel,
        operands._replace(block=operands.block[None]),
        jax.eval_shape(lambda: no_sums((parts, rows, heads, group), v_dim, jnp.float32)),
        name="cached_attention",
        grid=(heads * across, parts, rows),
        warps=4,
        stages=2,
    )
