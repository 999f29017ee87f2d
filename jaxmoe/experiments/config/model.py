"""The `[model]` and `[loss]` tables of a config file. docs/config.md describes each key.

A key that is None was not given, and the library's own default applies.
"""

from typing import Annotated, Literal

from pydantic import (
    Field,
)

from jaxmoe.utils.schema import (
    Count,
    Natural,
    NonNegative,
    PerLayer,
    Positive,
    Section,
    SomeLayers,
)


class RopeConfig(Section):
    main = "theta"
    theta: Positive = 10_000.0
    scaling: Literal["linear", "llama3", "yarn"] | None = None
    factor: Positive | None = None
    original_length: Count | None = None
    fraction: NonNegative | None = None


class LatentConfig(Section):
    kv_rank: Count
    rope_dim: Count
    v_dim: Count
    q_rank: Count | None = None


class DeltaNetConfig(Section):
    key_heads: Count
    value_heads: Count
    key_dim: Count
    value_dim: Count
    conv_size: Count | None = None
    fused: bool | None = None


class MambaConfig(Section):
    heads: Count
    head_dim: Count
    state_dim: Count
    groups: Count | None = None
    conv_size: Count | None = None


class ModelConfig(Section):
    vocab_size: Count = 256
    d_model: Count = 96
    num_layers: Annotated[Count, Field(le=4096)] = 2
    num_heads: Count = 4
    num_kv_heads: Count | None = None
    head_dim: Count | None = None
    rope: RopeConfig = RopeConfig()
    window: PerLayer | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    sinks: bool = False
    attention_gate: bool | None = None
    latent: LatentConfig | None = None
    linear_attention: SomeLayers | None = None
    delta_net: DeltaNetConfig | None = None
    mamba: MambaConfig | None = None
    d_hidden: Count = 128
    dense_hidden: Count | None = None
    activation: Literal["swiglu", "geglu", "gelu", "relu", "relu2", "clamped_swiglu"] = "swiglu"
    mlp_bias: bool = False
    num_experts: PerLayer = (8,)
    router_bias: bool = False
    shared_hidden: Count | None = None
    shared_gate: bool = False
    residual: bool = False
    norm_eps: Positive = 1e-5
    zero_centred_norm: bool | None = None
    tie_embeddings: bool = False
    mtp_layers: Natural | None = None


class LossConfig(Section):
    balance_coef: NonNegative | None = None
    z_coef: NonNegative = 0.0
    pooled: bool | None = None
    row_tokens: Positive | None = None
    mtp_coef: Positive | None = None
