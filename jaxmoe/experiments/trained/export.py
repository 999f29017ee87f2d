"""Exporting a run's checkpoint as a Hugging Face folder."""

import math
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from jaxmoe.errors import UsageError, check_choice
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.trained.base import base_model
from jaxmoe.experiments.trained.cards import with_base_card, with_run_card
from jaxmoe.experiments.trained.saved_run import SavedRun, Step, saved_run
from jaxmoe.models import Source, read_source, to_hf
from jaxmoe.models.hf.assets import GENERATION, copied_notice
from jaxmoe.models.hf.card import CARD, card_notice
from jaxmoe.models.hf.destination import check_destination
from jaxmoe.models.hf.files import CONFIG, read_json
from jaxmoe.models.hf.peft import ADAPTER_CONFIG, LAYOUTS, to_peft
from jaxmoe.models.hf.quantised import QUANTISATION, dequantised_notice, stated_dtype
from jaxmoe.models.hf.save import Rewrite, exported_config, write_merged
from jaxmoe.models.hf.serving import LLAMA_CPP, adapter_notices, serving_notices
from jaxmoe.models.hf.settings import to_settings
from jaxmoe.routing import TopK
from jaxmoe.utils.dtypes import DTYPES


def export_run(
    run: Path,
    out: Path,
    *,
    step: Step | None = None,
    dtype: str | None = None,
    adapter: bool = False,
    base: bool = False,
    layout: str | None = None,
    say: Say = lambda _: None,
) -> tuple[int, str]:
    """Export `step`, by default the newest. Return it and the family that the model became.

    LoRA's adapters are merged, or with `adapter` written alone, in a `layout` of `to_peft`.
    `base` writes the base without them, with the values that it had in training.
    `say` gets a line on each way in which the export differs from the `init` model's files, and on
    each server that cannot run it.
    """
    check_choice("dtype", dtype, (None, *DTYPES))
    check_choice("--layout", layout or "peft", LAYOUTS)
    if layout and not adapter:
        raise UsageError("--layout is for an adapter. Add --adapter, or leave it out.")
    if adapter and base:
        raise UsageError("--adapter and --base each write a folder. Run the command once for each.")
    check_destination(out)
    saved = saved_run(run, step)
    settings = saved.source.settings
    check_exportable(saved)
    if base:
        _export_base(saved, out, dtype)
        return saved.step, settings["model_type"]
    for line in saved.cautions():
        say(line)
    if adapter:
        _export_adapter(saved, out, dtype, layout or "peft", say)
        return saved.step, settings["model_type"]
    return saved.step, export_model(saved, out, dtype, say)


def check_exportable(saved: SavedRun) -> None:
    """Refuse a run whose model fits no family."""
    settings = saved.source.settings
    try:
        to_settings(exported_config(saved.model, settings), settings)
    except UsageError as error:
        fix = "`jaxmoe eval` and `jaxmoe train --init` take the run as it is."
        if not isinstance(saved.model.router, TopK):
            stage = shlex.join(["jaxmoe", "train", "--init", str(saved.folder.path)])
            fix = f"Train on with a top-k router, and export that run: {stage} --data DATA --set "
            fix += "router=top_k"
        raise UsageError(f"{error} {fix}") from None


def export_model(
    saved: SavedRun,
    out: Path,
    dtype: str | None,
    say: Say,
    rewrite: Rewrite | None = None,
    describe: Callable[[Source], Source] = lambda source: source,
) -> str:
    """Write a run's model with any adapters merged, and return the family that it became.

    `rewrite` changes the model on its way to the files, and `describe` says so on its card.
    """
    custom, balance_coef = saved.folder.own_parts(), _balance_coef(saved)
    dtype = dtype or _served_dtype(saved.original)
    with jax.default_device("cpu"):  # the host's memory is larger than a device's
        model = saved.exact_model()
        model.source = describe(with_run_card(model.source, saved))
        write_merged(model, out, dtype, balance_coef, rewrite)
    if custom:
        say(f"The run had its own {' and '.join(custom)}, of which the export records nothing.")
    if saved.config.lora and saved.config.lora.quantize:
        say("The experts carry NF4's rounding, as the adapters were trained on those values.")
    exported = read_source(out)
    lines = [*_file_changes(saved.init, exported)]
    lines += _setting_changes(saved.init, exported, balance_coef is not None)
    for line in (*lines, *serving_notices(exported)):
        say(line)
    if saved.folder.read_info()["data"]["tokenizer"] == "bytes":
        say(f"{LLAMA_CPP} cannot convert this model: it knows only the tokenizers of releases.")
    return exported.settings["model_type"]


def _balance_coef(saved: SavedRun) -> float | None:
    """Return the coefficient to record, or None to keep the base's."""
    coef = saved.config.loss.balance_coef
    # On its own samples a run has none by default, which a later fine-tune should not inherit.
    is_default = not coef and saved.folder.read_info()["data"].get("on_policy")
    return None if is_default or "loss_fn" in saved.folder.own_parts() else coef


def _served_dtype(base: Source | None) -> str | None:
    """Return the dtype that a quantised base computes in. FP8 and int4 are read as fp32."""
    if not (base and base.settings.get(QUANTISATION) and base.dtype == "fp32"):
        return None
    return stated_dtype(base.settings)


def _check_lora(saved: SavedRun, flag: str) -> None:
    if not (saved.config.lora and saved.init):
        raise UsageError(f"{saved.folder.path} trained no LoRA adapters. Leave out {flag}.")


def _export_base(saved: SavedRun, out: Path, dtype: str | None) -> None:
    """Write LoRA's base as a plain model, by default in the run's precision."""
    _check_lora(saved, "--base")
    with jax.default_device("cpu"):
        model = saved.checked_base(None, saved.config.precision, {"offload": False})
        model.source = with_base_card(model.source, saved)
        to_hf(model, out, dtype=dtype or saved.config.precision)


def _export_adapter(saved: SavedRun, out: Path, dtype: str | None, layout: str, say: Say) -> None:
    _check_lora(saved, "--adapter")
    original = saved.init if saved.keeps_base else saved.original  # the files of the base
    assert saved.config.lora and original
    name, revision = base_model(saved.base_config())
    base, folder = name, f"{out.absolute()}-base"
    write_base = shlex.join(["jaxmoe", "export", str(saved.folder.path), folder, "--base"])
    if saved.config.lora.quantize or saved.keeps_base:  # PEFT could not load these values by name
        base, revision = folder, None
    model = saved.stored_model()
    model.source = tuned = with_run_card(model.source, saved, adapter=True)
    to_peft(model, out, base=base, revision=revision, dtype=dtype, layout=layout)
    for line in _file_changes(saved.init, tuned):
        say(line)
    if saved.keeps_base:
        say(
            f"The adapters were trained on step {saved.config.init_step} of {name}. "
            f"{ADAPTER_CONFIG} names {folder} as their base. Write it with: {write_base}"
        )
    elif saved.config.lora.quantize:
        say(
            f"The adapters were trained on {name} with its experts in NF4, which transformers "
            f"cannot rebuild: its bitsandbytes path skips fused experts. {ADAPTER_CONFIG} names "
            f"{folder} as their base. Write it with: {write_base}"
        )
    elif original.settings.get(QUANTISATION):
        say(
            f"The adapters were trained on the dequantised {name}, and PEFT would add an expert's "
            "to its quantised values. Load the base with dequantize=True in its "
            f"quantization_config, or write it with: {write_base}"
        )
    if changed := _changed_settings(original, tuned):
        say(f"An adapter has no {CONFIG}, so set these when you load its base: {changed}.")
    if set(stops := _stop_tokens(tuned)) - set(_stop_tokens(original)):
        say(
            "The base does not stop where the adapter learnt to, and loading an adapter does not "
            f"change that. Pass eos_token_id={stops} to transformers' generate, or "
            f"stop_token_ids={stops} in each request to vLLM or SGLang."
        )
    if saved.config.data.tokenizer:
        say(f"The run had its own tokenizer. Load that and its chat template from {out}.")
    for line in adapter_notices(tuned, read_json(out / ADAPTER_CONFIG)):
        say(line)


def _stop_tokens(source: Source) -> list[int]:
    """Return the tokens at which transformers stops generating."""
    ends = dict(source.end_tokens())
    return ends.get(GENERATION) or ends.get(CONFIG, [])


def _changed_settings(source: Source, exported: Source) -> str:
    before, after = source.settings, exported.settings
    return "; ".join(
        f"{key} from {before[key]!r:.40} to {after.get(key)!r:.40}"
        for key in before
        if before[key] != after.get(key) and key != QUANTISATION
    )


def _file_changes(source: Source | None, exported: Source) -> Iterator[str]:
    """Yield lines that list the files beside the weights: those copied, updated and left out."""
    if source:
        old = {name: data for name, data in source.assets if name not in (CONFIG, CARD)}
        new = dict(exported.assets)
        if copied := copied_notice(name for name in old if new.get(name) == old[name]):
            yield copied
        if updated := [name for name in old if new.get(name, old[name]) != old[name]]:
            yield f"Updated for this run: {', '.join(updated)}."
        if dropped := [name for name in old if name not in new]:
            yield f"Left out, as the run had another tokenizer: {', '.join(dropped)}."
    known = {CONFIG, CARD, *dict(source.assets if source else ())}
    if added := [name for name, _ in exported.assets if name not in known]:
        yield f"Added from the run: {', '.join(added)}."
    yield card_notice(source)


def _setting_changes(source: Source | None, exported: Source, records_coef: bool) -> Iterator[str]:
    """Yield lines on how the config differs from the `init` model's, or might surprise."""
    if source:
        if plain := dequantised_notice(source.settings):
            yield plain
        if changed := _changed_settings(source, exported):
            yield f"Changed in {CONFIG}: {changed}."
    trained, again = exported.balance_coef, exported.training_balance_coef
    if records_coef and trained and again and not math.isclose(trained, again):
        yield (
            f"router_aux_loss_coef records this run's loss.balance_coef of {trained:g}. "
            "transformers applies it only with output_router_logits, so a fine-tune of this "
            f"export uses {again:g} unless you set that key again."
        )
