"""The training run behind `jaxmoe train`."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.checkpoint.removal import set_aside
from jaxmoe.distributed.devices import find_devices, gpu_notes, request_devices
from jaxmoe.distributed.processes import gather, stop_requests, together
from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.config import Config, build
from jaxmoe.experiments.run.display import Display
from jaxmoe.experiments.run.folder import RUNS, RunFolder, new_folder
from jaxmoe.experiments.run.job import Job, check_memory, prepare
from jaxmoe.experiments.run.logs import Callback, Row, open_log
from jaxmoe.experiments.run.loop import run_steps
from jaxmoe.experiments.run.preflight import check_kernels
from jaxmoe.experiments.run.profiling import Profiler, steps_to_trace
from jaxmoe.experiments.run.replacing import delete_run, keep_history
from jaxmoe.experiments.run.resuming import Position, find_position, restore
from jaxmoe.models.hf.files import check_writable
from jaxmoe.models.hf.side_files import write_files
from jaxmoe.training import Trainer, TrainState
from jaxmoe.utils.collectives import peak_bytes
from jaxmoe.utils.files import is_run


@dataclass(frozen=True)
class Result:
    """Where a run ended. `signal` is the one that stopped it early, or 0."""

    folder: Path
    trainer: Trainer
    state: TrainState
    signal: int = 0


def train(
    config: Config,
    out: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    cpu_devices: int | None = None,
    callback: Callback | None = None,
    profile: bool = False,
) -> Result:
    """Train as `jaxmoe train` does, into the folder `out`.

    `callback(row)` gets each row of `metrics.jsonl`, on process 0, once it is written.
    `profile` traces a few steps of process 0 into the folder.
    """
    if out is None and (resume or overwrite or jax.distributed.is_initialized()):
        raise UsageError("Resuming, overwriting and runs on several processes need --out DIR.")
    folder = RunFolder(Path(out).expanduser()) if out is not None else None
    resumable = folder if resume and folder and is_run(folder.path) else None
    request_devices(cpu_devices, config.mesh or (resumable.mesh() if resumable else None))
    find_devices(cpu_devices)
    leader = jax.process_index() == 0
    display = Display(quiet=not leader)

    with _naming_lack_of_memory(), ExitStack() as stack:
        # A folder that exists is claimed before the slow checks, and a new one only after them.
        with together():
            claimed = leader and folder is not None and folder.path.exists()
            if folder and claimed:
                stack.enter_context(folder.claimed(reuse=resume or overwrite))
            elif leader:
                check_writable(folder.path if folder else RUNS)
        earlier = _if_saved(folder) if resume else None
        with together():
            job = prepare(config, cpu_devices=cpu_devices, earlier=earlier, say=display.say)
        _check_agreement(job)
        display.summary(job.info, job.dataset)
        if job.info["platform"] == "gpu":
            for note in gpu_notes(job.config.precision, resumed=bool(earlier)):
                display.say(note)
        position = find_position(job, earlier, display.say) if earlier else Position()
        if folder and resume and not earlier:
            display.say(_nothing_to_resume(folder))
        trainer, state = _start(job, earlier, position.step, display.say)
        if earlier and position.step == job.config.steps:
            # The folder goes on describing the run that was trained, whatever this config says.
            display.say("The run is finished. To go on, raise --steps.")
            return Result(earlier.path, trainer, state)

        poll = stack.enter_context(stop_requests(job.mesh))
        folder = folder or new_folder()
        write: Callable[[Row, bool], None] | None = None
        with together():
            if leader and not claimed:
                stack.enter_context(folder.claimed(reuse=False))
            if leader:
                if overwrite and not resume:
                    delete_run(folder)
                elif not earlier and (kept := keep_history(folder)):
                    display.say(f"The folder's earlier metrics and config are kept in {kept}.")
                _set_up(folder, job, fresh=not earlier)
                write = open_log(folder, position.step)
        display.say(f"Run folder: {folder.path}")

        traced = steps_to_trace(position.step, job.config.steps) if profile and leader else range(0)
        profiler = Profiler(folder.profile, traced, display.say)
        with display.progress(position.step, job.config.steps) as show, closing(profiler):

            def record(row: Row, sync: bool) -> None:
                if write:
                    write(row, sync)
                    show(row)
                    if callback:
                        callback(row)

            state, position, signal = run_steps(
                job, trainer, state, position, folder, record, poll, profiler
            )
        if skipped := position.step - position.updates:
            display.say(f"{skipped} of {position.step} steps were skipped: non-finite gradients.")
        if signal:
            display.say(f"Stopped and saved at step {position.step}. Go on with --resume.")
        else:
            display.say(f"Finished, and saved step {position.step} in {folder.path}.")
        return Result(folder.path, trainer, state, signal)


def check(config: Config, *, resume: Path | None = None, cpu_devices: int | None = None) -> Config:
    """Make the checks that a run starts with, show its layout, and give the resolved config.

    `resume` is the folder of a run that `config` is to continue.
    """
    display = Display()
    earlier = _if_saved(RunFolder(resume)) if resume else None
    job = prepare(config, cpu_devices=cpu_devices, earlier=earlier, say=display.say)
    job.trainer()
    display.summary(job.info, job.dataset)
    if earlier:
        find_position(job, earlier, display.say)
    return job.config


def _if_saved(folder: RunFolder | None) -> RunFolder | None:
    if folder and folder.checkpoints.is_symlink() and not folder.checkpoints.exists():
        raise UsageError(
            f"{folder.checkpoints} links to {folder.checkpoints.readlink()}, which is not there. "
            "Mount or restore it, or delete the link to start from step 0."
        )
    return folder if folder and Checkpoints(folder.checkpoints).steps() else None


def _nothing_to_resume(folder: RunFolder) -> str:
    message = f"{folder.path} has no checkpoint to resume: starting from step 0."
    for renamed in sorted(folder.checkpoints.glob("*/checkpoint.json")):
        if renamed.parent.suffix != ".partial":
            message += f" {renamed.parent} is left alone: only folders named step-N are resumed."
    return message


def _start(
    job: Job, earlier: RunFolder | None, step: int, say: Callable[[str], None]
) -> tuple[Trainer, TrainState]:
    """Files are read before compiling, to show their faults early; new weights are made after."""
    trainer = job.trainer()
    if step < job.config.steps:
        with together():
            if kernels := check_kernels(job.model, job.config.precision, job.mesh.local_devices[0]):
                say(kernels)
    state = restore(job, trainer, earlier, step) if earlier else job.imported_state()
    if step < job.config.steps:
        say("Compiling...")
        with together():
            compiled = trainer.compile(build.batch_shapes(job.config))
            check_memory(peak_bytes(compiled), job.config, job.mesh)
    return trainer, trainer.init(job.config.seed) if state is None else state


@contextmanager
def _naming_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0]
        raise RunError(
            f"The devices ran out of memory ({cause}). Use a higher --zero or more microbatches; "
            "`jaxmoe plan` lists what fits."
        ) from None


def _check_agreement(job: Job) -> None:
    """Processes that differ would hang in a collective, or train on a mix of data."""
    settings = {key: value for key, value in job.config.flat().items() if "path" not in key}
    mark = zlib.crc32(repr((settings, job.dataset.fingerprint)).encode()) >> 1
    if len(set(gather(mark).tolist())) > 1:
        raise UsageError("The processes have different configs or data. Give all the same ones.")


def _set_up(folder: RunFolder, job: Job, fresh: bool) -> None:
    """Describe the run, and if it is new copy its model's and its tokenizer's small files."""
    if not fresh:
        copies = folder.read_info().get("copies")
        folder.describe(job.config.to_toml(), job.info | {"copies": copies})
        return
    origins = {folder.source: job.source, folder.tokenizer: job.tokenizer}
    copies = []
    for path, origin in origins.items():
        if origin:
            set_aside(path)  # anything left in it would pass for one of the model's files
            copies += [f"{path.name}/{name}" for name, _ in origin.side_files]
    folder.describe(job.config.to_toml(), job.info | {"copies": copies})
    if job.source:
        job.source.save(folder.source)
    if job.tokenizer:
        write_files(folder.tokenizer, dict(job.tokenizer.side_files))
