"""Bring your own expert network, and run it under a mesh in your own `jit` and `grad`."""

import jax
import jax.numpy as jnp
from flax import nnx

import jaxmoe

jax.config.update("jax_num_cpu_devices", 8)


class SquaredRelu(nnx.Module):
    def __init__(self, experts, width, hidden, rngs):
        self.up = jaxmoe.ExpertParam(rngs.normal((experts, width, hidden)) / width**0.5)
        self.down = jaxmoe.ExpertParam(rngs.normal((experts, hidden, width)) / hidden**0.5)

    def __call__(self, rows, sizes):
        # `rows` are sorted by expert, `sizes[e]` for each of this device's experts.
        hidden = jnp.square(nnx.relu(jaxmoe.grouped_matmul(rows, self.up[...], sizes)))
        return jaxmoe.grouped_matmul(hidden, self.down[...], sizes)


@nnx.jit
def gradient(moe, x):
    return nnx.grad(lambda moe: jnp.square(moe(x)[0]).mean())(moe)["experts"]["up"][...]


rngs = nnx.Rngs(0)
moe = jaxmoe.MoE(16, 32, num_experts=8, experts=SquaredRelu(8, 16, 32, rngs), rngs=rngs)
x = rngs.normal((8, 20, 16))

alone = jax.device_get(gradient(moe, x))
with jax.set_mesh(jaxmoe.make_mesh(data=2, expert=4)):
    spread = jax.device_get(gradient(moe, x))
print(f"relative difference {abs(spread - alone).max() / abs(alone).max():.1e}")
