"""What jaxmoe adds to Optax: a `Stack`'s depth axis, weight decay by role, and schedules."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmoe.layers import roles
from jaxmoe.layers.params import stacked_axes


class PerBlockState(NamedTuple):
    """The state of `per_block`: the inner transformation's, for each depth in the model."""

    by_depth: optax.OptState


class WholeStacks(optax.GradientTransformationExtraArgs):
    """What `whole_stacks` returns."""


def per_block(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, applied to each block of a `Stack` by itself, without the depth axis.

    Keep a transformation that joins all tensors, such as `optax.clip_by_global_norm`, outside:
    `optax.chain(optax.clip_by_global_norm(1), per_block(optax.lamb(1e-3)))`.
    """
    inner = optax.with_extra_args_support(optimizer)

    def by_depth(tree: Any) -> optax.GradientTransformationExtraArgs:
        parts = jax.tree.leaves(tree, is_leaf=_is_variable)
        mapped = {_label(part): _mapped(inner, len(depth_of(part))) for part in parts}

        def label(part: Any) -> Any:
            return jax.tree.map(lambda _: _label(part), part)

        return optax.partition(mapped, jax.tree.map(label, tree, is_leaf=_is_variable))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple:
        updates, after = by_depth(grads).update(grads, state.by_depth, params, **extra)
        return updates, PerBlockState(after)

    def init(params: Any) -> PerBlockState:
        return PerBlockState(by_depth(params).init(params))

    return optax.GradientTransformationExtraArgs(init, update)


def whole_stacks(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, declared to be written for stacked weights, so that a trainer does not warn."""
    return WholeStacks(*optax.with_extra_args_support(optimizer))


def with_weight_decay(
    direction: optax.GradientTransformation, learning_rate: optax.ScalarOrSchedule, decay: float
) -> optax.GradientTransformationExtraArgs:
    """An optimizer that steps along `direction`, such as `optax.scale_by_adam()`.

    Weight decay is decoupled (arXiv 1711.05101), is scaled by the learning rate, and spares norms
    and biases. The positions in this chain are checkpoint keys.
    """
    chain = optax.chain(
        direction,
        optax.add_decayed_weights(decay, mask=matrices),
        optax.scale_by_learning_rate(learning_rate),
    )
    # Adafactor clips an update by its RMS over a stack's layers, as stored runs were trained.
    return whole_stacks(chain)


def matrices(params: Any) -> Any:
    """The mask of weight decay. It goes by role, as a stack's vectors have two axes too."""
    return jax.tree.map(lambda role: role.is_matrix, roles(params))


def with_bf16_moments(adam: optax.GradientTransformation) -> optax.GradientTransformation:
    """`adam` with its moments stored in bf16, as in DeepSeek-V3 (arXiv 2412.19437).

    Each update is computed in float32: only what is stored is rounded.
    """

    def cast(state: Any, dtype: Any) -> optax.OptState:
        mu, nu = optax.tree.cast((state.mu, state.nu), dtype)
        return state._replace(mu=mu, nu=nu)

    def init(params: Any) -> optax.OptState:
        return cast(adam.init(params), jnp.bfloat16)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, optax.OptState]:
        updates, state = adam.update(grads, cast(state, jnp.float32), params)
        return updates, cast(state, jnp.bfloat16)

    return optax.GradientTransformation(init, update)


def with_warmup(peak: float, warmup_steps: int, share: Callable[[Any], Any]) -> optax.Schedule:
    """The rate `peak * share(step)` under a linear warmup. Steps count from 1, so none is idle."""

    def schedule(updates: Any) -> Float[Array, "..."]:
        step = updates + 1
        return peak * jnp.minimum(step / max(warmup_steps, 1), 1) * share(step)

    return schedule


def rsqrt_decay(step: Int[ArrayLike, "..."], warmup_steps: int) -> Float[Array, "..."]:
    """The inverse square root after the warmup (arXiv 1706.03762), which needs no horizon."""
    return jnp.minimum(1, jnp.sqrt(max(warmup_steps, 1) / step))


def cosine_decay(
    step: Int[ArrayLike, "..."], warmup_steps: int, decay_steps: int, final_share: float
) -> Float[Array, "..."]:
    """Half a cosine (arXiv 1608.03983) that falls to `final_share` at `decay_steps`."""
    left = (1 + jnp.cos(jnp.pi * _progress(step, warmup_steps, decay_steps))) / 2
    return final_share + (1 - final_share) * left


def linear_decay(
    step: Int[ArrayLike, "..."], warmup_steps: int, decay_steps: int, final_share: float
) -> Float[Array, "..."]:
    """A straight line from 1 after the warmup to `final_share` at `decay_steps`."""
    return final_share + (1 - final_share) * (1 - _progress(step, warmup_steps, decay_steps))


def _progress(step: Int[ArrayLike, "..."], start: int, end: int) -> Float[Array, "..."]:
    return jnp.clip((step - start) / max(end - start, 1), 0, 1)


def depth_of(part: Any) -> tuple[int, ...]:
    """The sizes of a parameter's depth axes."""
    arrays = jax.tree.leaves(part)  # none where Optax has masked it
    return tuple(arrays[0].shape[: stacked_axes(part)]) if _is_variable(part) and arrays else ()


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _label(part: Any) -> str:
    return "x".join(map(str, depth_of(part))) or "none"


def _mapped(inner: Any, axes: int) -> optax.GradientTransformationExtraArgs:
    if axes == 0:
        return inner
    inner = _mapped(inner, axes - 1)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple:
        return jax.vmap(functools.partial(inner.update, **extra))(grads, state, params)

    return optax.GradientTransformationExtraArgs(jax.vmap(inner.init), update)
