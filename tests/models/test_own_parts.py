"""The built-in transformer with the custom router and experts of examples/own_parts.py."""

import dataclasses
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmoe
from jaxmoe import TopK, Trainer, Transformer, TransformerConfig, UsageError
from jaxmoe.models.flops import flops_per_token
from jaxmoe.models.weights import abstract_model
from jaxmoe.testing import relative_error

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "own_parts.py")
MlpRouter, SquaredRelu = map(runpy.run_path(EXAMPLE).get, ("MlpRouter", "SquaredRelu"))
PLAIN = TransformerConfig(vocab_size=32, d_model=16, num_heads=2, d_hidden=12, num_experts=4)
CONFIG = dataclasses.replace(PLAIN, make_router=MlpRouter, make_experts=SquaredRelu)
TOKENS = np.random.default_rng(0).integers(32, size=(4, 9))
BATCH = {"tokens": TOKENS[:, :-1], "labels": TOKENS[:, 1:], "mask": TOKENS[:, :-1] > 3}


def trainer_on(*mesh, **options):
    def model(rngs):
        return Transformer(CONFIG, rngs=rngs)

    return Trainer(model, jaxmoe.lm_loss, optax.sgd(0.1), mesh=jaxmoe.make_mesh(*mesh), **options)


def moe_of(tree):
    return tree["stacks"][0]["block"]["layers"][0]["moe"]


def test_gradients_on_a_mesh_are_those_of_one_device():
    trainer = trainer_on(2, 2, zero=3)
    state = trainer.init(0)
    loss, grads = trainer.gradients(state, BATCH)
    model = jax.device_get(trainer.model(state))
    reference = jax.jit(jax.value_and_grad(lambda model: jaxmoe.lm_loss(model, BATCH).value))
    expected_loss, expected = reference(model)

    assert relative_error(np.asarray(loss), expected_loss) < 1e-6
    pairs = zip(jax.tree.leaves(grads), jax.tree.leaves(nnx.state(expected)), strict=True)
    assert max(relative_error(np.asarray(ours), theirs) for ours, theirs in pairs) < 2e-5
    weight = model.stacks[0].block.layers[0].moe.router.up[...]
    assert weight.shape == (2, 16, 8) and not np.allclose(weight[0], weight[1])
    assert all(np.any(layer) for layer in np.asarray(moe_of(grads)["router"]["up"][...]))


@pytest.mark.slow
def test_a_trained_router_is_sharded_and_resumes_on_another_mesh(tmp_path):
    first, second = trainer_on(2, 2, zero=3), trainer_on(1, 2)
    state = first.init(0)
    name = "stacks/0/block/layers/0/moe/router/up"
    before = np.asarray(first.to_logical(state)["params"][name])
    state, _ = first.step(state, BATCH)
    trained = first.to_logical(state)["params"][name]
    assert trained.addressable_shards[0].data.size == trained.size // 4
    assert not np.array_equal(trained, before)
    first.save(tmp_path, state)
    first.wait()
    restored = second.restore(tmp_path)
    assert np.array_equal(second.to_logical(restored)["params"][name], trained)


@pytest.mark.slow
@pytest.mark.full
def test_the_example_learns():
    output = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=True)
    assert float(re.findall(r"loss (\S+)", output.stdout)[-1]) < 1  # from ln 256 = 5.5


def test_their_weights_have_roles():
    roles = moe_of(jaxmoe.roles(nnx.state(abstract_model(CONFIG), nnx.Param)))
    assert roles["router"]["up"] == jaxmoe.Role("router", (0,), None, (1,), (2,))
    assert roles["experts"]["up"] == jaxmoe.Role("projection", (0,), 1, (2,), (3,))


@pytest.mark.parametrize("part", [{"make_router": MlpRouter}, {"make_experts": SquaredRelu}])
def test_export_refuses_them_by_name(part, tmp_path):
    ((key, make),) = part.items()
    config = dataclasses.replace(PLAIN, **part)
    with pytest.raises(UsageError, match=f"{key}={make.__name__}"):
        jaxmoe.to_hf(abstract_model(config), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(UsageError, match="cannot be counted"):
        flops_per_token(config, 8)


def test_a_part_that_layers_would_share_is_refused():
    router = nnx.eval_shape(lambda: MlpRouter(16, 4, rngs=nnx.Rngs(0)))
    for options, message in [
        ({"router": router}, "Pass make_router"),
        ({"make_router": router}, "not an instance of MlpRouter"),
        ({"make_router": MlpRouter, "router": TopK(1)}, "only one"),
    ]:
        with pytest.raises(UsageError, match=message):
            TransformerConfig(**options)
