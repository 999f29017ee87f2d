"""Next-token prediction, for pretraining and supervised fine-tuning."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array

from jaxmoe.data.batches import Dataset
from jaxmoe.data.corpus import Batch
from jaxmoe.data.packing import PackedCorpus
from jaxmoe.errors import UsageError
from jaxmoe.experiments.architecture import Architecture
from jaxmoe.experiments.config import Config, build
from jaxmoe.experiments.dataset import load_data
from jaxmoe.experiments.folder.logs import Record, Say
from jaxmoe.experiments.tasks.held_out import held_out_digest
from jaxmoe.experiments.tasks.task import AnyBatch, Setup, Task
from jaxmoe.experiments.tasks.token_rows import token_rows
from jaxmoe.mesh import split_sequence
from jaxmoe.models import TransformerConfig
from jaxmoe.models.flops import EVERY_WEIGHT, TrainedWeights, document_lengths, flops_per_token
from jaxmoe.routing import Stats
from jaxmoe.training import Loss, Trainer, TrainState
from jaxmoe.training.forward_backward import LossFn


class NextToken(Task):
    """The cross-entropy loss, or a custom `loss_fn` in its place. A subclass adds the data."""

    def __init__(self, setup: Setup) -> None:
        config, custom = setup.choices.resolved, setup.custom
        self.loss_fn = custom.loss_fn or _default_loss(config, setup.architecture, setup.say)
        # The FLOPs of a custom model or loss are not known.
        built_in = custom.loss_fn is None and custom.model is None
        self._model = setup.choices.transformer if built_in else None
        self._trained = setup.architecture.trained_weights(config) if built_in else EVERY_WEIGHT

    def flops_per_token(self, batch: AnyBatch) -> float | None:
        return batch_flops_per_token(self._model, batch, self._trained) if self._model else None


class LanguageModel(NextToken):
    """Trains on the text, conversations or token files of the `[data]` table."""

    @classmethod
    def read_data(cls, setup: Setup) -> tuple[Dataset, dict[str, Any]]:
        choices = setup.choices
        config = choices.resolved
        if choices.automatic and not (config.data.path or config.data.sources):
            raise UsageError("A fine-tune needs data. Give it with --data.")
        if choices.automatic and choices.is_open("data.batch_size"):
            config = config.replace({"data.batch_size": 1})  # no data is too short for this
        vocab_size = (setup.architecture.transformer or choices.transformer).vocab_size
        fit = choices.automatic and choices.is_open("data.seq_len")
        files = setup.tokenizer_files
        dataset, info = load_data(config, vocab_size, files, setup.earlier, setup.say, fit)
        if choices.automatic:
            choices.batch(dataset)
            dataset = dataclasses.replace(dataset, batch_size=choices.config.data.batch_size)
        choices.epochs(dataset.epoch_steps, resumed=bool(setup.earlier))
        if choices.automatic:
            choices.schedule(evaluates=bool(dataset.eval_rows))
            if setup.custom.loss_fn is None:
                choices.balance(dataset)
        return dataset, info

    def __init__(self, setup: Setup, data: tuple[Dataset, dict[str, Any]]) -> None:
        dataset, self.info = data
        self.info["held_out"] = held_out_digest(dataset)
        choices, files = setup.choices, setup.tokenizer or setup.source
        if setup.source:
            dataset = dataset.padded(choices.config.microbatches, setup.mesh.row_shards)
        if choices.automatic and files:
            choices.set(token_rows(choices.config, files, setup.stage, dataset, setup.say))
        super().__init__(setup)
        self.dataset, self.corpora = dataset, dataset.corpora
        self.batch_rows, self.evaluates = dataset.batch_rows, bool(dataset.eval_rows)
        # A custom objective, or held-out data that only measures forgetting, need not improve.
        self.must_improve = not (setup.custom.names or choices.config.data.eval_path)
        self.repeats_data = choices.config.steps > dataset.epoch_steps
        self._padded = choices.config.replace({"data.batch_size": dataset.batch_rows})

    def batch(self, step: int, policy: nnx.Module | None = None) -> Batch:
        return self.dataset.batch(step)

    def batch_shapes(self, step: int) -> dict[str, jax.ShapeDtypeStruct]:
        return build.batch_shapes(self._padded)

    def tuning_batch(self, step: int) -> Batch:
        return self.dataset.batch(0)

    def evaluate(self, trainer: Trainer, state: TrainState) -> Record:
        """Measure `eval_loss`. In a mixture it is the weighted mean of each `eval_loss/NAME`."""
        dataset = self.dataset
        if dataset.held_out or len(dataset.sources) == 1:
            return {"eval_loss": self.held_out_loss(trainer, state, dataset.eval_batches())}
        rows, loss_of = dataset.batch_rows, functools.partial(self.held_out_loss, trainer, state)
        losses = {
            f"eval_loss/{source.name}": loss_of(source.held_out.batches(rows))
            for source in dataset.sources
            if source.held_out
        }
        weights = [source.weight for source in dataset.sources if source.held_out]
        total = sum(weight * loss for weight, loss in zip(weights, losses.values(), strict=True))
        return {"eval_loss": total / sum(weights), **losses}

    def summary(self) -> Iterator[str]:
        dataset = self.dataset
        yield (
            f"Data: {dataset.name}, {dataset.size:,} tokens "
            f"(fingerprint {dataset.fingerprint[:8]}); {dataset.train_rows:,} rows to train "
            f"on, {dataset.eval_rows:,} held out"
        )
        if dataset.batch_rows > dataset.batch_size:
            yield (
                f"  so that the devices can share it, each batch is filled up to "
                f"{dataset.batch_rows:,} rows with empty ones"
            )
        for source, share in zip(dataset.sources, dataset.shares, strict=True):
            if share < 1:
                yield f"  {source.name}: {float(share):.1%}, of {source.train.count:,} rows"

    def examples(self) -> Iterator[str]:
        """Yield one example of each source that scores only some tokens, with those in brackets."""
        for source in self.dataset.sources:
            if isinstance(corpus := source.train.corpus, PackedCorpus):
                yield f"An example of {corpus.name}, with its scored tokens in [[ ]]:"
                yield marked(corpus.example())


def marked(runs: Iterable[tuple[str, bool]]) -> str:
    """Join runs of text, with the scored ones in double brackets."""
    return "".join(f"[[{text}]]" if scored else text for text, scored in runs)


def _default_loss(config: Config, model: Architecture, say: Say) -> LossFn:
    if model.transformer:
        return build.loss_fn(config)
    for key in ("pooled", "mtp_coef", "row_tokens"):
        if getattr(config.loss, key):
            raise UsageError(f"loss.{key} needs a jaxmoe.Transformer. Remove it, or give loss_fn.")
    say("Loss: the cross-entropy of model(tokens), which is given no mask or document boundaries.")
    return functools.partial(logits_loss, **config.loss.given("pooled"))


def logits_loss(
    model: Any, batch: Mapping[str, Array], *, balance_coef: float, z_coef: float
) -> Loss:
    """Compute `lm_loss` for any model that maps tokens to logits, or to logits and statistics."""
    contract = "Without loss_fn, model(tokens) must return logits, or logits and the MoE statistics"
    if not isinstance(batch, Mapping) or not {"tokens", "labels"} <= batch.keys():
        raise UsageError('Without loss_fn, a batch must be a dict with "tokens" and "labels".')
    if not callable(model):
        raise UsageError(f"{contract}, but a {type(model).__name__} cannot be called.")
    scored = (batch["labels"] >= 0) & jnp.asarray(batch.get("mask", True), bool)
    output, (labels, scored) = model(batch["tokens"]), split_sequence((batch["labels"], scored))
    logits, layers = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
    if (shape := getattr(logits, "shape", ()))[:-1] != labels.shape:
        raise UsageError(f"{contract}. For labels of shape {labels.shape}, it gave shape {shape}.")
    losses = optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), jnp.where(scored, labels, 0)
    )
    count, stats = scored.sum(), Stats.join(layers)
    nll = jnp.where(scored, losses, 0).sum() / jnp.maximum(count, 1)
    value = nll + balance_coef * stats.balance_loss + z_coef * stats.z_loss
    return Loss(value, weight=count, stats=stats, metrics={"nll": nll})


def batch_flops_per_token(
    model: TransformerConfig, batch: Mapping[str, jax.Array], trained: TrainedWeights = EVERY_WEIGHT
) -> float:
    """Count a placed batch's useful FLOPs per scored token, from this process's rows."""

    def rows(name: str) -> np.ndarray:
        shards = [np.asarray(shard.data) for shard in batch[name].addressable_shards]
        return np.concatenate([shard.reshape(-1, shard.shape[-1]) for shard in shards])

    labels = rows("labels")
    mask = rows("mask").astype(bool) if "mask" in batch else np.ones(labels.shape, bool)
    if not (scored := np.count_nonzero(mask & (labels >= 0))):
        return 0.0
    lengths = document_lengths(mask, rows("segments") if "segments" in batch else None)
    return flops_per_token(model, lengths, trained).total * float(lengths.sum() / scored)
