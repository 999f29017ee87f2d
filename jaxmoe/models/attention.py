"""Causal self-attention: grouped-query (GQA) and multi-head latent (MLA)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmoe.kernels import attention
from jaxmoe.kernels.attention import selected_attention
from jaxmoe.kernels.cached_attention import cached_attention
from jaxmoe.kernels.common import wide
from jaxmoe.layers import Linear
from jaxmoe.layers.adapter import adapter_of
from jaxmoe.layers.packed import read
from jaxmoe.mesh import context_size
from jaxmoe.models.cache import Heads, KVCache
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.indexer import BlockIndexer
from jaxmoe.models.layout import TokenLayout
from jaxmoe.models.norm import RMSNorm, unit_rms
from jaxmoe.models.rope import Angles


class Projected(NamedTuple):
    """Attention's inputs: rotated queries and keys, values, and any output gate's logits.

    `cached` holds the keys and values in the form that a cache keeps, if that is another.
    """

    q: Heads
    k: Heads
    v: Heads
    gate: Heads | None = None
    cached: tuple[Heads, Heads] | None = None


class Attention(nnx.Module):
    """The base class of both kinds of attention. A subclass defines `project`."""

    # Attributes, so that the planner can wrap the kernels to count their work.
    attend: Callable[..., Heads] = staticmethod(attention)
    attend_selected: Callable[..., Heads] = staticmethod(selected_attention)

    def __init__(self, config: TransformerConfig, window: int | None, *, rngs: nnx.Rngs) -> None:
        self.config, self.window = config, window
        width = config.num_heads * config.value_size
        self.out = Linear(width, config.d_model, use_bias=config.out_bias, rngs=rngs)
        self.sinks = nnx.Param(jnp.zeros(config.num_heads), role="other") if config.sinks else None
        self.indexer = BlockIndexer(config, rngs) if config.indexer else None

    def project(self, x: Float[Array, "batch seq d"], angles: Angles) -> Projected:
        """Compute the queries, keys, values and gate from the layer's input."""
        raise NotImplementedError

    def __call__(
        self, x: Float[Array, "batch seq d"], layout: TokenLayout, cache: KVCache | None = None
    ) -> Float[Array, "batch seq d"]:
        config, indexer, segments = self.config, self.indexer, layout.segments
        angles = layout.angles if self.window else layout.global_angles
        q, k, v, gate, cached = self.project(x, angles)
        index_q, index_k = indexer.project(x, angles) if indexer else (q, k)
        if cache is not None:
            cache.write(*cached or (k, v), index_k if indexer else None)
        if cache is not None and cache.decoding:
            heads = self.decode(q, indexer.narrow(index_q, cache) if indexer else cache)
        elif indexer and x.shape[1] * context_size() > indexer.sizes.reach:
            selection = indexer.select(index_q, index_k, angles, segments)
            heads = self.attend_selected(
                q, k, v, selection=selection, scale=config.score_scale, segments=segments
            )
        else:
            options = {"segments": segments, "window": self.window, "kernel": config.kernel}
            heads = self.attend(q, k, v, scale=config.score_scale, sinks=self._sinks(), **options)
        if gate is not None:
            heads *= jax.nn.sigmoid(gate)
        return self.out(heads.reshape(*x.shape[:2], -1))

    def decode(self, q: Heads, cache: KVCache) -> Heads:
        """Attend from each row's one new token to the cache."""
        return self._over_cache(cache, q)

    def _over_cache(self, cache: KVCache, q: Heads, latent_q: Heads | None = None) -> Heads:
        operands, config = cache.operands(q, latent_q), self.config
        heads = cached_attention(operands, config.score_scale, self._sinks(), config.kernel)
        return heads.reshape(*q.shape[:3], -1)

    def _sinks(self) -> Float[Array, " heads"] | None:
        return None if self.sinks is None else self.sinks[...]


class GroupedQueryAttention(Attention):
    """Grouped-query attention: each key and value head serves a group of query heads."""

    def __init__(self, config: TransformerConfig, window: int | None, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, window, rngs=rngs)
        linear = partial(Linear, config.d_model, use_bias=config.qkv_bias, rngs=rngs)
        q_width, k_width = (n * config.head_size for n in (config.num_heads, config.kv_heads))
        self.q = linear(2 * q_width if config.attention_gate else q_width)
        self.k = linear(k_width)
        self.v = None if config.keys_as_values else linear(k_width)
        if config.qk_norm:
            self.q_norm, self.k_norm = (
                RMSNorm(config, config.head_size if config.qk_norm == "head" else width, rngs)
                for width in (q_width, k_width)
            )

    def project(self, x: Float[Array, "batch seq d"], angles: Angles) -> Projected:
        config = self.config
        q, k, gate = self.q(x), self.k(x), None
        v = k if self.v is None else self.v(x)
        if config.attention_gate:  # `q` holds each head's query, then its gate
            q, gate = jnp.split(_heads(q, 2 * config.head_size), 2, axis=-1)
            q = q.reshape(*x.shape[:2], -1)
        if config.qk_norm:
            q = self.q_norm(_heads(q, self.q_norm.num_features)).reshape(q.shape)
            k = self.k_norm(_heads(k, self.k_norm.num_features)).reshape(k.shape)
        if config.clip_qkv:
            q, k, v = (jnp.clip(t, -config.clip_qkv, config.clip_qkv) for t in (q, k, v))
        q, k, v = (_heads(t, config.head_size) for t in (q, k, v))
        if config.value_norm:
            v = unit_rms(v, config.norm_eps).astype(v.dtype)
        return Projected(config.rope.rotate(q, angles), config.rope.rotate(k, angles), v, gate)


class LatentAttention(Attention):
    """Multi-head latent attention (see `Latent`). Only its down-projections take a bias."""

    def __init__(self, config: TransformerConfig, window: int | None, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, window, rngs=rngs)
        latent, heads, size = config.latent, config.num_heads, config.head_size
        assert latent is not None
        down = partial(Linear, config.d_model, use_bias=config.qkv_bias, rngs=rngs)
        up = partial(Linear, use_bias=False, rngs=rngs)
        norm = partial(nnx.RMSNorm, epsilon=latent.norm_eps, rngs=rngs)
        if latent.q_rank:
            self.q_down, self.q_down_norm = down(latent.q_rank), norm(latent.q_rank)
            self.q_up = up(latent.q_rank, heads * size)
        else:
            self.q = up(config.d_model, heads * size)
        self.kv_down = down(latent.kv_rank + latent.rope_dim)
        self.kv_down_norm = norm(latent.kv_rank)
        self.kv_up = up(latent.kv_rank, heads * (size - latent.rope_dim + latent.v_dim))

    def project(self, x: Float[Array, "batch seq d"], angles: Angles) -> Projected:
        latent, rope, size = self.config.latent, self.config.rope, self.config.head_size
        assert latent is not None
        plain = size - latent.rope_dim
        q = self.q_up(self.q_down_norm(self.q_down(x))) if latent.q_rank else self.q(x)
        q, q_rotary = jnp.split(_heads(q, size), [plain], axis=-1)
        kv, k_rotary = jnp.split(self.kv_down(x), [latent.kv_rank], axis=-1)
        kv, k_rotary = self.kv_down_norm(kv), rope.rotate(k_rotary[:, :, None], angles)
        k, v = jnp.split(_heads(self.kv_up(kv), plain + latent.v_dim), [plain], axis=-1)
        q = jnp.concatenate([q, rope.rotate(q_rotary, angles)], axis=-1)
        k = jnp.concatenate([k, jnp.broadcast_to(k_rotary, q_rotary.shape)], axis=-1)
        return Projected(q, k, v, cached=(k_rotary, kv[:, :, None]))

    def decode(self, q: Heads, cache: KVCache) -> Heads:
        """Attend in the low-rank space, by applying `kv_up` to the query and the result."""
        assert self.config.latent is not None
        plain = self.config.head_size - self.config.latent.rope_dim
        einsum = partial(jnp.einsum, preferred_element_type=wide(q.dtype))

        def for_keys_and_values(matrix: Array) -> list[Array]:
            return jnp.split(matrix.reshape(len(matrix), q.shape[2], -1), [plain], axis=-1)

        q, q_rotary = jnp.split(q, [plain], axis=-1)
        to_k, to_v = for_keys_and_values(read(self.kv_up, "kernel"))
        latent_q = einsum("bshd,rhd->bshr", q, to_k)
        adapter = adapter_of(self.kv_up, "kernel")
        if update := adapter and adapter.update(q.dtype):
            b_k, b_v = for_keys_and_values(update.b)
            latent_q += update.scale * einsum("bshd,lhd,rl->bshr", q, b_k, update.a)
        mixed = self._over_cache(cache, q_rotary, latent_q)
        heads = einsum("bshr,rhd->bshd", mixed, to_v)
        if update:
            heads += update.scale * einsum("bshr,rl,lhd->bshd", mixed, update.a, b_v)
        return heads.astype(q.dtype)


def _heads(x: Float[Array, "batch seq width"], size: int) -> Heads:
    return x.reshape(*x.shape[:2], -1, size)
