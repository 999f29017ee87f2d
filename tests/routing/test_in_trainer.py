"""Routers under the Trainer: microbatches, rematerialisation, half precision, router state."""

import math

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from jaxmoe import Gaussian, Loss, MoE, Stack, TopK, Trainer, make_mesh

A, B = np.log([0.9, 0.1]), np.log([0.1, 0.9])
slow = pytest.mark.slow


class Block(nnx.Module):
    """Routes by its input plus a trained offset, and hands the input on unchanged."""

    def __init__(self, router, experts, bias, rngs):
        self.moe = MoE(experts, 3, experts, router=router, router_bias=True, rngs=rngs)
        self.moe.gate[...] = np.eye(experts, dtype=np.float32)
        if bias is not None:
            self.moe.selection_bias[...] = np.float32(bias)

    def __call__(self, x, mask):
        return x, self.moe(x, mask)[1]


def balance_only(model, batch):
    _, stats = model(batch["x"], batch["mask"])
    return Loss(stats.balance_loss, weight=batch["mask"].sum(), stats=stats)


def make(router, mesh=(1, 1), *, experts=2, bias=None, depth=1, remat="full", **options):
    def model(rngs):
        return Stack(lambda rngs: Block(router, experts, bias, rngs), depth, remat=remat, rngs=rngs)

    trainer = Trainer(model, balance_only, optax.sgd(0), mesh=make_mesh(*mesh), **options)
    return trainer, trainer.init(0)


def batch(x, mask=None):
    x = np.float32(x)
    return {"x": x, "mask": np.ones(x.shape[:-1], bool) if mask is None else np.array(mask, bool)}


def selection_bias(trainer, state):
    return np.asarray(trainer.model(state).block.moe.selection_bias[...])[0]


@pytest.mark.parametrize(
    ("scope", "mesh", "microbatches", "loss"),
    [
        ("global", (1, 1), 2, 1.8),
        pytest.param("global", (2, 1), 1, 1.0, marks=slow),
        pytest.param("sequence", (1, 2), 1, 1.8, marks=slow),
    ],
)
def test_the_logged_balance_loss_is_the_optimised_one(scope, mesh, microbatches, loss):
    trainer, state = make(TopK(1, balance=scope), mesh, microbatches=microbatches)
    _, metrics = trainer.step(state, batch([[A, A], [B, B]]))
    assert_allclose([metrics["loss"], metrics["balance_loss"]], loss, rtol=1e-6)


@pytest.mark.parametrize(
    ("mesh", "remat", "zero"), [((2, 2), "full", 3), pytest.param((1, 1), "none", 0, marks=slow)]
)
def test_the_balance_loss_trains_the_router(mesh, remat, zero):
    trainer, state = make(TopK(1), mesh, remat=remat, zero=zero)
    loss, grads = trainer.gradients(state, batch([[[math.log(3), 0]]] * 4, [[0], [1], [0], [0]]))
    assert_allclose([loss, *grads.block.moe.gate_bias[...][0]], [1.5, 0.375, -0.375], rtol=1e-6)


@slow
def test_ties_go_to_the_lowest_index_in_the_recomputation_too():
    trainer, state = make(TopK(2), (2, 2), experts=8)
    _, grads = trainer.gradients(state, batch(np.zeros((4, 1, 8))))
    assert_allclose(grads.block.moe.gate_bias[...][0], [3 / 8] * 2 + [-1 / 8] * 6, rtol=1e-6)


def test_the_bias_follows_the_whole_steps_real_tokens_and_stays_fp32():
    router = TopK(1, "sigmoid", bias_rate=0.001)
    trainer, state = make(router, (1, 2), bias=[0.5, 0.5], precision="bf16", microbatches=2)
    # Expert 1 leads on one device, in one microbatch, and overall if padding counts.
    x = np.repeat([[A], [B], [B], [B]], 257, axis=1)
    state, metrics = trainer.step(state, batch(x, np.arange(257) < [[257], [2], [0], [99]]))
    assert metrics.stats.load.tolist() == [257, 101]
    assert_allclose(selection_bias(trainer, state), [0.499, 0.501], rtol=1e-6)


@slow
def test_a_fixed_bias_keeps_differences_that_bf16_would_lose():
    trainer, state = make(TopK(1, "sigmoid", bias_rate=0.0), bias=[7.0, 7.01], precision="bf16")
    state, metrics = trainer.step(state, batch(np.zeros((1, 3, 2))))
    assert metrics.stats.load.tolist() == [0, 3]
    assert_array_equal(selection_bias(trainer, state), np.float32([7.0, 7.01]))


@slow
def test_noise_differs_by_row_layer_and_step_but_not_by_layout():
    def loads(mesh, **options):
        trainer, state = make(TopK(1, noise=Gaussian(1.0)), mesh, experts=4, depth=2, **options)
        experts = trainer.model(state).block.moe.experts.w_up[...]
        found = []
        for row in (0, 0, 3, 6):  # of 8 copies of one sequence, only this one counts
            mask = np.repeat(np.arange(8)[:, None] == row, 400, axis=1)
            state = trainer.init(0) if row else state
            state, metrics = trainer.step(state, batch(np.zeros((8, 400, 4)), mask))
            found += [tuple(layer.load.tolist()) for layer in metrics.stats.layers]
        return found, jax.device_get(experts)

    alone, experts = loads((1, 1))
    assert len(set(alone)) == 8
    assert len({expert.tobytes() for block in experts for expert in block}) == 8
    spread, spread_experts = loads((2, 2), zero=3, microbatches=2)
    assert spread == alone
    assert_array_equal(spread_experts, experts)
