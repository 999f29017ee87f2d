"""Compile a published model's step for absent GPUs, and check that it fits in memory."""

import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import typer

from benchmarks.one_card import FINE_TUNES, FineTune, modelled_speed, unpacked
from benchmarks.roofline.job import CONFIG, ReferenceJob
from jaxmoe.errors import UsageError, check_choice
from jaxmoe.experiments.config import load_config, parse_override
from jaxmoe.mesh import MeshShape
from jaxmoe.models.transformer import stack_specs
from jaxmoe.utils.collectives import Collective, collectives, peak_bytes
from jaxmoe.utils.units import format_bytes


class Job(NamedTuple):
    """A config, its overrides, and the peak bytes per device above which the command fails."""

    config: Path
    settings: dict[str, Any]
    limit: float

    def job(self, overrides: dict[str, Any]) -> ReferenceJob:
        return ReferenceJob(load_config(self.config, self.settings | overrides))


_LONG_ROWS = {"data.seq_len": 131072, "microbatches": 2}
JOBS: dict[str, Job | FineTune] = {
    "qwen3-128k": Job(
        CONFIG, _LONG_ROWS | {"mesh": "2x8,context=8", "data.batch_size": 4}, limit=76e9
    ),
    "deepseek-v3": Job(Path(__file__).with_name("deepseek-v3.toml"), {}, limit=65e9),
    **FINE_TUNES,
}


def ring_traffic(found: list[Collective], shape: MeshShape, depth: int) -> tuple[float, set[int]]:
    """Return the bytes of weights and gradients that a pipeline sends, and its activations' sizes.

    The first are the collectives across `data` inside branches. `collectives` counts those on every
    lap of the ring, but they run only on the laps that load a block.
    """
    loads = math.ceil(depth / shape.pipeline)
    laps = math.ceil((depth + shape.pipeline - 1) / shape.pipeline)
    moves = [c for c in found if c.dynamic and c.kind != "all-reduce"]
    weights = sum(c.sent for c in moves if c.axis(shape.expert) != "expert") * loads / laps
    return weights, {c.bytes for c in found if c.kind == "collective-permute" and c.trips >= depth}


def main(
    name: Annotated[str, typer.Argument(help=", ".join(JOBS))],
    settings: Annotated[list[str] | None, typer.Option("--set", help="A config key=value.")] = None,
    hlo: Annotated[Path | None, typer.Option(help="Write the compiled program here.")] = None,
) -> None:
    """Print a step's memory, and its traffic or speed. It needs JAX's CUDA plugin, but no GPU."""
    jax.config.update("jax_platforms", "cpu")
    try:
        check_choice("The job", name, JOBS)
        chosen = JOBS[name]
        job = chosen.job(dict(map(parse_override, settings or ())))
        compiled = job.compile()
    except UsageError as error:
        raise typer.BadParameter(str(error)) from None
    text, peak = compiled.as_text() or "", peak_bytes(compiled)
    if hlo:
        hlo.write_text(text)
    sent: Counter[str] = Counter()
    for found in collectives(text):
        sent[found.kind + " (if its branch or round runs)" * found.dynamic] += int(found.sent)
    for kind, size in sorted(sent.items()):
        print(f"{kind}: {format_bytes(size)} sent")
    if (shape := MeshShape.of(job.mesh)).pipeline > 1:
        depth = max(spec.depth for spec in stack_specs(job.model))
        weights, passed = ring_traffic(collectives(text), shape, depth)
        rows = job.config.data.batch_size * shape.context // shape.devices
        print(f"The ring's weights and gradients: {format_bytes(weights / rows)} sent for each row")
        print(f"A tick passes on {' and '.join(map(format_bytes, sorted(passed)))}")
    if isinstance(chosen, FineTune):
        plain = unpacked(job)
        ours, theirs = modelled_speed(job, compiled), modelled_speed(plain, plain.compile())
        print(f"Modelled tokens/s on one {job.card}: {ours:,.0f}, and {theirs:,.0f} unpacked")
    print(f"{name} on {job.config.mesh}: {format_bytes(peak)} of {format_bytes(chosen.limit)}")
    raise typer.Exit(int(peak > chosen.limit))


if __name__ == "__main__":
    typer.run(main)
