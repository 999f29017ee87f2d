"""GRPO's advantages and its clipped policy-gradient loss.

GRPO is from DeepSeekMath (arXiv:2402.03300). The mean over tokens is DAPO's (arXiv:2503.14476),
the constant divisor Dr. GRPO's (arXiv:2503.20783), and sequence ratios GSPO's (arXiv:2507.18071).
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmoe.errors import UsageError, check_choice
from jaxmoe.kernels import cross_entropy
from jaxmoe.kernels.cross_entropy import count_chunks
from jaxmoe.mesh import join_sequence
from jaxmoe.models.generation.sampling import Sampling
from jaxmoe.models.loss import scored_features, with_router_losses
from jaxmoe.models.transformer import Transformer
from jaxmoe.routing import Stats
from jaxmoe.training import Loss

PerToken = Float[Array, "batch seq"]
_STD_FLOOR = 1e-4


def group_advantages(
    rewards: Float[np.ndarray, "prompts n"], scale: str = "group"
) -> Float[np.ndarray, "prompts n"]:
    """Return each reward less its group's mean, over the "group"'s or the "batch"'s deviation.

    With `scale="none"` nothing is divided. NaN marks an answer with no reward, whose advantage
    is 0, and which is left out of the means.

    Examples:
        >>> import numpy as np
        >>> from jaxmoe.models.grpo import group_advantages
        >>> group_advantages(np.array([[1, 0, np.nan], [1, 1, 1]]), scale="none").tolist()
        [[0.5, -0.5, 0.0], [0.0, 0.0, 0.0]]
    """
    check_choice("scale", scale, ("group", "batch", "none"))
    known = np.ma.masked_invalid(np.asarray(rewards, np.float64))
    above_least = known - known.min(1, keepdims=True)  # equal rewards then give exactly 0
    advantages = above_least - above_least.mean(1, keepdims=True)
    if scale != "none":
        deviation = known.std(1 if scale == "group" else None, ddof=1, keepdims=True)
        advantages = advantages / (deviation + _STD_FLOOR)
    return advantages.filled(0).astype(np.float32)


def grpo_loss(
    model: Transformer,
    batch: Mapping[str, Any],
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    balance_coef: float = 0.0,
    z_coef: float = 0.0,
    pooled: bool = False,
    row_tokens: float | None = None,
    **options: Any,
) -> Loss:
    """Return `clipped_loss(..., **options)` of the model's log-probabilities, plus router losses.

    `batch` is as for `lm_loss` and `clipped_loss`. Give it the sampler's "routes", and give the
    sampler's `temperature`, `top_k` and `top_p`, so that both see the same policy.
    """
    logprobs, stats = policy_logprobs(model, batch, Sampling(temperature, top_k, top_p))
    loss = clipped_loss(logprobs, batch, **options)
    return with_router_losses(
        Loss(loss.value, loss.weight, stats, loss.metrics),
        batch,
        balance_coef=balance_coef,
        z_coef=z_coef,
        pooled=pooled,
        row_tokens=row_tokens,
    )


def clipped_loss(
    logprobs: PerToken,
    batch: Mapping[str, Any],
    *,
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    loss_type: str = "dapo",
    importance_sampling_level: str = "token",
    importance_cap: float | None = 3.0,
    max_completion_length: int | None = None,
) -> Loss:
    """Return GRPO's loss, weighted so that devices and microbatches do not change its mean.

    A trainer rounds a batch's floats to its precision. To prevent that, give a float32 array as
    its bits, `x.view(np.int32)`.

    Args:
        logprobs: The policy's log-probability of each label.
        batch: "labels", negative off the answers, each row's "advantages", and optionally "mask".
            It may hold more log-probabilities of the labels: "old_logprobs", of the policy before
            this batch's first update; "sampler_logprobs"; and "reference_logprobs".
        beta: The weight of the KL divergence from the reference.
        epsilon: A ratio to the old policy is clipped at `1 - epsilon` and `1 + epsilon_high`.
        epsilon_high: By default `epsilon`.
        loss_type: Average over all tokens ("dapo"), over each answer's tokens and then over
            answers ("grpo"), or over answers as if each had `max_completion_length` ("dr_grpo").
        importance_sampling_level: Take a ratio for each "token", or for each "sequence" (GSPO).
        importance_cap: A token is weighted by its old probability over the sampler's, up to this.
            None turns those weights off.
        max_completion_length: For "dr_grpo".
    """
    check_choice("loss_type", loss_type, ("dapo", "grpo", "dr_grpo"))
    check_choice("importance_sampling_level", importance_sampling_level, ("token", "sequence"))
    if loss_type == "dr_grpo" and not max_completion_length:
        raise UsageError('loss_type="dr_grpo" divides by max_completion_length. Give that.')
    if missing := sorted({"advantages", *["reference_logprobs"] * bool(beta)} - batch.keys()):
        raise UsageError(f'GRPO with beta={beta} needs a batch with "{missing[0]}".')
    real = jnp.broadcast_to(jnp.asarray(batch.get("mask", True), bool), logprobs.shape)
    scored = real & (batch["labels"] >= 0)
    lengths = scored.sum(-1, keepdims=True)
    weight = scored.sum() if loss_type == "dapo" else real.any(-1).sum()

    def read(name: str) -> PerToken:
        return jnp.where(scored, _as_float32(batch[name]), 0)

    def mean(x: Array, length: int | None = None) -> Array:
        divisor = 1 if loss_type == "dapo" else length or lengths.clip(1)
        return jnp.where(scored, x / divisor, 0).sum() / weight.clip(1)

    logprobs = jnp.where(scored, logprobs, 0)
    old = read("old_logprobs") if "old_logprobs" in batch else lax.stop_gradient(logprobs)
    log_ratio = change = logprobs - old
    if importance_sampling_level == "sequence":
        log_ratio = change.sum(-1, keepdims=True) / lengths.clip(1)
    ratio, advantages = jnp.exp(log_ratio), _as_float32(batch["advantages"])[:, None]
    clipped = ratio.clip(1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high))
    is_clipped = clipped * advantages < ratio * advantages
    losses, metrics = -jnp.where(is_clipped, clipped, ratio) * advantages, {}
    if "old_logprobs" in batch:
        metrics["clip_ratio"] = mean(is_clipped)
    if "sampler_logprobs" in batch:
        drift = old - read("sampler_logprobs")
        metrics["sampler_kl"] = mean(_kl(drift))
        if importance_cap is not None:
            losses *= jnp.minimum(jnp.exp(drift), importance_cap)
    if beta:
        # The ratio makes the gradient, and not only the value, an unbiased estimate of the KL's.
        kl = _kl(read("reference_logprobs") - logprobs) * jnp.exp(change)
        losses, metrics["kl"] = losses + beta * kl, mean(kl)
    value = mean(losses, max_completion_length if loss_type == "dr_grpo" else None)
    return Loss(value, weight, metrics=metrics)


def policy_logprobs(
    model: Transformer, batch: Mapping[str, Any], sampling: Sampling
) -> tuple[PerToken, Stats]:
    """Return each label's log-probability under `sampling`, 0 if unscored, and the router stats."""
    x, labels, scored, stats = scored_features("grpo_loss", model, batch)
    labels = jnp.where(scored, labels, 0)
    if sampling.top_k or sampling.top_p:
        logprobs = _truncated_logprobs(model, x, labels, sampling)
    else:
        scale = model.config.head_scale.at(sampling.temperature)
        logprobs = -cross_entropy(x, model.head_matrix, labels, scale=scale)
    return join_sequence(jnp.where(scored, logprobs, 0)), stats


def _truncated_logprobs(
    model: Transformer,
    x: Float[Array, "batch seq d"],
    labels: Int[Array, "batch seq"],
    sampling: Sampling,
) -> PerToken:
    """Score the labels among the tokens that top-k and top-p keep, a chunk of logits at a time."""
    head, scale = model.head_matrix, model.config.head_scale

    @jax.checkpoint
    def score(inputs: tuple[Float[Array, " d"], Int[Array, ""]]) -> Float[Array, ""]:
        features, label = inputs
        logits = scale(jnp.matmul(features, head, preferred_element_type=jnp.float32))
        kept = jnp.isfinite(sampling.warp(lax.stop_gradient(logits)[None])[0])
        # Rounding, or an update since it was sampled, may have pushed the label past the cut.
        kept |= jnp.arange(len(logits)) == label
        return jax.nn.log_softmax(logits / sampling.temperature, where=kept)[label]

    rows = -(-labels.size // count_chunks(labels.size, head.shape[1], cpu=False))
    tokens = x.reshape(labels.size, -1), labels.ravel()
    return lax.map(score, tokens, batch_size=rows).reshape(labels.shape)


def _kl(log_ratio: PerToken) -> PerToken:
    """Estimate KL(p, q) from `log q - log p` at samples of p. It is never negative."""
    return jnp.expm1(log_ratio) - log_ratio


def _as_float32(x: Any) -> Array:
    x = jnp.asarray(x)
    return x.view(jnp.float32) if x.dtype == jnp.int32 else x.astype(jnp.float32)
