"""Compare `jaxmoe plan` with the compiler, and print the tables in benchmarks/figures.md.

python -m benchmarks.check_plan cpu        # simulated devices
python -m benchmarks.check_plan h100       # compiled only; needs the CUDA plugin, no GPU
python -m benchmarks.check_plan cards      # the commands suggested for one card; compiled only
python -m benchmarks.check_plan published  # against other libraries' runs; compiles nothing
"""

import math
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from benchmarks.cards import absent_devices
from benchmarks.plan_cases import FITTED, HELD_OUT, MODELS, ONE_CARD, PUBLISHED, Case, Job
from benchmarks.roofline.job import PartRows, ReferenceJob
from benchmarks.roofline.timeline import ASSUMED, Timeline
from jaxmoe.experiments.command import mesh_name
from jaxmoe.experiments.config import Config, load_config, parse_override
from jaxmoe.experiments.hardware import H100_RATES
from jaxmoe.experiments.plan import PROFILES, plan
from jaxmoe.experiments.plan.layout import Layout
from jaxmoe.experiments.plan.planner import Planner
from jaxmoe.experiments.plan.request import read_request
from jaxmoe.experiments.plan.result import describe
from jaxmoe.experiments.plan.trace import Trace, choosing_for
from jaxmoe.experiments.plan.traffic import exchange
from jaxmoe.experiments.workload import Workload
from jaxmoe.mesh import MeshShape, make_mesh, parse_mesh_shape
from jaxmoe.models import read_config
from jaxmoe.utils import hlo
from jaxmoe.utils.collectives import collectives, peak_bytes
from jaxmoe.utils.units import format_bytes, parse_bytes

LIMITS = {"state": 0.02, "collectives": 0.05, "peak": 0.20, "step": 0.25}
# `make roofline` models only one kind of link, so here the plan has one host.
_HARDWARE = {"cpu": PROFILES["cpu"], "h100": replace(PROFILES["h100"], devices_per_host=4096)}


def config_of(case: Case) -> Config:
    layout = {"mesh": case.mesh, "zero": case.zero, "microbatches": case.microbatches}
    return load_config(None, _settings(case) | layout | {"remat": case.remat})


def recommended(job: Job, hardware: str) -> Case:
    """Return the recommended layout. Offload is off, since compiling would not show its saving."""
    settings = _settings(job) | {"zero.offload": 0}
    found = plan(devices=job.devices, memory=job.memory, hardware=hardware, overrides=settings)
    row = found.recommended
    if row is None or row.remat is None:
        raise ValueError(f"Nothing fits for {job}.")
    chosen = job.settings + (("zero.reuse_fp32_param", True),) * row.reuse_fp32_param
    mesh = mesh_name(row.mesh)
    return Case(job.model, mesh, row.zero, row.microbatches, job.rows, row.remat, chosen)


def workload_of(case: Case, hardware: str) -> Workload:
    devices = parse_mesh_shape(case.mesh).devices
    return read_request(config_of(case), {}, devices, hardware == "cpu").workload


def compare(workload: Workload, mesh: MeshShape, hardware: str) -> dict[str, tuple[float, float]]:
    """Return, for each figure, the compiled step's value and the plan's relative error."""
    layout = Layout(mesh, workload.zero, workload.options["microbatches"], workload.rows)
    planner = Planner(workload, _HARDWARE[hardware], mesh.devices)
    row = planner.estimate(layout)
    devices = absent_devices("h100", mesh.devices) if hardware == "h100" else None
    step = workload.trainer(make_mesh(**mesh.named(), devices=devices)).compile(workload.batch)

    leaves = jax.tree.leaves(workload.batch)
    batch = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in leaves)
    arguments = step.memory_analysis().argument_size_in_bytes  # type: ignore[union-attr]
    pairs: dict[str, tuple[float, float]] = {
        "state": (arguments - batch * mesh.context // mesh.devices, row.state_bytes),
        "peak": (peak_bytes(step), row.peak_bytes),
    }
    # A program does not show how often a pipeline's branches are taken.
    if mesh.devices > 1 and mesh.pipeline == 1:
        sent = sum(op.sent for op in collectives(step) if not op.open_ended)
        pairs["collectives"] = sent, sum(row.collective_bytes.values())
    rated = all(f"{call.kernel} forward" in H100_RATES for call in planner.trace.attention)
    if hardware == "h100" and mesh.pipeline == 1 and rated:
        seconds = accounted_seconds(step.as_text() or "", planner.trace, layout)
        pairs["step"] = seconds, row.estimated_seconds
    return {name: (actual, ours / actual - 1) for name, (actual, ours) in pairs.items()}


def accounted_seconds(program: str, traced: Trace, layout: Layout) -> float:
    """Model the step's time as `make roofline` does, with even routing and one document per row."""
    with choosing_for(cpu=False):
        moves = exchange(traced.calls[0], layout)
    part = PartRows(moves.tokens * moves.call.k // moves.parts, moves.rows // moves.parts)
    job: Any = SimpleNamespace(exchange=part, document=traced.attention[0].length)
    return sum(event.seconds for event in Timeline(hlo.parse(program), job, ASSUMED).run())


def against_published() -> None:
    print("| Model | H100s | Rows | Published | Planned | Layout |\n" + "|---" * 6 + "|")
    for job, published in PUBLISHED.items():
        row = plan(devices=job.devices, memory=job.memory, overrides=_settings(job)).recommended
        assert row is not None
        planned = f"{row.tokens_per_second:,.0f} ({row.tokens_per_second / published - 1:+.0%})"
        cells = [job.model, job.devices, job.rows, f"{published:,}", planned, describe(row)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def on_one_card() -> int:
    """Compile each command that the plan suggests. Count those that do not fit, or are far off."""
    print("| Model | Card | Host | Suggested | Usable | Peak |\n" + "|---" * 6 + "|")
    missed = 0
    for name, card, host in ONE_CARD:
        path = Path(__file__).with_name("models") / f"{name}.json"
        found = plan(path, hardware=card, host_memory=host)
        usable = found.hardware.memory * found.memory_fraction
        missed += not found.alternatives
        for suggested in found.alternatives:
            words = shlex.split(suggested.command or "")[2:]
            pairs = zip(words[::2], words[1::2], strict=True)
            settings = [
                value if flag == "--set" else f"{flag[2:]}={value}" for flag, value in pairs
            ]
            config = load_config(None, dict(map(parse_override, settings)))
            peak = peak_bytes(ReferenceJob(config, imported=read_config(path), card=card).compile())
            error = suggested.row.peak_bytes / peak - 1
            missed += peak > usable or abs(error) > LIMITS["peak"]
            chosen = ", ".join(s for s in settings if s.startswith(("lora", "micro", "remat")))
            cells = [name, card, host, chosen, format_bytes(usable), format_bytes(peak)]
            print(f"| {' | '.join(cells)} ({error:+.1%}) |", flush=True)
    return missed


def main(hardware: str) -> int:
    # Machine code is made after buffers are assigned, and is never run here.
    quick = "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"
    os.environ.setdefault("XLA_FLAGS", quick)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    if hardware == "published":
        against_published()
        return 0
    if hardware == "cards":
        return int(on_one_card() > 0)
    missed, exceeded = 0, 0
    for title, requests in (("Held out", HELD_OUT[hardware]), ("Fitted", FITTED[hardware])):
        print(f"\n{title}\n\n| Model | Given | Layout | State | Collectives | Peak | Step |")
        print("|---" * 7 + "|")
        for request in requests:
            given = request.memory if isinstance(request, Job) else ""
            case = recommended(request, hardware) if isinstance(request, Job) else request
            figures = compare(workload_of(case, hardware), parse_mesh_shape(case.mesh), hardware)
            missed += any(abs(error) > LIMITS[name] for name, (_, error) in figures.items())
            exceeded += bool(given) and figures["peak"][0] > parse_bytes(given)
            cells = [case.model, given, _layout(case), *(_cell(n, figures) for n in LIMITS)]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{missed} layouts are outside the limits {LIMITS}.")
    print(f"{exceeded} recommended layouts exceed the memory given.")
    return int(missed + exceeded > 0)


def _settings(request: Case | Job) -> dict[str, Any]:
    return MODELS[request.model] | {"data.batch_size": request.rows} | dict(request.settings)


def _layout(case: Case) -> str:
    parts = [case.mesh, f"ZeRO-{case.zero}", f"{case.rows} rows in {case.microbatches}", case.remat]
    return ", ".join(parts + [f"{key}={value}" for key, value in case.settings])


def _cell(name: str, figures: dict[str, tuple[float, float]]) -> str:
    if name not in figures:
        return ""
    value, error = figures[name]
    return f"{f'{value:.3g} s' if name == 'step' else format_bytes(value)} ({error:+.1%})"


if __name__ == "__main__":
    if sys.argv[1:] not in (["cpu"], ["h100"], ["cards"], ["published"]):
        sys.exit(__doc__)
    sys.exit(main(sys.argv[1]))
