"""The sweep that trains a run for each point, in a process of its own, and ranks the runs."""

import datetime
import functools
import itertools
import os
import shutil
import statistics
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxmoe.errors import RunError, UsageError, check_count, check_positive, either
from jaxmoe.experiments.command import settings_of, train_command
from jaxmoe.experiments.config import Config, load_config
from jaxmoe.experiments.config.loading import dotted_items
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.run import train
from jaxmoe.experiments.run.job import prepare
from jaxmoe.experiments.run.resuming import restore
from jaxmoe.experiments.sweep.grid import check_inputs, claim, combinations, values_of
from jaxmoe.experiments.sweep.keys import changes_result, result_settings, varied
from jaxmoe.experiments.sweep.outcome import read_outcome
from jaxmoe.experiments.sweep.points import Survey, Surveyor, check_comparable, describe
from jaxmoe.experiments.sweep.process import Failure, call
from jaxmoe.experiments.sweep.results import JSON_FILE, key_of, varied_keys
from jaxmoe.experiments.sweep.runs import MAX_RUNS, Point, RunSweep, load_sweep
from jaxmoe.experiments.sweep.targets import Settings
from jaxmoe.experiments.sweep.tracking import send_finished
from jaxmoe.experiments.sweep.versions import Versions
from jaxmoe.utils.caches import keep_compiled_programs
from jaxmoe.utils.units import format_bytes, format_duration

_SHOWN = "| "  # marks the lines of the survey's log that are for the user
_SAVING_SECONDS = 600
_PROGRESS = ("Still ", "Downloading ", "step ", "Resuming ")  # lines of a log that are passed on
_ENDED = ("ok", "diverged")  # training again would give the same


def sweep_runs(
    config: Config | str | os.PathLike[str] | None,
    out: str | os.PathLike[str],
    grid: Mapping[str, Any],
    *,
    cpu_devices: int | None = None,
    timeout: float | None = None,
    retry: bool = False,
    say: Say = lambda _: None,
) -> RunSweep:
    """Train every combination in `grid` on the same tokens, and rank them on held-out data.

    Args:
        config: A config, its path, or None for the default config.
        out: The folder for the runs, `sweep.json` and `sweep.csv`. Finished runs in it are kept,
            and an interrupted one resumes.
        grid: The values to try, by config key. Several values of "seed" measure the noise.
        cpu_devices: Simulate this many devices, and use no accelerator.
        timeout: The seconds that a run may take. By default there is no limit.
        retry: Resume the runs that failed, ran out of memory or timed out.
        say: Gets the lines of progress.
    """
    if timeout is not None:
        check_positive("timeout", timeout)
    if cpu_devices is not None:
        check_count("cpu_devices", cpu_devices)
    file = None
    if not isinstance(config, Config):
        file, config = None if config is None else Path(config), load_config(config)
    wanted, folder = _points(config, grid), Path(os.path.expanduser(out))
    with claim(folder):
        result = _open(folder, config)
        first = config.replace(wanted[0])
        options = {
            "cpu_devices": cpu_devices,
            "mesh": first.mesh or ("1x1" if first.init else None),  # as `train` simulates
            "variables": {"JAXMOE_TEMPLATE_DATE": result.date},
        }
        found = _survey(config, wanted, result, folder, say, options)
        check_inputs(folder, result.inputs, found.inputs.digests)
        points, todo = _merge(result.points, found, folder, retry)
        check_comparable([point for point in points if point.outcome.figures], folder)
        _check_disk(folder, {points[i].run: size for i, size in todo.items()}, say)
        for i in todo:
            settings = ({} if file else settings_of(config)) | points[i].overrides
            command = train_command(file, settings, cpu_devices)
            points[i] = points[i].model_copy(update={"command": command})
        known = {"inputs": result.inputs | found.inputs.digests, "budgets": found.budgets}
        result = result.model_copy(update=known | {"versions": found.versions, "points": points})
        result.save(folder)
        if first.tracker:
            send_finished([p for p in points if p.status in _ENDED], folder, first.tracker, say)
        seconds: list[float] = []  # that each whole run took
        keys = varied_keys([point.settings for point in points])
        for number, i in enumerate(todo, 1):
            shown = {key: points[i].value(key) for key in keys} | points[i].matched
            say(f"[{number}/{len(todo)}] {folder / points[i].run}: {describe(shown)}")
            if seconds:
                left = statistics.fmean(seconds) * (len(todo) - number + 1)
                say(f"  about {format_duration(left)} left in the sweep")
            start, is_new = time.monotonic(), not (folder / points[i].run).exists()
            point = _run(config, points[i], folder, timeout, say, options)
            if is_new and point.status in (*_ENDED, "timed out"):
                seconds.append(time.monotonic() - start)
            for tracked in found.inputs.files:
                tracked.check()
            points[i] = point
            result.save(folder)
            if point.status != "ok":
                say(f"  {point.status}: {point.reason}")
    return result


def _points(config: Config, grid: Mapping[str, Any]) -> list[Settings]:
    """Check the grid, and list its points. Every setting gets a seed before any gets the next."""
    axes = {key: values_of(key, given) for key, given in grid.items()}
    if "routing" in axes:
        raise UsageError("--routing is only for timing layouts. Leave it out, or add --by speed.")
    if idle := [key for key in varied(axes) if not changes_result(key)]:
        raise UsageError(
            f"No value of {either(idle)} changes the result, so there is nothing to rank. Give it "
            "one value. To find the fastest layout, use --by speed."
        )
    for key, replaced in (("steps", "epochs"), ("data.path", "data.sources")):  # as in `train`
        if key in axes and replaced in config.given_keys():
            axes.setdefault(replaced, [None])
    if "seed" in axes:
        axes = {"seed": axes["seed"]} | axes
    points = list(itertools.islice(combinations(axes), MAX_RUNS + 1))
    if len(points) > MAX_RUNS:
        raise UsageError(f"The grid has more than {MAX_RUNS:,} runs. Try fewer values.")
    for settings in points:
        config.replace(settings)
    return points


def _open(folder: Path, config: Config) -> RunSweep:
    """Return the sweep to resume, or a new one."""
    given = dotted_items(config.model_dump(exclude_unset=True, mode="json"))
    fingerprint = key_of(result_settings(dict(given)))
    if not (folder / JSON_FILE).exists():
        return RunSweep(fingerprint=fingerprint, date=datetime.date.today().isoformat())
    if not isinstance(earlier := load_sweep(folder), RunSweep):
        raise UsageError(
            f"{folder} holds a sweep that times layouts, and this one trains runs. Choose another "
            "--out, or add --by speed to time these points too."
        )
    if earlier.fingerprint != fingerprint:
        raise UsageError(
            f"{folder} holds a sweep of another config. Repeat that command to resume it, or "
            "choose another folder."
        )
    return earlier


def _survey(
    config: Config, grid: list[Settings], result: RunSweep, folder: Path, say: Say, options: Any
) -> Survey:
    def relay(line: str) -> None:
        if line.startswith((_SHOWN, *_PROGRESS)):
            say(line.removeprefix(_SHOWN))

    say("Checking the points...")
    log, show = folder / "logs" / "sweep-survey.log", functools.partial(print, _SHOWN, sep="")
    versions = Versions(dict(result.versions))
    surveyor = Surveyor(config, dict(result.budgets), versions, options["cpu_devices"], show)
    try:
        found = call(functools.partial(surveyor.survey, grid), None, log, relay=relay, **options)
    except Failure as failure:
        if failure.status == "invalid":
            raise UsageError(failure.reason) from None
        raise RunError(f"{failure.reason} See {log}.") from None
    if all(point.status == "invalid" for point, _ in found.points):
        raise UsageError(found.points[0][0].reason)
    return found


def _merge(
    earlier: list[Point], found: Survey, folder: Path, retry: bool
) -> tuple[list[Point], dict[int, int]]:
    """Add the new points. Return all, and the checkpoint's size by index for those to train."""
    points, todo = list(earlier), {}
    places = {mark: i for i, point in enumerate(points) for mark in _marks(point)}
    taken = {point.run for point in points} | set(os.listdir(folder))
    names = (name for n in itertools.count(1) if (name := f"{n:03}") not in taken)
    for point, size in found.points:
        i = next((places[mark] for mark in _marks(point) if mark in places), len(points))
        if i == len(points):
            points.append(point.model_copy(update={"run": next(names)}))
            places |= dict.fromkeys(_marks(point), i)
        old = points[i]
        if old.outcome.data and point.outcome.data not in ("", old.outcome.data):
            raise UsageError(
                f"Cannot resume the sweep in {folder}: the data of {old.run} has changed since it "
                "began. Restore that, or choose another folder."
            )
        never_began = old.status == "invalid" and not old.outcome.data
        if old.status == "pending" or never_began or (retry and old.status not in _ENDED):
            points[i] = point.model_copy(update={"run": old.run})
        if points[i].status == "pending":
            todo[i] = size
    if len(points) > MAX_RUNS:
        raise UsageError(f"The sweep would have over {MAX_RUNS:,} runs. Choose another folder.")
    return points, todo


def _marks(point: Point) -> tuple[str, str]:
    """Identify a run by its point of the grid, and by its config, which a wider grid may repeat."""
    return key_of([result_settings(point.settings)]), key_of(result_settings(point.values))


def _check_disk(folder: Path, sizes: dict[str, int], say: Say) -> None:
    new = [size for run, size in sizes.items() if not RunFolder(folder / run).checkpoints.exists()]
    # A run deletes its old checkpoint only once the next is whole.
    need, free = sum(new) + max(new, default=0), shutil.disk_usage(folder).free
    if need > free:
        raise UsageError(
            f"The checkpoints of {len(new)} runs need at least {format_bytes(need)}, and {folder} "
            f"has {format_bytes(free)} free. Choose another --out, or sweep a few values at a "
            "time and delete the losers' checkpoints: the sweep keeps their results."
        )
    disk = f" Their checkpoints take at least {format_bytes(sum(new))}." * bool(new)
    say(f"Runs to train: {len(sizes)}.{disk}")


def _run(
    base: Config, point: Point, folder: Path, timeout: float | None, say: Say, options: Any
) -> Point:
    """Train or resume a point's run, and return the point with its result."""

    def relay(line: str) -> None:
        if line.startswith(_PROGRESS):
            say(f"  {line}")

    config = base.replace(point.overrides)
    if "keep_checkpoints" not in config.given_keys():
        config = config.replace({"keep_checkpoints": 1})
    run, log = RunFolder(folder / point.run), folder / "logs" / f"{point.run}.log"
    is_student = config.objective.kind == "distill" and "loss" in point.outcome.figures
    task = functools.partial(_train, config, run, options["cpu_devices"], is_student)
    status, reason, more = "ok", "", {}
    try:
        more = call(task, timeout, log, relay=relay, grace=_SAVING_SECONDS, **options)
    except Failure as failure:
        status, reason = failure.status, failure.reason
        reason += f" (logs/{log.name})" * (status == "failed")
    if more is None:
        raise KeyboardInterrupt
    outcome = point.outcome
    with suppress(UsageError):  # a run that failed early has left nothing to read
        reached = read_outcome(run)
        if reached.last_step and (reached.data, reached.held_out) != (
            outcome.data,
            outcome.held_out,
        ):
            raise RunError(
                f"The data changed before {run.path} read it. Restore the data, delete that "
                "folder, and resume."
            )
        figures = outcome.figures | reached.figures | more
        outcome = reached.model_copy(update={"figures": figures}) if reached.last_step else outcome
    if outcome.divergence:
        status, reason = "diverged", outcome.divergence
    return point.model_copy(update={"status": status, "reason": reason, "outcome": outcome})


def _train(
    config: Config, run: RunFolder, cpu_devices: int | None, is_student: bool
) -> dict[str, float] | None:
    """Train in this process. Return any figure that the run does not log, or None on a signal."""
    keep_compiled_programs()
    try:
        if train(config, run.path, resume=run.path.exists(), cpu_devices=cpu_devices).signal:
            return None
    except UsageError:
        # A fine-tune that ends no better than its base fails, but has a result to rank.
        if not _has_finished(run):
            raise
    if not is_student or (outcome := read_outcome(run)).divergence:
        return {}
    supervised = load_config(run.config, {"objective": None})
    job = prepare(supervised, cpu_devices=cpu_devices, earlier=run)
    trainer = job.trainer()
    state = restore(job, trainer, run, outcome.step)
    return {"loss": job.task.evaluate(trainer, state)["eval_loss"]}


def _has_finished(run: RunFolder) -> bool:
    outcome = read_outcome(run)
    return outcome.is_finished and any(value is not None for value in outcome.figures.values())
