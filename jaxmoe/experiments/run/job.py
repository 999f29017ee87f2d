"""A config made ready to run: every check that needs no compiling, cheapest first."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxmoe.data.batches import Dataset, load_dataset
from jaxmoe.data.tokenizer import BYTES, load_tokenizer, read_tokenizer_files
from jaxmoe.distributed.devices import choose_mesh, device_memory, find_devices, request_devices
from jaxmoe.errors import UsageError, either
from jaxmoe.experiments.config import Config, build, load_config
from jaxmoe.experiments.config.freezing import count_parameters
from jaxmoe.experiments.config.idle import idle_keys
from jaxmoe.experiments.run.folder import RunFolder
from jaxmoe.experiments.run.lower_bound import least_bytes
from jaxmoe.experiments.run.notices import balance_notice, token_notices, warn_about_export
from jaxmoe.kernels import choose_grouped
from jaxmoe.mesh import Placement, mesh_sizes, placement
from jaxmoe.models import Source, TransformerConfig, from_hf, read_source
from jaxmoe.models.hf.side_files import SETTINGS
from jaxmoe.training import Trainer, TrainState
from jaxmoe.utils.dtypes import DTYPES
from jaxmoe.utils.units import format_bytes, format_mesh


@dataclass(frozen=True)
class Job:
    """`config` is resolved. `source` is the `init` model's, `tokenizer` is `data.tokenizer`'s."""

    config: Config
    model: TransformerConfig
    mesh: Mesh
    dataset: Dataset
    source: Source | None
    tokenizer: Source | None
    info: dict[str, Any]

    def trainer(self) -> Trainer:
        return build.trainer(self.config, self.model, self.mesh)

    def imported_state(self) -> TrainState | None:
        """The first state, if the weights come from an `init` model."""
        if not (self.config.init and self.source):
            return None
        options = build.model_options(self.config, self.source.config)
        model = from_hf(self.config.init, self.mesh, **options)
        # By a trainer of its own, which would keep a second copy of the weights alive.
        return build.trainer(self.config, model, self.mesh).init()


def prepare(
    config: Config,
    *,
    cpu_devices: int | None = None,
    earlier: RunFolder | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Job:
    """Check `config` against the devices and the data. `earlier` is a run that it continues."""
    saved = earlier.source if earlier and earlier.source.is_dir() else config.init
    source = read_source(saved) if config.init and saved else None
    if source and not earlier:
        _check_side_files(source)
    given, config = config, build.resolve(config, _imported_coef(source, earlier))
    model = build.model_config(config, source.config if source else None)
    build.optimizer(config)
    build.trainer_options(config)
    for message in idle_keys(given, model, config.loss.balance_coef):
        warnings.warn(message, stacklevel=2)
    if source:
        warn_about_export(config, model, source)

    info = earlier.read_info() if earlier else None
    last_mesh = earlier.mesh() if earlier else None
    request_devices(cpu_devices, config.mesh or last_mesh)
    devices = find_devices(cpu_devices)
    if devices[0].platform == "cpu" and not cpu_devices:
        say(f"No accelerator found: simulating {len(devices)} devices on the CPU.")
    same = info and len(devices) in (len(info["devices"]), info["devices_found"])
    counts = [layer.num_experts for layer in model.layers]
    splittable = [model.d_hidden] if config.split == "hidden" else counts
    mesh = choose_mesh(config.mesh or (last_mesh if same else None), devices, splittable, say)
    config = config.replace({"mesh": format_mesh(*mesh_sizes(mesh))})
    layers = [_layer(i, count, config, mesh) for i, count in enumerate(counts) if count]
    _check_batch(config, mesh)
    if config.transport.kind == "ragged_all_to_all" and devices[0].platform == "cpu":
        raise UsageError('XLA has no ragged all-to-all for CPUs. Use transport = "all_to_all".')
    check_memory(least_bytes(config, model, *mesh_sizes(mesh)), config, mesh)
    parameters, trained = count_parameters(model, config.frozen)

    dataset, tokenizer, kind = _load_data(config, model, source, earlier, say)
    corpus = dataset.train
    origin = tokenizer or (source if config.data.tokenizer is None else None)
    # A stored run goes on even with a damaged file that it never needed.
    with suppress(UsageError) if earlier else nullcontext():
        for line in token_notices(config, origin, corpus.bos_id, corpus.eos_id, bool(kind)):
            say(line)
    if layers:
        say(balance_notice(config, source))
    described = {
        "jaxmoe": _version(),
        "jax": jax.__version__,
        "mesh": dict(zip(("data", "expert"), mesh_sizes(mesh), strict=True)),
        "platform": devices[0].platform,
        "device_kind": devices[0].device_kind,
        "processes": jax.process_count(),
        "devices": [{"id": d.id, "process": d.process_index} for d in mesh.devices.flat],
        "devices_found": len(devices),
        "kernel": _kernel(config, mesh),
        "split": config.split,
        "layers": layers,
        "parameters": parameters,
        "trained_parameters": trained,
        "data": {
            "name": corpus.name,
            "tokens": len(corpus.tokens),
            "fingerprint": dataset.fingerprint,
            "tokenizer": kind,
            "bos_id": corpus.bos_id,
            "eos_id": corpus.eos_id,
        },
    }
    return Job(config, model, mesh, dataset, source, tokenizer, described)


def open_run(
    path: str | os.PathLike[str], config: Config | None = None
) -> tuple[Config, TransformerConfig, Source | None]:
    """A run's config, its model's, and the `init` model's files, from its folder alone.

    `config` stands in for the folder's own, which is only the latest that the run had.
    """
    folder = RunFolder(Path(path))
    folder.read_info()
    config = config or load_config(folder.config)
    source = read_source(folder.source) if config.init else None
    return config, build.model_config(config, source.config if source else None), source


def check_memory(need: int, config: Config, mesh: Mesh) -> None:
    """Refuse a run whose devices have less than `need` bytes each."""
    have = config.memory or device_memory(mesh)
    if need > have:
        raise UsageError(
            f"This run needs at least {format_bytes(need)} of memory a device (an estimate), but "
            f"each has {format_bytes(have)}, so it cannot fit. Use a higher --zero, more "
            "microbatches or devices, or a smaller model or batch; `jaxmoe plan` lists what fits."
        )


def _layer(index: int, experts: int, config: Config, mesh: Mesh) -> dict[str, int]:
    data, expert = mesh_sizes(mesh)
    hidden = config.split == "hidden"
    place = Placement(expert, data, experts) if hidden else placement(experts, mesh)
    return {"layer": index, "experts": experts, **dataclasses.asdict(place)}


def _kernel(config: Config, mesh: Mesh) -> str:
    with jax.set_mesh(mesh):
        return choose_grouped(config.kernel, DTYPES[config.precision])


def _check_batch(config: Config, mesh: Mesh) -> None:
    size, unit = config.data.batch_size, mesh.size * config.microbatches
    if size % unit:
        near = [rows for rows in (size - size % unit, size - size % unit + unit) if rows]
        raise UsageError(
            f"A batch of {size} rows cannot be split over {mesh.size} devices x "
            f"{config.microbatches} microbatch{'es' * (config.microbatches > 1)}. Use "
            f"--set data.batch_size={either(near)}, or another multiple of {unit}."
        )


def _check_side_files(source: Source) -> None:
    """Refuse now what the export would stumble over after the training."""
    for name in SETTINGS:
        source.json(name)
    list(source.end_tokens())


def _imported_coef(source: Source | None, earlier: RunFolder | None) -> float | None:
    """The `init` model's balance coefficient. A run keeps the one that it has."""
    if source and earlier:
        with suppress(UsageError):  # the config that resumes it may be another file
            if (kept := load_config(earlier.config).loss.balance_coef) is not None:
                return kept
    return source.training_balance_coef if source else None


def _load_data(
    config: Config,
    model: TransformerConfig,
    source: Source | None,
    earlier: RunFolder | None,
    say: Callable[[str], None],
) -> tuple[Dataset, Source | None, str | None]:
    """The dataset, the files that `data.tokenizer` names, and which tokenizer there is, if any."""
    data, files = config.data, None
    if data.tokenizer not in (None, "bytes"):
        saved = earlier and earlier.tokenizer.is_dir() and earlier.tokenizer
        files = read_tokenizer_files(saved or Path(data.tokenizer))
        if not saved:
            _check_side_files(files)
    origin = files or (source if data.tokenizer is None else None)
    if origin and data.eos_id is None:
        data = data.model_copy(update={"eos_id": origin.eos_id})

    @functools.cache
    def tokenizer() -> Any:
        if origin:
            return load_tokenizer(origin, data.eos_id)
        if data.eos_id not in (None, BYTES.eos_id):
            raise UsageError(f"Byte-level text ends in {BYTES.eos_id}. Remove data.eos_id.")
        return BYTES

    dataset = load_dataset(
        data,
        tokenizer,
        vocab_size=model.vocab_size,
        seed=config.seed,
        say=say,
        pretrained=bool(source),
    )
    used = tokenizer.cache_info().currsize or data.tokenizer
    return dataset, files, ("tokenizer.json" if origin else "bytes") if used else None


def _version() -> str | None:
    try:
        return metadata.version("jaxmoe")
    except metadata.PackageNotFoundError:
        return None
