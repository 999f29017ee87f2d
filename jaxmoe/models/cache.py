"""The caches that generation passes to each layer: keys and values, or a recurrent state.

Each row has its own length. Position `p` is kept in slot `p % slots`, so a layer with a sliding
window has a ring buffer of that length, and a row's filled slots are always its first ones.
A linear-attention layer keeps only its `RecurrentState`, whatever the length.

The arrays have a leading axis for the stack's depth, so that XLA can update them in place.
A cache object lasts for one call of one layer; read the updated arrays from its `stored`.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmoe.dispatch import Dispatcher
from jaxmoe.kernels.online_softmax import CachedOperands

Heads = Float[Array, "batch seq _heads _dim"]


class KeysValues(NamedTuple):
    """An attention layer's keys and values, for every block of its stack.

    MLA has one head. Its key is the rotary part, and its value the low-rank form of all the rest.
    """

    keys: Float[Array, "depth batch heads slots dim"]
    values: Float[Array, "depth batch heads slots v_dim"]
    indexer_keys: Float[Array, "depth batch 1 slots index_dim"] | None = None


class RecurrentState(NamedTuple):
    """A summary of earlier tokens: a convolution's last inputs, and linear attention's state."""

    history: Float[Array, "*batch reach key_heads channels"]
    state: Float[Array, "*batch heads key_dim value_dim"] | None


@dataclass(eq=False)
class RecurrentCache:
    """The cache of a convolution or of linear attention, at `index` along its stack's depth."""

    stored: RecurrentState
    index: Int[Array, ""]

    def read(self) -> RecurrentState:
        """Return the state after the tokens seen so far."""
        return jax.tree.map(lambda array: array[self.index], self.stored)

    def write(self, state: RecurrentState) -> None:
        """Replace the layer's state."""
        update = partial(lax.dynamic_update_index_in_dim, index=self.index, axis=0)
        self.stored = jax.tree.map(update, self.stored, state)


@dataclass(eq=False)
class KVCache:
    """The key-value cache of an attention layer.

    Attributes:
        stored: The keys and values.
        index: The layer's index along its stack's depth.
        lengths: Each row's tokens so far, including those of this call. An unused row has none.
        decoding: Whether the call has one new token in each row, and not whole prompts.
    """

    stored: KeysValues
    index: Int[Array, ""]
    lengths: Int[Array, " batch"]
    decoding: bool

    def write(self, k: Heads, v: Heads, indexer_k: Heads | None = None) -> None:
        """Store the keys and values of the one new token, or of prompts padded on the right."""
        _, batch, _, slots, _ = self.stored.keys.shape
        rows, last = jnp.arange(batch)[:, None], self.lengths[:, None] - 1

        def update(stored: Array, new: Heads) -> Array:
            new = new.astype(stored.dtype)
            if self.decoding:
                # With every leading axis indexed, XLA does not transpose the cache to scatter.
                slot = stored.at[self.index, rows, jnp.arange(new.shape[2]), last % slots]
                return slot.set(new[:, 0], unique_indices=True, mode="promise_in_bounds")
            held = jnp.maximum(last - (last - jnp.arange(slots)) % slots, 0)
            return stored.at[self.index].set(new[rows, held].swapaxes(1, 2))

        self.stored = jax.tree.map(update, self.stored, KeysValues(k, v, indexer_k))

    def operands(self, q: Heads, latent_q: Heads | None = None) -> CachedOperands:
        """Return `cached_attention`'s operands for the new token's queries."""
        _, batch, heads, slots, _ = self.stored.keys.shape

        def grouped(x: Heads) -> Array:
            return x.reshape(batch, heads, -1, x.shape[-1]).astype(self.stored.keys.dtype)

        queries = grouped(q), None if latent_q is None else grouped(latent_q)
        filled = jnp.minimum(self.lengths, slots)
        return CachedOperands(*queries, self.stored.keys, self.stored.values, self.index, filled)

    def select(self, slots: Int[Array, "batch chosen"], count: Int[Array, " batch"]) -> "KVCache":
        """Return a cache of these slots alone, of which each row's first `count` are filled."""
        _, batch, heads, _, _ = self.stored.keys.shape
        at = (
            self.index,
            jnp.arange(batch)[:, None, None],
            jnp.arange(heads)[:, None],
            slots[:, None],
        )
        chosen = KeysValues(self.stored.keys[at][None], self.stored.values[at][None])
        return KVCache(chosen, jnp.zeros_like(self.index), count, self.decoding)


class LayerCache(NamedTuple):
    """A transformer layer's argument during generation. Given one, an MoE drops no token.

    Attributes:
        attention: The cache that the layer's mixer reads and updates, if it has one.
        ngrams: That of its n-grams' convolution, if it has one.
        dispatch: Replaces the MoE's dispatcher, unless it is None.
    """

    attention: KVCache | RecurrentCache | None
    ngrams: RecurrentCache | None
    dispatch: Dispatcher | None = None
