"""Translate between the settings in a config.json and a `TransformerConfig`."""

import dataclasses
import math
import warnings
from typing import Any

from jaxmoe.errors import UsageError, either
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.families import FAMILIES, Settings
from jaxmoe.models.rope import Rope
from jaxmoe.routing import TopK

_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "max_position_embeddings": 2048}
# These do not describe the network, so they follow a model into another family.
_CARRIED = ("bos_token_id", "eos_token_id", "max_position_embeddings")
# These point at files that an export does not have.
_STALE = ("auto_map", "transformers_weights", "_name_or_path")


def with_defaults(settings: Settings) -> Settings:
    """`settings`, with what transformers assumes for the keys left out."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UsageError(f"model_type={kind!r} is not supported, only {either(sorted(FAMILIES))}.")
    return {**_DEFAULTS, **FAMILIES[kind].defaults, **settings}


def to_config(settings: Settings) -> TransformerConfig:
    """The transformer that computes what transformers computes with these settings."""
    s = with_defaults(settings)
    try:
        _refuse_unsupported(s)
        pad = s.get("pad_token_id")
        options = {
            "vocab_size": s["vocab_size"],
            "d_model": s["hidden_size"],
            "num_layers": s["num_hidden_layers"],
            "num_heads": s["num_attention_heads"],
            "num_kv_heads": s.get("num_key_value_heads"),
            "head_dim": s.get("head_dim"),
            "d_hidden": s["intermediate_size"],
            "num_experts": 0,
            "norm_eps": s["rms_norm_eps"],
            "tie_embeddings": bool(s.get("tie_word_embeddings")),
            "pad_id": pad + s["vocab_size"] if pad is not None and pad < 0 else pad,
        } | FAMILIES[s["model_type"]].read(s)
        return TransformerConfig(**options | _read_rope(s, options))
    except KeyError as error:
        raise UsageError(f"The setting {error.args[0]} is missing.") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise UsageError(f"A setting has an impossible value ({error}).") from None


def to_settings(config: TransformerConfig, original: Settings) -> Settings:
    """Settings under which transformers computes `config`: the `original` ones if they still fit.

    Raises `UsageError`, naming the options in the way, if no family can express it.
    """
    sparse = any(kind.num_experts for kind in config.layers)
    if sparse and not isinstance(config.router, TopK):
        raise UsageError(f"No Hugging Face family has the router {config.router}; they use TopK.")
    candidates = [{k: v for k, v in original.items() if k not in _STALE}] if original else []
    common = dict.fromkeys(_CARRIED[:2]) | {k: original[k] for k in _CARRIED if k in original}
    common |= _write_common(config)
    for kind, family in FAMILIES.items():
        if sparse == ("num_experts_per_tok" in family.defaults):
            named = {"model_type": kind, "architectures": [family.architecture]}
            candidates.append(named | common | family.write(config))
    wanted, misses = _essence(config), []
    for settings in candidates:
        try:
            with warnings.catch_warnings(action="ignore"):  # about families that will not be used
                found = _essence(to_config(settings))
        except UsageError:
            continue
        wrong = [f"{k}={v!r}" for k, v in wanted.items() if not _same(v, found.get(k))]
        wrong += FAMILIES[settings["model_type"]].obstacles(config)
        if not wrong:
            return settings
        misses.append((settings["model_type"], wrong))
    kind, wrong = min(misses, key=lambda miss: len(miss[1]))
    raise UsageError(
        f"No Hugging Face family can express this model. The nearest, {kind}, "
        f"cannot have {', '.join(wrong)}. docs/models.md lists what each family has."
    )


def _refuse_unsupported(s: Settings) -> None:
    allowed: dict[str, tuple[Any, ...]] = {
        "is_causal": (True,),
        "per_layer_config": (None, {}),
        "partial_rotary_factor": (None, 1),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    }
    if s["model_type"] != "gpt_oss":  # which ignores it
        allowed["hidden_act"] = ("silu", "swish")
    for key, values in allowed.items():
        if key in s and s[key] not in values:
            raise UsageError(f"{key}={s[key]!r} is not supported, only {values[0]!r}.")


def _read_rope(s: Settings, options: Settings) -> Settings:
    """The options `rope` and, where YaRN changes it, `attention_scale`."""
    p = s.get("rope_scaling") or s.get("rope_parameters") or s.get("default_rope") or {}
    kind = p.get("rope_type", p.get("type", "default"))
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise UsageError(f"rope_type={kind!r} is not supported, only linear, llama3 or yarn.")
    for key, value in p.items():
        if isinstance(value, dict) or (key == "partial_rotary_factor" and value != 1):
            raise UsageError(f"The RoPE setting {key}={value!r} is not supported.")
    latent = "latent" in options
    rope: Settings = {
        "theta": p.get("rope_theta", s["rope_theta"]),
        "interleaved": latent and bool(s["rope_interleave"]),
    }
    if kind == "default":
        return {"rope": Rope(**rope)}
    longest, key = s["max_position_embeddings"], "original_max_position_embeddings"
    original = s.get(key) or p.get(key) or longest
    factor = p["factor"] or longest / original

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    all_dim = p.get("mscale_all_dim")
    if kind == "llama3":
        turns = {"slow_turns": p["low_freq_factor"], "fast_turns": p["high_freq_factor"]}
        rope |= turns | {"original_length": original}
    elif kind == "yarn":
        usual = gain(p["mscale"]) / gain(all_dim) if p.get("mscale") and all_dim else gain(1)
        rope |= {
            "original_length": original,
            "slow_turns": p.get("beta_slow") or 1,
            "fast_turns": p.get("beta_fast") or 32,
            "truncate": bool(p.get("truncate", True)),
            "magnitude": p.get("attention_factor") or usual,
        }
    result: Settings = {"rope": Rope(scaling=kind, factor=factor, **rope)}
    if latent and all_dim:
        result["attention_scale"] = options["head_dim"] ** -0.5 * gain(all_dim) ** 2
    return result


def _write_common(c: TransformerConfig) -> Settings:
    rope = c.rope
    scaling: Settings = {}
    if rope.scaling:
        scaling = {"rope_type": rope.scaling, "factor": float(rope.factor)}
        slow, fast = float(rope.slow_turns), float(rope.fast_turns)
        if rope.scaling != "linear":
            scaling["original_max_position_embeddings"] = rope.original_length
        if rope.scaling == "llama3":
            scaling |= {"low_freq_factor": slow, "high_freq_factor": fast}
        if rope.scaling == "yarn":
            scaling |= {"beta_slow": slow, "beta_fast": fast, "truncate": rope.truncate}
            scaling["attention_factor"] = float(rope.magnitude)
    theta = {"rope_theta": float(rope.theta)}
    return {
        "vocab_size": c.vocab_size,
        "hidden_size": c.d_model,
        "num_hidden_layers": c.num_layers,
        "num_attention_heads": c.num_heads,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_size,
        "intermediate_size": c.dense_size,
        "hidden_act": "silu",
        "rms_norm_eps": float(c.norm_eps),
        "tie_word_embeddings": c.tie_embeddings,
        "pad_token_id": c.pad_id,
        # Both spellings, for readers of every age.
        "rope_parameters": (scaling or {"rope_type": "default"}) | theta,
        "rope_scaling": scaling or None,
        **theta,
    }


def _essence(c: TransformerConfig) -> Settings:
    """The options that decide the weights' shapes and the logits, with defaults filled in."""
    plain = ["vocab_size", "d_model", "num_heads", "qkv_bias", "out_bias", "qk_norm", "clip_qkv"]
    plain += ["sinks", "latent", "activation", "mlp_bias", "norm_eps", "tie_embeddings"]
    plain += ["embed_scale", "branch_scale", "logit_scale"]
    counts, windows = zip(*c.layers, strict=True)
    essence = {name: getattr(c, name) for name in plain} | {
        "num_kv_heads": c.kv_heads,
        "head_dim": c.head_size,
        "attention_scale": c.score_scale,
        "num_experts": counts,
        "window": windows,
        **{f"rope.{name}": value for name, value in dataclasses.asdict(c.rope).items()},
    }
    if not all(counts):
        essence["dense_hidden"] = c.dense_size
    if any(counts):
        router = c.router
        assert isinstance(router, TopK)
        for name in ("d_hidden", "router_bias", "shared_hidden", "shared_gate", "residual"):
            essence[name] = getattr(c, name)
        for name in ("k", "score", "renormalize", "scale", "groups", "top_groups"):
            essence[f"router.{name}"] = getattr(router, name)
        essence["a selection bias"] = router.bias_rate is not None
        if router.top_groups:
            essence["router.group_top"] = router.group_top or router.k // router.top_groups
    return essence


def _same(a: object, b: object) -> bool:
    both_floats = isinstance(a, float) and isinstance(b, float)
    return a == b or (both_floats and math.isclose(a, b, rel_tol=1e-12))  # type: ignore[arg-type]
