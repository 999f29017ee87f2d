"""A pipelined step with the GPU kernels, compiled for H100s without a GPU."""

import jax
import optax
import pytest

from benchmarks.fits import ring_traffic
from jaxmoe import TopK, Trainer, Transformer, TransformerConfig, lm_loss, make_mesh
from jaxmoe.mesh import MeshShape
from jaxmoe.utils import hlo
from jaxmoe.utils.collectives import collectives
from tests.h100.topology import h100_devices

pytestmark = pytest.mark.h100


@pytest.mark.full
def test_a_stage_gathers_only_its_own_blocks_and_attends_once():
    config = TransformerConfig(
        d_model=512, num_layers=10, num_heads=4, num_experts=16, d_hidden=1024, router=TopK(2)
    )
    mesh, length = make_mesh(8, 4, pipeline=4, devices=h100_devices(32)), 1024
    trainer = Trainer(
        lambda rngs: Transformer(config, rngs=rngs),
        lm_loss,
        optax.sgd(0.1),
        mesh=mesh,
        zero=3,
        precision="bf16",
        microbatches=4,
    )
    tokens = jax.ShapeDtypeStruct((32, length), "int32")
    text = trainer.compile({"tokens": tokens, "labels": tokens}).as_text()

    ops = [op for ops in hlo.parse(text).computations.values() for op in ops]
    kernels = [op.attribute("name") for op in ops if "triton" in op.attribute("custom_call_target")]
    assert any("grouped" in name for name in kernels)
    assert sum("attention_forward" in name for name in kernels) == 1  # not recomputed

    weights, passed = ring_traffic(collectives(text), MeshShape.of(mesh), config.num_layers)
    assert passed == {2 * length * config.d_model}
    # 3 of the 10 blocks: in bf16 for each pass, and their gradients in fp32.
    block = 4 * config.d_model**2 + 4 * 3 * config.d_model * config.d_hidden
    assert weights == pytest.approx(3 * (2 + 2 + 4) * block, rel=0.13)
