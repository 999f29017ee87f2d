"""One layer of the transformer: a mixer and a feed-forward part, each on a residual branch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Integer

from jaxmoe.layers import MLP, Fp32Param, MoE
from jaxmoe.models.attention import GroupedQueryAttention, LatentAttention
from jaxmoe.models.cache import LayerCache
from jaxmoe.models.config import LayerKind, TransformerConfig
from jaxmoe.models.delta_net import GatedDeltaNet
from jaxmoe.models.layout import TokenLayout
from jaxmoe.models.mamba import Mamba2
from jaxmoe.models.ngrams import NGramGate
from jaxmoe.models.norm import RMSNorm, scaled
from jaxmoe.models.residual import Hidden, Stream, residual
from jaxmoe.routing import Stats


class Layer(nnx.Module):
    """A layer of interchangeable parts, which its `LayerKind` and the config choose.

    The attributes' names are checkpoint keys, and so stay the same whichever part they hold.

    Attributes:
        attention: The mixer, `y = mixer(x, layout, cache)`: attention, Gated DeltaNet or Mamba-2.
        mlp: The feed-forward part of a dense layer.
        moe: That of a sparse layer. With `parallel_mlp` it has both, which `parallel` joins.
        attention_norm: The mixer's residual connection.
        mlp_norm: The feed-forward part's.
        ngrams: Adds embeddings of n-grams to the input.
        output_scale: A factor on the output. It is loaded, and never trained.
    """

    def __init__(self, config: TransformerConfig, kind: LayerKind, *, rngs: nnx.Rngs) -> None:
        self.kind, self.sparse = nnx.static(kind), kind.num_experts > 0
        if kind.mixer:
            self.attention_norm = residual(config, rngs)
            self.attention: Any = _mixer(config, kind, rngs)
        if kind.feed_forward:
            self.mlp_norm = residual(config, rngs)
        if self.sparse:
            self.moe = _moe(config, kind.num_experts, rngs)
        if kind.feed_forward and (config.parallel_mlp or not self.sparse):
            options: dict[str, Any] = {"activation": config.activation, "bias": config.mlp_bias}
            self.mlp = MLP(config.d_model, config.dense_size, **options, rngs=rngs)
        self.parallel = Parallel(config, rngs) if self.sparse and config.parallel_mlp else None
        self.ngrams = None if kind.ngram_table is None else NGramGate(config, rngs)
        self.output_scale = Fp32Param(jnp.ones(1), role="other") if config.layer_scales else None

    def __call__(
        self,
        x: Stream,
        layout: TokenLayout,
        routes: Integer[Array, "batch seq k"] | None = None,
        cache: LayerCache | None = None,
        measure: bool = False,
    ) -> tuple[Stream, Stats]:
        (past, past_ngrams, dispatch), stats = cache or (None, None, None), Stats()
        if self.ngrams is not None and (table := self.kind.ngram_table) is not None:
            x = self.ngrams(x, layout.ngrams[table], layout.segments, past_ngrams)
        if self.kind.mixer:
            y, write = self.attention_norm.read(x)
            x = write(self.attention(y, layout, past))
        if self.kind.feed_forward:
            y, write = self.mlp_norm.read(x)
            if self.sparse:
                # With a capacity, a generated token would depend on other rows and later tokens.
                options: dict[str, Any] = {"dropless": cache is not None, "dispatch": dispatch}
                options |= {"mask": layout.mask, "routes": routes, "measure": measure}
                moe: Callable[..., tuple[Hidden, Stats]] = partial(self.moe, **options)
                y, stats = self.parallel(x, self.mlp(y), moe) if self.parallel else moe(y)
            else:
                y = self.mlp(y)
            x = write(y)
        if self.output_scale is not None:
            x = (x * lax.stop_gradient(self.output_scale[...])).astype(x.dtype)
        return x, stats


class Parallel(nnx.Module):
    """Adds an MoE's output to a dense MLP's, as in Gemma 4.

    The router and the experts each have their own norm of the residual stream.
    """

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        norm = partial(RMSNorm, config, config.d_model, rngs)
        self.router_norm, self.moe_norm = norm(), norm()
        self.after_mlp, self.after_moe = norm(), norm()

    def __call__(
        self, x: Hidden, dense: Hidden, moe: Callable[..., tuple[Hidden, Stats]]
    ) -> tuple[Hidden, Stats]:
        router_input = scaled(self.router_norm(x), x.shape[-1] ** -0.5)
        y, stats = moe(self.moe_norm(x), router_input=router_input)
        return self.after_mlp(dense) + self.after_moe(y), stats


def _mixer(config: TransformerConfig, kind: LayerKind, rngs: nnx.Rngs) -> nnx.Module:
    if kind.linear:
        return (Mamba2 if kind.mixer == "mamba" else GatedDeltaNet)(config, rngs=rngs)
    attention = LatentAttention if config.latent else GroupedQueryAttention
    return attention(config.for_attention(kind.window), kind.window, rngs=rngs)


def _moe(config: TransformerConfig, num_experts: int, rngs: nnx.Rngs) -> MoE:
    router = config.router
    if config.make_router is not None:
        router = config.make_router(config.d_model, num_experts, rngs=rngs)
    mlp_options: dict[str, Any] = {"activation": config.activation, "bias": config.mlp_bias}
    options: dict[str, Any] = mlp_options | {"kernel": config.kernel}
    if config.make_experts is not None:
        # Custom experts take none of these options; only a shared or residual MLP does.
        options = mlp_options if config.shared_hidden or config.residual else {}
        sizes = config.expert_width, config.d_hidden, num_experts
        options["experts"] = config.make_experts(*sizes, rngs=rngs)
    return MoE(
        config.d_model,
        config.d_hidden,
        num_experts,
        router=router,
        router_bias=config.router_bias,
        shared_hidden=config.shared_hidden,
        shared_gate=config.shared_gate,
        residual=config.residual,
        latent=config.expert_latent,
        expert_scales=config.expert_scales,
        split=config.split,
        dispatch=config.dispatch,
        rngs=rngs,
        **options,
    )
