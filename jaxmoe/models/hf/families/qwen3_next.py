"""Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the rest."""

from typing import Any

from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families.common import (
    AUX_LOSS,
    FULL,
    LINEAR,
    layer_types,
    read_biases,
    read_experts,
    recurrent_names,
    top_k,
    write_experts,
)
from jaxmoe.models.hf.families.family import Family, Multimodal, Names, Prediction, Settings
from jaxmoe.models.hf.families.qwen2_moe import read_qwen_moe
from jaxmoe.models.sizes import DeltaNet

_SIZES = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_size": "linear_conv_kernel_dim",
}
HYBRID_DEFAULTS = AUX_LOSS | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
DELTA_NET_NAMES = recurrent_names("linear_attn")
PREDICTION = Prediction(
    setting=None,
    prefix="mtp.",
    layer="layers.0.",
    parts={
        "embed_norm": "pre_fc_norm_embedding",
        "hidden_norm": "pre_fc_norm_hidden",
        "join": "fc",
        "out_norm": "norm",
    },
    copies=(),
)


def read_hybrid(s: Settings, *, fused: bool, gate: Any = "silu") -> Settings:
    """Read what Qwen3-Next and Qwen3.5 share: both kinds of attention, norms, shared expert."""
    layers, interval = range(s["num_hidden_layers"]), s["full_attention_interval"]
    types = s.get("layer_types") or [LINEAR if (i + 1) % interval else FULL for i in layers]
    types = layer_types(types, (LINEAR, FULL), len(layers))
    sizes = {ours: s[theirs] for ours, theirs in _SIZES.items()}
    shared = s["shared_expert_intermediate_size"] or None
    return read_biases(s) | {
        "linear_attention": tuple(kind == LINEAR for kind in types),
        "delta_net": DeltaNet(**sizes, fused=fused, gate=gate) if LINEAR in types else None,
        "attention_gate": True,
        "qk_norm": "head",
        "zero_centred_norm": True,
        "shared_hidden": shared,
        "shared_gate": bool(shared),
    }


def write_hybrid(c: TransformerConfig) -> Settings:
    """Write the settings that `read_hybrid` reads, and the experts."""
    sizes = {
        theirs: getattr(c.delta_net, ours) if c.delta_net else HYBRID_DEFAULTS[theirs]
        for ours, theirs in _SIZES.items()
    }
    full = [i for i, kind in enumerate(c.layers) if not kind.linear]
    return {
        **write_experts(c, "num_experts", "moe_intermediate_size"),
        # llama.cpp and SGLang read this, and not layer_types.
        "full_attention_interval": min(full, default=c.num_layers) + 1,
        **sizes,
        "layer_types": [LINEAR if kind.linear else FULL for kind in c.layers],
        "attention_bias": c.qkv_bias,
        "partial_rotary_factor": c.rope.fraction,
        "shared_expert_intermediate_size": c.shared_hidden or 0,
    }


def _write(c: TransformerConfig) -> Settings:
    return write_hybrid(c) | {
        "norm_topk_prob": top_k(c).renormalize,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [i for i, kind in enumerate(c.layers) if not kind.num_experts],
    }


_PROJECTIONS = {
    "attention/qkvz/kernel": "linear_attn.in_proj_qkvz.weight",
    "attention/beta_step/kernel": "linear_attn.in_proj_ba.weight",
}
FAMILY = Family(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    read=lambda s: read_qwen_moe(s) | read_hybrid(s, fused=True),
    write=_write,
    defaults=HYBRID_DEFAULTS | {"num_experts_per_tok": 10, "norm_topk_prob": True},
    names=Names(always_shared="gated", others=DELTA_NET_NAMES | _PROJECTIONS),
    prediction=PREDICTION,
)


# The text model of Qwen3.5's MoE releases: Qwen3-Next with unfused DeltaNet projections.
UNFUSED = {
    "attention/qkv/kernel": "linear_attn.in_proj_qkv.weight",
    "attention/z/kernel": "linear_attn.in_proj_z.weight",
    "attention/beta/kernel": "linear_attn.in_proj_b.weight",
    "attention/step/kernel": "linear_attn.in_proj_a.weight",
}


def _read_3_5(s: Settings) -> Settings:
    # `mrope_section` shares RoPE's frequencies among time, height and width. In text, all three
    # are the token's position, which leaves plain RoPE.
    experts = read_experts(s, renormalize=True) | {"d_hidden": s["moe_intermediate_size"]}
    return experts | read_hybrid(s, fused=False)


QWEN3_5_MOE = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    read=_read_3_5,
    write=write_hybrid,
    defaults=HYBRID_DEFAULTS | {"num_experts_per_tok": 8, "intermediate_size": None},
    only={"attn_output_gate": (True,)},
    names=Names(always_shared="gated", others=DELTA_NET_NAMES | UNFUSED),
    prediction=PREDICTION,
    multimodal=Multimodal(
        "qwen3_5_moe", "model.language_model.", {"the vision tower": "model.visual."}
    ),
)
