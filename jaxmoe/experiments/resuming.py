"""Where a run stands, and whether a config may carry it on."""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.job import Job
from jaxmoe.training.checkpoint import Checkpoints

# These give a checkpoint's arrays and its position in the data their meaning.
_FIXED = {"seed", "init", "frozen", "model.", "router.kind", "router.k", "optimizer.kind"}
_FIXED |= {"data.seq_len", "data.batch_size", "data.holdout", "data.holdout_rows"}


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
    extra = checkpoints.extra(step)
    if not isinstance(extra, dict) or not {"config", "updates", "data"} <= extra.keys():
        raise UsageError(f"Step {step} in {folder.checkpoints} was not saved by jaxmoe train.")
    old, new = load_config(None, tomllib.loads(extra["config"])).flat(), job.config.flat()
    changes = {
        key: f"{key} from {old.get(key, 'unset')} to {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key)
    }
    for key, change in changes.items():
        toggled = key == "data.eval_path" and not (key in old and key in new)
        if toggled or key in _FIXED or f"{key.partition('.')[0]}." in _FIXED:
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
    if changes:
        say(f"Changed: {'; '.join(changes.values())}.")
    return Position(step, extra["updates"])
