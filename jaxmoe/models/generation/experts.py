"""The token dispatcher of a decoding step, which reads only the experts that were chosen."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmoe.dispatch import AllGather
from jaxmoe.dispatch.protocol import Combined, LocalExperts, RoutedTokens
from jaxmoe.kernels.choice import on_cpu
from jaxmoe.kernels.common import wide
from jaxmoe.layers import ExpertParam
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.experts import ACTIVATIONS
from jaxmoe.layers.state import variables
from jaxmoe.mesh import group_size, rank, varying

# The lengths of a CPU's tiles. Each is a loop to compile, so small experts get only one.
_TILES, _SMALL_EXPERT, _ONLY_TILE = (1, 4, 8, 12, 16, 24), 2**17, 8
_BANDS = 16
_Carry = tuple[Bool[Array, "L T"], Float[Array, "T D"]]


@dataclass(frozen=True, eq=False)
class ChosenExperts:
    """All-gathers the tokens; each peer then runs those of its experts that were chosen.

    It reads an expert's weights straight from the stack. The layer's slice of the stack, in
    `local.params`, would be a copy of all its experts; unused, the compiler drops it.

    Attributes:
        stacked: This device's experts, for every block of the stack. Offloaded, only the layer's.
        index: The layer's index along the stack's depth, or nothing if `stacked` has no such axis.
    """

    stacked: Any
    index: tuple[Int[Array, ""], ...]

    def __call__(self, tokens: RoutedTokens, local: LocalExperts) -> Combined:
        peers = group_size(local.axes)
        if peers > 1:
            tokens = lax.all_gather(tokens, local.axes, tiled=True)
        experts = tokens.experts - (0 if local.sliced else rank(local.axes) * local.number)
        here = (experts >= 0) & (experts < local.number)
        tokens = tokens._replace(experts=jnp.where(here, experts, -1))
        y = (self._one_by_one if on_cpu() else self._together)(tokens, local)
        return lax.psum_scatter(y, local.axes, tiled=True) if peers > 1 else y, jnp.int32(1)

    def _together(self, tokens: RoutedTokens, local: LocalExperts) -> Float[Array, "T D"]:
        """Call the grouped kernel once. It has room for every choice, so it needs no loop."""
        choices = tokens.experts.size
        if local.stacked is None and choices < local.number:
            # The kernel needs a copy, such as widened weights, so copy only the chosen experts.
            chosen = tokens.experts.ravel()
            first = (tokens.experts[..., None] == chosen).argmax(-1).astype(jnp.int32)
            tokens = tokens._replace(experts=jnp.where(tokens.experts < 0, -1, first))
            local = local._replace(params=self._params(jnp.maximum(chosen, 0)), number=choices)
        return AllGather()(tokens, local._replace(axes=()))[0]

    def _one_by_one(self, tokens: RoutedTokens, local: LocalExperts) -> Float[Array, "T D"]:
        """Visit each chosen expert with the shortest tile that holds its rows."""
        x = tokens.x
        chosen = tokens.experts == jnp.arange(local.number)[:, None, None]  # [L, T, K]
        shares = jnp.where(chosen, tokens.weights, 0).sum(-1)
        # `local.stacked` is set only for an unmodified `FeedForward` with plain weights.
        in_place = self.index and local.stacked and not variables(self.stacked, is_adapter)

        @jax.named_scope("experts")
        def visit(tile: int, carry: _Carry) -> _Carry:
            waiting, y = carry
            expert = waiting.sum(1).argmax()
            live, rows = lax.top_k(waiting[expert].astype(jnp.int32), tile)
            if tile == 1 and in_place:
                out = self._one_token(x[rows], expert)
            else:
                count = live.sum(keepdims=True)
                out = local.apply(self._params(expert), local.state, x[rows], count, expert)
            out = jnp.where(live[:, None] > 0, out * shares[expert, rows, None], 0)
            return waiting.at[expert, rows].set(False), y.at[rows].add(out.astype(y.dtype))

        def more_than(rows: int, carry: _Carry) -> Bool[Array, ""]:
            return carry[0].sum(1).max() > rows

        small = sum(w.size for w in jax.tree.leaves(local.params)) < _SMALL_EXPERT * local.number
        tiles = sorted({min(len(x), n) for n in ([_ONLY_TILE] if small else _TILES)}, reverse=True)
        carry = varying((chosen.any(-1), jnp.zeros(x.shape, tokens.weights.dtype)))
        for tile, shorter in zip(tiles, [*tiles[1:], 0], strict=True):
            carry = lax.while_loop(partial(more_than, shorter), partial(visit, tile), carry)
        return carry[1]

    def _params(self, experts: Int[Array, "*n"]) -> nnx.State:
        """Copy out the parameters of one expert or several, as for a layer with only those."""

        def chosen(array: Array) -> Array:
            return array[*self.index, experts].reshape(-1, *array.shape[len(self.index) + 1 :])

        def take(_: Any, param: nnx.Param) -> nnx.Param:
            if isinstance(param, ExpertParam):
                return jax.tree.map(chosen, varying(param))
            return jax.tree.map(lambda array: array[self.index], varying(param))

        return nnx.map_state(take, nnx.state(self.stacked, nnx.Param))

    def _one_token(self, x: Float[Array, "1 D"], expert: Int[Array, ""]) -> Float[Array, "1 D"]:
        """Apply one `FeedForward` expert to one token, without copying its weights."""
        experts, index = self.stacked, (*self.index, expert)

        def affine(x: Array, weight: nnx.Param, bias: nnx.Param | None) -> Array:
            y = _product_in_place(x, weight[...], index)
            return (y if bias is None else y + bias[...][index]).astype(x.dtype)

        first = (experts.w_gate, experts.b_gate), (experts.w_up, experts.b_up)
        inputs = (affine(x, weight, bias) for weight, bias in first if weight is not None)
        return affine(ACTIVATIONS[experts.activation](*inputs), experts.w_down, experts.b_down)


def _product_in_place(
    x: Float[Array, "1 K"], stack: Float[Array, "depth L K M"], index: tuple[Array, ...]
) -> Float[Array, "1 M"]:
    """Compute `x @ stack[index]`, in at least float32, without copying the slice.

    XLA:CPU copies a slice before a matrix product, which takes longer than one row's product does,
    but fuses it into elementwise work. So bands of the matrix's rows are first scaled and added
    elementwise, and only their small sum is reduced by a product. Seen on JAX 0.10.2.
    """
    inputs, outputs = stack.shape[2:]
    height, dtype = inputs // math.gcd(inputs, _BANDS), wide(x.dtype)

    def band(top: int) -> Array:
        rows = lax.dynamic_slice(stack, (*index, top, 0), (1, 1, height, outputs))[0, 0]
        return x[0, top : top + height, None].astype(dtype) * rows.astype(dtype)

    return jnp.ones((1, height), dtype) @ sum(map(band, range(0, inputs, height)))
