"""The two things that can be swept, a config or a `Workload`, and how settings apply to each."""

import dataclasses
import functools
import hashlib
import inspect
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxmoe.errors import UsageError, check_choice, check_count, either
from jaxmoe.experiments.command import settings_of, train_command
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.run.job import Job, prepare
from jaxmoe.experiments.sweep.layer_overrides import TRANSPORTS, with_overrides
from jaxmoe.experiments.sweep.results import key_of
from jaxmoe.experiments.workload import TRAINER_OPTIONS, Workload, from_config
from jaxmoe.mesh import parse_mesh_shape
from jaxmoe.models.hf.files import list_tensors
from jaxmoe.models.hf.hub import locate
from jaxmoe.sharding import Zero
from jaxmoe.utils.dtypes import DTYPES
from jaxmoe.utils.files import TrackedFile

Settings = dict[str, Any]

# The config key that each of these grid keys is short for.
CONFIG_KEYS = {"zero": "zero.stage", "transport": "transport.kind"}
_PATH_KEYS = {
    "init",
    "revision",
    "data",
    "data.path",
    "data.sources",
    "data.eval_path",
    "data.tokenizer",
}
_RUN_KEYS = ("steps", "epochs", "eval_every", "save_every", "keep_checkpoints")


class InputFiles(NamedTuple):
    """The data and weight files that a sweep reads, and their digests by name."""

    digests: dict[str, str]
    files: list[TrackedFile]

    @staticmethod
    def of(groups: dict[str, Sequence[TrackedFile]]) -> "InputFiles":
        digests = {name: key_of([file.digest for file in files]) for name, files in groups.items()}
        return InputFiles(digests, [file for files in groups.values() for file in files])


def add_input_files(job: Job, groups: dict[str, Sequence[TrackedFile]], version: str = "") -> None:
    """Add the files that a run reads to `groups`. Each `version` of a model is hashed once."""
    groups |= {corpus.name: corpus.tokens.files for corpus in job.task.corpora}
    init, tokenizer = job.config.init, job.config.data.tokenizer
    name = f"the model {init}{version}"
    if init and job.stage:
        step = RunFolder(Path(init)).checkpoints / f"step-{job.config.init_step:08}"
        groups[name] = _tracked([step / "checkpoint.json"])
    elif init and name not in groups:
        folder = locate(init, job.config.revision).fetch_weights()
        weights = sorted({tensor.file for tensor in list_tensors(folder).values()})
        beside = [weights[0].with_name(f"{stem}.json") for stem in ("config", "tokenizer")]
        groups[name] = _tracked(weights + beside)
    if tokenizer and job.tokenizer:
        paths = [Path(tokenizer), Path(tokenizer, "tokenizer.json")]
        groups[f"the tokenizer {tokenizer}"] = _tracked(paths)


def _tracked(paths: Iterable[Path]) -> list[TrackedFile]:
    return [TrackedFile.now(path) for path in paths if path.is_file()]


@dataclass(frozen=True)
class ConfigTarget:
    config: Config
    file: Path | None = None  # the config's file, if it has one

    def defaults(self) -> Settings:
        config = self.config
        kinds = {"precision": config.precision, "transport": config.transport.kind}
        placed = {"rebalance_every": config.rebalance_every} if config.rebalance_every else {}
        return {"zero": config.zero.stage, **kinds, **placed}

    @property
    def microbatches(self) -> int:
        return self.config.microbatches

    def check(self, key: str, value: Any) -> Any:
        """Refuse a value that the key cannot take, and return it in the config's spelling."""
        if key == "memory":
            raise UsageError("memory is a limit, not a setting to sweep. Give it with --memory.")
        if key in _RUN_KEYS:
            hint = " The timed steps are set by --steps." * (key == "steps")
            warnings.warn(
                f"A sweep times single steps, so {key} changes nothing.{hint}", stacklevel=2
            )
        changed = ConfigTarget(self.config.replace({key: value}))
        spelt = (changed.config.flat() | changed.defaults()).get(key, value)
        # A row must equal itself once read back from JSON, which has no tuples.
        if isinstance(spelt, tuple):
            return spelt[0] if len(spelt) == 1 else list(spelt)
        return spelt

    def describe(self) -> Any:
        """Return the settings that must stay the same for a sweep to resume."""
        return self.config.replace({"mesh": None}).flat()

    def inputs(self, variants: Sequence[Settings]) -> InputFiles:
        """Find the input files of the config, and of any `variants` that name other files."""
        groups: dict[str, Sequence[TrackedFile]] = {}
        for settings in [{}, *(variant for variant in variants if variant.keys() & _PATH_KEYS)]:
            add_input_files(self._job(settings, plain=True), groups)
        return InputFiles.of(groups)

    def workload(self, settings: Settings, plain: bool) -> tuple[Workload, int]:
        """Return a point's workload and seed. `plain` drops the ZeRO and transport options."""
        job = self._job(settings, plain)
        model: Any = job.model
        if job.source and "mesh" in settings:
            model = job.load_weights(adapters=False)  # the workload adds its own
        workload = from_config(job.config, model, jax.tree.map(np.asarray, job.task.batch(0)))
        model = with_overrides(workload.model, settings.get("routing", "real"), None)
        return workload.replace(model=model), job.config.seed

    def command(self, settings: Settings, plain: bool, simulated: bool, memory: int | None) -> str:
        """Return a point's `jaxmoe train` command, with only what differs from the config."""
        words = {} if self.file else settings_of(self.config)
        shape, defaults = parse_mesh_shape(settings["mesh"]), self.defaults()
        if plain:  # the one-device point ran without these tables
            given = {key.partition(".")[0] for key in settings_of(self.config)}
            for table in sorted(given & {"zero", "transport"}):
                words = {k: v for k, v in words.items() if not k.startswith(f"{table}.")}
                words[table], defaults[table] = None, settings[table]
        if self.config.mesh and parse_mesh_shape(self.config.mesh).pipeline > 1:
            # The stage may be a pipeline's default of 3, which another mesh would not get.
            del defaults["zero"]
        if self.config.init:  # a run would choose these, so name what was measured
            words |= {key: self.config.flat()[key] for key in ("data.seq_len", "data.batch_size")}
            del defaults["precision"]
        for key, value in settings.items():
            if key != "routing" and (key not in defaults or value != defaults[key]):
                words[CONFIG_KEYS.get(key, key)] = value
        if memory and self.config.memory and self.config.memory < memory:
            words["memory"] = memory  # the config's lower limit would refuse the run
        return train_command(self.file, words, shape.devices if simulated else None)

    def _job(self, settings: Settings, plain: bool) -> Job:
        config = self.config.replace({"zero": None, "transport": None} if plain else {})
        overrides = {key: value for key, value in settings.items() if key != "routing"}
        # Turn off the run's rough memory check: the sweep checks the compiled step instead.
        config = config.replace({"mesh": "1x1"} | overrides | {"memory": "1000PB"})
        return prepare(config, as_written=True)


@dataclass(frozen=True)
class WorkloadTarget:
    own: Workload

    def __post_init__(self) -> None:
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(self.own.batch)):
            raise UsageError("A sweep runs the model, so its batch must hold arrays, not shapes.")

    def defaults(self) -> Settings:
        options = self.own.options
        return {"zero": self.own.zero.stage, "precision": options["precision"], "transport": "auto"}

    @property
    def microbatches(self) -> int:
        return self.own.options["microbatches"]

    def check(self, key: str, value: Any) -> Any:
        choices: dict[str, Any] = {"zero": range(4), "precision": DTYPES, "transport": TRANSPORTS}
        if key in choices:
            check_choice(key, value, choices[key])
        elif key == "rebalance_every":
            check_count(key, value, minimum=0)
        elif key not in TRAINER_OPTIONS:
            try:
                if isinstance(self.own.model, nnx.Module):
                    raise TypeError
                inspect.signature(self.own.model).bind_partial(None, **{key: value})
            except TypeError:
                raise UsageError(
                    f"Neither Trainer nor the model's function takes {key!r}. Sweep mesh, routing, "
                    f"transport, {either(TRAINER_OPTIONS)}, or a keyword of model(rngs, ...)."
                ) from None
        return value

    def describe(self) -> Any:
        # The `frozen` filter's repr holds its address, which differs between processes.
        # Stored sweeps have no tf32, so it counts only where it is on.
        left_out = {"frozen"} if self.own.options["tf32"] else {"frozen", "tf32"}
        return {name: repr(x) for name, x in self.own.options.items() if name not in left_out}

    def inputs(self, variants: Sequence[Settings]) -> InputFiles:
        digests = {
            "the set of trained parameters": key_of(sorted(self.own.abstract_model().trainable))
        }
        if isinstance(self.own.model, nnx.Module):
            state = nnx.state(self.own.model, nnx.Not(nnx.RngKey))
            digests["the model's state"] = key_of(list(map(digest_of, jax.tree.leaves(state))))
        return InputFiles(digests, [])

    def workload(self, settings: Settings, plain: bool) -> tuple[Workload, int]:
        settings = self.defaults() | settings
        stage, transport = settings.pop("zero"), settings.pop("transport")
        routing, _ = settings.pop("routing", "real"), settings.pop("mesh", None)
        settings.pop("rebalance_every", None)
        options = {key: settings.pop(key) for key in settings.keys() & TRAINER_OPTIONS.keys()}
        zero = Zero() if plain else dataclasses.replace(self.own.zero, stage=stage)
        model = functools.partial(self.own.model, **settings) if settings else self.own.model
        model = with_overrides(model, routing, None if transport == "auto" else transport)
        return self.own.replace(model=model, zero=zero, **options), 0


Target = ConfigTarget | WorkloadTarget


def digest_of(array: Any) -> str:
    return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()
