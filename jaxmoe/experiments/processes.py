"""Keeping a run's processes in step: they fail together, and they stop together."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxmoe.errors import UsageError
from jaxmoe.mesh.distributed import start_distributed


@contextmanager
def join_processes(coordinator: str | None, count: int | None, index: int | None) -> Iterator[None]:
    """Join the job's other processes, if any. Among them, an error ends this one at once.

    An ordinary exit would wait for the others, while they wait for this one in a collective.
    """
    if not start_distributed(coordinator, count, index):
        yield
        return
    try:
        yield
        return
    except (UsageError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        print(f"Error: {cause}\nIf a process died, restart all with --resume.", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)


def gather(value: Any) -> np.ndarray:
    """Each process's `value`, along a new first axis."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    return np.asarray(multihost_utils.process_allgather(np.asarray(value)))


@contextmanager
def together() -> Iterator[None]:
    """A barrier after the body, at which every process hears if one of them refused to go on."""
    try:
        yield
    except (UsageError, OSError) as error:
        gather(_padded(str(error)))
        raise
    for index, message in enumerate(gather(_padded(""))):
        if message.any():
            text = message.tobytes().rstrip(b"\0").decode(errors="replace")
            raise UsageError(f"Process {index} stopped: {text}")


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Hold back SIGTERM and Ctrl-C. The function gives the signal that any process got, or 0."""
    received = 0

    def note(number: int, _: Any) -> None:
        nonlocal received
        received = number
        # A second Ctrl-C ends the process at once. Launchers may repeat SIGTERM, so that does not.
        if number == signal.SIGINT and sys.stderr.isatty():
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    main = threading.current_thread() is threading.main_thread()
    earlier = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield lambda: int(gather(received).max())
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _padded(text: str, size: int = 512) -> np.ndarray:
    return np.frombuffer(text.encode(errors="replace")[:size].ljust(size, b"\0"), np.uint8)
