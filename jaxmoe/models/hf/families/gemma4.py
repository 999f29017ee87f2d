"""The text model of Gemma 4's 26B-A4B and 31B releases."""

from jaxmoe.errors import UsageError
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families.common import (
    FULL,
    SLIDING,
    expert_count,
    has_experts,
    layer_types,
    read_biases,
    top_k,
    write_windows,
)
from jaxmoe.models.hf.families.family import Family, Multimodal, Names, Settings
from jaxmoe.models.rope import Rope
from jaxmoe.models.sizes import GlobalAttention
from jaxmoe.routing import TopK

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def _read(s: Settings) -> Settings:
    count = s["num_hidden_layers"]
    types = s.get("layer_types") or [SLIDING if (i + 1) % 6 else FULL for i in range(count)]
    # transformers makes the last layer's attention global, whatever its type.
    types = [*layer_types(types, (SLIDING, FULL), count)[:-1], FULL]
    wide, ropes = s | _global_heads(s, types), _ROPES | (s.get("rope_parameters") or {})
    options = read_biases(s) | {
        "window": tuple(s["sliding_window"] if kind == SLIDING else None for kind in types),
        "rope": _read_rope(ropes[SLIDING]),
        "global_attention": GlobalAttention(
            wide["head_dim"],
            wide["num_key_value_heads"],
            _read_rope(ropes[FULL]),
            keys_as_values=bool(s.get("attention_k_eq_v")),
        ),
        "qk_norm": "head",
        "value_norm": True,
        "attention_scale": 1.0,
        "activation": "geglu",
        "dense_hidden": s["intermediate_size"],
        "sandwich_norm": True,
        "layer_scales": True,
        "embed_scale": s["hidden_size"] ** 0.5,
        "logit_cap": s.get("final_logit_softcapping"),
    }
    if not s.get("enable_moe_block"):
        return options
    return options | {
        "num_experts": expert_count(s),
        "router": TopK(s["top_k_experts"]),
        "d_hidden": s["moe_intermediate_size"],
        "parallel_mlp": True,
        "expert_scales": True,
    }


def _global_heads(s: Settings, types: list[str]) -> Settings:
    """Read the global layers' own settings, from two keys or from transformers' table by layer."""
    if "per_layer_config" not in s:
        count = s.get("attention_k_eq_v") and s.get("num_global_key_value_heads")
        return {"head_dim": s["global_head_dim"]} | (
            {"num_key_value_heads": count} if count else {}
        )
    table = {int(layer): own for layer, own in (s["per_layer_config"] or {}).items() if own}
    heads = table.get(len(types) - 1, {})
    alike = {layer: heads for layer, kind in enumerate(types) if kind == FULL and heads}
    if table != alike or heads.keys() - {"head_dim", "num_key_value_heads"}:
        raise UsageError(
            f"per_layer_config={table!r:.200} is not supported. It may only give all layers of "
            f"{FULL} one head_dim and num_key_value_heads."
        )
    return heads


def _read_rope(p: Settings) -> Rope:
    kind, factor = p["rope_type"], p.get("factor", 1.0)
    if kind == "default":
        return Rope(p["rope_theta"])
    if kind != "proportional":
        raise UsageError(f"rope_type={kind!r:.60} is not supported, only default or proportional.")
    scaling, fraction = "linear" if factor != 1 else None, p.get("partial_rotary_factor", 1.0)
    return Rope(p["rope_theta"], scaling, factor, fraction=fraction, proportional=True)  # type: ignore[arg-type]


def _write_rope(rope: Rope) -> Settings:
    plain = {"rope_type": "default", "rope_theta": float(rope.theta)}
    if not rope.proportional:
        return plain
    factor = {"factor": float(rope.factor)} if rope.scaling else {}
    return plain | factor | {"rope_type": "proportional", "partial_rotary_factor": rope.fraction}


def _write(c: TransformerConfig) -> Settings:
    wide, sparse, windows = c.for_attention(None), has_experts(c), write_windows(c)
    experts = {
        "num_experts": max(kind.num_experts for kind in c.layers),
        "top_k_experts": top_k(c).k,
        "moe_intermediate_size": c.d_hidden,
    }
    return {
        # vLLM takes any number of experts, even 0, to mean an MoE.
        **(experts if sparse else dict.fromkeys(experts)),
        **windows,
        "sliding_window": windows["sliding_window"] or 512,
        "enable_moe_block": sparse,
        "global_head_dim": wide.head_size,
        "num_global_key_value_heads": wide.kv_heads,
        "attention_k_eq_v": wide.keys_as_values,
        "attention_bias": c.qkv_bias,
        "rope_parameters": {SLIDING: _write_rope(c.rope), FULL: _write_rope(wide.rope)},
        "final_logit_softcapping": c.logit_cap and float(c.logit_cap),
        "hidden_size_per_layer_input": 0,
    }


FAMILY = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    _read,
    _write,
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "hidden_size_per_layer_input": 256,
        "num_experts_per_tok": None,
    },
    only={
        "hidden_act": None,
        "per_layer_config": None,
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (None, "vision"),
        # The E2B and E4B releases have these.
        "hidden_size_per_layer_input": (0, None),
        "num_kv_shared_layers": (0,),
    },
    respell=lambda s: {"num_experts_per_tok": s.get("top_k_experts")},
    names=Names(
        block="",
        router="router.proj",
        each=None,
        modules={
            "attention_norm/after": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_norm/after": "post_feedforward_layernorm",
            "parallel/moe_norm": "pre_feedforward_layernorm_2",
            "parallel/after_mlp": "post_feedforward_layernorm_1",
            "parallel/after_moe": "post_feedforward_layernorm_2",
        },
        others={
            "parallel/router_norm/scale": "router.scale",
            "moe/gains": "router.per_expert_scale",
            "output_scale": "layer_scalar",
        },
    ),
    multimodal=Multimodal(
        "gemma4",
        "model.language_model.",
        {
            "the vision tower": "model.vision_tower.",
            "its projector": "model.embed_vision.",
            "the audio tower": "model.audio_tower.",
            "the audio's projector": "model.embed_audio.",
        },
        loaded_whole=True,
    ),
    also_dense=True,
)
