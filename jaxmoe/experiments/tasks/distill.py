"""Distillation: training a student on a teacher's next-token distributions."""

import functools
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from flax import nnx
from jax.sharding import Mesh

from jaxmoe.data.prompts import holds_prompts
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.config.objectives import DistillConfig
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Record
from jaxmoe.experiments.tasks.choices import Choices
from jaxmoe.experiments.tasks.language_model import LanguageModel, batch_flops_per_token
from jaxmoe.experiments.tasks.rollouts import SamplingTask, length_metrics, refuse_unread_keys
from jaxmoe.experiments.tasks.task import AnyBatch, Setup, Task, mean_loss
from jaxmoe.experiments.tasks.teacher import Teacher, TeacherFiles
from jaxmoe.experiments.trained.export_files import byte_source
from jaxmoe.models import Source, TransformerConfig
from jaxmoe.models.distillation import distillation_loss
from jaxmoe.training import Trainer, TrainState
from jaxmoe.utils.units import format_bytes

_INPUTS = ("tokens", "labels", "mask", "segments")
_SHOWN = 4  # held-out answers that each evaluation adds to `samples.jsonl`
_teacher_files = functools.lru_cache(4)(TeacherFiles)  # the fitter asks for them many times


class Distill(Task):
    """Adds a teacher to the batches of another task, and takes the divergence from it as the loss.

    A subclass also inherits from that task, which `super()` therefore reaches.
    """

    # The teacher's collectives must be launched in the same order on every process.
    reads_ahead = False
    counts_tokens = True

    @classmethod
    def variant(cls, config: Config) -> type[Task]:
        return OnSamples if holds_prompts(config.data) else OnText

    @classmethod
    def defaults(cls, choices: Choices) -> dict[str, Any]:
        if choices.transformer.mtp_layers:
            raise UsageError(
                "Distillation has no targets for prediction layers. Remove model.mtp_layers."
            )
        _teacher_files.cache_clear()  # they may have changed since this process's last run
        return _teacher_files(_keys(choices.config)).pin

    @classmethod
    def reserved_bytes(cls, config: Config, model: TransformerConfig, devices: Mesh) -> int:
        teacher = Teacher(_teacher_files(_keys(config)), config, devices)
        return teacher.reserved_bytes + super().reserved_bytes(config, model, devices)

    @classmethod
    def read_data(cls, setup: Setup) -> Any:
        choices = setup.choices
        files = _teacher_files(_keys(choices.config))
        choices.set(files.pin)  # a branch or "best" may move
        for line in files.cautions:
            setup.say(f"Teacher: {line}")
        if setup.tokenizer_files:  # before the data is tokenized, which may take long
            files.check_tokenizer(setup.tokenizer_files, choices.transformer.vocab_size)
        return files, super().read_data(setup)

    def __init__(self, setup: Setup, data: Any) -> None:
        files, data = data
        super().__init__(setup, data)  # type: ignore[safe-super]
        config = setup.choices.resolved
        if not setup.tokenizer_files:  # the data shows whether its ids are bytes
            tokenizer = byte_source() if self.info["tokenizer"] else Source()
            files.check_tokenizer(tokenizer, setup.choices.transformer.vocab_size)
        self.teacher, self._objective = Teacher(files, config, setup.devices), _keys(config)
        self.info["teacher"] = files.describe()
        self.loss_fn = functools.partial(
            distillation_loss,
            beta=self._objective.beta,
            temperature=self._objective.temperature,
            teacher_scale=files.model.logit_scale,
            teacher_cap=files.model.logit_cap,
            **config.loss.given("mtp_coef"),
        )

    def load(self) -> None:
        self.teacher.load()

    def start(self, trainer: Trainer, state: TrainState, load_init: Callable) -> None:
        self._trainer = trainer

    @abstractmethod
    def tokens(self, step: int, policy: nnx.Module | None) -> AnyBatch:
        """Return a step's batch, without the teacher's outputs."""

    def batch(self, step: int, policy: nnx.Module | None = None) -> AnyBatch:
        return self.annotated(self.tokens(step, policy))

    def annotated(self, batch: AnyBatch) -> AnyBatch:
        return self.teacher.annotate(self._trainer, _inputs(batch))

    def batch_shapes(self, step: int) -> AnyBatch:
        batch = _inputs(super().batch_shapes(step))  # type: ignore[safe-super]
        return batch | self.teacher.output_shapes(batch)

    def held_out_loss(self, trainer: Trainer, state: TrainState, batches: Any) -> float:
        return mean_loss(trainer, state, map(self.annotated, batches), "divergence")

    def fingerprint(self, step: int) -> str:
        return f"{super().fingerprint(step)} {self.teacher.fingerprint}"

    def check_resume(self, folder: RunFolder, step: int, saved: str) -> None:
        files, old = self.teacher.files, folder.read_info()["data"].get("teacher", {})
        if not files.has_settings_of(old) or saved.split()[-1] != self.teacher.fingerprint:
            raise UsageError(
                f"Cannot resume {folder.path}: the weights or the config.json of {files.name} are "
                f"not those of the teacher that it was trained with, {old.get('name')}. Set "
                "objective.teacher to that model, or start a new run with another --out. A change "
                "to or from fp16 also changes the teacher."
            )
        super().check_resume(folder, step, saved)

    def summary(self) -> Iterator[str]:
        yield from super().summary()  # type: ignore[safe-super]
        teacher, beta = self.teacher, self._objective.beta
        held = format_bytes(teacher.weight_bytes(teacher.sharded))
        yield f"Teacher: {teacher.files.describe()['name']}; {held} of weights on each device"
        named = {0: "KL(teacher, student)", 1: "KL(student, teacher)"}
        loss = named.get(beta, f"the Jensen-Shannon divergence at beta = {beta:g}")  # type: ignore[call-overload]
        on = "the student's own answers" if isinstance(self, SamplingTask) else "the data's tokens"
        yield f"  the loss is {loss}, on {on}"


class OnText(Distill, LanguageModel):
    """Scores the tokens of text, and the answers of conversations."""

    @classmethod
    def read_data(cls, setup: Setup) -> Any:
        if (
            _keys(setup.choices.config).max_completion_length
            != DistillConfig().max_completion_length
        ):
            warnings.warn(
                "objective.max_completion_length changes nothing: the data has text or answers, so "
                "none are sampled. To sample, give prompts alone.",
                stacklevel=2,
            )
        return super().read_data(setup)

    def tokens(self, step: int, policy: nnx.Module | None) -> AnyBatch:
        return self.dataset.batch(step)

    def flops_per_token(self, batch: AnyBatch) -> float | None:
        forward = batch_flops_per_token(self.teacher.files.model, batch) / 3
        return forward + (super().flops_per_token(batch) or 0)


class OnSamples(Distill, SamplingTask):
    """Scores the answers that the student samples for prompts: on-policy distillation."""

    @classmethod
    def defaults(cls, choices: Choices) -> dict[str, Any]:
        refuse_unread_keys(choices.config)
        # It would depend on the microbatches, as the answers' lengths are not known beforehand.
        return super().defaults(choices) | {"loss.balance_coef": 0.0}

    def tokens(self, step: int, policy: nnx.Module | None) -> AnyBatch:
        self._rollouts = self.draw(policy, step)
        return self.pack(self._rollouts)

    def batch_metrics(self, step: int) -> Record:
        return length_metrics(self._rollouts.samples)

    def evaluate(self, trainer: Trainer, state: TrainState) -> Record:
        drawn = list(self.held_out(trainer.view(state)))
        shown = range(len(drawn[0].samples))[:_SHOWN]
        return {
            "eval_loss": self.held_out_loss(trainer, state, map(self.pack, drawn)),
            "samples": [self.show(drawn[0], i) | {"held_out": True} for i in shown],
        }


def _keys(config: Config) -> DistillConfig:
    assert isinstance(config.objective, DistillConfig)
    return config.objective


def _inputs(batch: AnyBatch) -> dict[str, Any]:
    return {name: batch[name] for name in _INPUTS if name in batch}
