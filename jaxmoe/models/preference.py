"""Direct preference optimization (DPO, arXiv:2305.18290), and its variant IPO (arXiv:2310.12036).

A batch is that of `lm_loss`, with whole pairs packed into its rows, so that no mesh or microbatch
separates two answers. In each row, segment 1 is a prompt with its chosen answer, segment 2 is that
prompt with its rejected answer, segments 3 and 4 are the next pair, and so on.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxmoe.mesh import context_size, varying
from jaxmoe.models.loss import logprobs_and_stats, with_router_losses
from jaxmoe.models.transformer import Transformer
from jaxmoe.training import Loss

TIE = 1e-3  # in nats: a smaller difference between two answers is rounding


def dpo_loss(
    model: Transformer,
    batch: Mapping[str, Array],
    *,
    beta: float = 0.1,
    loss_type: Sequence[str] = ("sigmoid",),
    loss_weights: Sequence[float] | None = None,
    **router_options: Any,
) -> Loss:
    """Return the mean loss of a pair plus the router losses, weighted by the number of pairs.

    Args:
        model: The policy.
        batch: Packed pairs, from `with_reference`.
        beta: The strength of the pull towards the reference.
        loss_type: The terms to add up: "sigmoid", "ipo", and "sft", the chosen answers'
            cross-entropy.
        loss_weights: The weight of each term. By default 1.
        **router_options: As for `lm_loss`, except that `row_tokens` counts a row's pairs.
    """
    logprobs, stats = logprobs_and_stats("dpo_loss", model, batch)
    answers, lengths = _by_answer(logprobs, batch), answer_lengths(batch)
    real = lengths[..., 0] > 0
    gains = answers - jnp.asarray(batch["reference"]).view(jnp.float32)
    lead, pairs = _chosen_less_rejected(gains), real.sum()

    def mean(values: Float[Array, "batch pairs"]) -> Float[Array, ""]:
        return jnp.where(real, values, 0).sum() / jnp.maximum(pairs, 1)

    terms = {
        "sigmoid": -jax.nn.log_sigmoid(beta * lead),
        "ipo": jnp.square(_chosen_less_rejected(gains / lengths.clip(1)) - 1 / (2 * beta)),
        # Scaled by the whole batch's counts, so that its mean over pairs is a mean over tokens.
        "sft": -answers[..., 0] * batch["pairs"] / jnp.maximum(batch["chosen_tokens"], 1),
    }
    weighted = zip(loss_type, loss_weights or [1] * len(loss_type), strict=True)
    value = mean(jnp.stack([weight * terms[name] for name, weight in weighted]).sum(0))
    metrics = {
        "preference_loss": value,
        "reward_margin": beta * mean(lead),
        "reward_accuracy": mean(wins(lead)),
        "chosen_reward": beta * mean(gains[..., 0]),
        "rejected_reward": beta * mean(gains[..., 1]),
    }
    # The devices that share a row each count a part of its pairs.
    weight = varying(pairs / context_size())
    return with_router_losses(Loss(value, weight, stats, metrics), batch, **router_options)


def answer_logprobs(
    model: Transformer, batch: Mapping[str, Array]
) -> Float[Array, "batch pairs 2"]:
    """Sum the log-probabilities of each chosen and rejected answer. Unused places hold 0."""
    return _by_answer(logprobs_and_stats("answer_logprobs", model, batch)[0], batch)


def answer_lengths(batch: Mapping[str, Array]) -> Int[Array, "batch pairs 2"]:
    """Count the scored tokens of each answer, in the layout of `answer_logprobs`."""
    return _by_answer(_scored(batch).astype(jnp.int32), batch)


def wins(lead: Float[Array, "*pairs"]) -> Float[Array, "*pairs"]:
    """Return 1 where the chosen answer leads, 0 where it trails, and a half for a tie."""
    return jnp.where(jnp.abs(lead) < TIE, 0.5, lead > 0)


def with_reference(
    batch: Mapping[str, np.ndarray], logprobs: Float[np.ndarray, "batch pairs 2"]
) -> dict[str, np.ndarray]:
    """Add the reference's `answer_logprobs` to a global batch, and the counts that "sft" needs."""
    chosen = _scored(batch) & (batch["segments"] % 2 == 1)
    return {
        **batch,
        # As bits, because a trainer rounds a batch's floats to its compute dtype.
        "reference": np.asarray(logprobs, np.float32).view(np.int32),
        "pairs": np.asarray(np.where(batch["mask"], batch["segments"], 0).max(-1).sum() // 2),
        "chosen_tokens": np.asarray(chosen.sum()),
    }


def _scored(batch: Mapping[str, Any]) -> Any:
    return (batch["labels"] >= 0) & batch["mask"]


def _by_answer(
    values: Shaped[Array, "batch seq"], batch: Mapping[str, Array]
) -> Shaped[Array, "batch pairs 2"]:
    places = values.shape[1] // 2
    by_row = jax.vmap(lambda row, segments: jax.ops.segment_sum(row, segments - 1, 2 * places))
    return by_row(values, batch["segments"]).reshape(-1, places, 2)


def _chosen_less_rejected(values: Float[Array, "batch pairs 2"]) -> Float[Array, "batch pairs"]:
    return values[..., 0] - values[..., 1]
