"""Showing that a long task is under way, on standard error and on process 0 alone."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import jax
from tqdm import tqdm

from jaxmoe.errors import printable
from jaxmoe.utils.units import format_duration

BAR_SECONDS = 2  # a shorter task shows no bar
LINE_SECONDS = 10  # nor any line
MAX_LINE_SECONDS = 300

_running: list[object] = []  # nested tasks, of which only the innermost prints


def announce(line: str) -> None:
    """Print a line. A closed or broken stream must not end the task."""
    if sys.stderr and _is_first_process():
        with suppress(OSError, ValueError):
            print(printable(line), file=sys.stderr, flush=True)


def on_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


def line_interval(elapsed: float) -> float:
    """Return the seconds to wait for the next line. It grows, so that a log stays short."""
    return min(max(elapsed / 2, LINE_SECONDS), MAX_LINE_SECONDS)


def time_left(done: float, total: float, seconds: float) -> str:
    """Estimate the time left, if `done` of `total` took `seconds`. Empty if nothing is known."""
    return f"{format_duration(seconds * (total - done) / done)} left" if 0 < done < total else ""


def share_done(done: float, total: float, seconds: float) -> str:
    """Format the share that is done, and the time left."""
    share = f"{min(done / (total or 1), 1):.0%}"
    return ", ".join(filter(None, (share, time_left(done, total, seconds))))


@contextmanager
def heartbeat(doing: str, status: Callable[[float], str] = lambda _: "") -> Iterator[None]:
    """Print `Still DOING` now and then while a block, or a decorated function, runs.

    `status` gets the seconds so far, and returns the rest of the line.
    """
    start, ended = time.monotonic(), threading.Event()

    def beat() -> None:
        while not ended.wait(line_interval(time.monotonic() - start)):
            if _running[-1:] == [ended]:
                seconds = time.monotonic() - start
                more = f": {text}" if (text := status(seconds)) else ""
                announce(f"Still {doing}, after {format_duration(seconds)}{more}")

    with _innermost(ended):
        threading.Thread(target=beat, name="jaxmoe_heartbeat", daemon=True).start()
        try:
            yield
        finally:
            ended.set()


@contextmanager
def progress(
    doing: str, total: int, unit: str, at_first: str = ""
) -> Iterator[Callable[[int], object]]:
    """Show a bar on a terminal, and otherwise a heartbeat. Yield a function that adds work done.

    Until some work is done, the heartbeat says `at_first` in place of a share.
    """
    if on_terminal() and _is_first_process():
        options = {"unit": f" {unit}", "unit_scale": True, "delay": BAR_SECONDS, "leave": False}
        with tqdm(desc=doing.capitalize(), total=total, **options) as bar, _innermost(object()):
            yield lambda count: bar.update(min(count, total - bar.n))
        return
    done, took, start = 0, 0.0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, took
        done, took = done + count, time.monotonic() - start

    with heartbeat(doing, lambda _: share_done(done, total, took) if done else at_first):
        yield advance


@contextmanager
def _innermost(task: object) -> Iterator[None]:
    _running.append(task)
    try:
        yield
    finally:
        _running.remove(task)


def _is_first_process() -> bool:
    # `process_index` alone would start JAX's backend, before a command has chosen its devices.
    return not (jax.distributed.is_initialized() and jax.process_index())
