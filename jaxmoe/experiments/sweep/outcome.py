"""What a run reached on its held-out data, and which other runs that can be compared with."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import pydantic

from jaxmoe.data.text import read_text
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config.loading import MAX_CONFIG_BYTES, dotted_items
from jaxmoe.experiments.config.syntax import parse_toml
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Record
from jaxmoe.experiments.sweep.keys import as_json, is_among
from jaxmoe.experiments.sweep.results import Size, varied_keys

_LARGEST = 1e100  # sums and squares of larger numbers could overflow
_DIVERGED_RISE = 1.5  # of both the training and the held-out loss, over where they began
_DIVERGED_SKIPS = 10
_REFERENCE = ("init", "revision", "init_step")
_SAMPLING = ("temperature", "top_k", "top_p", "max_completion_length")
_REWARD = tuple(f"objective.{key}" for key in ("rewards", "reward_weights", *_SAMPLING))

Number = Annotated[float, pydantic.Field(gt=-_LARGEST, lt=_LARGEST)]


class Figure(NamedTuple):
    """A held-out figure: whose metric it is, and the config keys that change its meaning."""

    objective: str
    metric: str
    defined_by: tuple[str, ...] = ()
    sign: int = 1  # -1 if higher is better


# Runs are ranked by the first that means the same for all. None includes the router's losses.
FIGURES = {
    "divergence": Figure("distill", "eval_loss", ("objective",)),
    "loss": Figure("sft", "eval_loss"),
    "DPO loss": Figure("dpo", "eval_loss", ("objective", *_REFERENCE)),
    "accuracy": Figure("dpo", "eval_reward_accuracy", _REFERENCE, sign=-1),
    "reward": Figure("grpo", "eval_reward", _REWARD, sign=-1),
}


class Outcome(pydantic.BaseModel, frozen=True):
    """A run's settings and held-out figures. Before it has trained, the figures are None.

    Attributes:
        config: Its settings, by dotted key.
        data: The fingerprint of its data.
        held_out: The digest of its held-out tokens, which runs of release 0.1 lack.
        is_custom: Whether it has a model, a loss or batches that its config does not describe.
        figures: Its values of `FIGURES` at `step`.
        initial: Those of a fine-tune before its first step.
        step: The step that it is judged at: the last evaluated, or with early stopping the best.
        tokens: The scored tokens that it had trained on by then, at a cost of `flops`.
        last_step: The step that it has reached.
        divergence: How it diverged, if it did.
    """

    config: dict[str, Any]
    data: str = ""
    held_out: str | None = None
    is_custom: bool = False
    figures: dict[str, Number | None] = {}
    initial: dict[str, Number | None] = {}
    step: Size = 0
    tokens: Number = 0
    flops: Number = 0
    last_step: Size = 0
    stopped_early: bool = False
    divergence: str = ""

    @property
    def seed(self) -> int:
        seed = self.config.get("seed")
        return seed if isinstance(seed, int) else 0

    @property
    def is_finished(self) -> bool:
        return self.stopped_early or self.last_step == self.config.get("steps", self.last_step)

    def has_tokens_of(self, other: "Outcome") -> bool:
        """Tell whether both runs are scored on the same held-out tokens."""
        if self.held_out and other.held_out:
            return self.held_out == other.held_out
        # Without the digest, only the same data, split and cut in the same way, proves it.
        reading = [
            {key: x for key, x in each.config.items() if is_among(key, ("data",))}
            | {"data.path": each.data, "data.batch_size": None}
            for each in (self, other)
        ]
        return bool(self.data) and reading[0] == reading[1]

    def definition(self, figure: str) -> dict[str, Any]:
        """Return the settings that decide what `figure` means in this run."""
        keys = FIGURES[figure].defined_by
        return {key: value for key, value in self.config.items() if is_among(key, keys)}


def common_figure(outcomes: Sequence[Outcome]) -> str | None:
    """Return the first figure that all runs have, with one meaning."""
    for name in FIGURES:
        if all(name in outcome.figures for outcome in outcomes) and not _redefining(name, outcomes):
            return name
    return None


def figure_mismatch(outcomes: Sequence[Outcome]) -> str:
    """Say why the runs have no `common_figure`."""
    shared = [name for name in FIGURES if all(name in outcome.figures for outcome in outcomes)]
    if not shared:
        return "their objectives have different held-out figures"
    keys = " and ".join(_redefining(shared[-1], outcomes))
    return f"what the held-out {shared[-1]} measures depends on {keys}"


def _redefining(figure: str, outcomes: Sequence[Outcome]) -> list[str]:
    return varied_keys([outcome.definition(figure) for outcome in outcomes])


def figures_in(row: Record, config: dict[str, Any], prefix: str = "") -> dict[str, float | None]:
    """Return the objective's figures in a row of metrics. One that is missing is None."""
    kind = config.get("objective.kind", "sft")
    own = {name: figure for name, figure in FIGURES.items() if figure.objective == kind}
    return {name: _finite(row.get(prefix + figure.metric)) for name, figure in own.items()}


def read_rows(folder: RunFolder) -> Iterator[Record]:
    """Yield a run's metrics. Where a stored run logged no `flops`, derive them from its speed."""
    devices = folder.read_info().get("devices") if folder.info.is_file() else None
    for row in folder.read_metrics() if folder.metrics.is_file() else ():
        tflops, tokens, rate = (
            _finite(row.get(k)) for k in ("tflops", "tokens", "tokens_per_second")
        )
        if "flops" not in row and tflops and tokens and rate and isinstance(devices, list):
            row["flops"] = tflops * 1e12 * len(devices) * tokens / rate
        yield row


def read_outcome(folder: RunFolder) -> Outcome:
    """Read how far a run has come. Figures of custom batches or a custom loss are left out."""
    config = _read_config(folder)
    info = folder.read_info() if folder.info.is_file() else {}
    first: Record = {}
    last: Record = {}
    evaluated: list[Record] = []
    spent, skips = {"tokens": 0.0, "flops": 0.0}, 0
    for last in read_rows(folder):
        first = first or last
        spent = {key: total + (_finite(last.get(key)) or 0) for key, total in spent.items()}
        # While a loss scale can still fall, skipping is routine.
        is_stuck = last.get("skipped") and (_finite(last.get("loss_scale")) or 1) <= 1
        skips = skips + 1 if is_stuck else 0
        if "eval_loss" in last or "eval_reward" in last:
            evaluated.append({key: last[key] for key in last if key != "load"} | spent)
    judged = _judged(evaluated, config)
    own, data = info.get("own", ()), info.get("data", {})
    is_unknown = "batches" in own or ("loss_fn" in own and "nll" not in last)
    divergence = _divergence(first, judged)
    if skips >= min(_DIVERGED_SKIPS, max(last.get("step", 1), 1)):
        divergence = f"its gradients are not finite from step {last['step'] - skips + 1:,} on"
    return Outcome(
        config=config,
        data=str(data.get("fingerprint", "")),
        held_out=str(data["held_out"]) if data.get("held_out") else None,
        is_custom=bool(own),
        figures={} if is_unknown else figures_in(judged, config),
        initial=figures_in(first, config, "initial_"),
        step=judged.get("step", 0),
        tokens=_finite(judged.get("tokens")) or 0,
        flops=_finite(judged.get("flops")) or 0,
        last_step=last.get("step", 0),
        stopped_early=bool(last.get("stopped_early")),
        divergence=divergence,
    )


def _read_config(folder: RunFolder) -> dict[str, Any]:
    """Read the settings without checking them, as a run may come from another release."""
    with suppress(UsageError, OSError, ValueError, RecursionError):
        if folder.config.is_file():
            tables = parse_toml(read_text(folder.config, MAX_CONFIG_BYTES, ""))
            return as_json(dict(dotted_items(tables)))
    return {}


def _judged(evaluated: list[Record], config: dict[str, Any]) -> Record:
    """Return the last evaluated row, or the best if the run is meant to stop early at that."""

    def score(row: Record) -> float:
        name, value = next(iter(figures_in(row, config).items()), ("", None))
        return math.inf if value is None else FIGURES[name].sign * value

    if config.get("early_stopping_patience"):
        return min(evaluated, key=score, default={})
    return evaluated[-1] if evaluated else {}


def _divergence(first: Record, judged: Record) -> str:
    if "eval_loss" not in judged:
        return ""
    if (held_out := _finite(judged["eval_loss"])) is None:
        return f"its held-out loss at step {judged['step']:,} is not finite"
    began, ended = _finite(first.get("loss")), _finite(judged.get("loss"))
    start = _finite(first.get("initial_eval_loss")) or began
    # Overfitting and forgetting raise only the held-out loss.
    if start and began and ended and min(held_out / start, ended / began) > _DIVERGED_RISE:
        return f"its loss rose from {start:.4g} to {held_out:.4g}"
    return ""


def _finite(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else None
