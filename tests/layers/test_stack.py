import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxmoe import (
    Dropout,
    Jitter,
    MoE,
    PerBlock,
    Stack,
    Stats,
    TopK,
    Trainer,
    UsageError,
    make_mesh,
)
from tests.reference import assert_close, pure

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


class Dense(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.calls = nnx.Variable(jnp.int32(0))

    def __call__(self, x, shift=0.0, *, gain=1.0):
        self.calls[...] += 1
        return jnp.tanh(self.linear(x) + shift) * gain, None


class Pair(nnx.Module):
    """Two layers that send every token to expert 0, of 2 and of 4."""

    def __init__(self, rngs):
        self.layers = nnx.List(MoE(4, 3, n, router=TopK(1), rngs=rngs) for n in (2, 4))
        for moe in self.layers:
            moe.gate[...] *= 0

    def __call__(self, x):
        return x, [moe(x)[1] for moe in self.layers]


@pytest.mark.parametrize("remat", ["full", "matmuls", "none"])
def test_a_stack_is_a_loop_over_distinct_blocks(remat):
    stack, shifts = Stack(Dense, 3, remat=remat, rngs=nnx.Rngs(0)), np.arange(3.0) / 3

    def loop(p, x=X):
        for kernel, bias, shift in zip(p["kernel"], p["bias"], shifts, strict=True):
            x = jnp.tanh(x @ kernel + bias + shift) * 2
        return x.sum()

    grads = nnx.jit(nnx.grad(lambda s: s(X, PerBlock(shifts), gain=2)[0].sum()))(stack)
    weights = pure(stack)["block"]["linear"]
    assert_close(nnx.to_pure_dict(grads), jax.jit(jax.grad(loop))(weights))
    assert not np.allclose(weights["kernel"][0], weights["kernel"][1])
    assert stack.block.calls[...].tolist() == [1, 1, 1]  # recomputing does not count


def test_each_policy_keeps_more_activations_than_the_last():
    class Wavy(Dense):
        def __call__(self, x):
            return jnp.sin(jnp.sin(jnp.sin(self.linear(x)))), None

    def kept(remat):
        stack = Stack(Wavy, 3, remat=remat, rngs=nnx.Rngs(0))
        graph, params, rest = nnx.split(stack, nnx.Param, ...)
        _, pull = jax.vjp(lambda p: nnx.merge(graph, p, rest, copy=True)(X)[0], params)
        return sum(leaf.shape == (3, *X.shape) for leaf in jax.tree.leaves(pull))

    assert kept("full") < kept("matmuls") < kept("none")


@pytest.mark.parametrize("name", ["attention_output", "router_choices"])
def test_only_recomputing_everything_drops_what_is_dear_to_compute(name):
    class Tagged(Dense):
        def __call__(self, x):
            return jnp.sin(checkpoint_name(jnp.sin(x[:, :1]), name)) * self.linear(x), None

    def kept(remat):
        stack = Stack(Tagged, 3, remat=remat, rngs=nnx.Rngs(0))
        graph, state = nnx.split(stack)
        pull = jax.eval_shape(
            lambda: jax.vjp(lambda x: nnx.merge(graph, state, copy=True)(x)[0], X)
        )
        return sum(leaf.shape == (3, len(X), 1) for leaf in jax.tree.leaves(pull))

    assert [kept(remat) for remat in ("everything", "full", "matmuls")] == [0, 1, 1]


def test_stats_stay_in_call_order_with_different_expert_counts():
    _, stats = nnx.jit(lambda s: s(X))(Stack(Pair, 2, rngs=nnx.Rngs(0)))
    assert [layer.load.tolist() for layer in stats.layers] == [[5, 0], [5, 0, 0, 0]] * 2
    assert [routes.shape for routes in stats.routes] == [(5, 1)] * 4
    assert len(sum([stats, stats]).layers) == 8
    with pytest.raises(UsageError, match=r"\[2, 4\] experts"):
        _ = stats.load


def test_no_moe_layers_means_no_loss():
    assert Stack(Dense, 2, rngs=nnx.Rngs(0))(X)[1].balance_loss == Stats().z_loss == 0


def test_a_block_must_return_a_pair():
    with pytest.raises(UsageError, match=r"must return \(x, stats\)"):
        Stack(lambda rngs: nnx.Linear(4, 4, rngs=rngs), 2, rngs=nnx.Rngs(0))(X)


def test_a_shared_module_is_not_untied_in_silence():
    shared = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    with pytest.raises(UsageError, match="made outside make_block"):
        Stack(lambda rngs: nnx.Sequential(shared), 2, rngs=nnx.Rngs(0))


def test_a_float32_weight_leaves_a_half_stream_half():
    assert Stack(Dense, 2, rngs=nnx.Rngs(0))(X.astype(jnp.bfloat16))[0].dtype == jnp.bfloat16


@pytest.mark.parametrize("shifts", [np.zeros(3), np.zeros(1), [0.0, 1.0]])
def test_a_per_block_argument_must_have_the_depth(shifts):
    with pytest.raises(UsageError, match="lead with the depth, 2"):
        Stack(Dense, 2, rngs=nnx.Rngs(0))(X, PerBlock(shifts))


class Borrower(nnx.Module):
    def __init__(self, rngs):
        self.gain = nnx.Param(jnp.ones(4))

    def __call__(self, x, moe, *, drop):
        y, stats = moe(x * self.gain)
        return x + drop(y), stats


class Sharing(nnx.Module):
    def __init__(self, rngs, stacked=True):
        self.moe = MoE(4, 3, 4, router=TopK(2, noise=Jitter(0.5), bias_rate=0.1), rngs=rngs)
        self.drop, self.stacked = Dropout(0.5, rngs=rngs), stacked
        self.stack = Stack(Borrower, 3, rngs=rngs)

    def __call__(self, x):
        if self.stacked:
            return self.stack(x, self.moe, drop=self.drop)[0].mean()
        for gain in self.stack.block.gain[...]:
            x += self.drop(self.moe(x * gain)[0])
        return x.mean()


def test_a_shared_module_takes_its_state_from_block_to_block():
    def step(stacked, **options):
        model = Sharing(nnx.Rngs(0), stacked)
        trainer = Trainer(model, lambda m, x: m(x), optax.sgd(1.0), **options)
        after = trainer.to_logical(trainer.step(trainer.init(), X[:4])[0])
        assert after["state"]["moe/selection_bias"].any()
        return after["params"], after["state"]

    assert_close(step(True, mesh=make_mesh(2, 2), zero=3), step(False, mesh=make_mesh()))


def test_a_shared_module_that_does_not_change_may_be_closed_over():
    model = Sharing(nnx.Rngs(0))
    model.eval()
    found = jax.jit(lambda x: model(x))(X)
    model.stacked = False
    assert_close(found, jax.jit(lambda x: model(x))(X))
