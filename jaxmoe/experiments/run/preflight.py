"""The checks and warnings that come before a run compiles anything."""

import math
import warnings
from contextlib import suppress

from jax.sharding import Mesh

from jaxmoe.distributed.devices import device_memory
from jaxmoe.errors import UsageError, either
from jaxmoe.experiments.architecture import Architecture, check_length
from jaxmoe.experiments.config import Config, build
from jaxmoe.experiments.config.unused import unused_keys
from jaxmoe.experiments.tasks.choices import Choices
from jaxmoe.experiments.tasks.task import CustomParts
from jaxmoe.mesh import MeshShape, divisors
from jaxmoe.models import Source, TransformerConfig
from jaxmoe.models.hf.load import prediction_tensors
from jaxmoe.models.hf.settings import to_settings, with_defaults
from jaxmoe.training.batch import check_batch_size, microbatches_per_stage
from jaxmoe.utils.units import format_bytes, format_mesh

CPU_ESTIMATE = (
    "The estimate is for the CPU that the run is on, which has other kernels than a GPU and cannot "
    "offload; `jaxmoe plan --hardware CARD` gives a GPU's."
)


def check_config(
    given: Config, choices: Choices, custom: CustomParts, checkpoint: Source | None
) -> None:
    """Refuse settings that contradict each other or the `checkpoint`. Warn of unused ones."""
    config = choices.resolved
    if config.lora and not config.init and custom.model is None:
        raise UsageError("LoRA adapts a trained model. Give one with --init, or leave out lora.")
    transformer = choices.transformer
    build.trainer_arguments(config, transformer)  # each table checks its keys as it is built
    for message in unused_keys(given, transformer, config.loss.balance_coef, custom.names):
        warnings.warn(message, stacklevel=3)
    if checkpoint:
        prediction_tensors(checkpoint, transformer, str(config.init))


def check_early_stopping(config: Config, evaluates: bool) -> None:
    """Refuse early stopping without evaluations, and warn if there are too few for it."""
    if not (patience := config.early_stopping_patience):
        return
    if not evaluates:
        raise UsageError(
            "early_stopping_patience needs held-out data, and this run has none. Give "
            "data.eval_path, a data.holdout above 0 or eval_batches, or remove the key."
        )
    if not config.eval_every:
        raise UsageError(
            "early_stopping_patience counts evaluations, and eval_every = 0 leaves only the last "
            "step's. Raise eval_every, or remove the key."
        )
    if (earliest := (patience + 1) * config.eval_every) >= config.steps:
        warnings.warn(
            f"early_stopping_patience = {patience} changes nothing: it can first stop the run at "
            f"step {earliest:,}, and there are {config.steps:,}. Lower it or eval_every.",
            stacklevel=3,
        )


def check_mesh(config: Config, model: Architecture, mesh: Mesh) -> None:
    """Refuse a mesh that the model cannot run on."""
    shape = MeshShape.of(mesh)
    shape.axes(layer["ep_size"] for layer in model.placed_layers(mesh))  # the groups must nest
    model.check_context(shape.context)
    model.check_pipeline(shape.pipeline, config.zero.stage)
    built_in, cpu = (
        isinstance(model.abstract, TransformerConfig),
        mesh.devices.flat[0].platform == "cpu",
    )
    if built_in and cpu and config.transport.kind == "ragged_all_to_all":
        raise UsageError('XLA has no ragged all-to-all for CPUs. Use transport = "all_to_all".')


def check_batch(config: Config, shape: MeshShape, model: Architecture) -> None:
    """Check the batch's shape against the mesh. A fine-tune pads, so any batch size suits it."""

    def advice(multiple: int, nearest: list[int]) -> str:
        fix = f"Use --set data.batch_size={either(nearest)}, or another multiple of {multiple}."
        if shared := _mesh_with_context(config, shape, model):
            fix += f" Or let devices share each row, with --mesh {format_mesh(*shared)}."
        return fix

    check_length(config.data.seq_len, shape.context)
    microbatches_per_stage(shape, config.microbatches)
    if not config.init:
        check_batch_size(config.data.batch_size, shape, config.microbatches, advice)


def _mesh_with_context(config: Config, shape: MeshShape, model: Architecture) -> MeshShape | None:
    """Find the mesh with the least context parallelism that suits a batch with too few rows."""
    rows, microbatches = config.data.batch_size, config.microbatches
    for context in divisors(shape.devices) if rows < shape.row_shards * microbatches else ():
        with suppress(UsageError):
            shared = shape._replace(context=context)
            shared.check()
            model.check_context(context)
            check_length(config.data.seq_len, context)
            check_batch_size(rows, shared, microbatches)
            return shared
    return None


def check_memory(need: int, config: Config, mesh: Mesh) -> None:
    """Refuse a run whose devices have less than `need` bytes each."""
    have = config.memory or device_memory(mesh)
    if need > have:
        on_cpu = f" {CPU_ESTIMATE}" * (mesh.devices.flat[0].platform == "cpu")
        raise UsageError(
            f"This run needs at least {format_bytes(need)} of memory a device (an estimate), but "
            f"each has {format_bytes(have)}, so it cannot fit. Use a higher --zero, more "
            "microbatches or devices, or a smaller model or batch; `jaxmoe plan` lists what fits."
            f"{on_cpu}"
        )


def balance_notice(config: Config, source: Source | None) -> str:
    """State the balance coefficient, and explain any difference from the `init` model's."""
    used = config.loss.balance_coef or 0
    text = f"Balance loss: loss.balance_coef = {used:g}"
    if source is None or (theirs := source.balance_coef) is None:
        return text
    stated = with_defaults(source.settings).get("router_aux_loss_coef") or 0
    if not (used or theirs):
        return f"{text}, as in the model's config"
    if math.isclose(used, theirs):
        return f"{text}, the model's router_aux_loss_coef of {stated:g} times its k"
    text += f". The model's router_aux_loss_coef of {stated:g} would be {theirs:g} here"
    if used == source.training_balance_coef:
        text += f"; transformers would not apply it, so it counts only up to {used:g}"
    return f"{text}."


def warn_about_export(config: Config, model: TransformerConfig, source: Source) -> None:
    """Warn before training if the export will have a longer context, or will be refused."""
    settings, length = source.settings, config.data.seq_len
    # The model of an earlier run may fit no family.
    limit = "model_type" in settings and with_defaults(settings)["max_position_embeddings"]
    if limit and length > limit:
        warnings.warn(
            f"data.seq_len = {length} is above the model's max_position_embeddings of {limit}. "
            f"It learns the new positions with its RoPE unchanged, and its export says {length}.",
            stacklevel=2,
        )
    try:
        to_settings(model, source.settings)
    except UsageError as error:
        warnings.warn(f"This run cannot be exported. {error}", stacklevel=2)
