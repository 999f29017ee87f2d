"""Resuming a run: the step to start from, the settings that may change, and the state."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, build
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Record, Say
from jaxmoe.experiments.folder.saved import Scores, saved_config, saved_scores, with_old_defaults
from jaxmoe.experiments.run.job import Job
from jaxmoe.training import Trainer, TrainState
from jaxmoe.utils.progress import heartbeat

# A resume cannot change these: a checkpoint's arrays and its position in the data depend on them.
_FIXED = {"seed", "frozen", "model.", "router.kind", "router.k", "optimizer.kind"}
_FIXED |= {"optimizer.moments", "optimizer.whole_stacks", "lora.", "objective."}
_FIXED |= {"init_step", "init_adapters"}
_FIXED |= {"data.seq_len", "data.batch_size", "data.holdout", "data.holdout_rows"}
# Nor these, but the run has copies of their files, so the originals may be moved or deleted.
_COPIED = {"init", "data.tokenizer"}
_UNSET = {"optimizer.moments": "fp32", "objective.kind": "sft"}


@dataclass(frozen=True)
class Position:
    """A run's progress. The schedule counts `updates`: the steps that were not skipped.

    `unevaluated` is the step's row if its evaluation failed, which a resume then makes up for.
    """

    step: int = 0
    updates: int = 0
    scores: Scores = field(default_factory=Scores)
    unevaluated: Record | None = None

    def is_end(self, config: Config) -> bool:
        """Tell whether a run has nothing left to do."""
        return (self.step == config.steps or self.scores.stops(config)) and not self.unevaluated

    def extra(self, job: Job) -> dict[str, object]:
        """Return the JSON that a checkpoint stores beside the trainer's state."""
        rows = self.step * job.config.data.batch_size
        data = {"rows_read": rows, "fingerprint": job.task.fingerprint(self.step)}
        config, scores = job.config.to_toml(), self.scores.model_dump()
        extra = {"config": config, "updates": self.updates, "data": data, "held_out": scores}
        # As text, since a row may hold NaN.
        return extra | ({"unevaluated": json.dumps(self.unevaluated)} if self.unevaluated else {})


def find_position(job: Job, folder: RunFolder, say: Say) -> Position:
    """Return the newest intact checkpoint's position. Refuse a `job` that is another run."""
    checkpoints = Checkpoints(folder.checkpoints)
    step = checkpoints.newest(say)
    saved = with_old_defaults(saved_config(checkpoints, step), folder)
    old, new = (_UNSET | config.flat() for config in (saved, job.config))
    extra = checkpoints.extra(step)
    changes = {
        key: f"{key} from {old.get(key, 'unset')} to {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key)
        and not (key in _COPIED and _moved(old.get(key, ""), new.get(key, "")))
    }
    if job.config.lora and job.config.init and "init" in old and _init_is_base(job):
        changes.pop("init", None)  # the checkpoint's fingerprints prove the base, whatever its name
    free = {f"objective.{key}" for key in job.config.objective.may_change} | {"lora.offload"}
    for key, change in changes.items():
        if key in free:
            continue
        toggled = key == "data.eval_path" and not (key in old and key in new)
        if toggled or key in _FIXED | _COPIED or f"{key.partition('.')[0]}." in _FIXED:
            raise UsageError(
                f"Cannot resume {folder.path}: the config changes {change}. Undo that, or start "
                "a new run with another --out."
            )
    job.task.check_resume(folder, step, extra["data"]["fingerprint"])
    if step > job.config.steps:
        raise UsageError(
            f"{folder.path} is at step {step}, past --steps {job.config.steps}. Ask for more steps."
        )
    say(f"Resuming {folder.path} from step {step}, its newest whole checkpoint.")
    if changes and step < job.config.steps:
        say(f"Changed: {'; '.join(changes.values())}.")
    scores = saved_scores(checkpoints, step)
    if "data.eval_path" in changes:  # losses on other data cannot be compared
        scores = Scores()
    return Position(step, extra["updates"], scores, json.loads(extra.get("unevaluated", "null")))


@heartbeat("reading the checkpoint")
def restore(job: Job, trainer: Trainer, folder: RunFolder, step: int) -> TrainState:
    """Read the state at `step`. A loss scale that the config adds or changes starts afresh."""
    checkpoints = Checkpoints(folder.checkpoints)
    old, new = build.loss_scale(saved_config(checkpoints, step)), build.loss_scale(job.config)
    # No checkpoint holds LoRA's base. Its experts move only once the loaded model is freed, or
    # the devices would hold them twice.
    state = trainer.restore(
        folder.checkpoints,
        step,
        reset_loss_scale=old != new,
        seed=job.config.seed,
        weights=job.load_weights(adapters=False) if job.config.lora else None,
        placed=False,
    )
    if job.config.rebalance_every == 0:
        return state
    return trainer.rebalance(state, trainer.placement().from_json(checkpoints.placement(step)))


def _init_is_base(job: Job) -> bool:
    """Tell whether LoRA's base is read from `init`. A stage's is only if that names a model."""
    stage = job.stage
    return not stage or bool(stage.lineage.base and stage.base_config(job.config) == job.config)


def _moved(old: str, new: str) -> bool:
    """Tell whether two paths name one folder that has moved. Hub names are never absolute."""
    paths = Path(old), Path(new)
    named_alike = paths[0].name == paths[1].name and any(path.is_absolute() for path in paths)
    return named_alike and not all(map(os.path.exists, paths))
