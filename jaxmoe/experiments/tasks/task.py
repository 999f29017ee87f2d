"""The interface between an objective and the training loop."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxmoe.data.corpus import Corpus
from jaxmoe.data.custom import Batches, CustomBatches
from jaxmoe.errors import UsageError
from jaxmoe.experiments.architecture import Architecture
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Record, Say
from jaxmoe.experiments.tasks.choices import Choices
from jaxmoe.experiments.trained.stage import Stage
from jaxmoe.mesh import MeshShape
from jaxmoe.models import Source, Transformer, TransformerConfig
from jaxmoe.training import Trainer, TrainState
from jaxmoe.training.abstract_model import ModelSource
from jaxmoe.training.forward_backward import LossFn
from jaxmoe.utils.progress import heartbeat

AnyBatch = Any  # a pytree of global arrays


class StopRun(UsageError):
    """An error from `batch` or `evaluate` that every process raises, so that all can save first."""


@dataclass(frozen=True)
class CustomParts:
    """The arguments of `train` that are Python objects, which a run's folder cannot store."""

    loss_fn: LossFn | None = None
    model: ModelSource | None = None
    batches: Batches | None = None
    eval_batches: Iterable[Any] | None = None

    def __post_init__(self) -> None:
        if self.eval_batches is not None and self.batches is None:
            raise UsageError("eval_batches goes with batches. For a file, set data.eval_path.")
        if self.loss_fn is not None and not callable(self.loss_fn):
            raise UsageError(f"loss_fn must be a function, not {self.loss_fn!r:.80}.")

    @property
    def names(self) -> list[str]:
        """List the parts that were given, as `run.json` records them."""
        return [name for name in ("loss_fn", "model", "batches") if getattr(self, name) is not None]

    @functools.cached_property
    def data(self) -> CustomBatches | None:
        """Return the batches as a function of the step. It is cached, as iterators run once."""
        return None if self.batches is None else CustomBatches(self.batches, self.eval_batches)

    def check_same(self, folder: RunFolder) -> None:
        """Refuse to resume a run that was started with other custom parts."""
        stored = folder.own_parts()
        if missing := " and ".join(name for name in stored if name not in self.names):
            raise UsageError(
                f"Cannot resume {folder.path}: it was trained with its own {missing}, which the "
                "folder does not hold. Resume it from Python: call train(...) as before, with "
                "resume=True."
            )
        if added := " and ".join(name for name in self.names if name not in stored):
            raise UsageError(
                f"Cannot resume {folder.path}: it was trained without your {added}. Leave that "
                "out, or start a new run in another folder."
            )


BUILT_IN = CustomParts()


@dataclass(frozen=True)
class Setup:
    """Everything that start-up knows before the data is read.

    Attributes:
        choices: The config. A task may set the keys that follow from its data.
        devices: The mesh itself, whose sizes `mesh` has.
        source: The `init` model's config and tokenizer files.
        tokenizer: The files that `data.tokenizer` names.
        earlier: The run that is being resumed.
        stage: The model to start from, if `init` is a run.
    """

    choices: Choices
    architecture: Architecture
    mesh: MeshShape
    devices: Mesh
    custom: CustomParts
    source: Source | None
    tokenizer: Source | None
    earlier: RunFolder | None
    say: Say
    stage: Stage | None = None

    @property
    def tokenizer_files(self) -> Source | None:
        """Return the files of the tokenizer in use, or None for byte-level text."""
        return self.tokenizer or (None if self.choices.config.data.tokenizer else self.source)


class Task(ABC):
    """An objective: its loss, its batches and its evaluation.

    Start-up calls `read_data`, fits the run to the devices, and then builds the task from the final
    config and that data. Steps are counted from 0.

    Attributes:
        reads_ahead: Whether another thread may make the next batch while a step runs. A task that
            samples from the model sets it to False, and its `batch` is then given the policy.
        ranked_by: The held-out figure, `eval_NAME`, that picks the best step.
        higher_is_better: Whether that figure should rise.
        stop_every: A signal stops the run only after a multiple of this many steps.
        counts_tokens: Whether the loss's weight is its scored tokens, though it reports no "nll".
        shown: The metrics that the terminal shows beside the loss, as it does their `eval_NAME`.
        loss_fn: The loss, as `Trainer` takes it.
        info: The `data` entry of `run.json`. It needs "name" and "fingerprint", and for the export
            "tokenizer", "bos_id" and "eos_id". `load_data` gives them all.
        batch_rows: The rows of a batch, including padding.
        evaluates: Whether there is held-out data.
        repeats_data: Whether the run is known to take more than one epoch.
        must_improve: Whether a fine-tune fails if its held-out loss never falls.
        rereads_init: Whether a resume may need the model that the run started from, as a reference.
        corpora: The tokenized files behind the batches.
    """

    reads_ahead: ClassVar[bool] = True
    ranked_by: ClassVar[str] = "loss"
    higher_is_better: ClassVar[bool] = False
    stop_every: int = 1
    counts_tokens: ClassVar[bool] = False
    shown: ClassVar[tuple[str, ...]] = ()
    loss_fn: LossFn
    info: dict[str, Any]
    batch_rows: int
    evaluates: bool
    repeats_data: bool = False
    must_improve: bool = False
    rereads_init: bool = False
    corpora: Sequence[Corpus] = ()

    @classmethod
    def variant(cls, config: Config) -> "type[Task]":
        """Return the class that suits the config's data, if the objective has several."""
        return cls

    @classmethod
    def reserved_bytes(cls, config: Config, model: TransformerConfig, devices: Mesh) -> int:
        """Estimate the bytes that a device holds outside the step, such as a teacher's weights."""
        return 0

    @classmethod
    def defaults(cls, choices: Choices) -> dict[str, Any]:
        """Return the objective's values for keys that the user omits. Refuse what it cannot do."""
        return {}

    @classmethod
    @abstractmethod
    def read_data(cls, setup: Setup) -> Any:
        """Read the data, and call those of `choices.batch`, `epochs` and `schedule` that apply."""

    @abstractmethod
    def __init__(self, setup: Setup, data: Any) -> None: ...

    def load(self) -> None:  # noqa: B027
        """Read other weights, before the step is compiled. `--check` does not call it."""

    def before_restore(  # noqa: B027
        self, trainer: Trainer, load_init: Callable[[], Transformer | None]
    ) -> None:
        """Do any work for a resumed run that needs the devices' memory, while that is free."""

    def start(  # noqa: B027
        self, trainer: Trainer, state: TrainState, load_init: Callable[[], Transformer | None]
    ) -> None:
        """Get ready for the first step, which is compiled by now.

        `state` is the first or the resumed one, and `load_init` reads the `init` model again.
        """

    def save(self, folder: RunFolder) -> None:  # noqa: B027
        """Write what a resume needs besides a checkpoint. Process 0 calls it, after `start`."""

    @abstractmethod
    def batch(self, step: int, policy: nnx.Module | None = None) -> AnyBatch:
        """Return a step's global batch. `policy` is the live model, valid until that step runs."""

    def batch_metrics(self, step: int) -> Record:
        """Return what to add to the metrics of the step whose `batch` has just been made.

        "tokens" gives the run's speed. "samples", a list of dicts, goes to `samples.jsonl`.
        """
        return {}

    @abstractmethod
    def batch_shapes(self, step: int) -> AnyBatch:
        """Return arrays, or their shapes, for which to compile the steps from `step` on."""

    def tuning_batch(self, step: int) -> AnyBatch:
        """Return a typical batch to time the kernels on. By default they get unpadded rows."""
        return {}

    @abstractmethod
    def evaluate(self, trainer: Trainer, state: TrainState) -> Record:
        """Measure the held-out figures, each as `eval_NAME`. It may add "samples"."""

    @heartbeat("evaluating")
    def held_out_loss(
        self, trainer: Trainer, state: TrainState, batches: Iterable[AnyBatch]
    ) -> float:
        """Average the loss over `batches`, without the router's losses."""
        return mean_loss(trainer, state, batches)

    def score(self, held_out: Record) -> float:
        """Return the figure that ranks a step, signed so that lower is better."""
        figure = held_out.get(f"eval_{self.ranked_by}", math.nan)
        return -figure if self.higher_is_better else figure

    def flops_per_token(self, batch: AnyBatch) -> float | None:
        """Count a placed batch's useful FLOPs per scored token, if they are known."""
        return None

    def fingerprint(self, step: int) -> str:
        """Return the checksum of the data that a checkpoint stores after `step` steps."""
        return self.info["fingerprint"]

    def check_resume(self, folder: RunFolder, step: int, saved: str) -> None:
        """Refuse to resume on other data than the checkpoint's, whose fingerprint is `saved`."""
        if self.fingerprint(step) != saved:
            raise UsageError(
                f"Cannot resume {folder.path}: {self.info['name']} is not the data that it was "
                "trained on, or its held-out files have changed. Pass that data with --data, or "
                "start a new run with another --out."
            )

    @abstractmethod
    def summary(self) -> Iterator[str]:
        """Yield the lines that describe the data before a run starts."""

    def examples(self) -> Iterator[str]:
        """Yield the lines that show the data in `train --check`."""
        return iter(())


def mean_loss(
    trainer: Trainer, state: TrainState, batches: Iterable[AnyBatch], metric: str = "nll"
) -> float:
    """Average a metric of the loss, or the loss itself if it reports no such metric."""
    launched = (trainer.evaluate(state, batch) for batch in batches)
    total = weights = 0.0
    # Each batch is fetched once the next is launched, so at most two are on the devices.
    for metrics, _ in itertools.pairwise(itertools.chain(launched, [None])):
        assert metrics
        loss, weight = jax.device_get((metrics.get(metric, metrics["loss"]), metrics["weight"]))
        total += float(loss) * float(weight)
        weights += float(weight)
    return total / weights if weights else math.nan
