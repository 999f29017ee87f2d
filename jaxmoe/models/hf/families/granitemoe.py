"""Granite MoE: multipliers on the embedding, attention scores, residual branches and logits."""

from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families.common import AUX_LOSS, read_biases, read_experts, write_experts
from jaxmoe.models.hf.families.family import Family, Names, Settings


def read_scales(s: Settings) -> Settings:
    """Read the multipliers, and attention's biases."""
    return read_biases(s) | {
        "attention_scale": s.get("attention_multiplier", 1.0),
        "embed_scale": s.get("embedding_multiplier", 1.0),
        "branch_scale": s.get("residual_multiplier", 1.0),
        "logit_scale": 1 / s.get("logits_scaling", 1.0),
    }


def write_granite(c: TransformerConfig) -> Settings:
    """Write the settings that `read_scales` reads, and the experts."""
    return write_experts(c, "num_local_experts") | {
        "attention_bias": c.qkv_bias,
        "attention_multiplier": c.score_scale,
        "embedding_multiplier": c.embed_scale,
        "residual_multiplier": c.branch_scale,
        "logits_scaling": 1 / c.logit_scale,
    }


FAMILY = Family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    lambda s: read_experts(s, renormalize=True) | read_scales(s),
    write_granite,
    defaults=AUX_LOSS | {"num_experts_per_tok": 2},
    names=Names(
        block="block_sparse_moe",
        router="router.layer",
        each=None,
        gate_up="input_linear.weight",
        down="output_linear.weight",
    ),
    fused_names=Names(block="block_sparse_moe", router="router", each=None),
)
