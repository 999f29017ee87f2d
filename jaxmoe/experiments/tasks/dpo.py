"""Direct preference optimization, against scores that the `init` model gave before training."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxmoe.data.batches import Dataset
from jaxmoe.data.corpus import Arrays, Batch
from jaxmoe.data.packing import PackedCorpus
from jaxmoe.errors import UsageError
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Record
from jaxmoe.experiments.tasks.choices import Choices
from jaxmoe.experiments.tasks.language_model import LanguageModel, marked
from jaxmoe.experiments.tasks.reference import Reference, weights_fingerprint
from jaxmoe.experiments.tasks.task import Setup
from jaxmoe.models import Transformer
from jaxmoe.models.preference import dpo_loss, with_reference
from jaxmoe.training import Trainer, TrainState

_REWARDS = ("reward_margin", "reward_accuracy", "chosen_reward", "rejected_reward")
_COUNTS = ("pairs", "chosen_tokens")


class Dpo(LanguageModel):
    """Trains on the preference pairs of the `[data]` table."""

    shown = ("reward_margin", "reward_accuracy")
    rereads_init = True

    @classmethod
    def defaults(cls, choices: Choices) -> dict[str, Any]:
        config = choices.config
        data = config.data
        if not config.init:
            raise UsageError("DPO tunes a trained model, its reference. Give one with --init.")
        refused = {
            "model.mtp_layers": (config.model.mtp_layers, "it trains no prediction layers"),
            "data.answer_key": (data.answer_key, 'the answers are "chosen" and "rejected"'),
            'data.train_on = "all"': (data.train_on == "all", "only the answers are compared"),
            'data.too_long = "cut"': (data.too_long == "cut", "an answer is compared whole"),
        }
        for setting, (given, reason) in refused.items():
            if given:
                raise UsageError(f"{setting} does not apply to DPO: {reason}. Remove it.")
        return {"optimizer.learning_rate": 1e-5 if config.lora else 1e-6}

    def __init__(self, setup: Setup, data: tuple[Dataset, dict[str, Any]]) -> None:
        super().__init__(setup, data)
        self._config, self._say = setup.choices.resolved, setup.say
        options = self._config.objective.options() | self._config.loss.given("mtp_coef")
        self.loss_fn = functools.partial(dpo_loss, **options)
        self._reference = Reference.read(setup.earlier, setup.say) if setup.earlier else Reference()
        self._is_new, self._tokens = not setup.earlier, 0

    def before_restore(self, trainer: Trainer, load_init: Callable[[], Transformer | None]) -> None:
        """Score the pairs that the run has not met, as after raising `steps`."""
        if not any(map(self._reference.lacks, self._batches())):
            return
        try:
            state = trainer.init(self._config.seed, weights=load_init())
        except UsageError as error:
            raise UsageError(
                f"The reference has yet to score some pairs, so the run needs the model that it "
                f"started from. {error} Pass that model with --init."
            ) from None
        self._score(trainer, state)

    def start(
        self, trainer: Trainer, state: TrainState, load_init: Callable[[], Transformer | None]
    ) -> None:
        if self._is_new:
            self._score(trainer, state)

    def save(self, folder: RunFolder) -> None:
        self._reference.write(folder)

    def batch(self, step: int, policy: nnx.Module | None = None) -> Arrays:
        batch = self._with_reference(self.dataset.batch(step))
        self._tokens = int(np.count_nonzero(batch["labels"] >= 0))
        return batch

    def batch_metrics(self, step: int) -> Record:
        return {"tokens": self._tokens}

    def batch_shapes(self, step: int) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = super().batch_shapes(step)
        rows, length = shapes["tokens"].shape
        more = {"reference": (rows, length // 2, 2), **dict.fromkeys(_COUNTS, ())}
        return shapes | {name: jax.ShapeDtypeStruct(more[name], np.int32) for name in more}

    def evaluate(self, trainer: Trainer, state: TrainState) -> Record:
        """Average each figure over the held-out pairs, as if they were one batch."""
        batches = list(map(self._with_reference, self.dataset.eval_batches()))
        counts = {name: np.sum([batch[name] for batch in batches]) for name in _COUNTS}
        results = jax.device_get([dict(trainer.evaluate(state, b | counts)) for b in batches])
        pairs = [batch["pairs"] for batch in batches]

        def mean(name: str) -> float:
            return float(np.average([row[name] for row in results], weights=pairs))

        # Like any held-out loss, it leaves out the router's losses.
        return {"eval_loss": mean("preference_loss")} | {f"eval_{n}": mean(n) for n in _REWARDS}

    def examples(self) -> Iterator[str]:
        for source in self.dataset.sources:
            corpus = source.train.corpus
            assert isinstance(corpus, PackedCorpus)
            for number, side in enumerate(("chosen", "rejected")):
                yield f"A {side} answer of {corpus.name}, with its scored tokens in [[ ]]:"
                yield marked(corpus.example(number))

    def _score(self, trainer: Trainer, state: TrainState) -> None:
        """Score the pairs that lack a score. `state` must hold the `init` model's weights."""
        if not self._config.lora:  # LoRA's checkpoints prove its base
            self._reference.check_weights(weights_fingerprint(trainer.view(state)))
        self._reference.score(trainer, state, self._batches, self._say)

    def _batches(self) -> Iterator[Arrays]:
        """Yield batches that hold every pair that the run will read."""
        dataset, steps = self.dataset, self._config.steps
        if len(dataset.sources) == 1:
            steps = min(steps, math.ceil(dataset.epoch_steps))
        yield from map(_loaded, dataset.eval_batches())
        yield from (_loaded(dataset.batch(step)) for step in range(steps))

    def _with_reference(self, lazy: Batch) -> Arrays:
        batch = _loaded(lazy)
        return with_reference(batch, self._reference.of(batch))


def _loaded(batch: Batch) -> Arrays:
    return {name: np.asarray(column) for name, column in batch.items()}
