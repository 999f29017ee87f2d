"""Training on batches that the user passes from Python."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from jaxmoe.data.custom import CustomBatches, count_rows
from jaxmoe.errors import UsageError
from jaxmoe.experiments.dataset import describe_batches
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Record
from jaxmoe.experiments.tasks.language_model import NextToken
from jaxmoe.experiments.tasks.task import AnyBatch, Setup, mean_loss
from jaxmoe.training import Trainer, TrainState


class CustomBatchesTask(NextToken):
    """Trains on the `batches` argument of `train`, and evaluates on `eval_batches`."""

    @classmethod
    def read_data(cls, setup: Setup) -> CustomBatches:
        batches, choices = setup.custom.data, setup.choices
        assert batches
        if choices.automatic:
            choices.schedule(evaluates=bool(batches.eval_rows))
        return batches

    def __init__(self, setup: Setup, data: CustomBatches) -> None:
        super().__init__(setup)
        self._batches, self.evaluates = data, bool(data.eval_rows)
        self.batch_rows = setup.choices.config.data.batch_size
        self.info = describe_batches(setup.choices.config, data.fingerprint, setup.tokenizer_files)

    def batch(self, step: int, policy: nnx.Module | None = None) -> AnyBatch:
        return self._batches.batch(step)

    batch_shapes = tuning_batch = batch  # an iterator can only be read in order

    def evaluate(self, trainer: Trainer, state: TrainState) -> Record:
        return {"eval_loss": mean_loss(trainer, state, self._batches.eval_batches())}

    def fingerprint(self, step: int) -> str:
        return self._batches.digest(step - 1)

    def check_resume(self, folder: RunFolder, step: int, saved: str) -> None:
        if self.fingerprint(step) == saved:
            return
        differs = f"batch {step - 1} is not the one that step {step} was trained on"
        if not self._batches.is_function:
            raise UsageError(
                f"Cannot resume {folder.path}: {differs}. Give the same batches from their start, "
                "shuffled by the same seed. To resume with others, give a function of the step."
            )
        # A function may sample on purpose, such as from the model that is being trained.
        warnings.warn(f"The resumed run will differ from an unbroken one: {differs}.", stacklevel=2)

    def summary(self) -> Iterator[str]:
        yield f"Data: your own batches; {self._batches.eval_rows:,} rows held out"


def batch_keys(batch: Any) -> dict[str, int]:
    """Return the batch's size, and its length if it has tokens, as config keys."""
    keys = {"data.batch_size": count_rows(batch)}
    tokens = batch.get("tokens") if isinstance(batch, Mapping) else None
    shape: tuple[int, ...] = getattr(tokens, "shape", ())
    return keys | {"data.seq_len": shape[-1]} if len(shape) > 1 else keys
