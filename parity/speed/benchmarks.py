"""What is raced against what, at which sizes, and the speed that we aim for."""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from parity.compare.machine import Machine, detect
from parity.speed import jax_side as ours
from parity.speed.timing import (
    LOSS_TOLERANCE,
    TOLERANCE,
    Row,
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


def layer(work: LayerWork, targets: dict[str, float], options: Options) -> list[Row]:
    """Forward and backward through one layer, against each of the rivals named in `targets`."""
    from parity.speed import baselines as theirs

    work = work.shrunk() if options.tiny else work
    arrays, dtype = work.arrays(), DTYPES[options.precision]
    us, expected = ours.layer(work, arrays, dtype)
    blocks, errors = {}, {}
    # The third implementation, batched_mm, copies an expert's weights for every token.
    for name in ("eager", "grouped_mm"):
        label = f"transformers, {name}"
        blocks[label], results = theirs.block(
            work, arrays, name, options.precision, options.torch_device
        )
        errors[label] = disagreement(expected, results)
    blocks, others = shortlist(blocks), {}
    if "dense" in targets:
        others["dense"] = ours.dense(work, arrays, dtype)
    if "ragged_dot" in targets:
        others["ragged_dot"], results = ours.layer(work, arrays, dtype, kernel="xla")
        errors["ragged_dot"] = disagreement(expected, results)
    if "skewed" in targets:
        others["skewed"], _ = ours.layer(work, work.arrays(skewed=True), dtype)
    times = take_turns({"us": us, **others, **blocks}, options.repeats)

    def row(rival: str, label: str, target: float) -> Row:
        if rival == "skewed":
            label = f"{work}, all to {work.k} experts"
            return Row(label, "balanced routing", target, times[rival], times["us"])
        tolerance = TOLERANCE[options.precision]
        return Row(
            str(work), label, target, times["us"], times[rival], errors.get(rival), tolerance
        )

    best = fastest(times, blocks)
    labels = {"dense": "dense FFN, same FLOPs", "ragged_dot": "lax.ragged_dot"}
    rivals = {best if name == "transformers" else name: x for name, x in targets.items()}
    return [row(name, labels.get(name, name), target) for name, target in rivals.items()]


def step(devices: int, target: float, options: Options) -> list[Row]:
    """A whole AdamW step. The losses of the first steps must agree, which covers the update."""
    from parity.speed import baselines as theirs

    if options.machine.devices < devices:
        print(f"Left out: the expert-parallel step needs {devices} devices.", file=sys.stderr)
        return []
    work = StepWork().shrunk() if options.tiny else StepWork()
    with tempfile.TemporaryDirectory(prefix="parity-speed-") as folder:
        theirs.save_mixtral(work, folder)
        us, losses = ours.step(work, folder, options.precision, devices)
        if devices > 1:
            ranks = theirs.ranks(work, folder, options.precision, options.machine.gpu, devices)
            found = {f"torch.distributed, {devices} ranks": ranks}
        else:
            found = {
                f"transformers, {name}": theirs.step(
                    work, folder, name, options.precision, options.torch_device
                )
                for name in ["eager", "grouped_mm"] + ["compiled"] * options.torch_compile
            }
        rivals = {name: turn for name, (turn, _) in found.items()}
        rivals = shortlist(rivals) if len(rivals) > 1 else rivals
        times = take_turns({"us": us, **rivals}, options.repeats)
    best = fastest(times, rivals)
    error = float(np.max([disagreement(losses, results) for _, results in found.values()]))
    label = str(work) if devices == 1 else f"{work}, expert={devices}"
    tolerance = LOSS_TOLERANCE[options.precision]
    return [Row(label, best, target, times["us"], times[best], error, tolerance)]


def depth(options: Options) -> list[Row]:
    """Tracing and compiling the step, for a deep model and a shallow one."""
    work = StepWork().shrunk() if options.tiny else StepWork()
    devices = min(options.machine.devices, 2)
    turns = {str(n): ours.compilation(work, n, options.precision, devices) for n in (32, 4)}
    times = take_turns(turns, min(options.repeats, 3))
    return [Row("compiling 32 layers", "compiling 4 layers", 1 / 1.5, times["32"], times["4"])]


RACES: dict[str, Callable[[Options], list[Row]]] = {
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
    "step": partial(step, 1, 1.2),
    "parallel": partial(step, 2, 1.3),
    "depth": depth,
}
