"""The base class of linear attention: a short convolution, then a recurrence over each document."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmoe.kernels import short_convolution
from jaxmoe.layers import Fp32Param
from jaxmoe.mesh import heads_to_positions, join_sequence, own_heads, positions_to_heads
from jaxmoe.models.cache import RecurrentCache, RecurrentState
from jaxmoe.models.layout import Documents

# A key head's channels are its query, its key, and the values of its value heads.
Channels = Float[Array, "batch seq key_heads channels"]
PerHead = Float[Array, "batch seq heads"]
Values = Float[Array, "batch seq heads value_dim"]


class Weights(NamedTuple):
    """The convolution's weights by key head, and how much of its values each head passes on."""

    taps: Float[Array, "conv_size key_heads channels"]
    bias: Float[Array, "key_heads channels"] | None = None
    skip: Float[Array, " heads"] | None = None


def recur(
    qkv: Channels,
    log_decay: PerHead,
    strength: PerHead,
    *,
    weights: Weights,
    rule: Callable[..., tuple[Values, Array]],
    key_dim: int,
    segments: Int[Array, "batch seq"] | None,
    before: RecurrentState | None = None,
) -> tuple[Values, RecurrentState]:
    """Mix whole rows' tokens by the convolution and the `rule`, each within its own segment."""
    (history, state), documents = before or (None, None), Documents.of(segments)

    @jax.checkpoint  # its float32 intermediates would otherwise be the largest activations
    def convolve(qkv: Channels, taps: Array, bias: Array | None) -> tuple[Channels, Array]:
        ids = documents.segments
        return short_convolution(documents.sort(qkv), taps, bias, segments=ids, history=history)

    qkv, history = convolve(qkv, weights.taps, weights.bias)
    q, k, v = jnp.split(qkv, [key_dim, 2 * key_dim], axis=-1)
    v = v.reshape(*strength.shape, -1)
    per_head = map(documents.sort, (log_decay, strength))
    values, state = rule(q, k, v, *per_head, segments=documents.segments, state=state)
    if weights.skip is not None:
        values = (values + weights.skip[:, None] * v).astype(v.dtype)
    return documents.unsort(values), RecurrentState(history, state)


class Recurrent(nnx.Module):
    """A mixer whose state is one matrix for each head. A subclass projects, and calls `mix`."""

    # An attribute, so that the planner can wrap the recurrence to count its work.
    recur: Callable[..., tuple[Values, RecurrentState]] = staticmethod(recur)
    rule: Callable[..., tuple[Values, Array]]

    def __init__(
        self, heads: int, key_dim: int, channels: int, conv_size: int, rngs: nnx.Rngs
    ) -> None:
        def uniform(shape: tuple[int, ...], low: float, high: float) -> Array:
            return jax.random.uniform(rngs.params(), shape, jnp.float32, low, high)

        self.key_dim, bound = key_dim, conv_size**-0.5
        self.taps = nnx.Param(uniform((conv_size, channels), -bound, bound), role="other")
        # As in Mamba-2, heads start with memories of between one and a thousand tokens.
        self.log_rate = Fp32Param(jnp.log(uniform((heads,), 1, 16)), role="other")
        step = jnp.exp(uniform((heads,), math.log(1e-3), math.log(1e-1)))
        self.step_bias = Fp32Param(jnp.log(jnp.expm1(step)), role="bias")

    def mix(
        self,
        qkv: Channels,
        step: PerHead,
        strength: PerHead,
        weights: Weights,
        segments: Int[Array, "batch seq"] | None,
        cache: RecurrentCache | None,
    ) -> Values:
        """Run `recur`. Under context parallelism, a device takes whole rows of some heads."""
        values, after = self.recur(
            *positions_to_heads((qkv, -jnp.exp(self.log_rate[...]) * step, strength)),
            weights=Weights(own_heads(weights.taps, axis=1), *own_heads(weights[1:])),
            rule=self.rule,
            key_dim=self.key_dim,
            segments=join_sequence(segments),
            before=None if cache is None else cache.read(),
        )
        if cache is not None:
            cache.write(after)
        return heads_to_positions(values)
