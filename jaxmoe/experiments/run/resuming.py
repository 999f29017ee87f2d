"""Where a run stands, and whether a config may carry it on."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, build, load_config
from jaxmoe.experiments.config.loading import parse_toml
from jaxmoe.experiments.run.folder import RunFolder
from jaxmoe.experiments.run.job import Job
from jaxmoe.training import Trainer, TrainState

# These give a checkpoint's arrays and its position in the data their meaning.
_FIXED = {"seed", "frozen", "model.", "router.kind", "router.k", "optimizer.kind"}
_FIXED |= {"optimizer.moments"}
_FIXED |= {"data.seq_len", "data.batch_size", "data.holdout", "data.holdout_rows"}
# So do these, but the run reads its own copies of them, so the originals may move or go.
_COPIED = {"init", "data.tokenizer"}
_UNSET = {"optimizer.moments": "fp32"}


@dataclass(frozen=True)
class Position:
    """Steps taken, and how many of them were not skipped: the schedule counts those."""

    step: int = 0
    updates: int = 0

    def extra(self, job: Job) -> dict[str, object]:
        """What a checkpoint holds besides the trainer's state."""
        rows = self.step * job.config.data.batch_size
        data = {"rows_read": rows, "fingerprint": job.dataset.fingerprint}
        return {"config": job.config.to_toml(), "updates": self.updates, "data": data}


def find_position(job: Job, folder: RunFolder, say: Callable[[str], None]) -> Position:
    """The newest whole checkpoint's position, if `job` continues the same run."""
    checkpoints = Checkpoints(folder.checkpoints)
    step = checkpoints.newest(say)
    old, new = (_UNSET | config.flat() for config in (saved_config(checkpoints, step), job.config))
    extra = checkpoints.extra(step)
    changes = {
        key: f"{key} from {old.get(key, 'unset')} to {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key)
        and not (key in _COPIED and _moved(old.get(key, ""), new.get(key, "")))
    }
    for key, change in changes.items():
        toggled = key == "data.eval_path" and not (key in old and key in new)
        if toggled or key in _FIXED | _COPIED or f"{key.partition('.')[0]}." in _FIXED:
            raise UsageError(
                f"Cannot resume {folder.path}: the config changes {change}. Undo that, or start "
                "a new run with another --out."
            )
    if extra["data"]["fingerprint"] != job.dataset.fingerprint:
        raise UsageError(
            f"Cannot resume {folder.path}: {job.dataset.train.name} is not the data that it was "
            "trained on. Pass that data with --data, or start a new run with another --out."
        )
    if step > job.config.steps:
        raise UsageError(
            f"{folder.path} is at step {step}, past --steps {job.config.steps}. Ask for more steps."
        )
    say(f"Resuming {folder.path} from step {step}, its newest whole checkpoint.")
    if changes and step < job.config.steps:
        say(f"Changed: {'; '.join(changes.values())}.")
    return Position(step, extra["updates"])


def saved_config(checkpoints: Checkpoints, step: int) -> Config:
    """The config that the run had when it saved `step`."""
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


def restore(job: Job, trainer: Trainer, folder: RunFolder, step: int) -> TrainState:
    """The state at `step`. A loss scale that the config adds or changes starts afresh."""
    checkpoints = Checkpoints(folder.checkpoints)
    old, new = build.loss_scale(saved_config(checkpoints, step)), build.loss_scale(job.config)
    return trainer.restore(folder.checkpoints, step=step, reset_loss_scale=old != new)


def _moved(old: str, new: str) -> bool:
    """Whether one path is gone, and the other has its name. Hub names are never absolute."""
    paths = Path(old), Path(new)
    named_alike = paths[0].name == paths[1].name and any(path.is_absolute() for path in paths)
    return named_alike and not all(map(os.path.exists, paths))
