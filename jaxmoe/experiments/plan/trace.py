"""A trace of one device's forward and backward pass, for the costs that no mesh changes."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractDevice, AbstractMesh

from jaxmoe.experiments.plan.probes import AttentionCall, MoECall, Probes, mark_of, scope_of
from jaxmoe.experiments.plan.program import FlatProgram, Operation, flatten_jaxpr
from jaxmoe.experiments.workload import Workload
from jaxmoe.layers import Stack
from jaxmoe.layers.packed import shape_of
from jaxmoe.layers.params import stacked_axes
from jaxmoe.mesh import MeshShape
from jaxmoe.sharding import Zero
from jaxmoe.training.abstract_model import AbstractModel
from jaxmoe.training.assembly import assemble
from jaxmoe.training.forward_backward import StepInputs
from jaxmoe.utils.cards import find_card

_CPU = AbstractDevice(device_kind="cpu", num_cores=None, platform="cpu")
_LOSS = re.compile(r"\bloss\b")  # the scope of the chunked cross-entropy


@dataclass(frozen=True)
class Loop:
    """A stack's forward scan: the bytes per row of one block's input and of its saved residuals."""

    depth: int
    input_bytes: float
    kept_bytes: float


@dataclass(frozen=True)
class Trace:
    """The costs of one row of a microbatch, excluding the experts and the chunks of logits.

    Attributes:
        activation_bytes: The peak of the activations' memory.
        activation_bytes_at_experts: The same, during the experts' backward pass.
        activation_bytes_at_loss: The same, while the logits are computed.
        vocabulary: The width of the logits; 0 if the loss does not compute them in chunks.
        scored_tokens: The number of tokens that get logits.
        head_size: The elements of the output head's matrix.
        flops: The FLOPs of the matmuls outside attention.
        attention_flops: The FLOPs of the matmuls that the trace shows inside attention.
        useful_flops: The whole model's FLOPs, with the experts and without recomputation.
        traffic: The bytes that all other kernels read and write.
        calls: The calls of MoE layers.
        attention: The calls of attention.
        loops: The scans over stacks.
    """

    activation_bytes: float
    activation_bytes_at_experts: float
    activation_bytes_at_loss: float
    vocabulary: int
    scored_tokens: float
    head_size: int
    flops: float
    attention_flops: float
    useful_flops: float
    traffic: float
    calls: list[MoECall]
    attention: list[AttentionCall]
    loops: list[Loop]


def choosing_for(cpu: bool, card: str = "") -> AbstractContextManager:
    """Return a context in which kernels and dispatchers are chosen for a CPU, or else a GPU.

    That is the `card` if its name is known, and otherwise an H100.
    """
    kind = f"NVIDIA {card if find_card(card).capability else 'H100'}"
    gpu = AbstractDevice(device_kind=kind, num_cores=None, platform="cuda")
    mesh = AbstractMesh((), (), abstract_device=_CPU if cpu else gpu)
    return jax.sharding.use_abstract_mesh(mesh)


def trace(
    workload: Workload, abstract_model: AbstractModel, rows: int, device: str, remat: str | None
) -> Trace:
    """Trace the workload on about `rows` rows, with the kernels of "cpu" or of a card."""
    weight_sizes = {
        math.prod(shape[axis:])
        for param in abstract_model.params.values()
        for shape in (param.shape, shape_of(param))
        for axis in range(stacked_axes(param) + 1)
    }
    # Pick a row count at which no activation has a weight's size, so `size` can tell them apart.
    rows = next(n for n in itertools.count(max(rows, 3)) if all(size % n for size in weight_sizes))

    def size(aval: Any) -> int:
        return 0 if aval.size in weight_sizes else aval.size * aval.dtype.itemsize

    program, probes = _program(workload, abstract_model, rows, device, remat)
    calls, attention = _counted(program, probes)
    visible = program
    if not attention and any(op.name == "pallas_call" for op, _ in program.walk()):
        # A jaxpr does not show a Pallas kernel's FLOPs, so count those of its portable form.
        visible = _program(workload, abstract_model, rows, "cpu", remat)[0]
    products = [(op, trips * op.flops / rows) for op, trips in visible.walk() if op.flops]
    in_attention = sum(flops for op, flops in products if scope_of() in op.path)
    useful = sum(flops for op, flops in products if not op.recomputed)
    useful += sum(call.flops * 3 * call.layers for call in attention)
    for call in calls:
        weights = call.weights * (call.forward + call.layers) + call.trained * call.layers
        useful += 2 * call.tokens * call.k * weights

    chunked = [op for op in program.operations if op.name == "scan" and _LOSS.search(op.path)]
    in_chunks = [op for loop in chunked for op, _ in loop.bodies[0].walk()]
    logits = next((op for op in in_chunks if op.flops), None)
    inside = set(map(id, in_chunks))
    alive = [(op, held / rows) for op, held in program.alive(size) if id(op) not in inside]
    at_experts = {(index, "layers") for index, c in enumerate(probes) if isinstance(c, MoECall)}
    return Trace(
        activation_bytes=max((held for _, held in alive), default=0),
        activation_bytes_at_experts=max(
            (held for op, held in alive if mark_of(op) in at_experts), default=0
        ),
        activation_bytes_at_loss=max(
            (held for op, held in alive if any(op is loop for loop in chunked)), default=0
        ),
        vocabulary=logits.outputs[0].aval.shape[-1] if logits else 0,
        scored_tokens=chunked[0].trips * logits.outputs[0].aval.shape[0] / rows if logits else 0,
        head_size=logits.inputs[1].aval.size if logits else 0,
        flops=sum(flops for _, flops in products) - in_attention,
        attention_flops=in_attention,
        useful_flops=useful,
        traffic=program.traffic(size) / rows,
        calls=calls,
        attention=attention,
        loops=[_loop(op, size, rows) for op in program.operations if _is_stack(op)],
    )


def _program(
    workload: Workload, abstract_model: AbstractModel, rows: int, device: str, remat: str | None
) -> tuple[FlatProgram, list[MoECall | AttentionCall]]:
    probes = Probes(rows)

    def loss_with_probes(model: nnx.Module, batch: Any) -> Any:
        probes.install(model)
        for _, stack in nnx.iter_modules(model):
            if isinstance(stack, Stack):
                stack.remat = remat or stack.remat
        return workload.loss_fn(model, batch)

    def resized(x: Any) -> Any:
        return jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) if getattr(x, "shape", 0) else x

    one_device = MeshShape().abstract()
    parts = assemble(abstract_model, loss_with_probes, workload.optimizer, one_device, zero=Zero())
    weights = {
        name: jax.ShapeDtypeStruct(p.shape, abstract_model.dtypes[name])
        for name, p in abstract_model.params.items()
    }
    batch = jax.tree.map(resized, workload.batch)
    inputs = StepInputs(weights, abstract_model.buffer_shapes(), np.int32(0), batch, np.float32(1))  # type: ignore[arg-type]
    with choosing_for(device == "cpu", device), nnx.use_eager_sharding(False):
        return flatten_jaxpr(jax.make_jaxpr(parts.forward_backward.on_device)(inputs)), probes.calls


def _counted(
    program: FlatProgram, probes: list[MoECall | AttentionCall]
) -> tuple[list[MoECall], list[AttentionCall]]:
    """Count each call's marks. Calls with none, as from a retraced loop body, are dropped."""
    marks: dict[int, Counter[str]] = {}
    scopes, rerun = {}, []
    for operation, trips in program.walk():
        if found := mark_of(operation):
            index, mark = found
            counts = marks.setdefault(index, Counter())
            counts[mark] += trips
            counts["forward"] += trips * (mark == "sends" and not operation.recomputed)
            scopes[index] = operation.scope
        elif operation.name == "pallas_call" and operation.recomputed:
            rerun.append((operation, trips))

    calls, attention = [], []
    for index, counts in sorted(marks.items()):
        call, layers, sends = probes[index], counts["layers"], counts["sends"]
        if isinstance(call, AttentionCall):
            runs = counts["forward"] + sum(
                trips * min(kernel.inputs[0].aval.shape[1] / call.length, 1) ** 2
                for kernel, trips in rerun
                if scope_of(index) in kernel.path
            )
            attention.append(replace(call, layers=layers, sends=sends, runs=runs))
            continue
        trained = sum(n * int(mark[8:]) for mark, n in counts.items() if mark[:8] == "trained:")
        calls.append(
            replace(
                call,
                forward=counts["forward"],
                products=counts["forward"] + layers if call.packed else counts["products"],
                returns=counts["returns"],
                layers=layers,
                sends=sends,
                trained=trained // max(layers, 1),
                scope=scopes[index],
            )
        )
    return calls, attention


def _is_stack(operation: Operation) -> bool:
    """Return whether the operation is a scan in the forward pass, other than the loss's."""
    forward = "transpose(" not in operation.path and not _LOSS.search(operation.path)
    return operation.name == "scan" and forward


def _loop(scan: Operation, size: Callable[[Any], int], rows: int) -> Loop:
    """Measure a scan. Its outputs are its carry and then the blocks' stacked residuals."""
    carried, kept = 0, 0
    for value, inner in zip(scan.outputs, scan.bodies[0].results, strict=True):
        if value.aval.ndim == inner.aval.ndim:
            carried += size(value.aval)
        else:
            kept += size(value.aval)
    return Loop(scan.trips, carried / rows, kept / scan.trips / rows)
