import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmoe.kernels import cross_entropy, summed_divergence
from jaxmoe.kernels.cross_entropy import LogitScale
from tests.kernels.reference import assert_close, normal, value_and_gradients


def divergence(student, teacher, beta):
    """Each token's divergence, from whole logits."""
    p, q = jax.nn.softmax(student), jax.nn.softmax(teacher)

    def kl(a, b):
        return (a * jnp.log(a / b)).sum(-1)

    if beta in (0, 1):
        return kl(p, q) if beta else kl(q, p)
    mixture = beta * q + (1 - beta) * p
    return beta * kl(q, mixture) + (1 - beta) * kl(p, mixture)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_uneven_chunks_match_whole_logits(beta, monkeypatch):
    monkeypatch.setattr(sys.modules[cross_entropy.__module__], "count_chunks", lambda *_, cpu: 4)
    hidden, head, target, table = normal(0, (5, 7, 4), (4, 11), (5, 7, 6), (6, 11))
    scored = np.random.default_rng(0).random((5, 7)) < 0.7
    spoilt = np.where(scored[..., None], target, np.nan)  # what is not scored must not matter

    def plain(hidden, head):
        return (divergence(hidden @ head * 0.7, target @ table * 0.4, beta) * scored).sum()

    def ours(hidden, head):
        scales = {"scale": LogitScale(0.7), "teacher_scale": LogitScale(0.4)}
        return summed_divergence(hidden, head, spoilt, table, scored, beta=beta, **scales)

    found, expected = (value_and_gradients(f, np.float32(0.3), hidden, head) for f in (ours, plain))
    assert_close(found, expected)
    assert_close(jax.jit(ours)(hidden, head), expected[0])


def test_the_whole_batch_s_logits_exist_in_neither_pass():
    tokens, vocab = 4096, 32000
    shapes = [(tokens, 64), (64, vocab), (tokens, 96), (96, vocab)]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    step = jax.value_and_grad(lambda *x: summed_divergence(*x, beta=0.5), (0, 1))
    compiled = jax.jit(step).lower(*arrays, jax.ShapeDtypeStruct((tokens,), bool)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * vocab * 4 / 2


def test_each_head_is_applied_once_and_a_frozen_one_gets_no_gradient():
    arrays = *normal(1, (3, 4), (4, 6), (3, 5), (5, 6)), np.ones(3, bool)
    for products, trained in {4: (0, 1), 3: (0,)}.items():
        gradient = jax.grad(lambda *x: summed_divergence(*x, beta=1), trained)
        assert str(jax.make_jaxpr(gradient)(*arrays)).count("dot_general") == products


def test_a_wide_gap_does_not_overflow_in_fp16():
    one, table = np.ones((1, 1), np.float16), np.array([[60, 0]], np.float16)

    def loss(head):
        return summed_divergence(one, head, one, table, np.array([True]), beta=1)

    # At even odds, a logit's gradient is a quarter of the gap.
    np.testing.assert_allclose(jax.grad(loss)(np.zeros((1, 2), np.float16)), [[-15, 15]], rtol=2e-3)
