"""Gated DeltaNet: linear attention whose recurrent state is one matrix for each head."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmoe.errors import UsageError
from jaxmoe.kernels import gated_delta_rule
from jaxmoe.kernels.common import wide
from jaxmoe.layers import Linear
from jaxmoe.mesh import context_size
from jaxmoe.models.cache import RecurrentCache
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.layout import TokenLayout
from jaxmoe.models.norm import unit_rms
from jaxmoe.models.recurrent import Channels, Recurrent, Values, Weights


class GatedDeltaNet(Recurrent):
    """A mixer of linear attention by the gated delta rule (see `DeltaNet`)."""

    rule = staticmethod(gated_delta_rule)

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        assert config.delta_net is not None
        self.sizes = sizes = config.delta_net
        self.epsilon = config.norm_eps
        heads, width = sizes.value_heads, sizes.value_heads * sizes.value_dim
        linear = partial(Linear, use_bias=False, rngs=rngs)
        from_model = partial(linear, config.d_model)
        if sizes.fused:  # `z` is the output's gate
            self.qkvz, self.beta_step = from_model(sizes.channels + width), from_model(2 * heads)
        else:
            self.qkv, self.z = from_model(sizes.channels), from_model(width)
            self.beta, self.step = from_model(heads), from_model(heads)
        self.output = linear(width, config.d_model)
        super().__init__(heads, sizes.key_dim, sizes.channels, sizes.conv_size, rngs)
        self.scale = nnx.Param(jnp.ones(sizes.value_dim), role="norm")

    def __call__(
        self,
        x: Float[Array, "batch seq d"],
        layout: TokenLayout,
        cache: RecurrentCache | None = None,
    ) -> Float[Array, "batch seq d"]:
        if self.sizes.key_heads % context_size():
            raise UsageError(
                f"Linear attention's {self.sizes.key_heads} key heads cannot be split over "
                f"context={context_size()}. Use a context that divides delta_net.key_heads."
            )
        qkv, gate, beta, step = self._project(x)
        beta, step = (t.reshape(*x.shape[:2], -1).astype(wide(t.dtype)) for t in (beta, step))
        step = jax.nn.softplus(step + self.step_bias[...])
        weights = Weights(self._by_key_head(self.taps[...]))
        values = self.mix(qkv, step, jax.nn.sigmoid(beta), weights, layout.segments, cache)
        gate = gate.reshape(values.shape)
        gated = _gated_norm(values, gate, self.scale[...], self.epsilon, self.sizes.gate)
        return self.output(gated.reshape(*x.shape[:2], -1))

    def _project(self, x: Float[Array, "batch seq d"]) -> tuple[Channels, Array, Array, Array]:
        """Compute the convolution's input, the output gate, and the logits of beta and the step."""
        sizes = self.sizes
        if not sizes.fused:
            return self._by_key_head(self.qkv(x)), self.z(x), self.beta(x), self.step(x)
        shape = (*x.shape[:2], sizes.key_heads, -1)
        channels = sizes.channels // sizes.key_heads
        qkv, gate = jnp.split(self.qkvz(x).reshape(shape), [channels], axis=-1)
        beta, step = jnp.split(self.beta_step(x).reshape(shape), 2, axis=-1)
        return qkv, gate, beta, step

    def _by_key_head(self, x: Float[Array, "*b all"]) -> Float[Array, "*b key_heads channels"]:
        """Regroup channels by key head, from all queries, then all keys, then all values."""
        heads, keys = self.sizes.key_heads, self.sizes.key_heads * self.sizes.key_dim
        parts = jnp.split(x, [keys, 2 * keys], axis=-1)
        return jnp.concatenate([part.reshape(*x.shape[:-1], heads, -1) for part in parts], axis=-1)


@partial(jax.checkpoint, static_argnums=(3, 4))
def _gated_norm(
    x: Values, gate: Values, scale: Float[Array, " value_dim"], eps: float, activation: str
) -> Values:
    y, activate = unit_rms(x, eps), getattr(jax.nn, activation)
    return (y * scale.astype(y.dtype) * activate(gate.astype(y.dtype))).astype(x.dtype)
