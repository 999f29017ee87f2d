"""The training run behind `jaxmoe train`."""

import dataclasses
import os
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.checkpoint.removal import set_aside
from jaxmoe.data.custom import Batches
from jaxmoe.distributed.devices import gpu_notes
from jaxmoe.distributed.processes import gather, stop_requests, together
from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.config import Config, build
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.files import RUNS, new_folder
from jaxmoe.experiments.folder.logs import Callback, Record, Say, open_log
from jaxmoe.experiments.folder.replacing import delete_run, keep_history, protect_inputs
from jaxmoe.experiments.folder.trackers import Service
from jaxmoe.experiments.run.display import Display
from jaxmoe.experiments.run.ending import check_learned, conclude, how_to_continue
from jaxmoe.experiments.run.job import Job, find_run_devices, prepare
from jaxmoe.experiments.run.kernels import choose_kernels, compile_step, with_kernels
from jaxmoe.experiments.run.loop import Recorder, run_steps
from jaxmoe.experiments.run.preflight import check_memory
from jaxmoe.experiments.run.rebalancing import Rebalancer
from jaxmoe.experiments.run.resuming import Position, find_position, restore
from jaxmoe.experiments.run.speed import Profiler, steps_to_trace
from jaxmoe.experiments.tasks.task import BUILT_IN, CustomParts
from jaxmoe.experiments.trained.new_stage import NewStage
from jaxmoe.models import TransformerConfig
from jaxmoe.models.hf.assets import write_files
from jaxmoe.models.hf.files import check_writable
from jaxmoe.training import Trainer, TrainState
from jaxmoe.training.abstract_model import ModelSource
from jaxmoe.training.forward_backward import LossFn
from jaxmoe.utils.collectives import peak_bytes
from jaxmoe.utils.files import is_run, refuse_sweep
from jaxmoe.utils.progress import heartbeat


@dataclass(frozen=True)
class Result:
    """A run's folder and final state.

    Attributes:
        signal: The signal that interrupted the run, or 0.
        stopped_early: Whether it finished before `steps`, by `early_stopping_patience`.

    Examples:
        >>> import tempfile, numpy as np
        >>> from flax import nnx
        >>> from jaxmoe.experiments.config import load_config
        >>> from jaxmoe.experiments.run import train
        >>> with tempfile.TemporaryDirectory() as out:
        ...     result = train(
        ...         load_config(None, {"steps": 2, "mesh": "1x1"}),
        ...         out,
        ...         model=lambda rngs: nnx.Linear(4, 1, rngs=rngs),
        ...         loss_fn=lambda model, x: (model(x) ** 2).mean(),
        ...         batches=[np.ones((8, 4), np.float32)],
        ...     )
        >>> int(result.state.step), result.trainer.model(result.state).kernel.shape
        (2, (4, 1))
    """

    folder: Path
    trainer: Trainer
    state: TrainState
    signal: int = 0
    stopped_early: bool = False


def train(
    config: Config,
    out: str | os.PathLike[str] | None = None,
    *,
    loss_fn: LossFn | None = None,
    model: ModelSource | None = None,
    batches: Batches | None = None,
    eval_batches: Iterable[Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    cpu_devices: int | None = None,
    callback: Callback | None = None,
    profile: bool = False,
) -> Result:
    """Train as `jaxmoe train` does, on the built-in loss, model and data or on your own.

    The folder does not hold your own parts: give them again to resume.

    Args:
        config: The run's settings.
        out: The run's folder. By default the next of `runs/001`, `runs/002`, ...
        loss_fn: As `Trainer` takes it. If it reports the metric "nll", its weight is logged as
            the tokens and "nll" is the held-out loss.
        model: As `Trainer` takes it. Without `loss_fn` it is a `Transformer`, or else
            `model(tokens)` returns logits, or logits and the MoE layers' statistics.
        batches: Global batches, the same on every process: a function of the step, counted from
            0, or a sequence or another iterable, which starts again if it ends. To resume, give
            them from their start. They are read one step ahead, in another thread.
        eval_batches: With `batches`, those that give the held-out loss.
        resume: Continue from the folder's newest intact checkpoint.
        overwrite: Delete the run that the folder holds.
        cpu_devices: Simulate this many CPU devices in each process, and use no accelerator.
        callback: Gets each row of `metrics.jsonl`, on process 0, once it is written.
        profile: Trace a few steps of process 0 into the folder.
    """
    custom = CustomParts(loss_fn, model, batches, eval_batches)
    if out is None and (resume or overwrite or jax.distributed.is_initialized()):
        raise UsageError("Resuming, overwriting and runs on several processes need --out DIR.")
    folder = RunFolder(Path(out).expanduser()) if out is not None else None
    if folder and resume:
        refuse_sweep(folder.path)
    if folder:
        protect_inputs(config, folder)
    stored = folder if resume and folder and folder.is_ours() else None
    devices = find_run_devices(config, cpu_devices, stored)
    leader = jax.process_index() == 0
    display = Display(quiet=not leader)

    with _explain_out_of_memory(), ExitStack() as stack:
        # A folder that exists is claimed before the slow checks, and a new one only after them.
        with together():
            claimed = leader and _claim_existing(folder, stack, reuse=resume or overwrite)
            name = config.tracker if leader else None
            tracker = stack.enter_context(Service(name, display.say)) if name else None
        with together():
            earlier = _to_resume(folder, custom) if folder and resume else None
            job = prepare(
                config,
                custom,
                cpu_devices=cpu_devices,
                devices=devices,
                earlier=earlier,
                say=display.say,
            )
        _check_agreement(job)
        _show_summary(job, display, resumed=bool(earlier))

        position = find_position(job, earlier, display.say) if earlier else Position()
        if folder and resume and not earlier:
            display.say(_nothing_to_resume(folder))
        if earlier and position.is_end(job.config):
            # Leave the folder as it is: it describes the run that was trained, not this config.
            trainer = job.trainer()
            state = restore(job, trainer, earlier, position.step)
            if tracker:
                tracker.open(earlier, position.step)  # sends whatever the service lacks
            check_learned(job, earlier, position, display.say)
            display.say(how_to_continue(job, position))
            return Result(earlier.path, trainer, state, 0, position.step < job.config.steps)
        job, trainer, state = _start(job, earlier, position.step, display.say)
        with together(), heartbeat("preparing the objective"):
            job.task.start(trainer, state, job.load_weights)
        saved = Checkpoints(earlier.checkpoints).extra(position.step) if earlier else None
        rebalancer = Rebalancer(job, trainer, state, saved, display.say)

        poll = stack.enter_context(stop_requests(job.mesh))
        folder = folder or new_folder()
        write: Recorder | None = None
        with together():
            if leader:
                if not claimed:
                    stack.enter_context(folder.claimed(reuse=False))
                _write_folder(folder, job, bool(earlier), overwrite and not resume, display.say)
                job.task.save(folder)
                logged = position.step - bool(position.unevaluated)
                write = open_log(folder, logged, tracker, resume)
        if isinstance(job.stage, NewStage):
            job.stage.close()
        display.say(f"Run folder: {folder.path}")

        traced = steps_to_trace(position.step, job.config.steps) if profile and leader else range(0)
        profiler = Profiler(folder.profile, traced, display.say)
        progress = display.progress(position.step, job.config.steps, job.task.shown)
        with progress as show, closing(profiler):

            def record(row: Record, sync: bool) -> None:
                if write:
                    write(row, sync)
                    show(row)
                    if callback:
                        callback(row)

            state, position, signal = run_steps(
                job, trainer, state, position, folder, record, poll, profiler, rebalancer
            )
        if tracker:
            tracker.interrupted = bool(signal)
        conclude(job, folder, position, signal, display.say)
        stopped_early = not signal and position.step < job.config.steps
        return Result(folder.path, trainer, state, signal, stopped_early)


def check(config: Config, *, resume: Path | None = None, cpu_devices: int | None = None) -> Config:
    """Run the start-up checks, print the layout, and return the resolved config.

    `resume` is the folder of a run that `config` is to continue. Its checkpoint is read, too.
    """
    display = Display()
    if resume:
        refuse_sweep(resume)
    if config.tracker:
        with Service(config.tracker, display.say):
            display.say(f"Tracker: {config.tracker}, to which this check sends no run")
    earlier = _to_resume(RunFolder(resume), BUILT_IN) if resume else None
    job = prepare(config, cpu_devices=cpu_devices, earlier=earlier, say=display.say)
    trainer = job.trainer()
    display.summary(job.info, job.task)
    for line in job.task.examples():
        display.say(line)
    if earlier:
        restore(job, trainer, earlier, find_position(job, earlier, display.say).step)
    return job.config


def _claim_existing(folder: RunFolder | None, stack: ExitStack, reuse: bool) -> bool:
    """Lock the folder and return True if it exists. Otherwise check that it can be created."""
    if folder and folder.path.exists():
        stack.enter_context(folder.claimed(reuse))
        return True
    check_writable(folder.path if folder else RUNS)
    return False


def _to_resume(folder: RunFolder, custom: CustomParts) -> RunFolder | None:
    """Return the folder if it has a checkpoint to resume from."""
    if is_run(folder.path):
        custom.check_same(folder)
    if folder.checkpoints.is_symlink() and not folder.checkpoints.exists():
        raise UsageError(
            f"{folder.checkpoints} links to {folder.checkpoints.readlink()}, which is not there. "
            "Mount or restore it, or delete the link to start from step 0."
        )
    return folder if Checkpoints(folder.checkpoints).steps() else None


def _show_summary(job: Job, display: Display, resumed: bool) -> None:
    display.summary(job.info, job.task)
    if job.info["platform"] == "gpu":
        for note in gpu_notes(build.products(job.config), resumed=resumed):
            display.say(note)


def _nothing_to_resume(folder: RunFolder) -> str:
    message = f"{folder.path} has no checkpoint to resume: starting from step 0."
    for renamed in sorted(folder.checkpoints.glob("*/checkpoint.json")):
        if renamed.parent.suffix != ".partial":
            message += f" {renamed.parent} is left alone: only folders named step-N are resumed."
    return message


@heartbeat("building the state and compiling")
def _start(
    job: Job, earlier: RunFolder | None, step: int, say: Say
) -> tuple[Job, Trainer, TrainState]:
    """Choose the kernels, load the state and compile. A bad file fails before the compile."""
    with together():
        job.task.load()
    tuning = choose_kernels(job, earlier, step, say)
    job = with_kernels(job, tuning)
    trainer = job.trainer()
    shapes, seed, state = job.task.batch_shapes(step), job.config.seed, None
    if not (earlier or tuning) and job.info["platform"] == "cpu" and jax.process_count() == 1:
        # XLA releases the GIL, so the step compiles while the state is built. Not on GPUs, where
        # autotuning needs the memory, nor on several processes, which wait for each other.
        weights = job.load_weights()
        say("Compiling...")
        trainer.lower(shapes)
        with ThreadPoolExecutor(1, "jaxmoe_compile") as pool:
            compiling = pool.submit(trainer.compile, shapes)
            state = trainer.init(seed, weights=weights)
            del weights
        need = peak_bytes(compiling.result())
    else:
        if earlier:
            with together():
                job.task.before_restore(trainer, job.load_weights)
            state = restore(job, trainer, earlier, step)
        elif job.source:
            state = trainer.init(seed, weights=job.load_weights())
        say("Compiling...")
        placed = bool(trainer.placement(state).slots)
        job, trainer, need = compile_step(job, trainer, tuning, shapes, placed, say)
    if isinstance(job.model, TransformerConfig):
        need += job.task.reserved_bytes(job.config, job.model, job.mesh)
    with together():
        if job.fitter:
            job.fitter.check_compiled(job.config, need)
        else:
            check_memory(need, job.config, job.mesh)
    return job, trainer, trainer.init(seed) if state is None else state


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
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
    """Refuse processes whose configs or data differ: they would hang, or train on a mixture."""
    settings = {key: value for key, value in job.config.flat().items() if "path" not in key}
    settings.pop("data.sources", None)  # holds paths; the fingerprint covers the weights
    mark = zlib.crc32(repr((settings, job.task.info["fingerprint"])).encode()) >> 1
    if len(set(gather(mark).tolist())) > 1:
        raise UsageError("The processes have different configs or data. Give all the same ones.")


def _write_folder(folder: RunFolder, job: Job, resumed: bool, overwrite: bool, say: Say) -> None:
    """Write `run.json` and the config. A new run clears the folder and copies model files."""
    text = job.config.to_toml()
    if custom := job.info.get("own"):
        text = f"# Trained from Python with its own {' and '.join(custom)}.\n{text}"
    if resumed:
        folder.describe(text, job.info | {"copies": folder.read_info().get("copies")})
        return
    if overwrite:
        delete_run(folder)
    elif kept := keep_history(folder):
        say(f"The folder's earlier metrics and config are kept in {kept}.")
    origins = {folder.source: job.source, folder.tokenizer: job.tokenizer}
    copies = []
    for path, origin in origins.items():
        if origin:
            set_aside(path)  # so that leftover files are not read as the model's
            copies += [f"{path.name}/{name}" for name, _ in origin.assets]
    folder.describe(text, job.info | {"copies": copies})
    if isinstance(job.stage, NewStage):
        job.stage.save(folder, job.config, job.task.rereads_init)
    elif job.source:
        # LoRA's export rereads its base, so the tensors that are not trained need no copy.
        source = dataclasses.replace(job.source, carried=()) if job.config.lora else job.source
        source.save(folder.source)
    if job.tokenizer:
        write_files(folder.tokenizer, dict(job.tokenizer.assets))
