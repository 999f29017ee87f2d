"""`jaxmoe prune`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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

if TYPE_CHECKING:
    from jaxmoe.experiments.trained.pruning import Pruned

TOKENS = 2**18
Tokens = Annotated[
    int, Option(metavar="N", min=1, help="Measure up to about N random tokens of each --data.")
]
_FEWEST_HELD_OUT = 1000  # tokens, for a change in the loss to mean something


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
    tokens: Tokens = TOKENS,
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
        *_losses(result),
        *_healing(result),
    ]
    for line in lines:
        print(printable(line))


def _losses(result: "Pruned") -> Iterator[str]:
    for name, (before, after) in result.losses.items():
        tokens = result.tokens[name]
        few = ", which are too few to judge by" * (tokens < _FEWEST_HELD_OUT)
        yield f"Held-out loss on {name}: {before:.4f} -> {after:.4f}, over {tokens:,} tokens{few}."
        for by, losses in result.better.items():
            yield f"  With --by {by} it would be {losses[name]:.4f}."
    if min(result.tokens.values()) < _FEWEST_HELD_OUT:
        yield (
            f"To check on {_FEWEST_HELD_OUT:,} tokens or more, give more data, or other data with "
            "--set data.eval_path=PATH. A quarter of --tokens is the most that is used."
        )


def _healing(result: "Pruned") -> Iterator[str]:
    from jaxmoe.experiments.trained.pruning import LEAST_CHANGE

    if all(after - before < LEAST_CHANGE for before, after in result.losses.values()):
        yield "The loss did not rise, so this data shows nothing to heal."
    elif not result.healing:
        yield "Healing reads no preference pairs. For its commands, add a --data of text or chats."
    else:
        yield "To heal it by distillation from the original:"
        yield from (f"  {command}" for command in result.healing)
        yield (
            "That run's held-out loss is not the cross-entropy above, but the KL divergence from "
            "the original: its fall towards 0 shows how much is recovered. To compare "
            "cross-entropies, run `jaxmoe eval` on each model with new data."
        )
