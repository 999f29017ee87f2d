"""This process's saves in flight. They are global so that no reader, and no exit, can miss one."""

import logging
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxmoe.errors import UsageError, printable

# These Pythons start no thread once the main one has ended, so an exit would lose a save in flight.
SURVIVES_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)

_worker = ThreadPoolExecutor(1, "jaxmoe_save")
_saves: dict[Path, futures.Future[None]] = {}


def start(path: Path, finish: Callable[[], None]) -> None:
    """Run `finish`, the rest of a save to `path`, in the background."""
    _saves[path] = _worker.submit(finish)


def wait(path: Path) -> None:
    """Wait for every save, and raise the error of the one to `path`, once."""
    futures.wait(list(_saves.values()))
    if save := _saves.pop(path, None):
        save.result()


def _wait_at_exit() -> None:
    for path in list(_saves):
        try:
            wait(path)
        except UsageError as error:
            logging.getLogger("jaxmoe").error("%s", printable(error))


# `atexit` would be too late: by then Python has closed the thread pools that Orbax writes with.
# This is the hook that closes them, and later callbacks run first.
threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
