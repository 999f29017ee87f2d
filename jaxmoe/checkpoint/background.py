"""This process's saves in flight. They are global so that no reader, and no exit, can miss one."""

import atexit
import logging
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxmoe.errors import UsageError, printable

# An exit waits for the work that a pool has been given, though no pool then accepts more.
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


@atexit.register
def _report_failures() -> None:
    for path in list(_saves):
        try:
            wait(path)
        except UsageError as error:
            logging.getLogger("jaxmoe").error("%s", printable(error))
