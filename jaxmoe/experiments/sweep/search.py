"""Walk the grid: one process a point, each row saved as it comes."""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from filelock import AcquireReturnProxy, FileLock, Timeout

from jaxmoe.errors import UsageError, check_choice, check_count, check_positive
from jaxmoe.experiments.config import Config, load_config
from jaxmoe.experiments.sweep.measure import Bench
from jaxmoe.experiments.sweep.process import Failure, call
from jaxmoe.experiments.sweep.results import CSV_FILE, JSON_FILE, Row, Sweep, work_of
from jaxmoe.experiments.sweep.steering import ROUTINGS
from jaxmoe.experiments.sweep.subjects import ConfigSubject, OwnSubject, Settings
from jaxmoe.experiments.units import parse_bytes, parse_mesh
from jaxmoe.experiments.workload import Workload, valid_meshes
from jaxmoe.mesh import make_mesh, mesh_sizes

MAX_POINTS = 10_000
_ONE_DEVICE = {"mesh": "1x1", "zero": 0, "transport": "auto"}


class Survey(NamedTuple):
    """What only a process that has started JAX can know."""

    hardware: str
    meshes: list[str]
    fingerprint: str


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
    """Measure every combination in `grid`, and compare each with the result on one device.

    Args:
        what: A config, its path, None for the default one, or your own model as a `Workload`.
        out: The folder for `sweep.json` and `sweep.csv`. Points already there are not run again.
        grid: The values to try, by key: "mesh" (by default every valid one), "zero", "precision",
            "transport", "routing" ("real", "balanced" or "skewed"), and any config key. With a
            `Workload`, other keys go to `Trainer` if it takes them, or else to the model.
        cpu_devices: Simulate this many devices, and use no accelerator.
        steps: How many steps are timed, after one to warm up.
        timeout: The seconds that a point may take, compiling included.
        memory: A device's memory. A point whose compiled step needs more is not run.
        retry: Run the points that gave no result last time again.
        on_row: Called with each new row, its number, and the number of points.
    """
    check_count("steps", steps)
    check_positive("timeout", timeout)
    if cpu_devices is not None:
        check_count("cpu_devices", cpu_devices)
    if not isinstance(what, Config | Workload):
        what = load_config(what)
    if memory is None and isinstance(what, Config):
        memory = what.memory
    subject = OwnSubject(what) if isinstance(what, Workload) else ConfigSubject(what)
    bench = Bench(subject, cpu_devices, steps, None if memory is None else parse_bytes(memory))
    axes = _axes(grid or {}, subject)
    if bench.memory is not None:
        check_count("memory", bench.memory)
    folder = Path(out).expanduser()
    with _claim(folder):
        try:
            look = functools.partial(_survey, bench, axes)
            survey = call(look, max(timeout, 600), folder / "logs" / "start.log", cpu_devices)
        except Failure as failure:
            log = f" See {folder / 'logs' / 'start.log'}." * (failure.status != "invalid")
            raise UsageError(failure.reason + log) from None
        result = _resume(folder, survey)
        points = _distinct(_points({"mesh": []} | axes | {"mesh": survey.meshes}))
        for number, settings in enumerate(points, 1):
            reference = folder / "references" / f"{_digest(work_of(settings))}.npz"
            is_reference = settings == _reference_for(settings)
            earlier = next((row for row in result.rows if row.settings == settings), None)
            if earlier and not _again(earlier, retry, is_reference, reference.is_file()):
                continue
            log_file = folder / "logs" / f"{settings['mesh']}-{_digest(settings)}.log"
            try:
                task = functools.partial(bench.measure, settings, reference, is_reference)
                row = call(task, timeout, log_file, cpu_devices)
            except Failure as failure:
                reason = failure.reason + f" (logs/{log_file.name})" * (failure.status == "failed")
                row = Row(settings=settings, status=failure.status, reason=reason)
            rows = [row if old is earlier else old for old in result.rows]
            result = result.model_copy(update={"rows": rows if earlier else [*rows, row]})
            result.save(folder)
            if on_row:
                on_row(row, number, len(points))
        result.save(folder)
    return result


def _claim(folder: Path) -> AcquireReturnProxy:
    """Lock the folder, unless a sweep would write over something else in it."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Give the sweep a folder.")
    if (folder / CSV_FILE).exists() and not (folder / JSON_FILE).exists():
        raise UsageError(f"{folder / CSV_FILE} is not from a sweep. Choose another folder.")
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Something else is writing to {folder}. Choose another folder.") from None


def _axes(grid: Mapping[str, Any], subject: ConfigSubject | OwnSubject) -> dict[str, list[Any]]:
    """The grid, checked and spelt one way, with a value for each key that all rows have."""
    axes = {key: [value] for key, value in (subject.defaults() | {"routing": "real"}).items()}
    swept: dict[str, list[Any]] = {}
    for key, given in grid.items():
        values = list(given) if isinstance(given, list | tuple | range) else [given]
        if not values:
            raise UsageError(f"The grid gives {key} no values. Give some, or leave it out.")
        try:
            values = json.loads(json.dumps(values, allow_nan=False))
        except (TypeError, ValueError):
            raise UsageError(f"The values of {key} must be numbers or text: {values}.") from None
        key = {"zero.stage": "zero", "transport.kind": "transport"}.get(key, key)
        for value in values:
            if key == "mesh":
                parse_mesh(str(value))
            elif key == "routing":
                check_choice("routing", value, ROUTINGS)
        swept.setdefault(key, []).extend(
            values if key in ("mesh", "routing") else [subject.check(key, v) for v in values]
        )
    axes |= swept
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        raise UsageError(f"The grid has more than {MAX_POINTS:,} points. Try fewer values.")
    return axes


def _survey(bench: Bench, axes: dict[str, list[Any]]) -> Survey:
    devices = bench.devices()
    workload, _ = bench.subject.workload({}, plain=True)
    model = workload.blueprint().model
    if wanted := axes.get("mesh"):
        meshes = [mesh_sizes(make_mesh(*parse_mesh(str(m)), devices=devices)) for m in wanted]
    else:
        meshes = valid_meshes(model, len(devices))
        # Other settings may change the experts, and with them what is valid.
        keys = axes.keys() - bench.subject.defaults().keys() - {"routing"}
        for setting in [{key: value} for key in keys for value in axes[key]]:
            with contextlib.suppress(UsageError):  # the point's row will give the reason
                other, _ = bench.subject.workload(setting, plain=False)
                meshes += valid_meshes(other.blueprint().model, len(devices))
        meshes = sorted(set(meshes), reverse=True)
    hardware = f"{len(devices)} x {devices[0].device_kind}"
    if devices[0].platform == "cpu":
        hardware = f"{len(devices)} simulated CPU devices, whose times are no guide to accelerators"
    shapes = [(x.shape, str(x.dtype)) for x in jax.tree.leaves(model)]
    arrays = jax.tree.leaves(workload.batch)
    batch = [hashlib.sha256(np.asarray(x).tobytes()).hexdigest() for x in arrays]
    fingerprint = _digest([hardware, bench.subject.describe(), shapes, batch])
    return Survey(hardware, [f"{data}x{expert}" for data, expert in meshes], fingerprint)


def _points(axes: dict[str, list[Any]]) -> Iterator[Settings]:
    """Every combination, each after the one-device point that it is compared with."""
    for values in itertools.product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        yield _reference_for(settings)
        yield settings


def _reference_for(settings: Settings) -> Settings:
    return _ONE_DEVICE | work_of(settings)


def _distinct(points: Iterator[Settings]) -> list[Settings]:
    return list({_digest(settings): settings for settings in points}.values())


def _again(row: Row, retry: bool, is_reference: bool, have_reference: bool) -> bool:
    if row.step_seconds is None:
        return retry
    if is_reference:
        return not have_reference
    return retry and have_reference and row.status == "ok" and row.gradient_error is None


def _resume(folder: Path, survey: Survey) -> Sweep:
    if not (folder / JSON_FILE).exists():
        for stale in (folder / "references").glob("?" * 12 + ".npz"):
            stale.unlink()
        return Sweep(fingerprint=survey.fingerprint, hardware=survey.hardware)
    earlier = Sweep.load(folder)
    if earlier.fingerprint != survey.fingerprint:
        raise UsageError(
            f"{folder} holds a sweep of another config, model, batch or hardware. Repeat that "
            "command to resume it, or choose another folder."
        )
    return earlier


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
