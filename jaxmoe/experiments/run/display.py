"""A run's terminal output: its layout, then a progress bar, or plain lines if redirected."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from jaxmoe.errors import printable
from jaxmoe.experiments.folder.logs import Callback, Record
from jaxmoe.experiments.tasks.task import Task
from jaxmoe.mesh import Placement
from jaxmoe.routing import imbalance
from jaxmoe.utils.progress import line_interval, time_left
from jaxmoe.utils.units import format_bytes

SHOWN_GROUPS = 8
_SPEEDS = {
    "tokens_per_second": "{:,.0f} tokens/s",
    "steps_per_second": "{:,.2f} steps/s",
    "tflops": "{:.3g} TFLOP/s",
    "mfu": "MFU {:.1%}",
}


class _SafeStream:
    """A stream that discards its output once writing fails, so that the run can still save.

    Ctrl-C also ends `| tee`, and SIGHUP comes from a terminal that is gone.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


def _describe_base(formats: list[str], bytes: int, offloaded: int) -> str:
    names = " and ".join({"e2m1": "MXFP4", "e4m3": "FP8"}.get(f, f.upper()) for f in formats)
    packed = f", with weights packed in {names}" * bool(formats)
    host = f"; {format_bytes(offloaded)} of it in host memory" * bool(offloaded)
    return f"Frozen base: {format_bytes(bytes)}{packed}{host}"


class Display:
    """Prints to standard error. Users' text is interpreted neither as markup nor as escapes."""

    def __init__(self, quiet: bool = False) -> None:
        file = (
            cast(TextIO, _SafeStream(sys.stderr)) if sys.stderr else None
        )  # None if it was closed
        self.console = Console(
            file=file, stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False
        )

    def say(self, message: str) -> None:
        self.console.print(printable(message), soft_wrap=True)

    def summary(self, info: dict[str, Any], task: Task) -> None:
        """Print the model, the data, the mesh, and which devices hold which experts."""
        total, trained = info["parameters"], info["trained_parameters"]
        self.say(f"Model: {total:,} parameters" + f", {trained:,} trained" * (trained < total))
        if base := info.get("base"):
            self.say(_describe_base(**base))
        for line in task.summary():
            self.say(line)
        mesh, count, processes = info["mesh"], len(info["devices"]), info["processes"]
        kind = "simulated CPU" if info["platform"] == "cpu" else info["device_kind"]
        self.say(
            f"Mesh: data={mesh['data']} x expert={mesh['expert']}, on {count} {kind} "
            f"device{'s' * (count > 1)}{f' in {processes} processes' * (processes > 1)}"
        )
        if context := mesh.get("context"):
            self.say(f"  context={context}: each row is split over {context} neighbours")
        if stages := mesh.get("pipeline"):
            self.say(f"  pipeline={stages}: the data axis is divided into {stages} stages")
        alike: dict[tuple[int, int, int, int], list[int]] = {}
        for layer in info["layers"]:
            key = layer["experts"], layer["ep_size"], layer["dp_size"], layer["local_experts"]
            alike.setdefault(key, []).append(layer["layer"])
        for (experts, *sizes), layers in alike.items():
            names = f"Layer{'s' * (len(layers) > 1)} {_numbers(layers)}"
            kernel = f", run by the {info['kernel']} kernel" if info["kernel"] else ""
            self.say(f"{names}: {experts} experts{kernel}")
            if info["split"] == "hidden":
                self.say(f"  each expert's hidden width is split {mesh['expert']} ways")
                continue
            place = Placement(*sizes)
            for rank in range(min(place.ep_size, SHOWN_GROUPS)):
                held, holders = list(place.experts_of(rank)), list(place.replica_group(rank))
                self.say(
                    f"  expert{'s' * (len(held) > 1)} {_numbers(held)} on "
                    f"device{'s' * (len(holders) > 1)} {_numbers(holders)}"
                )
            if place.ep_size > SHOWN_GROUPS:
                self.say(f"  and {place.ep_size - SHOWN_GROUPS} more groups in the same way")

    @contextmanager
    def progress(self, start: int, steps: int, shown: Sequence[str] = ()) -> Iterator[Callback]:
        """Show progress, with the `shown` metrics. Yields the function to call with each row."""
        live = self.console.is_terminal and not self.console.quiet
        # On a narrow terminal the status wraps, and the count and the time stay intact.
        bar = Progress(
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            MofNCompleteColumn(table_column=Column(no_wrap=True)),
            TimeRemainingColumn(table_column=Column(no_wrap=True)),
            TextColumn("{task.description}", markup=False, table_column=Column(ratio=4)),
            expand=True,
            console=self.console,
            disable=not live,
            refresh_per_second=2,
        )
        task = bar.add_task("", total=steps, completed=start)
        next_line = -float("inf")
        first: tuple[int, float] | None = None  # the pace is timed from here, after any warm-up

        def show(row: Record) -> None:
            nonlocal next_line, first
            step, now = row["step"], time.monotonic()
            first = first or (step, now)
            status = _status(row, shown)
            bar.update(task, completed=step, description=status)
            if _figures(row, "initial_eval_", shown):
                self.say(f"step 0/{steps}  {_held_out(row, 'initial_eval_', shown)}")
            if evaluated := _figures(row, "eval_", shown):
                status += f"  {_held_out(row, 'eval_', shown)}"
                for key in filter(lambda key: key.startswith("eval_loss/"), row):
                    status += f", {key.partition('/')[2]} {row[key]:.3f}"
            if evaluated or (not live and now >= next_line):
                seconds = now - first[1]
                if not live and (left := time_left(step - first[0], steps - first[0], seconds)):
                    status += f"  {left}"
                self.say(f"step {step}/{steps}  {status}")
                next_line = now + line_interval(seconds)

        if not live:
            yield show
            return
        with bar:
            yield show


def _figures(row: Record, prefix: str, shown: Sequence[str]) -> list[str]:
    names = (name for name in ("loss", *shown) if prefix + name in row)
    return [f"{name.replace('_', ' ')} {row[prefix + name]:.3f}" for name in names]


def _held_out(row: Record, prefix: str, shown: Sequence[str]) -> str:
    return f"held-out {', '.join(_figures(row, prefix, shown))}"


def _status(row: Record, shown: Sequence[str]) -> str:
    parts = _figures(row, "", shown)
    parts += [form.format(row[key]) for key, form in _SPEEDS.items() if key in row]
    if "load" in row:
        parts.append(f"balance {imbalance(row['load']):.2f}")
    if row["skipped"]:
        parts.append("skipped: non-finite gradient")
    return "  ".join(parts)


def _numbers(values: list[int]) -> str:
    """Format a list as `0-3`, `0, 2` or `0, 8, 16, ..., 56`."""
    if len(values) > 1 and values[-1] - values[0] == len(values) - 1:
        return f"{values[0]}-{values[-1]}"
    return ", ".join(map(str, values if len(values) <= 6 else [*values[:3], "...", values[-1]]))
