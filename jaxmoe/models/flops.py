"""The useful FLOPs of training a transformer, as model FLOPs utilisation (MFU) counts them.

Only matrix products count: two FLOPs for each multiply-add, and as many again for each of its two
gradients that training needs. Recomputation, padding and masked attention scores are not useful
work. A prediction layer counts as one more layer, though it leaves out a document's last token.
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
        return cls(frozen, adapters, 0 if any(p[0] == "embed" for p in trained) else first_layer)


EVERY_WEIGHT = TrainedWeights()


class Flops(NamedTuple):
    """FLOPs per token, forward and backward, by part of the model.

    Attributes:
        projections: Attention's weights, and those that join a prediction layer's inputs.
        router: The routers, and the gates of shared and residual MLPs.
        attention: The scores and the weighted sum of values, or the delta rule as a recurrence.
        experts: The routed experts, as if no token were dropped.
        dense: The MLPs of dense layers.
        shared: The shared and residual MLPs of MoE layers.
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
    d, kinds = config.d_model, config.layers + config.prediction_layers
    by_kind = {kind: _layer_products(config, kind, sizes) for kind in set(kinds)}
    layers = [by_kind[kind] for kind in kinds]
    products = Flops(*map(sum, zip(*layers, strict=True)))
    # Layers before the first trained one skip their input gradients, of which attention's products
    # have two. Their weight gradients are already in `trained.frozen`.
    unreached = sum(layer.total + layer.attention for layer in layers[: trained.first_layer])
    products = products._replace(
        projections=products.projections + config.mtp_layers * 2 * d * d,
        head=(1 + config.mtp_layers) * d * config.vocab_size,
        adapters=trained.adapters,
        skipped=-(trained.frozen + unreached) / 3,
    )
    return Flops(*(float(_FLOPS_PER_PRODUCT * part) for part in products))


def _layer_products(config: TransformerConfig, kind: LayerKind, lengths: np.ndarray) -> Flops:
    """Count the multiply-adds of one token's forward pass through a layer."""
    if kind.linear and (delta := config.delta_net):
        # A key reads the state and writes to it, and a query reads it.
        attention: float = 3 * delta.value_heads * delta.key_dim * delta.value_dim
    else:
        width = config.head_size + config.value_size
        attention = _keys_per_query(lengths, kind.window) * config.num_heads * width
    mlp = (3 if ACTIVATIONS[config.activation].gated else 2) * config.d_model
    products = Flops(projection_weights(config, kind), 0, attention, 0, 0, 0)
    if not kind.num_experts:
        return products._replace(dense=mlp * config.dense_size)
    gates = int(config.shared_gate) + 2 * int(config.residual)
    return products._replace(
        router=config.d_model * (kind.num_experts + gates),
        experts=_experts_per_token(config) * mlp * config.d_hidden,
        shared=mlp * ((config.shared_hidden or 0) + (config.d_hidden if config.residual else 0)),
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


def projection_weights(config: TransformerConfig, kind: LayerKind) -> int:
    """Count the weights in one layer's attention matrices."""
    d, heads, size, latent = config.d_model, config.num_heads, config.head_size, config.latent
    if kind.linear and (delta := config.delta_net):
        return d * (delta.channels + 2 * delta.value_heads * (delta.value_dim + 1))
    if latent is None:
        return d * size * ((3 if config.attention_gate else 2) * heads + 2 * config.kv_heads)
    queries = (d + heads * size) * latent.q_rank if latent.q_rank else d * heads * size
    down = d * (latent.kv_rank + latent.rope_dim)
    up = latent.kv_rank * heads * (size - latent.rope_dim + latent.v_dim)
    return queries + down + up + heads * latent.v_dim * d
