"""`jaxmoe experts`."""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxmoe.cli.prune import TOKENS, Tokens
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
from jaxmoe.errors import UsageError, printable

if TYPE_CHECKING:
    from jaxmoe.experiments.report.expert_findings import Findings
    from jaxmoe.experiments.trained.saliency import ExpertUsage
    from jaxmoe.experiments.trained.sources import Sources


def command(
    model: RunOrModel,
    data: DataPaths,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="The page. Default: experts.html, or none with --json."),
    ] = None,
    tokens: Tokens = TOKENS,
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
    from jaxmoe.experiments.trained.saliency import (
        check_has_experts,
        describe_sample,
        measure_experts,
        sample_rows,
    )
    from jaxmoe.experiments.trained.sources import read_sources
    from jaxmoe.models.hf.files import check_writable

    overrides = dict(map(parse_override, settings or ()))
    target = None if as_json and out is None else page_path(out or Path(), EXPERTS_FILE)
    if target:
        check_writable(target.parent)
    devices, commit = start(model, step, revision, mesh, cpu_devices, splits_rows=True)
    options: dict[str, Any] = {"step": step, "revision": commit, "overrides": overrides}
    sources = read_sources(model, data, mesh=devices, say=say, check=check_has_experts, **options)
    samples = {name: sample_rows(rows, tokens) for name, rows in sources.rows.items()}
    for name, rows in samples.items():
        say(describe_sample(name, rows))
    placed = sources.place()
    usages = {name: measure_experts(placed, rows) for name, rows in samples.items()}

    shared = {"step": step, "revision": revision, "mesh": mesh, "cpu-devices": cpu_devices}
    flags = [*shared.items(), ("tokens", None if tokens == TOKENS else tokens)]
    flags += [("set", setting) for setting in settings or ()]
    found = find(usages)
    found = dataclasses.replace(found, pruning=_prune_command(model, data, flags, sources, found))
    if as_json:
        each = {name: _as_json(usage) for name, usage in usages.items()}
        print(json.dumps({"layers": found.layers, "sources": each}))
    for finding, evidence, advice in () if as_json else found.verdicts():
        print(printable(f"{finding} {evidence}" + f"\n  Try: {advice}" * bool(advice)))
    if target:
        title = f"the experts of {model}" + (f" at step {sources.run.step}" if sources.run else "")
        say(f"Wrote {write_page(target, title, expert_parts(found))}")


def _prune_command(
    model: str, data: list[str], flags: list[tuple[str, Any]], sources: "Sources", found: "Findings"
) -> str:
    """Return the command that prunes about a quarter of the experts, or "" if none can."""
    from jaxmoe.data.config import anchored, as_tuple
    from jaxmoe.experiments.command import shell_command
    from jaxmoe.models.pruning import pruned_config

    typed = dict(zip(anchored(data, None), data, strict=True))
    paths = (path for n in found.judged for path in as_tuple(sources.rows[n].corpus.config.path))
    flags = [*(("data", typed.get(path, path)) for path in paths), *flags]
    words = [word for flag, value in flags if value is not None for word in (f"--{flag}", value)]
    for keep in found.sizes_to_try:
        with suppress(UsageError):  # a grouped router allows only some numbers
            pruned_config(sources.model, keep)
            return shell_command("prune", model, f"pruned-{keep}", "--experts", keep, *words)
    return ""


def _as_json(usage: "ExpertUsage") -> dict[str, Any]:
    return {
        "tokens": usage.tokens,
        "load": [layer.tolist() for layer in usage.load],
        "saliency": [layer.tolist() for layer in usage.saliency],
    }
