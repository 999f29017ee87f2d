"""`jaxmoe sweep`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from jaxmoe.errors import UsageError, printable

Values = list[str] | None


def command(
    config: Annotated[
        Path | None, Argument(metavar="[CONFIG.toml]", help="What to train, as for `train`.")
    ] = None,
    out: Annotated[
        Path, Option(metavar="DIR", help="The sweep's folder. Points already there are kept.")
    ] = Path("runs/sweep"),
    mesh: Annotated[
        Values, Option(metavar="DxE,...", help="Such as 8x1,2x4. By default every valid one.")
    ] = None,
    zero: Annotated[Values, Option(metavar="N,...", help="ZeRO stages, 0 to 3.")] = None,
    precision: Annotated[Values, Option(metavar="P,...", help="fp32, bf16, fp16.")] = None,
    transport: Annotated[
        Values, Option(metavar="T,...", help="auto, all_to_all, all_gather, ragged_all_to_all.")
    ] = None,
    routing: Annotated[Values, Option(metavar="R,...", help="real, balanced, skewed.")] = None,
    settings: Annotated[
        Values, Option("--set", metavar="KEY=V,...", help="Any config key, such as router.k=1,2.")
    ] = None,
    cpu_devices: Annotated[
        int | None, Option(metavar="N", help="Simulate N CPU devices, and use no accelerator.")
    ] = None,
    steps: Annotated[int, Option(metavar="N", help="Timed steps at each point.")] = 5,
    timeout: Annotated[float, Option(metavar="SECONDS", help="The limit for a point.")] = 600,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Do not run a point that needs more a device.")
    ] = None,
    retry: Annotated[
        bool, Option("--retry", help="Run the points that gave no result again.")
    ] = False,
) -> None:
    """Measure a grid of layouts, and check each against the result on one device.

    Exits with 1 if a result differs where it should not, or if no point ran.
    """
    from jaxmoe.experiments.config import load_config
    from jaxmoe.experiments.sweep import Row, sweep
    from jaxmoe.utils.table import format_table

    flags = {"zero": zero, "precision": precision, "transport": transport, "routing": routing}
    texts = [f"{key}={text}" for key, given in flags.items() for text in given or ()]
    texts += [f"mesh={text}" for text in mesh or ()] + (settings or [])
    grid: dict[str, list[Any]] = {}
    for key, values in map(parse_values, texts):
        grid.setdefault(key, []).extend(values)

    def progress(row: Row, number: int, count: int) -> None:
        point = " ".join(f"{key}={value}" for key, value in row.settings.items())
        typer.echo(printable(f"[{number}/{count}] {point}: {row.status}"), err=True)

    options: dict[str, Any] = {"steps": steps, "timeout": timeout, "memory": memory, "retry": retry}
    try:
        result = sweep(
            load_config(config), out, grid, cpu_devices=cpu_devices, on_row=progress, **options
        )
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes the sweep.", err=True)
        raise typer.Exit(130) from None
    lines = [format_table(result.table()), "", result.KEY, *result.reasons(), ""]
    lines += [f"Measured on {result.hardware}.", result.verdict]
    typer.echo(printable("\n".join([*lines, f"Wrote sweep.csv and sweep.json in {out}."])))
    if result.differing or all(row.step_seconds is None for row in result.rows):
        raise typer.Exit(1)


def parse_values(text: str) -> tuple[str, list[Any]]:
    """`router.k=1,2` as a key and its values. Quotes and brackets keep their commas."""
    from jaxmoe.experiments.config import parse_override
    from jaxmoe.experiments.config.loading import parse_toml

    key, values = (part.strip() for part in text.partition("=")[::2])
    if not (key and values):
        raise UsageError(f"Cannot read {text!r}. Write KEY=VALUE,VALUE, such as router.k=1,2.")
    if key == "mesh":  # `data=2,expert=4` is one mesh
        return key, [values] if re.search("[=:]", values) else values.split(",")
    try:
        return key, parse_toml(f"values = [{values}]")["values"]
    except ValueError:
        parts = re.split(r",(?![^\[\]{}]*[\]}])", values)
        return key, [parse_override(f"{key}={part}")[1] for part in parts]
