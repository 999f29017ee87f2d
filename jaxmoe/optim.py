"""What jaxmoe adds to Optax: a `Stack`'s depth axis, weight decay, Muon and schedules."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmoe.errors import UsageError, check_count, check_positive
from jaxmoe.layers.params import stacked_axes
from jaxmoe.layers.role import Role, roles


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


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    ns_steps: int = 5,
    consistent_rms: float | None = None,
    b1: float = 0.9,
    b2: float = 0.95,
    eps: float = 1e-8,
) -> optax.GradientTransformationExtraArgs:
    """Muon for the projections, and AdamW for embeddings, heads, routers, norms and biases.

    Each block's and each expert's matrix is orthogonalised by itself, and takes the step that
    `torch.optim.Muon` would give it. See "Muon is Scalable for LLM Training" (arXiv:2502.16982).

    Args:
        learning_rate: A rate or a schedule, for both optimizers.
        weight_decay: Decoupled, and scaled by the learning rate. Norms and biases get none.
        momentum: The decay of Muon's Nesterov momentum.
        ns_steps: The number of Newton-Schulz iterations.
        consistent_rms: Scale each update to about this root mean square. With 0.2 a learning
            rate that was tuned for AdamW carries over. By default the factor is
            `sqrt(max(1, outputs / inputs))`, as in PyTorch and Optax.
        b1: The decay of AdamW's first moment.
        b2: The decay of AdamW's second moment.
        eps: What AdamW adds to its denominator.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxmoe
        >>> optimizer = jaxmoe.muon(1.0, weight_decay=0)
        >>> grads = {"kernel": jnp.diag(jnp.array([1.0, 30.0]))}
        >>> updates, _ = optimizer.update(grads, optimizer.init(grads), grads)
        >>> jnp.diag(updates["kernel"]).round().tolist()
        [-1.0, -1.0]
    """
    direction = scale_by_muon(optax.scale_by_adam(b1, b2, eps), momentum, ns_steps, consistent_rms)
    return with_weight_decay(direction, learning_rate, weight_decay)


def scale_by_muon(
    others: optax.GradientTransformation,
    momentum: float,
    ns_steps: int,
    consistent_rms: float | None,
) -> optax.GradientTransformation:
    """Muon's direction for the projections, and that of `others` for the other parameters."""
    check_count("ns_steps", ns_steps)
    if consistent_rms is not None:
        check_positive("consistent_rms", consistent_rms)
    if not 0 <= momentum < 1:
        raise UsageError(f"momentum must be at least 0 and below 1, not {momentum!r}.")

    def orthogonalise(role: Role, param: Any) -> Any:
        def one_matrix(x: Float[Array, "*inputs outputs"]) -> Float[Array, "*inputs outputs"]:
            matrix = x.reshape(-1, x.shape[-1])
            return _orthogonalise(matrix, ns_steps, consistent_rms).reshape(x.shape)

        # Optax would merge the depth and expert axes, which gathers all experts on every device.
        mapped = one_matrix if role.expert_axis is None else jax.vmap(one_matrix)
        for _ in role.depth_axes:  # one block at a time, to bound the temporaries
            mapped = functools.partial(jax.lax.map, mapped)
        return jax.tree.map(mapped, param)

    def labels(params: Any) -> Any:
        return jax.tree.map(lambda r: "muon" if r.kind == "projection" else "others", roles(params))

    # Optax's own momentum corrects for bias, and so leaves the published steps from the second on.
    projections = optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: jax.tree.map(orthogonalise, roles(updates), updates)),
    )
    return optax.partition({"muon": projections, "others": others}, labels)


def _orthogonalise(
    matrix: Float[Array, "inputs outputs"], ns_steps: int, consistent_rms: float | None
) -> Float[Array, "inputs outputs"]:
    newton_schulz = optax.contrib.scale_by_muon(
        ns_steps=ns_steps,
        beta=0.0,
        nesterov=False,
        weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(),
    )
    orthogonal: Any = newton_schulz.update(matrix, newton_schulz.init(matrix))[0]
    inputs, outputs = matrix.shape
    if consistent_rms is None:
        return orthogonal * math.sqrt(max(1, outputs / inputs))
    return orthogonal * (consistent_rms * math.sqrt(max(inputs, outputs)))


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


def stable_decay(
    step: Int[ArrayLike, "..."],
    warmup_steps: int,
    decay_steps: int,
    final_share: float,
    decay_share: float,
) -> Float[Array, "..."]:
    """Warmup-stable-decay (arXiv 2404.06395): 1, then a line over the last `decay_share`."""
    start = decay_steps - max(1, round(decay_share * decay_steps))
    return linear_decay(step, max(start, warmup_steps), decay_steps, final_share)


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
