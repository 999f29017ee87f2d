"""The transformer's RMSNorm."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxmoe.kernels.common import wide
from jaxmoe.models.config import TransformerConfig


class RMSNorm(nnx.RMSNorm):
    """The config's kind of RMSNorm, over `width` features, in `groups` that are normalised apart.

    A zero-centred one multiplies by `1 + scale`, summed in fp32 as half precision would round it.
    """

    def __init__(
        self, config: TransformerConfig, width: int, rngs: nnx.Rngs, groups: int = 1
    ) -> None:
        self.zero_centred, self.groups = config.zero_centred_norm, groups
        if self.zero_centred:  # it takes no key from `rngs`, and that decides what a seed draws
            zeros = nnx.initializers.zeros
            super().__init__(width, epsilon=config.norm_eps, scale_init=zeros, rngs=nnx.Rngs(0))
        else:
            super().__init__(width, epsilon=config.norm_eps, rngs=rngs)

    def __call__(self, x: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:  # type: ignore[override]
        if not self.zero_centred and self.groups == 1:
            return super().__call__(x)
        assert self.scale is not None
        y = unit_rms(x, self.epsilon, self.groups)
        return (y * (self.zero_centred + self.scale[...].astype(y.dtype))).astype(x.dtype)


def unit_rms(
    x: Float[Array, "*batch d"], epsilon: float, groups: int = 1
) -> Float[Array, "*batch d"]:
    """Divide each group of features by its root mean square, in at least float32."""
    if groups > 1:
        return unit_rms(x.reshape(*x.shape[:-1], groups, -1), epsilon).reshape(x.shape)
    x = x.astype(wide(x.dtype))
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def scaled(x: Float[Array, "*s"], scale: float) -> Float[Array, "*s"]:
    """Multiply in fp32, because half precision would round the factor and so bias every value."""
    return x if scale == 1 else (x.astype(jnp.float32) * scale).astype(x.dtype)
