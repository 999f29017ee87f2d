"""`jaxmoe report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from jaxmoe.cli.terminal import show
from jaxmoe.errors import printable


def command(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="Runs, a sweep, or a folder of runs.")
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE.html",
            help="Default: report.html in the first DIR, or comparison.html if that is one of "
            "several runs or sweeps.",
        ),
    ] = None,
) -> None:
    """Diagnose and rank training runs, and write one HTML page about them or about a sweep."""
    from jaxmoe.experiments.report.comparison import Comparison
    from jaxmoe.experiments.report.runs import early_stop
    from jaxmoe.experiments.report.verdicts import NOTHING_WRONG, verdicts
    from jaxmoe.experiments.report.write import gather, write

    contents = gather(folders)
    path = write(contents, out)
    sweeps = {f"{name}/": s for name, s in contents.sweeps.items() if isinstance(s, Comparison)}
    for prefix, comparison in ({"": contents.runs} | sweeps).items():
        if prefix:
            show(f"\nSweep {prefix.removesuffix('/')}")
        for run in comparison.runs:
            found = [f"{v.finding} {v.evidence}\n  Try: {v.advice}" for v in verdicts(run)]
            for line in found or [NOTHING_WRONG] * (not prefix):
                typer.echo(printable(f"{prefix}{run.name}: {line}"))
            if len(comparison.runs) == 1 and (stop := early_stop(run)):
                show(stop)
        for paragraph in comparison.text():
            show(f"\n{paragraph}")
    typer.echo(printable(f"Wrote {path}"))
