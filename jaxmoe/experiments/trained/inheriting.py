"""The settings that a stage takes from the run before it, and the lines that say so."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, build, format_override
from jaxmoe.experiments.config.training import LoraConfig
from jaxmoe.experiments.trained.new_stage import NewStage
from jaxmoe.experiments.trained.saved_run import SavedRun, saved_run
from jaxmoe.experiments.trained.stage import Stage
from jaxmoe.models.hf.hub import refuse_revision
from jaxmoe.routing.protocol import hooks_of

_ADAPTER_KEYS = ("rank", "alpha", "targets", "quantize")  # adapters train on only with the same


def start_stage(config: Config, weights: bool = True) -> tuple[Config, NewStage]:
    """Read the run that `init` names. Return the config with what it inherits, and the stage."""
    run = Path(str(config.init))
    refuse_revision(run, config.revision)
    earlier = saved_run(run, config.init_step, weights=weights)
    config = _inherit(config, earlier.config).replace({"init_step": earlier.step})
    stage = NewStage(earlier, config.init_adapters == "continue")
    _check(config, stage)
    return config, stage


def resume_stage(config: Config, stage: Stage) -> Config:
    """Complete a resuming config as `start_stage` did. By now another step may be the best."""
    step = config.init_step if isinstance(config.init_step, int) else stage.lineage.step
    return _inherit(config, stage.configs[-1]).replace({"init_step": step})


def _inherit(config: Config, earlier: Config) -> Config:
    """Fill in the keys that describe the earlier run's model, where `config` omits them."""
    given, values = config.given_keys(), dict[str, Any]()
    if earlier.router.kind != "top_k" and "router.kind" not in given:
        router = earlier.router.given("k", "capacity", "noise")
        values |= {f"router.{key}": value for key, value in router.items()}
    if earlier.model.mtp_layers and config.objective.kind == "sft":
        values["model.mtp_layers"] = earlier.model.mtp_layers
    config = config.replace({key: value for key, value in values.items() if key not in given})
    if earlier.lora:
        return config.replace(_adapter_settings(config, earlier.lora))
    if config.init_adapters:
        raise UsageError(f"{config.init} trained no LoRA adapters. Remove init_adapters.")
    return config


def _adapter_settings(config: Config, old: LoraConfig) -> dict[str, Any]:
    """Choose `init_adapters`. Adapters train on, unless the config asks for others."""
    changes = _adapter_changes(config, old)
    if changes and config.init_adapters == "continue":
        raise UsageError(
            f"The adapters of {config.init} cannot train on with {changes}. Remove that, or merge "
            "them and train new ones with --set init_adapters=merge."
        )
    if config.init_adapters == "merge":
        return {}
    if changes:  # the new adapters differ only where the config says so
        alike = {"lora.rank": old.rank, "lora.targets": old.targets}
        unsaid = {key: value for key, value in alike.items() if key not in config.given_keys()}
        return {"init_adapters": "merge", **unsaid}
    kept = {f"lora.{key}": getattr(old, key) for key in _ADAPTER_KEYS}
    if old.tokens is not None:
        asked = (config.lora and config.lora.tokens) or ()
        kept["lora.tokens"] = sorted({*old.tokens, *asked})
    return {"init_adapters": "continue", **kept}


def _adapter_changes(config: Config, old: LoraConfig) -> str:
    """Name the given keys that the `old` adapters do not have."""
    had = vars(old) | {"alpha": old.alpha or 2 * old.rank}
    given = config.lora.model_dump(exclude_unset=True) if config.lora else {}
    changed = (key for key in _ADAPTER_KEYS if given.get(key, had[key]) != had[key])
    return " and ".join(format_override(f"lora.{key}", given[key]) for key in changed)


def _check(config: Config, stage: NewStage) -> None:
    """Refuse settings that the earlier run's weights cannot serve."""
    earlier, model = stage.earlier, build.model_config(config, stage.model)
    if model.mtp_layers > (trained := earlier.model.mtp_layers):
        raise UsageError(
            f"model.mtp_layers = {model.mtp_layers}, but {config.init} trained {trained}. Use at "
            "most that, or export the run and give --init the export."
        )
    had_bias, has_bias = (hooks_of(m.router).bias_rate is not None for m in (earlier.model, model))
    if had_bias and not has_bias:
        raise UsageError(f"{config.init} has a selection bias, so its router needs a bias_rate.")
    quantises = config.lora and config.lora.quantize and config.init_adapters == "merge"
    if quantises and _is_packed(earlier):
        raise UsageError(
            f"The base of {config.init} is quantised already, and quantising the merged weights "
            "would round away much of what the adapters learnt. Remove lora.quantize; or remove "
            "init_adapters and the other lora keys, and the adapters train on, on the packed base."
        )


def _is_packed(run: SavedRun) -> bool:
    return bool(run.config.lora and (run.config.lora.quantize or run.model.storage.formats))


def describe_start(config: Config, given: Config, stage: NewStage) -> Iterator[str]:
    """Yield the lines that say what a stage starts from. `given` is the config as written."""
    earlier, scores = stage.earlier, stage.earlier.scores
    line = f"Start: step {earlier.step} of {config.init}"
    if scores.best_step == earlier.step and not scores.never_fell:
        line += ", which has its best held-out score"
    elif given.init_step is None and scores.best_step and not scores.never_fell:
        line += f", its newest. Step {scores.best_step} scored better: --step best starts there"
    yield f"{line}. The optimizer and the schedule begin anew."
    yield from (f"  {caution}" for caution in earlier.cautions())
    if old := earlier.config.lora:
        yield _describe_adapters(config, _adapter_changes(given, old), earlier)
    before, now = earlier.config.flat(), config.flat()
    tables = ("router.capacity", "router.noise", "router.bias_rate", "model.mtp_layers", "frozen")
    unset = (t for t in tables if _is_on(before, t) and not _is_on(now, t))
    if names := ", ".join(unset):
        yield f"  That run had {names}, which this one does not."


def _describe_adapters(config: Config, changes: str, earlier: SavedRun) -> str:
    if config.init_adapters == "continue":
        return (
            "  Its adapters train on, on the same base. With --set init_adapters=merge they are "
            "merged, and all weights train, or new adapters if lora.rank is set."
        )
    why = f", as they cannot train on with {changes}" if changes else ""
    widened = " The packed base is widened for it, and takes more memory." * _is_packed(earlier)
    trained = "new adapters" if config.lora else "all weights"
    return f"  Its adapters are merged{why}, and {trained} train.{widened}"


def _is_on(settings: dict[str, Any], table: str) -> bool:
    return any(value for key, value in settings.items() if f"{key}.".startswith(f"{table}."))
