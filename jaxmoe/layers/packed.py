"""Packed weights: frozen matrices held as 4-bit or 8-bit codes, and widened as they are used.

A layer's packed weight `w` holds the codes, and its sibling `w_scales` the scales. Both are
ordinary parameters of unsigned integers, so they are sharded and moved as any other, and are never
cast or trained. Layers call `read`; other code asks `shape_of` and `dtype_of`.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt, UInt8

from jaxmoe.kernels.common import Perturbed
from jaxmoe.layers.host_arrays import is_on_host, map_blocks
from jaxmoe.layers.state import Path, variables
from jaxmoe.utils.dtypes import DTYPES

Model = TypeVar("Model", bound=nnx.Module)
Shape = tuple[int, ...]

SCALES = "_scales"
# The `checkpoint_name` of packed experts' output. Once saved, a later layer of the same block can
# be recomputed without widening them.
PACKED_OUTPUT = "packed_experts"
# The value of each 4-bit code. NF4 is from QLoRA (arXiv:2305.14314).
TABLES = {
    "nf4": np.array(
        [
            *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
            *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
            *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
            *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
        ],
        np.float32,
    ),
    "e2m1": np.outer([1.0, -1.0], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32),
    "int4": np.arange(-8, 8, dtype=np.float32),
}
SCALE_DTYPES = DTYPES | {"e8m0": jnp.dtype(jnp.float8_e8m0fnu)}


@dataclass(frozen=True)
class Format:
    """The encoding of a packed matrix: a value is its code's times its block's scale, in float32.

    Attributes:
        codes: "e4m3", which takes a byte, or one of the 4-bit `TABLES`.
        block: How many consecutive inputs of one output share a scale. The last block may be short.
        scales: The scales' number format, a key of `SCALE_DTYPES`. They are held as its raw bits.
        per_byte: The codes in a byte. With 2, input `2 * i` is the low half of the codes' row `i`.
    """

    codes: Literal["nf4", "e2m1", "int4", "e4m3"]
    block: int
    scales: str
    per_byte: int = 2

    def arrays(self, shape: Shape) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """Return the shapes of the codes and scales of a `[..., inputs, outputs]` weight."""
        *leading, inputs, outputs = shape
        bits = jnp.dtype(f"uint{8 * SCALE_DTYPES[self.scales].itemsize}")
        return (
            jax.ShapeDtypeStruct((*leading, inputs // self.per_byte, outputs), jnp.uint8),
            jax.ShapeDtypeStruct((*leading, -(-inputs // self.block), outputs), bits),
        )


class Weight(NamedTuple):
    """The parameter `layer.name`, where `path` ends in `name`."""

    path: Path
    layer: nnx.Module
    name: str
    param: nnx.Param


def weights(model: nnx.Module, kind: nnx.filterlib.Filter = nnx.Param) -> Iterator[Weight]:
    """Yield every parameter with its module, in an order that depends only on names."""
    layers = dict(nnx.iter_modules(model))
    for path, param in variables(model, kind).items():
        holder = next(path[:n] for n in reversed(range(len(path))) if path[:n] in layers)
        yield Weight(path, layers[holder], str(path[-1]), param)  # type: ignore[arg-type]


def format_of(param: Any) -> Format | None:
    """Return the format of a parameter that holds codes, and None for anything else."""
    return param.get_metadata().get("format") if isinstance(param, nnx.Param) else None


def is_packed(path: Path, value: Any) -> bool:
    """Match the parameters that hold codes. It is an NNX filter."""
    return format_of(value) is not None


def is_scales(path: Path, value: Any) -> bool:
    """Match the scales of packed weights. It is an NNX filter."""
    return isinstance(value, nnx.Param) and value.get_metadata().get("scales", False)


def shape_of(param: Any) -> Shape:
    """Return the shape of a parameter as its layer sees it, packed or not."""
    if not (held := format_of(param)):
        return tuple(param.shape)
    *leading, rows, outputs = param.shape
    return (*leading, rows * held.per_byte, outputs)


def dtype_of(param: Any) -> np.dtype:
    """Return the dtype of a parameter as its layer sees it, packed or not."""
    return param.get_metadata()["widens_to"] if format_of(param) else param.dtype


def read(layer: nnx.Module, name: str) -> Float[Array, "*leading inputs outputs"]:
    """Return the value of the layer's weight `name`, widened if it is packed."""
    param = getattr(layer, name)
    if not (held := format_of(param)):
        return param[...]
    return widen(param[...], getattr(layer, name + SCALES)[...], held, dtype_of(param))


def _widen(
    codes: UInt8[Array, "*leading rows outputs"],
    scales: UInt[Array, "*leading blocks outputs"],
    held: Format,
    dtype: DTypeLike,
) -> Float[Array, "*leading inputs outputs"]:
    """Compute the values of codes and scales. XLA makes this one kernel with no temporaries."""
    with jax.named_scope("widen"):
        if held.per_byte == 2:
            halves = codes[..., None, :] >> np.array([[0], [4]], np.uint8) & 15
            codes = lax.collapse(halves, codes.ndim - 2, codes.ndim)
        if held.codes in TABLES:
            values = jnp.asarray(TABLES[held.codes]).at[codes].get(mode="promise_in_bounds")
        else:
            values = lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
        factors = lax.bitcast_convert_type(scales, SCALE_DTYPES[held.scales]).astype(jnp.float32)
        factors = jnp.repeat(factors, held.block, axis=-2)[..., : values.shape[-2], :]
        return (values * factors).astype(dtype)


# As one opaque call, no part of which a policy of activation checkpointing can save.
widen = jax.custom_vjp(_widen, nondiff_argnums=(2, 3))
widen.defvjp(lambda *args: (_widen(*args), None), lambda *_: (None, None))


def hold(weight: Weight, held: Format, codes: Any, scales: Any) -> None:
    """Replace a weight by codes and scales, or their shapes. It will widen to its present dtype."""
    _, layer, name, param = weight
    given = param.get_metadata()
    shared = {key: given[key] for key in ("stacked_axes", "split_hidden") if key in given}
    # Slices of the inputs may cut through a block, so each slice gets all of the scales.
    hidden_axis = -1 if given.get("hidden_axis") == -1 else None
    param.set_metadata(format=held, widens_to=dtype_of(param))
    param.set_value(codes)
    sibling = type(param)(scales, role="other", scales=True, hidden_axis=hidden_axis, **shared)
    setattr(layer, name + SCALES, sibling)


def keep_scales_of_slice(layer: nnx.Module, name: str, index: Int[Array, ""] | int) -> None:
    """Cut a packed weight's scales down to its codes, which are slice `index` of the inputs."""
    param = getattr(layer, name)
    if held := format_of(param):
        inputs, scales = shape_of(param)[-2], getattr(layer, name + SCALES)
        block = int(np.gcd(inputs, held.block))
        finer, count = jnp.repeat(scales[...], held.block // block, axis=-2), inputs // block
        scales.set_value(lax.dynamic_slice_in_dim(finer, index * count, count, axis=finer.ndim - 2))
        param.set_metadata(format=dataclasses.replace(held, block=block))


def widening_to(model: Model, dtype: DTypeLike) -> Model:
    """Return `model`, or a copy that shares its arrays, whose packed weights widen to `dtype`."""
    if variables(model, is_packed):
        model = nnx.clone(model)
        for param in variables(model, is_packed).values():
            param.set_metadata(widens_to=jnp.dtype(dtype))
    return model


def widened(model: Model) -> Model:
    """Return a copy of `model` in which each packed weight is a plain one again."""
    model = nnx.clone(model)
    for _, layer, name, param in list(weights(model, is_packed)):
        arrays = param.get_value(), getattr(layer, name + SCALES).get_value()
        widen_all = partial(_widen_stack, held=format_of(param), dtype=dtype_of(param))
        if is_on_host(codes := arrays[0]):
            like = jax.ShapeDtypeStruct(shape_of(param), dtype_of(param), sharding=codes.sharding)
            widen_all = partial(map_blocks, widen_all, like)
        param.set_value(widen_all(*arrays))
        param.del_metadata("format")
        param.del_metadata("widens_to")
        delattr(layer, name + SCALES)
    return model


@partial(jax.jit, static_argnums=(2, 3))
def _widen_stack(codes: Array, scales: Array, held: Format, dtype: DTypeLike) -> Array:
    if codes.ndim <= 3:
        return widen(codes, scales, held, dtype)
    # One block at a time: XLA:CPU has temporaries of several times the result's size.
    return lax.map(lambda block: _widen_stack(*block, held, dtype), (codes, scales))


def just_in_time(function: Callable[..., Array], layer: nnx.Module, x: Array, *args: Any) -> Array:
    """Return `function(layer, x, *args)`, widening the layer's weights as late as possible.

    They wait for `x`, and in the backward pass, which calls `function` again, for its cotangent.
    XLA would otherwise widen all layers of a block in one kernel, and hold them all at once. Only
    the scales pass a barrier: the codes would have to be copied out of their stack.
    """
    if not variables(layer, is_scales):
        return function(layer, x, *args)
    graph, scales, others = nnx.split(layer, is_scales, ...)  # type: ignore[misc]

    def call(scales: nnx.State, inputs: tuple) -> Array:
        others, x, args = inputs
        scales, x = lax.optimization_barrier((scales, x))
        return function(nnx.merge(graph, scales, others, copy=True), x, *args)

    def forward(*primals: Any) -> tuple:
        values = custom_vjp_primal_tree_values(primals)
        return call(*values), (*values, Perturbed.of(primals[1]))

    def backward(saved: tuple, d_y: Any) -> tuple:
        if isinstance(d_y, SymbolicZero):
            return None, None
        scales, inputs, perturbed = saved
        scales, d_y = lax.optimization_barrier((scales, d_y))
        return None, perturbed.vjp(partial(call, scales), inputs)[1](d_y)[0]

    recomputed = jax.custom_vjp(call)
    recomputed.defvjp(forward, backward, symbolic_zeros=True)
    return recomputed(scales, (others, x, args))
