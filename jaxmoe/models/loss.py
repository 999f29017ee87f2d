"""The language-model objective."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmoe.errors import UsageError
from jaxmoe.kernels import summed_cross_entropy
from jaxmoe.models.transformer import Transformer
from jaxmoe.routing import Stats
from jaxmoe.training import Loss

BALANCE_COEF = 0.01


def lm_loss(
    model: Transformer,
    batch: Mapping[str, Array],
    *,
    balance_coef: float = BALANCE_COEF,
    z_coef: float = 0.0,
    pooled: bool = False,
) -> Loss:
    """Mean cross-entropy (the metric "nll") plus the router losses, weighted by scored tokens.

    Args:
        model: The transformer.
        batch: "tokens" and "labels", each label being the token that follows; optionally the
            model's "mask", "segments" and "positions". Negative labels are not scored.
        balance_coef: The weight of the balance loss, which is 1 at perfect balance.
        z_coef: The weight of the router z-loss.
        pooled: Pool the layers' statistics before taking the balance loss, as transformers
            does. Only for reproducing its runs: layers that collapse onto different experts
            then look balanced.
    """
    if not isinstance(batch, Mapping) or not {"tokens", "labels"} <= batch.keys():
        raise UsageError('lm_loss needs a batch that is a dict with "tokens" and "labels".')
    tokens, labels, mask = batch["tokens"], batch["labels"], batch.get("mask")
    if labels.shape != tokens.shape:
        raise UsageError(f"labels has shape {labels.shape}, but tokens has {tokens.shape}.")
    inputs = model.inputs(tokens, mask, batch.get("segments"), batch.get("positions"))
    x, stats = model.features(*inputs)
    labels = labels.astype(jnp.int32)
    scored = (labels >= 0) & (True if mask is None else mask.astype(bool))
    scale = model.config.logit_scale
    nll = summed_cross_entropy(x, model.head_matrix, labels, scored, logit_scale=scale)
    count = scored.sum()
    mean = nll / jnp.maximum(count, 1)
    balance = _pooled_balance(stats) if pooled else stats.balance_loss
    value = mean + balance_coef * balance + z_coef * stats.z_loss
    metrics = {"nll": mean, "pooled_balance_loss": balance} if pooled else {"nll": mean}
    return Loss(value, weight=count, stats=stats, metrics=metrics)


def _pooled_balance(stats: Stats) -> Float[Array, ""]:
    load = stats.load
    if not load.size:
        return jnp.zeros(())
    probs = jnp.stack([layer.probs for layer in stats.layers]).mean(0)
    return load.size * jnp.sum(load / jnp.maximum(load.sum(), 1) * probs)
