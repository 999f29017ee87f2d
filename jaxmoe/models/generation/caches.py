"""The arrays in which generation keeps a whole model's caches between its steps."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxmoe.dispatch import Dispatcher
from jaxmoe.kernels.common import wide
from jaxmoe.models.cache import KeysValues, KVCache, LayerCache, RecurrentCache, RecurrentState
from jaxmoe.models.config import LayerKind, TransformerConfig
from jaxmoe.models.transformer import stack_specs


class Stored(NamedTuple):
    """The arrays of one layer's parts, for every block of its stack."""

    attention: KeysValues | RecurrentState | None
    ngrams: RecurrentState | None

    @classmethod
    def of(cls, cache: LayerCache) -> "Stored":
        """Take back the arrays that a layer has updated."""
        attention, ngrams, _ = cache
        return cls(attention.stored if attention else None, ngrams.stored if ngrams else None)

    def open(
        self,
        index: Int[Array, ""],
        lengths: Int[Array, " batch"],
        decoding: bool,
        dispatch: Dispatcher | None,
    ) -> LayerCache:
        """Return the argument for one call of the layer in block `index`."""
        ngrams = RecurrentCache(self.ngrams, index) if self.ngrams else None
        if isinstance(self.attention, KeysValues):
            return LayerCache(KVCache(self.attention, index, lengths, decoding), ngrams, dispatch)
        state = RecurrentCache(self.attention, index) if self.attention else None
        return LayerCache(state, ngrams, dispatch)


class Cache(NamedTuple):
    """A model's cache. In every array, the second axis is the row.

    Attributes:
        stacks: Indexed by stack, then by layer within the stack's block.
        tokens: Each row's last tokens, in a model with n-grams.
    """

    stacks: list[list[Stored]]
    tokens: Int[Array, "1 batch earlier"] | None


def empty_cache(config: TransformerConfig, batch: int, length: int, dtype: DTypeLike) -> Cache:
    """Allocate a cache for `batch` sequences of `length` tokens."""
    ngrams = config.ngrams

    def layer(kind: LayerKind, leading: tuple[int, int]) -> Stored:
        mixer = _empty_mixer(config, kind, leading, length, dtype)
        if ngrams is None or kind.ngram_table is None:
            return Stored(mixer, None)
        history = (ngrams.conv_size - 1) * ngrams.longest, config.stream_width, 1
        return Stored(mixer, RecurrentState(jnp.zeros((*leading, *history), dtype), None))

    specs = stack_specs(config)
    stacks = [[layer(kind, (spec.depth, batch)) for kind in spec.kinds] for spec in specs]
    if ngrams is None:
        return Cache(stacks, None)
    return Cache(stacks, jnp.full((1, batch, ngrams.longest - 1), ngrams.eos_id, jnp.int32))


def _empty_mixer(
    config: TransformerConfig,
    kind: LayerKind,
    leading: tuple[int, int],
    length: int,
    dtype: DTypeLike,
) -> KeysValues | RecurrentState | None:
    def zeros(*shape: int, dtype: DTypeLike = dtype) -> Array:
        return jnp.zeros((*leading, *shape), dtype)

    if kind.mixer == "delta_net" and (delta := config.delta_net):
        return RecurrentState(
            zeros(delta.conv_size - 1, delta.key_heads, delta.channels // delta.key_heads),
            zeros(delta.value_heads, delta.key_dim, delta.value_dim, dtype=wide(dtype)),
        )
    if kind.mixer == "mamba" and (mamba := config.mamba):
        return RecurrentState(
            zeros(mamba.conv_size - 1, mamba.groups, mamba.channels // mamba.groups),
            zeros(mamba.heads, mamba.state_dim, mamba.head_dim, dtype=wide(dtype)),
        )
    if kind.mixer is None:
        return None
    own, slots = config.for_attention(kind.window), min(kind.window or length, length)
    if latent := own.latent:
        return KeysValues(zeros(1, slots, latent.rope_dim), zeros(1, slots, latent.kv_rank))
    keys, values = (zeros(own.kv_heads, slots, own.head_size) for _ in range(2))
    return KeysValues(keys, values, zeros(1, slots, own.indexer.head_dim) if own.indexer else None)
