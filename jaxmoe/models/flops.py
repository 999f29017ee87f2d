"""The useful FLOPs of training a transformer, as model FLOPs utilisation (MFU) counts them.

Only matrix products count: two FLOPs for each multiply-add, and as many again for each of its two
gradients that training needs. Recomputation, padding, masked attention scores and an indexer's
scores are not counted. A prediction layer counts as one more layer, though it leaves out a
document's last token.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Bool, Int

from jaxmoe.errors import UsageError
from jaxmoe.layers.adapter import is_adapter, is_base
from jaxmoe.layers.experts import ACTIVATIONS
from jaxmoe.layers.packed import shape_of
from jaxmoe.layers.params import role_of
from jaxmoe.layers.state import Path, variables
from jaxmoe.models.config import LayerKind, TransformerConfig
from jaxmoe.models.transformer import Transformer, stack_specs

_FLOPS_PER_PRODUCT = 6


class TrainedWeights(NamedTuple):
    """The weights that a run trains or freezes, counted as one token uses them.

    Attributes:
        frozen: The weights that get no gradient.
        adapters: LoRA's weights.
        first_layer: The backward pass stops here, as nothing before this layer is trained.
    """

    frozen: float = 0
    adapters: float = 0
    first_layer: int = 0

    @classmethod
    def of(cls, model: Transformer, is_frozen: Callable[[Path], bool]) -> "TrainedWeights":
        """Count the weights of a model, which may be abstract and may have adapters."""
        config, params = model.config, variables(model, nnx.Param)
        trained = {path for path, p in params.items() if not (is_base(path, p) or is_frozen(path))}
        specs = stack_specs(config)
        starts = [specs[path[1]].start + path[4] for path in trained if path[0] == "stacks"]
        first_layer = min(starts, default=config.num_layers)
        frozen = adapters = 0.0
        for path, param in params.items():
            role = role_of(path, param)
            used: float = math.prod(shape_of(param)) if role.is_matrix else 0
            if role.expert_axis is not None:
                used *= _experts_per_token(config) / param.shape[role.expert_axis]
            if role.kind in ("embedding", "head"):
                is_head = role.kind == "head" or config.tie_embeddings
                used *= is_head * (1 + config.mtp_layers)
            adapters += used * is_adapter(path, param)
            frozen += used * (path not in trained)
        tables = any(path[0] in ("embed", "ngrams") for path in trained)
        return cls(frozen, adapters, 0 if tables else first_layer)


EVERY_WEIGHT = TrainedWeights()


class Flops(NamedTuple):
    """FLOPs per token, forward and backward, by part of the model.

    Attributes:
        projections: The mixers' weights, the n-grams', and those that join a prediction's inputs.
        router: The routers, and the gates of shared and residual MLPs and of residual streams.
        attention: The scores and the weighted sum of values, or linear attention's recurrence.
        experts: The routed experts, as if no token were dropped.
        dense: The MLPs of dense layers, and those in parallel with an MoE.
        shared: The shared and residual MLPs of MoE layers, and latent experts' two projections.
        head: The logits, of the prediction layers too.
        adapters: LoRA's adapters.
        skipped: Zero or less: the gradients that frozen weights and layers do not need.
    """

    projections: float
    router: float
    attention: float
    experts: float
    dense: float
    shared: float
    head: float = 0
    adapters: float = 0
    skipped: float = 0

    @property
    def total(self) -> float:
        """Return the sum of the parts."""
        return sum(self)


def flops_per_token(
    config: TransformerConfig,
    lengths: int | Int[np.ndarray, " n"],
    trained: TrainedWeights = EVERY_WEIGHT,
) -> Flops:
    """Return the mean FLOPs per token, for documents of these `lengths` or of one length."""
    sizes = np.atleast_1d(lengths).astype(np.float64)
    d, kinds, streams = config.d_model, config.layers + config.prediction_layers, config.streams
    by_kind = {kind: _layer_products(config, kind, sizes) for kind in set(kinds)}
    layers = [by_kind[kind] for kind in kinds]
    products = Flops(*map(sum, zip(*layers, strict=True)))
    # Layers before the first trained one skip their input gradients, of which attention's products
    # have two. Their weight gradients are already in `trained.frozen`.
    unreached = sum(layer.total + layer.attention for layer in layers[: trained.first_layer])
    products = products._replace(
        projections=products.projections + config.mtp_layers * 2 * d * d,
        router=products.router + (2 * streams.rank * config.stream_width if streams else 0),
        head=(1 + config.mtp_layers) * d * config.vocab_size,
        adapters=trained.adapters,
        skipped=-(trained.frozen + unreached) / 3,
    )
    return Flops(*(float(_FLOPS_PER_PRODUCT * part) for part in products))


def _layer_products(config: TransformerConfig, kind: LayerKind, lengths: np.ndarray) -> Flops:
    """Count the multiply-adds of one token's forward pass through a layer."""
    attention: float = 0
    if kind.mixer == "delta_net" and (delta := config.delta_net):
        # A key reads the state and writes to it, and a query reads it.
        attention = 3 * delta.value_heads * delta.key_dim * delta.value_dim
    elif kind.mixer == "mamba" and (mamba := config.mamba):
        attention = 2 * mamba.width * mamba.state_dim
    elif kind.mixer:
        own = config.for_attention(kind.window)
        keys = _keys_per_query(lengths, own.indexer.budget if own.indexer else kind.window)
        attention = keys * own.num_heads * (own.head_size + own.value_size)
    weights = layer_weights(config, kind)
    k = _experts_per_token(config) if kind.num_experts else 0
    return weights._replace(attention=attention, experts=k * weights.experts)


def layer_weights(config: TransformerConfig, kind: LayerKind) -> Flops:
    """Count the weights in one layer's matrices, with those of a single routed expert."""
    d, matrices = config.d_model, 3 if ACTIVATIONS[config.activation].gated else 2
    projections, gates = _mixer_weights(config, kind), 0
    if config.ngrams and kind.ngram_table is not None:
        projections += config.ngrams.dim * (config.stream_width + d)
    if streams := config.streams:
        branches = bool(kind.mixer) + kind.feed_forward
        gates = branches * config.stream_width * (2 * streams.rank + streams.count)
    has_mlp = kind.feed_forward and (config.parallel_mlp or not kind.num_experts)
    weights = Flops(projections, gates, 0, 0, has_mlp * matrices * d * config.dense_size, 0)
    if not kind.num_experts:
        return weights
    shared = (config.shared_hidden or 0) + (config.d_hidden if config.residual else 0)
    return weights._replace(
        router=gates + d * (kind.num_experts + config.shared_gate + 2 * config.residual),
        experts=matrices * config.expert_width * config.d_hidden,
        shared=matrices * d * shared + 2 * d * (config.expert_latent or 0),
    )


def _experts_per_token(config: TransformerConfig) -> int:
    if config.make_router or config.make_experts:
        raise UsageError("The FLOPs of your own make_router or make_experts cannot be counted.")
    if (k := getattr(config.router, "k", None)) is None:
        raise UsageError("Counting FLOPs needs the router's `k`, the experts that a token goes to.")
    return k


def document_lengths(
    mask: Bool[np.ndarray, "rows seq"], segments: Int[np.ndarray, "rows seq"] | None = None
) -> Int[np.ndarray, " n"]:
    """Count the real tokens of each document in a batch. A document is a run of one segment id."""
    is_first = np.zeros(mask.shape, bool)
    is_first[:, 0] = True
    if segments is not None:
        is_first[:, 1:] = segments[:, 1:] != segments[:, :-1]
    lengths = np.bincount(np.cumsum(is_first)[mask.ravel()])
    return lengths[lengths > 0]


def _keys_per_query(lengths: np.ndarray, window: int | None) -> float:
    """Return the mean keys per query: a document's i-th token attends to `min(i, window)`."""
    reach = lengths if window is None else np.minimum(lengths, window)
    pairs = reach * (reach + 1) / 2 + (lengths - reach) * reach
    return float(pairs.sum() / max(lengths.sum(), 1))


def _mixer_weights(config: TransformerConfig, kind: LayerKind) -> int:
    config = config.for_attention(kind.window)
    d, heads, size, latent = config.d_model, config.num_heads, config.head_size, config.latent
    if kind.mixer is None:
        return 0
    if kind.mixer == "delta_net" and (delta := config.delta_net):
        return d * (delta.channels + 2 * delta.value_heads * (delta.value_dim + 1))
    if kind.mixer == "mamba" and (mamba := config.mamba):
        return d * (mamba.channels + 2 * mamba.width + mamba.heads)
    if latent is None:
        keys = (1 if config.keys_as_values else 2) * config.kv_heads
        return d * size * ((3 if config.attention_gate else 2) * heads + keys)
    queries = (d + heads * size) * latent.q_rank if latent.q_rank else d * heads * size
    down = d * (latent.kv_rank + latent.rope_dim)
    up = latent.kv_rank * heads * (size - latent.rope_dim + latent.v_dim)
    return queries + down + up + heads * latent.v_dim * d
