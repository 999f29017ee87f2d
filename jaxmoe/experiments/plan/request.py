"""From a config, or a Hugging Face `config.json`, to a workload and the command that trains it."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmoe.experiments import build
from jaxmoe.experiments.config import Config, flatten, format_override, load_config
from jaxmoe.experiments.plan.estimate import Estimate
from jaxmoe.experiments.units import format_mesh
from jaxmoe.experiments.workload import Workload, from_config
from jaxmoe.models import read_config

What = Config | str | os.PathLike[str] | None

# A published model is planned as it would be pretrained, unless told otherwise.
_PUBLISHED = {"precision": "bf16", "data.seq_len": 4096}
_PUBLISHED_ROWS = 4
_PLANNED = ("mesh", "zero", "zero.stage", "microbatches")
_FLAGS = ("init", "precision")


@dataclass(frozen=True)
class Request:
    """`jaxmoe train` reads `config` from `file`, if there is one, and `settings`."""

    config: Config
    file: Path | None
    settings: dict[str, Any]
    workload: Workload
    notes: list[str]

    def command(self, row: Estimate, cpu: bool) -> str:
        settings = {key: value for key, value in self.settings.items() if key not in _PLANNED}
        # The default depends on the stage, and all rows were planned with one.
        remat = build.resolve(self.config).remat
        if build.resolve(self.config.replace({"zero.stage": row.zero})).remat != remat:
            settings["remat"] = remat
        if (row.microbatches, self.config.microbatches) != (1, 1):
            settings["microbatches"] = row.microbatches
        words = ["jaxmoe", "train", *([str(self.file)] if self.file else [])]
        words += ["--mesh", format_mesh(row.data, row.expert), "--zero", str(row.zero)]
        for key, value in settings.items():
            flag = key in _FLAGS and value
            words += [f"--{key}", str(value)] if flag else ["--set", format_override(key, value)]
        return shlex.join(words + ["--cpu-devices", str(row.data * row.expert)] * cpu)


def read_request(what: What, overrides: Mapping[str, Any], devices: int) -> Request:
    file = None if what is None or isinstance(what, Config) else Path(what).expanduser()
    settings, published = dict(flatten(overrides)), None
    if isinstance(what, Config):
        defaults = load_config(None, {"init": what.init}).flat() | {"init": None}
        settings = {k: v for k, v in what.flat().items() if v != defaults.get(k)} | settings
    elif file and (file.suffix.lower() == ".json" or (file / "config.json").is_file()):
        published = read_config(file)
        folder = file if file.is_dir() else file.parent
        defaults = _PUBLISHED | {"data.batch_size": devices * _PUBLISHED_ROWS}
        file, settings = None, {"init": str(folder), **defaults, **settings}
    config = what.replace(overrides) if isinstance(what, Config) else load_config(file, settings)
    notes = []
    if config.data.batch_size % devices and "batch_size" not in config.data.model_fields_set:
        settings["data.batch_size"] = config.data.batch_size + -config.data.batch_size % devices
        config = config.replace({"data.batch_size": settings["data.batch_size"]})
        notes.append("The default batch was rounded up to suit the devices.")
    if published:
        notes.append("To train, --init needs the model's weights beside its config.json.")
    elif config.init:
        published = read_config(config.init)
    resolved, data = build.resolve(config), config.data
    workload = from_config(
        resolved, build.model_config(resolved, published), build.batch_shapes(config)
    )
    assumed = (
        f"A batch is {data.batch_size:,} rows of {data.seq_len:,} tokens, in {config.precision} "
        f'with remat "{resolved.remat}".'
    )
    return Request(config, file, settings, workload, [assumed, *notes])
