"""Trace one device's forward and backward pass once, to learn what no layout changes.

The experts and their dispatch, which do depend on the layout, are replaced by a stand-in that only
leaves marks in the trace: how often each layer runs, and whether it is recomputed.
"""

import itertools
import math
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractDevice, AbstractMesh
from jaxtyping import Array

from jaxmoe.dispatch import Dispatcher, LocalExperts, RoutedTokens
from jaxmoe.experiments.plan.program import FlatProgram, Operation, flatten
from jaxmoe.experiments.workload import Workload, moe_layers
from jaxmoe.kernels import MATMUL_OUTPUT
from jaxmoe.layers.params import stacked_axes
from jaxmoe.mesh import DATA, EXPERT
from jaxmoe.training import Zero
from jaxmoe.training.abstract_model import AbstractModel
from jaxmoe.training.assembly import assemble
from jaxmoe.training.forward_backward import Inputs

_MARK = "jaxmoe.plan"
_GPU = AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="cuda")
_CPU = AbstractDevice(device_kind="cpu", num_cores=None, platform="cpu")


@dataclass(frozen=True)
class Call:
    """One place where the model calls an MoE layer. Counts are for one microbatch.

    Attributes:
        tokens: For each row of the batch.
        k: The experts that each token goes to.
        width: Of a token.
        itemsize: Of a token's features.
        experts: How many the layer has.
        shapes: Of one expert's weights.
        dispatcher: The layer's own choice, if it has one.
        sliced: Whether the experts are split along their hidden width.
        fused: Whether their kernel reads and sums the tokens itself, with no copy for each row.
        layers: How often it runs in the forward pass.
        sends: How often tokens travel to the experts, recomputation included.
        products: How often the experts run.
        returns: How often the results are needed.
        scope: Calls with the same scope are recomputed together.
    """

    tokens: float
    k: int
    width: int
    itemsize: int
    experts: int
    shapes: tuple[tuple[int, ...], ...]
    dispatcher: Dispatcher | None
    sliced: bool
    fused: bool
    layers: int = 0
    sends: int = 0
    products: int = 0
    returns: int = 0
    scope: int | None = None


@dataclass(frozen=True)
class Trace:
    """For each row of a device's microbatch, without the experts."""

    activation_bytes: float  # at their most
    activation_bytes_at_experts: float  # in the experts' backward pass
    flops: float
    calls: list[Call]


def choosing_for(cpu: bool) -> AbstractContextManager:
    """Within this, kernels and dispatchers are chosen as on a CPU, or else as on a GPU."""
    mesh = AbstractMesh((), (), abstract_device=_CPU if cpu else _GPU)
    return jax.sharding.use_abstract_mesh(mesh)


def trace(workload: Workload, abstract_model: AbstractModel, rows: int, cpu: bool) -> Trace:
    """`rows` is about what a device will see. Unless it is a `cpu`, it has the GPU kernels."""
    params = abstract_model.params.values()
    weight_sizes = {math.prod(p.shape[i:]) for p in params for i in range(stacked_axes(p) + 1)}
    # With this many rows no activation has the size of a weight, or of its gradient.
    rows = next(n for n in itertools.count(max(rows, 3)) if all(size % n for size in weight_sizes))
    calls: list[Call] = []

    def stand_in(layer: Any, dispatcher: Any, tokens: RoutedTokens, local: LocalExperts) -> tuple:
        (count, width), k = tokens.x.shape, tokens.experts.shape[1]
        shapes = tuple(w.shape[1:] for w in jax.tree.leaves(local.params))
        sizes = count / rows, k, width, tokens.x.dtype.itemsize, layer.num_experts
        calls.append(
            Call(*sizes, shapes, dispatcher, layer.split == "hidden", local.mix is not None)
        )
        weight = sum(w.sum() for w in jax.tree.leaves(local.params)) + tokens.weights.sum(1)
        return _experts(len(calls) - 1, tokens.x, weight), jnp.int32(1)

    def loss_with_stand_ins(model: nnx.Module, batch: Any) -> Any:
        for layer in moe_layers(model):
            layer.dispatch = partial(stand_in, layer, layer.dispatch)  # type: ignore[assignment]
        return workload.loss_fn(model, batch)

    def resized(x: Any) -> Any:
        return jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) if getattr(x, "shape", 0) else x

    one_device = AbstractMesh((1, 1), (DATA, EXPERT))
    parts = assemble(
        abstract_model, loss_with_stand_ins, workload.optimizer, one_device, zero=Zero()
    )
    weights = {
        name: jax.ShapeDtypeStruct(p.shape, abstract_model.dtypes[name])
        for name, p in abstract_model.params.items()
    }
    batch = jax.tree.map(resized, workload.batch)
    inputs = Inputs(weights, abstract_model.buffer_shapes(), np.int32(0), batch, np.float32(1))  # type: ignore[arg-type]

    def program_for(cpu: bool) -> FlatProgram:
        with choosing_for(cpu), nnx.use_eager_sharding(False):
            return flatten(jax.make_jaxpr(parts.forward_backward.on_device)(inputs))

    program = program_for(cpu)
    # A GPU kernel's FLOPs cannot be seen from outside, so its portable form's stand for them.
    opaque = not cpu and any(operation.name == "pallas_call" for operation, _ in program.walk())
    flops = (program_for(cpu=True) if opaque else program).flops()

    marks: Counter[tuple[int, str]] = Counter()
    scopes = {}
    for operation, trips in program.walk():
        if found := _mark_of(operation):
            index, mark = found
            marks[int(index), mark] += trips
            scopes[int(index)] = operation.scope

    def size(aval: Any) -> int:
        return 0 if aval.size in weight_sizes else aval.size * aval.dtype.itemsize

    counted = [
        replace(
            call,
            layers=marks[i, "layers"],
            sends=marks[i, "sends"],
            products=marks[i, "products"],
            returns=marks[i, "returns"],
            scope=scopes[i],
        )
        for i, call in enumerate(calls)
        if i in scopes
    ]
    alive = list(program.alive(size))
    most = max((held for _, held in alive), default=0)
    at_experts = max((held for op, held in alive if _mark_of(op)[1:] == ["layers"]), default=0)
    return Trace(most / rows, at_experts / rows, flops / rows, counted)


def _mark_of(operation: Operation) -> list[str]:
    """The call's index and the kind of mark; empty for any other operation."""
    name = operation.equation.params["name"] if operation.name == "name" else ""
    return name.split()[1:] if name.startswith(_MARK) else []


def _mark(x: Array, index: int, mark: str) -> Array:
    return checkpoint_name(x, f"{_MARK} {index} {mark}")


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _experts(index: int, x: Array, weight: Array) -> Array:
    return _forward(index, x, weight)[0]


def _forward(index: int, x: Array, weight: Array) -> tuple[Array, tuple]:
    sent = _mark(jax.lax.optimization_barrier(x), index, "sends")
    products = checkpoint_name(_mark(sent.sum(1, keepdims=True), index, "products"), MATMUL_OUTPUT)
    y = jax.lax.optimization_barrier(sent * products * weight[:, None])
    return _mark(y, index, "returns"), (sent, products, weight)


def _backward(index: int, saved: tuple, d_y: Array) -> tuple[Array, Array]:
    sent, products, weight = saved
    d_y = _mark(jax.lax.optimization_barrier(d_y), index, "layers")
    d_x = jax.lax.optimization_barrier((d_y * products * weight[:, None]).astype(sent.dtype))
    return d_x, (d_y * sent * products).sum(1).astype(weight.dtype)


_experts.defvjp(_forward, _backward)
