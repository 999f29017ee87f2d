"""Qwen3's dense models: a norm on each head's queries and keys."""

from jaxmoe.models.hf.families.common import read_biases
from jaxmoe.models.hf.families.family import Family
from jaxmoe.models.hf.families.qwen2 import QWEN, read_qwen, write_qwen

FAMILY = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    read=lambda s: read_qwen(s) | read_biases(s) | {"qk_norm": "head"},
    write=lambda c: write_qwen(c) | {"attention_bias": c.qkv_bias},
    defaults=QWEN | {"num_key_value_heads": 32, "head_dim": 128},
)
