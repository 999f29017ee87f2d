"""Share cases among processes. On CPUs a case mostly compiles, which keeps one core busy."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from parity.compare.machine import Machine, configure

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 4  # Each holds about 1 GB, and so do its ranks.
_CASES_PER_WORKER = 10  # With fewer, its imports cost more than it saves.


def count_workers(cases: int, machine: Machine) -> int:
    """On GPUs one, because a case may use them all."""
    if machine.gpu:
        return 1
    return max(1, min(_MOST_WORKERS, os.cpu_count() or 1, cases // _CASES_PER_WORKER))


def map_in_workers(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Iterator[Result]:
    """The results in the items' order. A single worker is this process."""
    if workers == 1:
        yield from map(function, items)
        return
    # JAX does not survive a fork.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start)
    try:
        # After Ctrl-C, `pool.map` prints a traceback of its own on Python 3.11.
        for future in [pool.submit(function, item) for item in items]:
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Or Ctrl-C would only skip to the next case.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    configure(cpu=True)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
