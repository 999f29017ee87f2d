"""The dense projection."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxmoe.kernels.common import wide
from jaxmoe.kernels.device import compute_capability
from jaxmoe.kernels.split_product import split_product
from jaxmoe.layers.adapter import Adapter, adapter_of
from jaxmoe.layers.packed import read
from jaxmoe.layers.params import Kind

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class Linear(nnx.Linear):
    """`x @ kernel + bias`, with gradients that are summed in float32 under half precision.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        use_bias: Whether there is a bias. It starts at zero.
        role: The kernel's kind of `Role`.
        kernel_init: Draws the kernel.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxmoe
        >>> jaxmoe.Linear(8, 3, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 8))).shape
        (2, 5, 3)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        role: Kind = "projection",
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            use_bias=use_bias,
            kernel_init=kernel_init,
            kernel_metadata={"role": role},
            bias_metadata={"role": "bias"},
            rngs=rngs,
        )

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:  # type: ignore[override]
        y = project(x, read(self, "kernel"), None if self.bias is None else self.bias[...])
        return with_adapter(y, x, adapter_of(self, "kernel"))


def project(
    x: Float[Array, "*batch inputs"],
    weight: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"] | None = None,
) -> Float[Array, "*batch outputs"]:
    """Compute `x @ weight + bias` as `Linear` does, for layers that store their own weights."""
    # As one matrix: over two batch axes, XLA:CPU 0.11.2 sums the weight's gradient in bf16.
    y = (x.reshape(-1, x.shape[-1]) @ weight).reshape(*x.shape[:-1], -1)
    if bias is None:
        return y
    # Widened, so that the bias's gradient is summed over the rows in float32.
    return (y + bias.astype(wide(y.dtype))).astype(y.dtype)


def with_adapter(
    y: Float[Array, "*batch outputs"], x: Float[Array, "*batch inputs"], adapter: Adapter | None
) -> Float[Array, "*batch outputs"]:
    """Add the LoRA `adapter`'s output for `x`, if there is one, to `x`'s projection `y`."""
    if adapter is None:
        return y
    update = adapter.update(y.dtype)
    # Widened first, as half precision would round the scale.
    low_rank = project(project(x, update.a), update.b).astype(wide(y.dtype))
    return (y + update.scale * low_rank).astype(y.dtype)


def project_in_fp32(
    x: Float[Array, "T D"], weight: nnx.Param, bias: nnx.Param | None = None
) -> Float[Array, "T N"]:
    """Project `x` for a gate, in at least float32, since rounding would change the routes."""
    dtype = wide(x.dtype)
    if x.dtype == jnp.bfloat16 and compute_capability() >= 8:
        y = split_product(x, weight[...].astype(dtype))
    else:  # HIGHEST keeps GPUs from rounding the inputs to TF32
        y = jnp.dot(x.astype(dtype), weight[...].astype(dtype), precision=lax.Precision.HIGHEST)
    return y if bias is None else y + bias[...]
