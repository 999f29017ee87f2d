"""What the model card of a run's export says: the original model, and each stage since."""

import dataclasses
import itertools
from collections.abc import Sequence

from jaxmoe.data.config import as_tuple
from jaxmoe.data.hub import public_name
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.trained.saved_run import SavedRun
from jaxmoe.models import Source
from jaxmoe.models.hf.card import with_card
from jaxmoe.models.hf.quantised import QUANTISATION

# Prefixes of the config keys that the model card lists. None holds a path, which would leak.
_ON_THE_CARD = (
    *("steps", "epochs", "seed", "precision", "frozen", "objective.kind", "lora.", "router."),
    *("init_step", "init_adapters"),
    *("loss.", "optimizer.", "schedule.", "data.seq_len", "data.batch_size", "data.train_on"),
)

Facts = dict[str, object]


def with_run_card(source: Source | None, saved: SavedRun, adapter: bool = False) -> Source:
    """Return a run's files with a card that lists the settings that decided the weights."""
    facts: Facts = {"step": saved.step}
    if custom := saved.folder.own_parts():
        facts["given in Python"] = ", ".join(custom)
    facts |= _settings(saved.config) | _earlier_stages(saved.configs)
    if adapter and (needed := _needed_base(saved)):
        facts = {"load it on": needed} | facts
    return _from_original(source or Source(), saved, facts, adapter)


def with_base_card(source: Source | None, saved: SavedRun) -> Source:
    """Return the files of LoRA's base with a card, which omits the stages of the adapters."""
    config, configs = saved.base_config(), saved.configs
    facts: Facts = {key: value for key, value in config.flat().items() if key == "lora.quantize"}
    if not saved.keeps_base:
        return with_card(source or Source(), config.init, "Dequantised", facts)
    while configs[-1].init_adapters == "continue":
        configs = configs[:-1]
    return _from_original(source or Source(), saved, facts | _earlier_stages(configs))


def _from_original(source: Source, saved: SavedRun, facts: Facts, adapter: bool = False) -> Source:
    """Write a card that names the model with which the first stage began."""
    first, commit = saved.configs[0], source.commit
    base = saved.base_config().init if saved.config.lora and not saved.keeps_base else first.init
    # With a commit, the hub lists the export under that model, which such an adapter does not fit.
    if saved.stage and not saved.stage.lineage.base:
        commit = None if adapter else first.revision
    made = "Fine-tuned" if base else "Trained"
    carded = with_card(dataclasses.replace(source, commit=commit), base, made, facts, adapter)
    return dataclasses.replace(source, assets=carded.assets)


def _settings(config: Config) -> Facts:
    data = config.data
    paths = [path for source in data.sources or [data] for path in as_tuple(source.path)]
    facts: Facts = {"data": ", ".join(map(public_name, paths))} if paths else {}
    return facts | {k: value for k, value in config.flat().items() if k.startswith(_ON_THE_CARD)}


def _earlier_stages(configs: Sequence[Config]) -> Facts:
    """Describe each stage but the last in a line, with the step at which the next took over."""
    stages: Facts = {}
    for number, (config, later) in enumerate(itertools.pairwise(configs), 1):
        facts = {"objective.kind": config.objective.kind, "step": later.init_step}
        listed = (f"{key} = {value}" for key, value in (facts | _settings(config)).items())
        stages[f"earlier stage {number}"] = "; ".join(listed)
    return stages


def _needed_base(saved: SavedRun) -> str | None:
    """Say how the base of a run's adapters differs from its files, if it does."""
    if saved.keeps_base:
        return "the earlier run's model, which `jaxmoe export --base` writes from this run"
    assert saved.config.lora and saved.original
    if quantize := saved.config.lora.quantize:
        dtype = saved.config.precision
        return (
            "the base with its experts in NF4, which jaxmoe writes with to_hf(from_hf(BASE, "
            f"dtype={dtype!r}, quantize={quantize!r}), FOLDER, dtype={dtype!r})"
        )
    return "the dequantised base" if saved.original.settings.get(QUANTISATION) else None
