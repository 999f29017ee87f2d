"""Call a dispatcher: build its routed tokens, and the local experts as a pure function."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxmoe.dispatch import Dispatcher, LocalExperts, RoutedTokens
from jaxmoe.errors import UsageError
from jaxmoe.kernels.common import wide
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.experts import FeedForward
from jaxmoe.layers.packed import dtype_of, is_scales, keep_scales_of_slice
from jaxmoe.layers.params import ExpertParam, ExpertSlots
from jaxmoe.layers.randomness import RowKey
from jaxmoe.layers.state import changes, path_name, snapshot, split_params, variables
from jaxmoe.mesh import Grid, expert_axes, group_size, rank, varying
from jaxmoe.routing import Routing


def check_experts(experts: nnx.Module, num_experts: int) -> None:
    """Refuse a module whose `ExpertParam`s do not lead with the expert axis."""
    weights = variables(experts, ExpertParam)
    if not weights:
        raise UsageError("The experts have no ExpertParam. Wrap each per-expert weight in one.")
    if variables(experts, RowKey):
        raise UsageError("Experts do not see rows in batch order: use nnx.Dropout inside them.")
    for path, weight in weights.items():
        if weight.shape[:1] != (num_experts,):
            raise UsageError(
                f"The ExpertParam {path_name(path)} has shape {weight.shape}, "
                f"but its leading axis must be the {num_experts} experts."
            )


def routed_tokens(
    tokens: Float[Array, "T D"],
    routing: Routing,
    kept: Bool[Array, "T K"],
    experts: nnx.Module,
    local: LocalExperts,
    num_experts: int,
    slots: ExpertSlots | None = None,
) -> RoutedTokens:
    """Bundle the tokens with their `kept` choices, renumbered by where each expert is stored."""
    chosen = routing.experts if slots is None else _slots_of(routing.experts, slots[...])
    copies = group_size(local.axes) * local.number // num_experts
    if copies > 1 and not local.sliced:
        # Each expert is replicated on several peers, so spread its tokens over them.
        chosen += num_experts * (jnp.arange(len(tokens)) % copies)[:, None]
    return RoutedTokens(
        tokens.astype(_row_dtype(experts, tokens)),
        jnp.where(kept, chosen, -1).astype(jnp.int32),
        jnp.where(kept, routing.weights, 0).astype(wide(tokens.dtype)),
    )


def dispatch_tokens(
    dispatch: Dispatcher, tokens: RoutedTokens, local: LocalExperts
) -> tuple[Float[Array, "T D"], Int[Array, ""]]:
    """Return each token's weighted sum of its experts' outputs, and the rounds taken."""
    y, rounds = dispatch(tokens, local)
    if y.shape != tokens.x.shape:
        raise UsageError(f"The dispatcher turned tokens {tokens.x.shape} into {y.shape}.")
    return y, jnp.asarray(rounds)


def dispatch_choices(
    dispatch: Dispatcher, tokens: RoutedTokens, local: LocalExperts
) -> tuple[Float[Array, "T D"], Int[Array, ""], Float[Array, "T K"]]:
    """Return `dispatch_tokens`, and the norm of each term of its sums, or -1 for no choice.

    Dispatchers and fused kernels return only the sums. So each choice is sent as a token of its
    own, whose sum has one term. The experts do the same work.
    """
    count, k = tokens.experts.shape
    columns = tokens.experts.reshape(-1, 1), tokens.weights.reshape(-1, 1)
    choices = RoutedTokens(jnp.repeat(tokens.x, k, axis=0), *columns)
    y, rounds = dispatch_tokens(dispatch, choices, local)
    terms = y.reshape(count, k, -1).astype(wide(y.dtype))
    norms = jnp.where(tokens.experts < 0, -1, jnp.linalg.norm(terms, axis=-1))
    return terms.sum(1).astype(y.dtype), rounds, norms


def _slots_of(chosen: Int[Array, "T K"], slots: Int[Array, "..."]) -> Int[Array, "T K"]:
    if slots.ndim != 1:
        raise UsageError(
            f"A layer was given the placement of all its blocks, of shape {slots.shape}. Use a "
            "jaxmoe.Stack, or have your own scan slice all of the layer's variables."
        )
    return slots.at[chosen].get(mode="clip")


def _row_dtype(experts: nnx.Module, tokens: Array) -> Any:
    """Return the dtype of the experts' matrices, or of the tokens if those are quantised."""
    weights = variables(experts, nnx.All(ExpertParam, nnx.Not((is_adapter, is_scales))))
    dtype = dtype_of(max(weights.values(), key=lambda weight: weight.ndim))
    return dtype if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1 else tokens.dtype


def local_experts(experts: Any, num_experts: int, hidden: int | None) -> LocalExperts:
    """Wrap this device's experts. With `split="hidden"`, `hidden` is their full hidden width."""
    number = next(iter(variables(experts, ExpertParam).values())).shape[0]
    ways = num_experts // number if hidden is None else hidden // experts.w_up.shape[-1]
    axes = expert_axes(jax.sharding.get_abstract_mesh(), ways)
    graph, params, state = split_params(experts)

    def build(params: nnx.State, state: nnx.State) -> Any:
        module: Any = nnx.merge(graph, params, state, copy=True)
        if hidden is not None and ways > 1:
            keep_scales_of_slice(module, "w_down", rank(axes))
        if hidden is not None and module.b_down is not None:
            # The slices' outputs are summed, so only one of them adds the bias.
            module.b_down.set_value(jnp.where(rank(axes) == 0, module.b_down[...], 0))
        return module

    def mix(params: nnx.State, *inputs: Any) -> Float[Array, "T D"]:
        return build(params, state).mix(*inputs)

    def apply(
        params: nnx.State,
        state: nnx.State,
        rows: Float[Array, "N D"],
        sizes: Int[Array, " L"],
        index: Int[Array, ""],
    ) -> Float[Array, "N D"]:
        module = build(params, state)
        for _, stream in nnx.iter_graph(module):
            if isinstance(stream, nnx.RngStream):
                key = stream.key[...]
                for salt in (stream.count[...], rank(Grid.current().all), index):
                    key = jax.random.fold_in(key, salt)
                stream.key.set_value(key)
        before = snapshot(module)
        out = module(rows, sizes)
        _check_call(module, changes(module, before), rows, out)
        return varying(out)

    local = LocalExperts(apply, varying(params), state, number, axes, hidden is not None)
    if isinstance(experts, FeedForward) and experts.mixes:
        return local._replace(mix=mix, stacked=experts.in_stack())
    return local


def _check_call(module: nnx.Module, changed: dict, rows: Array, out: Array) -> None:
    if out.shape != rows.shape:
        raise UsageError(f"The experts turned rows {rows.shape} into {out.shape}; keep the shape.")
    for path in changed.keys() - variables(module, nnx.RngState).keys():
        raise UsageError(
            f"The experts assign to {path_name(path)}, but they run in rounds and cannot keep "
            "state. Move that part outside the experts."
        )
