"""Add low-rank adapters to a model, and merge them into its weights."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxmoe.errors import UsageError, check_choice, check_count, check_positive, some
from jaxmoe.layers.adapter import SUFFIX, Adapter, TokenRows, adapter_of, is_adapter, is_base
from jaxmoe.layers.experts import MLP, FeedForward
from jaxmoe.layers.host_arrays import is_on_host, map_blocks
from jaxmoe.layers.linear import Linear, with_adapter
from jaxmoe.layers.nf4 import pack_experts
from jaxmoe.layers.offload import offload_base
from jaxmoe.layers.packed import Weight, shape_of, weights, widened
from jaxmoe.layers.params import role_of, stacked_axes
from jaxmoe.layers.state import Path, path_name, variables
from jaxmoe.utils.dtypes import round_stochastically

Model = TypeVar("Model", bound=nnx.Module)


class _AdaptedLinear(nnx.Linear):
    """The class that an `nnx.Linear` takes while it has an adapter."""

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        y = super().__call__(inputs, *args, **kwargs)
        return with_adapter(y, inputs, adapter_of(self, "kernel"))


def add_lora(
    model: Model,
    rank: int,
    *,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
    tokens: Sequence[int] = (),
    quantize: str | None = None,
    offload: bool = False,
    rngs: nnx.Rngs,
) -> Model:
    """Return a copy of `model` with low-rank adapters. A `Trainer` trains only those.

    It shares its arrays with `model`, and at first computes the same. Each routed expert gets
    adapters of its own. From "LoRA: Low-Rank Adaptation of Large Language Models"
    (arXiv:2106.09685).

    Args:
        model: Any NNX module.
        rank: The width between an adapter's two factors.
        alpha: Updates are scaled by `alpha / rank`. By default it is twice the rank.
        targets: Whole components of the paths of the matrices to adapt, with `*` as a wildcard:
            "attention", "experts", "attention/q", "down". By default every projection, which is
            every matrix but the embedding, the head and the routers. Mamba's output is left out.
        tokens: The ids of tokens whose rows of a `Transformer`'s embedding and head train too.
        quantize: "nf4" holds the routed experts in 4 bits, which changes their values a little.
        offload: Keep the frozen weights of each `Stack` in host memory, and fetch the next block
            while this one runs. It changes no result.
        rngs: Draws the first factors.

    Examples:
        >>> from flax import nnx
        >>> import jaxmoe
        >>> from jaxmoe.layers import add_lora
        >>> moe = jaxmoe.MoE(8, 6, num_experts=4, rngs=nnx.Rngs(0))
        >>> adapter = add_lora(moe, 2, targets=["up"], rngs=nnx.Rngs(1)).experts.w_up_lora
        >>> adapter.a.shape, adapter.b.shape
        ((4, 8, 2), (4, 2, 6))
    """
    check_count("The LoRA rank", rank)
    alpha = 2 * rank if alpha is None else alpha
    check_positive("LoRA's alpha", alpha)
    check_choice("quantize", quantize, (None, "nf4"))
    if not isinstance(model, nnx.Module):
        raise UsageError(f"add_lora takes an nnx.Module, not a {type(model).__name__}.")
    if variables(model, is_adapter):
        raise UsageError("The model already has adapters. Call merge_lora on it first.")
    model = nnx.clone(model)
    if quantize:
        pack_experts(model)
    chosen = _choose(list(weights(model)), targets)
    widest = max(max(shape_of(weight.param)[-2:]) for weight in chosen)
    if rank > widest:
        raise UsageError(
            f"The LoRA rank {rank} exceeds the width of every target, at most {widest}. Lower it."
        )
    for param in variables(model, nnx.Param).values():
        param.set_metadata(lora="base")
    for _, layer, name, param in chosen:
        if type(layer) is nnx.Linear:
            layer.__class__ = _AdaptedLinear
        setattr(layer, name + SUFFIX, Adapter(param, rank, alpha / rank, rngs=rngs))
    if len(tokens):
        _add_token_rows(model, tokens, alpha / rank)
    if offload:
        offload_base(model)
    return model


def _add_token_rows(model: Any, tokens: Sequence[int], scale: float) -> None:
    if not getattr(model, "takes_token_rows", False):
        raise UsageError("LoRA's tokens need a jaxmoe.Transformer. Leave them out.")
    size = model.embed.num_embeddings
    if others := [repr(token) for token in tokens if token not in range(size)]:
        raise UsageError(f"LoRA's tokens must be ids from 0 to {size - 1:,}, not {some(others)}.")
    ids = tuple(sorted({int(token) for token in tokens}))
    setattr(model.embed, "embedding" + SUFFIX, TokenRows(model.embed.embedding, 0, ids, scale))
    if head := getattr(model, "head", None):
        setattr(head, "kernel" + SUFFIX, TokenRows(head.kernel, 1, ids, scale))


def merge_lora(model: Model, *, donate: bool = False) -> Model:
    """Return a copy of `model` with each adapter merged into its weight, in that weight's dtype.

    Half precision is rounded stochastically, so that updates far below the weight's size survive.
    Packed weights are widened first, and never quantised again. Offloaded ones stay so.

    Args:
        model: From `add_lora`, or from `Trainer.model` after training that.
        donate: Write into the weights' own memory. Every model that shares them is then unusable.

    Examples:
        >>> from flax import nnx
        >>> from jaxmoe.layers import add_lora, merge_lora
        >>> adapted = add_lora(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), 2, rngs=nnx.Rngs(1))
        >>> list(nnx.state(merge_lora(adapted)))
        ['bias', 'kernel']
    """
    if not variables(model, is_adapter):
        raise UsageError("The model has no adapters to merge. They come from add_lora.")
    model = widened(model)
    for _, layer, name, param in list(weights(model)):
        if adapter := adapter_of(layer, name):
            weight, update = param.get_value(), adapter.update(jnp.float32)
            param.set_value(_merge(weight, update, stacked_axes(param), donate))
            delattr(layer, name + SUFFIX)
            if type(layer) is _AdaptedLinear:
                layer.__class__ = nnx.Linear  # type: ignore[assignment]
    for base in variables(model, is_base).values():
        base.del_metadata("lora")
    return model


def _merge(weight: Array, update: Any, depth_axes: int, donate: bool) -> Array:
    if is_on_host(weight):

        def merge_block(*blocks: Array) -> Array:
            return _merge_program(None, False)(*blocks, update.scale, depth_axes)

        return map_blocks(merge_block, weight, weight, update.a, update.b, donate=donate)
    placed = isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer)
    merge = _merge_program(weight.sharding if placed else None, donate)
    return merge(weight, update.a, update.b, update.scale, depth_axes)


@cache
def _merge_program(sharding: Any, donate: bool) -> Any:
    return jax.jit(
        _merged, static_argnums=4, donate_argnums=(0,) if donate else (), out_shardings=sharding
    )


def _merged(
    weight: Float[Array, "*leading inputs outputs"],
    a: Float[Array, "*leading inputs rank"],
    b: Float[Array, "*leading rank outputs"],
    scale: float,
    depth_axes: int,
) -> Float[Array, "*leading inputs outputs"]:
    if not depth_axes:
        update = jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
        return round_stochastically(weight + scale * update, weight.dtype)

    # One block at a time, so that only one block's update exists in float32.
    def merge_block(index: Array, weight: Array) -> Array:
        block = _merged(weight[index], a[index], b[index], scale, depth_axes - 1)
        return lax.dynamic_update_index_in_dim(weight, block, index, 0)

    return lax.fori_loop(0, len(weight), merge_block, weight)


def _choose(found: list[Weight], targets: str | Sequence[str] | None) -> list[Weight]:
    """Select the projections that `targets` names. Refuse unmatched or unsupported targets."""
    matrices = [w for w in found if role_of(w.path, w.param).is_matrix]
    projections = [w for w in matrices if role_of(w.path, w.param).kind == "projection"]
    chosen = [w for w in projections if w.param.get_metadata().get("adapted_by_default", True)]
    if targets is not None:
        targets = [targets] if isinstance(targets, str) else list(targets)
        for target in targets:
            if not any(_matches(weight, target) for weight in projections):
                names = dict.fromkeys(path_name(_short(w.path)[-2:]) for w in projections)
                raise UsageError(
                    f"The LoRA target {target!r} matches no projection. Their names end in: "
                    f"{', '.join(names)}. Embeddings, heads and routers take no adapter."
                )
        chosen = [w for w in projections if any(_matches(w, target) for target in targets)]
    if not chosen:
        raise UsageError("LoRA has no matrix to adapt: give a model and targets with a projection.")
    if others := [path_name(weight.path) for weight in chosen if not _takes_adapter(weight)]:
        raise UsageError(
            f"LoRA adapts nnx.Linear and jaxmoe's Linear, MLP and FeedForward, but not "
            f"{some(others)}. Give targets that leave those out."
        )
    return chosen


def _takes_adapter(weight: Weight) -> bool:
    if isinstance(weight.layer, MLP | FeedForward):
        return weight.name in ("w_gate", "w_up", "w_down")
    is_linear = isinstance(weight.layer, Linear) or type(weight.layer) is nnx.Linear
    return is_linear and weight.name == "kernel"


def _matches(weight: Weight, target: str) -> bool:
    pattern = f"*/{str(target).strip('/')}/*"
    return any(
        fnmatchcase(f"/{path_name(p)}/", pattern) for p in (weight.path, _short(weight.path))
    )


def _short(path: Path) -> Path:
    """Shorten `attention/q/kernel` to `attention/q`, and `experts/w_up` to `experts/up`."""
    *layer, name = path
    return tuple(layer) if name == "kernel" and layer else (*layer, str(name).removeprefix("w_"))
