"""A run's last lines: why it ended, and which of its checkpoints to use."""

from jaxmoe.errors import UsageError
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.run.job import Job
from jaxmoe.experiments.run.resuming import Position
from jaxmoe.experiments.tasks.choices import TRIAL_STEPS

_USE_IT = "export, eval, generate and --init use it"


def conclude(job: Job, folder: RunFolder, end: Position, signal: int, say: Say) -> None:
    """Report how the run ended. Fail a fine-tune whose held-out loss never beat its base's."""
    custom, scores = job.info.get("own", ()), end.scores
    figure = _figure(job)
    sign = -1 if job.task.higher_is_better else 1
    if skipped := end.step - end.updates:
        say(f"{skipped} of {end.step} steps were skipped: non-finite gradients.")
    if signal:
        resume = "resume=True" if custom else "--resume"
        say(f"Stopped and saved at step {end.step}. Continue with {resume}.")
        return
    if scores.stops(job.config) and end.step < job.config.steps:
        reason = _lack_of_progress(job, end)
        say(f"Stopped early, at step {end.step} of {job.config.steps}: {reason}.")
    check_learned(job, folder, end, say)
    line = f"Finished, and saved step {end.step} in {folder.path}."
    is_default = scores.stops(job.config)
    is_better = scores.best_step != end.step and (is_default or not scores.never_fell)
    if scores.best is not None and is_better:
        use = "give --step best to export, eval or generate"
        line += (
            f" Step {scores.best_step} is kept too, as its {figure} of {sign * scores.best:.3f} is "
            f"the best: {_USE_IT if is_default else use}."
        )
    say(line)


def check_learned(job: Job, folder: RunFolder, end: Position, say: Say) -> None:
    """Fail a finished fine-tune that never beat its base, or only say so if it need not."""
    scores = end.scores
    if scores.initial is None or not scores.never_fell:
        return
    sign, beat = (-1, "rose above") if job.task.higher_is_better else (1, "fell below")
    fact = f"The {_figure(job)} never {beat} the {sign * scores.initial:.3f} that it began at"
    if not job.task.must_improve or end.step < TRIAL_STEPS:
        say(f"{fact}.")
        return
    saved = f"Step {end.step} is saved in {folder.path}."
    if scores.best is not None and scores.best_step != end.step and scores.stops(job.config):
        saved += f" So is step {scores.best_step}, the least bad at {sign * scores.best:.3f}: "
        saved += f"{_USE_IT}."
    raise UsageError(
        f"{fact}, so the run learned nothing that carries over. {saved} Check the data with "
        "--check. If the training loss fell, give more data or train less; if it rose, lower "
        f"optimizer.learning_rate from {job.config.optimizer.learning_rate:g}; if it stood still, "
        "raise that."
    )


def how_to_continue(job: Job, end: Position) -> str:
    """Say what would make a finished run train on."""
    if not end.scores.stops(job.config):
        return "The run is finished. To continue, raise --steps."
    steps = "--steps, and " * (end.step == job.config.steps)
    return (
        f"The run is finished: {_lack_of_progress(job, end)}. To continue, raise {steps}"
        f"early_stopping_patience above {end.scores.stale}."
    )


def _lack_of_progress(job: Job, end: Position) -> str:
    count, threshold = end.scores.stale, job.config.early_stopping_threshold
    margin = f" by more than {threshold:g}" if threshold else ""
    evaluations = f"{count} evaluations in a row" if count > 1 else "the last evaluation"
    return f"the {_figure(job)} did not improve{margin} in {evaluations}"


def _figure(job: Job) -> str:
    return f"held-out {job.task.ranked_by.replace('_', ' ')}"
