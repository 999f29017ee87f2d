"""`Stack`: a scan over identical blocks, which compiles one block whatever the depth."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import errors, nnx
from jaxtyping import Array, Int

from jaxmoe.errors import UsageError, check_choice, check_count
from jaxmoe.kernels import ATTENTION_OUTPUT, MATMUL_OUTPUT
from jaxmoe.layers.host_arrays import fetch_block, is_on_host
from jaxmoe.layers.packed import PACKED_OUTPUT, is_packed
from jaxmoe.layers.params import stacked_axes
from jaxmoe.layers.pipeline import check_state_unchanged, run_on_stages
from jaxmoe.layers.state import (
    Path,
    adopt_arrays,
    assign,
    changes,
    path_name,
    snapshot,
    split_params,
    variables,
)
from jaxmoe.layers.streaming import scan_blocks
from jaxmoe.layers.weight_gather import WeightGather, slices_of, take
from jaxmoe.mesh import Grid, varying
from jaxmoe.routing import ROUTER_CHOICES, Stats
from jaxmoe.workarounds.programs import gradients_together, unrolls_better

Remat = str | Callable[..., bool]

# The primitives that gather, unpack and cast a weight.
_WEIGHT_LOADING = frozenset(
    [
        "all_gather",
        "broadcast_in_dim",
        "convert_element_type",
        "copy",
        "custom_vjp_call",
        "dynamic_slice",
        "pvary",
        "reshape",
        "slice",
        "split",
        "squeeze",
        "stop_gradient",
        "transpose",
        "concatenate",
    ]
)
# Small to store, and expensive to recompute.
_ALWAYS_SAVED = (ATTENTION_OUTPUT, ROUTER_CHOICES, PACKED_OUTPUT)
_POLICIES = {
    "everything": jax.checkpoint_policies.save_only_these_names(PACKED_OUTPUT),
    "full": jax.checkpoint_policies.save_only_these_names(*_ALWAYS_SAVED),
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names(MATMUL_OUTPUT, *_ALWAYS_SAVED),
    ),
    # Only needed when weights are gathered or widened: they must not be kept as activations are.
    "none": lambda primitive, *_, **__: primitive.name not in _WEIGHT_LOADING,
}


class PerBlock(NamedTuple):
    """Marks an argument of a `Stack` whose leading axis is the depth: each block gets its slice.

    Examples:
        >>> import jaxmoe, jax.numpy as jnp
        >>> from flax import nnx
        >>> class Scale(nnx.Module):
        ...     def __call__(self, x, factor):
        ...         return x * factor, None
        >>> stack = jaxmoe.Stack(lambda rngs: Scale(), depth=3, rngs=nnx.Rngs(0))
        >>> y, _ = stack(jnp.ones(()), jaxmoe.PerBlock(jnp.array([2.0, 3.0, 4.0])))
        >>> float(y)
        24.0
    """

    value: Any


class Stack(nnx.Module):
    """`depth` blocks from `make_block(rngs)`, each `x, stats = block(x, *args, **kwargs)`.

    They are stored as one module, `block`, whose variables have a leading depth axis.

    By default each block uses activation checkpointing, from "Training Deep Nets with Sublinear
    Memory Cost" (arXiv:1604.06174). ZeRO-3 gathers one block at a time, and offloaded
    weights are fetched a block ahead. On a mesh with `pipeline`, the stages take the blocks in
    turn.

    Args:
        make_block: Makes one block.
        depth: The number of blocks.
        remat: What the backward pass recomputes: "everything", "full" (all but the routers' choices
            and most of a fused attention kernel's output), "matmuls" (also saves the products with
            weights), "none", or a policy from `jax.checkpoint_policies`.

    Examples:
        >>> import jaxmoe, jax.numpy as jnp
        >>> from flax import nnx
        >>> class Block(nnx.Module):
        ...     def __init__(self, rngs):
        ...         self.linear = nnx.Linear(4, 4, rngs=rngs)
        ...
        ...     def __call__(self, x):
        ...         return x + self.linear(x), None
        >>> stack = jaxmoe.Stack(Block, depth=3, rngs=nnx.Rngs(0))
        >>> y, stats = stack(jnp.ones((2, 4)))
        >>> y.shape, stack.block.linear.kernel.shape
        ((2, 4), (3, 4, 4))
    """

    def __init__(
        self,
        make_block: Callable[[nnx.Rngs], nnx.Module],
        depth: int,
        *,
        remat: Remat = "full",
        rngs: nnx.Rngs,
    ):
        check_count("depth", depth)
        if not callable(remat):
            check_choice("remat", remat, _POLICIES)
        self.depth = depth
        self.remat = remat
        self.weight_gather: WeightGather | None = None
        keys = {name: jax.random.split(stream(), depth) for name, stream in rngs.items()}
        graph, state = jax.vmap(lambda keys: _new_block(make_block, nnx.Rngs(**keys)))(keys)
        self.block: Any = nnx.merge(graph, state, copy=True)
        for variable in variables(self.block, nnx.Param).values():
            variable.set_metadata(stacked_axes=stacked_axes(variable) + 1)

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> tuple[Any, Stats]:
        graph, params, buffers = split_params(self.block)
        weights, structure = jax.tree.flatten(params)
        weight_gather = self._weight_gather_for(weights)
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        sliced = [name for name, value in arguments.items() if isinstance(value, PerBlock)]
        for name in sliced:
            _check_depth(arguments[name], self.depth)
        # A module that all blocks share passes its state, such as its keys, from one to the next.
        modules = [name for name, value in arguments.items() if isinstance(value, nnx.Pytree)]
        shared = nnx.List(arguments[name] for name in modules)
        assigned: set[Path] = set()

        def run(carry: tuple, weights: list, buffers: nnx.State, own: list) -> tuple:
            (x, state), local = carry, nnx.clone(shared)
            assign(local, state)
            block: Any = nnx.merge(
                graph, jax.tree.unflatten(structure, weights), buffers, copy=True
            )
            before = snapshot(block)
            given = arguments | dict(zip([*sliced, *modules], [*own, *local], strict=True))
            result = block(x, *(given.pop(i) for i in range(len(args))), **given)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise UsageError("A Stack's block must return (x, stats); stats may be None.")
            # A float32 parameter promotes a half-precision stream, and a carry keeps its dtype.
            y = jax.tree.map(_keep_float_dtype, result[0], x)
            new = changes(local, state)
            assigned.update(new)
            return (varying(y), state | new), (Stats.join(result[1]), changes(block, before))

        slices = [arguments[name].value for name in sliced]
        carry = varying(x), varying(snapshot(shared), Grid.current().stages)
        if pipeline := weight_gather.pipeline:
            check_state_unchanged(self.block, pipeline)
            remat = functools.partial(jax.checkpoint, policy=self._policy, prevent_cse=False)
            outputs = run_on_stages(run, remat, weight_gather, pipeline, carry, buffers, slices)
        else:
            outputs = self._run_unpipelined(run, weight_gather, carry, buffers, slices)
        (x, state), (stats, changed) = outputs
        assign(self.block, changed)
        assign(shared, {path: state[path] for path in assigned})
        return x, Stats(stats.parts, self.depth)

    @contextmanager
    def block_at(self, index: Int[Array, ""]) -> Iterator[Any]:
        """Provide one block, with its weights on the device, to a loop that takes no gradient."""
        graph, params, buffers = split_params(self.block)
        stacked, structure = jax.tree.flatten(params)
        weight_gather = self._weight_gather_for(stacked)
        weights = weight_gather.load(fetch_block(weight_gather.inputs, index), {})
        states = jax.tree.unflatten(structure, weights), fetch_block(buffers, index)
        with slices_of(weight_gather.held_whole(), weights, index):
            yield nnx.merge(graph, *states, copy=True)

    @property
    def is_resident(self) -> bool:
        """Whether the device holds every block's weights, so that they can be read in place."""
        stacked = jax.tree.leaves(split_params(self.block)[1])
        return len(self._weight_gather_for(stacked).held_whole()) == len(stacked)

    @property
    def _policy(self) -> Callable[..., bool]:
        return self.remat if callable(self.remat) else _POLICIES[self.remat]

    def _run_unpipelined(
        self, run: Callable, weight_gather: WeightGather, x: Any, buffers: nnx.State, slices: list
    ) -> tuple:
        """Scan all blocks here: those that the backward pass gathers again, then those kept."""
        per_block = (jnp.arange(self.depth, dtype=jnp.int32), weight_gather.inputs, buffers, slices)
        carry, outputs = (x, weight_gather.proxies), []
        border = self.depth - weight_gather.keep
        for start, stop, keep in ((0, border, False), (border, self.depth, True)):
            if start < stop:
                blocks = range(start, stop)
                carry, output = self._scan(run, weight_gather, keep, blocks, carry, per_block)
                outputs.append(output)
        x, proxies = carry
        weight_gather.record_proxies(proxies)
        return x, jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs)

    def _weight_gather_for(self, weights: list) -> WeightGather:
        if self.weight_gather and all(map(operator.is_, weights, self.weight_gather.stacked)):
            return self.weight_gather
        if self.weight_gather and self.weight_gather.gathers:
            pipelined = ", and they are not pipelined" if self.weight_gather.pipeline else ""
            warnings.warn(
                "A Stack's weights were replaced, or passed through a transformation such as "
                f"nnx.remat, so ZeRO-3 gathers all its blocks at once{pipelined}. "
                "Do that inside the block.",
                stacklevel=3,
            )
        return WeightGather(weights, lambda block, _: block, stacked=weights)

    def _scan(
        self, run: Callable, weight_gather: WeightGather, keep: bool, blocks: range, x: Any, xs: Any
    ) -> tuple:
        length = len(blocks)
        # Prefetching is unrolling: an unrolled block's gather does not depend on the block before,
        # so XLA may start it early.
        unroll = min(1 + weight_gather.prefetch, length)
        recomputes = self.remat != "none" or (weight_gather.gathers and not keep)
        recomputes |= bool(variables(self.block, is_packed))
        recomputes |= any(map(is_on_host, jax.tree.leaves(weight_gather.inputs)))
        if not recomputes and unrolls_better(length):
            unroll = length

        def remat(f: Callable) -> Callable:
            if not recomputes:
                return f
            # Outside a real loop, XLA would merge the recomputation with the forward pass.
            return jax.checkpoint(f, policy=self._policy, prevent_cse=length < 2 * unroll)

        stacks = weight_gather.held_whole()

        def run_block(x: Any, weights: list, index: jax.Array, *others: Any) -> tuple:
            if self.depth == 1:
                # With no loop, XLA would put off the weights' gradients and keep their operands.
                x, weights = gradients_together(x, weights)
            with slices_of(stacks, weights, index):
                return run(x, weights, *others)

        def load_and_run(x: Any, inputs: Any, proxy: Any, *others: Any) -> tuple:
            return run_block(x, weight_gather.load(inputs, proxy), *others)

        def block(carry: tuple, xs: tuple) -> tuple:
            (x, proxies), (index, inputs, *others) = carry, xs
            proxy, proxies = take(proxies, index) if proxies else (proxies, proxies)
            if keep:
                x, output = remat(run_block)(x, weight_gather.load(inputs, proxy), index, *others)
            else:
                x, output = remat(load_and_run)(x, inputs, proxy, index, *others)
            return (x, proxies), output

        return scan_blocks(block, x, xs, blocks, unroll)


def _new_block(make_block: Callable[[nnx.Rngs], nnx.Module], rngs: nnx.Rngs) -> tuple:
    block = adopt_arrays(make_block(rngs))
    for path, param in variables(block, nnx.Param).items():
        try:
            param.set_value(param.get_value())  # Flax forbids this for one made outside `vmap`
        except errors.TraceContextError:
            raise UsageError(
                f"The block's {path_name(path)} was made outside make_block, and stacking would "
                "untie it. Pass a shared module as an argument of the stack's call instead."
            ) from None
    return nnx.split(block)


def _check_depth(argument: PerBlock, depth: int) -> None:
    for shape in map(jnp.shape, jax.tree.leaves(argument)):
        if shape[:1] != (depth,):
            raise UsageError(f"PerBlock needs arrays that lead with the depth, {depth}: {shape}.")


def _keep_float_dtype(new: Any, old: Any) -> Any:
    return new.astype(old.dtype) if jnp.issubdtype(old.dtype, jnp.floating) else new
