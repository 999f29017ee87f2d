import functools
import math
from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from jaxmoe.routing import Capacity, Context, TopK

TOKENS, EXPERTS, K, LENGTH = 21, 6, 3, 7
# Few distinct values, so that ties are common. One shape, so that each router compiles once.
LOGITS = arrays(np.float32, (TOKENS, EXPERTS), elements=st.sampled_from([-2.0, 0.0, 0.5, 3.0]))
MASKS = arrays(bool, TOKENS, elements=st.sampled_from([True, True, False]))


@functools.partial(jax.jit, static_argnums=0, static_argnames="training")
def route(router, logits, mask=None, seed=0, training=True):
    key = jax.random.key(seed)
    context = Context(key=key, mask=mask, sequence_length=LENGTH, training=training)
    return router(logits, context=context)


@pytest.mark.parametrize(
    ("capacity", "tokens", "k", "experts", "size"),
    [
        (Capacity(1.25, 4, "colossalai"), 16, 1, 8, 4),
        (Capacity(1.25, 4, "colossalai"), 100, 1, 8, 16),
        (Capacity(1.25, 4, "colossalai"), 100, 2, 8, 32),
        (Capacity(1.1), 100, 2, 4, 56),  # 50 * 1.1 is a little above 55 in doubles
    ],
)
def test_sizes_round_as_upstream(capacity, tokens, k, experts, size):
    assert capacity.size(tokens, k, experts) == size


@pytest.mark.parametrize(("eval_factor", "served"), [(None, 4), (2.0, 7), (math.inf, TOKENS)])
def test_evaluation_has_its_own_factor(eval_factor, served):
    router = TopK(1, capacity=Capacity(1.0, eval_factor=eval_factor))
    assert router.capacity.size(TOKENS, 1, EXPERTS) == 4
    kept = route(router, np.zeros((TOKENS, EXPERTS)), training=False).kept
    assert_array_equal(kept[:, 0], np.arange(TOKENS) < served)


@pytest.mark.parametrize("scope", ["device", "sequence"])
@pytest.mark.parametrize("drop", ["position", "probs"])
@pytest.mark.parametrize("rule", ["megatron", "colossalai"])
@given(logits=LOGITS, mask=MASKS)
def test_drops_as_a_queue_served_one_choice_at_a_time(rule, drop, scope, logits, mask):
    capacity = Capacity(0.8, 0, rule, drop, scope=scope)
    free = jax.device_get(route(TopK(K), logits, mask))
    routing = route(TopK(K, capacity=capacity), logits, mask)

    choices = [(token, rank) for token in np.flatnonzero(mask) for rank in range(K)]
    if rule == "colossalai":
        choices.sort(key=lambda choice: choice[1])
    if drop == "probs":
        choices.sort(key=lambda choice: -free.weights[choice])
    length = LENGTH if scope == "sequence" else TOKENS
    taken, kept = Counter(), np.zeros((TOKENS, K), bool)
    for token, rank in choices:
        queue = token // length, free.experts[token, rank]
        taken[queue] += 1
        kept[token, rank] = taken[queue] <= capacity.size(length, K, EXPERTS)

    assert_array_equal(routing.kept, kept)
    assert_array_equal(routing.weights, free.weights * kept)
    assert_allclose(routing.balance_loss, free.balance_loss, rtol=1e-6)


@given(LOGITS, MASKS)
def test_dropless_routing_is_the_textbook_formula(logits, mask):
    routing = jax.device_get(route(TopK(K), logits, mask))
    real = np.float64(logits[mask])
    experts = np.argsort(-real, kind="stable")[:, :K]
    probs = np.exp(real) / np.exp(real).sum(1, keepdims=True)
    weights = np.take_along_axis(probs, experts, 1)
    count = max(len(real), 1)
    shares = np.bincount(experts.ravel(), minlength=EXPERTS) / (K * count)

    assert_array_equal(routing.experts[mask], experts)
    assert_allclose(routing.weights[mask], weights / weights.sum(1, keepdims=True), rtol=1e-5)
    assert_allclose(routing.balance_loss, EXPERTS * shares @ probs.sum(0) / count, rtol=1e-5)
    assert_allclose(routing.z_loss, np.sum(np.log(np.exp(real).sum(1)) ** 2) / count, rtol=1e-5)


def test_random_drops_fill_the_capacity_and_favour_no_position():
    router = TopK(1, capacity=Capacity(2.0, drop="random"))
    mask = np.arange(TOKENS) >= 7
    draw = jax.vmap(lambda seed: route(router, np.zeros((TOKENS, EXPERTS)), mask, seed).kept[:, 0])
    kept = np.asarray(draw(np.arange(1000)))
    assert (kept.sum(1) == 7).all()
    assert_allclose(kept.mean(0), mask / 2, atol=0.06)


def test_memory_does_not_grow_with_the_capacity():
    logits = jax.ShapeDtypeStruct((8192, 64), np.float32)
    compiled = jax.jit(TopK(2, capacity=Capacity(1.0))).lower(logits).compile()
    # A mask of tokens x experts x capacity would be 64 times the logits' bytes.
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * logits.size * 4


@pytest.mark.parametrize("rule", ["megatron", "colossalai"])
def test_a_huge_factor_serves_every_token(rule):
    assert Capacity(1e308, rule=rule).size(100, 2, 8) >= 100
