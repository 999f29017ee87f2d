"""Changes that make a fine-tune fit, and what each gives up. `plan` and `train` suggest them."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, format_override
from jaxmoe.experiments.hardware import Hardware
from jaxmoe.experiments.plan.estimate import Estimate
from jaxmoe.experiments.plan.floor import expert_formats
from jaxmoe.models import TransformerConfig
from jaxmoe.utils.units import format_bytes

Changes = dict[str, Any]

_RANKS = (16, 8, 4)  # every expert has adapters of its own, so even a low rank takes gigabytes
_USEFUL_LENGTH, _MIN_LENGTH = 1024, 256
_NF4_GAIN = 1.2  # for speed alone, NF4 is suggested only if it is this much faster
_NF4 = {"lora.quantize": "nf4"}
_HALF_MOMENTS = {"optimizer.moments": "bf16"}


class Alternative(NamedTuple):
    """A fine-tune that fits, in place of the one that was asked for.

    Attributes:
        changes: The config keys that differ, apart from the layout's.
        gives_up: What it costs in capacity, accuracy and speed, in words.
        row: Its layout and estimate.
        command: The shell command that runs it.

    Examples:
        >>> from jaxmoe.experiments.plan import plan
        >>> plan(hardware="cpu", overrides={"remat": "none"}).alternatives  # it fits as it is
        ()
    """

    changes: Changes
    gives_up: list[str]
    row: Estimate
    command: str | None = None


def alternatives(
    config: Config,
    model: TransformerConfig,
    hardware: Hardware,
    fit: Callable[[Changes], Estimate | None],
    teacher_nf4: Changes | None = None,
) -> list[Alternative]:
    """Find the least change that fits with exact weights, and then one in NF4 if that gains on it.

    `fit` returns the best layout of the changed config, or None if none fits. `teacher_nf4` has the
    changes that quantise a second model, if the run holds one.
    """

    def attempt(changes: Changes) -> Alternative | None:
        if (row := fit(changes)) is None:
            return None
        return Alternative(changes, list(_costs(config, changes, row, hardware)), row)

    rounded = None
    for changes in _steps(config, model, hardware):
        nf4 = (_NF4 if takes_nf4(config.replace(changes), model) else {}) | (teacher_nf4 or {})
        exact = attempt(changes)
        if nf4 and not rounded and (not exact or waits_for_base(exact.row)):
            rounded = attempt(changes | nf4)
            if exact and rounded and _speedup(rounded, exact) < _NF4_GAIN:
                rounded = None
        if exact:
            return [exact, rounded] if rounded else [exact]
    return [rounded] if rounded else []


def resident(
    config: Config, row: Estimate, hardware: Hardware, fit: Callable[[Changes], Estimate | None]
) -> list[Alternative]:
    """Find a faster run than the offloading `row`, if bf16 moments let it offload nothing."""
    found = None
    if config.optimizer.kind == "adamw" and "optimizer.moments" not in config.given_keys():
        with suppress(UsageError):  # its decay rates may be too slow for bf16
            found = fit(_HALF_MOMENTS)
    if not found or found.host_bytes or found.estimated_seconds >= row.estimated_seconds:
        return []
    return [Alternative(_HALF_MOMENTS, list(_costs(config, _HALF_MOMENTS, found, hardware)), found)]


def larger_host(found: Alternative, hardware: Hardware) -> str:
    """Say how much host memory an alternative needs, with its flags and what it gives up."""
    size = math.ceil(hardware.host_needs(found.row.host_bytes, found.row.mesh.devices) / 1e9)
    flags = f" and {as_flags(found.changes)}" if found.changes else ""
    costs = "".join(f"\n  It gives up {cost}." for cost in found.gives_up)
    return f"{size:,} GB of host memory{flags}.{costs}"


def as_flags(changes: Changes) -> str:
    return " ".join(f"--set {format_override(*each)}" for each in changes.items())


def takes_nf4(config: Config, model: TransformerConfig) -> bool:
    """Tell whether `lora.quantize` would make the run's experts smaller than they are."""
    has_experts = any(layer.num_experts for layer in model.layers)
    has_4_bits = any(held.codes != "e4m3" for held in expert_formats(model))
    if config.init_adapters == "continue" and model.storage.formats:
        return False  # it would take a merge, which is never quantised again
    return bool(config.lora and not config.lora.quantize and has_experts and not has_4_bits)


def waits_for_base(row: Estimate) -> bool:
    """Tell whether a smaller base could make an offloading step much faster."""
    return row.offload_base and row.offload_share > 1 - 1 / _NF4_GAIN


def offload_cost(row: Estimate, hardware: Hardware) -> str:
    """Describe what a layout pays for offloading."""
    size = format_bytes(row.host_bytes * min(row.mesh.devices, hardware.devices_per_host))
    what = "the frozen base" if row.offload_base else "the optimizer's state"
    if row.offload_share <= 0.005:
        return (
            f"{size} of each host's memory, for {what}, but hardly any speed, and no result changes"
        )
    return (
        f"speed: {what} takes {size} of each host's memory, and about {row.offload_share:.0%} of a "
        "step waits for it, but no result changes"
    )


def _steps(config: Config, model: TransformerConfig, hardware: Hardware) -> Iterator[Changes]:
    """Yield sets of changes, starting with those that affect the result least."""
    changes: Changes = {}
    yield changes
    if config.precision == "fp32" and not (hardware.name == "cpu" or config.tf32):
        yield (changes := {"precision": "fp16" if hardware.lacks_bf16 else "bf16"})
    is_packed = config.lora and (config.lora.quantize or model.storage.formats)
    if is_packed and config.init_adapters == "continue":
        # Other adapters would need these merged, which widens the packed base.
        yield from _shorter(config, changes, _MIN_LENGTH)
        return
    adapted = changes if config.lora else changes | {"lora.rank": _RANKS[0]}
    for rank in _RANKS:
        if not config.lora or rank < config.lora.rank:
            yield (changes := changes | {"lora.rank": rank})
    if any(layer.num_experts for layer in model.layers) and not (
        config.lora and config.lora.targets
    ):
        yield from _shorter(config, changes, _USEFUL_LENGTH)
        yield (changes := adapted | {"lora.targets": "attention"})
    yield from _shorter(config, changes, _MIN_LENGTH)


def _shorter(config: Config, changes: Changes, least: int) -> Iterator[Changes]:
    """Yield `changes` with rows of ever lower powers of two. Samples set their rows' length."""
    length = 0 if hasattr(config.objective, "max_completion_length") else config.data.seq_len
    while (length := (1 << (length - 1).bit_length()) // 2) >= least:
        yield changes | {"data.seq_len": length, "data.too_long": "drop"}


def _costs(config: Config, changes: Changes, row: Estimate, hardware: Hardware) -> Iterator[str]:
    if precision := changes.get("precision"):
        yield f"precision: it computes in {precision}, not in fp32"
    if (rank := changes.get("lora.rank")) and config.lora:
        yield f"capacity: the adapters have rank {rank}, not {config.lora.rank}"
    elif rank:
        yield f"capacity: it trains LoRA adapters of rank {rank}, not the model's own weights"
    if "optimizer.moments" in changes:
        yield "precision: the optimizer's moments are kept in bf16, not in fp32"
    if "lora.targets" in changes:
        yield "capacity: only attention has adapters, so the experts do not change"
    if length := changes.get("data.seq_len"):
        yield f"length: examples of more than {length:,} tokens are dropped"
    if "lora.quantize" in changes:
        yield "accuracy: the frozen experts are rounded to 4 bits, and the export keeps that error"
    if "objective.teacher_quantize" in changes:
        yield "accuracy: the teacher's experts are rounded to 4 bits"
    if row.host_bytes:
        yield offload_cost(row, hardware)


def _speedup(one: Alternative, other: Alternative) -> float:
    return one.row.tokens_per_second / other.row.tokens_per_second
