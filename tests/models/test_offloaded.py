"""A transformer that is loaded into host memory: its weights, its losses and its moved experts."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxmoe
from jaxmoe.layers.host_arrays import is_on_host
from jaxmoe.layers.offload import is_offloaded, offload_base
from jaxmoe.layers.state import variables
from jaxmoe.mesh import total
from jaxmoe.models.inference import shard_for_inference
from jaxmoe.models.weights import abstract_model, assemble, weight_reader, weight_shapes
from tests.reference import assert_close

CONFIG = jaxmoe.TransformerConfig(
    vocab_size=32, d_model=20, num_layers=3, num_heads=2, d_hidden=10, num_experts=4
)
TOKENS = np.random.default_rng(0).integers(0, 32, (6, 9))
BATCH = {"tokens": TOKENS[:, :-1], "labels": TOKENS[:, 1:]}


@pytest.fixture(scope="module")
def weights():
    rng, shapes = np.random.default_rng(0), weight_shapes(abstract_model(CONFIG))
    return {key: rng.normal(0, 0.5, shape).astype(np.float32) for key, shape in shapes.items()}


def load(weights, mesh=None, offload=True):
    model = abstract_model(CONFIG)
    if offload:
        offload_base(model)
    return assemble(model, lambda key, rows: weights[key][rows], mesh, np.dtype(np.float32))


def loss(model, mesh=None, **options):
    def on_device(model, batch):
        found = jaxmoe.lm_loss(model, batch)
        return total(found.metrics["nll"] * found.weight)

    placed = shard_for_inference(model, mesh, **options)
    assert sum(map(is_on_host, placed.arrays)) == len(variables(model, is_offloaded))
    with jax.set_mesh(placed.mesh):
        return jax.jit(lambda m: m.on_devices(on_device, (m.rows,), P())(BATCH))(placed)


def test_the_stacks_are_loaded_into_host_memory_once(weights):
    model = load(weights, jaxmoe.make_mesh(data=2, expert=2))
    for path, param in variables(model, nnx.Param).items():
        value = param.get_value()
        assert is_on_host(value) == (path[0] == "stacks")
        if is_on_host(value):
            assert sum(shard.data.nbytes for shard in value.addressable_shards) == value.nbytes
    read = weight_reader(model)
    for key, expected in weights.items():
        np.testing.assert_array_equal(read(key), expected)


@pytest.mark.slow
def test_inference_fetches_and_gathers_a_block_at_a_time(weights):
    plain, mesh = load(weights, offload=False), jaxmoe.make_mesh(data=3, expert=2)
    expected = loss(plain)
    assert_close(loss(load(weights), mesh), expected)
    assert_close(loss(plain, mesh, sharded=True), expected)


@pytest.mark.slow
def test_packed_experts_move_and_resume_in_host_memory(tmp_path):
    def trainer(offload, **mesh):
        def build(rngs):
            model = jaxmoe.Transformer(CONFIG, rngs=rngs)
            return jaxmoe.add_lora(
                model, 2, targets="up", quantize="nf4", offload=offload, rngs=rngs
            )

        return jaxmoe.Trainer(build, jaxmoe.lm_loss, optax.sgd(1.0), mesh=jaxmoe.make_mesh(**mesh))

    ours, plain = trainer(True, data=3, expert=2), trainer(False, data=1)
    placement = ours.placement()
    slots = {path: [[2, 0, 3, 1], [1, 3, 0, 2], [3, 2, 1, 0]] for path in placement.movable}
    state = ours.rebalance(ours.init(), placement.from_json(slots))
    assert all(is_on_host(x) for name, x in state.base.items() if "experts" in name)
    ours.save(tmp_path, state, wait=True)
    expected = plain.evaluate(plain.restore(tmp_path, placed=False), BATCH)
    assert_close(ours.evaluate(state, BATCH)["loss"], expected["loss"])
