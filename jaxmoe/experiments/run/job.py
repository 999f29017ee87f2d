"""Start-up: check a config against the model, the devices and the data, cheapest checks first."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jaxmoe import __version__
from jaxmoe.distributed.devices import choose_mesh, find_devices, request_devices
from jaxmoe.errors import UsageError
from jaxmoe.experiments.architecture import Architecture, describe
from jaxmoe.experiments.config import Config, build
from jaxmoe.experiments.dataset import pin_data, read_tokenizer
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.plan.floor import least_bytes
from jaxmoe.experiments.run.fitting import Fitter
from jaxmoe.experiments.run.init_model import InitModel, check_is_model, read_init
from jaxmoe.experiments.run.preflight import (
    balance_notice,
    check_batch,
    check_config,
    check_early_stopping,
    check_memory,
    check_mesh,
    warn_about_export,
)
from jaxmoe.experiments.tasks import task_class
from jaxmoe.experiments.tasks.choices import Choices, sums_over_rows, with_stored_choices
from jaxmoe.experiments.tasks.custom import batch_keys
from jaxmoe.experiments.tasks.language_model import LanguageModel
from jaxmoe.experiments.tasks.task import BUILT_IN, CustomParts, Setup, Task
from jaxmoe.experiments.trained.base import load_base
from jaxmoe.experiments.trained.new_stage import NewStage
from jaxmoe.experiments.trained.overlap import describe_held_out
from jaxmoe.experiments.trained.stage import Stage
from jaxmoe.mesh import MeshShape
from jaxmoe.models import Source, Transformer, TransformerConfig, from_hf, read_config
from jaxmoe.models.hf.hub import is_hub_name
from jaxmoe.training import Trainer
from jaxmoe.training.abstract_model import ModelSource
from jaxmoe.utils.units import format_mesh


@dataclass(frozen=True)
class Job:
    """A checked run, ready to compile.

    Attributes:
        config: The config, with every default filled in.
        model: The built-in model's config, or the custom model.
        source: The `init` model's config and tokenizer files.
        tokenizer: The files that `data.tokenizer` names.
        info: The content of `run.json`.
        fitter: For a fine-tune, finds the settings that fit in the devices' memory.
        stage: Loads the weights, if `init` is a run.
    """

    config: Config
    model: TransformerConfig | ModelSource
    task: Task
    mesh: Mesh
    source: Source | None
    tokenizer: Source | None
    info: dict[str, Any]
    fitter: Fitter | None = None
    stage: Stage | None = None

    def trainer(self) -> Trainer:
        arguments = build.trainer_arguments(self.config, self.model)
        arguments["loss_fn"] = self.task.loss_fn
        return Trainer(**arguments, mesh=self.mesh)

    def load_weights(self, adapters: bool = True) -> Transformer | None:
        """Read the `init` model onto the mesh, with any `adapters` that come from another run."""
        config = self.config
        if not (config.init and self.source):
            return None
        if self.stage:
            return self.stage.load(config, self.mesh, "Pass its new folder with --init.", adapters)
        options = build.model_options(config, self.source.config)
        if config.lora:
            fix = "Pass the model that the run started from with --init."
            return load_base(config, self.source, self.mesh, config.precision, options, fix)
        return from_hf(config.init, self.mesh, revision=config.revision, **options)


def prepare(
    given: Config,
    custom: CustomParts = BUILT_IN,
    *,
    cpu_devices: int | None = None,
    devices: list[jax.Device] | None = None,
    earlier: RunFolder | None = None,
    say: Say = lambda _: None,
    as_written: bool = False,
) -> Job:
    """Check a config, read its data, and choose the settings that it omits.

    Args:
        given: The config as the user wrote it.
        custom: The loss, model or batches that replace the built-in ones.
        cpu_devices: Simulate this many CPU devices.
        devices: The result of `find_run_devices`, if the caller has it.
        earlier: The run to resume.
        say: Gets the lines for the user.
        as_written: Give a fine-tune the plain defaults, and choose nothing for it.
    """
    # The config, and the `init` model's files.
    if as_written and given.objective.kind != "sft":
        raise UsageError(
            "A sweep of layouts times next-token prediction, not objective = "
            f'"{given.objective.kind}". Add --set objective= and give it text or conversations, or '
            "sweep a key that changes the result, such as optimizer.learning_rate."
        )
    if given.init and custom.model is not None:
        raise UsageError("init and model both give the model. Leave one out.")
    given = given if custom.data else pin_data(given, earlier, say)
    kind = task_class(given, custom)
    devices = devices or find_run_devices(given, cpu_devices, earlier)
    start = _Start(kind, custom, devices, not cpu_devices, earlier, as_written)
    if given.init and is_hub_name(given.init) and not (earlier or as_written or custom.names):
        # A run that cannot fit is refused from config.json alone, before the weights are fetched.
        check_is_model(given)
        unfetched = InitModel(read_config(given.init, revision=given.revision))
        start.lay_out(start.choices(given, unfetched), lambda _: None)
    given, init = read_init(given, earlier, say)
    source, stage, choices = init.source, init.stage, start.choices(given, init)
    check_config(given, choices, custom, None if earlier or stage else source)

    # The model, the mesh, and a lower bound on memory.
    model, mesh, devices, fitter = start.lay_out(choices, say)
    built_in, shape, layers = custom.model is None, MeshShape.of(mesh), model.placed_layers(mesh)
    parameters, trained = model.count_parameters(choices.config)

    # The data, and the settings that follow from it.
    tokenizer = read_tokenizer(given, earlier)
    setup = Setup(choices, model, shape, mesh, custom, source, tokenizer, earlier, say, stage)
    data = kind.read_data(setup)
    if choices.config.epochs is not None:
        raise UsageError("epochs needs the config's data, which this run does not read. Set steps.")
    if source and not custom.data:
        _choose_layout(choices, model, shape, custom, fitter)
    for line in choices.report():
        say(line)
    task = kind(setup, data)
    if isinstance(stage, NewStage) and isinstance(task, LanguageModel):
        for line in describe_held_out(stage.earlier, task.dataset):
            say(line)

    # The final config.
    config, transformer = choices.resolved, choices.transformer
    check_early_stopping(config, task.evaluates)
    if source:
        trained_on = {"data.seq_len": task.info.get("positions", config.data.seq_len)}
        warn_about_export(config.replace(trained_on), transformer, source)
    if layers and custom.loss_fn is None:
        say(balance_notice(config, None if stage else source))
    if not built_in and given.optimizer.learning_rate is None:
        rate = config.optimizer.learning_rate
        say(f"Learning rate: {rate}, the built-in model's. Set optimizer.learning_rate for yours.")
    if config.lora:  # the data may have added token rows
        trained = model.count_adapters(config)
    info = {
        **_describe_devices(mesh, devices),
        "kernel": model.kernel(mesh, config.precision),
        "split": model.split,
        "layers": layers,
        "parameters": parameters,
        "trained_parameters": trained,
        **({"base": model.describe_base(config)} if config.lora else {}),
        "data": task.info,
        **({} if config.objective.kind == "sft" else {"objective": config.objective.kind}),
        **({"own": custom.names} if custom.names else {}),
    }
    trainable = transformer if custom.model is None else custom.model
    return Job(config, trainable, task, mesh, source, tokenizer, info, fitter, stage)


@dataclass(frozen=True)
class _Start:
    """The part of start-up that needs neither the data nor the weights."""

    kind: type[Task]
    custom: CustomParts
    devices: list[jax.Device]
    chooses_devices: bool
    earlier: RunFolder | None
    as_written: bool

    def choices(self, given: Config, init: InitModel) -> Choices:
        """Fill in the objective's defaults, and what a resumed run chose when it began."""
        automatic = bool(given.init) and not (self.earlier or self.as_written)
        choices = Choices(given, init.model, init.balance_coef, automatic)
        defaults = self.kind.defaults(choices)
        if self.earlier:
            choices.config = with_stored_choices(given, self.earlier, defaults)
        choices.choose(defaults, f"to suit objective={given.objective.kind}")
        return choices

    def lay_out(
        self, choices: Choices, say: Say
    ) -> tuple[Architecture, Mesh, list[jax.Device], Fitter | None]:
        """Choose the devices, the mesh and the precision. Refuse a run that no layout can fit."""
        custom, devices, given = self.custom, self.devices, choices.config
        model = describe(choices.transformer if custom.model is None else custom.model)
        if devices[0].platform == "cpu" and self.chooses_devices:
            devices = _simulated_devices(given, devices, self.earlier, say)
        sizes = given.mesh or _last_mesh(self.earlier, devices)
        mesh = choose_mesh(sizes, devices, model.splittable, say)
        shape, fitter = MeshShape.of(mesh), None
        choices.set({"mesh": format_mesh(*shape)})
        check_mesh(choices.config, model, mesh)
        if choices.automatic:
            choices.precision(devices[0])

        if custom.data:
            choices.set(batch_keys(custom.data.first))
        elif not given.init:  # a fine-tune's batch depends on its data
            _choose_layout(choices, model, shape, custom)
        if given.init and not (custom.names or self.as_written):
            fitter = Fitter.of(choices, mesh, self.kind)
            fitter.check_floor(choices.config)
        elif custom.model is None:
            need = least_bytes(choices.resolved, choices.transformer, *shape)
            need += self.kind.reserved_bytes(choices.config, choices.transformer, mesh)
            check_memory(need, given, mesh)
        return model, mesh, devices, fitter


def _choose_layout(
    choices: Choices,
    model: Architecture,
    shape: MeshShape,
    custom: CustomParts,
    fitter: Fitter | None = None,
) -> None:
    """Check the batch against the mesh, and choose the microbatches, ZeRO and recomputation."""
    config, stages = choices.resolved, {}
    if shape.pipeline > 1 and choices.is_open("microbatches") and custom.loss_fn is None:
        transformer = choices.transformer if custom.model is None else model.transformer
        if transformer and sums_over_rows(config, transformer):
            stages = {"microbatches": shape.pipeline}
    check_batch(config.replace(stages), shape, model)
    if fitter:
        fitter.choose(choices)
    choices.choose(stages, "one per pipeline stage; the loss is unchanged")


def find_run_devices(
    config: Config, cpu_devices: int | None, earlier: RunFolder | None
) -> list[jax.Device]:
    """Start JAX. Without accelerators, simulate as many devices as the run's mesh needs."""
    default = earlier.mesh() if earlier else "1x1" if config.init else None
    request_devices(cpu_devices, config.mesh or default)
    return find_devices(cpu_devices)


def _simulated_devices(
    config: Config, devices: list[jax.Device], earlier: RunFolder | None, say: Say
) -> list[jax.Device]:
    if config.init and not config.mesh and jax.process_count() == 1:
        # Simulated devices would share the same cores, and each would hold a copy of the model.
        devices = devices[: len(earlier.read_info()["devices"]) if earlier else 1]
    count = f"{len(devices)} device{'s' * (len(devices) > 1)}"
    say(f"No accelerator found: simulating {count} on the CPU.")
    return devices


def _last_mesh(earlier: RunFolder | None, devices: list[jax.Device]) -> str | None:
    """Return a resumed run's last mesh, if it has the same number of devices again."""
    if earlier is None:
        return None
    info = earlier.read_info()
    return earlier.mesh() if len(devices) in (len(info["devices"]), info["devices_found"]) else None


def _describe_devices(mesh: Mesh, found: list[jax.Device]) -> dict[str, Any]:
    return {
        "jaxmoe": __version__,
        "jax": jax.__version__,
        "mesh": MeshShape.of(mesh).named(),
        "platform": found[0].platform,
        "device_kind": found[0].device_kind,
        "processes": jax.process_count(),
        "devices": [{"id": d.id, "process": d.process_index} for d in mesh.devices.flat],
        "devices_found": len(found),
    }
