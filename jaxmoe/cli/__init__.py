"""The `jaxmoe` command."""

import sys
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
    try:
        app(args, prog_name="jaxmoe")
    except UsageError as error:
        _fail(str(error), 2)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        _fail(f"{error.strerror or error}{where}", 1)


def _fail(message: str, status: int) -> None:
    print(f"Error: {message}", file=sys.stderr)
    raise SystemExit(status)
