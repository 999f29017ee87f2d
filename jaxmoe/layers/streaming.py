"""A scan over weights in host memory, which fetches the next block while this one runs.

The backward pass is written by hand, because autodiff would keep every block that was fetched. It
fetches them again, in reverse order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.extend import core
from jaxtyping import Array

from jaxmoe.errors import UsageError
from jaxmoe.layers.host_arrays import fetch_block, is_on_host
from jaxmoe.layers.residuals import (
    cotangent_at,
    floats,
    instantiated,
    leave_out,
    put_back,
    with_floats,
    zeros,
)
from jaxmoe.workarounds.host_memory import index_ahead


class _Inputs(NamedTuple):
    """The loop's inputs. Each scanned array is in one of the two lists, and None in the other."""

    carry: Any
    resident: list[Array | None]  # cut to the loop's blocks
    offloaded: list[Array | None]  # whole, as cutting them would copy them
    closure: list[Array]


@dataclass(frozen=True, eq=False)
class _Loop:
    """`carry, y = body(carry, x, closure)` for each of `blocks`."""

    body: Callable
    blocks: range
    unroll: int

    def scan(self, step: Callable, carry: Any, xs: Any, inputs: _Inputs, stride: int) -> tuple:
        """Scan `step(carry, xs[i], x)`, where `x` is a block of the `inputs`, on the device."""

        def turn(state: tuple, sliced: tuple) -> tuple:
            (index, fetched, carry), (own, resident) = state, sliced
            ahead = fetch_block(inputs.offloaded, index_ahead(index, stride))
            x = [a if b is None else b for a, b in zip(resident, fetched, strict=True)]
            carry, y = step(carry, own, x)
            return (index + stride, ahead, carry), y

        # Without the barrier, the backward pass would fetch its first block before the forward one.
        first = jnp.int32(self.blocks[::stride][0])
        fence, _ = lax.optimization_barrier((first, jax.tree.leaves(carry)[:1]))
        start: tuple = first, fetch_block(inputs.offloaded, fence), carry
        sliced = xs, inputs.resident
        scanned: tuple = lax.scan(turn, start, sliced, len(self.blocks), stride < 0, self.unroll)
        (*_, carry), ys = scanned
        return carry, ys


def scan_blocks(body: Callable, carry: Any, xs: Any, blocks: range, unroll: int) -> tuple[Any, Any]:
    """Scan `body` over the slices `blocks` of `xs`, which may be in host memory.

    Those that are must be frozen, and `body` must not keep anything that it computes from them.
    """
    leaves, structure = jax.tree.flatten(xs)
    resident = [None if is_on_host(x) else x[blocks.start : blocks.stop] for x in leaves]
    offloaded = [x if is_on_host(x) else None for x in leaves]
    if not jax.tree.leaves(offloaded):
        return lax.scan(
            body, carry, jax.tree.unflatten(structure, resident), len(blocks), unroll=unroll
        )

    carry = jax.tree.map(jnp.asarray, carry)
    traced, shapes = jax.make_jaxpr(body, return_shape=True)(carry, fetch_block(xs, 0))
    jaxpr = traced.jaxpr

    def closed(carry: Any, x: list, closure: list) -> tuple:
        results = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, closure))(*jax.tree.leaves(carry), *x)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    inputs = _Inputs(carry, resident, offloaded, list(traced.consts))
    return _run(_Loop(closed, blocks, unroll), inputs)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(loop: _Loop, inputs: _Inputs) -> tuple[Any, Any]:
    def step(carry: Any, _: None, x: list) -> tuple:
        return loop.body(carry, x, inputs.closure)

    return loop.scan(step, inputs.carry, None, inputs, stride=1)


def _forward(loop: _Loop, primals: Any) -> tuple[tuple, tuple]:
    """Run the forward pass, and save each block's VJP without that block's inputs."""
    inputs = custom_vjp_primal_tree_values(primals)
    if any(x is not None and x.perturbed for x in primals.offloaded):
        raise UsageError(
            "Offloaded weights are frozen, and have no gradient. Differentiate only the adapters, "
            "as a Trainer does, or leave offload out."
        )

    def perturbed(values: list, marks: list) -> list:
        return [
            x if m is not None and m.perturbed else None for x, m in zip(values, marks, strict=True)
        ]

    shared = perturbed(inputs.closure, primals.closure)

    def step(carry: Any, _: None, x: list) -> tuple:
        def run(*moving: Any) -> tuple:
            outputs = loop.body(*with_floats((carry, x, inputs.closure), moving))
            return floats(outputs), outputs

        own = perturbed(x, primals.resident)
        traced: tuple = jax.vjp(run, floats(carry), own, shared, has_aux=True)
        _, pull, (new, y) = traced
        return new, (y, leave_out(pull, (x, inputs.closure)))

    carry, (ys, pulls) = loop.scan(step, inputs.carry, None, inputs, stride=1)
    return (carry, ys), (pulls, inputs._replace(carry=None), shared)


def _backward(loop: _Loop, residuals: tuple, d: tuple) -> tuple[_Inputs]:
    (pulls, inputs, shared), (d_carry, d_ys) = residuals, floats(d)

    def step(carry: tuple, kept: tuple, x: list) -> tuple:
        (d_carry, sums), (turn, pull) = carry, kept
        d_y = jax.tree.map(partial(cotangent_at, (turn,)), d_ys)
        d_carry, d_x, terms = put_back(pull, (x, inputs.closure))((d_carry, d_y))
        return (d_carry, jax.tree.map(jnp.add, sums, terms)), d_x

    start = jax.tree.map(instantiated, d_carry), zeros(shared, jnp.float32)
    kept = jnp.arange(len(loop.blocks)), pulls
    (d_carry, sums), d_xs = loop.scan(step, start, kept, inputs, stride=-1)
    d_closure = jax.tree.map(lambda total, x: total.astype(x.dtype), sums, shared)
    return (_Inputs(d_carry, d_xs, None, d_closure),)  # type: ignore[arg-type]


_run.defvjp(_forward, _backward, symbolic_zeros=True)
