"""A few of the layouts that `benchmarks/check_plan.py` compares in full."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxmoe
from benchmarks.check_plan import LIMITS, compare, workload_of
from benchmarks.plan_cases import FITTED
from jaxmoe.experiments.workload import Workload
from jaxmoe.mesh import MeshShape, parse_mesh_shape
from tests.h100.topology import h100_devices


def assert_within_limits(workload, mesh, hardware):
    for name, (size, error) in compare(workload, mesh, hardware).items():
        assert abs(error) <= LIMITS[name], (name, size, error)


@pytest.mark.parametrize(
    ("hardware", "index"),
    [
        pytest.param("cpu", 2, marks=pytest.mark.slow),
        pytest.param("h100", 4, marks=pytest.mark.h100),
    ],
)
def test_a_transformer(hardware, index):
    if hardware == "h100":
        h100_devices(1)
    case = FITTED[hardware][index]
    assert_within_limits(workload_of(case, hardware), parse_mesh_shape(case.mesh), hardware)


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
    assert_within_limits(workload, MeshShape(*mesh), "cpu")
