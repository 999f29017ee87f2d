"""The language-model objective, and the log-probabilities that other objectives start from."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxmoe.errors import UsageError
from jaxmoe.kernels import cross_entropy, summed_cross_entropy
from jaxmoe.mesh import Grid, join_sequence, split_sequence, total
from jaxmoe.models.residual import Hidden
from jaxmoe.models.transformer import Transformer
from jaxmoe.routing import Stats
from jaxmoe.training import Loss

BALANCE_COEF, MTP_COEF = 0.01, 0.1


def lm_loss(
    model: Transformer,
    batch: Mapping[str, Array],
    *,
    balance_coef: float = BALANCE_COEF,
    z_coef: float = 0.0,
    pooled: bool = False,
    mtp_coef: float = MTP_COEF,
    row_tokens: float | None = None,
) -> Loss:
    """Return the mean cross-entropy (the metric "nll") plus the router losses.

    The `Loss` is weighted by the number of scored tokens.

    Args:
        model: The transformer.
        batch: "tokens" and "labels", each label being the token that follows; optionally the
            model's "mask", "segments", "positions" and "routes". Negative labels are not scored.
        balance_coef: The weight of the balance loss, which is 1 at perfect balance.
        z_coef: The weight of the router z-loss.
        pooled: Pool the layers' statistics before taking the balance loss, as transformers
            does. Only for reproducing its runs: layers that collapse onto different experts
            then look balanced.
        mtp_coef: The weight of multi-token prediction (the metric "mtp_loss"), in a model with
            `mtp_layers`. At 0 those layers do not run.
        row_tokens: The mean number of scored tokens in a row. If given, each row's balance loss has
            that weight. With a router that balances by sequence, the loss is then a sum over rows,
            and so does not depend on the number of microbatches.
    """
    x, labels, scored, stats = scored_features("lm_loss", model, batch)
    nll = summed_cross_entropy(x, model.head_matrix, labels, scored, scale=model.config.head_scale)
    count = scored.sum()
    mean = nll / jnp.maximum(count, 1)
    value, metrics = mean, {"nll": mean}
    if mtp_coef and model.config.mtp_layers:
        mtp_nll, more = _mtp_nll(model, x, batch)
        # Summed over devices, since one with no scored label has weight 0 but may have MTP targets.
        mtp_nll, labelled = total((mtp_nll, count))
        metrics["mtp_loss"] = mtp_nll / jnp.maximum(labelled, 1)
        value, stats = value + mtp_coef * metrics["mtp_loss"], stats + more
    loss = Loss(value, count, stats, metrics)
    return with_router_losses(
        loss, batch, balance_coef=balance_coef, z_coef=z_coef, pooled=pooled, row_tokens=row_tokens
    )


def with_router_losses(
    loss: Loss,
    batch: Mapping[str, Array],
    *,
    balance_coef: float = BALANCE_COEF,
    z_coef: float = 0.0,
    pooled: bool = False,
    row_tokens: float | None = None,
) -> Loss:
    """Add the balance loss and z-loss of `loss.stats`. The options are those of `lm_loss`."""
    stats, metrics = loss.stats, dict(loss.metrics or {})
    balance = _pooled_balance(stats) if pooled else stats.balance_loss
    share = _share_of_rows(batch, jnp.asarray(loss.weight), row_tokens) if row_tokens else 1
    if pooled:
        metrics["pooled_balance_loss"] = balance
    value = loss.value + balance_coef * share * balance + z_coef * stats.z_loss
    return Loss(value, loss.weight, stats, metrics)


def token_logprobs(model: Transformer, batch: Mapping[str, Array]) -> Float[Array, "batch seq"]:
    """Return each label's log-probability in float32, and 0 where it is not scored.

    Logits exist for one chunk of tokens at a time, in the backward pass too. The result has
    whole rows even under context parallelism, so it can be summed over a row as usual.

    Args:
        model: The transformer.
        batch: As for `lm_loss`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxmoe
        >>> def sequence_logprobs(tokens):
        ...     model = jaxmoe.Transformer(jaxmoe.TransformerConfig(), rngs=nnx.Rngs(0))
        ...     batch = {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}
        ...     return jaxmoe.token_logprobs(model, batch).sum(-1)
        >>> jax.eval_shape(sequence_logprobs, jnp.zeros((2, 5), int)).shape
        (2,)
    """
    return logprobs_and_stats("token_logprobs", model, batch)[0]


def logprobs_and_stats(
    caller: str, model: Transformer, batch: Mapping[str, Array]
) -> tuple[Float[Array, "batch seq"], Stats]:
    """Return `token_logprobs`, and the routers' statistics."""
    x, labels, scored, stats = scored_features(caller, model, batch)
    nll = cross_entropy(x, model.head_matrix, labels, scale=model.config.head_scale)
    return join_sequence(jnp.where(scored, -nll, 0)), stats


def scored_features(
    caller: str, model: Transformer, batch: Mapping[str, Array]
) -> tuple[Float[Array, "batch seq d"], Int[Array, "batch seq"], Bool[Array, "batch seq"], Stats]:
    """Run the model up to its head. Return the features, labels, loss mask and router stats."""
    if not isinstance(batch, Mapping) or not {"tokens", "labels"} <= batch.keys():
        raise UsageError(f'{caller} needs a batch that is a dict with "tokens" and "labels".')
    tokens, labels, mask = batch["tokens"], batch["labels"], batch.get("mask")
    if labels.shape != tokens.shape:
        raise UsageError(f"labels has shape {labels.shape}, but tokens has {tokens.shape}.")
    inputs = model.inputs(tokens, mask, batch.get("segments"), batch.get("positions"))
    routes: Any = batch.get("routes")
    if not isinstance(routes, list | tuple | None):
        raise UsageError('batch["routes"] must be a list, with one array for each MoE layer.')
    x, stats = model.features(*inputs, routes)
    labels = labels.astype(jnp.int32)
    scored = (labels >= 0) & (True if mask is None else mask.astype(bool))
    return x, split_sequence(labels), split_sequence(scored), stats


def _mtp_nll(
    model: Transformer, x: Float[Array, "batch part d"], batch: Mapping[str, Array]
) -> tuple[Float[Array, ""], Stats]:
    """Return the prediction layers' summed cross-entropy, averaged over them, and their stats."""
    nll, stats, scale = jnp.zeros(()), Stats(), model.config.head_scale
    for features, targets, more in predictions(model, x, batch):
        nll += summed_cross_entropy(features, model.head_matrix, *targets, scale=scale)
        stats += more
    return nll / len(model.mtp), stats


def predictions(
    model: Transformer,
    x: Float[Array, "batch part d"],
    batch: Mapping[str, Array],
    measure: bool = False,
) -> Iterator[tuple[Hidden, tuple[Array, Array], Stats]]:
    """Run the prediction layers. Yield each one's features, labels and loss mask, and stats.

    Each layer sees the batch shifted by one more token. A position that is shifted out of its
    document, or onto padding, counts as padding from then on.
    """
    tokens, labels = jnp.asarray(batch["tokens"]), jnp.asarray(batch["labels"], jnp.int32)
    mask, segments = batch.get("mask"), batch.get("segments")
    real = jnp.broadcast_to(True if mask is None else jnp.asarray(mask, bool), tokens.shape)
    continues = True if segments is None else segments == _shift_left(segments)
    for predictor in model.mtp:
        tokens, labels, real = (
            _shift_left(tokens),
            _shift_left(labels),
            real & _shift_left(real) & continues,
        )
        inputs = model.inputs(tokens, real, segments, batch.get("positions"))
        x, stats = predictor(x, *inputs, measure)
        yield x, split_sequence((labels, real & (labels >= 0))), stats


def _shift_left(rows: Shaped[Array, "_batch seq"]) -> Shaped[Array, "_batch seq"]:
    """Shift each row left by one position, and fill the last with 0."""
    return jnp.pad(rows[:, 1:], ((0, 0), (0, 1)))


def _share_of_rows(
    batch: Mapping[str, Array], scored: Int[Array, ""], row_tokens: float
) -> Float[Array, ""]:
    """Return the factor that weights the balance loss by rows rather than by scored tokens."""
    mask = batch.get("mask")
    rows = len(batch["tokens"]) if mask is None else jnp.any(mask, axis=-1).sum()
    return row_tokens * total(jnp.asarray(rows), Grid.current().rows) / total(scored).clip(1)


def _pooled_balance(stats: Stats) -> Float[Array, ""]:
    load = stats.load
    if not load.size:
        return jnp.zeros(())
    probs = jnp.stack([layer.probs for layer in stats.layers]).mean(0)
    return load.size * jnp.sum(load / jnp.maximum(load.sum(), 1) * probs)
