"""The registry of Hugging Face model types: the built-in ones, and those that users register."""

from importlib.metadata import entry_points

from jaxmoe.errors import UsageError, either
from jaxmoe.models.hf.families import (
    deepseek_v2,
    deepseek_v3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granitemoe,
    granitemoehybrid,
    llama,
    minimax_m2,
    mixtral,
    nemotron_h,
    olmoe,
    qwen2,
    qwen2_moe,
    qwen3_next,
    qwen4_moe,
)
from jaxmoe.models.hf.families.family import Family, Settings

__all__ = ["FAMILIES", "Family", "Settings", "find_family", "register_family"]

ENTRY_POINTS = "jaxmoe_families"
# Export takes the first family that fits, so the plainer ones come first.
_BUILT_IN = (
    llama.FAMILY,
    llama.MISTRAL,
    qwen2.FAMILY,
    qwen2.QWEN3,
    mixtral.FAMILY,
    qwen2_moe.QWEN3_MOE,
    olmoe.FAMILY,
    granitemoe.FAMILY,
    qwen2_moe.FAMILY,
    gpt_oss.FAMILY,
    qwen3_next.FAMILY,
    qwen3_next.QWEN3_5_MOE,
    deepseek_v2.FAMILY,
    deepseek_v3.FAMILY,
    deepseek_v3.KIMI_K2,
    glm4_moe.FAMILY,
    glm4_moe.LITE,
    minimax_m2.FAMILY,
    granitemoehybrid.FAMILY,
    nemotron_h.FAMILY,
    gemma4.FAMILY,
    qwen4_moe.FAMILY,
    qwen4_moe.PREVIEW,
)
FAMILIES: dict[str, Family] = {family.model_type: family for family in _BUILT_IN}


def register_family(family: Family) -> None:
    """Make a `model_type` known to import and export, in this process.

    Registering one of your own again replaces it. A built-in one cannot be replaced.
    """
    if not isinstance(family, Family):
        raise UsageError(f"register_family takes a Family, not a {type(family).__name__}.")
    if taken := _model_types(family) & {kind for f in _BUILT_IN for kind in _model_types(f)}:
        raise UsageError(f"model_type={min(taken)!r} is built in. Give your family another.")
    FAMILIES[family.model_type] = family


def find_family(kind: object) -> Family:
    """Look up a `model_type`. If it is unknown, load the entry point of that name first."""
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
