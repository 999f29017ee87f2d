"""`jaxmoe prune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxmoe.cli.trained import (
    CpuDevices,
    MeshSizes,
    Revision,
    RunOrModel,
    Settings,
    Step,
    say,
    start,
)
from jaxmoe.errors import printable
from jaxmoe.utils.units import format_bytes, format_count


def command(
    model: RunOrModel,
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    data: Annotated[
        list[str],
        Option(metavar="PATH", help="A file, folder, glob or hub name. Several count equally."),
    ],
    experts: Annotated[int, Option(metavar="N", min=1, help="How many to keep in each layer.")],
    by: Annotated[
        str, Option(metavar="SCORE", help="Rank the experts by saliency (REAP) or by load.")
    ] = "saliency",
    tokens: Annotated[
        int, Option(metavar="N", min=1, help="The most tokens of each --data to measure on.")
    ] = 2**18,
    step: Step = None,
    revision: Revision = None,
    mesh: MeshSizes = None,
    cpu_devices: CpuDevices = None,
    settings: Settings = None,
) -> None:
    """Keep the experts that matter most on your data (REAP), as a smaller Hugging Face model."""
    from jaxmoe.experiments.config import parse_override
    from jaxmoe.experiments.trained.pruning import prune_model

    overrides = dict(map(parse_override, settings or ()))
    devices, commit = start(model, step, revision, mesh, cpu_devices, splits_rows=True)
    options = {"mesh": devices, "step": step, "revision": commit, "overrides": overrides}
    result = prune_model(model, out, data, experts, by=by, tokens=tokens, say=say, **options)
    counts, sizes = map(format_count, result.parameters), map(format_bytes, result.sizes)
    lines = [
        f"Wrote {out}, with {experts} experts in each of {len(result.kept)} layers.",
        f"Parameters: {' -> '.join(counts)}. Size: {' -> '.join(sizes)}.",
        *(f"Held-out loss on {name}: {a:.4f} -> {b:.4f}" for name, (a, b) in result.losses.items()),
        "To heal it by distillation from the original, run this and then export the run:",
        f"  {result.healing}",
    ]
    for line in lines:
        print(printable(line))
