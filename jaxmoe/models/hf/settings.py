"""Conversion between the settings in a config.json and a `TransformerConfig`."""

import dataclasses
import math
import warnings
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

from jaxmoe.errors import UsageError
from jaxmoe.models.config import MAX_LAYERS, TransformerConfig
from jaxmoe.models.hf.families import FAMILIES, Settings, find_family
from jaxmoe.models.hf.families.common import has_experts
from jaxmoe.models.rope import Rope
from jaxmoe.routing import TopK

_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "max_position_embeddings": 2048}
# Far above any released model's, and low enough that a damaged file cannot stall its reader.
_LIMITS = {
    64: (
        *("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", "ple_conv_kernel_size"),
        *("mamba_expand", "hc_count", "ngram_size", "heads_per_ngram"),
    ),
    MAX_LAYERS: ("num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules"),
    2**16: (
        *("num_local_experts", "num_experts", "n_routed_experts", "n_shared_experts"),
        *("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim"),
        *("qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank", "q_lora_rank"),
        *("linear_num_key_heads", "linear_num_value_heads"),
        *("linear_key_head_dim", "linear_value_head_dim"),
        *("mamba_num_heads", "mamba_n_heads", "mamba_head_dim", "ssm_state_size", "mamba_d_state"),
        *("global_head_dim", "indexer_n_heads", "indexer_head_dim", "hc_lowrank"),
        "split_ngram_parts",
    ),
    2**20: (
        *("hidden_size", "intermediate_size", "moe_intermediate_size"),
        *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
        *("shared_intermediate_size", "moe_latent_size", "ple_embed_dim"),
        *("indexer_budget", "make_ngram_vocab_size_divisible_by"),
    ),
    2**24: ("vocab_size", "pad_token_id"),
    2**31 - 1: ("sliding_window",),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# Architecture settings that import reads, but that no family's `write` produces.
_READ_ONLY = {_ORIGINAL_LENGTH, "partial_rotary_factor", "moe_layer_freq"}
_READ_ONLY |= {"scoring_func", "topk_method", "experts_per_token"}
# These describe files and formats that an export does not have.
_DROPPED_ON_EXPORT = ("auto_map", "transformers_weights", "_name_or_path", "quantization_config")
# Settings of the text model that a multimodal release keeps outside `text_config`.
_INHERITED = ["tie_word_embeddings", "quantization_config", "dtype", "torch_dtype"]
_INHERITED += ["bos_token_id", "eos_token_id"]


def text_settings(settings: Settings) -> Settings:
    """Extract the text model's settings from a multimodal config. Return others unchanged."""
    family = find_family(settings.get("model_type"))
    if settings["model_type"] == family.model_type:
        return settings
    if not isinstance(text := settings.get("text_config"), dict):
        raise UsageError("The setting text_config, which describes the text model, is missing.")
    outer = {key: settings[key] for key in _INHERITED if key in settings}
    return outer | text | {"model_type": family.model_type, "architectures": [family.architecture]}


def release_settings(release: Settings, text: Settings) -> Settings:
    """Undo `text_settings`: put the text model's settings back into the multimodal config."""
    outer = {key: value for key, value in release.items() if key not in _DROPPED_ON_EXPORT}
    # The two levels may differ, as Gemma's EOS tokens do, so only a change is passed outwards.
    before = text_settings(release)
    shared = (key for key in _INHERITED if key in outer and key in text)
    outer |= {key: text[key] for key in shared if text[key] != before[key]}
    return outer | {"text_config": {k: v for k, v in text.items() if k != "architectures"}}


def with_defaults(settings: Settings) -> Settings:
    """Fill in transformers' defaults for the keys that `settings` leaves out, and respell some."""
    s = _filled(settings)
    return s | FAMILIES[s["model_type"]].respell(s)


def _filled(settings: Settings) -> Settings:
    settings = text_settings(settings)
    return {**_DEFAULTS, **FAMILIES[settings["model_type"]].defaults, **settings}


def to_config(settings: Settings) -> TransformerConfig:
    """Convert config.json's settings to the config of a model that computes the same logits."""
    s = _filled(settings)
    try:
        _check_numbers(s)
        _refuse_unsupported(s)
        family = FAMILIES[s["model_type"]]
        s |= family.respell(s)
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
        } | family.read(s)
        return TransformerConfig(**options | ({} if "rope" in options else _read_rope(s, options)))
    except KeyError as error:
        raise UsageError(f"The setting {error.args[0]} is missing.") from None
    except UsageError:
        raise
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UsageError(f"A setting has an impossible value ({error}).") from None


def to_settings(config: TransformerConfig, original: Settings) -> Settings:
    """Convert `config` to config.json's settings, keeping the `original` ones if they still fit.

    Raises `UsageError`, naming the unsupported options, if no family can express it.
    """
    sparse = has_experts(config)
    for name in ("make_router", "make_experts"):
        if sparse and (make := getattr(config, name)):
            raise UsageError(
                f"No Hugging Face family has your {name}={getattr(make, '__name__', make)}. "
                "Keep this model in a jaxmoe checkpoint."
            )
    if sparse and not isinstance(config.router, TopK):
        name = type(config.router).__name__
        raise UsageError(f"No Hugging Face family has the router {name}; they use TopK.")
    wanted, misses = _architecture(config), []
    refusals: dict[str, UsageError] = {}
    for settings in _candidates(
        config, {k: v for k, v in original.items() if k not in _DROPPED_ON_EXPORT}
    ):
        try:
            with warnings.catch_warnings(action="ignore"):  # about families that will not be used
                found = _architecture(to_config(settings))
        except UsageError as error:
            refusals[settings["model_type"]] = error
            continue
        wrong = [f"{k}={v!r}" for k, v in wanted.items() if not _same(v, found.get(k))]
        wrong += FAMILIES[settings["model_type"]].obstacles(config)
        if not wrong:
            return settings
        misses.append((settings["model_type"], wrong))
    # A model's own family is the nearest, even if it refuses a setting outright.
    if (own := original.get("model_type")) in refusals or not misses:
        refusal = refusals.get(str(own)) or [*refusals.values()][-1]
        raise UsageError(f"No Hugging Face family can express this model. {refusal}")
    kind, wrong = min(misses, key=lambda miss: len(miss[1]))
    raise UsageError(
        f"No Hugging Face family can express this model. The nearest, {kind}, "
        f"cannot have {', '.join(wrong)}. docs/models.md lists what each family has."
    )


def as_family(kind: str, config: TransformerConfig, original: Settings) -> Settings:
    """Convert `config` to one family's settings, keeping the `original` non-architecture ones."""
    network = _READ_ONLY | _write_common(config).keys() | _write_rope(config.rope).keys()
    for family in FAMILIES.values():
        network |= {
            *family.defaults,
            *family.only,
            *family.constants,
            *family.write(TransformerConfig()),
        }
    carried = {key: value for key, value in original.items() if key not in network}
    # Keep the maximum length, even if it came from the old family's default.
    full = with_defaults(original) if "model_type" in original else original
    carried |= {key: full[key] for key in full.keys() & {"max_position_embeddings"}}
    named = {"model_type": kind, "architectures": [FAMILIES[kind].architecture]}
    no_tokens = {"bos_token_id": None, "eos_token_id": None}
    own = FAMILIES[kind].write(config)
    rope = {} if "rope_parameters" in own else _write_rope(config.rope)
    return no_tokens | carried | named | _write_common(config) | rope | own


def with_length(settings: Settings, length: int) -> Settings:
    """Raise `max_position_embeddings` to at least `length`, without changing RoPE."""
    full = with_defaults(settings)
    if length <= (full["max_position_embeddings"] or 0):
        return settings
    longer, rope = settings | {"max_position_embeddings": length}, to_config(settings).rope
    if to_config(longer).rope != rope:
        # RoPE's original length or factor was derived from the maximum, so state them.
        pinned = {"factor": rope.factor, _ORIGINAL_LENGTH: rope.original_length}
        for key in ("rope_scaling", "rope_parameters"):
            if settings.get(key):
                longer[key] = settings[key] | {k: v for k, v in pinned.items() if v}
    return longer


def _candidates(config: TransformerConfig, original: Settings) -> Iterator[Settings]:
    """Yield settings to try: the original ones, those updated for `config`, then each family's."""
    sparse = has_experts(config)
    kinds = [kind for kind, f in FAMILIES.items() if f.sparse == sparse or f.also_dense]
    if "model_type" in original:
        kind = original["model_type"]
        original = original | {"model_type": find_family(kind).exported_as or kind}
        yield original
    if original.get("model_type") in kinds and isinstance(config.router, TopK):
        write = FAMILIES[original["model_type"]].write
        before = write(to_config(original))
        yield original | {k: v for k, v in write(config).items() if v != before[k]}
    kinds.sort(key=lambda kind: kind != original.get("model_type"))  # its own family first
    yield from (as_family(k, config, original) for k in kinds if not FAMILIES[k].exported_as)


def _check_numbers(s: Settings) -> None:
    for limit, keys in _LIMITS.items():
        for key in keys:
            value = s.get(key)
            if value is not None and not (isinstance(value, Integral) and abs(int(value)) <= limit):
                raise UsageError(f"{key}={value!r:.60} must be a whole number up to {limit:,}.")
    for key in ("router_aux_loss_coef", "max_position_embeddings"):
        value = s.get(key) or 0
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise UsageError(f"{key}={value!r:.60} must be a finite number of at least 0.")


def _refuse_unsupported(s: Settings) -> None:
    allowed: dict[str, tuple[Any, ...] | None] = {
        "hidden_act": ("silu", "swish"),
        "is_causal": (True,),
        "per_layer_config": (None, {}),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    }
    for key, values in (allowed | dict(FAMILIES[s["model_type"]].only)).items():
        if values and key in s and s[key] not in values:
            raise UsageError(f"{key}={s[key]!r:.60} is not supported, only {values[0]!r}.")


def _read_rope(s: Settings, options: Settings) -> Settings:
    """Read the option `rope`, and `attention_scale` if YaRN changes it."""
    p = s.get("rope_scaling") or s.get("rope_parameters") or s.get("default_rope") or {}
    kind = p.get("rope_type", p.get("type", "default"))
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise UsageError(f"rope_type={kind!r:.60} is not supported, only linear, llama3 or yarn.")
    for key, value in p.items():
        if isinstance(value, dict):
            raise UsageError(f"The RoPE setting {key:.60}={value!r:.60} is not supported.")
    fraction = p.get("partial_rotary_factor", s.get("partial_rotary_factor"))
    fraction = 1.0 if fraction is None else fraction
    if fraction != 1 and "partial_rotary_factor" not in FAMILIES[s["model_type"]].defaults:
        raise UsageError(
            f"partial_rotary_factor={fraction!r:.60} is not supported in {s['model_type']}."
        )
    latent = "latent" in options
    rope: Settings = {
        "theta": p.get("rope_theta", s["rope_theta"]),
        "interleaved": latent and bool(s["rope_interleave"]),
        "fraction": fraction,
    }
    if kind == "default":
        return {"rope": Rope(**rope)}
    longest = s["max_position_embeddings"]
    original = s.get(_ORIGINAL_LENGTH) or p.get(_ORIGINAL_LENGTH) or longest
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
    }


def _write_rope(rope: Rope) -> Settings:
    scaling: Settings = {}
    if rope.scaling:
        scaling = {"rope_type": rope.scaling, "factor": float(rope.factor)}
        slow, fast = float(rope.slow_turns), float(rope.fast_turns)
        if rope.scaling != "linear":
            scaling[_ORIGINAL_LENGTH] = rope.original_length
        if rope.scaling == "llama3":
            scaling |= {"low_freq_factor": slow, "high_freq_factor": fast}
        if rope.scaling == "yarn":
            scaling |= {"beta_slow": slow, "beta_fast": fast, "truncate": rope.truncate}
            scaling["attention_factor"] = float(rope.magnitude)
    theta = {"rope_theta": float(rope.theta)}
    return {
        # Both spellings, since old and new versions of transformers and servers differ.
        "rope_parameters": (scaling or {"rope_type": "default"}) | theta,
        "rope_scaling": scaling or None,
        **(
            {_ORIGINAL_LENGTH: rope.original_length} if rope.scaling == "llama3" else {}
        ),  # for llama.cpp
        **theta,
    }


def _architecture(c: TransformerConfig) -> Settings:
    """Return the options that decide the weights' shapes and the logits, with defaults resolved."""
    plain = ["vocab_size", "d_model", "num_heads", "qkv_bias", "out_bias", "qk_norm", "clip_qkv"]
    plain += ["sinks", "latent", "activation", "mlp_bias", "norm_eps", "tie_embeddings"]
    plain += ["embed_scale", "branch_scale", "logit_scale"]
    plain += ["attention_gate", "delta_net", "zero_centred_norm", "mamba", "indexer", "value_norm"]
    plain += ["keys_as_values", "sandwich_norm", "streams", "ngrams", "layer_scales", "logit_cap"]
    layers, wide = c.layers, c.for_attention(None)
    usual, own = ((x.head_size, x.kv_heads, x.rope, x.keys_as_values) for x in (c, wide))
    rope = dataclasses.asdict(c.rope) if c.rope_dim else {"fraction": 0.0}
    options = {name: getattr(c, name) for name in plain} | {
        "num_kv_heads": c.kv_heads,
        "head_dim": c.head_size,
        "attention_scale": c.score_scale,
        "global_attention": None if usual == own else c.global_attention,
        "num_experts": tuple(kind.num_experts for kind in layers),
        "window": tuple(kind.window for kind in layers),
        "linear_attention": tuple(kind.linear for kind in layers),
        "branches": tuple(kind.branches for kind in layers),
        **{f"rope.{name}": value for name, value in rope.items()},
    }
    if c.parallel_mlp or any(kind.feed_forward and not kind.num_experts for kind in layers):
        options["dense_hidden"] = c.dense_size
    if has_experts(c):
        for name in ("expert_latent", "expert_scales", "parallel_mlp"):
            options[name] = getattr(c, name)
        router = c.router
        assert isinstance(router, TopK)
        for name in ("d_hidden", "router_bias", "shared_hidden", "shared_gate", "residual"):
            options[name] = getattr(c, name)
        for name in ("k", "score", "renormalize", "scale", "groups", "top_groups"):
            options[f"router.{name}"] = getattr(router, name)
        options["a selection bias"] = router.bias_rate is not None
        if router.top_groups:
            options["router.group_top"] = router.group_top or router.k // router.top_groups
    return options


def _same(a: object, b: object) -> bool:
    both_floats = isinstance(a, float) and isinstance(b, float)
    return a == b or (both_floats and math.isclose(a, b, rel_tol=1e-12))  # type: ignore[arg-type]
