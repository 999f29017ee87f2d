"""The values that a run has for keys that its config omits. Giving one makes no new setting."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxmoe.experiments.config import Config, build
from jaxmoe.experiments.config.loading import dotted_items
from jaxmoe.experiments.sweep.keys import as_json
from jaxmoe.models import TransformerConfig
from jaxmoe.models.loss import MTP_COEF

_DEFAULTS = {
    "objective.kind": "sft",
    "router.kind": "top_k",
    "early_stopping_threshold": 0.0,
    "loss.pooled": False,
    "loss.mtp_coef": MTP_COEF,
}
_OF_OPTIMIZER: dict[str, dict[str, Any]] = {
    "adamw": {"optimizer.moments": "fp32"},
    "sgd": {"optimizer.momentum": 0.0},
}
_FOLLOWING = {
    "objective.epsilon_high": "objective.epsilon",
    "objective.num_generations_eval": "objective.num_generations",
}


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Add the defaults that a run's stored config leaves out."""
    defaults = _DEFAULTS | _OF_OPTIMIZER.get(str(settings.get("optimizer.kind")), {})
    defaults |= {key: settings[other] for key, other in _FOLLOWING.items() if other in settings}
    if isinstance(rank := settings.get("lora.rank"), int):
        defaults["lora.alpha"] = 2.0 * rank
    return {**settings, **defaults, **settings}  # in the order of `settings`


def built_values(config: Config, model: TransformerConfig) -> dict[str, Any]:
    """Read the omitted keys from what the config builds, which has the `init` model's values."""
    own = ("mtp_layers", "attention_gate", "zero_centred_norm")
    values = {f"model.{key}": getattr(model, key) for key in own} | {
        "model.num_kv_heads": model.kv_heads,
        "model.head_dim": model.head_size,
        "model.dense_hidden": model.dense_size,
    }
    parts: dict[str, Any] = {
        "router": model.router,
        "model.rope": model.rope,
        "model.delta_net": model.delta_net,
        "loss_scale": build.loss_scale(config),
    }
    values |= dotted_items({key: dataclasses.asdict(part) for key, part in parts.items() if part})
    if mamba := model.mamba:
        values |= {"model.mamba.groups": mamba.groups, "model.mamba.conv_size": mamba.conv_size}
    if "router.scale" in values:  # a model's config.json may spell it as an integer
        values["router.scale"] = float(values["router.scale"])
    given = config.flat()
    return as_json({key: x for key, x in values.items() if key not in given and x is not None})
