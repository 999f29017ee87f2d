"""The training run behind `jaxmoe train`."""

import math
import os
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import jax

from jaxmoe.errors import UsageError
from jaxmoe.experiments import build
from jaxmoe.experiments.collectives import peak_bytes
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.data import Dataset
from jaxmoe.experiments.devices import find_devices, request_devices
from jaxmoe.experiments.display import Display
from jaxmoe.experiments.folder import RUNS, RunFolder, is_run, new_folder
from jaxmoe.experiments.job import Job, check_memory, prepare
from jaxmoe.experiments.logs import Callback, Row, open_log, step_row
from jaxmoe.experiments.processes import gather, stop_requests, together
from jaxmoe.experiments.resuming import Position, find_position, restore
from jaxmoe.models.files import check_writable
from jaxmoe.models.source import write_files
from jaxmoe.training import NonFiniteGradient, Trainer, TrainState
from jaxmoe.training.checkpoint import Checkpoints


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
) -> Result:
    """Train as `jaxmoe train` does, into the folder `out`.

    `callback(row)` gets each row of `metrics.jsonl`, on process 0, once it is written.
    """
    if out is None and (resume or overwrite or jax.distributed.is_initialized()):
        raise UsageError("Resuming, overwriting and runs on several processes need --out DIR.")
    folder = RunFolder(Path(out).expanduser()) if out is not None else None
    resumable = folder if resume and folder and is_run(folder.path) else None
    request_devices(cpu_devices, config.mesh or (resumable.mesh() if resumable else None))
    find_devices(cpu_devices)
    leader = jax.process_index() == 0
    display = Display(quiet=not leader)

    with ExitStack() as stack:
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
        position = find_position(job, earlier, display.say) if earlier else Position()
        if resume and not earlier:
            display.say(f"{out} has no checkpoint to resume: starting from step 0.")
        trainer, state = _start(job, earlier, position.step, display.say)
        if earlier and position.step == job.config.steps:
            # The folder goes on describing the run that was trained, whatever this config says.
            display.say("The run is finished. To go on, raise --steps.")
            return Result(earlier.path, trainer, state)

        stopping = stack.enter_context(stop_requests())
        folder = folder or new_folder()
        write: Callable[[Row, bool], None] | None = None
        with together():
            if leader and not claimed:
                stack.enter_context(folder.claimed(reuse=False))
            if leader:
                _set_up(folder, job, fresh=not earlier)
                write = open_log(folder, position.step)
        display.say(f"Run folder: {folder.path}")

        with display.progress(position.step, job.config.steps) as show:

            def record(row: Row, sync: bool) -> None:
                if write:
                    write(row, sync)
                    show(row)
                    if callback:
                        callback(row)

            state, position, signal = _loop(job, trainer, state, position, folder, record, stopping)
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


def evaluate(trainer: Trainer, state: TrainState, dataset: Dataset) -> float:
    """The held-out rows' cross-entropy in nats a token, without the router's losses."""
    total = tokens = 0.0
    for batch in dataset.eval_batches():
        metrics = trainer.evaluate(state, batch)
        total += float(metrics["nll"]) * float(metrics["weight"])
        tokens += float(metrics["weight"])
    return total / tokens if tokens else math.nan


def _if_saved(folder: RunFolder | None) -> RunFolder | None:
    if folder and folder.checkpoints.is_symlink() and not folder.checkpoints.exists():
        raise UsageError(
            f"{folder.checkpoints} links to {folder.checkpoints.readlink()}, which is not there. "
            "Mount or restore it, or delete the link to start from step 0."
        )
    return folder if folder and Checkpoints(folder.checkpoints).steps() else None


def _start(
    job: Job, earlier: RunFolder | None, step: int, say: Callable[[str], None]
) -> tuple[Trainer, TrainState]:
    """Files are read before compiling, to show their faults early; new weights are made after."""
    trainer = job.trainer()
    state = restore(job, trainer, earlier, step) if earlier else job.imported_state()
    if step < job.config.steps:
        say("Compiling...")
        with together():
            compiled = trainer.compile(build.batch_shapes(job.config))
            check_memory(peak_bytes(compiled), job.config, job.mesh)
    return trainer, trainer.init(job.config.seed) if state is None else state


def _loop(
    job: Job,
    trainer: Trainer,
    state: TrainState,
    position: Position,
    folder: RunFolder,
    record: Callable[[Row, bool], None],
    stopping: Callable[[], int],
) -> tuple[TrainState, Position, int]:
    config, checkpoints = job.config, Checkpoints(folder.checkpoints)
    learning_rate = jax.jit(build.schedule(config))
    signal, failure = 0, None

    def due(every: int) -> bool:
        return position.step == config.steps or bool(every and position.step % every == 0)

    try:
        while position.step < config.steps and not (signal or failure):
            start = time.perf_counter()
            try:
                state, metrics = trainer.step(state, job.dataset.batch(position.step))
            except NonFiniteGradient as error:
                state, metrics, failure = error.state, error.metrics, str(error)
            row = step_row(position.step + 1, metrics)
            row["tokens_per_second"] = round(row["tokens"] / (time.perf_counter() - start), 1)
            row["learning_rate"] = float(learning_rate(position.updates))
            position = Position(position.step + 1, position.updates + (not row["skipped"]))
            if job.dataset.eval_rows and due(config.eval_every):
                row["eval_loss"] = evaluate(trainer, state, job.dataset)
            signal = stopping() if position.step < config.steps else 0
            saving = bool(signal or failure) or due(config.save_every)
            record(row, saving)
            if saving:
                tree, keep = trainer.to_logical(state), config.keep_checkpoints
                checkpoints.save(tree, keep=keep, extra=position.extra(job))
                del tree  # a second copy of the state, which the next step has no room for
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UsageError(
            f"The devices ran out of memory at step {position.step + 1}. Use a higher --zero or "
            "more microbatches; `jaxmoe plan` lists what fits."
        ) from None
    finally:
        # The lock must outlast the save. With a dead peer that wait would not end, though.
        if jax.process_count() == 1:
            checkpoints.wait()
    checkpoints.wait()
    if failure:
        raise UsageError(failure)
    return state, position, signal


def _check_agreement(job: Job) -> None:
    """Processes that differ would hang in a collective, or train on a mix of data."""
    settings = {key: value for key, value in job.config.flat().items() if "path" not in key}
    mark = zlib.crc32(repr((settings, job.dataset.fingerprint)).encode()) >> 1
    if len(set(gather(mark).tolist())) > 1:
        raise UsageError("The processes have different configs or data. Give all the same ones.")


def _set_up(folder: RunFolder, job: Job, fresh: bool) -> None:
    if fresh:
        folder.clear()
    folder.describe(job.config.to_toml(), job.info)
    if fresh and job.source:
        job.source.save(folder.source)
    if fresh and job.tokenizer:
        write_files(folder.tokenizer, dict(job.tokenizer.side_files))
