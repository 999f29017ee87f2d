"""The sweep of layouts: one process for each grid point, and each row saved as it arrives."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxmoe.errors import RunError, UsageError, check_choice, check_count, check_positive
from jaxmoe.experiments.config import Config, load_config
from jaxmoe.experiments.sweep.grid import check_inputs, claim, combinations, values_of
from jaxmoe.experiments.sweep.layer_overrides import ROUTINGS
from jaxmoe.experiments.sweep.measure import SIMULATED, Bench, Survey, survey
from jaxmoe.experiments.sweep.process import Failure, call
from jaxmoe.experiments.sweep.results import JSON_FILE, MAX_ROWS, Row, Sweep, key_of, work_of
from jaxmoe.experiments.sweep.runs import RunSweep, load_sweep
from jaxmoe.experiments.sweep.targets import (
    CONFIG_KEYS,
    ConfigTarget,
    Settings,
    Target,
    WorkloadTarget,
)
from jaxmoe.experiments.workload import Workload
from jaxmoe.mesh import parse_mesh_shape
from jaxmoe.utils.files import TrackedFile
from jaxmoe.utils.units import parse_memory

MAX_POINTS = 10_000
_ONE_DEVICE = {"mesh": "1x1", "zero": 0, "transport": "auto"}


def sweep(
    what: Config | Workload | str | os.PathLike[str] | None,
    out: str | os.PathLike[str],
    grid: Mapping[str, Any] | None = None,
    *,
    cpu_devices: int | None = None,
    steps: int = 5,
    timeout: float = 600,
    memory: int | str | None = None,
    retry: bool = False,
    on_row: Callable[[Row, int, int], None] | None = None,
) -> Sweep:
    """Time every combination in `grid`, and compare each with the result on one device.

    To find which learning rate or router trains best, use `sweep_runs`.

    Args:
        what: A config, its path, None for the default config, or a custom model's `Workload`.
        out: The folder for `sweep.json` and `sweep.csv`. Points already there are not run again.
        grid: The values to try, by key: "mesh" (by default every valid one), "zero", "precision",
            "transport", "routing" ("real", "balanced" or "skewed"), "rebalance_every" (above 0,
            experts are placed by their loads), and any config key. With a `Workload`, other
            keys go to `Trainer` if it takes them, or else to the model.
        cpu_devices: Simulate this many devices, and use no accelerator.
        steps: How many steps are timed, after one to warm up.
        timeout: The seconds that a point may take, compiling included.
        memory: A device's memory. A point whose compiled step needs more is not run.
        retry: Rerun the points that gave no result last time.
        on_row: Called with each new row, its number, and the number of points.
    """
    check_count("steps", steps)
    check_positive("timeout", timeout)
    if cpu_devices is not None:
        check_count("cpu_devices", cpu_devices)
    file = None
    if not isinstance(what, Config | Workload):
        file, what = None if what is None else Path(what), load_config(what)
    if memory is None and isinstance(what, Config):
        memory = what.memory
    target = WorkloadTarget(what) if isinstance(what, Workload) else ConfigTarget(what, file)
    bench = Bench(target, cpu_devices, steps, None if memory is None else parse_memory(memory))
    axes = _axes(grid or {}, target)
    if bench.memory is not None:
        check_count("memory", bench.memory)
    folder = Path(os.path.expanduser(out))
    with claim(folder):
        earlier = load_sweep(folder) if (folder / JSON_FILE).exists() else None
        if isinstance(earlier, RunSweep):
            raise UsageError(
                f"{folder} holds a sweep that trains runs, and this one times layouts. Choose "
                "another --out."
            )
        log = folder / "logs" / "sweep-survey.log"
        try:
            found = call(
                functools.partial(survey, bench, axes), max(timeout, 600), log, cpu_devices
            )
        except Failure as failure:
            if failure.status == "invalid":
                raise UsageError(failure.reason) from None
            raise RunError(f"{failure.reason} See {log}.") from None
        result = _resume(folder, earlier, found)
        wanted_points = combinations({"mesh": []} | axes | {"mesh": found.meshes})
        points = _points(_for_pipeline(each, target, grid or {}) for each in wanted_points)
        rows = {key_of(row.settings): row for row in result.rows}
        if len(rows.keys() | points.keys()) > MAX_ROWS:
            raise UsageError(f"The sweep would have over {MAX_ROWS:,} rows. Try fewer values.")
        pending = {key for key in points if _is_pending(rows.get(key), retry)}
        references = {key_of(_reference_for(points[key])) for key in pending}
        for number, (key, settings) in enumerate(points.items(), 1):
            name = f"{found.fingerprint}-{key_of(work_of(settings))}.npz"
            reference, is_reference = folder / "references" / name, key in references
            measured = key in rows and rows[key].step_seconds is not None
            if is_reference and measured:
                wanted = not reference.is_file()
            else:
                wanted = key in pending and (reference.is_file() or not measured)
            if not wanted:
                continue
            row = _run(bench, settings, reference, folder / "logs", timeout, found.inputs.files)
            if is_reference and measured:  # it was rerun only to recreate its gradients' file
                continue
            rows[key] = row
            result = _with_commands(result.model_copy(update={"rows": list(rows.values())}), bench)
            result.save(folder)
            if on_row:
                on_row(row, number, len(points))
        result = _with_commands(result, bench)
        result.save(folder)
    return result


def _with_commands(result: Sweep, bench: Bench) -> Sweep:
    if not isinstance(bench.target, ConfigTarget):
        return result
    commands = {
        key_of(settings): bench.target.command(
            settings,
            plain=settings == _reference_for(settings),
            simulated=SIMULATED in result.hardware,
            memory=bench.memory,
        )
        for settings in (pick.row.settings for pick in result.picks)
    }
    return result.model_copy(update={"commands": commands})


def _run(
    bench: Bench,
    settings: Settings,
    reference: Path,
    logs: Path,
    timeout: float,
    files: list[TrackedFile],
) -> Row:
    """Measure one point. Raise `RunError` if one of `files` changed before it ended."""
    is_reference = settings == _reference_for(settings)
    log = logs / f"{settings['mesh']}-{key_of(settings)}.log"
    if is_reference:
        reference.unlink(missing_ok=True)  # if this point fails, a stale file must not be used
    try:
        task = functools.partial(bench.measure, settings, reference, is_reference)
        row = call(task, timeout, log, bench.cpu_devices)
    except Failure as failure:
        reason = failure.reason + f" (logs/{log.name})" * (failure.status == "failed")
        row = Row(settings=settings, status=failure.status, reason=reason)
    try:
        for file in files:
            file.check()
    except RunError:
        if is_reference:
            reference.unlink(missing_ok=True)  # it was just made from the changed files
        raise
    return row


def _axes(grid: Mapping[str, Any], target: Target) -> dict[str, list[Any]]:
    """Check and normalise the grid, and add a default for each key that every row must have."""
    axes = {key: [value] for key, value in (target.defaults() | {"routing": "real"}).items()}
    swept: dict[str, list[Any]] = {}
    for key, given in grid.items():
        values = values_of(key, given)
        key = {full: short for short, full in CONFIG_KEYS.items()}.get(key, key)
        for value in values:
            if key == "mesh":
                parse_mesh_shape(str(value))
            elif key == "routing":
                check_choice("routing", value, ROUTINGS)
        swept.setdefault(key, []).extend(
            values if key in ("mesh", "routing") else [target.check(key, v) for v in values]
        )
    axes |= swept
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        raise UsageError(f"The grid has more than {MAX_POINTS:,} points. Try fewer values.")
    return axes


def _for_pipeline(settings: Settings, target: Target, grid: Mapping[str, Any]) -> Settings:
    """Give a pipeline ZeRO-3 and a microbatch for each stage, unless the grid sets those."""
    stages = parse_mesh_shape(settings["mesh"]).pipeline
    if stages > 1 and not {"zero", "zero.stage"} & grid.keys():
        settings = settings | {"zero": 3}
    if target.microbatches % stages and "microbatches" not in grid:
        settings = settings | {"microbatches": math.lcm(target.microbatches, stages)}
    return settings


def _points(grid: Iterator[Settings]) -> dict[str, Settings]:
    """Return the points by key, each after the one-device point that it is compared with."""
    pairs = ((_reference_for(settings), settings) for settings in grid)
    return {key_of(settings): settings for pair in pairs for settings in pair}


def _reference_for(settings: Settings) -> Settings:
    return _ONE_DEVICE | work_of(settings)


def _is_pending(row: Row | None, retry: bool) -> bool:
    """Return whether a point is new or, with `retry`, still lacks a result or a comparison."""
    if row is None:
        return True
    uncompared = row.status == "unchecked" and row.gradient_error is None
    return retry and (row.step_seconds is None or uncompared)


def _resume(folder: Path, earlier: Sweep | None, found: Survey) -> Sweep:
    digests = found.inputs.digests
    if earlier is None:
        return Sweep(fingerprint=found.fingerprint, hardware=found.hardware, inputs=digests)
    check_inputs(folder, earlier.inputs, digests)
    if earlier.fingerprint != found.fingerprint:
        raise UsageError(
            f"{folder} holds a sweep of another config, model, batch or hardware. Repeat that "
            "command to resume it, or choose another folder."
        )
    return earlier.model_copy(update={"inputs": earlier.inputs | digests})
