"""Quantise experts to NF4 (arXiv:2305.14314), with the values that bitsandbytes would give."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, UInt, UInt8

from jaxmoe.errors import UsageError
from jaxmoe.layers.experts import FeedForward
from jaxmoe.layers.host_arrays import is_on_host
from jaxmoe.layers.packed import SCALE_DTYPES, TABLES, Format, Weight, format_of, hold, weights
from jaxmoe.utils.dtypes import DTYPES

_BLOCK = 64
_MIDPOINTS = (TABLES["nf4"][:-1] + TABLES["nf4"][1:]) / 2
_TINY = 1e-30  # stands for a scale of 0, and is large enough that its products are not flushed


def nf4_format(inputs: int, dtype: str) -> Format:
    """Return the format for a matrix with this many inputs, whose values are stored in `dtype`.

    A scale is one of those values, so it needs no more bits. Unless 64 divides the inputs, a block
    runs on into the next output, and its scale is repeated for shorter blocks that do not.
    """
    return Format("nf4", math.gcd(inputs, _BLOCK), dtype, per_byte=1 if inputs % 2 else 2)


@partial(jax.jit, static_argnums=1)
def to_nf4(
    weight: Float[Array, "*leading inputs outputs"], held: Format
) -> tuple[UInt8[Array, "*leading rows outputs"], UInt[Array, "*leading blocks outputs"]]:
    """Compute the codes and scales of each matrix by itself. Every device gives the same bits."""
    if weight.ndim > 3:  # one block of a stack at a time, to save memory
        return lax.map(lambda block: to_nf4(block, held), weight)
    *leading, inputs, outputs = weight.shape
    # bitsandbytes cuts an `[outputs, inputs]` matrix into blocks in the order of its memory.
    flat = jnp.abs(weight).swapaxes(-1, -2).reshape(*leading, -1)
    flat = jnp.pad(flat, [(0, 0)] * len(leading) + [(0, -flat.shape[-1] % _BLOCK)])
    largest = flat.reshape(*leading, -1, _BLOCK).max(-1)
    largest = jnp.repeat(largest, _BLOCK // held.block, -1)[..., : inputs * outputs // held.block]
    scales = largest.reshape(*leading, outputs, -1).swapaxes(-1, -2)
    # The midpoints are scaled, not the values: a GPU's division is not correctly rounded.
    factors = jnp.repeat(jnp.maximum(scales.astype(jnp.float32), _TINY), held.block, -2)
    values = weight.astype(jnp.float32)
    codes = jnp.asarray(sum((values > point * factors).astype(jnp.uint8) for point in _MIDPOINTS))
    if held.per_byte == 2:
        codes = codes[..., 0::2, :] | codes[..., 1::2, :] << 4
    bits = held.arrays(weight.shape)[1].dtype
    return codes, lax.bitcast_convert_type(scales.astype(SCALE_DTYPES[held.scales]), bits)


def expert_matrices(model: nnx.Module) -> list[Weight]:
    """List the weights that NF4 applies to: the matrices of the built-in routed experts."""
    found = [w for w in weights(model) if isinstance(w.layer, FeedForward)]
    if not (matrices := [w for w in found if w.name in ("w_gate", "w_up", "w_down")]):
        raise UsageError(
            "NF4 packs routed experts, and this model has none of the built-in kind. Leave out "
            "quantize."
        )
    return matrices


def check_unpacked(held: Format | None) -> None:
    """Refuse to quantise again what is already in 4 bits."""
    if held and held.codes not in ("e4m3", "nf4"):
        raise UsageError(
            "This model's experts were released in 4 bits, and are held as they are. NF4 would "
            "lose accuracy and save nothing. Leave out quantize."
        )


def pack_experts(model: nnx.Module) -> None:
    """Quantise the model's experts in place. Those that are in NF4 already stay as they are."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    for weight in expert_matrices(model):
        check_unpacked(held := format_of(weight.param))
        if held is None and is_on_host(weight.param.get_value()):
            raise UsageError('The experts are offloaded. Give from_hf quantize="nf4" instead.')
        if held is None:
            held = nf4_format(weight.param.shape[-2], names[weight.param.dtype])
            hold(weight, held, *to_nf4(weight.param.get_value(), held))
        elif held.codes != "nf4":
            raise UsageError('The experts are packed in FP8. Give from_hf quantize="nf4" instead.')
