"""DeepSeek-V3, R1, Kimi K2 and K2.5: DeepSeek-V2 with a sigmoid router and a selection bias."""

import dataclasses

from jaxmoe.models.hf.families.deepseek_v2 import (
    NAMES,
    read_latent,
    read_moe,
    write_latent,
    write_moe,
)
from jaxmoe.models.hf.families.family import Family, Multimodal, Prediction, Settings
from jaxmoe.routing import TopK

ROUTER = {"n_shared_experts": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
CONSTANTS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def read_sigmoid_moe(s: Settings) -> Settings:
    """Read DeepSeek-V2's experts and DeepSeek-V3's sigmoid router."""
    return read_moe(s) | {"router": read_sigmoid_router(s)}


def read_sigmoid_router(s: Settings) -> TopK:
    """Read a router with sigmoid scores, a selection bias and groups."""
    groups = {"groups": s["n_group"], "top_groups": s["topk_group"], "group_top": 2}
    return TopK(
        s["num_experts_per_tok"],
        score="sigmoid",
        renormalize=bool(s["norm_topk_prob"]),
        scale=s["routed_scaling_factor"],
        bias_rate=0.0,
        **(groups if s["n_group"] not in (None, 1) else {}),
    )


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    read=lambda s: read_latent(s) | read_sigmoid_moe(s),
    write=lambda c: write_latent(c) | write_moe(c),
    defaults={
        **ROUTER,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "rope_interleave": True,
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 4096,
    },
    names=NAMES,
    prediction=Prediction(),
    constants=CONSTANTS,
    multimodal=Multimodal(
        "kimi_k25",
        "language_model.model.",
        {"the vision tower": "vision_tower.", "its projector": "mm_projector."},
        head="language_model.lm_head.",
    ),
)
# Only the release's own code knows this model type, so transformers needs it as deepseek_v3.
KIMI_K2 = dataclasses.replace(
    FAMILY, model_type="kimi_k2", exported_as="deepseek_v3", multimodal=None
)
