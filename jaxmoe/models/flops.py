"""The useful FLOPs of training a transformer, as model FLOPs utilisation (MFU) counts them.

Only matrix products count: two FLOPs for each multiply-add, and twice that again for the backward
pass. Recomputation, padding and masked attention scores are not useful work. A prediction layer
counts as one more layer, though it leaves out the last token of a document.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxmoe.errors import UsageError
from jaxmoe.layers.experts import ACTIVATIONS
from jaxmoe.models.config import LayerKind, TransformerConfig

_FLOPS_PER_PRODUCT = 6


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
    """

    projections: float
    router: float
    attention: float
    experts: float
    dense: float
    shared: float
    head: float

    @property
    def total(self) -> float:
        """The sum of the parts."""
        return sum(self)


def flops_per_token(config: TransformerConfig, lengths: int | Int[np.ndarray, " n"]) -> Flops:
    """The mean over the tokens of documents of these `lengths`, or of this one length."""
    sizes = np.atleast_1d(lengths).astype(np.float64)
    d, kinds = config.d_model, config.layers + config.prediction_layers
    sparse = [kind.num_experts for kind in kinds if kind.num_experts]
    if sparse and (config.make_router or config.make_experts):
        raise UsageError("The FLOPs of your own make_router or make_experts cannot be counted.")
    k = getattr(config.router, "k", None) if sparse else 0
    if k is None:
        raise UsageError("Counting FLOPs needs the router's `k`, the experts that a token goes to.")

    mlp = (3 if ACTIVATIONS[config.activation].gated else 2) * d
    gates = int(config.shared_gate) + 2 * int(config.residual)
    shared_hidden = (config.shared_hidden or 0) + (config.d_hidden if config.residual else 0)
    windows = Counter(kind.window for kind in kinds if not kind.linear)
    keys = sum(layers * _keys_per_query(sizes, window) for window, layers in windows.items())
    value_size = config.latent.v_dim if config.latent else config.head_size
    attention = keys * config.num_heads * (config.head_size + value_size)
    if delta := config.delta_net:  # A key reads the state and writes to it, and a query reads it.
        state = delta.value_heads * delta.key_dim * delta.value_dim
        attention += 3 * state * sum(kind.linear for kind in kinds)
    joins = config.mtp_layers * 2 * d * d
    products = Flops(
        projections=sum(projection_weights(config, kind) for kind in kinds) + joins,
        router=d * (sum(sparse) + len(sparse) * gates),
        attention=attention,
        experts=len(sparse) * k * mlp * config.d_hidden,
        dense=(len(kinds) - len(sparse)) * mlp * config.dense_size,
        shared=len(sparse) * mlp * shared_hidden,
        head=(1 + config.mtp_layers) * d * config.vocab_size,
    )
    return Flops(*(float(_FLOPS_PER_PRODUCT * part) for part in products))


def document_lengths(
    mask: Bool[np.ndarray, "rows seq"], segments: Int[np.ndarray, "rows seq"] | None = None
) -> Int[np.ndarray, " n"]:
    """How many real tokens each document of a batch has. A document is a run of one segment id."""
    opens = np.zeros(mask.shape, bool)
    opens[:, 0] = True
    if segments is not None:
        opens[:, 1:] = segments[:, 1:] != segments[:, :-1]
    lengths = np.bincount(np.cumsum(opens)[mask.ravel()])
    return lengths[lengths > 0]


def _keys_per_query(lengths: np.ndarray, window: int | None) -> float:
    """The i-th token of a document attends to `min(i, window)` keys."""
    reach = lengths if window is None else np.minimum(lengths, window)
    pairs = reach * (reach + 1) / 2 + (lengths - reach) * reach
    return float(pairs.sum() / max(lengths.sum(), 1))


def projection_weights(config: TransformerConfig, kind: LayerKind) -> int:
    """The weights in the matrices of one layer's attention."""
    d, heads, size, latent = config.d_model, config.num_heads, config.head_size, config.latent
    if kind.linear and (delta := config.delta_net):
        return d * (delta.channels + 2 * delta.value_heads * (delta.value_dim + 1))
    if latent is None:
        return d * size * ((3 if config.attention_gate else 2) * heads + 2 * config.kv_heads)
    queries = (d + heads * size) * latent.q_rank if latent.q_rank else d * heads * size
    down = d * (latent.kv_rank + latent.rope_dim)
    up = latent.kv_rank * heads * (size - latent.rope_dim + latent.v_dim)
    return queries + down + up + heads * latent.v_dim * d
