"""DeepSeek-V3 and R1: latent attention, and a sigmoid router with a selection bias."""

from jaxmoe.models.config import Latent, TransformerConfig
from jaxmoe.models.hf.families.common import (
    expert_count,
    read_biases,
    top_k,
    write_experts,
)
from jaxmoe.models.hf.families.family import Family, Names, Settings
from jaxmoe.routing import TopK


def read_deepseek(s: Settings) -> Settings:
    """Latent attention, and a sigmoid router with groups."""
    groups = {"groups": s["n_group"], "top_groups": s["topk_group"], "group_top": 2}
    router = TopK(
        s["num_experts_per_tok"],
        score="sigmoid",
        renormalize=bool(s["norm_topk_prob"]),
        scale=s["routed_scaling_factor"],
        bias_rate=0.0,
        **(groups if s["n_group"] not in (None, 1) else {}),
    )
    layers, dense = range(s["num_hidden_layers"]), s["first_k_dense_replace"]
    rope_dim = s["qk_rope_head_dim"]
    return read_biases(s) | {
        "router": router,
        "num_experts": tuple(0 if i < dense else expert_count(s) for i in layers),
        "d_hidden": s["moe_intermediate_size"],
        "dense_hidden": s["intermediate_size"],
        "shared_hidden": s["moe_intermediate_size"] * s["n_shared_experts"] or None,
        "head_dim": s["qk_nope_head_dim"] + rope_dim,
        "latent": Latent(s["kv_lora_rank"], rope_dim, s["v_head_dim"], s["q_lora_rank"]),
    }


def write_deepseek(c: TransformerConfig) -> Settings:
    """The reverse of `read_deepseek`."""
    router, latent = top_k(c), c.latent or Latent(c.d_model, c.head_size, c.head_size)
    return write_experts(c, "n_routed_experts", "moe_intermediate_size") | {
        "attention_bias": c.qkv_bias,
        "first_k_dense_replace": sum(not kind.num_experts for kind in c.layers),
        "n_shared_experts": (c.shared_hidden or 0) // c.d_hidden,
        "n_group": router.groups or 1,
        "topk_group": router.top_groups or 1,
        "norm_topk_prob": router.renormalize,
        "routed_scaling_factor": float(router.scale),
        "q_lora_rank": latent.q_rank,
        "kv_lora_rank": latent.kv_rank,
        "head_dim": latent.rope_dim,
        "qk_rope_head_dim": latent.rope_dim,
        "qk_nope_head_dim": c.head_size - latent.rope_dim,
        "v_head_dim": latent.v_dim,
        "rope_interleave": c.rope.interleaved,
        "num_nextn_predict_layers": 0,
    }


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    read_deepseek,
    write_deepseek,
    defaults={
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "rope_interleave": True,
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 4096,
    },
    names=Names(shared="shared_experts", always_shared="plain"),
)
