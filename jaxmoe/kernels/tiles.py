"""The grouped network for CPUs: a loop over groups, and within each over the tiles it fills.

A tile is a window on the sorted rows at any offset, so rows are never padded or moved. It passes
through every layer while it is in cache, and loop counts follow the group sizes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxmoe.kernels.common import contract, vary_together, wide, zeros
from jaxmoe.kernels.network import MATMUL_OUTPUT, Activation, Affine, Layers

Carry = TypeVar("Carry")
Rows = Float[Array, "N _"]


class Window(NamedTuple):
    """`length` rows from `start`, of which those marked `mine` belong to the current group."""

    start: Int[Array, ""]
    length: int
    mine: Array | None  # None: all of them

    def read(self, array: Rows) -> Array:
        # `where`, not a product: other rows may hold NaN.
        return self._or(self._slice(array), 0)

    def write(self, array: Rows, tile: Array) -> Rows:
        tile = self._or(tile.astype(array.dtype), self._slice(array))
        return lax.dynamic_update_slice_in_dim(array, tile, self.start, 0, **_UNSIGNED)

    def _slice(self, array: Rows) -> Array:
        return lax.dynamic_slice_in_dim(array, self.start, self.length, **_UNSIGNED)

    def _or(self, tile: Array, other: Any) -> Array:
        return tile if self.mine is None else jnp.where(self.mine, tile, other)


_UNSIGNED: dict[str, Any] = {"allow_negative_indices": False}


def tile_sizes(rows: int, groups: int) -> tuple[int, ...]:
    """Tile lengths, longest first. Long tiles multiply faster, short ones waste fewer rows."""
    mean = rows // groups
    if mean >= 512:
        return (512, 128)
    return (min(rows, 128 if mean >= 256 else 64 if mean >= 48 else 16),)


def _each_tile(
    visit: Callable[[Window, Carry], Carry],
    carry: Carry,
    span: tuple[Array, Array],
    rows: int,
    groups: int,
) -> Carry:
    """Cover the rows in `span` with whole long tiles, then with masked short ones."""
    position, end = span
    *whole, short = tile_sizes(rows, groups)

    def step(length: int, masked: bool, state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        position, carry = state
        window = Window(position, length, None)
        if masked:
            start = jnp.minimum(position, rows - length)
            index = start + lax.broadcasted_iota(start.dtype, (length, 1), 0)
            window = Window(start, length, (index >= position) & (index < end))
        return position + length, visit(window, carry)

    def has(needed: int, state: tuple[Array, Carry]) -> Array:
        return end - state[0] >= needed

    state = (position, carry)
    for length in whole:
        state = lax.while_loop(partial(has, length), partial(step, length, False), state)
    return lax.while_loop(partial(has, 1), partial(step, short, True), state)[1]


def _spans(sizes: Int[Array, " G"], rows: int) -> tuple[Array, Array]:
    ends = jnp.cumsum(sizes)
    return ends - sizes, jnp.minimum(ends, rows)


def _forward(
    activation: Activation, rows: Rows, layers: Layers, sizes: Array, *, keep: bool
) -> list[list[Rows]]:
    """The outputs of every layer if `keep`, or else of the last."""
    count = len(rows)
    first = 0 if keep else len(layers) - 1

    def group(buffers: list[list[Rows]], inputs: tuple[Layers, Any]) -> tuple[Any, None]:
        weights, span = inputs

        def tile(window: Window, buffers: list[list[Rows]]) -> list[list[Rows]]:
            outputs: list[list[Array]] = []
            for layer in weights:
                x = activation(*outputs[-1]) if outputs else window.read(rows)
                outputs.append([affine(x) for affine in layer])
            return jax.tree.map(window.write, buffers, outputs[first:])

        return _each_tile(tile, buffers, span, count, len(sizes)), None

    buffers = [
        [zeros((count, affine.weight.shape[-1]), rows.dtype, like=rows) for affine in layer]
        for layer in layers[first:]
    ]
    return lax.scan(group, buffers, (layers, _spans(sizes, count)))[0]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _network(activation: Activation, rows: Rows, layers: Layers, sizes: Array) -> Rows:
    return _forward(activation, rows, layers, sizes, keep=False)[-1][0]


def _network_fwd(
    activation: Activation, rows: Rows, layers: Layers, sizes: Array
) -> tuple[Rows, Any]:
    outputs = _forward(activation, rows, layers, sizes, keep=True)
    *hidden, (result,) = jax.tree.map(lambda x: checkpoint_name(x, MATMUL_OUTPUT), outputs)
    return result, (rows, layers, sizes, hidden)


def _add_gradient(total: Affine, x: Array, dy: Array) -> Affine:
    bias = None if total.bias is None else total.bias + dy.sum(0, dtype=total.bias.dtype)
    return Affine(total.weight + contract(x, dy, 0, 0), bias)


def _network_bwd(activation: Activation, saved: Any, d_out: Rows) -> tuple[Rows, Layers, None]:
    rows, layers, sizes, hidden = saved

    def group(d_rows: Rows, inputs: tuple[Layers, Any]) -> tuple[Rows, Layers]:
        weights, span = inputs

        def tile(window: Window, carry: tuple[Rows, Layers]) -> tuple[Rows, Layers]:
            d_rows, totals = carry[0], list(carry[1])
            dys = (window.read(d_out),)
            for i in reversed(range(len(weights))):
                if i:
                    x, pull = jax.vjp(activation, *map(window.read, hidden[i - 1]))
                else:
                    x, pull = window.read(rows), lambda dx: (dx,)
                totals[i] = tuple(
                    _add_gradient(total, x, dy) for total, dy in zip(totals[i], dys, strict=True)
                )
                dx = [contract(dy, a.weight, 1, 1) for a, dy in zip(weights[i], dys, strict=True)]
                dys = pull(sum(dx[1:], dx[0]).astype(x.dtype))
            return window.write(d_rows, dys[0]), tuple(totals)

        totals = jax.tree.map(lambda w: zeros(w.shape, wide(w.dtype), like=rows), weights)
        d_rows, totals = _each_tile(tile, (d_rows, totals), span, len(rows), len(sizes))
        return d_rows, jax.tree.map(lambda total, w: total.astype(w.dtype), totals, weights)

    d_rows = zeros(rows.shape, rows.dtype, like=rows)
    d_rows, d_layers = lax.scan(group, d_rows, (layers, _spans(sizes, len(rows))))
    return d_rows, d_layers, None


_network.defvjp(_network_fwd, _network_bwd)


@partial(jax.jit, static_argnums=0)
def tiled_network(activation: Activation, rows: Rows, layers: Layers, sizes: Array) -> Rows:
    """Each group's rows through that group's layers."""
    return _network(activation, *vary_together((rows, layers, sizes)))
