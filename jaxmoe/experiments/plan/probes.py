"""Probes that record, during a trace, the parts of a model whose work depends on the layout.

The experts and their dispatch are replaced by a stub, and attention is wrapped. Both record their
shapes, and leave named marks in the jaxpr, which show how often each layer runs and is recomputed.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxmoe.dispatch import Dispatcher, LocalExperts, RoutedTokens
from jaxmoe.experiments.plan.program import Operation
from jaxmoe.kernels import BACKENDS, MATMUL_OUTPUT, choose_attention, choose_grouped
from jaxmoe.layers import FeedForward, MoE
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.packed import format_of, is_scales, shape_of
from jaxmoe.models.attention import Attention
from jaxmoe.models.recurrent import Recurrent
from jaxmoe.training.precision import is_float

_MARK = "jaxmoe.plan"


@dataclass(frozen=True)
class MoECall:
    """One call site of an MoE layer. Counts are for one microbatch.

    Attributes:
        tokens: The tokens per row of the batch.
        k: The experts per token.
        width: The features per token.
        itemsize: The bytes per feature.
        experts: The number of experts in the layer.
        shapes: The shapes of one expert's weights.
        matrices: The shapes of its matrices, without LoRA's adapters.
        dispatcher: The layer's token dispatcher, or None for the automatic one.
        sliced: Whether the experts are split along their hidden width.
        fused: Whether their kernel reads and sums the tokens itself, with no copy for each row.
        kernel: Their grouped matmul, or None for custom experts.
        packed: Whether their matrices are widened for each use. They are then always recomputed.
        layers: How often it runs in the backward pass.
        forward: How often it runs in the forward pass.
        sends: How often tokens travel to the experts, recomputation included.
        products: How often the experts run.
        returns: How often the results are needed.
        trained: How many of one expert's weights get a gradient.
        scope: Calls with the same scope are recomputed together.
    """

    tokens: float
    k: int
    width: int
    itemsize: int
    experts: int
    shapes: tuple[tuple[int, ...], ...]
    matrices: tuple[tuple[int, ...], ...]
    dispatcher: Dispatcher | None
    sliced: bool
    fused: bool
    kernel: str | None
    packed: bool = False
    layers: int = 0
    forward: int = 0
    sends: int = 0
    products: int = 0
    returns: int = 0
    trained: int = 0
    scope: int | None = None

    @property
    def weights(self) -> int:
        """Count one expert's parameters."""
        return sum(map(math.prod, self.shapes))


@dataclass(frozen=True)
class AttentionCall:
    """One call site of softmax or linear attention. Counts are for one microbatch.

    Attributes:
        length: The tokens per row.
        heads: The heads that context parallelism can split between devices.
        head_bytes: The bytes per token of all those heads' inputs and outputs.
        key_heads: The number of key and value heads.
        key_bytes: The bytes per token of one such head.
        kernel: The name that `choose_attention` returns, or "linear".
        flops: The FLOPs of one row's forward pass, if the kernel hides them from the trace.
        layers: How often it runs in the backward pass.
        sends: How often its inputs are computed, recomputation included.
        runs: How often the kernel's forward pass runs. Part of a row counts by its FLOPs.
    """

    length: int
    heads: int
    head_bytes: int
    key_heads: int
    key_bytes: int
    kernel: str
    flops: float = 0
    layers: int = 0
    sends: int = 0
    runs: float = 0


@dataclass
class Probes:
    """A recorder of calls in a model traced on `rows` rows. Marks refer to a call by its index."""

    rows: int
    calls: list[MoECall | AttentionCall] = field(default_factory=list)

    def install(self, model: nnx.Module) -> None:
        for _, module in nnx.iter_modules(model):
            layer: Any = module
            if isinstance(module, MoE):
                layer.dispatch = partial(self._dispatch, module, module.dispatch)
            elif isinstance(module, Attention):
                layer.attend = partial(self._attend, module.attend)
                layer.attend_selected = partial(self._attend, module.attend_selected)
            elif isinstance(module, Recurrent):
                layer.recur = partial(self._recur, module.recur)

    def _dispatch(
        self, layer: Any, dispatcher: Any, tokens: RoutedTokens, local: LocalExperts
    ) -> tuple:
        (count, width), dtype = tokens.x.shape, tokens.x.dtype
        built_in = isinstance(layer.experts, FeedForward)
        params = dict(nnx.to_flat_state(nnx.filter_state(local.params, nnx.Not(is_scales))))
        shapes = {path: shape_of(param)[1:] for path, param in params.items()}
        base = [shapes[path] for path, param in params.items() if not is_adapter(path, param)]
        index = self._add(
            MoECall(
                tokens=count / self.rows,
                k=tokens.experts.shape[1],
                width=width,
                itemsize=dtype.itemsize,
                experts=layer.num_experts,
                shapes=tuple(shapes.values()),
                matrices=tuple(shape for shape in base if len(shape) > 1),
                dispatcher=dispatcher,
                sliced=layer.split == "hidden",
                fused=local.mix is not None,
                kernel=choose_grouped(layer.experts.kernel, dtype) if built_in else None,
                packed=any(map(format_of, params.values())),
            )
        )
        weights = (w for w in jax.tree.leaves(local.params) if is_float(w))
        sums = (_tap(w.sum(), index, f"trained:{math.prod(w.shape[1:])}") for w in weights)
        return _experts(index, tokens.x, sum(sums) + tokens.weights.sum(1)), jnp.int32(1)

    def _attend(self, attend: Any, q: Array, k: Array, v: Array, **options: Any) -> Array:
        (_, length, heads, _), width = q.shape, q.shape[-1] + v.shape[-1]
        given = {name: options.get(name) is not None for name in ("segments", "sinks")}
        wanted = "portable" if "selection" in options else options["kernel"]
        kernel = choose_attention(wanted, q, v, window=options.get("window"), **given)
        reach = min(options.get("window") or length, length)
        pairs = reach * (reach + 1) / 2 + (length - reach) * reach
        flops = 0 if BACKENDS[kernel].portable else 2 * pairs * heads * width
        head = width * q.dtype.itemsize
        index = self._add(
            AttentionCall(length, heads, heads * head, k.shape[2], head, kernel, flops)
        )
        with jax.named_scope(scope_of(index)):
            return attend(_tap(_mark(q, index, "sends"), index, "layers"), k, v, **options)

    def _recur(self, recur: Any, qkv: Array, *others: Array, **options: Any) -> Any:
        _, length, heads, channels = qkv.shape
        size = 2 * heads * (channels - options["key_dim"]) * qkv.dtype.itemsize  # with the outputs
        index = self._add(AttentionCall(length, heads, size, heads, 0, "linear"))
        with jax.named_scope(scope_of(index)):
            return recur(_tap(_mark(qkv, index, "sends"), index, "layers"), *others, **options)

    def _add(self, call: MoECall | AttentionCall) -> int:
        self.calls.append(call)
        return len(self.calls) - 1


def scope_of(index: int | None = None) -> str:
    """Return the named scope of that attention call, or the prefix of all such scopes."""
    return f"{_MARK}.attention" + ("" if index is None else f".{index}.")


def mark_of(operation: Operation) -> tuple[int, str] | None:
    """Return the call's index and the kind of mark, or None if `operation` is not a mark."""
    name = operation.equation.params["name"] if operation.name == "name" else ""
    if not name.startswith(_MARK):
        return None
    _, index, mark = name.split()
    return int(index), mark


def _mark(x: Array, index: int, mark: str) -> Array:
    return checkpoint_name(x, f"{_MARK} {index} {mark}")


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _tap(x: Array, index: int, mark: str) -> Array:
    """Return `x`, and mark its gradient. The mark survives only if that gradient is needed."""
    return x


_tap.defvjp(lambda x, *_: (x, None), lambda index, mark, _, d: (_mark(d, index, mark),))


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
