"""From a run's checkpoint to a Hugging Face folder."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.errors import UsageError, either
from jaxmoe.experiments.run.export_files import trained_source
from jaxmoe.experiments.run.folder import RunFolder
from jaxmoe.experiments.run.job import open_run
from jaxmoe.experiments.run.resuming import saved_config
from jaxmoe.layers.state import path_name, variables
from jaxmoe.models import Source, to_hf
from jaxmoe.models.hf.files import CONFIG
from jaxmoe.models.hf.save import check_destination
from jaxmoe.models.hf.side_files import read_side_files
from jaxmoe.models.weights import WEIGHT, abstract_model


def export_run(
    run: Path,
    out: Path,
    *,
    step: int | None = None,
    dtype: str | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> tuple[int, str]:
    """Export `step`, by default the newest. Returns it and the family that the model became.

    `say` gets a line on each way in which the export differs from the `init` model's files.
    """
    check_destination(out)
    folder = RunFolder(run)
    own = folder.own_parts()
    checkpoints = Checkpoints(folder.checkpoints)
    if not (steps := checkpoints.steps()):
        raise UsageError(f"{run} has no checkpoint yet. Train it with --save-every above 0.")
    if step is not None and step not in steps:
        raise UsageError(f"{run} has no checkpoint of step {step}, only of {either(steps)}.")
    step = checkpoints.newest() if step is None else step

    config, model_config, source = open_run(run, saved_config(checkpoints, step))
    model = abstract_model(model_config)
    model.source = trained_source(source, model_config, folder, config)

    saved = checkpoints.read(step)
    values = saved["params"] | saved["state"]
    weights = {path_name(path): weight for path, weight in variables(model, WEIGHT).items()}
    for name in sorted(weights.keys() | saved["params"].keys()):
        if name not in weights or name not in values or values[name].shape != weights[name].shape:
            raise UsageError(
                f"The checkpoint does not match its model at {name}. Undo any edit in {run}."
            )
        weights[name].set_value(values[name])
    balance_coef = None if "loss_fn" in own else config.loss.balance_coef
    to_hf(model, out, dtype=dtype, balance_coef=balance_coef)
    if own:
        say(f"The run had its own {' and '.join(own)}, of which the export records nothing.")
    exported = Source(read_side_files(Path(out).expanduser()))
    for line in _changes(source, exported, balance_coef is not None):
        say(line)
    return step, exported.settings["model_type"]


def _changes(source: Source | None, exported: Source, records_coef: bool) -> Iterator[str]:
    """How the export's files differ from the `init` model's, and what a reader might not expect."""
    if source:
        old, new = dict(source.side_files), dict(exported.side_files)
        # By name, so that a file that only lay in the model's folder is not published unseen.
        if copied := [name for name in old if name != CONFIG and new.get(name) == old[name]]:
            yield f"Copied from the model: {', '.join(copied)}."
        before, after = source.settings, exported.settings
        if changed := [
            f"{key} from {before[key]!r:.40} to {after.get(key)!r:.40}"
            for key in before
            if before[key] != after.get(key)
        ]:
            yield f"Changed in {CONFIG}: {'; '.join(changed)}."
        if updated := [
            name for name in old if name != CONFIG and new.get(name, old[name]) != old[name]
        ]:
            yield f"Updated for this run: {', '.join(updated)}."
        if dropped := [name for name in old if name not in new]:
            yield f"Left out, as the run had another tokenizer: {', '.join(dropped)}."
    trained, again = exported.balance_coef, exported.training_balance_coef
    if records_coef and trained and again and not math.isclose(trained, again):
        yield (
            f"router_aux_loss_coef records this run's loss.balance_coef of {trained:g}. "
            "transformers applies it only with output_router_logits, so a fine-tune of this "
            f"export uses {again:g} unless you set that key again."
        )
