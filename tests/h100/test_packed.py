"""The memory and traffic of packed experts, in a step that is compiled for an H100."""

import optax
import pytest

import jaxmoe
from jaxmoe.experiments.config import build, load_config
from jaxmoe.utils import hlo
from tests.h100.topology import h100_mesh

pytestmark = pytest.mark.h100


def test_a_block_of_two_layers_widens_one_at_a_time_and_each_twice():
    sizes = {"d_model": 512, "d_hidden": 1024, "num_experts": 64}
    config = jaxmoe.TransformerConfig(num_layers=6, window=(64, None), **sizes)
    matrix, layer_bytes = 64 * 512 * 1024, 3 * 64 * 512 * 1024 * 2

    def model(rngs):
        return jaxmoe.add_lora(jaxmoe.Transformer(config, rngs=rngs), 1, quantize="nf4", rngs=rngs)

    mesh = h100_mesh(1, 1)
    trainer = jaxmoe.Trainer(model, jaxmoe.lm_loss, optax.sgd(1), mesh=mesh, precision="bf16")
    compiled = trainer.compile(build.batch_shapes(load_config(None, {"data.batch_size": 1})))
    assert layer_bytes < compiled.memory_analysis().temp_size_in_bytes < 1.2 * layer_bytes
    program = hlo.parse(compiled.as_text())
    ops = (op for body in program.computations.values() for op in body if op.opcode == "fusion")
    widened = [x for op in ops for x in op.arrays if (x.dtype, x.size) == ("bf16", matrix)]
    assert len(widened) == 2 * 2 * 3
