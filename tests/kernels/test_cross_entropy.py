import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxmoe.kernels import cross_entropy, summed_cross_entropy
from jaxmoe.kernels.cross_entropy import LogitScale
from tests.kernels.reference import assert_close, normal, value_and_gradients


@pytest.mark.parametrize(("length", "vocab"), [(5, 11), (101, 9001)])
def test_one_chunk_and_uneven_chunks_match_optax(length, vocab):
    hidden, head, cotangent = normal(0, (5, length, 4), (4, vocab), (5, length))
    labels = np.random.default_rng(0).integers(vocab, size=(5, length))

    def plain(hidden, head):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ head * 0.7, labels)

    def ours(hidden, head):
        return cross_entropy(hidden, head, labels, scale=LogitScale(0.7))

    assert_close(*(value_and_gradients(f, cotangent, hidden, head) for f in (ours, plain)))


def test_a_label_outside_the_vocabulary_is_nan_until_masked():
    hidden, head = normal(1, (3, 4), (4, 6))
    labels = np.array([2, -100, 6])
    cotangent = np.array([1, 0, 0], np.float32)
    nll, *gradients = value_and_gradients(
        lambda *x: cross_entropy(*x, labels), cotangent, hidden, head
    )
    assert np.isnan(nll).tolist() == [False, True, True]
    assert all(np.isfinite(g).all() for g in gradients)


def test_the_whole_batch_s_logits_never_exist():
    tokens, vocab = 4096, 32000
    shapes = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(tokens, 64), (64, vocab)]]
    step = jax.value_and_grad(lambda *x: cross_entropy(*x).mean(), (0, 1))
    compiled = jax.jit(step).lower(*shapes, jax.ShapeDtypeStruct((tokens,), "int32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * vocab * 4 / 4


@pytest.mark.parametrize(("length", "vocab"), [(5, 11), (101, 9001)])
def test_the_sum_takes_its_gradient_with_its_value(length, vocab):
    hidden, head = normal(0, (5, length, 4), (4, vocab))
    labels = np.random.default_rng(0).integers(-vocab // 3, vocab, size=(5, length))

    def plain(hidden, head):
        nll = optax.softmax_cross_entropy_with_integer_labels(hidden @ head * 0.7, abs(labels))
        return (nll * (labels >= 0)).sum()

    def ours(hidden, head):
        return summed_cross_entropy(hidden, head, labels, labels >= 0, scale=LogitScale(0.7))

    assert_close(*(value_and_gradients(f, np.float32(0.3), hidden, head) for f in (ours, plain)))
    assert_close(jax.jit(ours)(hidden, head), plain(hidden, head))
    assert jax.jit(jax.grad(ours, (0, 1))).lower(hidden, head).as_text().count("dot_general") == 3


def test_unlikely_tokens_keep_their_gradient_in_fp16():
    hidden, head = np.ones((1, 1), np.float16), np.array([[18, 0]], np.float16)

    def scaled(head):
        return 2.0**20 * summed_cross_entropy(hidden, head, np.array([0]), np.array([True]))

    assert jax.grad(scaled)(head)[0, 1] == pytest.approx(2**20 * np.exp(-18), rel=2e-3)


def test_a_frozen_head_gets_no_gradient_and_costs_no_product():
    hidden, head = normal(2, (5, 7, 4), (4, 11))
    labels = np.random.default_rng(0).integers(11, size=(5, 7))
    losses = {
        2: lambda hidden: summed_cross_entropy(hidden, head, labels, labels >= 0),
        3: lambda hidden: cross_entropy(hidden, head, labels).sum(),
    }
    plain = optax.softmax_cross_entropy_with_integer_labels
    expected = jax.grad(lambda hidden: plain(hidden @ head, labels).sum())(hidden)
    for products, loss in losses.items():
        assert str(jax.make_jaxpr(jax.grad(loss))(hidden)).count("dot_general") == products
        assert_close(jax.jit(jax.grad(loss))(hidden), expected)
