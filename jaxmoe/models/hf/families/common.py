"""Helpers that several families use to read and write their settings."""

import math
from collections.abc import Callable, Collection

from jaxmoe.errors import UsageError, either
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families.family import Settings, Tensor
from jaxmoe.routing import TopK

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_OLD_LAYER_TYPES = {"mamba": LINEAR, "attention": FULL}
AUX_LOSS = {"router_aux_loss_coef": 0.001}
EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")


def has_experts(c: TransformerConfig) -> bool:
    """Return whether any layer is an MoE layer."""
    return any(kind.num_experts for kind in c.layers)


def read_windows(s: Settings, window: int | None, slides: Callable[[int], bool]) -> Settings:
    """Read each layer's sliding window from `layer_types`, or else from `slides(layer)`."""
    layers = range(s["num_hidden_layers"])
    types = s.get("layer_types") or [SLIDING if window and slides(i) else FULL for i in layers]
    if len(types) != len(layers) or not set(types) <= ({SLIDING, FULL} if window else {FULL}):
        raise UsageError(
            f"layer_types={types!r:.200} is not supported with {len(layers)} layers and "
            f"a sliding_window of {window}."
        )
    return {"window": tuple(window if kind == SLIDING else None for kind in types)}


def layer_types(types: list[str], allowed: Collection[str], count: int) -> list[str]:
    """Check that each of `count` layers has an allowed type, and respell the old names."""
    types = [_OLD_LAYER_TYPES.get(kind, kind) for kind in types]
    if len(types) != count or not set(types) <= set(allowed):
        raise UsageError(
            f"layer_types={types!r:.200} must have {either([repr(kind) for kind in allowed])} for "
            f"each of {count} layers."
        )
    return types


def recurrent_names(module: str) -> dict[str, str | Tensor]:
    """Name the weights that Gated DeltaNet and Mamba-2 have in common."""
    return {
        "attention/taps": convolution(f"{module}.conv1d.weight"),
        "attention/log_rate": f"{module}.A_log",
        "attention/step_bias": f"{module}.dt_bias",
        "attention/scale": f"{module}.norm.weight",
        "attention/output/kernel": f"{module}.out_proj.weight",
    }


def mamba_names(module: str) -> dict[str, str | Tensor]:
    """Name the weights of a Mamba-2 mixer."""
    return recurrent_names(module) | {
        "attention/input/kernel": f"{module}.in_proj.weight",
        "attention/input/bias": f"{module}.in_proj.bias",
        "attention/output/bias": f"{module}.out_proj.bias",
        "attention/conv_bias": f"{module}.conv1d.bias",
        "attention/skip": f"{module}.D",
    }


def convolution(name: str) -> Tensor:
    """Describe the weight of a depthwise `Conv1d`, `[channels, 1, taps]`."""
    return Tensor(name, lambda taps: (taps[1], 1, taps[0]), lambda t: t[:, 0].T)


def read_step_limits(s: Settings) -> tuple[float, float]:
    """Read `time_step_limit`. Releases spell infinity as a word, an object or a huge number."""
    limits = s.get("time_step_limit") or (0, math.inf)
    low, high = (float(x["__float__"] if isinstance(x, dict) else x) for x in limits)
    return low, math.inf if high > 1e38 else high


def write_step_limits(c: TransformerConfig) -> Settings:
    """Write `time_step_limit` if there is one. Not every reader of JSON accepts infinity."""
    low, high = c.mamba.step_limits if c.mamba else (0, math.inf)
    return {"time_step_limit": [low, min(high, 1e308)]} if low or high < math.inf else {}


def window_of(c: TransformerConfig) -> int | None:
    """Return the size of the sliding window, or None if no layer has one."""
    return next((kind.window for kind in c.layers if kind.window), None)


def write_windows(c: TransformerConfig) -> Settings:
    """Write `sliding_window` and `layer_types`."""
    types = [SLIDING if kind.window else FULL for kind in c.layers]
    return {"sliding_window": window_of(c), "layer_types": types}


def read_biases(s: Settings) -> Settings:
    """Read `attention_bias`, for families where it covers all four projections."""
    return dict.fromkeys(("qkv_bias", "out_bias"), bool(s.get("attention_bias")))


def expert_count(s: Settings) -> int:
    """Read the number of experts, under any of its names."""
    for key in EXPERT_COUNTS:
        if s.get(key) is not None:
            return s[key]
    raise KeyError("num_local_experts (or num_experts)")


def read_experts(s: Settings, *, renormalize: bool) -> Settings:
    """Read the options of a model with experts in every layer and a softmax router."""
    router = TopK(s["num_experts_per_tok"], renormalize=bool(renormalize))
    return {"num_experts": expert_count(s), "router": router}


def top_k(c: TransformerConfig) -> TopK:
    """Return the router as a `TopK`. Export has already rejected any other kind."""
    assert isinstance(c.router, TopK)
    return c.router


def write_experts(c: TransformerConfig, count: str, width: str = "intermediate_size") -> Settings:
    """Write the router's k, and the experts' number and width as the keys `count` and `width`."""
    experts = max(kind.num_experts for kind in c.layers)
    return {count: experts, width: c.d_hidden, "num_experts_per_tok": top_k(c).k}


def uneven_heads(c: TransformerConfig) -> list[str]:
    """Report heads that do not divide d_model, which some families reject even with `head_dim`."""
    uneven = c.d_model % c.num_heads
    return [f"num_heads={c.num_heads}, which does not divide d_model"] if uneven else []
