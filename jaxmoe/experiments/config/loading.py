"""The `Config` class, and its loading from a TOML file with dotted-key overrides."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, ValidationError

from jaxmoe.data.config import DataConfig, anchored
from jaxmoe.data.text import read_text
from jaxmoe.errors import UsageError, either
from jaxmoe.experiments.config.model import LossConfig, ModelConfig
from jaxmoe.experiments.config.objectives import ObjectiveConfig, SftConfig
from jaxmoe.experiments.config.optimizer import (
    AdamWConfig,
    OptimizerConfig,
    RsqrtConfig,
    ScheduleConfig,
)
from jaxmoe.experiments.config.routing import AutoConfig, DispatcherConfig, RouterConfig, TopKConfig
from jaxmoe.experiments.config.training import LoraConfig, LossScaleConfig, ZeroConfig
from jaxmoe.utils.schema import Count, Kind, Natural, Patterns, Positive, Section, Text
from jaxmoe.utils.units import format_mesh, parse_memory, parse_mesh_sizes

MAX_CONFIG_BYTES = 1 << 20
# tomllib's time and memory grow with the square of a key's parts. Our keys have up to three.
MAX_KEY_PARTS, MAX_DOTS = 32, 1 << 16
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{MAX_KEY_PARTS}}}")
_OBJECTIVE_PATHS = [f"objective.{k}" for c in ObjectiveConfig.kinds().values() for k in c.paths]
_PATHS = ("init", "data.path", "data.eval_path", "data.tokenizer", *_OBJECTIVE_PATHS)
_MTP_LAYERS = "model.mtp_layers"  # With `init`, how many of its MTP layers are trained.
# Data defaults with `init`. A run replaces the first two once it has read its data.
_FINE_TUNING = {"batch_size": 8, "seq_len": 128, "holdout_rows": 64}
# Replacements for pydantic's messages that do not fit the sentence in `_explain`.
_RULES = {
    "int_parsing_size": f"should be a whole number that is not negative and below {2**31:,}",
    "too_short": "should have at least one entry",
    "tuple_type": "should be a list",
}
_OFF = ("none", "null", "false", "off")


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
    frozen: Patterns = ()
    lora: LoraConfig | None = None
    objective: SerializeAsAny[ObjectiveConfig] = SftConfig()
    eval_every: Natural = 100
    save_every: Natural = 250
    keep_checkpoints: Count = 3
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


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML within the limits on dots and nesting. Raise `ValueError` for any fault."""
    if text.count(".") > MAX_DOTS:
        raise ValueError(f"it has more than {MAX_DOTS:,} dots")
    if _DEEP_KEY.search(text):
        raise ValueError(f"a dotted key has more than {MAX_KEY_PARTS} parts")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse_override(text: str) -> tuple[str, Any]:
    """Parse `router.k=1` as a key and a value. A value that is not valid TOML is a string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise UsageError(f"Cannot read {text!r}. Write KEY=VALUE, such as router.k=1.")
    if (key in _PATHS or key.endswith("revision")) and not value.startswith(('"', "'", '["', "['")):
        return key, value or None
    try:
        return key, parse_toml(f"value = {value}")["value"]
    except ValueError:
        return key, value or None


def format_override(key: str, value: Any) -> str:
    """Return the text that `parse_override` reads as this key and value."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    bare = f"{key}={'' if value is None else value}"
    exact = parse_override(bare) == (key, value)
    return bare if exact else f"{key}={_inline(value)}"


def _inline(value: Any) -> str:
    """Format a TOML value on one line. Apart from tables, that is the same as JSON."""
    if isinstance(value, Mapping):
        pairs = (f"{key} = {_inline(entry)}" for key, entry in value.items() if entry is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return json.dumps(value, ensure_ascii=False)


def _validate(
    values: dict[str, Any], overrides: Mapping[str, Any], file: Path | None = None, text: str = ""
) -> Config:
    flat: dict[str, Any] = {}
    in_file: dict[str, str | None] = {}  # a key as the file spells it

    def where(key: str) -> str:
        return _locate(written, file, text) if (written := in_file.get(key)) else ""

    for source, folder in ((values, file and file.parent), (dict(dotted_items(overrides)), None)):
        for written, value in source.items():
            try:
                key = _full_key(written, table=isinstance(value, Mapping | None))
                value = _anchor(key, value, folder)
            except UsageError as error:
                place = _locate(written, file, text) if folder else ""
                raise UsageError(f"{place}{error}") from None
            if value is None:
                flat = {k: v for k, v in flat.items() if not f"{k}.".startswith(f"{key}.")}
            else:
                flat[key], in_file[key] = value, written if folder else None
    if "revision" in flat and "init" not in flat:
        raise UsageError(f"{where('revision')}revision needs init, a model's name on the hub.")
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
        raise UsageError("\n".join(_explain(e, where) for e in found[:5])) from None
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
        if isinstance(value, Mapping) and (value or (KEYS.get(name) and not _is_optional(name))):
            yield from dotted_items(value, f"{name}.")
        else:
            yield name, value


def _is_optional(table: str) -> bool:
    """Return whether a table, such as `lora`, is off unless it is given."""
    parent, _, name = table.rpartition(".")
    field = (KEYS.get(parent) or Config).model_fields.get(name)
    return field is not None and field.default is None


def _keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, type[Section] | None]]:
    """Yield every dotted key, with its class if it is a table."""
    classes = section.kinds().values() if issubclass(section, Kind) else [section]
    fields = {name: field for each in classes for name, field in each.model_fields.items()}
    for name, field in fields.items():
        table = _table_in(field.annotation)
        yield prefix + name, table
        if table:
            yield from _keys(table, f"{prefix}{name}.")


def _table_in(annotation: Any) -> type[Section] | None:
    if type(annotation) is type(Section):
        return annotation
    return next(filter(None, map(_table_in, get_args(annotation))), None)


KEYS = dict(_keys(Config))


def _full_key(key: str, table: bool) -> str:
    """Check a key, and expand a table's name to its main key: `zero` becomes `zero.stage`."""
    if key not in KEYS:
        raise UsageError(f"Unknown key {key!r:.100}. {_suggest(key[:100])}")
    if table or (section := KEYS[key]) is None:
        return key
    if section.main is None:
        example = next(iter(section.model_fields))
        raise UsageError(f"{key} is a table. Set a key in it, such as {key}.{example}.")
    return f"{key}.{section.main}"


def _suggest(key: str) -> str:
    table, _, name = key.lower().replace("-", "_").rpartition(".")
    name = {"lr": "learning_rate", "name": "kind", "type": "kind", "top_k": "k"}.get(name, name)
    siblings = {k.rpartition(".")[2]: k for k in KEYS if k.rpartition(".")[0] == table}
    close = (
        [siblings[name]]
        if name in siblings
        else [k for k in KEYS if k.rpartition(".")[2] == name][:3]
        or [siblings[n] for n in difflib.get_close_matches(name, siblings, 1)]
        or difflib.get_close_matches(key, KEYS, 1, 0.7)
    )
    if close:
        return f"Did you mean {either(close)}?"
    return f"Use {either(siblings or Config.model_fields)}."


def _locate(key: str, file: Path | None, text: str) -> str:
    """Return `file, line N: ` for a key, by searching the text, as tomllib keeps no positions."""
    table, key = "", f"{key}."
    for number, line in enumerate(re.sub(r"[ \t\"']", "", text).split("\n"), 1):
        if header := re.match(r"\[([\w.-]{1,100})\]", line):
            table = f"{header[1]}."
        elif "=" in line and key.startswith(f"{table}{line.partition('=')[0]}."):
            return f"{file}, line {number}: "
    return f"{file}: "


def _anchor(key: str, value: Any, folder: Path | None) -> Any:
    """Make a path absolute, looking in the config's folder first and then in the current one."""
    if key in _PATHS and isinstance(value, str | os.PathLike) and "\0" in str(value):
        raise UsageError(f"{key} holds a NUL character, which no path can. Remove it.")
    if key in ("data.path", "data.eval_path", "data.sources"):
        return anchored(value, folder)
    if key in _OBJECTIVE_PATHS and isinstance(value, list | tuple):
        return [_anchor(key, entry, folder) for entry in value]
    if key in _OBJECTIVE_PATHS and isinstance(value, str) and ".py:" in value:
        file, _, function = value.rpartition(":")
        return f"{_anchor(key, file, folder)}:{function}"
    if key not in _PATHS or not isinstance(value, str | os.PathLike) or not os.fspath(value):
        return value
    if (key, value) == ("data.tokenizer", "bytes"):
        return value
    path = os.path.expanduser(value)
    for candidate in (os.path.join(folder or "", path), path):
        if os.path.lexists(candidate):
            return os.path.abspath(candidate)
    return path  # a hub name, or a mistake that is reported when it is read


def _explain(error: Mapping[str, Any], where: Callable[[str], str]) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "missing":
        return f"{key} is missing, and its table needs it."
    unset = _how_to_unset(key, error["input"])
    if error["type"] == "value_error":
        return f"{where(key)}{key}: {error['ctx']['error']}{unset}"
    rule = error["msg"].partition(", unable")[0].partition(", got")[0].partition(" ")[2]
    try:
        given = f"{error['input']!r:.60}"
    except (ValueError, RecursionError):  # more digits or brackets than Python prints
        given = "a value of that size"
    return f"{where(key)}{key} {_RULES.get(error['type'], rule)}, not {given}.{unset}"


def _how_to_unset(key: str, value: Any) -> str:
    """Say how to remove a key, if its refused value was meant to turn it off."""
    if not (isinstance(value, str | bool) and str(value).lower() in _OFF and key in KEYS):
        return ""
    table, _, name = key.rpartition(".")
    if (section := KEYS.get(table)) and section.main == name and _is_optional(table):
        key = table
    return f" To unset {key}, leave it out, or give it no value: --set {key}="
