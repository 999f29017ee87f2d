"""What a run stores beside each checkpoint's arrays: its config and its held-out losses."""

import math

from pydantic import BaseModel, ValidationError

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, load_config
from jaxmoe.experiments.config.syntax import parse_toml
from jaxmoe.experiments.folder.files import RunFolder


class Scores(BaseModel, frozen=True):
    """A fine-tune's held-out loss before its first step, and the best of any saved step.

    A figure that should rise, such as a reward, is stored negated. Under early stopping, `stale`
    counts the evaluations since the last one that improved.
    """

    initial: float | None = None
    best: float | None = None
    best_step: int | None = None
    stale: int = 0

    @property
    def never_fell(self) -> bool:
        """Tell whether no saved step has a lower held-out loss than the base model."""
        return self.initial is not None and (self.best is None or self.best >= self.initial)

    def stops(self, config: Config) -> bool:
        """Tell whether a run with these scores has run out of patience."""
        return self.stale >= (config.early_stopping_patience or math.inf)

    def after(self, loss: float, step: int, config: Config) -> "Scores":
        """Add the held-out loss of a step that is saved if it is the best. NaN never is."""
        best, stale = math.inf if self.best is None else self.best, 0
        if config.early_stopping_patience:
            improved = loss < best - (config.early_stopping_threshold or 0)
            # A last step between two regular evaluations does not count: a longer run has none.
            stale = 0 if improved else self.stale + (step % config.eval_every == 0)
        new_best = {"best": loss, "best_step": step} if loss < best else {}
        return self.model_copy(update=new_best | {"stale": stale})


def saved_scores(checkpoints: Checkpoints, step: int) -> Scores:
    """Read the held-out losses that the run had when it saved `step`."""
    try:
        return Scores.model_validate(checkpoints.extra(step).get("held_out", {}))
    except (AttributeError, ValidationError):
        raise UsageError(f"Step {step} in {checkpoints.path} has damaged losses.") from None


def saved_config(checkpoints: Checkpoints, step: int) -> Config:
    """Read the config that the run had when it saved `step`."""
    extra = checkpoints.extra(step)
    match extra:
        case {"config": str(text), "updates": int(updates), "data": {"fingerprint": str()}}:
            try:
                values = parse_toml(text)
            except ValueError:
                values = None
            if values is not None and 0 <= updates <= step:
                return load_config(None, values)
    raise UsageError(f"Step {step} in {checkpoints.path} was not saved by jaxmoe train.")


def with_old_defaults(stored: Config, folder: RunFolder) -> Config:
    """Fill in keys that did not exist when a run began, with the behaviour that it had then."""
    on_gpus = folder.read_info().get("platform") == "gpu"
    old = {"tf32": on_gpus and stored.precision == "fp32"}
    if stored.optimizer.kind == "adafactor":
        old["optimizer.whole_stacks"] = True
    return stored.replace({key: value for key, value in old.items() if key not in stored.flat()})
