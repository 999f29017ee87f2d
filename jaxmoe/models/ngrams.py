"""Embeddings of hashed n-grams: the hash, the tables, and the part that adds them to a layer."""

import functools
import itertools
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmoe.kernels import short_convolution
from jaxmoe.kernels.common import ceil_div, wide
from jaxmoe.layers import Linear
from jaxmoe.layers.host_arrays import take_rows
from jaxmoe.layers.params import LookupTable
from jaxmoe.mesh import heads_to_positions, join_sequence, own_heads, positions_to_heads
from jaxmoe.models.cache import RecurrentCache, RecurrentState
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.layout import Documents
from jaxmoe.models.norm import RMSNorm
from jaxmoe.models.residual import Stream
from jaxmoe.models.sizes import NGrams

# The hash has 64 bits and JAX's integers have 32, so it is computed in digits of this many.
_DIGIT_BITS = 4
_TABLE_SEED_STRIDE = 10_007
Recent = Int[Array, "batch seq longest"]  # each token, then those before it


class Hash(NamedTuple):
    """A table's constants. An n-gram's row is `offset + xor(token * multiplier) % prime`.

    Attributes:
        multipliers: One for each place in an n-gram, the newest token first.
        primes: The number of rows of each hash.
        offsets: The first row of each hash.
        rows: The table's length, with padding.
    """

    multipliers: tuple[int, ...]
    primes: tuple[int, ...]
    offsets: tuple[int, ...]
    rows: int

    def __call__(self, recent: Recent) -> Int[Array, "batch seq heads"]:
        """Return the rows of each token's n-grams, the shortest first."""
        base, tokens = 1 << _DIGIT_BITS, recent.astype(jnp.uint32)
        hashes = len(self.primes) // (len(self.multipliers) - 1)
        digits, carry = [], jnp.zeros_like(tokens)
        for shift in range(0, 64, _DIGIT_BITS):
            carry += tokens * np.array([(m >> shift) % base for m in self.multipliers], np.uint32)
            mixed = itertools.accumulate(jnp.unstack(carry % base, axis=-1), jnp.bitwise_xor)
            digits.append(jnp.repeat(jnp.stack(list(mixed)[1:], -1), hashes, -1))
            carry //= base
        remainder, primes = jnp.zeros_like(digits[0]), np.array(self.primes, np.uint32)
        for digit in reversed(digits):
            remainder = (remainder * base + digit) % primes
        return remainder.astype(jnp.int32) + np.array(self.offsets, np.int32)


def table_hash(config: TransformerConfig, table: int) -> Hash:
    """Derive the constants of table number `table`. No two tables share a prime."""
    return _derive_hash(config.ngrams, config.vocab_size, table)


def table_shape(config: TransformerConfig, table: int) -> tuple[int, int, int]:
    """Return a table's parts, the rows of each, and their width. The last part may be padded."""
    assert config.ngrams is not None
    rows = table_hash(config, table).rows
    length = ceil_div(rows, config.ngrams.parts)
    return ceil_div(rows, length), length, config.ngrams.dim // config.ngrams.heads


@functools.lru_cache(16)
def _derive_hash(sizes: NGrams, vocab_size: int, table: int) -> Hash:
    odd_numbers = (2**63 - 1) // vocab_size // 2  # few enough that no product overflows
    seed = sizes.seed + _TABLE_SEED_STRIDE * table
    multipliers = (2 * (_splitmix64(seed, i + 2) % odd_numbers) + 1 for i in range(sizes.longest))
    every_prime = filter(_is_prime, itertools.count(sizes.rows))
    primes = tuple(itertools.islice(every_prime, table * sizes.heads, (table + 1) * sizes.heads))
    *offsets, rows = itertools.accumulate(primes, initial=0)
    return Hash(tuple(multipliers), primes, tuple(offsets), rows + -rows % sizes.multiple)


def _splitmix64(seed: int, index: int) -> int:
    """Return output number `index`, from 1, of the SplitMix64 generator."""
    x = (seed + index * 0x9E3779B97F4A7C15) % 2**64
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> shift) * multiplier % 2**64
    return x ^ x >> 31


def _is_prime(n: int) -> bool:
    return n > 1 and all(n % divisor for divisor in range(2, math.isqrt(n) + 1))


def recent_tokens(
    sizes: NGrams, tokens: Int[Array, "batch seq"], segments: Int[Array, "batch seq"] | None
) -> Recent:
    """List each token with those before it. Past an EOS or a document's start, all are EOS."""
    documents = Documents.of(segments)
    ids = documents.segments
    opens = jnp.arange(tokens.shape[1]) == 0
    if ids is not None:
        opens |= ids != jnp.roll(ids, 1, axis=1)
    recent = [documents.sort(tokens)]
    for place in range(1, sizes.longest):
        ended = opens | (place > 1) & (recent[-1] == sizes.eos_id)
        recent.append(jnp.where(ended, sizes.eos_id, jnp.roll(recent[-1], 1, axis=1)))
    return documents.unsort(jnp.stack(recent, -1))


class NGramTable(nnx.Module):
    """The embeddings of one layer's hashed n-grams (see `NGrams`)."""

    def __init__(self, config: TransformerConfig, index: int, rngs: nnx.Rngs) -> None:
        self.hash = nnx.static(table_hash(config, index))
        # Its parts count as a stack's blocks do, so that it is loaded and offloaded part by part.
        rows = rngs.params.normal(table_shape(config, index))
        self.table = LookupTable(rows, role="other", stacked_axes=1)

    @jax.named_scope("ngrams")
    def __call__(self, recent: Recent) -> Float[Array, "batch seq dim"]:
        rows = take_rows(
            self.table.get_value(), *jnp.divmod(self.hash(recent), self.table.shape[1])
        )
        return rows.reshape(*recent.shape[:2], -1)


class NGramGate(nnx.Module):
    """Adds the n-grams' values to each stream, as far as their keys agree with it."""

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        sizes = config.ngrams
        assert sizes is not None
        d, width, self.dilation = config.d_model, config.stream_width, sizes.longest
        linear = partial(Linear, sizes.dim, use_bias=False, rngs=rngs)
        self.key, self.value = linear(width), linear(d)
        norm = partial(RMSNorm, config, width, rngs, groups=width // d)
        self.query_norm, self.key_norm, self.conv_norm = norm(), norm(), norm()
        self.taps = nnx.Param(jnp.zeros((sizes.conv_size, width)), role="other")

    def __call__(
        self,
        x: Stream,
        embedded: Float[Array, "batch seq dim"],
        segments: Int[Array, "batch seq"] | None,
        cache: RecurrentCache | None = None,
    ) -> Stream:
        value = self.value(embedded)
        query, key = (
            t.reshape(*x.shape[:2], -1, value.shape[-1]).astype(wide(x.dtype))
            for t in (self.query_norm(x), self.key_norm(self.key(embedded)))
        )
        score = (query * key).sum(-1, keepdims=True) * value.shape[-1] ** -0.5
        gate = jax.nn.sigmoid(jnp.sign(score) * jnp.sqrt(jnp.maximum(jnp.abs(score), 1e-6)))
        gated = (gate * value[:, :, None]).reshape(x.shape).astype(x.dtype)
        return x + gated + self._convolve(self.conv_norm(gated), segments, cache)

    def _convolve(
        self, x: Stream, segments: Int[Array, "batch seq"] | None, cache: RecurrentCache | None
    ) -> Stream:
        """Convolve each document. Under context parallelism, a device takes some features."""
        documents = Documents.of(join_sequence(segments))
        mixed, history = short_convolution(
            documents.sort(positions_to_heads(x[..., None])),
            own_heads(self.taps[...][..., None], axis=1),
            dilation=self.dilation,
            segments=documents.segments,
            history=None if cache is None else cache.read().history,
        )
        if cache is not None:
            cache.write(RecurrentState(history, None))
        return heads_to_positions(documents.unsort(mixed))[..., 0]
