"""The `jaxmoe` command."""

import signal
import sys
import threading
import warnings
from collections.abc import Sequence

import typer

from jaxmoe.cli import export, plan, report, sweep, train, upcycle
from jaxmoe.errors import UsageError

app = typer.Typer(
    help="Train Mixture-of-Experts models over a data x expert mesh.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (train, upcycle, export, plan, sweep, report):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with one message and a non-zero status."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    _repeat_lost_interrupts()
    try:
        app(args, prog_name="jaxmoe")
    except UsageError as error:
        _fail(str(error), 2)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        _fail(f"{error.strerror or error}{where}", 1)


def _repeat_lost_interrupts() -> None:
    """Python drops a Ctrl-C that lands in JAX's garbage-collection callback, as many do."""
    report, main_thread = sys.unraisablehook, threading.get_ident()

    def hook(event: "sys.UnraisableHookArgs") -> None:
        if event.exc_type is KeyboardInterrupt:
            # A little later, or it would be dropped in this hook.
            threading.Timer(0.05, signal.pthread_kill, (main_thread, signal.SIGINT)).start()
        else:
            report(event)

    sys.unraisablehook = hook


def _fail(message: str, status: int) -> None:
    print(f"Error: {message}", file=sys.stderr)
    raise SystemExit(status)
