"""The distillation objective: the divergence of a student's predictions from a teacher's."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmoe.kernels import LogitScale, summed_divergence
from jaxmoe.mesh import join_sequence, split_sequence
from jaxmoe.models.loss import scored_features, with_router_losses
from jaxmoe.models.transformer import Transformer
from jaxmoe.training import Loss


def distillation_loss(
    model: Transformer,
    batch: Mapping[str, Array],
    *,
    beta: float = 1.0,
    temperature: float = 1.0,
    teacher_scale: float = 1.0,
    teacher_cap: float | None = None,
    **router_losses: Any,
) -> Loss:
    """Return the mean divergence from the teacher (the metric "divergence") plus the router losses.

    The `Loss` is weighted by the number of scored tokens. Where one vocabulary is padded further
    than the other, both softmaxes cover the ids that the models share.

    Args:
        model: The student.
        batch: As for `lm_loss`, though the labels only say which tokens are scored. It also has
            "teacher_features", from the function of that name, and "teacher_head", the teacher's
            `head_matrix`. For a `Trainer`, wrap that in `Shared`.
        beta: 0 gives KL(teacher, student), 1 gives KL(student, teacher), and a value between them
            the generalised Jensen-Shannon divergence.
        temperature: Divides both models' logits.
        teacher_scale: The teacher's `logit_scale`.
        teacher_cap: The teacher's `logit_cap`.
        **router_losses: `balance_coef`, `z_coef`, `pooled` and `row_tokens`, as for `lm_loss`.
    """
    x, _, scored, stats = scored_features("distillation_loss", model, batch)
    head, teacher_head = model.head_matrix, batch["teacher_head"]
    vocabulary = min(head.shape[1], teacher_head.shape[1])
    total = summed_divergence(
        x,
        head[:, :vocabulary],
        split_sequence(batch["teacher_features"]),
        teacher_head[:, :vocabulary],
        scored,
        beta=beta,
        scale=model.config.head_scale.at(temperature),
        teacher_scale=LogitScale(teacher_scale, teacher_cap).at(temperature),
    )
    count = scored.sum()
    mean = total / jnp.maximum(count, 1)
    loss = Loss(mean, count, stats, {"divergence": mean})
    return with_router_losses(loss, batch, **router_losses)


def teacher_features(
    teacher: Transformer, batch: Mapping[str, Array]
) -> Float[Array, "batch seq d"]:
    """Run the teacher up to its head, and return whole rows even under context parallelism."""
    # A student whose vocabulary is padded further may sample an id that the teacher lacks.
    tokens = jnp.minimum(batch["tokens"], teacher.config.vocab_size - 1)
    layout = (batch.get(name) for name in ("mask", "segments", "positions"))
    return join_sequence(teacher.features(*teacher.inputs(tokens, *layout))[0])
