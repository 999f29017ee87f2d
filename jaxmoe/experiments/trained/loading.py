"""Loading a finished model from a run, a Hugging Face folder or a hub name."""

from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from jaxmoe.distributed.devices import choose_mesh, find_devices, has_bf16, request_devices
from jaxmoe.errors import UsageError
from jaxmoe.experiments.architecture import describe
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.trained.saved_run import Step, saved_run
from jaxmoe.models import Source, Transformer, from_hf, read_config, read_source
from jaxmoe.models.hf.files import PathOrName
from jaxmoe.models.hf.hub import pin, refuse_revision
from jaxmoe.models.storage import with_packed_shapes
from jaxmoe.models.weights import abstract_model
from jaxmoe.utils.files import is_run, near_folder, refuse_sweep


def load(
    run_or_model: PathOrName,
    mesh: Mesh | None = None,
    *,
    step: Step | None = None,
    dtype: str = "fp32",
    revision: str | None = None,
    packed: bool = False,
    quantize: str | None = None,
    offload: bool | None = None,
    **options: Any,
) -> Transformer:
    """Load a run, a Hugging Face folder or a hub model. `model.source` has its tokenizer.

    Args:
        run_or_model: A run's folder, or what `from_hf` takes. LoRA's adapters stay unmerged:
            `merge_lora` gives a plain model.
        mesh: Spread the weights over these devices as they are read.
        step: A run's checkpoint, or "best". By default the newest, or the best if the run
            stopped early.
        dtype: "fp32", "bf16" or "fp16".
        revision: A hub model's branch, tag or commit.
        packed: As in `from_hf`. A LoRA run's base is always held as it was in training.
        quantize: As in `from_hf`. A LoRA run has its `lora.quantize`, and takes no other.
        offload: As in `from_hf`. By default a LoRA run's `lora.offload`, and otherwise off.
        **options: As in `from_hf`.
    """
    options |= {"dtype": dtype, "packed": packed, "quantize": quantize}
    if run := as_run(run_or_model, step, revision):
        return saved_run(run, step).load(mesh, offload=offload, **options)
    return from_hf(run_or_model, mesh, revision=revision, offload=bool(offload), **options)


def packed_shapes(
    run_or_model: PathOrName,
    step: Step | None = None,
    revision: str | None = None,
    quantize: str | None = None,
) -> Transformer:
    """Return `load(..., packed=True)` with shapes in place of arrays. No weights are downloaded."""
    if run := as_run(run_or_model, step, revision):
        return saved_run(run, step, weights=False).shapes(quantize)
    config = read_config(run_or_model, revision=revision)
    return with_packed_shapes(abstract_model(config), quantize)


def load_source(
    run_or_model: PathOrName, step: Step | None = None, revision: str | None = None
) -> Source:
    """Return `load(...).source`, without reading any weights."""
    if run := as_run(run_or_model, step, revision):
        return saved_run(run, step, weights=False).source
    return read_source(run_or_model, revision=revision)


def commit_of(run_or_model: PathOrName, step: Step | None, revision: str | None) -> str | None:
    """Pin a hub model to a commit, so that several calls read the same files. Others give None."""
    return None if as_run(run_or_model, step, revision) else pin(run_or_model, revision)


def default_precision(run_or_model: PathOrName, step: Step | None, mesh: Mesh) -> str:
    """Return a run's own precision, or the one that a fine-tune of a model would choose here.

    CPUs get fp32, to which XLA would convert any other.
    """
    device = mesh.devices.flat[0]
    if device.platform != "cpu" and (run := as_run(run_or_model, step, None)):
        return saved_run(run, step, weights=False).config.precision
    return "bf16" if has_bf16(device) else "fp32"


def as_run(run_or_model: PathOrName, step: Step | None, revision: str | None) -> Path | None:
    """Return the path if it is a run's folder. Refuse a run's revision, or a model's step."""
    path = Path(run_or_model).expanduser()
    if is_run(path):
        refuse_revision(path, revision)
        return path
    refuse_sweep(path)
    if step is not None:
        raise UsageError(
            f"{run_or_model} is not a run's folder, so it has no step {step}.{near_folder(path)}"
        )
    return None


def command_mesh(
    run_or_model: PathOrName,
    step: Step | None,
    revision: str | None,
    mesh: str | None,
    cpu_devices: int | None,
    say: Say,
) -> Mesh:
    """Start JAX, and return the mesh asked for, or else all accelerators, or else one CPU."""
    request_devices(cpu_devices, mesh or "1x1")
    if run := as_run(run_or_model, step, revision):
        saved = saved_run(run, step, weights=False)
        config = saved.model
        for line in saved.cautions():
            say(line)
    else:
        config = read_config(run_or_model, revision=revision)
    devices = find_devices(cpu_devices)
    if devices[0].platform == "cpu" and not (mesh or cpu_devices):
        devices = devices[:1]  # simulated devices would only share the same cores
    return choose_mesh(mesh, devices, describe(config).splittable, say)
