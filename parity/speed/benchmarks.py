"""The benchmarks, with their sizes, baselines and target speeds, and the table of results."""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from jaxmoe.kernels import choose_grouped
from jaxmoe.kernels.choice import device_kind
from jaxmoe.workarounds.huge_pages import has_huge_pages
from parity.compare.machine import Machine, detect
from parity.speed import jax_side
from parity.speed.generation import generation, sampling
from parity.speed.timing import (
    LOSS_TOLERANCE,
    TOLERANCE,
    Timing,
    disagreement,
    fastest,
    shortlist,
    take_turns,
)
from parity.speed.workloads import LayerWork, StepWork

DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16}


@dataclass(frozen=True)
class Options:
    machine: Machine
    repeats: int
    precision: str
    torch_compile: bool
    tiny: bool

    @property
    def torch_device(self) -> str:
        return "cuda" if self.machine.gpu else "cpu"


def prepare(cpu: bool) -> Machine:
    """Set JAX up, before its backend starts."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_compilation_cache", False)  # compiling is timed too
    if cpu:
        jax.config.update("jax_platforms", "cpu")
    machine = detect(cpu)
    if machine.gpu:
        jax.config.update("jax_default_matmul_precision", "float32")  # no TF32, as in PyTorch
    return machine


def layer(work: LayerWork, targets: dict[str, float], options: Options) -> list[Timing]:
    """Time one layer's forward and backward pass against each baseline in `targets`."""
    from parity.speed import baselines

    work = work.shrunk() if options.tiny else work
    arrays, dtype = work.arrays(), DTYPES[options.precision]
    us, expected = jax_side.layer(work, arrays, dtype)
    blocks, errors = {}, {}
    # The third implementation, batched_mm, copies an expert's weights for every token.
    for name in ("eager", "grouped_mm"):
        label = f"transformers, {name}"
        blocks[label], results = baselines.block(
            work, arrays, name, options.precision, options.torch_device
        )
        errors[label] = disagreement(expected, results)
    blocks, others = shortlist(blocks), {}
    if "dense" in targets:
        others["dense"] = jax_side.dense(work, arrays, dtype)
    if "ragged_dot" in targets:
        others["ragged_dot"], results = jax_side.layer(work, arrays, dtype, kernel="xla")
        errors["ragged_dot"] = disagreement(expected, results)
    if "skewed" in targets:
        others["skewed"], _ = jax_side.layer(work, work.arrays(skewed=True), dtype)
    times = take_turns({"us": us, **others, **blocks}, options.repeats)

    def row(baseline: str, label: str, target: float) -> Timing:
        if baseline == "skewed":
            label = f"{work}, all to {work.k} experts"
            return Timing(label, "balanced routing", target, times[baseline], times["us"])
        tolerance = TOLERANCE[options.precision]
        return Timing(
            str(work), label, target, times["us"], times[baseline], errors.get(baseline), tolerance
        )

    best = fastest(times, blocks)
    labels = {"dense": "dense FFN, same FLOPs", "ragged_dot": "lax.ragged_dot"}
    contenders = {best if name == "transformers" else name: x for name, x in targets.items()}
    return [row(name, labels.get(name, name), target) for name, target in contenders.items()]


def step(devices: int, target: float, options: Options) -> list[Timing]:
    """Time a whole AdamW step. The first losses must agree, which also checks the update."""
    from parity.speed import baselines

    if options.machine.devices < devices:
        print(f"Skipped: the expert-parallel step needs {devices} devices.", file=sys.stderr)
        return []
    work = StepWork().shrunk() if options.tiny else StepWork()
    with tempfile.TemporaryDirectory(prefix="parity-speed-") as folder:
        baselines.save_mixtral(work, folder)
        us, losses = jax_side.step(work, folder, options.precision, devices)
        if devices > 1:
            ranks = baselines.ranks(work, folder, options.precision, options.machine.gpu, devices)
            found = {f"torch.distributed, {devices} ranks": ranks}
        else:
            found = {
                f"transformers, {name}": baselines.step(
                    work, folder, name, options.precision, options.torch_device
                )
                for name in ["eager", "grouped_mm"] + ["compiled"] * options.torch_compile
            }
        contenders = {name: turn for name, (turn, _) in found.items()}
        contenders = shortlist(contenders) if len(contenders) > 1 else contenders
        times = take_turns({"us": us, **contenders}, options.repeats)
    best = fastest(times, contenders)
    error = float(np.max([disagreement(losses, results) for _, results in found.values()]))
    label = str(work) if devices == 1 else f"{work}, expert={devices}"
    tolerance = LOSS_TOLERANCE[options.precision]
    return [Timing(label, best, target, times["us"], times[best], error, tolerance)]


def depth(options: Options) -> list[Timing]:
    """Time tracing and compiling the step, for a deep model against a shallow one."""
    work = StepWork().shrunk() if options.tiny else StepWork()
    devices = min(options.machine.devices, 2)
    turns = {str(n): jax_side.compilation(work, n, options.precision, devices) for n in (32, 4)}
    times = take_turns(turns, min(options.repeats, 3))
    return [Timing("compiling 32 layers", "compiling 4 layers", 1 / 1.5, times["32"], times["4"])]


BENCHMARKS: dict[str, Callable[[Options], list[Timing]]] = {
    "wide": partial(
        layer,
        LayerWork(tokens=4096, d_hidden=1024, experts=8, k=2),
        {"transformers": 0.85, "dense": 0.85, "ragged_dot": 8.0, "skewed": 0.9},
    ),
    "many": partial(
        layer,
        LayerWork(tokens=4096, d_hidden=256, experts=64, k=8),
        {"transformers": 1.2, "dense": 0.85},
    ),
    "few": partial(
        layer, LayerWork(tokens=512, d_hidden=256, experts=64, k=8), {"transformers": 1}
    ),
    "step": partial(step, 1, 1.0),
    "parallel": partial(step, 2, 1.3),
    "depth": depth,
    "generate": lambda o: generation(o.repeats, o.precision, o.torch_device, o.tiny),
    "sample": lambda o: sampling(o.repeats, o.precision, o.torch_device, o.tiny),
}


def show(rows: list[Timing], options: Options) -> None:
    """Print the speedups, their range over the rounds, and the hardware and versions."""
    headings = "Benchmark", "Baseline", "Our ms", "Their ms", "Speedup", "Range", "Target", "Error"
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for row in rows:
        verdict = "met" if row.ratio >= row.target else "missed"
        error = "-" if row.error is None else f"{row.error:.0e}"
        table.add_row(
            row.work,
            row.against,
            *(f"{1000 * statistics.median(times):.0f}" for times in (row.ours, row.theirs)),
            f"{row.ratio:.2f}x",
            f"{min(row.ratios):.2f}-{max(row.ratios):.2f}",
            "-" if options.tiny or options.precision != "fp32" else f"{row.target:.2f}x {verdict}",
            error if row.agrees else f"{error} DISAGREE",
        )
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(table)
    kernel = choose_grouped("auto", DTYPES[options.precision])
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "transformers"))
    console.print(
        f"Medians of {options.repeats}, {options.precision}, {kernel} kernel; {libraries}."
    )
    if options.machine.gpu:
        console.print(f"On {device_kind()}.")
    else:
        pages = "with huge pages for both sides" if has_huge_pages() else "without huge pages"
        console.print(f"On {os.cpu_count()} CPU cores, {pages}: no guide to accelerators.")
