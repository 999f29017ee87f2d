"""A decoder-only transformer whose layers are scanned, dense and MoE alike."""

import itertools
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Integer, Shaped

from jaxmoe.errors import UsageError
from jaxmoe.layers import Linear, PerBlock, Stack
from jaxmoe.layers.adapter import TokenRows, adapter_of
from jaxmoe.mesh import split_sequence
from jaxmoe.models.config import LayerKind, TransformerConfig
from jaxmoe.models.layer import Layer
from jaxmoe.models.layout import TokenLayout
from jaxmoe.models.ngrams import NGramTable, Recent, recent_tokens
from jaxmoe.models.norm import RMSNorm, scaled
from jaxmoe.models.residual import Hidden, Stream, final_norm, first_stream
from jaxmoe.routing import Stats
from jaxmoe.workarounds.products import times_transposed

Replay = Sequence[Integer[Array, "batch _seq k"]]


class LayerGroup(nnx.Module):
    """One block of a `Stack`: the sequence of layers that the stack repeats."""

    def __init__(
        self, config: TransformerConfig, kinds: Sequence[LayerKind], rngs: nnx.Rngs
    ) -> None:
        self.layers = nnx.List([Layer(config, kind, rngs=rngs) for kind in kinds])

    def __call__(
        self, x: Stream, layout: TokenLayout, routes: Replay = (), measure: bool = False
    ) -> tuple[Stream, Stats]:
        stats, replay = Stats(), iter(routes)
        for layer in self.layers:
            x, more = layer(
                x, layout, next(replay, None) if layer.sparse else None, measure=measure
            )
            stats += more
        return x, stats


class PredictionLayer(nnx.Module):
    """A layer of multi-token prediction (MTP), from DeepSeek-V3 (arXiv:2412.19437).

    It joins each position's features with the embedding of the token that they predict, and gives
    features that predict the token after that.
    """

    def __init__(self, config: TransformerConfig, kind: LayerKind, rngs: nnx.Rngs) -> None:
        d = config.d_model
        self.embed_norm, self.hidden_norm = RMSNorm(config, d, rngs), RMSNorm(config, d, rngs)
        self.join = Linear(2 * d, d, use_bias=False, rngs=rngs)
        self.layer = Layer(config, kind, rngs=rngs)
        self.out_norm = RMSNorm(config, d, rngs)

    def __call__(
        self, x: Hidden, embedded: Hidden, layout: TokenLayout, measure: bool = False
    ) -> tuple[Hidden, Stats]:
        both = jnp.concatenate([self.embed_norm(embedded), self.hidden_norm(x)], axis=-1)
        y, stats = self.layer(self.join(both), layout, measure=measure)
        return self.out_norm(y), stats


class StackSpec(NamedTuple):
    """The shape of one stack: `depth` repeats of the layers `kinds`, from layer `start` on."""

    start: int
    kinds: tuple[LayerKind, ...]
    depth: int


def stack_specs(config: TransformerConfig) -> tuple[StackSpec, ...]:
    """Cut the layers into repeating groups, so that as few as possible are compiled.

    The result names the weights in checkpoints, so it must never change for a given config.
    """
    count = config.num_layers
    edges = sorted({0, count, *(layer for layer in config.stack_breaks if 0 < layer < count)})
    return tuple(
        spec._replace(start=start + spec.start)
        for start, stop in itertools.pairwise(edges)
        for spec in _stack_specs(config.layers[start:stop], _longest_block(config))
    )


def _longest_block(config: TransformerConfig) -> int:
    """Limit a block, which is what gets recomputed, gathered and fetched at once.

    The patterns of these models repeat only every 6 to 25 layers, too many for one card to hold.
    """
    if any(kind.branches != "both" for kind in config.layers):
        return 2
    return 1 if config.global_attention else config.num_layers


@lru_cache(16)
def _stack_specs(kinds: tuple[LayerKind, ...], longest: int) -> tuple[StackSpec, ...]:
    """Find the cheapest cut by dynamic programming, from the last layer back to the first."""
    count, numbers = len(kinds), {kind: i for i, kind in enumerate(kinds)}
    codes = np.array([*map(numbers.get, kinds), -1])
    cost = np.zeros(count + 1, int)  # the fewest layers to compile, from this one on
    period = np.zeros(count, int)  # the length of the group that achieves it
    ends = np.zeros((count + 1, count + 1), np.int16)  # [start, period]: the stack's best end
    matched = np.zeros(count + 1, int)  # [period]: how many layers in a row recur a period later
    for start in reversed(range(count)):
        periods = np.arange(1, min(count - start, longest) + 1)
        once = start + periods
        matched[periods] = np.where(codes[once] == codes[start], matched[periods] + 1, 0)
        again = np.where(matched[periods] >= periods, ends[once, periods], once)
        ends[start, periods] = end = np.where(cost[again] <= cost[once], again, once)
        # On a tie prefer short groups: ZeRO-3 gathers one group at a time.
        totals = cost[end] + periods
        period[start], cost[start] = periods[totals.argmin()], totals.min()
    found, start = [], 0
    while start < count:
        size, stop = int(period[start]), int(ends[start, period[start]])
        found.append(StackSpec(start, kinds[start : start + size], (stop - start) // size))
        start = stop
    return tuple(found)


class Transformer(nnx.Module):
    """A causal language model: `logits, stats = model(tokens)`.

    The architecture is from Attention Is All You Need (arXiv:1706.03762), with RMSNorm
    (arXiv:1910.07467) before each branch and MoE layers as in Mixtral (arXiv:2401.04088).

    Attributes:
        config: Its options.
        mtp: Its prediction layers, if it has any. Only `lm_loss` runs them.
        ngrams: Its tables of n-grams, if it has any.
        source: The checkpoint's metadata that `from_hf` keeps for `to_hf`, or None.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxmoe
        >>> config = jaxmoe.TransformerConfig(vocab_size=100, num_layers=2, num_experts=4)
        >>> def forward(tokens):
        ...     return jaxmoe.Transformer(config, rngs=nnx.Rngs(0))(tokens)
        >>> logits, stats = jax.eval_shape(forward, jnp.zeros((2, 5), int))
        >>> logits.shape
        (2, 5, 100)
    """

    # The trainer and LoRA read these: it supports context parallelism, and trained token rows.
    splits_sequences = takes_token_rows = True

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.source: Any = None
        vocab, d = config.vocab_size, config.d_model
        # A small head starts the loss near log(vocab). An untied embedding starts as large as the
        # layers' outputs, which would otherwise drown it out.
        small = nnx.initializers.normal(0.02)
        table = small if config.tie_embeddings else nnx.initializers.normal(1.0)
        self.embed = nnx.Embed(vocab, d, embedding_init=table, rngs=rngs)
        self.stacks = nnx.List(
            Stack(
                partial(LayerGroup, config, spec.kinds), spec.depth, remat=config.remat, rngs=rngs
            )
            for spec in stack_specs(config)
        )
        self.norm = final_norm(config, rngs)
        if not config.tie_embeddings:
            self.head = Linear(d, vocab, use_bias=False, role="head", kernel_init=small, rngs=rngs)
        if config.mtp_layers:  # One stack each, since the loss needs every layer's output.
            self.mtp = nnx.List(
                Stack(partial(PredictionLayer, config, kind), 1, remat=config.remat, rngs=rngs)
                for kind in config.prediction_layers
            )
        if config.ngrams:  # outside the stacks, since only a few rows of a table are ever read
            tables = range(len(config.ngrams.layers))
            self.ngrams = nnx.List(NGramTable(config, index, rngs) for index in tables)

    def __call__(
        self,
        tokens: Integer[ArrayLike, "batch seq"],
        mask: Shaped[ArrayLike, "batch seq"] | None = None,
        segments: Int[ArrayLike, "batch seq"] | None = None,
        positions: Int[ArrayLike, "#batch seq"] | None = None,
        routes: Replay | None = None,
    ) -> tuple[Float[Array, "batch part vocab"], Stats]:
        """Return the logits, in fp32, and the MoE layers' statistics.

        Under context parallelism it takes whole rows, and returns the logits of this device's part.

        Args:
            tokens: Token ids. One outside the vocabulary gives NaN, unless it is masked.
            mask: True for real tokens. Padding is neither attended to nor routed.
            segments: Tokens attend only to those with the same id, as packed documents need.
            positions: Defaults to 0, 1, 2...
            routes: The `stats.routes` of an earlier call, to repeat its choice of experts.
        """
        x, stats = self.features(*self.inputs(tokens, mask, segments, positions), routes)
        return self.logits(x), stats

    def features(
        self, x: Stream, layout: TokenLayout, routes: Replay | None = None, measure: bool = False
    ) -> tuple[Hidden, Stats]:
        """Run every layer and the final norm on the result of `inputs`. `MoE` takes `measure`."""
        sparse = sum(kind.num_experts > 0 for kind in self.config.layers)
        if routes is not None and len(routes) != sparse:
            raise UsageError(f"Got routes for {len(routes)} layers; the model has {sparse} MoEs.")
        # Under context parallelism a batch's routes are whole rows; an earlier call's are split.
        left = [r if r.shape[:2] == x.shape[:2] else split_sequence(r) for r in routes or ()]
        stats = Stats()
        for stack, spec in zip(self.stacks, stack_specs(self.config), strict=True):
            period = sum(kind.num_experts > 0 for kind in spec.kinds)
            mine, left = left[: period * spec.depth], left[period * spec.depth :]
            replay = [jnp.stack(mine[i::period]) for i in range(period)] if mine else []
            x, more = stack(x, layout, PerBlock(replay), measure)
            stats += more
        return self.norm(x), stats

    def inputs(
        self,
        tokens: Integer[ArrayLike, "batch seq"],
        mask: Shaped[ArrayLike, "batch seq"] | None = None,
        segments: Int[ArrayLike, "batch seq"] | None = None,
        positions: Int[ArrayLike, "#batch seq"] | None = None,
        recent: Recent | None = None,
    ) -> tuple[Float[Array, "batch part streams"], TokenLayout]:
        """Embed this device's part of each row, and return it with its `TokenLayout`.

        `recent` replaces the rows' own n-grams, for generation, where earlier tokens are not here.
        """
        ids, config = jnp.asarray(tokens), self.config
        if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise UsageError(f"tokens must be integers [batch, seq], not {ids.dtype}{ids.shape}.")
        ids = ids.astype(jnp.int32)
        real, parts = (
            _per_token(ids, "mask", mask, bool),
            _per_token(ids, "segments", segments, jnp.int32),
        )
        places = _per_token(ids, "positions", positions, jnp.int32)
        if real is not None:  # Padding forms a segment of its own.
            ids = jnp.where(real, ids, 0)
            parts = jnp.where(real, 0 if parts is None else parts, jnp.iinfo(jnp.int32).min)
        places = jnp.arange(ids.shape[1])[None] if places is None else places
        if config.ngrams and recent is None:
            recent = recent_tokens(config.ngrams, ids, parts)
        ids, real, parts, places, recent = split_sequence((ids, real, parts, places, recent))
        table = self.embed.embedding[...]
        # Looked up in fp32, so that a frequent token's gradient is not summed in half precision.
        x = table.astype(jnp.float32).at[ids].get(mode="fill", wrap_negative_indices=False)
        if config.pad_id is not None:
            x = jnp.where((ids == config.pad_id)[..., None], lax.stop_gradient(x), x)
        if rows := adapter_of(self.embed, "embedding"):
            x += rows.look_up(ids)
        angles = global_angles = config.rope.angles(places, config.rope_dim)
        if (own := config.for_attention(None)) is not config:
            global_angles = own.rope.angles(places, own.rope_dim)
        ngrams = () if recent is None else tuple(look_up(recent) for look_up in self.ngrams)
        x = first_stream(config, scaled(x, config.embed_scale).astype(table.dtype))
        return x, TokenLayout(angles, global_angles, real, parts, ngrams)

    def logits(self, features: Hidden) -> Float[Array, "batch seq vocab"]:
        """Apply the head to `features`."""
        matrix, rows = self._head()
        if self.config.tie_embeddings:
            logits = times_transposed(features, self.embed.embedding[...])
        else:
            logits = jnp.matmul(features, matrix, preferred_element_type=jnp.float32)
        if rows:  # not through `head_matrix`, which would copy the head for each generated token
            logits = rows.added_to(logits, features @ rows.changes().T)
        return self.config.head_scale(logits)

    @property
    def head_matrix(self) -> Float[Array, "d vocab"]:
        """Return the head's weights, tied or not, including any token rows that LoRA trains."""
        matrix, rows = self._head()
        return rows.added_to(jnp.asarray(matrix), rows.changes().T) if rows else matrix

    def _head(self) -> tuple[Float[Array, "d vocab"], TokenRows | None]:
        if self.config.tie_embeddings:
            return self.embed.embedding[...].T, adapter_of(self.embed, "embedding")
        return self.head.kernel[...], adapter_of(self.head, "kernel")


def _per_token(tokens: Array, name: str, value: ArrayLike | None, dtype: type) -> Array | None:
    if value is None:
        return None
    array = jnp.asarray(value)
    if array.shape not in (tokens.shape, (1, tokens.shape[1])):
        raise UsageError(f"{name} has shape {array.shape}, but tokens has {tokens.shape}.")
    return jnp.broadcast_to(array, tokens.shape).astype(dtype)
