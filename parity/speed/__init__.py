"""`python -m parity speed`: the speed of jaxmoe relative to its baselines."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from jaxmoe.errors import UsageError, check_choice, check_count
from jaxmoe.workarounds.huge_pages import use_huge_pages, will_use_cpus


def command(
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="wide, many, few, step, parallel, depth, generate or sample. May be repeated."
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(help="Times to run each implementation.")] = 7,
    precision: Annotated[str, typer.Option(help="fp32, or bf16 for the GPU kernels.")] = "fp32",
    torch_compile: Annotated[
        bool, typer.Option(help="Also time torch.compile, which takes minutes to start.")
    ] = True,
    tiny: Annotated[bool, typer.Option("--tiny", help="Toy sizes, to check the set-up.")] = False,
    cpu: Annotated[bool, typer.Option("--cpu", help="Run both sides on the CPU.")] = False,
    report: Annotated[
        Path | None, typer.Option("--json", help="Write all timings to this file.")
    ] = None,
) -> None:
    """Time jaxmoe and its baselines alternately.

    The exit status is 1 if their results disagree. It does not depend on their speed.
    """
    if cpu or will_use_cpus():
        use_huge_pages()  # as `jaxmoe train` does. PyTorch shares the process, and gets them too
    from parity.speed.benchmarks import BENCHMARKS, Options, prepare, show

    check_count("--repeats", repeats)
    check_choice("--precision", precision, ("fp32", "bf16"))
    for name in only or ():
        check_choice("--only", name, BENCHMARKS)
    if report and (report.is_dir() or not os.access(report.parent, os.W_OK)):
        raise UsageError(f"--json needs a file in a folder that can be written, not {report}.")
    options = Options(prepare(cpu), repeats, precision, torch_compile, tiny)
    rows = []
    for name in dict.fromkeys(only or BENCHMARKS):
        typer.echo(f"Timing {name}...", err=True)
        rows += BENCHMARKS[name](options)
    if not rows:
        raise UsageError(
            "Nothing was timed. Choose another benchmark, or simulate devices with --cpu."
        )
    show(rows, options)
    if report:
        report.write_text(json.dumps({"rows": [row.as_json() for row in rows]}, indent=1))
    if not all(row.agrees for row in rows):
        raise typer.Exit(1)
