"""GRPO's advantages and loss, on tables of log-probabilities."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxmoe import Context, TopK, Trainer, make_mesh
from jaxmoe.models.grpo import clipped_loss, group_advantages


class Table(nnx.Module):
    """A policy whose log-probabilities are its parameters."""

    def __init__(self, values):
        self.values = nnx.Param(jnp.asarray(values, jnp.float32))


def trainer_of(values, loss, **options):
    def loss_fn(model, batch):
        return loss(model.values[...][batch["row"]], batch)

    return Trainer(Table(values), loss_fn, optax.sgd(1.0), **options)


def labels_of(lengths, width):
    return np.where(np.arange(width) < np.array(lengths)[:, None], 0, -100)


def by_hand(new, batch, loss_type, importance_sampling_level, beta=0.3, low=0.9, high=1.2, cap=1.1):
    """Compute the loss one answer at a time, in float64."""
    sums, lengths = [], []
    for row in np.flatnonzero(batch["mask"].any(1)):
        on = batch["labels"][row] >= 0
        old, sampler, reference = (
            batch[f"{name}_logprobs"][row, on] for name in ("old", "sampler", "reference")
        )
        now, advantage = new[row, on], batch["advantages"][row]
        ratio = np.exp(now - old)
        kl = (np.exp(reference - now) - (reference - now) - 1) * ratio
        if importance_sampling_level == "sequence":
            ratio = ratio.prod() ** (1 / max(on.sum(), 1))
        gain = np.minimum(ratio * advantage, np.clip(ratio, low, high) * advantage)
        sums.append(np.sum(-gain * np.minimum(np.exp(old - sampler), cap) + beta * kl))
        lengths.append(on.sum())
    if loss_type == "dapo":
        return sum(sums) / sum(lengths)
    return np.mean(np.array(sums) / (7 if loss_type == "dr_grpo" else np.maximum(lengths, 1)))


@pytest.mark.parametrize(
    ("loss_type", "level"), [("dapo", "token"), ("grpo", "sequence"), ("dr_grpo", "token")]
)
def test_the_loss_and_its_gradient_on_a_mesh_are_the_formulas(loss_type, level):
    rng = np.random.default_rng(0)
    new, *others = (0.25 * rng.standard_normal((4, 8, 5)) - 2).astype(np.float32)
    batch = dict(
        zip(("old_logprobs", "sampler_logprobs", "reference_logprobs"), others, strict=True)
    )
    # Row 2 is an answer that is masked out, and row 7 is padding.
    batch |= {"labels": labels_of([1, 5, 0, 3, 2, 4, 5, 0], 5), "row": np.arange(8)}
    batch |= {"mask": np.arange(40).reshape(8, 5) < 35, "advantages": rng.standard_normal(8)}
    kind = {"loss_type": loss_type, "importance_sampling_level": level}
    options = {"beta": 0.3, "epsilon": 0.1, "epsilon_high": 0.2, "importance_cap": 1.1}
    loss = functools.partial(clipped_loss, **kind, **options, max_completion_length=7)
    trainer = trainer_of(new, loss, mesh=make_mesh(data=2, expert=2), microbatches=2)
    value, gradient = trainer.gradients(trainer.init(), batch)

    exact = functools.partial(by_hand, batch=batch, **kind)
    slopes = [(exact(new + d) - exact(new - d)) / 2e-6 for d in 1e-6 * np.eye(40).reshape(-1, 8, 5)]
    np.testing.assert_allclose(value, exact(new.astype(float)), rtol=1e-5)
    np.testing.assert_allclose(gradient["values"][...].ravel(), slopes, atol=1e-6)


def test_microbatches_do_not_reweigh_answers_and_bf16_does_not_round_bits():
    sampler = np.full((2, 3), -8.01, np.float32)  # bf16 would make it -8
    batch = {"labels": labels_of([1, 3], 3), "advantages": np.array([1.0, -1.0])}
    batch |= {"row": np.arange(2), "sampler_logprobs": sampler.view(np.int32)}
    trainer = trainer_of(
        np.full((2, 3), -8),
        lambda logprobs, rows: clipped_loss(logprobs.astype(float), rows, importance_cap=None),
        mesh=make_mesh(data=1),
        microbatches=2,
        precision="bf16",
    )
    metrics = trainer.evaluate(trainer.init(), batch)
    assert metrics["loss"] == pytest.approx(0.5)
    assert metrics["sampler_kl"] == pytest.approx(np.expm1(0.01) - 0.01, rel=1e-3)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_missing_and_equal_rewards_give_no_advantage(scale):
    assert not group_advantages(np.array([[1, np.nan], [1, 1], [np.nan, np.nan]]), scale).any()
    assert not group_advantages(np.full((1, 7), 0.1), scale).any()


def test_advantages_are_scaled_by_the_groups_or_the_batchs_deviation():
    rewards = np.array([[0, 1, np.nan], [2, 2, 8]])
    centred = np.array([[-0.5, 0.5, 0], [-2, -2, 4]])
    deviations = {"group": np.sqrt([[0.5], [12]]), "batch": np.std([0, 1, 2, 2, 8], ddof=1)}
    for scale, deviation in deviations.items():
        expected = centred / (deviation + 1e-4)
        np.testing.assert_allclose(group_advantages(rewards, scale), expected, rtol=1e-6)


def test_a_replayed_route_gets_its_weight_from_todays_logits():
    def weight(logits):
        return TopK(1)(logits, context=Context(replay=jnp.array([[1]], jnp.int16))).weights.sum()

    value, gradient = jax.jit(jax.value_and_grad(weight))(jnp.log(jnp.array([[3.0, 1.0]])))
    np.testing.assert_allclose([value, *gradient[0]], [0.25, -0.1875, 0.1875], rtol=1e-6)
