"""DPO's loss, against each answer run alone through the model's whole logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxmoe import TopK, Trainer, make_mesh
from jaxmoe.models import preference
from jaxmoe.models.preference import answer_logprobs, dpo_loss, with_reference
from jaxmoe.routing import Stats
from tests.models.checkpoints import VOCAB
from tests.models.tiny import random_model

LENGTH, BETA, BALANCE, ROW_PAIRS = 18, 0.3, 0.05, 1.25
WEIGHTS = {"sigmoid": 1.0, "ipo": 0.2, "sft": 0.5}
# For each row's pairs, the tokens of the prompt, the chosen answer and the rejected one.
ROWS = [[(2, 3, 1), (1, 2, 4)], [(3, 9, 2)], [], [(1, 1, 1)] * 3, [(4, 1, 5)], [], [], [(2, 2, 2)]]


def packed(rows, seed=0):
    """Return a batch, and each of its sequences with its place and the length of its prompt."""
    rng, sequences = np.random.default_rng(seed), []
    tokens, segments = np.zeros((2, len(rows), LENGTH), np.int32)
    labels = np.full(tokens.shape, -100, np.int32)
    for row, pairs in enumerate(rows):
        at = 0
        for place, (asked, *answered) in enumerate(pairs):
            prompt = rng.integers(VOCAB, size=asked)
            for side, size in enumerate(answered):
                ids = np.r_[prompt, rng.integers(VOCAB, size=size)]
                end = at + len(ids) - 1
                tokens[row, at:end], labels[row, end - size : end] = ids[:-1], ids[asked:]
                segments[row, at:end], at = 2 * place + side + 1, end
                sequences.append(((row, place, side), ids, asked))
    batch = {"tokens": tokens, "labels": labels, "mask": segments > 0, "segments": segments}
    return batch, sequences


@pytest.fixture(scope="module")
def case():
    model = random_model(num_layers=2, num_kv_heads=2, router=TopK(2, balance="sequence"))
    batch, sequences = packed(ROWS)
    reference = np.zeros((len(ROWS), LENGTH // 2, 2), np.float32)
    ids = np.zeros((len(sequences), 12), np.int32)
    scored = np.zeros((len(sequences), 11), bool)
    for i, (place, sequence, asked) in enumerate(sequences):
        ids[i, : len(sequence)], scored[i, asked - 1 : len(sequence) - 1] = sequence, True
        reference[place] = -4.1 * scored[i].sum() + np.sin(i)
    places = tuple(np.array([place for place, *_ in sequences]).T)

    def loss(model):
        logprobs = jax.nn.log_softmax(model(ids[:, :-1])[0])
        sums = (jnp.take_along_axis(logprobs, ids[:, 1:, None], -1)[..., 0] * scored).sum(-1)
        gains, counts = sums - reference[places], scored.sum(-1)
        margins, means = BETA * (gains[::2] - gains[1::2]), gains / counts
        terms = {
            "sigmoid": jnp.log1p(jnp.exp(-margins)).mean(),
            "ipo": ((means[::2] - means[1::2] - 0.5 / BETA) ** 2).mean(),
            "sft": -sums[::2].sum() / counts[::2].sum(),
        }
        stats = model(batch["tokens"], mask=batch["mask"], segments=batch["segments"])[1]
        share = ROW_PAIRS * sum(map(bool, ROWS)) / len(margins)
        value = sum(WEIGHTS[name] * terms[name] for name in terms)
        return value + BALANCE * share * Stats.join(stats).balance_loss, (sums, margins)

    (value, (sums, margins)), grads = nnx.jit(nnx.value_and_grad(loss, has_aux=True))(model)
    return model, with_reference(batch, reference), value, grads, places, sums, margins


@pytest.mark.parametrize(
    ("mesh", "zero", "microbatches"),
    [
        ({"data": 2, "expert": 2}, 3, 2),
        pytest.param(
            {"data": 4, "expert": 2, "context": 2, "pipeline": 2}, 3, 4, marks=pytest.mark.slow
        ),
    ],
)
def test_the_loss_and_gradients_on_a_mesh(case, mesh, zero, microbatches):
    model, batch, value, grads, places, sums, margins = case
    terms = {"loss_type": tuple(WEIGHTS), "loss_weights": tuple(WEIGHTS.values())}
    loss_fn = functools.partial(
        dpo_loss, beta=BETA, **terms, balance_coef=BALANCE, row_tokens=ROW_PAIRS
    )
    options = {"mesh": make_mesh(**mesh), "zero": zero, "microbatches": microbatches}
    trainer = Trainer(model, loss_fn, optax.sgd(1.0), **options)
    state = trainer.init()
    scores = np.asarray(trainer.predict(state, batch, answer_logprobs))
    np.testing.assert_allclose(scores[places], sums, rtol=1e-5)
    assert np.count_nonzero(scores) == len(sums)

    state, metrics = trainer.step(state, batch)
    np.testing.assert_allclose(metrics["loss"], value, rtol=1e-5)
    np.testing.assert_allclose(metrics["reward_margin"], margins.mean(), atol=1e-5)
    np.testing.assert_allclose(metrics["reward_accuracy"], (margins > 0).mean(), rtol=1e-6)
    assert metrics["weight"] == len(margins)
    assert (metrics.stats.layers[0].load.sum()) == 2 * batch["mask"].sum()
    before, after = (
        jax.tree.leaves(nnx.state(m, nnx.Param)) for m in (model, trainer.model(state))
    )
    for old, new, grad in zip(before, after, jax.tree.leaves(grads), strict=True):
        np.testing.assert_allclose(old - np.asarray(new), grad, rtol=1e-4, atol=1e-5)


def test_the_worked_values(monkeypatch):
    batch = with_reference(packed([[(1, 1, 1)]])[0], np.pad([[[-4, -2]]], [(0, 0), (0, 8), (0, 0)]))

    class Router(Stats):
        # Every token has the probabilities (0.9, 0.1), and takes the first expert.
        balance_loss, z_loss = 2 * 0.9, 0

    def loss(chosen, rejected, balance_coef=0):
        logprobs = np.pad(np.float32([[chosen, rejected]]), [(0, 0), (0, LENGTH - 2)])
        monkeypatch.setattr(preference, "logprobs_and_stats", lambda *_: (logprobs, Router()))
        return dpo_loss(None, batch, balance_coef=balance_coef)

    assert loss(-4, -2).value == pytest.approx(0.6931, abs=1e-4)
    assert loss(-3, -3).value == pytest.approx(0.5981, abs=1e-4)
    assert loss(-4, -2, 0.01).value == pytest.approx(0.6931 + 0.018, abs=1e-4)
    accuracies = [loss(chosen, -2).metrics["reward_accuracy"] for chosen in (-5, -4, -3)]
    assert accuracies == [0, 0.5, 1]
