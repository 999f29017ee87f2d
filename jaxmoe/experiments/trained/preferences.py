"""Evaluating a finished model on preference pairs, with no reference."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jaxmoe.mesh import Grid, total
from jaxmoe.models import Transformer
from jaxmoe.models.inference import InferenceModel
from jaxmoe.models.preference import answer_lengths, answer_logprobs, wins


class PairEvaluation(NamedTuple):
    """An `Evaluation` of the chosen answers, and the share of pairs in which they are likelier."""

    loss: float
    perplexity: float
    tokens: int
    accuracy: float
    pairs: int


@jax.jit
def pair_sums(placed: InferenceModel, batch: dict[str, Array]) -> tuple[Array, ...]:
    """Sum the chosen answers' cross-entropy, their tokens, the pairs that they win, and all."""

    def on_device(model: Transformer, batch: dict[str, Array]) -> tuple[Array, ...]:
        chosen, rejected = jnp.moveaxis(answer_logprobs(model, batch), -1, 0)
        tokens = answer_lengths(batch)[..., 0]
        parts = -chosen, tokens, wins(chosen - rejected) * (tokens > 0), tokens > 0
        return total(tuple(part.sum() for part in parts), Grid.current().rows)

    return placed.on_devices(on_device, (placed.rows,), P())(batch)
