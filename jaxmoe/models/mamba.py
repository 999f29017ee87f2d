"""Mamba-2: linear attention as a selective state-space model."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmoe.errors import UsageError
from jaxmoe.kernels import state_space
from jaxmoe.kernels.common import wide
from jaxmoe.layers import Fp32Param, Linear
from jaxmoe.mesh import context_size
from jaxmoe.models.cache import RecurrentCache
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.layout import TokenLayout
from jaxmoe.models.norm import unit_rms
from jaxmoe.models.recurrent import Recurrent, Weights


class Mamba2(Recurrent):
    """A mixer of linear attention by Mamba-2 (see `Mamba`)."""

    rule = staticmethod(state_space)

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        assert config.mamba is not None
        self.sizes = sizes = config.mamba
        self.epsilon = config.norm_eps
        linear = partial(Linear, use_bias=sizes.bias, rngs=rngs)
        # Its outputs are the gate, the convolution's input, and the logits of the time steps.
        self.input = linear(config.d_model, sizes.width + sizes.channels + sizes.heads)
        self.output = linear(sizes.width, config.d_model)
        # PEFT refuses an adapter here, since transformers' fused kernel would pass over it.
        self.output.kernel.set_metadata(adapted_by_default=False)
        super().__init__(sizes.heads, sizes.state_dim, sizes.channels, sizes.conv_size, rngs)
        self.conv_bias = (
            nnx.Param(jnp.zeros(sizes.channels), role="bias") if sizes.conv_bias else None
        )
        self.skip = Fp32Param(jnp.ones(sizes.heads), role="other")
        self.scale = nnx.Param(jnp.ones(sizes.width), role="norm")

    def __call__(
        self,
        x: Float[Array, "batch seq d"],
        layout: TokenLayout,
        cache: RecurrentCache | None = None,
    ) -> Float[Array, "batch seq d"]:
        sizes = self.sizes
        if sizes.heads % context_size():
            raise UsageError(
                f"Mamba's {sizes.heads} heads cannot be split over context={context_size()}. "
                "Use a context that divides mamba.heads."
            )
        gate, channels, step = jnp.split(
            self.input(x), [sizes.width, sizes.width + sizes.channels], axis=-1
        )
        step = jax.nn.softplus(step.astype(wide(x.dtype)) + self.step_bias[...])
        step = jnp.clip(step, *sizes.step_limits)
        bias = None if self.conv_bias is None else self._by_group(self.conv_bias[...])
        weights = Weights(self._by_group(self.taps[...]), bias, self.skip[...])
        values = self.mix(self._by_group(channels), step, step, weights, layout.segments, cache)
        values = values.reshape(gate.shape)
        return self.output(_gated_norm(values, gate, self.scale[...], self.epsilon, sizes.groups))

    def _by_group(self, x: Float[Array, "*b all"]) -> Float[Array, "*b groups channels"]:
        """Regroup all values, keys and queries. Groups repeat until each device can have one."""
        sizes, leading = self.sizes, x.shape[:-1]
        groups = math.lcm(sizes.groups, context_size())
        v, k, q = jnp.split(x, [sizes.width, (sizes.width + sizes.channels) // 2], axis=-1)
        q, k = (
            jnp.repeat(t.reshape(*leading, sizes.groups, -1), groups // sizes.groups, axis=-2)
            for t in (q, k)
        )
        return jnp.concatenate([q, k, v.reshape(*leading, groups, -1)], axis=-1)


@partial(jax.checkpoint, static_argnums=(3, 4))
def _gated_norm(
    x: Float[Array, "batch seq width"],
    gate: Float[Array, "batch seq width"],
    scale: Float[Array, " width"],
    eps: float,
    groups: int,
) -> Float[Array, "batch seq width"]:
    y = unit_rms(x * jax.nn.silu(gate.astype(wide(x.dtype))), eps, groups)
    return (y * scale.astype(y.dtype)).astype(x.dtype)
