"""`jaxmoe sweep`."""

import re
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from jaxmoe.cli.terminal import show
from jaxmoe.errors import UsageError, printable

Values = list[str] | None
Grid = dict[str, list[Any]]


class By(StrEnum):
    loss = "loss"
    speed = "speed"


def command(
    config: Annotated[
        Path | None, Argument(metavar="[CONFIG.toml]", help="The config to vary.")
    ] = None,
    out: Annotated[
        Path, Option(metavar="DIR", help="The output folder. An earlier sweep in it resumes.")
    ] = Path("runs/sweep"),
    data: Annotated[
        Values,
        Option(metavar="PATH", help="A file, a folder, a glob or a hub name. May be repeated."),
    ] = None,
    init: Annotated[str | None, Option(metavar="MODEL", help="Fine-tune this model.")] = None,
    mesh: Annotated[
        Values,
        Option(
            metavar="DxE,...",
            help="Meshes, such as 8x1,2x4 or 2x4,context=2. Default: every valid data x expert.",
        ),
    ] = None,
    zero: Annotated[Values, Option(metavar="N,...", help="ZeRO stages, 0 to 3.")] = None,
    precision: Annotated[Values, Option(metavar="P,...", help="fp32, bf16, fp16.")] = None,
    transport: Annotated[
        Values, Option(metavar="T,...", help="auto, all_to_all, all_gather, ragged_all_to_all.")
    ] = None,
    routing: Annotated[Values, Option(metavar="R,...", help="real, balanced, skewed.")] = None,
    settings: Annotated[
        Values, Option("--set", metavar="KEY=V,...", help="Any config key, such as router.k=1,2.")
    ] = None,
    cpu_devices: Annotated[
        int | None, Option(metavar="N", help="Simulate N CPU devices, and use no accelerator.")
    ] = None,
    by: Annotated[
        By | None,
        Option(
            metavar="loss|speed",
            help="Train and rank runs, or time layouts. By default the keys that vary decide.",
        ),
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Steps to train, or to time (default 5), per point.")
    ] = None,
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Time limit per point. Default: none, or 600 when timing."),
    ] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Skip points that need more memory per device.")
    ] = None,
    retry: Annotated[bool, Option("--retry", help="Rerun the points that gave no result.")] = False,
) -> None:
    """Find the best settings, or the fastest layout.

    Over keys that change the result, such as --set optimizer.learning_rate=1e-3,3e-3, it trains a
    run for each point and ranks them by held-out loss. Over layouts it times each, and checks it
    against one device.

    Exits with 1 if no point gave a result, or if a layout's differs from one device's.
    """
    flags = {"zero": zero, "precision": precision, "transport": transport, "routing": routing}
    texts = [f"{key}={text}" for key, given in flags.items() for text in given or ()]
    texts += [f"mesh={text}" for text in mesh or ()] + (settings or [])
    grid: Grid = {"data.path": [data[0] if len(data) == 1 else data]} if data else {}
    grid |= {"init": [init]} if init else {}
    for key, values in map(parse_values, texts):
        grid.setdefault(key, []).extend(values)

    options = _given(cpu_devices=cpu_devices, timeout=timeout, retry=retry)
    with _resumable():
        if (by or _compared_by(grid, out.expanduser())) == By.speed:
            _time_layouts(config, out, grid, options | _given(steps=steps, memory=memory))
            return
        for key, value in _given(steps=steps, memory=memory).items():
            grid.setdefault(key, []).append(value)
        _rank_runs(config, out, grid, options)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def _resumable() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that the run in progress saves before the sweep ends."""
    number = signal.SIGINT

    def interrupt(*_: Any) -> None:
        nonlocal number
        number = signal.SIGTERM
        signal.signal(number, signal.SIG_IGN)  # launchers may repeat it
        raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes the sweep.", err=True)
        raise typer.Exit(128 + number) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _compared_by(grid: Grid, out: Path) -> By:
    """Choose the kind of sweep from the keys that vary, and from any sweep that it resumes."""
    from jaxmoe.experiments.sweep.keys import is_about_speed, trained_keys
    from jaxmoe.experiments.sweep.results import JSON_FILE
    from jaxmoe.experiments.sweep.runs import RunSweep, load_sweep

    if is_about_speed(grid):
        return By.speed
    earlier = load_sweep(out) if (out / JSON_FILE).exists() else None
    if isinstance(earlier, RunSweep):
        return By.loss
    timed = {key for row in earlier.rows for key in row.settings} if earlier else set()
    return By.speed if timed.issuperset(trained_keys(grid)) else By.loss


def _rank_runs(config: Path | None, out: Path, grid: Grid, options: dict[str, Any]) -> None:
    from jaxmoe.experiments.sweep import sweep_runs
    from jaxmoe.utils.units import format_table

    def say(line: str) -> None:
        typer.echo(printable(line), err=True)

    result = sweep_runs(config, out, grid, say=say, **options)
    ranking, best = result.ranking, result.best
    show("\n".join([format_table(ranking.table()), "", *ranking.notes(), *result.conclusions()]))
    if not best:
        raise typer.Exit(1)
    lines = ["", f"The best setting's run is {out / best.run}. To train it again:"]
    lines += [
        f"  {best.command}",
        "To draw the curves:",
        f"  jaxmoe report {shlex.quote(str(out))}",
    ]
    show("\n".join(lines))


def _time_layouts(config: Path | None, out: Path, grid: Grid, options: dict[str, Any]) -> None:
    from jaxmoe.experiments.sweep import Row, sweep
    from jaxmoe.utils.progress import heartbeat, time_left

    ends: list[float] = []  # of the points measured so far

    def progress(row: Row, number: int, count: int) -> None:
        point = " ".join(f"{key}={value}" for key, value in row.settings.items())
        ends.append(time.monotonic())
        timed = len(ends) - 1
        left = time_left(timed, timed + count - number, ends[-1] - ends[0])
        line = f"[{number}/{count}] {point}: {row.status}" + f" (about {left})" * bool(left)
        typer.echo(printable(line), err=True)

    with heartbeat("timing the layouts"):
        result = sweep(config, out, grid, on_row=progress, **options)
    lines = [_table(result.table()), "", result.KEY, *result.reasons(), ""]
    lines += [f"Measured on {result.hardware}.", result.verdict]
    lines += [f"Wrote sweep.csv and sweep.json in {out}."]
    for pick in result.picks:
        lines += ["", pick.text, *([f"  {pick.command}"] if pick.command else [])]
    show("\n".join(lines + (["", result.caveat] if result.caveat else [])))
    if result.differing or all(row.step_seconds is None for row in result.rows):
        raise typer.Exit(1)


def _table(rows: list[dict[str, str]]) -> str:
    """Format the rows for a terminal, without minor columns and those that show nothing."""
    from jaxmoe.utils.units import format_table

    usual = {"rounds": "1", "drops": "0.0%"}
    hidden = {key for key, cell in usual.items() if all(row[key] in ("", cell) for row in rows)}
    hidden |= {"compile s", "max/mean load"}
    return format_table([{key: row[key] for key in row if key not in hidden} for row in rows])


def parse_values(text: str) -> tuple[str, list[Any]]:
    """Parse `router.k=1,2` as a key and its values. Commas in quotes or brackets do not split."""
    from jaxmoe.experiments.config import parse_override
    from jaxmoe.experiments.config.loading import parse_toml

    key, values = (part.strip() for part in text.partition("=")[::2])
    if not (key and values):
        raise UsageError(f"Cannot read {text!r}. Write KEY=VALUE,VALUE, such as router.k=1,2.")
    if key == "mesh":  # `context=2` belongs to the mesh before it
        return key, re.split(r",(?![^,]*[=:])", values)
    try:
        return key, parse_toml(f"values = [{values}]")["values"]
    except ValueError:
        parts = re.split(r",(?![^\[\]{}]*[\]}])", values)
        return key, [parse_override(f"{key}={part}")[1] for part in parts]
