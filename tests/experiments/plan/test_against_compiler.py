"""A few of the layouts that `scripts/check_plan.py` compares in full."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxmoe
from benchmarks.check_plan import LAYOUTS, LIMITS, compare, workload_of
from jaxmoe.experiments.workload import Workload
from jaxmoe.utils.units import parse_mesh


def assert_within_limits(workload, mesh, hardware):
    for name, (size, error) in compare(workload, mesh, hardware).items():
        assert abs(error) <= LIMITS[name], (name, size, error)


@pytest.mark.parametrize(
    ("hardware", "index"),
    [
        pytest.param("cpu", 6, marks=pytest.mark.slow),
        pytest.param("h100", 6, marks=pytest.mark.h100),
    ],
)
def test_a_transformer(hardware, index):
    layout = LAYOUTS[hardware][index]
    assert_within_limits(workload_of(layout), parse_mesh(layout.mesh), hardware)


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "zero", "microbatches"), [((2, 4), 1, 1), ((4, 2), 2, 2)])
def test_ones_own_model(mesh, zero, microbatches):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(1000, 128, rngs=rngs)
            self.moe = jaxmoe.MoE(128, 256, 8, rngs=rngs)

    def loss_fn(model, batch):
        x = model.embed(batch)
        logits = model.embed.attend(x + model.moe(x)[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch).mean()

    batch = jax.ShapeDtypeStruct((32, 256), jnp.int32)
    workload = Workload(Model, loss_fn, optax.adam(1), batch, zero=zero, microbatches=microbatches)
    assert_within_limits(workload, mesh, "cpu")
