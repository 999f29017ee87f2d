"""Llama, and the many dense models that share its architecture."""

from jaxmoe.models.hf.families.common import read_biases, uneven_heads
from jaxmoe.models.hf.families.family import Family

FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    read=lambda s: read_biases(s) | {"mlp_bias": bool(s.get("mlp_bias"))},
    write=lambda c: {"attention_bias": c.qkv_bias, "mlp_bias": c.mlp_bias},
    obstacles=uneven_heads,
)
