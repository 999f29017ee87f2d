"""`jaxmoe report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from jaxmoe.errors import printable


def command(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="Runs, a sweep, or a folder of runs.")
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="By default report.html in the first DIR.")
    ] = None,
) -> None:
    """Write one HTML page, which needs no network, for runs or a sweep."""
    from jaxmoe.experiments.report import report

    typer.echo(printable(f"Wrote {report(*folders, out=out)}"))
