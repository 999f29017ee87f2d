"""A matrix product that XLA:CPU computes faster in another form."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmoe.kernels.common import contract
from jaxmoe.kernels.device import device_kind

_FEW_ROWS = 32


def times_transposed(
    x: Float[Array, "batch seq d"], table: Float[Array, "vocab d"]
) -> Float[Array, "batch seq vocab"]:
    """Compute `x @ table.T` in float32.

    XLA:CPU repacks a transposed right operand, which takes longer than a decoding step's few rows
    take to multiply. So for those the table goes on the left. Seen on JAX 0.10.2.
    """
    if x.shape[1] == 1 and 1 < len(x) <= _FEW_ROWS and device_kind() == "cpu":
        columns = contract(table, lax.optimization_barrier(x[:, 0].T))
        return lax.optimization_barrier(columns).T[:, None].astype(jnp.float32)
    return jnp.matmul(x, table.T, preferred_element_type=jnp.float32)
