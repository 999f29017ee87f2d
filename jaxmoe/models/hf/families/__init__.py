"""The Hugging Face model types that jaxmoe knows: one file each, and those that users register."""

import importlib
from importlib.metadata import entry_points

from jaxmoe.errors import UsageError, either
from jaxmoe.models.hf.families.family import Family, Settings

__all__ = ["FAMILIES", "Family", "Settings", "find_family", "register_family"]

ENTRY_POINTS = "jaxmoe_families"
# Export takes the first family that fits, so the plainer ones come first.
_FILES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "mixtral",
    "qwen3_moe",
    "olmoe",
    "granitemoe",
    "qwen2_moe",
    "gpt_oss",
    "qwen3_next",
    "qwen3_5_moe",
    "deepseek_v2",
    "deepseek_v3",
    "kimi_k2",
    "glm4_moe",
    "glm4_moe_lite",
    "minimax_m2",
)
_BUILT_IN = [importlib.import_module(f"{__name__}.{name}").FAMILY for name in _FILES]
FAMILIES: dict[str, Family] = {family.model_type: family for family in _BUILT_IN}


def register_family(family: Family) -> None:
    """Make a `model_type` known to import and export, in this process.

    Registering one of your own again replaces it. A built-in one cannot be replaced.
    """
    if not isinstance(family, Family):
        raise UsageError(f"register_family takes a Family, not a {type(family).__name__}.")
    if taken := _model_types(family) & {kind for own in _BUILT_IN for kind in _model_types(own)}:
        raise UsageError(f"model_type={min(taken)!r} is built in. Give your family another.")
    FAMILIES[family.model_type] = family


def find_family(kind: object) -> Family:
    """The family of a `model_type`: a known one, or that of a package's entry point of its name."""
    if isinstance(kind, str):
        if not any(kind in _model_types(family) for family in FAMILIES.values()):
            for point in entry_points(group=ENTRY_POINTS, name=kind):
                register_family(point.load())
        for family in FAMILIES.values():
            if kind in _model_types(family):
                return family
    known = sorted(kind for family in FAMILIES.values() for kind in _model_types(family))
    raise UsageError(
        f"model_type={kind!r:.60} is not supported, only {either(known)}. "
        "docs/extending.md shows how to add a family."
    )


def _model_types(family: Family) -> set[str]:
    return {family.model_type, *([family.multimodal.model_type] if family.multimodal else [])}
