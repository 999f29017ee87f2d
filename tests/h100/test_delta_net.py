"""A Gated DeltaNet layer of Qwen3-Next's size, compiled for H100."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxmoe.layers import Fp32Param
from jaxmoe.layers.state import variables
from jaxmoe.models import DeltaNet, TransformerConfig
from jaxmoe.models.delta_net import GatedDeltaNet
from tests.h100.topology import h100_mesh

pytestmark = pytest.mark.h100


def test_a_long_packed_row_needs_a_few_times_the_memory_of_its_projections():
    sharding = NamedSharding(h100_mesh(1, 1), PartitionSpec())
    sizes, length, width = DeltaNet(16, 32, 128, 128), 32768, 2048
    config = TransformerConfig(d_model=width, linear_attention=True, delta_net=sizes)
    layer = nnx.eval_shape(lambda: GatedDeltaNet(config, rngs=nnx.Rngs(0)))
    for weight in variables(layer).values():
        dtype = jnp.float32 if isinstance(weight, Fp32Param) else jnp.bfloat16
        weight.set_value(jax.ShapeDtypeStruct(weight.shape, dtype, sharding=sharding))
    x = jax.ShapeDtypeStruct((1, length, width), jnp.bfloat16, sharding=sharding)
    segments = jax.ShapeDtypeStruct((1, length), jnp.int32, sharding=sharding)

    def loss(layer, x, segments):
        return jnp.square(layer(x, None, segments).astype(jnp.float32)).sum()

    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(layer, x, segments).compile()
    needed = compiled.memory_analysis().temp_size_in_bytes
    print(f"{needed / 1e9:.1f} GB")
    projected = 2 * length * (sizes.channels + sizes.value_heads * sizes.value_dim)
    assert needed < 6 * projected
