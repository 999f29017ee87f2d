"""A step of `sample`, compiled for an H100: its traffic, and its waits for the host."""

import jax
import pytest
from flax import nnx

from benchmarks.decoding import account, compiled_step
from jaxmoe.layers import add_lora
from jaxmoe.models import Latent, Transformer, TransformerConfig
from jaxmoe.models.generation.sampling import Sampling
from jaxmoe.utils import hlo
from tests.h100.topology import h100_devices, h100_mesh

pytestmark = pytest.mark.h100


def test_a_step_of_qwen_reads_little_more_than_it_needs_and_waits_once():
    h100_devices(1)
    step = account(top_p=0.9)
    assert 1 < step.ratio <= 1.3 and step.waits == 1


def test_a_few_rows_widen_only_their_experts_beside_a_latent_cache():
    """In fp32 on an L40, the attention kernel has the widest blocks and the least room."""
    latent, sizes = Latent(512, 64, 128), {"d_model": 256, "d_hidden": 192, "num_experts": 64}
    config = TransformerConfig(num_layers=2, num_heads=16, head_dim=192, latent=latent, **sizes)

    def build():
        model = Transformer(config, rngs=nnx.Rngs(0))
        return add_lora(model, 4, quantize="nf4", rngs=nnx.Rngs(0))

    decode, _ = compiled_step(jax.eval_shape(build), h100_mesh(1, 1, "l40"), 2, Sampling())
    ops = [op for body in hlo.parse(decode).computations.values() for op in body]
    assert any(op.attribute("name") == "cached_attention" for op in ops)
    widened = [
        x for op in ops for x in op.arrays if x.dtype == "f32" and x.shape[-2:] == (256, 192)
    ]
    assert {x.size // (256 * 192) for x in widened} == {2 * 2}


def test_heads_of_512_decode_on_the_card_with_the_least_shared_memory():
    config = TransformerConfig(
        num_layers=1, num_heads=8, num_kv_heads=1, head_dim=512, num_experts=0
    )
    model = jax.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0)))
    assert compiled_step(model, h100_mesh(1, 1, "l40"), 2, Sampling())[0]
