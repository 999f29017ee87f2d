"""`jaxmoe experts`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxmoe.cli.trained import (
    AsJson,
    CpuDevices,
    DataPaths,
    MeshSizes,
    Revision,
    RunOrModel,
    Settings,
    Step,
    say,
    start,
)
from jaxmoe.errors import printable

if TYPE_CHECKING:
    from jaxmoe.experiments.trained.saliency import ExpertUsage


def command(
    model: RunOrModel,
    data: DataPaths,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="The page. Default: experts.html, or none with --json."),
    ] = None,
    as_json: AsJson = False,
    step: Step = None,
    revision: Revision = None,
    mesh: MeshSizes = None,
    cpu_devices: CpuDevices = None,
    settings: Settings = None,
) -> None:
    """Measure each expert's load and saliency on each --data, and write one HTML page.

    It says which experts specialise in a source, and which could go.
    """
    from jaxmoe.experiments.config import parse_override
    from jaxmoe.experiments.report.expert_findings import find
    from jaxmoe.experiments.report.experts import EXPERTS_FILE, expert_parts
    from jaxmoe.experiments.report.write import page_path, write_page
    from jaxmoe.experiments.trained.saliency import check_has_experts, measure_experts
    from jaxmoe.experiments.trained.sources import read_sources
    from jaxmoe.models.hf.files import check_writable

    overrides = dict(map(parse_override, settings or ()))
    target = None if as_json and out is None else page_path(out or Path(), EXPERTS_FILE)
    if target:
        check_writable(target.parent)
    devices, commit = start(model, step, revision, mesh, cpu_devices, splits_rows=True)
    options: dict[str, Any] = {"step": step, "revision": commit, "overrides": overrides}
    sources = read_sources(model, data, mesh=devices, say=say, check=check_has_experts, **options)
    placed, usages = sources.place(), {}
    for name, rows in sources.rows.items():
        say(f"Measuring {name}.")
        usages[name] = measure_experts(placed, rows)

    found = find(usages)
    if as_json:
        each = {name: _as_json(usage) for name, usage in usages.items()}
        print(json.dumps({"layers": found.layers, "sources": each}))
    for finding, evidence, advice in () if as_json else found.verdicts():
        print(printable(f"{finding} {evidence}" + f"\n  Try: {advice}" * bool(advice)))
    if target:
        title = f"the experts of {model}" + (f" at step {sources.run.step}" if sources.run else "")
        say(f"Wrote {write_page(target, title, expert_parts(found))}")


def _as_json(usage: "ExpertUsage") -> dict[str, Any]:
    return {
        "tokens": usage.tokens,
        "load": [layer.tolist() for layer in usage.load],
        "saliency": [layer.tolist() for layer in usage.saliency],
    }
