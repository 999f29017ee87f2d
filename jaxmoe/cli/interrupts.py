"""Making Ctrl-C end a command, whenever it comes."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 128 + signal.SIGINT


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """For imports, which have nothing to clean up and may swallow or disguise an exception."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def repeat_lost_interrupts() -> None:
    """Python drops a Ctrl-C that lands in JAX's garbage-collection callback, as many do."""
    report, main_thread = sys.unraisablehook, threading.get_ident()

    def hook(event: "sys.UnraisableHookArgs") -> None:
        if event.exc_type is KeyboardInterrupt:
            # A little later, or it would be dropped in this hook.
            threading.Timer(0.05, signal.pthread_kill, (main_thread, signal.SIGINT)).start()
        else:
            report(event)

    sys.unraisablehook = hook
