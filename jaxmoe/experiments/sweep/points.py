"""Checking a sweep's points before any is trained, and giving them all the same tokens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxmoe.data.packing import PackedCorpus
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, format_override
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.run.job import Job, prepare
from jaxmoe.experiments.sweep.implied import built_values
from jaxmoe.experiments.sweep.keys import as_json
from jaxmoe.experiments.sweep.outcome import Outcome, common_figure, figure_mismatch, figures_in
from jaxmoe.experiments.sweep.results import as_text, key_of, varied_keys
from jaxmoe.experiments.sweep.runs import Point
from jaxmoe.experiments.sweep.targets import InputFiles, Settings, add_input_files
from jaxmoe.experiments.sweep.versions import Versions
from jaxmoe.experiments.tasks.distill import OnText
from jaxmoe.experiments.tasks.language_model import LanguageModel
from jaxmoe.experiments.tasks.rollouts import SamplingTask
from jaxmoe.models import TransformerConfig
from jaxmoe.utils.files import TrackedFile

_TOLERANCE = 0.01  # of the tokens, as steps are whole
_SHAPE_KEYS = ("data.batch_size", "data.seq_len")
_COUNTED_IN_STEPS = ("schedule.warmup_steps", "schedule.decay_steps", "eval_every")
_MASTER_BYTES = 4


class Survey(NamedTuple):
    """The checked points, each with the least size of its checkpoint, and what they read."""

    points: list[tuple[Point, int]]
    budgets: dict[str, float]
    versions: dict[str, str | int]
    inputs: InputFiles


class _Pace(NamedTuple):
    """How much a run reads in a step and in all: tokens, or prompts if it samples its answers."""

    per_step: float
    total: float
    multiple: int  # of which its steps must be one

    def steps_for(self, budget: float) -> int | None:
        """Return the steps that read `budget`, or None if no whole number comes close."""
        steps = round(budget / self.per_step / self.multiple) * self.multiple
        return steps if _is_close(steps * self.per_step, budget) else None


@dataclass
class Surveyor:
    """Prepares each point as `train` would. That starts JAX, so it runs in a child process.

    Attributes:
        budgets: The tokens that the sweep's earlier runs read, as `RunSweep` has them.
        versions: The commits and steps that they read.
        say: Gets the lines about the first point, such as the settings that a fine-tune chose.
    """

    config: Config
    budgets: dict[str, float]
    versions: Versions
    cpu_devices: int | None
    say: Say

    def survey(self, grid: Sequence[Settings]) -> Survey:
        self._groups: dict[str, Sequence[TrackedFile]] = {}
        # The seed changes neither the held-out tokens nor anything that a run chooses.
        unseeded = [{key: each[key] for key in each if key != "seed"} for each in grid]
        # The first to be checked sets the tokens, and a config's steps go with its own batch.
        own = {key: self.config.flat()[key] for key in _SHAPE_KEYS}
        ordered = sorted(
            unseeded, key=lambda each: sum(each.get(k, x) != x for k, x in own.items())
        )
        checked = {key: self._check(each) for key, each in {key_of(s): s for s in ordered}.items()}
        points = []
        for settings, each in zip(grid, unseeded, strict=True):
            point, size = checked[key_of(each)]
            config = point.outcome.config | {"seed": self.config.replace(settings).seed}
            outcome = point.outcome.model_copy(update={"config": config})
            points.append(
                (point.model_copy(update={"settings": settings, "outcome": outcome}), size)
            )
        return Survey(points, self.budgets, self.versions.known, InputFiles.of(self._groups))

    def _check(self, settings: Settings) -> tuple[Point, int]:
        given = self.config.replace(settings)
        try:
            job = self._prepare(given.replace(self.versions.pins(given)))
        except UsageError as error:
            outcome = Outcome(config=as_json(given.flat()))
            return Point(settings=settings, status="invalid", reason=str(error), outcome=outcome), 0
        if not job.task.evaluates:
            raise UsageError(
                "The runs are ranked on held-out data, and none is held out. Give data.eval_path, "
                "or more data with data.holdout above 0."
            )
        self.versions.keep(given, job.config)
        pinned = self.versions.pins(given)
        if matched := self._matched(settings, job):
            job = self._prepare(given.replace(matched | pinned))
        version = settings.get("init_step", settings.get("revision"))
        add_input_files(job, self._groups, "" if version is None else f" at {version}")
        config, info = as_json(job.config.flat()), job.task.info
        # The sweep measures a student's cross-entropy too, which no key of the objective changes.
        figures = figures_in({}, config) | ({"loss": None} if isinstance(job.task, OnText) else {})
        outcome = Outcome(
            config=config, data=info["fingerprint"], held_out=info["held_out"], figures=figures
        )
        size = job.info["trained_parameters"] * (_MASTER_BYTES + job.config.optimizer.state_bytes())
        assert isinstance(job.model, TransformerConfig)
        implied = built_values(job.config, job.model)
        point = Point(
            settings=settings, matched=matched, pinned=pinned, implied=implied, outcome=outcome
        )
        return point, size

    def _prepare(self, config: Config) -> Job:
        job = prepare(config, cpu_devices=self.cpu_devices, say=self.say)
        self.say = lambda _: None
        return job

    def _matched(self, settings: Settings, job: Job) -> dict[str, Any]:
        """Return the steps that read the sweep's tokens, and the same schedule over those."""
        given = self.config.replace(settings)
        pace, length = _pace(given, job), as_text([given.steps, _epochs(given)])
        if _is_close(pace.total, budget := self.budgets.setdefault(length, pace.total)):
            return {}
        if (steps := pace.steps_for(budget)) is None:
            raise _unequal(settings, given, pace, budget)
        matched = {"steps": steps} | ({"epochs": None} if given.epochs else {})
        chosen = job.config.flat()
        for key in _COUNTED_IN_STEPS:
            # What a run derives from its steps follows by itself.
            is_derived = given.init or key == "schedule.decay_steps"
            if chosen.get(key) and (key in given.given_keys() or not is_derived):
                scaled = round(chosen[key] * steps / job.config.steps / pace.multiple)
                matched[key] = max(scaled, 1) * pace.multiple
        return matched


def _epochs(config: Config) -> float | None:
    """Return the epochs that set a run's length. A fine-tune takes one by default."""
    return config.epochs or (1.0 if config.init and "steps" not in config.given_keys() else None)


def _pace(given: Config, job: Job) -> _Pace:
    task, data = job.task, job.config.data
    if isinstance(task, SamplingTask):
        per_step = data.batch_size / task.group / task.stop_every
        per_epoch: float = len(task.prompts.train)
    else:
        assert isinstance(task, LanguageModel)
        dataset, per_row = task.dataset, 0.0
        for share, source in zip(dataset.shares, dataset.sources, strict=True):
            corpus = source.train.corpus
            is_padded = isinstance(corpus, PackedCorpus) or dataset.whole_epochs
            per_row += share * (corpus.size / corpus.rows if is_padded else data.seq_len)
        per_epoch = per_row * dataset.train_rows
        per_step = per_epoch / dataset.epoch_steps
    epochs = _epochs(given)
    total = epochs * per_epoch if epochs else job.config.steps * per_step
    return _Pace(per_step, total, task.stop_every)


def _is_close(amount: float, budget: float) -> bool:
    return abs(amount - budget) <= _TOLERANCE * budget


def _unequal(settings: Settings, given: Config, pace: _Pace, budget: float) -> UsageError:
    """Refuse a point whose steps are too coarse, and find a length that suits it."""
    key, length = ("epochs", epochs) if (epochs := _epochs(given)) else ("steps", given.steps)
    longer = next(
        n for n in itertools.count(int(length) + 1) if pace.steps_for(budget * n / length)
    )
    return UsageError(
        f"With {describe(settings)}, the same data as the other runs' takes "
        f"{budget / pace.per_step:.2f} steps, and no whole number is within {_TOLERANCE:.0%} of "
        f"that. Use --set {key}={longer}."
    )


def describe(settings: Settings) -> str:
    return ", ".join(format_override(key, value) for key, value in settings.items())


def check_comparable(points: Sequence[Point], folder: Path) -> None:
    """Refuse points whose held-out figures could not be ranked together."""
    first, *others = points
    alone = "or train them with `jaxmoe train`, and compare with `jaxmoe eval RUN --data FILE`"
    for other in (point for point in others if not point.outcome.has_tokens_of(first.outcome)):
        keys = varied_keys([first.settings, other.settings])
        keys = [key for key in keys if key.startswith(("data", "init", "objective"))] or keys
        fix = "Give all the same data.eval_path and tokenizer, and score the same tokens of it"
        if "data.seq_len" in keys and not first.outcome.config.get("data.eval_path"):
            fix = "Add --set data.holdout_rows=1000000 to score all held-out documents whole"
        one, two = (describe({key: point.value(key) for key in keys}) for point in (first, other))
        where = f", and use another folder than {folder}" * (first.status != "pending")
        raise UsageError(
            f"The runs with {one} and with {two} would be scored on different held-out tokens, so "
            f"they cannot be ranked. {fix}{where}; {alone}."
        )
    outcomes = [point.outcome for point in points]
    if not common_figure(outcomes):
        raise UsageError(
            f"The runs cannot be ranked, as {figure_mismatch(outcomes)}. Give that one value, "
            f"{alone}."
        )
