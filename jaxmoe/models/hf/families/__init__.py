"""What each Hugging Face model type means, in terms of `TransformerConfig`.

This file and `naming.py` are the only ones that know a model's name. `read` gives the options
that a family adds to the common ones, and `write` the settings. `write` need not check that the
options fit: export reads the result back and compares.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxmoe.errors import UsageError
from jaxmoe.models.config import Latent, TransformerConfig
from jaxmoe.routing import TopK

Settings = dict[str, Any]
SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Family:
    """One `model_type`. `defaults` are transformers' values for keys that a config leaves out.

    `obstacles` names what the settings can say, but transformers then refuses to load.
    """

    architecture: str
    read: Callable[[Settings], Settings]
    write: Callable[[TransformerConfig], Settings]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    obstacles: Callable[[TransformerConfig], list[str]] = lambda _: []


def _windows(s: Settings, window: int | None, slides: Callable[[int], bool]) -> Settings:
    layers = range(s["num_hidden_layers"])
    types = s.get("layer_types") or [SLIDING if window and slides(i) else FULL for i in layers]
    if len(types) != len(layers) or not set(types) <= ({SLIDING, FULL} if window else {FULL}):
        raise UsageError(
            f"layer_types={types!r:.200} is not supported with {len(layers)} layers and "
            f"a sliding_window of {window}."
        )
    return {"window": tuple(window if kind == SLIDING else None for kind in types)}


def _window(c: TransformerConfig) -> int | None:
    return next((kind.window for kind in c.layers if kind.window), None)


def _layer_types(c: TransformerConfig) -> Settings:
    types = [SLIDING if kind.window else FULL for kind in c.layers]
    return {"sliding_window": _window(c), "layer_types": types}


def _biases(s: Settings) -> Settings:
    return dict.fromkeys(("qkv_bias", "out_bias"), bool(s.get("attention_bias")))


def _expert_count(s: Settings) -> int:
    for key in ("n_routed_experts", "num_experts", "num_local_experts"):
        if s.get(key) is not None:
            return s[key]
    raise KeyError("num_local_experts (or num_experts)")


def _experts(s: Settings, *, renormalize: bool) -> Settings:
    router = TopK(s["num_experts_per_tok"], renormalize=bool(renormalize))
    return {"num_experts": _expert_count(s), "router": router}


def _top_k(c: TransformerConfig) -> TopK:
    assert isinstance(c.router, TopK)
    return c.router


def _write_experts(c: TransformerConfig, count: str, width: str = "intermediate_size") -> Settings:
    experts = max(kind.num_experts for kind in c.layers)
    return {count: experts, width: c.d_hidden, "num_experts_per_tok": _top_k(c).k}


def _llama_obstacles(c: TransformerConfig) -> list[str]:
    uneven = c.d_model % c.num_heads
    return [f"num_heads={c.num_heads}, which does not divide d_model"] if uneven else []


def _olmoe_obstacles(c: TransformerConfig) -> list[str]:
    # Its query and key norms take their width from the model's, not from head_dim.
    other = c.num_heads * c.head_size != c.d_model
    return [f"head_dim={c.head_size}, which is not d_model / num_heads"] if other else []


def _qwen_window(s: Settings) -> int | None:
    return s["sliding_window"] if s.get("use_sliding_window") else None


def _read_qwen(s: Settings) -> Settings:
    return _windows(s, _qwen_window(s), lambda i: i >= s["max_window_layers"])


def _write_qwen(c: TransformerConfig) -> Settings:
    return _layer_types(c) | {"use_sliding_window": _window(c) is not None}


def _read_qwen_moe(s: Settings) -> Settings:
    dense, step = set(s.get("mlp_only_layers") or ()), s.get("decoder_sparse_step", 1)
    counts = (
        0 if i in dense or (i + 1) % step else _expert_count(s)
        for i in range(s["num_hidden_layers"])
    )
    return _experts(s, renormalize=s.get("norm_topk_prob", False)) | {
        "num_experts": tuple(counts),
        "d_hidden": s["moe_intermediate_size"],
        "dense_hidden": s["intermediate_size"],
    }


def _write_qwen_moe(c: TransformerConfig) -> Settings:
    return _write_experts(c, "num_experts", "moe_intermediate_size") | {
        "norm_topk_prob": _top_k(c).renormalize,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [i for i, kind in enumerate(c.layers) if not kind.num_experts],
        "use_sliding_window": _window(c) is not None,
        "sliding_window": _window(c),
    }


def _read_qwen2_moe(s: Settings) -> Settings:
    shared = s["shared_expert_intermediate_size"] or None
    return (
        _read_qwen_moe(s)
        | _windows(s, _qwen_window(s), lambda i: i % 2 == 0 and i < s["max_window_layers"])
        | {"qkv_bias": s["qkv_bias"], "shared_hidden": shared, "shared_gate": bool(shared)}
    )


def _read_granite(s: Settings) -> Settings:
    scales = {
        "attention_scale": s.get("attention_multiplier", 1.0),
        "embed_scale": s.get("embedding_multiplier", 1.0),
        "branch_scale": s.get("residual_multiplier", 1.0),
        "logit_scale": 1 / s.get("logits_scaling", 1.0),
    }
    return _experts(s, renormalize=True) | _biases(s) | scales


def _write_granite(c: TransformerConfig) -> Settings:
    return _write_experts(c, "num_local_experts") | {
        "attention_bias": c.qkv_bias,
        "attention_multiplier": c.score_scale,
        "embedding_multiplier": c.embed_scale,
        "residual_multiplier": c.branch_scale,
        "logits_scaling": 1 / c.logit_scale,
    }


def _read_gpt_oss(s: Settings) -> Settings:
    for key, only in (("swiglu_alpha", 1.702), ("swiglu_limit", 7.0)):
        if s.get(key, only) != only:
            raise UsageError(f"{key}={s[key]!r:.60} is not supported, only {only}.")
    return (
        _experts(s, renormalize=True)
        | _biases(s)
        | _windows(s, s["sliding_window"], lambda i: i % 2 == 0)
        | {"activation": "clamped_swiglu", "mlp_bias": True, "router_bias": True, "sinks": True}
    )


def _read_deepseek(s: Settings) -> Settings:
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
    return _biases(s) | {
        "router": router,
        "num_experts": tuple(0 if i < dense else _expert_count(s) for i in layers),
        "d_hidden": s["moe_intermediate_size"],
        "dense_hidden": s["intermediate_size"],
        "shared_hidden": s["moe_intermediate_size"] * s["n_shared_experts"] or None,
        "head_dim": s["qk_nope_head_dim"] + rope_dim,
        "latent": Latent(s["kv_lora_rank"], rope_dim, s["v_head_dim"], s["q_lora_rank"]),
    }


def _write_deepseek(c: TransformerConfig) -> Settings:
    router, latent = _top_k(c), c.latent or Latent(c.d_model, c.head_size, c.head_size)
    return _write_experts(c, "n_routed_experts", "moe_intermediate_size") | {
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


_QWEN = {"sliding_window": 4096, "max_window_layers": 28, "max_position_embeddings": 32768}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_AUX = {"router_aux_loss_coef": 0.001}

# Export takes the first family that fits, so the plainer ones come first.
FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        lambda s: _biases(s) | {"mlp_bias": bool(s.get("mlp_bias"))},
        lambda c: {"attention_bias": c.qkv_bias, "mlp_bias": c.mlp_bias},
        obstacles=_llama_obstacles,
    ),
    "mistral": Family(
        "MistralForCausalLM",
        lambda s: _windows(s, s["sliding_window"], lambda _: True),
        lambda c: {"sliding_window": _window(c)},
        _MISTRAL | {"sliding_window": 4096},
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        lambda s: _read_qwen(s) | {"qkv_bias": True},
        _write_qwen,
        _QWEN | {"num_key_value_heads": 32},
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        lambda s: _read_qwen(s) | _biases(s) | {"qk_norm": "head"},
        lambda c: _write_qwen(c) | {"attention_bias": c.qkv_bias},
        _QWEN | {"num_key_value_heads": 32, "head_dim": 128},
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        lambda s: _experts(s, renormalize=True) | {"window": s.get("sliding_window")},
        lambda c: _write_experts(c, "num_local_experts") | {"sliding_window": _window(c)},
        _MISTRAL | _AUX | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        lambda s: _read_qwen_moe(s) | _biases(s) | {"qk_norm": "head", "window": _qwen_window(s)},
        lambda c: _write_qwen_moe(c) | {"attention_bias": c.qkv_bias},
        _QWEN | _AUX | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
    ),
    "olmoe": Family(
        "OlmoeForCausalLM",
        lambda s: (
            _experts(s, renormalize=s.get("norm_topk_prob", False))
            | _biases(s)
            | {"qk_norm": "projection", "clip_qkv": s.get("clip_qkv")}
        ),
        lambda c: (
            _write_experts(c, "num_experts")
            | {"norm_topk_prob": _top_k(c).renormalize}
            | {"attention_bias": c.qkv_bias, "clip_qkv": c.clip_qkv and float(c.clip_qkv)}
        ),
        {
            "rms_norm_eps": 1e-5,
            "pad_token_id": 1,
            "num_experts_per_tok": 8,
            "router_aux_loss_coef": 0.01,
            "max_position_embeddings": 4096,
        },
        _olmoe_obstacles,
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM", _read_granite, _write_granite, _AUX | {"num_experts_per_tok": 2}
    ),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        _read_qwen2_moe,
        lambda c: (
            _write_qwen_moe(c)
            | _layer_types(c)
            | {"qkv_bias": c.qkv_bias, "shared_expert_intermediate_size": c.shared_hidden or 0}
        ),
        _QWEN | _AUX | {"num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": True},
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        _read_gpt_oss,
        lambda c: (
            _write_experts(c, "num_local_experts")
            | _layer_types(c)
            # transformers builds the sliding mask even if no layer uses it.
            | {"attention_bias": c.qkv_bias, "sliding_window": _window(c) or 128}
        ),
        {
            **_AUX,
            "head_dim": 64,
            "num_key_value_heads": 8,
            "num_experts_per_tok": 4,
            "sliding_window": 128,
            "attention_bias": True,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150_000.0,
            "default_rope": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
            "max_position_embeddings": 131072,
        },
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        _read_deepseek,
        _write_deepseek,
        {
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
    ),
}
