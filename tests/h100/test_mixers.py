"""Mixers and tables of n-grams at their released sizes, compiled for H100."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.random_model import MODELS
from jaxmoe.layers import Fp32Param
from jaxmoe.layers.state import variables
from jaxmoe.models import DeltaNet, TransformerConfig, read_config
from jaxmoe.models.attention import GroupedQueryAttention
from jaxmoe.models.delta_net import GatedDeltaNet
from jaxmoe.models.layout import TokenLayout
from jaxmoe.models.mamba import Mamba2
from jaxmoe.models.ngrams import NGramTable
from jaxmoe.utils import hlo
from jaxmoe.workarounds.host_memory import in_host_memory
from tests.h100.topology import h100_mesh

pytestmark = pytest.mark.h100


def on_card(shape, dtype, place=lambda sharding: sharding):
    sharding = NamedSharding(h100_mesh(1, 1), PartitionSpec())
    return jax.ShapeDtypeStruct(shape, dtype, sharding=place(sharding))


def gradient_of(make, config, length):
    """Compile a mixer's forward and backward pass, for one packed row in bf16."""
    mixer = nnx.eval_shape(lambda: make(config, rngs=nnx.Rngs(0)))
    for weight in variables(mixer).values():
        dtype = jnp.float32 if isinstance(weight, Fp32Param) else jnp.bfloat16
        weight.set_value(on_card(weight.shape, dtype))

    def loss(mixer, x, segments):
        angles = config.rope.angles(jnp.arange(length)[None], config.rope_dim)
        y = mixer(x, TokenLayout(angles, angles, None, segments))
        return jnp.square(y.astype(jnp.float32)).sum()

    inputs = on_card((1, length, config.d_model), jnp.bfloat16), on_card((1, length), jnp.int32)
    with jax.set_mesh(h100_mesh(1, 1)):
        return jax.jit(jax.grad(loss, (0, 1))).lower(mixer, *inputs).compile()


@pytest.mark.parametrize(("mixer", "times"), [(GatedDeltaNet, 6), (Mamba2, 8)])
def test_a_long_packed_row_needs_a_few_times_the_memory_of_its_projections(mixer, times):
    sizes, length = DeltaNet(16, 32, 128, 128), 32768
    config = TransformerConfig(d_model=2048, linear_attention=True, delta_net=sizes)
    outputs = sizes.channels + sizes.value_heads * sizes.value_dim
    if mixer is Mamba2:
        config = read_config(MODELS / "nemotron-3-nano.json")
        outputs = config.mamba.channels + config.mamba.width
    needed = gradient_of(mixer, config, length).memory_analysis().temp_size_in_bytes
    print(f"{needed / 1e9:.1f} GB")
    assert needed < times * 2 * length * outputs


def test_sparse_attention_holds_no_sequence_by_sequence_array():
    def make(config, rngs):
        return GroupedQueryAttention(config, None, rngs=rngs)

    # With these few heads, no array that is linear in the length comes near the limit.
    config = dataclasses.replace(read_config(MODELS / "qwen3.8-flash-next.json"), num_heads=4)
    program = hlo.parse(gradient_of(make, config, 16384).as_text())
    sizes = [x.size for body in program.computations.values() for op in body for x in op.arrays]
    assert max(sizes) < 16384**2 // config.indexer.block


def test_an_offloaded_table_sends_only_the_rows_that_are_read():
    config = read_config(MODELS / "qwen3.8-flash-next.json")
    table = nnx.eval_shape(lambda: NGramTable(config, 0, nnx.Rngs(0)))
    table.table.set_value(on_card(table.table.shape, jnp.bfloat16, in_host_memory))
    compiled = jax.jit(NGramTable.__call__).lower(table, on_card((1, 4096, 3), jnp.int32)).compile()
    memory = compiled.memory_analysis()
    assert memory.host_argument_size_in_bytes > 100e9
    assert memory.temp_size_in_bytes + memory.host_temp_size_in_bytes < 100e6
