"""Choose the experts to keep in each MoE layer, and remove the others from a model."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Int, Shaped

from jaxmoe.errors import UsageError, check_count, either
from jaxmoe.layers import ExpertParam, Fp32Param, MoE
from jaxmoe.layers.host_arrays import is_on_host, map_blocks
from jaxmoe.layers.state import variables
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.pruning import Kept, pruned_source
from jaxmoe.models.transformer import Transformer
from jaxmoe.models.weights import Key, weight_locations, weight_reader
from jaxmoe.routing.protocol import hooks_of
from jaxmoe.sharding.layout import param_shardings

_NEVER = -1e9  # a logit or a selection bias that no token chooses, and whose square is finite


def prune(
    model: Transformer, scores: Sequence[ArrayLike], experts: int, *, mesh: Mesh | None = None
) -> Transformer:
    """Return a model that keeps the `experts` best experts of each MoE layer, in their order.

    With saliency as the scores, this is REAP (arXiv:2510.13999). A grouped router keeps as many in
    each group. Packed weights stay packed, and LoRA's adapters stay with their experts.

    Args:
        model: It is left as it is, and shares its other weights with the result.
        scores: Each expert's score, for each MoE layer and then each loaded prediction layer.
        experts: How many to keep in each layer.
        mesh: Spread the new weights over these devices.

    Examples:
        >>> import jax
        >>> from flax import nnx
        >>> import jaxmoe
        >>> config = jaxmoe.TransformerConfig(d_model=8, num_layers=1, d_hidden=8, num_experts=4)
        >>> model = jax.jit(lambda: jaxmoe.Transformer(config, rngs=nnx.Rngs(0)))()
        >>> jaxmoe.prune(model, [[0.3, 0.1, 0.4, 0.2]], experts=3).config.num_experts
        (3,)
    """
    if not isinstance(model, Transformer):
        raise UsageError(f"prune takes a model, such as from_hf gives, not {model!r:.60}.")
    config = pruned_config(model.config, experts)
    kept, model = choose_experts(model.config, scores, experts), nnx.clone(model)
    pending = {}
    for moe, layers in _stacked_moes(model):
        if moe.expert_slots is not None:
            raise UsageError("A trainer has moved these experts. Prune trainer.model(state).")
        moe.num_experts = experts
        rows = np.stack([kept[layer] for layer in layers])
        for weight, axis in _expert_axes(moe):
            pending[id(weight)] = weight.get_value(), rows, axis
            shape = (*weight.shape[:axis], experts, *weight.shape[axis + 1 :])
            weight.set_value(jax.ShapeDtypeStruct(shape, weight.dtype))
    shardings = {} if mesh is None else param_shardings(model, mesh)
    for path, weight in variables(model).items():
        if id(weight) in pending:
            like = jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=shardings.get(path))
            weight.set_value(_select(*pending[id(weight)], like))
    model.config = config
    model.source = model.source and pruned_source(model.source, kept)
    return model


def pruned_config(config: TransformerConfig, experts: int) -> TransformerConfig:
    """Return the config with `experts` in each MoE layer. Refuse a number that cannot be."""
    check_count("experts", experts)
    if not (counts := sorted({kind.num_experts for kind in config.layers} - {0})):
        raise UsageError("This model is dense, so it has no experts to prune. Give an MoE.")
    if len(counts) > 1:
        raise UsageError(f"Layers of {either(counts)} experts cannot be pruned to one number.")
    for name in ("make_router", "make_experts"):
        if getattr(config, name):
            raise UsageError(f"A model with your own {name} cannot be pruned.")
    if experts not in (allowed := _allowed_counts(config, counts[0])):
        raise UsageError(_wrong_count(config, experts, counts[0], allowed))
    pattern = tuple(experts if kind.num_experts else 0 for kind in config.layers)
    return dataclasses.replace(config, num_experts=pattern)


def choose_experts(config: TransformerConfig, scores: Sequence[ArrayLike], experts: int) -> Kept:
    """Return the best experts of each MoE layer, or of each of its groups. Ties go to the first."""
    kinds = config.layers + config.prediction_layers
    layers = [layer for layer, kind in enumerate(kinds) if kind.num_experts]
    count, groups = kinds[layers[0]].num_experts, getattr(config.router, "groups", None) or 1
    table = np.empty(0)
    with suppress(TypeError, ValueError):
        table = np.asarray(scores, float)
    if table.shape != (len(layers), count) or np.isnan(table).any():
        raise UsageError(
            f"scores must be numbers of shape ({len(layers)}, {count}), for each MoE layer and "
            f"expert, with no NaN. They are {scores!r:.60}."
        )
    ranked = np.argsort(-table.reshape(len(layers), groups, -1), kind="stable")
    best = np.sort(ranked[..., : experts // groups]) + np.arange(0, count, count // groups)[:, None]
    return dict(zip(layers, best.reshape(len(layers), -1), strict=True))


def mask_experts(model: Transformer, kept: Kept) -> Transformer:
    """Return a model that computes what a pruned one would, on the same weights.

    Its routers' biases rule out the experts that `kept` leaves out of a layer. So it fits any mesh
    that `model` fits, and one compiled program serves every choice of experts.
    """
    read, model = weight_reader(model), nnx.clone(model)

    def masked(name: str, layer: int, moe: MoE) -> np.ndarray:
        experts = np.arange(moe.num_experts)
        bias = 0 if getattr(moe, name) is None else read(Key(layer, f"moe/{name}"))
        return np.where(np.isin(experts, kept.get(layer, experts)), bias, _NEVER)

    for moe, layers in _stacked_moes(model):
        bias = jnp.asarray(np.stack([masked("gate_bias", n, moe) for n in layers]), jnp.float32)
        moe.gate_bias = nnx.data(Fp32Param(bias, role="bias", stacked_axes=1))
        if moe.selection_bias is not None:
            rows = np.stack([masked("selection_bias", n, moe) for n in layers])
            moe.selection_bias.set_value(jnp.asarray(rows, jnp.float32))
    return model


def _allowed_counts(config: TransformerConfig, count: int) -> list[int]:
    """List the smaller numbers of experts that the router can work with."""
    allowed = []
    for experts in range(1, count):
        with suppress(UsageError):
            hooks_of(config.router).check(experts)
            allowed.append(experts)
    return allowed


def _wrong_count(config: TransformerConfig, experts: int, count: int, allowed: list[int]) -> str:
    router: Any = config.router
    rules = f"a layer has {count} experts, and a token uses {getattr(router, 'k', 'some')}"
    if groups := getattr(router, "groups", None):
        rules += f" from {router.top_groups} of {groups} equal groups"
        if (router.group_top or 1) > 1:
            rules += f", each ranked by its best {router.group_top}"
    fix = "So none can go."
    if len(allowed) > 3:
        fix = f"Keep from {allowed[0]} to {allowed[-1]}{f', in steps of {groups}' * bool(groups)}."
    elif allowed:
        fix = f"Keep {either(allowed)}."
    return f"Cannot prune to {experts}: {rules}. {fix}"


def _stacked_moes(model: Transformer) -> Iterator[tuple[MoE, list[int]]]:
    """Yield each stack's MoE modules, with the numbers of the layers along their depth."""
    modules: Mapping[Any, Any] = dict(nnx.iter_modules(model))
    layers: dict[Any, list[int]] = {}
    for key, path, _ in weight_locations(model):
        if key.layer is not None and key.name == "moe/gate":
            layers.setdefault(path[:-1], []).append(key.layer)
    return ((modules[path], numbers) for path, numbers in layers.items())


def _expert_axes(moe: MoE) -> list[tuple[nnx.Variable, int]]:
    """List a stacked layer's variables that have an entry for each expert, and that axis."""
    optional = moe.gate_bias, moe.selection_bias, moe.step_load, moe.gains
    vectors = (v for v in optional if v is not None)
    return [(moe.gate, 2), *((v, 1) for v in (*vectors, *variables(moe, ExpertParam).values()))]


def _select(stack: Any, rows: Int[np.ndarray, "depth kept"], axis: int, like: Any) -> Array:
    """Keep each block's `rows` along `axis`. An offloaded stack stays in host memory."""
    take = partial(_take, axis=axis)
    if is_on_host(stack):
        return map_blocks(take, like, stack, rows)
    return jax.device_put(take(stack, rows), like.sharding)


@partial(jax.jit, static_argnames="axis")
def _take(stack: Shaped[Array, "..."], rows: Int[Array, "depth kept"], axis: int) -> Array:
    return jax.vmap(partial(jnp.take, axis=axis - 1, mode="clip"))(stack, rows)
