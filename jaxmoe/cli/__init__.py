"""The `jaxmoe` command. Nothing slow is imported before Ctrl-C is taken care of."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

from jaxmoe.cli.interrupts import exit_on_interrupt, repeat_lost_interrupts
from jaxmoe.errors import UsageError, error_line, printable


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with one message and a non-zero status."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(message)}\n"
    repeat_lost_interrupts()
    with exit_on_interrupt():
        from jaxmoe.cli.commands import app
    try:
        app(args, prog_name="jaxmoe")
    except (UsageError, OSError, MemoryError) as error:
        print(error_line(error), file=sys.stderr)
        raise SystemExit(2 if isinstance(error, UsageError) else 1) from None


def __getattr__(name: str) -> Any:
    if name == "app":
        from jaxmoe.cli.commands import app

        return app
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
