"""Qwen3's MoE models: no shared expert, and a norm on each head's queries and keys."""

from jaxmoe.models.hf.families.common import AUX, read_biases
from jaxmoe.models.hf.families.family import Family, Settings
from jaxmoe.models.hf.families.qwen2 import QWEN, qwen_window
from jaxmoe.models.hf.families.qwen2_moe import read_qwen_moe, write_qwen_moe


def _read(s: Settings) -> Settings:
    return read_qwen_moe(s) | read_biases(s) | {"qk_norm": "head", "window": qwen_window(s)}


FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    read=_read,
    write=lambda c: write_qwen_moe(c) | {"attention_bias": c.qkv_bias},
    defaults=QWEN | AUX | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
)
