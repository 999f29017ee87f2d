"""The `jaxmoe` command's entry point. It handles Ctrl-C before it imports anything slow."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jaxmoe.errors import RUN_FAILURE_STATUS, UsageError, error_line, is_run_failure, printable
from jaxmoe.workarounds.huge_pages import use_huge_pages, will_use_cpus

_RUN_A_MODEL = ("train", "sweep", "eval", "generate", "experts", "prune")


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. Bad input exits with 2, and a failure at run time with 3."""
    if args is None and _is_the_program() and _computes_on_cpus(sys.argv[1:]):
        use_huge_pages()
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(message)}\n"
    repeat_lost_interrupts()
    with exit_on_interrupt():
        from jaxmoe.cli.commands import app
    try:
        app(args, prog_name="jaxmoe")
    except Exception as error:
        if not (is_run_failure(error) or isinstance(error, UsageError | OSError)):
            raise
        print(error_line(error), file=sys.stderr)
        other = 2 if isinstance(error, UsageError) else 1
        raise SystemExit(RUN_FAILURE_STATUS if is_run_failure(error) else other) from None


def _is_the_program() -> bool:
    """Return whether this process is `jaxmoe`, and not a script that must not be restarted."""
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    return script.name == "jaxmoe" or script.parts[-2:] == ("jaxmoe", "__main__.py")


def _computes_on_cpus(words: list[str]) -> bool:
    asks_for_cpus = any(word.partition("=")[0] == "--cpu-devices" for word in words)
    runs_a_model = bool(words) and words[0] in _RUN_A_MODEL
    return runs_a_model and (asks_for_cpus or will_use_cpus())


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Exit at once on Ctrl-C. Use it around imports, which may swallow a KeyboardInterrupt."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def repeat_lost_interrupts() -> None:
    """Resend a Ctrl-C that lands in JAX's garbage-collection callback, where Python drops it."""
    report, main_thread = sys.unraisablehook, threading.get_ident()

    def hook(event: "sys.UnraisableHookArgs") -> None:
        if event.exc_type is KeyboardInterrupt:
            # Delayed, since an interrupt inside this hook would be dropped too.
            threading.Timer(0.05, signal.pthread_kill, (main_thread, signal.SIGINT)).start()
        else:
            report(event)

    sys.unraisablehook = hook
