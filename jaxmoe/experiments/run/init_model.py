"""The model that a run starts from: a Hugging Face model, or a step of another run."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, load_config
from jaxmoe.experiments.dataset import check_assets
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.files import names_run
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.trained.base import with_base_storage
from jaxmoe.experiments.trained.inheriting import describe_start, resume_stage, start_stage
from jaxmoe.experiments.trained.stage import Stage
from jaxmoe.models import Source, TransformerConfig, read_source
from jaxmoe.models.hf.hub import is_commit
from jaxmoe.utils.files import is_run, near_folder, refuse_sweep


@dataclass(frozen=True)
class InitModel:
    """What start-up knows of `init`. A run from scratch has none of it.

    Attributes:
        model: Its architecture.
        source: Its config and tokenizer files.
        balance_coef: The default of `loss.balance_coef`.
        stage: Loads its weights, if it is a run.
    """

    model: TransformerConfig | None = None
    source: Source | None = None
    balance_coef: float | None = None
    stage: Stage | None = None


def read_init(given: Config, earlier: RunFolder | None, say: Say) -> tuple[Config, InitModel]:
    """Read `init`, and pin its commit or step in the config. A resumed run reads its own copies."""
    if not given.init:
        return given, InitModel()
    if earlier and (kept := Stage.of(earlier)):
        config = resume_stage(given, kept)
        if kept.original and kept.lineage.base:
            kept.original = with_base_storage(kept.original, kept.base_config(config))
        coef = _used_coef(earlier, kept.lineage.balance_coef)
        return config, InitModel(kept.model, kept.source, coef, kept)
    if not earlier and names_run(given.init):
        config, stage = start_stage(given)
        stage.find_base()
        for line in describe_start(config, given, stage):
            say(line)
        return config, InitModel(stage.model, stage.source, stage.lineage.balance_coef, stage)

    check_is_model(given)
    if earlier and earlier.source.is_dir():
        source = with_base_storage(read_source(earlier.source), given)
    else:
        source = read_source(given.init, revision=given.revision)
    if not earlier:
        check_assets(source)
    if source.commit:
        given = _at_commit(given, source.commit)
        since = ", as when the run began" if earlier else ""
        say(f"Files: the hub's, at commit {source.commit}{since}")
    coef = _used_coef(earlier, source.training_balance_coef)
    return given, InitModel(source.config, source, coef)


def check_is_model(config: Config) -> None:
    """Refuse a run's checkpoint as `init`, and the keys that only a run takes."""
    path = Path(str(config.init))
    refuse_sweep(path)
    for folder in (path, path.parent):
        if folder.name == "checkpoints" and is_run(folder.parent):
            raise UsageError(
                f"{path} is part of a run. Give --init {folder.parent}, and the step with --step."
            )
    if config.init_step is not None:
        raise UsageError(
            f"{path} is not a run's folder, so it has no step {config.init_step}. Check its name, "
            f"or leave out --step; --steps sets how long to train.{near_folder(path)}"
        )
    if config.init_adapters:
        raise UsageError(
            f"{path} is not a run's folder. Check its name, or remove init_adapters."
            f"{near_folder(path)}"
        )


def _at_commit(config: Config, commit: str) -> Config:
    """Record the commit that the run starts from, since a branch or a tag may move."""
    if is_commit(config.revision) and config.revision != commit:
        raise UsageError(
            f"The run began at commit {commit} of {config.init}, not at {config.revision}. "
            "Leave out the revision, or start a new run with another --out."
        )
    return config.replace({"revision": commit})


def _used_coef(earlier: RunFolder | None, default: float | None) -> float | None:
    """Return the balance coefficient that a resumed run has used, or else `default`."""
    with suppress(UsageError):  # config.toml may be unusable, if another file resumes the run
        if earlier and (kept := load_config(earlier.config).loss.balance_coef) is not None:
            return kept
    return default
