"""How a small feed-forward network is described to the kernels."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Float, Int

from jaxmoe.kernels.common import contract

# The `checkpoint_name` of grouped products, which JAX's matmul policies cannot recognise.
MATMUL_OUTPUT = "grouped_matmul"


class Affine(NamedTuple):
    """A weight and an optional bias, with or without a leading group axis."""

    weight: Float[Array, "*G K M"]
    bias: Float[Array, "*G M"] | None = None

    def __call__(self, x: Float[Array, "N K"]) -> Float[Array, "N M"]:
        y = contract(x, self.weight)
        return (y if self.bias is None else y + self.bias).astype(x.dtype)


class Routes(NamedTuple):
    """For each sorted row, the token it copies and its weight in that token's result.

    `rows` is the other direction, for a kernel that sums by gathering. Out of range means none.
    """

    token: Int[Array, " N"]
    weight: Float[Array, " N"]
    rows: Int[Array, "T K"] | None = None


# A layer is several maps of one input, such as gate and up. An activation joins their outputs,
# row by row, into the next layer's input. The last layer has one map.
Layers = tuple[tuple[Affine, ...], ...]
Activation = Callable[..., Array]
