"""GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts, and grouped-query attention with partial RoPE."""

from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families.deepseek_v2 import NAMES, write_moe
from jaxmoe.models.hf.families.deepseek_v3 import ROUTER, read_sigmoid_moe
from jaxmoe.models.hf.families.family import Family, Prediction, Settings


def _read(s: Settings) -> Settings:
    return read_sigmoid_moe(s) | {
        "qkv_bias": bool(s.get("attention_bias")),
        "qk_norm": "head" if s.get("use_qk_norm") else None,
    }


def _write(c: TransformerConfig) -> Settings:
    return write_moe(c) | {
        "attention_bias": c.qkv_bias,
        "use_qk_norm": c.qk_norm is not None,
        "partial_rotary_factor": float(c.rope.fraction),
    }


FAMILY = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    _read,
    _write,
    defaults={
        **ROUTER,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 1.0,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 131072,
    },
    names=NAMES,
    prediction=Prediction(),
)
