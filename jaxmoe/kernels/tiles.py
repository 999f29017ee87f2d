"""The grouped network for CPUs: a loop over groups, and within each over the tiles it fills.

A tile is a window on the sorted rows at any offset, so rows are never padded or moved. It passes
through every layer while it is in cache, and loop counts follow the group sizes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Int

from jaxmoe.kernels.common import contract, contract_rows, vary_together, wide, zeros
from jaxmoe.kernels.network import MATMUL_OUTPUT, Activation, Affine, Layers, Routes

Carry = TypeVar("Carry")
Hidden = list[list[Array]]  # for each layer, the output of each of its maps
_NO_WRAP: dict[str, Any] = {"wrap_negative_indices": False}


class Window(NamedTuple):
    """The rows from `start`, of which those marked `mine` belong to the current group."""

    start: Int[Array, ""]
    mine: Bool[Array, " length"]

    def slice(self, array: Array) -> Array:
        return lax.dynamic_slice_in_dim(
            array, self.start, len(self.mine), allow_negative_indices=False
        )

    def keep(self, tile: Array, other: Array | int = 0) -> Array:
        # A select, not a product with zero: other rows may hold NaN.
        return jnp.where(lax.broadcast_in_dim(self.mine, tile.shape, (0,)), tile, other)

    def read(self, array: Array) -> Array:
        return self.keep(self.slice(array))

    def write(self, array: Array, tile: Array) -> Array:
        tile = self.keep(tile.astype(array.dtype), self.slice(array))
        return lax.dynamic_update_slice_in_dim(
            array, tile, self.start, 0, allow_negative_indices=False
        )


def tile_sizes(rows: int, groups: int) -> tuple[int, ...]:
    """Tile lengths, longest first. Long tiles multiply faster, short ones waste fewer rows."""
    mean = rows // groups
    if mean < 64:
        return (min(rows, 16),)  # one loop, which halves the time to compile
    long = min(1024, 1 << mean.bit_length() - 1)
    # Group sizes scatter about the mean by its root: this margin spares most a nearly empty tile.
    return min(rows, long + math.isqrt(long) // 8 * 8), max(long // 8, min(long // 4, 64))


def _each_tile(
    visit: Callable[[Window, Carry], Carry],
    carry: Carry,
    span: tuple[Array, Array],
    rows: int,
    groups: int,
) -> Carry:
    """Cover the rows in `span` with tiles, taking a long one wherever it is mostly full."""
    position, end = span
    lengths = tile_sizes(rows, groups)

    def step(length: int, state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        position, carry = state
        start = jnp.minimum(position, rows - length)
        index = start + lax.iota(start.dtype, length)
        return position + length, visit(Window(start, (index >= position) & (index < end)), carry)

    def more_than(least: int, state: tuple[Array, Carry]) -> Array:
        return end - state[0] > least

    state = (position, carry)
    for length in lengths:
        least = 0 if length == lengths[-1] else length * 3 // 4
        state = lax.while_loop(partial(more_than, least), partial(step, length), state)
    return state[1]


def _spans(sizes: Int[Array, " G"], rows: int) -> tuple[Array, Array]:
    ends = jnp.cumsum(sizes)
    return ends - sizes, jnp.minimum(ends, rows)


def _take(window: Window, array: Array, routes: Routes | None) -> Array:
    """A tile's rows of the network's input, or of its output's gradient."""
    if routes is None:
        return window.read(array)
    # Other rows repeat one of the group's tokens, with no weight: cheaper than masking them.
    token = window.slice(routes.token)
    return array.at[window.keep(token, token[window.mine.argmax()])].get(mode="clip", **_NO_WRAP)


def _give(window: Window, array: Array, tile: Array, routes: Routes | None) -> Array:
    """The reverse of `_take`."""
    if routes is None:
        return window.write(array, tile)
    token = window.keep(window.slice(routes.token), len(array))
    return array.at[token].add(tile.astype(array.dtype), mode="drop", **_NO_WRAP)


def _forward(
    activation: Activation,
    x: Array,
    layers: Layers,
    sizes: Array,
    routes: Routes | None,
    keep: bool,
) -> tuple[Array, Hidden]:
    """The output, and if `keep` what the backward pass needs of the layers before the last."""
    count = len(x if routes is None else routes.token)

    def group(carry: tuple[Array, Hidden], inputs: tuple[Layers, Any]) -> tuple[Any, None]:
        weights, span = inputs

        def tile(window: Window, carry: tuple[Array, Hidden]) -> tuple[Array, Hidden]:
            out, hidden = carry
            outputs: Hidden = []
            for layer in weights:
                rows = activation(*outputs[-1]) if outputs else _take(window, x, routes)
                outputs.append([affine(rows) for affine in layer])
            (y,) = outputs.pop()
            if routes is not None:
                y *= window.slice(routes.weight)[:, None]
            hidden = jax.tree.map(window.write, hidden, outputs[: len(hidden)])
            return _give(window, out, y, routes), hidden

        return _each_tile(tile, carry, span, count, len(sizes)), None

    hidden = [
        [_blank((count, affine.weight.shape[-1]), x.dtype, x) for affine in layer]
        for layer in (layers[:-1] if keep else ())
    ]
    out = _blank((len(x), layers[-1][0].weight.shape[-1]), _sum_type(x, routes), x)
    return lax.scan(group, (out, hidden), (layers, _spans(sizes, count)))[0]


def _blank(shape: tuple[int, ...], dtype: Any, after: Array) -> Array:
    """Zeros that seem to need `after`. XLA:CPU makes plain ones at the start, and holds them."""
    first = after.ravel()[0]
    return jnp.broadcast_to((first > first + 1).astype(dtype), shape)


def _sum_type(x: Array, routes: Routes | None) -> jnp.dtype:
    return x.dtype if routes is None else wide(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _network(activation: Activation, *inputs: Any) -> Array:
    return _forward(activation, *inputs, keep=False)[0]  # type: ignore[misc]


def _network_fwd(activation: Activation, *inputs: Any) -> tuple[Array, Any]:
    outputs = _forward(activation, *inputs, keep=True)  # type: ignore[misc]
    out, hidden = jax.tree.map(lambda x: checkpoint_name(x, MATMUL_OUTPUT), outputs)
    return out, (*inputs, hidden)


def _add_gradient(total: Affine, x: Array, dy: Array) -> Affine:
    bias = None if total.bias is None else total.bias + dy.sum(0, dtype=total.bias.dtype)
    return Affine(total.weight + contract_rows(x, dy), bias)


def _tile_gradients(
    activation: Activation,
    weights: Layers,
    totals: Layers,
    inputs: Hidden,
    dy: Array,
    scale: Array | None,
) -> tuple[Layers, Array, Array | None]:
    """Add to the weights' gradients; return those of the rows and of the output's `scale`."""
    sums, dys, d_scale = list(totals), (dy,), None
    for i in reversed(range(len(weights))):
        x, pull = jax.vjp(activation if i else jnp.asarray, *inputs[i])
        parts = [contract(dy, a.weight, 1, 1) for a, dy in zip(weights[i], dys, strict=True)]
        dx = sum(parts[1:], parts[0])
        if scale is not None and d_scale is None:
            # dy . (x W + b) = (dy W') . x + dy . b, so the output itself need not be kept.
            bias = weights[i][0].bias
            d_scale = (dx * x).sum(1) + (0 if bias is None else (dy.astype(dx.dtype) * bias).sum(1))
            dx, dys = dx * scale[:, None], ((dy * scale[:, None]).astype(dy.dtype),)
        sums[i] = tuple(_add_gradient(t, x, dy) for t, dy in zip(sums[i], dys, strict=True))
        dys = pull(dx.astype(x.dtype))
    return tuple(sums), dys[0], d_scale


def _network_bwd(activation: Activation, saved: Any, d_out: Array) -> tuple:
    x, layers, sizes, routes, hidden = saved
    count = len(x if routes is None else routes.token)

    def group(carry: Any, inputs: tuple[Layers, Any]) -> tuple[Any, Layers]:
        weights, span = inputs

        def tile(window: Window, carry: Any) -> Any:
            (d_x, d_scales), totals = carry
            inputs = [[_take(window, x, routes)], *jax.tree.map(window.read, hidden)]
            dy = _take(window, d_out, routes).astype(x.dtype)
            scale = None if routes is None else window.read(routes.weight)
            totals, dx, d_scale = _tile_gradients(activation, weights, totals, inputs, dy, scale)
            d_scales = jax.tree.map(window.write, d_scales, d_scale)
            return (_give(window, d_x, dx, routes), d_scales), totals

        totals = jax.tree.map(lambda w: zeros(w.shape, wide(w.dtype), like=x), weights)
        carry, totals = _each_tile(tile, (carry, totals), span, count, len(sizes))
        return carry, jax.tree.map(lambda total, w: total.astype(w.dtype), totals, weights)

    start = _blank(x.shape, _sum_type(x, routes), d_out), routes and jnp.zeros_like(routes.weight)
    (d_x, d_scales), d_layers = lax.scan(group, start, (layers, _spans(sizes, count)))
    return d_x.astype(x.dtype), d_layers, None, routes and Routes(None, d_scales)  # type: ignore[arg-type]


_network.defvjp(_network_fwd, _network_bwd)


@partial(jax.jit, static_argnums=0)
def tiled_network(
    activation: Activation, x: Array, layers: Layers, sizes: Array, routes: Routes | None = None
) -> Array:
    """Each group's rows through that group's layers.

    With `routes`, tiles gather their rows from the tokens `x` and add their results to the
    tokens' sums, so no array of all the rows exists at the model's width.
    """
    return _network(activation, *vary_together((x, layers, sizes, routes)))
