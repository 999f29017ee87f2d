"""Offloaded weights stay in host memory, and change no result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmoe
from jaxmoe.distributed.devices import PINNED_LIMIT
from jaxmoe.layers import offload
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.host_arrays import is_on_host
from jaxmoe.layers.offload import check_host_memory, is_offloaded, offload_base
from jaxmoe.layers.state import variables
from jaxmoe.sharding.bucketing import Chunks
from tests.reference import assert_close, assert_identical

DEPTH, WIDTH, GIB = 5, 7, 2**30


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, bias_init=nnx.initializers.normal(1), rngs=rngs)
        self.dropout = jaxmoe.Dropout(0.2, rngs=rngs)

    def __call__(self, x, shared, factor):
        return x + factor * shared(jnp.tanh(self.dropout(self.linear(x)))), None


class Net(nnx.Module):
    """A stack with random state, a module that its blocks share, and an argument for each block."""

    def __init__(self, rngs, remat="full"):
        self.shared = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.stack = jaxmoe.Stack(Block, DEPTH, remat=remat, rngs=rngs)

    def __call__(self, x):
        factors = jaxmoe.PerBlock(jnp.linspace(0.5, 1, DEPTH))
        return self.stack(self.shared(x), self.shared, factors)[0]


def offloaded(model):
    model = nnx.clone(model)
    offload_base(model)
    return model


def adapted(base):
    model = jaxmoe.add_lora(base, 2, rngs=nnx.Rngs(1))
    for n, factor in enumerate(variables(model, is_adapter).values()):
        factor.set_value(jnp.asarray(np.random.default_rng(n).normal(0, 0.2, factor.shape)))
    return model


def trainer(model, mesh=None, **options):
    def loss(model, x):
        return jnp.square(model(x)).mean()

    mesh = jaxmoe.make_mesh(**mesh or {"data": 1})
    return jaxmoe.Trainer(model, loss, optax.sgd(0.1), mesh=mesh, microbatches=2, **options)


def points():
    return np.random.default_rng(0).normal(size=(24, WIDTH)).astype(np.float32)


def on_host(model):
    return {path for path, p in variables(model, nnx.Param).items() if is_on_host(p.get_value())}


@pytest.fixture(scope="module")
def model():
    return adapted(nnx.jit(lambda: Net(nnx.Rngs(0)))())


@pytest.fixture(scope="module")
def resident(model):
    """Return a trainer that does not offload, and its logical state before and after a step."""
    plain = trainer(model)
    state = plain.init()
    before = plain.to_logical(state)
    return plain, before, jax.device_get(plain.to_logical(plain.step(state, points())[0]))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("mesh", "zero"),
    [
        ({"data": 1}, 0),
        slow({"data": 3}, jaxmoe.Zero(1, overlap_param_gather=True, packing=Chunks())),
        slow({"data": 2}, jaxmoe.Zero(3, cache_bytes=1200)),
        slow({"data": 4, "pipeline": 2}, 3),
    ],
)
def test_a_run_resumes_offloaded_on_any_mesh_with_the_same_result(model, resident, mesh, zero):
    _, before, expected = resident
    ours = trainer(offloaded(model), mesh, zero=zero)
    state, _ = ours.step(ours.from_logical(before), points())
    found = ours.to_logical(state)
    assert_close(found["params"], expected["params"])
    assert_identical(found["base"], expected["base"])
    stacked = {("stack", "block", "linear", name) for name in ("kernel", "bias")}
    for handed in (ours.view(state), ours.model(state)):
        assert on_host(handed) == stacked
        assert_identical(nnx.state(handed, is_offloaded), nnx.state(offloaded(model), is_offloaded))


def test_a_trainer_shares_the_host_arrays_or_fetches_them(model, resident):
    given, (plain, before, _) = offloaded(model), resident
    name, kernel = "stack/block/linear/kernel", given.stack.block.linear.kernel.get_value()
    held = trainer(given).init().base[name]
    assert held.unsafe_buffer_pointer() == kernel.unsafe_buffer_pointer()
    assert not is_on_host(plain.from_logical(before, weights=given).base[name])


def test_the_backward_pass_keeps_no_fetched_block_without_recomputation():
    model = offloaded(nnx.eval_shape(lambda: adapted(Net(nnx.Rngs(0), remat="none"))))
    text = trainer(model).lower(points()).as_text()
    stack = f"tensor<{DEPTH}x{WIDTH}x{WIDTH}xf32>"
    made = [line for line in text.splitlines() if line.endswith(f"-> {stack}")]
    assert stack in text
    assert not made


def test_what_cannot_be_offloaded_or_trained_is_refused(model):
    with pytest.raises(jaxmoe.UsageError, match="Linear has none with parameters"):
        offload_base(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(jaxmoe.UsageError, match="Offloaded weights are frozen"):
        nnx.jit(nnx.grad(lambda m: m(points()).sum()))(offloaded(model))


def test_a_base_that_the_host_cannot_hold_is_refused(model, monkeypatch):
    monkeypatch.setattr(offload, "host_memory", lambda: 1000)
    with pytest.raises(
        jaxmoe.UsageError, match=r"takes 1\.\d+ kB of host memory, but this machine"
    ):
        offloaded(model)

    monkeypatch.setattr(offload, "host_memory", lambda: 100 * GIB)
    monkeypatch.delenv(PINNED_LIMIT, raising=False)
    check_host_memory(56 * GIB, devices=1, pinned=True)
    check_host_memory(70 * GIB, devices=1, pinned=False)
    with pytest.raises(jaxmoe.UsageError, match=f"may pin only .* Set {PINNED_LIMIT}=71"):
        check_host_memory(70 * GIB, devices=1, pinned=True)
    with pytest.raises(jaxmoe.UsageError, match=f"round up .* Set {PINNED_LIMIT}=41"):
        check_host_memory(40 * GIB, devices=2, pinned=True)
    monkeypatch.setenv(PINNED_LIMIT, "41")
    check_host_memory(40 * GIB, devices=2, pinned=True)


@pytest.mark.parametrize(("quantize", "donate"), [(None, True), ("nf4", False)])
def test_adapters_are_merged_in_host_memory(quantize, donate):
    def build():
        stack = jaxmoe.Stack(
            lambda rngs: jaxmoe.FeedForward(4, 6, 2, rngs=rngs), 3, rngs=nnx.Rngs(0)
        )
        model = jaxmoe.add_lora(stack, 2, targets="up", quantize=quantize, rngs=nnx.Rngs(1))
        model.block.w_up_lora.b.set_value(jnp.ones_like(model.block.w_up_lora.b[...]))
        return model

    model = nnx.jit(build)()
    expected = jax.device_get(nnx.state(jaxmoe.merge_lora(model)))
    merged = jaxmoe.merge_lora(offloaded(model), donate=donate)
    assert on_host(merged) == set(variables(merged, nnx.Param))
    assert_close(nnx.state(merged), expected)
