"""The training loop, arranged so that the devices do not wait for the host.

While a step runs, one thread reads and places the next batch and another waits for the metrics,
which are logged once the next step is under way. The loop waits only to evaluate, to save,
or to see whether experts should move.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmoe.distributed.processes import Poll
from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.config import build
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Record, step_record
from jaxmoe.experiments.folder.saved import Scores
from jaxmoe.experiments.run.job import Job
from jaxmoe.experiments.run.rebalancing import Rebalancer
from jaxmoe.experiments.run.resuming import Position
from jaxmoe.experiments.run.speed import Profiler, throughput
from jaxmoe.experiments.tasks.task import StopRun
from jaxmoe.training import ExpertPlacement, NonFiniteGradient, Trainer, TrainState
from jaxmoe.training.loss import Metrics

Recorder = Callable[[Record, bool], None]
_RATES_AT_ONCE = 4096
_MOST_SKIPS = 10  # skipped steps in a row, once the loss scale can fall no further


class _Batch(NamedTuple):
    placed: Any
    flops_per_token: float | None
    metrics: Record


def run_steps(
    job: Job,
    trainer: Trainer,
    state: TrainState,
    position: Position,
    folder: RunFolder,
    record: Recorder,
    poll: Poll,
    profiler: Profiler,
    rebalancer: Rebalancer,
) -> tuple[TrainState, Position, int]:
    """Train from `position`. Return the last state and position, and any stopping signal or 0."""
    config, task, signal = job.config, job.task, 0
    scores = position.scores
    failure: Exception | None = None

    def due(step: int, every: int) -> bool:
        return step == config.steps or bool(every and step % every == 0)

    may_overfit = config.init or task.repeats_data
    saves_best = config.early_stopping_patience or (config.save_every and may_overfit)

    def rank(step: int, held_out: Record) -> Record:
        """Add an evaluation to the scores. Return it, marked if the run stops early there."""
        nonlocal scores
        # A save that only an interruption causes does not count, as an unbroken run has none.
        if saves_best or due(step, config.save_every):
            scores = scores.after(task.score(held_out), step, config)
        stops = scores.stops(config) and step < config.steps
        return held_out | ({"stopped_early": True} if stops else {})

    def save(reached: Position, unevaluated: Record | None = None) -> Position:
        reached = dataclasses.replace(reached, scores=scores, unevaluated=unevaluated)
        trainer.save(
            folder.checkpoints,
            state,
            keep=config.keep_checkpoints,
            spare=scores.best_step,
            extra=reached.extra(job) | rebalancer.extra(),
        )
        return reached

    before: Record = {}
    if config.init and task.evaluates and not position.step:
        first = task.evaluate(trainer, state)
        totals = (name for name in first if name.startswith("eval_") and "/" not in name)
        before = {f"initial_{name}": first[name] for name in totals}
        scores = Scores(initial=task.score(first))
    if position.unevaluated:
        held_out: Record = {}
        try:
            held_out = rank(position.step, task.evaluate(trainer, state)) if task.evaluates else {}
        finally:
            record(_joined(position.unevaluated, held_out), True)
        position = save(position)
        trainer.wait()  # the first batch may fail
        if scores.stops(config):
            return state, position, 0

    with _thread("jaxmoe_batches") as reader, _thread("jaxmoe_metrics") as fetcher:
        request = functools.partial(_request_batch, job, trainer, reader)
        batch = request(position.step)(state)
        log = _DelayedLog(job, position, record, fetcher)
        try:
            for step in range(position.step + 1, config.steps + 1):
                if profiler.switches_at(step):
                    log.flush()
                    profiler.switch(step)
                    log.restart_clock()
                stop_signal = poll()
                upcoming = request(step)
                try:
                    with jax.profiler.StepTraceAnnotation("train", step_num=step):
                        state, metrics = trainer.step(state, batch.placed)
                except NonFiniteGradient as error:
                    state, metrics, failure = error.state, error.metrics, RunError(str(error))
                log.add(step, metrics, batch, rebalancer.placement)
                state, moved = rebalancer.after(step, state, metrics, batch.placed)

                held_out, before = before, {}
                owed = task.evaluates and due(step, config.eval_every)
                try:
                    if owed:
                        held_out |= rank(step, task.evaluate(trainer, state))
                        owed = False
                    if not scores.stops(config):
                        batch = upcoming(state)
                except (UsageError, RunError) as error:
                    if jax.process_count() > 1 and not isinstance(error, StopRun):
                        raise  # the others may not have failed, and would not save
                    failure = error  # the data is at fault, so the state is saved first
                if log.skips >= _MOST_SKIPS:
                    failure = failure or _not_learning(f"The last {log.skips} steps")
                finished = step == config.steps or scores.stops(config)
                signal = 0 if finished or step % task.stop_every else stop_signal()
                ends = bool(finished or signal or failure)
                saving = ends or due(step, config.save_every) or scores.best_step == step
                if saving or held_out or moved:
                    row = log.flush(held_out | moved, sync=saving)
                    if saving:
                        position = save(log.position, row if owed else None)
                    log.restart_clock()
                if ends:
                    break
        finally:
            # Hold the folder's lock until the save ends. With several processes, a dead one would
            # make this wait forever.
            if jax.process_count() == 1:
                trainer.wait()
    trainer.wait()
    if failure:
        raise failure
    if not (signal or log.position.updates):
        raise _not_learning("All steps")
    return state, position, signal


def _request_batch(
    job: Job, trainer: Trainer, reader: ThreadPoolExecutor, step: int
) -> Callable[[TrainState], _Batch]:
    """Return a function from the state before `step` to its batch.

    If the task's batches do not depend on the weights, the reading starts now, on `reader`.
    """

    def read(policy: Any = None) -> _Batch:
        batch = trainer.place(job.task.batch(step, policy))
        return _Batch(batch, job.task.flops_per_token(batch.arrays), job.task.batch_metrics(step))

    if step == job.config.steps:
        return lambda _: _Batch(None, None, {})
    if job.task.reads_ahead:
        reading = reader.submit(read)
        return lambda _: reading.result()
    return lambda state: read(trainer.view(state))


def _joined(row: Record, more: Record) -> Record:
    """Add `more` to a row, and keep the samples of both."""
    samples = [*row.get("samples", ()), *more.get("samples", ())]
    return row | more | ({"samples": samples} if samples else {})


def _not_learning(steps: str) -> RunError:
    return RunError(
        f"{steps} were skipped, as their gradients were not finite, so the run is learning "
        "nothing. Check the model's weights and the data for NaN, and lower the learning rate. "
        "In fp16, lower loss_scale or use bf16."
    )


class _DelayedLog:
    """Logs each step's metrics one step late, or sooner on `flush`, so as not to wait for them."""

    def __init__(
        self, job: Job, position: Position, record: Recorder, fetcher: ThreadPoolExecutor
    ) -> None:
        self.position = position  # after the last recorded row
        self.skips = 0  # consecutive steps skipped at the lowest loss scale
        scale = build.loss_scale(job.config)
        self._least_scale = (scale and scale.minimum) or 1
        self._job, self._record, self._fetcher = job, record, fetcher
        self._learning_rate = _learning_rates(build.schedule(job.config))
        self._pending: Future[Record] | None = None
        self.restart_clock()

    def restart_clock(self) -> None:
        """Exclude the time since the last step from the next step's speed. Call `flush` first."""
        self._last_end = time.perf_counter()

    def add(self, step: int, metrics: Metrics, batch: _Batch, placement: ExpertPlacement) -> None:
        """Start to fetch the metrics of a step that may still be running."""
        fetching = self._fetcher.submit(self._fetch, step, metrics, batch, placement)
        self.flush()
        self._pending = fetching

    def flush(self, more: Record | None = None, sync: bool = False) -> Record | None:
        """Wait for the last step that was added. Record its row with `more`, and return it."""
        pending, self._pending = self._pending, None
        if not pending:
            return None
        row, updates = pending.result(), self.position.updates
        row = _joined(row, {"learning_rate": self._learning_rate(updates), **(more or {})})
        self.position = Position(row["step"], updates + (not row["skipped"]))
        can_fall = row.get("loss_scale", 0) > self._least_scale
        self.skips = self.skips + 1 if row["skipped"] and not can_fall else 0
        self._record(row, sync)
        return row

    def _fetch(
        self, step: int, metrics: Metrics, batch: _Batch, placement: ExpertPlacement
    ) -> Record:
        # Timed in this thread, as the main one may be held up launching the next step.
        row = step_record(step, metrics, placement, self._job.task.counts_tokens) | batch.metrics
        start, self._last_end = self._last_end, time.perf_counter()
        seconds = self._last_end - start
        if "tokens" not in row:
            return row | {"steps_per_second": 1 / seconds}
        if batch.flops_per_token is not None:
            row["flops"] = row["tokens"] * batch.flops_per_token
        rate = row["tokens"] / seconds
        return row | throughput(
            rate, batch.flops_per_token, self._job.mesh, build.products(self._job.config)
        )


def _learning_rates(schedule: Callable[[Any], Any]) -> Callable[[int], float]:
    """Tabulate `schedule`, since a program launched at each step would queue behind the step."""
    program = jax.jit(jax.vmap(schedule))

    @functools.lru_cache(1)
    def table(block: int) -> np.ndarray:
        return np.asarray(program(block * _RATES_AT_ONCE + np.arange(_RATES_AT_ONCE)))

    return lambda updates: float(table(updates // _RATES_AT_ONCE)[updates % _RATES_AT_ONCE])


@contextmanager
def _thread(name: str) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(1, name)
    try:
        yield pool
    finally:
        # If another process has died, a step's metrics never arrive.
        pool.shutdown(wait=jax.process_count() == 1, cancel_futures=True)
