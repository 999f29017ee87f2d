"""Which config keys change a run's result, and which only its speed or what it logs."""

import json
from collections.abc import Mapping
from typing import Any

from jaxmoe.experiments.config.loading import KEYS
from jaxmoe.experiments.sweep.results import LAYOUT_KEYS

_SPEED_KEYS = (*LAYOUT_KEYS, "lora.offload")
_UPKEEP_KEYS = ("memory", "eval_every", "save_every", "keep_checkpoints", "tracker")
# These change the result a little, but are swept for their speed.
_ROUNDING_KEYS = ("precision", "tf32", "reduce_dtype", "microbatches")


def is_among(key: str, names: tuple[str, ...]) -> bool:
    """Tell whether `key` is one of `names`, or lies in a table that is."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def changes_result(key: str) -> bool:
    return not is_among(key, (*_SPEED_KEYS, *_UPKEEP_KEYS))


def result_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if changes_result(key)}


def is_about_speed(grid: Mapping[str, list[Any]]) -> bool:
    """Tell whether a grid compares layouts, or forces a routing that only timing can use."""
    return "routing" in grid or any(is_among(key, _SPEED_KEYS) for key in varied(grid))


def trained_keys(grid: Mapping[str, list[Any]]) -> list[str]:
    """List the keys whose values only training can compare."""
    return [k for k in varied(grid) if changes_result(k) and k not in (*_ROUNDING_KEYS, "routing")]


def varied(grid: Mapping[str, list[Any]]) -> list[str]:
    return [key for key, values in grid.items() if any(value != values[0] for value in values)]


def full_key(key: str) -> str:
    """Expand a table's name to its main key: `router` becomes `router.kind`."""
    table = KEYS.get(key)
    return f"{key}.{table.main}" if table and table.main else key


def as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings that equal themselves once stored. A list of one becomes its entry."""
    plain = json.loads(json.dumps(settings, default=str), parse_constant=str)
    return {k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in plain.items()}
