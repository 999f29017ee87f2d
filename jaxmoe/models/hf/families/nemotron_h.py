"""Nemotron 3 and Nemotron-H: each layer is one of Mamba-2, attention, an MoE and an MLP."""

from dataclasses import replace

from jaxmoe.errors import UsageError
from jaxmoe.models.config import LayerKind, TransformerConfig
from jaxmoe.models.hf.families.common import (
    FULL,
    LINEAR,
    expert_count,
    layer_types,
    mamba_names,
    read_step_limits,
    top_k,
    write_experts,
    write_step_limits,
)
from jaxmoe.models.hf.families.deepseek_v3 import read_sigmoid_router
from jaxmoe.models.hf.families.family import Family, Names, Prediction, Settings
from jaxmoe.models.rope import Rope
from jaxmoe.models.sizes import Mamba

_TYPES = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}
_SIZES = {
    "heads": "mamba_num_heads",
    "head_dim": "mamba_head_dim",
    "state_dim": "ssm_state_size",
    "groups": "n_groups",
    "conv_size": "conv_kernel",
    "conv_bias": "use_conv_bias",
    "bias": "use_bias",
}
_OLD_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


def _respell(s: Settings) -> Settings:
    if not (types := s.get("layer_types") or s.get("layers_block_type")):
        if not set(pattern := s["hybrid_override_pattern"]) <= set(_TYPES):
            raise UsageError(f"hybrid_override_pattern={pattern!r:.200} may have only M * E and -.")
        types = [_TYPES[letter] for letter in pattern]
    return {new: s[old] for old, new in _OLD_KEYS.items() if old in s} | {
        "layer_types": types,
        "num_hidden_layers": len(types),  # transformers ignores the setting of that name
        "rms_norm_eps": s["layer_norm_epsilon"],
    }


def _read(s: Settings) -> Settings:
    types = layer_types(s["layer_types"], _TYPES.values(), s["num_hidden_layers"])
    options = {
        "branches": tuple("mixer" if kind in (LINEAR, FULL) else "feed_forward" for kind in types),
        "linear_attention": tuple(kind == LINEAR for kind in types),
        "rope": Rope(fraction=0.0),
        "activation": s["mlp_hidden_act"],
        "dense_hidden": s["intermediate_size"],
        "pad_id": None,
    }
    if LINEAR in types:
        sizes = {ours: s[theirs] for ours, theirs in _SIZES.items()}
        options["mamba"] = Mamba(**sizes, step_limits=read_step_limits(s))
    if "moe" not in types:
        return options
    return options | {
        "num_experts": tuple(expert_count(s) if kind == "moe" else 0 for kind in types),
        "router": read_sigmoid_router(s),
        "d_hidden": s["moe_intermediate_size"],
        "shared_hidden": s["moe_shared_expert_intermediate_size"],
        "expert_latent": s.get("moe_latent_size"),
    }


def _letter(kind: LayerKind) -> str:
    if kind.mixer:
        return "M" if kind.linear else "*"
    return "E" if kind.num_experts else "-"


def _write(c: TransformerConfig) -> Settings:
    router = top_k(c)
    return {
        **write_experts(c, "n_routed_experts", "moe_intermediate_size"),
        **{theirs: getattr(c.mamba, ours) for ours, theirs in _SIZES.items() if c.mamba},
        **write_step_limits(c),
        "hybrid_override_pattern": "".join(map(_letter, c.layers)),
        "layer_norm_epsilon": float(c.norm_eps),
        "mlp_hidden_act": c.activation,
        "moe_shared_expert_intermediate_size": c.shared_hidden or 0,
        "moe_latent_size": c.expert_latent,
        "norm_topk_prob": router.renormalize,
        "routed_scaling_factor": float(router.scale),
        "n_group": router.groups or 1,
        "topk_group": router.top_groups or 1,
    }


def _modules(root: str) -> dict[str, str]:
    return {
        "embed": f"{root}.embeddings",
        "norm": f"{root}.norm_f",
        **dict.fromkeys(("attention_norm", "mlp_norm"), "norm"),
        **{f"attention/{name}": f"mixer.{name[0]}_proj" for name in ("q", "k", "v", "out")},
        "mlp": "mixer",
        "moe/latent_in": "mixer.fc1_latent_proj",
        "moe/latent_out": "mixer.fc2_latent_proj",
    }


_NAMES = Names(
    block="mixer",
    shared="shared_experts",
    gate_up="experts.up_proj",
    gated=False,
    root="backbone",
    modules=_modules("backbone"),
    others=mamba_names("mixer"),
)
FAMILY = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    _read,
    _write,
    defaults={
        "hybrid_override_pattern": "ME*-",
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mlp_hidden_act": "relu2",
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    },
    # transformers passes over the last five, and servers do not.
    only={
        **dict.fromkeys(("layers_block_type", "time_step_limit", *_OLD_KEYS)),
        "mlp_hidden_act": ("relu2", "relu", "gelu"),
        "mamba_hidden_act": ("silu", "swish"),
        "mlp_bias": (False,),
        "attention_bias": (False,),
        "sliding_window": (None,),
        "n_shared_experts": (1,),
        "tie_word_embeddings": (False,),
    },
    respell=_respell,
    names=_NAMES,
    fused_names=replace(_NAMES, each=None, root="model", modules=_modules("model")),
    prediction=Prediction(prefix="mtp.", layer="layers.1.", parts={}, copies=(), loadable=False),
    also_dense=True,
)
