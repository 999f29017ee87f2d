"""The planner's input, read from a config or a Hugging Face model, and its `train` command."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmoe.data.config import as_tuple
from jaxmoe.data.files import matches_of
from jaxmoe.data.hub import hub_data
from jaxmoe.data.tokenizer import BYTES
from jaxmoe.errors import UsageError
from jaxmoe.experiments.command import settings_of, train_command
from jaxmoe.experiments.config import Config, build, load_config
from jaxmoe.experiments.config.freezing import count_parameters, trained_weights
from jaxmoe.experiments.config.loading import dotted_items
from jaxmoe.experiments.config.unused import unused_keys
from jaxmoe.experiments.folder.files import names_run
from jaxmoe.experiments.hardware import Hardware
from jaxmoe.experiments.plan.estimate import Estimate
from jaxmoe.experiments.plan.planner import Choices, Planner
from jaxmoe.experiments.trained.inheriting import start_stage
from jaxmoe.experiments.workload import Workload, from_config
from jaxmoe.models import TransformerConfig, read_config
from jaxmoe.models.flops import flops_per_token
from jaxmoe.models.hf.files import CONFIG, INDEX, WEIGHTS
from jaxmoe.models.hf.hub import is_hub_name
from jaxmoe.utils.files import refuse_sweep
from jaxmoe.utils.units import format_mesh

What = Config | str | os.PathLike[str] | None

# A published model is planned as it would be pretrained, unless told otherwise.
_PUBLISHED = {"precision": "bf16", "data.seq_len": 4096}
_PUBLISHED_ROWS = 4
PLANNED_KEYS = ("mesh", "zero", "zero.stage", "microbatches")
_REMATS = ("everything", "full", "matmuls", "none")
# Substitutes with the same buffers, which can be traced without the device.
_TRACED_AS = {"tokamax": "xla", "triton": "auto"}
_NO_FOLDER = "MODEL_FOLDER"


@dataclass(frozen=True)
class Request:
    """A config to plan for. `jaxmoe train` gets the same from `file`, if any, and `settings`."""

    config: Config
    file: Path | None
    settings: dict[str, Any]
    model: TransformerConfig
    workload: Workload
    notes: list[str]

    def planner(self, hardware: Hardware, devices: int) -> Planner:
        """Make a planner that tries the memory savings that the config does not fix."""
        config, zero = self.config, self.config.zero
        has_masters = config.precision == "bf16"
        offload_base: tuple[bool, ...] = (False,)
        if config.lora and hardware.name != "cpu":  # a CPU's memory is the host's
            offload_base = (False, True) if config.lora.offload is None else (config.lora.offload,)
        may_offload = hardware.name != "cpu" and zero.offload is None
        choices = Choices(
            remats=[config.remat] if config.remat else _REMATS,
            reuse_fp32_param=has_masters and zero.reuse_fp32_param is None,
            offload=may_offload and not config.lora,
            offload_base=offload_base,
            offload_adapters=may_offload and bool(config.lora),
        )
        routing = "even"
        if config.init:
            routing = "skewed" if config.rebalance_every == 0 else "placed"
        trained = trained_weights(config, self.model)
        useful = flops_per_token(self.model, config.data.seq_len, trained).total
        return Planner(self.workload, hardware, devices, choices, routing, useful)

    def changed(self, changes: Mapping[str, Any], cpu: bool) -> "Request":
        """Return the request with other values for keys that do not describe the model."""
        config, settings = self.config.replace(changes), self.settings | dict(changes)
        workload = traceable(build.resolve(config), self.model, cpu)
        return dataclasses.replace(self, config=config, settings=settings, workload=workload)

    def command(self, row: Estimate, cpu: bool, usable_bytes: float) -> str:
        # `zero=` still has to remove the file's other ZeRO options.
        settings = {k: v for k, v in self.settings.items() if k not in PLANNED_KEYS or v is None}
        settings |= {"mesh": format_mesh(*row.mesh), "zero.stage": row.zero}
        if max(row.microbatches, self.config.microbatches) > 1 or "microbatches" in self.settings:
            settings["microbatches"] = row.microbatches
        # The default depends on the stage.
        if row.remat != build.resolve(self.config.replace({"zero.stage": row.zero})).remat:
            settings["remat"] = row.remat
        for key in ("reuse_fp32_param", "offload"):
            if getattr(row, key) and not getattr(self.config.zero, key):
                settings[f"zero.{key}"] = getattr(row, key)
        if row.offload_base:
            settings["lora.offload"] = True
        if self.config.memory and self.config.memory < usable_bytes:
            settings["memory"] = int(usable_bytes)  # the config's lower limit would refuse the run
        return train_command(self.file, settings, row.mesh.devices if cpu else None)


def read_request(
    what: What, overrides: Mapping[str, Any], devices: int, cpu: bool = False, bf16: bool = True
) -> Request:
    """Read what is to be planned, for devices that may be CPUs or may lack bf16."""
    file = None if what is None or isinstance(what, Config) else Path(os.path.expanduser(what))
    settings, published, notes = dict(dotted_items(overrides)), None, []
    if chosen := [key for key in PLANNED_KEYS if settings.get(key) is not None]:
        notes.append(f"The plan chooses {' and '.join(chosen)} itself, and ignores your setting.")
    as_published = _PUBLISHED | {"data.batch_size": devices * _PUBLISHED_ROWS}
    if not bf16:
        as_published["precision"] = "fp32"
    if file:
        refuse_sweep(file)
    if isinstance(what, Config):
        settings = settings_of(what) | settings
    elif _names_hub_model(what):
        file, settings = None, {"init": what, **as_published, **settings}
    elif file and names_run(str(file)):
        file, settings = None, {"init": str(file), **as_published, **settings}
    elif file and (file.suffix.lower() == ".json" or (file / "config.json").is_file()):
        published = read_config(file, revision=settings.get("revision"))
        folder = file if file.is_dir() else file.parent
        if not (file.is_dir() or file.name == CONFIG):  # its folder may hold another model
            folder = Path(_NO_FOLDER)
        if not any((folder / name).is_file() for name in (WEIGHTS, INDEX)):
            notes.append(f"To train, --init needs a folder with the weights beside {CONFIG}.")
        file, settings = None, {"init": str(folder), **as_published, **settings}
    config = what.replace(overrides) if isinstance(what, Config) else load_config(file, settings)
    if names_run(config.init):
        config, stage = start_stage(config, weights=False)
        published = stage.model
    given = config.given_keys()
    if config.init:  # a run would choose these, so the command must name what was planned for
        usual = {key: config.flat()[key] for key in as_published} if cpu else as_published
        unsaid = {key: value for key, value in usual.items() if key not in given}
        config = config.replace(unsaid)
        settings |= {key: config.flat()[key] for key in as_published if key in unsaid or not file}
    if config.data.batch_size % devices and "data.batch_size" not in given:
        settings["data.batch_size"] = config.data.batch_size + -config.data.batch_size % devices
        config = config.replace({"data.batch_size": settings["data.batch_size"]})
        notes.append("The default batch was rounded up to suit the devices.")
    if config.init and not published:
        published = read_config(config.init, revision=config.revision)
    resolved, data = build.resolve(config), config.data
    if cpu and config.transport.kind == "ragged_all_to_all":
        raise UsageError('XLA has no ragged all-to-all for CPUs. Use transport = "all_to_all".')
    model = build.model_config(resolved, published)
    if config.frozen:
        count_parameters(model, config.frozen)
    for message in unused_keys(config, model, resolved.loss.balance_coef):
        warnings.warn(message, stacklevel=3)
    workload = traceable(resolved, model, cpu)
    notes += _unmet_needs(config, model)
    rows = f"{data.batch_size:,} row{'s' * (data.batch_size > 1)}"
    assumed = f"A batch is {rows} of {data.seq_len:,} tokens, in {config.precision}"
    assumed += f", with LoRA of rank {config.lora.rank}." if config.lora else "."
    return Request(config, file, settings, model, workload, [assumed, *notes])


def traceable(config: Config, model: TransformerConfig, cpu: bool) -> Workload:
    """Make a resolved config's workload, with kernels that can be traced without a GPU."""
    if not cpu and (kernel := _TRACED_AS.get(config.kernel)):
        model = dataclasses.replace(model, kernel=kernel)
    # The planner accounts for offloading itself, so one trace serves both ways.
    return from_config(without_offload(config), model, build.batch_shapes(config))


def without_offload(config: Config) -> Config:
    """Unset `lora.offload`. The rank keeps LoRA on, if that was the table's only key."""
    lora = config.lora
    return config.replace({"lora.offload": None, "lora.rank": lora.rank}) if lora else config


def _names_hub_model(what: What) -> bool:
    """Return whether `what` looks like `owner/model`, and not like a missing config file."""
    text = str(what).lower()
    return is_hub_name(what) and "/" in text and not text.endswith((".toml", ".json"))


def _unmet_needs(config: Config, model: TransformerConfig) -> Iterator[str]:
    """Yield what training still needs. These are only notes, as plans often precede the data."""
    data = config.data
    tokenizer = None if data.tokenizer == "bytes" else data.tokenizer
    trained = [data.path, *(source.path for source in data.sources or ())]
    for path in (
        each for paths in (*trained, data.eval_path, tokenizer) for each in as_tuple(paths)
    ):
        if not (matches_of(path) or hub_data(path)):
            yield f"To train, the command needs {path}, which is not here."
    if config.init and not any(trained):
        yield (
            "To train, add --data. The command fixes the batch above; without data.seq_len and "
            "data.batch_size, a fine-tune chooses both from its data, and a layout that fits."
        )
    if (kind := config.objective.kind) != "sft":
        yield (
            f"The figures are for next-token training. `jaxmoe train --check` also counts what "
            f"objective={kind} holds, and says whether that fits."
        )
    if config.lora and not config.init:
        yield "To train adapters, the command needs --init, in place of the [model] table."
    if not (any(trained) or tokenizer or config.init) and model.vocab_size < BYTES.vocab_size:
        yield f"To train, the command needs --data with tokens below {model.vocab_size}."
