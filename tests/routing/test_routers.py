"""Routers called by themselves, on cases small enough to work out on paper."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxmoe.errors import UsageError
from jaxmoe.routing import Capacity, Context, Gaussian, Jitter, Sinkhorn, TopK, update_bias

A, B = np.log([0.9, 0.1]), np.log([0.1, 0.9])


def route(router, logits, bias=None, mask=None, **context):
    def call(logits, bias, mask):
        return router(logits, bias, context=Context(key=jax.random.key(7), mask=mask, **context))

    arrays = [x if x is None else np.asarray(x) for x in (bias, mask)]
    return jax.device_get(jax.jit(call)(np.float32(logits), *arrays))


def logit(scores):
    return np.log(np.divide(scores, np.subtract(1, scores)))


def random_logits(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(("renormalize", "weights"), [(False, [0.4, 0.3]), (None, [4 / 7, 3 / 7])])
def test_renormalising(renormalize, weights):
    routing = route(TopK(2, renormalize=renormalize), np.log([[4, 3, 2, 1]]))
    assert_allclose(routing.weights, [weights], rtol=1e-6)


def test_the_bias_steers_the_choice_but_not_the_weights():
    router = TopK(2, "sigmoid", scale=2.5, groups=1, top_groups=1)
    routing = route(router, logit([[0.8, 0.6, 0.4, 0.2]]), [0, 0, 0.3, 0])
    assert routing.experts.tolist() == [[0, 2]]
    assert_allclose(routing.weights, [[5 / 3, 5 / 6]], rtol=1e-6)


def test_a_bias_on_softmax_adds_to_the_probabilities():
    routing = route(TopK(2), np.log([[4, 3, 2, 1]]), [0, 0, 0.15, 0])
    assert routing.experts.tolist() == [[0, 2]]
    assert_allclose(routing.weights, [[2 / 3, 1 / 3]], rtol=1e-6)


@pytest.mark.parametrize(("group_top", "experts"), [(None, [2, 3]), (1, [0, 1])])
def test_groups_rank_by_their_best_scores_even_when_all_are_negative(group_top, experts):
    router = TopK(2, "sigmoid", groups=2, top_groups=1, group_top=group_top)
    assert route(router, logit([[0.9, 0.1, 0.6, 0.5]]), [-1.0] * 4).experts.tolist() == [experts]


@pytest.mark.parametrize("router", [TopK(2), TopK(2, groups=4, top_groups=2), Sinkhorn(2)], ids=str)
def test_ties_go_to_the_lowest_index(router):
    assert route(router, np.zeros((3, 8))).experts.tolist() == [[0, 1]] * 3


def test_top_1_trains_the_router_unless_renormalised():
    def output(logits):
        return TopK(1)(logits).weights.sum()

    value, grad = jax.jit(jax.value_and_grad(output))(np.float32([[math.log(3), 0]]))
    assert_allclose([value, *grad[0]], [0.75, 0.1875, -0.1875], rtol=1e-6)
    with pytest.warns(UserWarning, match="cannot train the router") as caught:
        TopK(1, renormalize=True)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(("scope", "loss"), [("global", 1.0), ("device", 1.0), ("sequence", 1.8)])
def test_balance_scopes_on_one_device(scope, loss):
    logits, mask = [A, A, B, B, A, A], [True] * 4 + [False] * 2
    routing = route(TopK(1, balance=scope), logits, mask=mask, sequence_length=2)
    assert_allclose(routing.balance_loss, loss, rtol=1e-6)


@pytest.mark.parametrize(
    "router",
    [
        TopK(2, capacity=Capacity(0.1, 3, "colossalai"), balance="sequence"),
        TopK(2, "sigmoid", groups=2, top_groups=1, capacity=Capacity(0.1, 3, drop="probs")),
        Sinkhorn(2, Capacity(0.1, 3)),
    ],
    ids=["colossalai", "deepseek", "sinkhorn"],
)
def test_padding_is_as_if_absent_even_when_it_is_nan(router):
    def objective(logits, mask):
        routing = router(logits, context=Context(mask=mask))
        return (routing.weights**2).sum() + routing.balance_loss + routing.z_loss, routing

    run = jax.jit(jax.grad(objective, has_aux=True))
    mask = np.arange(15) % 3 > 0
    logits = np.where(mask[:, None], random_logits(15, 4), np.nan)
    (grad, padded), (plain_grad, plain) = run(logits, mask), run(logits[mask], None)
    assert not plain.kept.all()
    assert_array_equal(np.asarray(padded.kept)[mask], plain.kept)
    assert_allclose(np.asarray(padded.weights)[mask], plain.weights, rtol=1e-6)
    assert_allclose([padded.balance_loss, padded.z_loss], [plain.balance_loss, plain.z_loss], 1e-6)
    assert_allclose(np.asarray(grad)[mask], plain_grad, atol=1e-6)
    for array in (grad, padded.weights, padded.kept):
        assert not np.asarray(array)[~mask].any()

    grad, empty = run(logits, np.zeros(15, bool))
    assert empty.balance_loss == empty.z_loss == 0
    assert not np.any(np.asarray(grad))


@pytest.mark.parametrize("router", [TopK(2), TopK(2, "sigmoid"), Sinkhorn(2)], ids=str)
def test_extreme_logits_give_finite_gradients(router):
    def objective(logits):
        routing = router(logits)
        return (routing.weights**2).sum() + routing.balance_loss, routing.experts

    logits = np.float32([[-200, -300, -250], [500, 400, 450], [0, 300, -300]])
    grad, experts = jax.jit(jax.grad(objective, has_aux=True))(logits)
    assert np.isfinite(grad).all()
    assert np.sort(experts).tolist() == [[0, 2], [0, 2], [0, 1]]


def test_half_precision_logits_are_routed_in_fp32():
    logits = random_logits(300, 4).astype(jnp.bfloat16)
    half, full = jax.jit(TopK(2))(logits), jax.jit(TopK(2))(logits.astype(np.float32))
    assert half.weights.dtype == np.float32
    jax.tree.map(assert_array_equal, half, full)


def test_sinkhorn_balances_in_training_only():
    logits = 2 * random_logits(400, 4) + [6, 0, 0, 0]
    trained = np.bincount(route(Sinkhorn(1), logits).experts[:, 0])
    cut_short = np.bincount(route(Sinkhorn(1, max_iterations=1), logits).experts[:, 0])
    loose = np.bincount(route(Sinkhorn(1, tolerance=1e3), logits).experts[:, 0])
    assert np.abs(trained - 100).max() < 15 < np.abs(cut_short - 100).max()
    assert_array_equal(loose, cut_short)
    assert_array_equal(route(Sinkhorn(1), logits, training=False).experts[:, 0], logits.argmax(1))


@pytest.mark.parametrize(
    ("noise", "std"),
    [(Jitter(0.3), 0.3 * 2 / math.sqrt(3)), (Gaussian(), 1 / 16), (Gaussian(0.5), 0.5)],
    ids=str,
)
def test_noise_has_its_stated_size_and_stops_in_evaluation(noise, std):
    router, logits = TopK(4, "sigmoid", False, noise=noise), np.full((2000, 4), 2.0)
    noisy = logit(route(router, logits).weights)
    assert_allclose([noisy.mean(), noisy.std()], [2, std], rtol=0.03)
    assert_allclose(logit(route(router, logits, training=False).weights), 2, rtol=1e-5)


def test_input_jitter_leaves_the_logits_alone_and_logit_jitter_the_input():
    x, context = random_logits(50, 4), Context(key=jax.random.key(0))
    on_input, on_logits = TopK(2, noise=Jitter(0.25, "input")), TopK(2, noise=Jitter(0.25))
    ratio = jax.jit(lambda x: on_input.perturb_input(x, context))(x) / x
    assert 0.75 <= ratio.min() < 0.8 and 1.2 < ratio.max() <= 1.25
    assert on_logits.perturb_input(x, context) is x
    assert_array_equal(route(on_input, x).weights, route(TopK(2), x).weights)


def test_the_bias_update_is_fp32_and_exact_for_large_loads():
    new = update_bias(jnp.full(2, 0.5, jnp.bfloat16), np.int32([2**29, 2**29 + 1]), 0.001)
    assert_allclose(new, [0.501, 0.499], rtol=1e-6)
    assert update_bias(np.zeros((2, 2)), [[3, 1], [5, 5]], 1.0).tolist() == [[-1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TopK(0), "k must be a whole number"),
        (lambda: Sinkhorn(1.5), "k must be a whole number"),
        (lambda: TopK(2, "relu"), "'softmax' or 'sigmoid'"),
        (lambda: TopK(2, scale=math.nan), "scale"),
        (lambda: TopK(2, balance="batch"), "'global', 'device' or 'sequence'"),
        (lambda: TopK(2, bias_rate=-0.1), "bias_rate"),
        (lambda: TopK(2, capacity=1.25), r"Capacity\(factor\)"),
        (lambda: TopK(2, noise="jitter"), "Jitter"),
        (lambda: TopK(2, groups=4), "both groups and top_groups"),
        (lambda: TopK(2, group_top=2), "both groups and top_groups"),
        (lambda: TopK(2, groups=2, top_groups=3), "at most 2"),
        (lambda: TopK(5).check(4), "k=5 of 4 experts"),
        (lambda: TopK(2, groups=4, top_groups=2).check(6), "groups=1, 2, 3 or 6"),
        (lambda: TopK(3, groups=4, top_groups=1).check(8), "top_groups of at least 2"),
        (lambda: TopK(2, groups=4, top_groups=1, group_top=3).check(8), "group_top=3"),
        (lambda: TopK(2)(np.zeros((2, 3, 4))), r"\[tokens, experts\]"),
        (lambda: TopK(2)(np.zeros((2, 4)), np.zeros(1)), r"not \(4,\)"),
        (lambda: TopK(2)(np.zeros((2, 4)), context=Context(mask=np.ones(1))), r"not \(2,\)"),
        (lambda: TopK(2, noise=Gaussian())(np.zeros((2, 4))), "key"),
        (lambda: Sinkhorn(2)(np.zeros((2, 4)), np.zeros(4)), "own selection bias"),
        (lambda: Jitter(1.5), "at most 1"),
        (lambda: Gaussian(0), "std"),
        (lambda: Capacity(0), "factor"),
        (lambda: Capacity(1, eval_factor=-1), "eval_factor"),
        (lambda: Capacity(1, drop="last"), "'position', 'probs' or 'random'"),
        (lambda: Capacity(0.5, rule="colossalai").size(4, 1, 8), "capacity of 0"),
    ],
)
def test_refuses_what_cannot_work(make, message):
    with pytest.raises(UsageError, match=message):
        make()
