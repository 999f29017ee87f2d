"""A run's kernels: tuned on the card before the first step, stored, and reused on a resume."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmoe.distributed.devices import device_memory
from jaxmoe.distributed.processes import gather, together
from jaxmoe.experiments.architecture import describe
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.run.job import Job
from jaxmoe.models import TransformerConfig
from jaxmoe.training import Trainer
from jaxmoe.tuning.cache import Verdict
from jaxmoe.tuning.race import first_line
from jaxmoe.tuning.sizing import Step
from jaxmoe.tuning.tune import Tuner, Tuning, has_choice
from jaxmoe.utils.collectives import peak_bytes
from jaxmoe.utils.progress import heartbeat
from jaxmoe.utils.units import format_bytes

# A step that needs more of the card than this may fail on fragmentation alone.
_TIGHT = 0.97


@heartbeat("timing the kernels")
def choose_kernels(job: Job, earlier: RunFolder | None, step: int, say: Say) -> Tuning | None:
    """Tune or check the built-in model's kernels. A custom model keeps the ones that it has."""
    model, config = job.model, job.config
    if not isinstance(model, TransformerConfig):
        return None
    if not has_choice(model.kernel, job.mesh.local_devices[0]):
        return None
    rank, targets = (config.lora.rank, config.lora.targets) if config.lora else (None, None)
    options = config.precision, config.microbatches, rank, targets, bool(config.tf32)
    work = Step(model, _tuning_batch(job, step), job.mesh, *options)
    return Tuner(work, say, say).choose(_stored_verdicts(job, earlier))


def with_kernels(job: Job, tuning: Tuning | None) -> Job:
    """Return the job with the tuned kernels in its model and in its `run.json`."""
    if tuning is None or not tuning.verdicts:
        return job
    assert isinstance(job.model, TransformerConfig)
    model = dataclasses.replace(job.model, kernel=tuning.kernel)
    stored = {part: verdict._asdict() for part, verdict in tuning.verdicts.items()}
    experts = describe(model).kernel(job.mesh, job.config.precision)
    info = job.info | {"kernel": experts, "kernels": stored}
    return dataclasses.replace(job, model=model, info=info)


@heartbeat("compiling")
def compile_step(
    job: Job, trainer: Trainer, tuning: Tuning | None, shapes: Any, placed: bool, say: Say
) -> tuple[Job, Trainer, int]:
    """Compile the step, and return the job and trainer that will run it, and its peak bytes.

    The tuner times one layer on one device. If its choices fail to compile in the whole step, or
    save more activations than the card has room for, the default kernels are used instead.
    """

    def need(trainer: Trainer) -> int:
        return peak_bytes(trainer.compile(shapes, placed=placed))

    if tuning is None or tuning.kernel == tuning.fallback:
        with together():
            return job, trainer, need(trainer)
    try:
        tuned = need(trainer)
    except Exception as error:  # if the kernels are not the cause, it is raised again below
        say(f"The step does not compile with the fastest kernels: {first_line(error)}.")
        tuned = sys.maxsize
    if not gather(tuned > _TIGHT * (job.config.memory or device_memory(job.mesh))).any():
        return job, trainer, tuned

    say("Compiling with the default kernels too...")
    default_job = with_kernels(job, tuning.on_fallback())
    with together():
        default_trainer = default_job.trainer()
        default = need(default_trainer)
    if not gather(default < tuned).any():
        return job, trainer, tuned
    say(f"Using the default kernels, with which the step needs {format_bytes(default)}.")
    return default_job, default_trainer, default


def _stored_verdicts(job: Job, earlier: RunFolder | None) -> dict[str, Verdict]:
    """Read the run's earlier choice, if it has one and was made on the same kind of card."""
    info = earlier.read_info() if earlier else {}
    stored = info.get("kernels")
    if not isinstance(stored, dict) or info.get("device_kind") != job.info["device_kind"]:
        return {}
    return {part: verdict for part, x in stored.items() if (verdict := Verdict.parse(x))}


def _tuning_batch(job: Job, step: int) -> Mapping[str, Any]:
    """Return the tokens, mask and segments of a typical batch."""
    batch = job.task.tuning_batch(step)
    shape = job.task.batch_rows, job.config.data.seq_len
    given = batch if isinstance(batch, Mapping) else {}
    usual = {
        n: given[n] for n in ("tokens", "mask", "segments") if np.shape(given.get(n, ())) == shape
    }
    # A custom loss may take any batch, and may give the model a mask.
    return usual if "tokens" in usual else dict.fromkeys(("tokens", "mask"), np.ones(shape, bool))
