"""The tables of a config file. docs/config.md describes each key.

A key that is None was not given, and the library's own default applies.
"""

from typing import Annotated, Literal

from pydantic import (
    Field,
)

from jaxmoe.utils.schema import (
    BelowOne,
    Bytes,
    Count,
    Natural,
    NonNegative,
    PerLayer,
    Positive,
    Section,
    Share,
)


class RopeConfig(Section):
    main = "theta"
    theta: Positive = 10_000.0
    scaling: Literal["linear", "llama3", "yarn"] | None = None
    factor: Positive | None = None
    original_length: Count | None = None


class LatentConfig(Section):
    kv_rank: Count
    rope_dim: Count
    v_dim: Count
    q_rank: Count | None = None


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
    latent: LatentConfig | None = None
    d_hidden: Count = 128
    dense_hidden: Count | None = None
    activation: Literal["swiglu", "gelu", "relu", "clamped_swiglu"] = "swiglu"
    mlp_bias: bool = False
    num_experts: PerLayer = (8,)
    router_bias: bool = False
    shared_hidden: Count | None = None
    shared_gate: bool = False
    residual: bool = False
    norm_eps: Positive = 1e-5
    tie_embeddings: bool = False


class CapacityConfig(Section):
    main = "factor"
    factor: Positive
    eval_factor: Annotated[float, Field(gt=0, allow_inf_nan=True)] | None = None
    minimum: Natural | None = None
    rule: Literal["megatron", "colossalai"] | None = None
    drop: Literal["position", "probs", "random"] | None = None
    scope: Literal["device", "sequence"] | None = None


class NoiseConfig(Section):
    main = "kind"
    kind: Literal["jitter", "gaussian"]
    eps: Positive | None = None
    on: Literal["logits", "input"] | None = None
    std: Positive | None = None


class RouterConfig(Section):
    main = "kind"
    kind: Literal["top_k", "sinkhorn"] = "top_k"
    k: Count = 2
    score: Literal["softmax", "sigmoid"] | None = None
    renormalize: bool | None = None
    scale: Positive | None = None
    groups: Count | None = None
    top_groups: Count | None = None
    group_top: Count | None = None
    balance: Literal["global", "device", "sequence"] | None = None
    bias_rate: NonNegative | None = None
    scope: Literal["global", "device"] | None = None
    tolerance: Positive | None = None
    max_iterations: Count | None = None
    capacity: CapacityConfig | None = None
    noise: NoiseConfig | None = None


class LossConfig(Section):
    balance_coef: NonNegative | None = None
    z_coef: NonNegative = 0.0
    pooled: bool | None = None


class OptimizerConfig(Section):
    main = "kind"
    kind: Literal["adamw", "sgd", "adafactor"] = "adamw"
    learning_rate: Positive | None = None
    weight_decay: NonNegative = 0.1
    clip_norm: NonNegative = 1.0
    b1: BelowOne | None = None
    b2: BelowOne | None = None
    eps: Positive | None = None
    moments: Literal["fp32", "bf16"] | None = None
    momentum: BelowOne | None = None


class ScheduleConfig(Section):
    main = "kind"
    kind: Literal["rsqrt", "constant", "cosine", "linear"] = "rsqrt"
    warmup_steps: Natural = 40
    decay_steps: Count | None = None
    final_share: Share | None = None


class PackingConfig(Section):
    main = "kind"
    kind: Literal["buckets", "per_tensor", "chunks"] = "buckets"
    max_bytes: Bytes | None = None
    search: Literal["simple", "minimum_waste", "optimal"] | None = None
    split_number: Count | None = None
    min_bytes: Bytes | None = None
    step_bytes: Bytes | None = None


class ZeroConfig(Section):
    main = "stage"
    stage: Annotated[Natural, Field(le=3)] = 0
    packing: PackingConfig = PackingConfig()
    overlap_grad_reduce: bool | None = None
    overlap_param_gather: bool | None = None
    reuse_fp32_param: bool | None = None
    cache_bytes: Bytes | None = None
    prefetch: Natural | None = None
    offload: Share | None = None


class LossScaleConfig(Section):
    main = "constant"
    constant: Positive | None = None
    initial: Positive | None = None
    growth_interval: Count | None = None
    hysteresis: Count | None = None
    minimum: Positive | None = None
    maximum: Positive | None = None


class TransportConfig(Section):
    main = "kind"
    kind: Literal["auto", "all_to_all", "all_gather", "ragged_all_to_all"] = "auto"
    margin: NonNegative | None = None
    parts: Count | None = None
