"""The experts' two-layer network, from tokens to their weighted sums, with its gradients.

As in SonicMoE (arXiv 2512.14080), no copy of the tokens is made: the products gather their rows.
The activation and the router's weights are applied as the narrow hidden layer is written.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxmoe.kernels.common import contract, vary_together
from jaxmoe.kernels.network import MATMUL_OUTPUT, Activation, Affine, Layers, Routes
from jaxmoe.kernels.triton.products import (
    MatmulBlocks,
    grouped_outer_products,
    grouped_products,
    sum_rows,
)


@partial(jax.jit, static_argnames=("activation", "blocks"))
def fused_experts(
    activation: Activation,
    tokens: Float[Array, "T D"],
    layers: Layers,
    sizes: Int[Array, " G"],
    routes: Routes,
    blocks: MatmulBlocks | None = None,
) -> Float[Array, "T D"]:
    """Each token's rows through their experts, summed by weight."""
    # Spare rows name no token. None is used, but all must be safe to read.
    routes = routes._replace(token=jnp.minimum(routes.token, len(tokens) - 1))
    blocks = blocks or MatmulBlocks.default(tokens.dtype)
    return _experts(activation, blocks, *vary_together((tokens, layers, sizes, routes)))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _experts(activation: Activation, blocks: MatmulBlocks, *inputs: Any) -> Array:
    return _forward(activation, blocks, *inputs, keep=False)[0]  # type: ignore[misc]


def _forward(
    activation: Activation,
    blocks: MatmulBlocks,
    tokens: Array,
    layers: Layers,
    sizes: Array,
    routes: Routes,
    keep: bool = True,
) -> tuple[Array, Any]:
    (first, (down,)), dtype = layers, tokens.dtype
    assert routes.rows is not None

    def activate(products: list[Array], scale: Array, biases: list[Array | None]) -> tuple:
        pairs = zip(products, biases, strict=True)
        hidden = [(x if bias is None else x + bias).astype(dtype) for x, bias in pairs]
        return (activation(*_widen(hidden)) * scale).astype(dtype), hidden if keep else None

    def add_bias(products: list[Array], scale: Array, bias: Array | None) -> Array:
        return (products[0] if bias is None else products[0] + scale * bias).astype(dtype)

    weighted, hidden = grouped_products(
        [tokens],
        [[affine.weight for affine in first]],
        sizes,
        activate,
        blocks,
        token=routes.token,
        by_row=routes.weight,
        by_group=[affine.bias for affine in first],
    )
    rows = grouped_products(
        [weighted],
        [[down.weight]],
        sizes,
        add_bias,
        blocks,
        by_row=routes.weight,
        by_group=down.bias,
    )
    outputs = sum_rows(rows, routes.rows), hidden
    out, hidden = jax.tree.map(lambda x: checkpoint_name(x, MATMUL_OUTPUT), outputs)
    return out, (tokens, layers, sizes, routes, hidden)


def _backward(activation: Activation, blocks: MatmulBlocks, saved: Any, d_out: Array) -> tuple:
    tokens, (first, (down,)), sizes, routes, hidden = saved
    dtype, token = tokens.dtype, routes.token
    outer_products = partial(grouped_outer_products, sizes=sizes, blocks=blocks)

    def through_activation(products: list[Array], by_row: tuple, _: None) -> tuple:
        (d_weighted,), (hidden, scale) = products, by_row
        activated, pull = jax.vjp(activation, *_widen(hidden))
        # d_out . (a W) = (d_out W') . a, so the experts' outputs need not be kept.
        d_scale = (d_weighted * activated).sum(1)[:, None]
        d_hidden = [d.astype(dtype) for d in pull(d_weighted * scale)]
        return d_hidden, (activated * scale).astype(dtype), d_scale

    d_hidden, weighted, d_scale = grouped_products(
        [d_out],
        [[down.weight]],
        sizes,
        through_activation,
        blocks._replace(columns=blocks.columns // 4),  # or its ending spills registers
        token=token,
        transposed=True,
        by_row=(hidden, routes.weight),
    )
    d_rows = grouped_products(
        d_hidden,
        [[affine.weight] for affine in first],
        sizes,
        lambda products, *_: products[0].astype(dtype),
        blocks,
        transposed=True,
    )
    d_first = outer_products(tokens, d_hidden, left_token=token)
    (d_down,) = outer_products(weighted, [d_out], right_token=token)

    d_scale, group = d_scale.sum(1), (jnp.arange(len(token))[:, None] >= sizes.cumsum()).sum(1)
    d_biases: list[Any] = [None] * len(first)
    d_down_bias = None
    # A bias is a weight whose input is 1, or after the router's weights, that weight.
    if first[0].bias is not None:
        ones = jnp.ones_like(routes.weight, dtype)[:, None]
        d_biases = [d[:, 0] for d in outer_products(ones, d_hidden)]
    if down.bias is not None:
        scale = routes.weight.astype(dtype)[:, None]
        d_down_bias = outer_products(scale, [d_out], right_token=token)[0][:, 0]
        d_scale += contract(d_out, down.bias, 1, 1).at[token, group].get(mode="clip")
    d_layers = tuple(map(Affine, d_first, d_biases)), (Affine(d_down, d_down_bias),)
    d_routes = Routes(None, jnp.where(group < len(sizes), d_scale, 0))  # type: ignore[arg-type]
    return sum_rows(d_rows, routes.rows), d_layers, None, d_routes


def _widen(arrays: list[Array]) -> list[Array]:
    return [x.astype(jnp.float32) for x in arrays]


_experts.defvjp(_forward, _backward)
