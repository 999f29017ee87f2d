"""Llama, and the many dense models that share its architecture."""

from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families.common import (
    read_biases,
)
from jaxmoe.models.hf.families.family import Family


def _obstacles(c: TransformerConfig) -> list[str]:
    uneven = c.d_model % c.num_heads
    return [f"num_heads={c.num_heads}, which does not divide d_model"] if uneven else []


FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    read=lambda s: read_biases(s) | {"mlp_bias": bool(s.get("mlp_bias"))},
    write=lambda c: {"attention_bias": c.qkv_bias, "mlp_bias": c.mlp_bias},
    obstacles=_obstacles,
)
