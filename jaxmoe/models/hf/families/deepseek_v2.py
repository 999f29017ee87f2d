"""DeepSeek-V2 and V2-Lite. Other families reuse their latent attention and shared experts."""

from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families.common import (
    expert_count,
    read_biases,
    top_k,
    uneven_heads,
    write_experts,
)
from jaxmoe.models.hf.families.family import Family, Names, Settings
from jaxmoe.models.sizes import Latent
from jaxmoe.routing import TopK

NAMES = Names(shared="shared_experts", always_shared="plain")
_GREEDY, _GROUPED = "greedy", "group_limited_greedy"


def read_latent(s: Settings) -> Settings:
    """Read the options of multi-head latent attention."""
    rope_dim = s["qk_rope_head_dim"]
    return read_biases(s) | {
        "head_dim": s["qk_nope_head_dim"] + rope_dim,
        "latent": Latent(s["kv_lora_rank"], rope_dim, s["v_head_dim"], s["q_lora_rank"]),
    }


def write_latent(c: TransformerConfig) -> Settings:
    """Write the settings of multi-head latent attention."""
    latent = c.latent or Latent(c.d_model, c.head_size, c.head_size)
    return {
        "attention_bias": c.qkv_bias,
        "q_lora_rank": latent.q_rank,
        "kv_lora_rank": latent.kv_rank,
        "head_dim": latent.rope_dim,
        "qk_rope_head_dim": latent.rope_dim,
        "qk_nope_head_dim": c.head_size - latent.rope_dim,
        "v_head_dim": latent.v_dim,
        "rope_interleave": c.rope.interleaved,
    }


def read_moe(s: Settings) -> Settings:
    """Read the routed experts, shared experts and leading dense layers, but not the router."""
    layers, dense = range(s["num_hidden_layers"]), s["first_k_dense_replace"]
    return {
        "num_experts": tuple(0 if i < dense else expert_count(s) for i in layers),
        "d_hidden": s["moe_intermediate_size"],
        "dense_hidden": s["intermediate_size"],
        "shared_hidden": s["moe_intermediate_size"] * s["n_shared_experts"] or None,
    }


def write_moe(c: TransformerConfig) -> Settings:
    """Write the settings that `read_moe` reads, and the router's groups and scale."""
    router = top_k(c)
    return write_experts(c, "n_routed_experts", "moe_intermediate_size") | {
        "first_k_dense_replace": sum(not kind.num_experts for kind in c.layers),
        "n_shared_experts": (c.shared_hidden or 0) // c.d_hidden,
        "n_group": router.groups or 1,
        "topk_group": router.top_groups or 1,
        "norm_topk_prob": router.renormalize,
        "routed_scaling_factor": float(router.scale),
    }


def _read(s: Settings) -> Settings:
    groups = {"groups": s["n_group"], "top_groups": s["topk_group"], "group_top": 1}
    router = TopK(
        s["num_experts_per_tok"],
        renormalize=False,
        scale=s["routed_scaling_factor"],
        **(groups if s["topk_method"] == _GROUPED else {}),
    )
    return read_latent(s) | read_moe(s) | {"router": router}


def _write(c: TransformerConfig) -> Settings:
    method = _GROUPED if top_k(c).groups else _GREEDY
    return write_latent(c) | write_moe(c) | {"topk_method": method}


FAMILY = Family(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    _read,
    _write,
    defaults={
        "num_experts_per_tok": None,
        "n_shared_experts": 2,
        "n_group": None,
        "topk_group": None,
        "topk_method": _GREEDY,
        "routed_scaling_factor": 1.0,
        "first_k_dense_replace": 0,
        "rope_interleave": True,
    },
    only={
        "scoring_func": ("softmax",),
        "topk_method": (_GREEDY, _GROUPED),
        "norm_topk_prob": (False, None),  # which DeepSeek's code obeys, and transformers does not
        "mlp_bias": (False,),
        "rope_interleave": (True,),
    },
    obstacles=uneven_heads,
    names=NAMES,
    constants={"scoring_func": "softmax", "moe_layer_freq": 1},
)
