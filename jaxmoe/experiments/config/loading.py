"""The `Config` class, and its loading from a TOML file with dotted-key overrides."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, ValidationError

from jaxmoe.data.config import DataConfig
from jaxmoe.data.text import read_text
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config.keys import Keys
from jaxmoe.experiments.config.model import LossConfig, ModelConfig
from jaxmoe.experiments.config.objectives import ObjectiveConfig, SftConfig
from jaxmoe.experiments.config.optimizer import (
    AdamWConfig,
    OptimizerConfig,
    RsqrtConfig,
    ScheduleConfig,
)
from jaxmoe.experiments.config.routing import AutoConfig, DispatcherConfig, RouterConfig, TopKConfig
from jaxmoe.experiments.config.syntax import anchor, locate, parse_toml
from jaxmoe.experiments.config.training import LoraConfig, LossScaleConfig, ZeroConfig
from jaxmoe.utils.schema import (
    Count,
    Natural,
    NonNegative,
    Patterns,
    Positive,
    SavedStep,
    Section,
    Text,
)
from jaxmoe.utils.units import format_mesh, parse_memory, parse_mesh_sizes

MAX_CONFIG_BYTES = 1 << 20
_MTP_LAYERS = "model.mtp_layers"  # With `init`, how many of its MTP layers are trained.
_NEED_INIT = {
    "revision": "a model's name on the hub",
    "init_step": "a run to start from. --step sets it; --steps sets how long to train",
    "init_adapters": "a LoRA run to start from",
}
# Data defaults with `init`. A run replaces the first two once it has read its data.
_FINE_TUNING = {"batch_size": 8, "seq_len": 128, "holdout_rows": 64}


class Config(Section):
    """A run's settings. Make one with `load_config`; docs/config.md lists the keys.

    Examples:
        >>> from jaxmoe.experiments.config import load_config
        >>> config = load_config(None, {"steps": 100, "optimizer": "sgd"})
        >>> config.optimizer.kind
        'sgd'
        >>> config.replace({"optimizer.momentum": 0.9}).flat()["optimizer.momentum"]
        0.9
    """

    steps: Count = 500
    epochs: Positive | None = None
    seed: Natural = 0
    init: Text | None = None
    revision: Text | None = None
    init_step: SavedStep | None = None
    init_adapters: Literal["continue", "merge"] | None = None
    frozen: Patterns = ()
    lora: LoraConfig | None = None
    objective: SerializeAsAny[ObjectiveConfig] = SftConfig()
    eval_every: Natural = 100
    early_stopping_patience: Count | None = None
    early_stopping_threshold: NonNegative | None = None
    save_every: Natural = 250
    keep_checkpoints: Count = 3
    tracker: Literal["wandb", "mlflow"] | None = None
    rebalance_every: Natural | None = None
    mesh: Annotated[str, AfterValidator(lambda s: format_mesh(*parse_mesh_sizes(s)))] | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    tf32: bool | None = None
    reduce_dtype: Literal["fp32", "half"] = "fp32"
    microbatches: Count = 1
    on_nonfinite: Literal["skip", "raise"] = "skip"
    remat: Literal["none", "matmuls", "full", "everything"] | None = None
    kernel: Literal["auto", "portable", "xla", "triton", "tokamax"] = "auto"
    split: Literal["experts", "hidden"] = "experts"
    memory: Annotated[int, Field(gt=0), BeforeValidator(parse_memory)] | None = None
    model: ModelConfig = ModelConfig()
    router: SerializeAsAny[RouterConfig] = TopKConfig()
    loss: LossConfig = LossConfig()
    data: DataConfig = DataConfig()
    optimizer: SerializeAsAny[OptimizerConfig] = AdamWConfig()
    schedule: SerializeAsAny[ScheduleConfig] = RsqrtConfig()
    zero: ZeroConfig = ZeroConfig()
    loss_scale: LossScaleConfig | None = None
    transport: SerializeAsAny[DispatcherConfig] = AutoConfig()

    def to_dict(self) -> dict[str, Any]:
        """Return plain values with their defaults, except keys that the `init` model decides."""
        tree = self.model_dump(exclude_none=True)
        if tree["objective"] == {"kind": "sft"}:  # stored sweeps are compared with this
            del tree["objective"]
        if self.init:
            del tree["model"]
            if self.model.mtp_layers is not None:
                tree["model"] = {"mtp_layers": self.model.mtp_layers}
            tree["router"] = self.router.model_dump(exclude_unset=True)
        return tree

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_dict())

    def flat(self) -> dict[str, Any]:
        """Return `to_dict` with dotted keys in place of nested tables."""
        return dict(dotted_items(self.to_dict()))

    def given_keys(self) -> set[str]:
        """Return the dotted keys that the user set, which a run must not choose itself."""
        return {key for key, _ in dotted_items(self.model_dump(exclude_unset=True))}

    def replace(self, overrides: Mapping[str, Any]) -> "Config":
        """Return a copy with some dotted keys changed. None removes a key."""
        return _validate(dict(dotted_items(self.model_dump(exclude_unset=True))), overrides)


KEYS = Keys(Config)


def load_config(
    path: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Load a TOML file over the defaults, then apply overrides such as `{"router.k": 1}`."""
    if path is None:
        return _validate({}, overrides or {})
    file = Path(path)
    if not file.exists() or file.is_dir():
        raise UsageError(f"There is no config file {file}. Give the path of a TOML file, or none.")
    if not file.is_file():
        raise UsageError(f"{file} is a pipe or a device. Save the config to a file.")
    text = read_text(file, MAX_CONFIG_BYTES, "If it is data, pass it with --data.") + "\n"
    try:
        values = dict(dotted_items(parse_toml(text)))
    except (ValueError, RecursionError) as error:
        at, lines = re.search(r"at line (\d+), column \d+\)$", str(error)), text.split("\n")
        line = f": {lines[int(at[1]) - 1]!r:.80}" if at else "."
        raise UsageError(f"{file} is not valid TOML: {error!s:.200}{line}") from None
    return _validate(values, overrides or {}, file, text)


def _validate(
    values: dict[str, Any], overrides: Mapping[str, Any], file: Path | None = None, text: str = ""
) -> Config:
    flat: dict[str, Any] = {}
    in_file: dict[str, str | None] = {}  # a key as the file spells it

    def where(key: str) -> str:
        return locate(written, file, text) if (written := in_file.get(key)) else ""

    for source, folder in ((values, file and file.parent), (dict(dotted_items(overrides)), None)):
        for written, value in source.items():
            try:
                key = KEYS.expand(written, table=isinstance(value, Mapping | None))
                value = anchor(key, value, folder)
            except UsageError as error:
                place = locate(written, file, text) if folder else ""
                raise UsageError(f"{place}{error}") from None
            if value is None:
                flat = {k: v for k, v in flat.items() if not f"{k}.".startswith(f"{key}.")}
            else:
                flat[key], in_file[key] = value, written if folder else None
    for key, what in _NEED_INIT.items():
        if key in flat and "init" not in flat:
            raise UsageError(f"{where(key)}{key} needs init, {what}.")
    fixed = [key for key in flat if key.startswith("model.") and key != _MTP_LAYERS]
    if "init" in flat and fixed:
        raise UsageError(
            f"{where(fixed[0])}{fixed[0]} cannot be set with init, whose model decides "
            f"the architecture. Remove the [model] table, except for {_MTP_LAYERS}."
        )
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *tables, name = key.split(".")
        node = tree
        for table in tables:
            node = node.setdefault(table, {})
        node[name] = node.get(name, {}) if isinstance(value, Mapping) else value
    try:
        config = Config.model_validate(tree)
    except ValidationError as errors:
        # pydantic also reports a list as too short when all its entries are invalid.
        found = [e for e in errors.errors() if not (e["type"] == "too_short" and e["input"])]
        raise UsageError("\n".join(KEYS.explain(e, where) for e in found[:5])) from None
    if config.init:
        given = config.data.model_fields_set
        defaults = {key: value for key, value in _FINE_TUNING.items() if key not in given}
        data = DataConfig.model_construct(given, **vars(config.data) | defaults)
        config = config.model_copy(update={"data": data})
    is_pipeline = config.mesh and parse_mesh_sizes(config.mesh)[-1] > 1
    return config.replace({"zero.stage": 3}) if is_pipeline and "zero.stage" not in flat else config


def dotted_items(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested tables under dotted keys."""
    for key, value in tree.items():
        name = f"{prefix}{key}"
        # An empty table is kept if it turns a feature on, or if its name is a mistake.
        if isinstance(value, Mapping) and (
            value or (KEYS.get(name) and not KEYS.is_optional(name))
        ):
            yield from dotted_items(value, f"{name}.")
        else:
            yield name, value
