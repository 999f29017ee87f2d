"""One device's forward pass over a key-value cache: for the prompt, or for one new token."""

import copy
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmoe.layers import MoE, Stack
from jaxmoe.mesh import varying
from jaxmoe.models.delta_net import Memory
from jaxmoe.models.generation.cache import Cache, CachedAttention, CachedRecurrence, KeysValues
from jaxmoe.models.generation.experts import ChosenExperts
from jaxmoe.models.transformer import Hidden, Sequences, Transformer
from jaxmoe.routing import Capacity
from jaxmoe.workarounds.programs import computed_once

_Carry = tuple[Hidden, list[KeysValues | Memory]]


def next_logits(
    model: Transformer,
    cache: Cache,
    tokens: Int[Array, "batch seq"],
    mask: Bool[Array, "batch seq"],
    starts: Int[Array, " batch"],
    column: Int[Array, ""] | None = None,
) -> tuple[Float[Array, "batch vocab"], Cache]:
    """The logits after `tokens`: the prompt, or else one token for each row in `column`.

    `starts` counts each row's padding. Tokens outside `mask` go to no expert.
    """
    columns = jnp.arange(tokens.shape[1]) if column is None else column
    x, sequences = model.inputs(tokens, mask, None, columns - starts[:, None])
    updated = []
    for stack, stored in zip(model.stacks, cache, strict=True):
        # The cache is the loop's carry, which is updated in place. A scan would stack a new one.
        group = partial(_run_group, stack, sequences, starts, column)
        x, stored = lax.fori_loop(0, stack.depth, group, varying((x, stored)))
        updated.append(stored)
    # XLA:CPU would fuse the norm with one row's product, in a loop that is several times slower.
    features = computed_once(model.norm(x[:, -1:]).astype(jnp.float32)).astype(x.dtype)
    return model.logits(features)[:, 0], updated


def _run_group(
    stack: Stack,
    sequences: Sequences,
    starts: Int[Array, " batch"],
    column: Int[Array, ""] | None,
    repeat: Int[Array, ""],
    carry: _Carry,
) -> _Carry:
    x, stored = carry
    graph, state = nnx.split(stack.block)
    group: Any = nnx.merge(graph, jax.tree.map(lambda array: array[repeat], state), copy=True)
    kernels: list[CachedAttention | CachedRecurrence] = []
    for layer, stacked, entry in zip(group.layers, stack.block.layers, stored, strict=True):
        if isinstance(entry, Memory):
            kernels.append(CachedRecurrence(entry, repeat))
            layer.attention.recur = kernels[-1]
        else:
            kernels.append(CachedAttention(entry, repeat, column, starts))
            layer.attention.attend = kernels[-1]
        if layer.sparse:
            _lift_capacity(layer.moe)
        if layer.sparse and column is not None:
            layer.moe.dispatch = ChosenExperts(stacked.moe.experts, repeat)
    y, _ = group(x, sequences)
    return varying((y.astype(x.dtype), [kernel.stored for kernel in kernels]))


def _lift_capacity(moe: MoE) -> None:
    """With a capacity, a token's result would depend on the other rows and on later tokens."""
    if isinstance(getattr(moe.router, "capacity", None), Capacity):
        router = copy.copy(moe.router)
        vars(router)["capacity"] = None  # also of a frozen dataclass
        moe.router = router
