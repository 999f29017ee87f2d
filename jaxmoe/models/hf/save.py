"""Export of a model as a Hugging Face checkpoint."""

import dataclasses
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float

from jaxmoe.errors import UsageError, check_choice, some
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.state import variables
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf import naming
from jaxmoe.models.hf.assets import TOKENIZER, TOKENIZER_CONFIG
from jaxmoe.models.hf.destination import check_destination, wait_for_all, write_folder
from jaxmoe.models.hf.families import FAMILIES, Settings, find_family
from jaxmoe.models.hf.families.common import has_experts
from jaxmoe.models.hf.files import (
    CONFIG,
    PathOrName,
    StoredTensors,
    dump_json,
    list_tensors,
    parse_json,
    read_json,
    read_stored,
)
from jaxmoe.models.hf.naming import EMBED, HEAD, Link
from jaxmoe.models.hf.ngram_tables import hash_tensors
from jaxmoe.models.hf.serving import NEEDS_HEAD
from jaxmoe.models.hf.settings import release_settings, to_settings, with_defaults
from jaxmoe.models.hf.source import Source
from jaxmoe.models.loss import BALANCE_COEF
from jaxmoe.models.merging import merged_reader, merged_shapes
from jaxmoe.models.transformer import Transformer
from jaxmoe.models.weights import Key, checked_config, weight_shapes
from jaxmoe.utils.dtypes import DTYPES, round_stochastically

Tensors = Iterator[tuple[str, np.ndarray]]
# Changes config.json's settings and the tensors on their way to the files.
Rewrite = Callable[[Settings, Tensors], tuple[Settings, Tensors]]

# The class that reads tokenizer.json unchanged. Other classes add their own rules.
PLAIN_TOKENIZER = {"tokenizer_class": "PreTrainedTokenizerFast"}
_DTYPE_KEYS = ("dtype", "torch_dtype")
# Half precision would erase a selection bias's small steps, and an error in a decay compounds.
_KEEP_FP32 = ("moe/selection_bias", "attention/log_rate", "attention/step_bias")


def to_hf(
    model: Transformer,
    path: PathOrName,
    *,
    dtype: str | None = None,
    balance_coef: float | None = None,
) -> None:
    """Write a model's weights, config and tokenizer files to a new or empty folder.

    With several processes, all must call this, and the first writes.

    Args:
        model: From `from_hf`, `upcycle` or `Trainer.model`, or any that fits a family. Packed
            weights are widened, one at a time.
        path: The folder.
        dtype: "fp32", "bf16" or "fp16". By default each tensor gets the dtype that it was imported
            with, and a model from scratch fp32. An imported model is rounded stochastically, with
            a fixed seed, so small updates survive. Values that are exact in the dtype are kept.
        balance_coef: Converted and saved as `router_aux_loss_coef`. By default the imported value.
    """
    if not isinstance(model, Transformer):
        raise UsageError(f"to_hf takes a jaxmoe.Transformer, not a {type(model).__name__}.")
    if variables(model, is_adapter):
        raise UsageError(
            "The model has LoRA adapters. Export merge_lora(model), or the adapters with to_peft."
        )
    write_merged(model, path, dtype, balance_coef)


def write_merged(
    model: Transformer,
    path: PathOrName,
    dtype: str | None,
    balance_coef: float | None,
    rewrite: Rewrite | None = None,
) -> None:
    """Do as `to_hf`, and merge any adapters as each weight is written."""
    check_choice("dtype", dtype, (None, *DTYPES))
    folder, source, plain = check_destination(path), model.source or Source(), merged_shapes(model)
    settings = _export_settings(
        exported_config(checked_config(plain), source.settings), source, balance_coef
    )
    family = settings["model_type"]
    same_family = family == _exported_type(source)
    fused = source.fused and same_family
    config, untrained = _split_prediction_layers(model.config, source, settings)
    per_expert = any(".experts.0." in name for layer in source.prediction_layers for name in layer)
    layout = family, fused, fused and not per_expert
    interleaved = exported_config(config, source.settings) != config
    tables = source.tables if same_family else tied_tables(source, family)
    copies = naming.embedding_copies(config, family)
    links = naming.model_links(weight_shapes(plain), config, *layout)
    keep_fp32 = {link.tensor for link in links if link.key.name in _KEEP_FP32}
    imported = {} if dtype else dict(source.other_dtypes)
    default_dtype = dtype or source.dtype
    if {settings.get(key) for key in _DTYPE_KEYS} - {None} != {DTYPES[default_dtype].name}:
        settings |= dict.fromkeys(_DTYPE_KEYS, DTYPES[default_dtype].name)

    def tensors() -> Tensors:
        for name, tensor in hf_tensors(model, *layout, interleaved=interleaved):
            kind = imported.get(name, default_dtype)
            if name in keep_fp32 and (dtype or not _is_exact_in(kind, tensor)):
                kind = "fp32"
            # Rounding to nearest would undo small updates to imported weights.
            tensor = cast_tensor(name, tensor, kind, stochastic=model.source is not None)
            names = tables if name == EMBED and config.tie_embeddings else (name,)
            repeats = (copy for copy, original in copies.items() if original == name)
            yield from ((alias, tensor) for alias in (*names, *repeats))
        yield from hash_tensors(config).items()

    cast = tensors()
    wait_for_all("to_hf checked")  # or a slow process would find the folder no longer empty
    if jax.process_index() == 0:
        cast = itertools.chain(cast, _copied_tensors(untrained, dtype))
        settings, cast = _with_other_parts(source, settings, cast, dtype)
        if rewrite:
            settings, cast = rewrite(settings, cast)
        write_folder(folder, _assets(source, family) | {CONFIG: dump_json(settings)}, cast)
    else:
        deque(cast, maxlen=0)
    wait_for_all("to_hf written")


def write_rewritten(original: Path, source: Source, path: PathOrName, rewrite: Rewrite) -> None:
    """Copy the checkpoint in `original` as stored, through `rewrite`, with `source`'s files."""
    stored = ((name, read_stored(tensor)) for name, tensor in list_tensors(original).items())
    settings, tensors = rewrite(read_json(original / CONFIG), stored)
    files = _assets(source, str(_exported_type(source))) | {CONFIG: dump_json(settings)}
    write_folder(check_destination(path), files, tensors)


def tied_tables(source: Source, family: str) -> tuple[str, ...]:
    """Return the names to store a tied embedding under: also the head's, if a server needs it."""
    return (EMBED, HEAD) if family in NEEDS_HEAD else source.tables


def hf_tensors(
    model: Transformer,
    family: str,
    fused: bool,
    prediction_fused: bool = True,
    *,
    interleaved: bool = False,
) -> Tensors:
    """Yield the model's weights as the fp32 tensors of `family`. `interleaved` reorders RoPE."""
    config = _exportable_config(model.config, family)
    grouped: dict[str, list[Link]] = {}
    shapes = weight_shapes(merged_shapes(model))
    for link in naming.model_links(shapes, config, family, fused, prediction_fused):
        grouped.setdefault(link.tensor, []).append(link)
    read, key, weight = merged_reader(model), None, np.empty(0)
    for name, parts in grouped.items():
        tensor = np.empty(parts[0].shape, np.float32)
        for link in parts:
            if link.key != key:
                del weight  # or it would still be held while the next one is read
                key, weight = link.key, read(link.key)
                weight = interleave(key, weight, config) if interleaved else weight
                weight = weight[: len(weight) - link.padding]
            link.view(tensor)[...] = weight if link.expert is None else weight[link.expert]
        yield name, tensor
    for name, shape in naming.placeholder_shapes(config, family).items():
        yield name, np.zeros(shape, np.float32)


def _copied_tensors(tensors: StoredTensors, dtype: str | None) -> Tensors:
    """Yield tensors that are copied from the source's files, cast only if `dtype` is given."""
    for name, tensor in tensors.items():
        if not tensor.file.is_file():
            raise UsageError(
                f"{name} is copied to the export from {tensor.file}, which is gone. Put it back, "
                "or do without: model.source = dataclasses.replace(model.source, carried=())."
            )
        exact = dtype is None or name.endswith("e_score_correction_bias")
        yield name, cast_tensor(name, tensor.read(), tensor.dtype if exact else str(dtype))


def _with_other_parts(
    source: Source, settings: Settings, tensors: Tensors, dtype: str | None
) -> tuple[Settings, Tensors]:
    """Put a text model back into the multimodal release that it came from, if there was one."""
    if not (others := source.other_parts):
        return settings, tensors
    outer, release = parse_json(source.release, CONFIG), FAMILIES[settings["model_type"]].multimodal
    if release is None or outer.get("model_type") != release.model_type:
        message = f"An export as {settings['model_type']} has no place for {some(list(others))}."
        warnings.warn(message, stacklevel=3)
        return settings, tensors
    renamed = ((naming.name_in_release(name, release), tensor) for name, tensor in tensors)
    # The others come first, so that a file that is gone stops the export at once.
    joined = itertools.chain(_copied_tensors(others, dtype), renamed)
    return release_settings(outer, settings), joined


def _exportable_config(config: TransformerConfig, family: str) -> TransformerConfig:
    """Return `config`, without its prediction layers if `family` cannot store them."""
    supported = naming.supports_prediction_layers(config, family)
    return config if supported else dataclasses.replace(config, mtp_layers=0)


def _split_prediction_layers(
    config: TransformerConfig, source: Source, settings: Settings
) -> tuple[TransformerConfig, StoredTensors]:
    """Return the config to export, and the tensors of the prediction layers that were not loaded.

    `settings` is updated in place to count both the loaded layers and the others.
    """
    family = settings["model_type"]
    written, layout = _exportable_config(config, family), FAMILIES[family].prediction
    key = layout.setting if layout else "num_nextn_predict_layers"
    layers = source.prediction_layers if layout else []
    count = max(written.mtp_layers, len(layers))
    if written != config:
        warnings.warn(
            f"The export leaves out the prediction layers, as {family} has no place for them. "
            "The model's logits do not depend on them.",
            stacklevel=3,
        )
    if key and (with_defaults(settings).get(key) or 0) != count:
        settings[key] = count
    # Servers count Qwen's layer by this setting, which transformers does not read.
    if layout and not layout.setting and settings.get("mtp_num_hidden_layers", 0) != count:
        settings["mtp_num_hidden_layers"] = count
    return written, {name: t for layer in layers[written.mtp_layers :] for name, t in layer.items()}


def _exported_type(source: Source) -> str | None:
    """Return the `model_type` that the source's model is exported as."""
    kind = source.settings.get("model_type")
    return kind and (find_family(kind).exported_as or kind)


def _export_settings(
    config: TransformerConfig, source: Source, balance_coef: float | None
) -> Settings:
    settings = to_settings(config, source.settings)
    settings = dict(FAMILIES[settings["model_type"]].constants) | settings
    if not has_experts(config):
        return settings
    if getattr(config.router, "capacity", None):
        warnings.warn(
            "transformers drops no tokens, so its logits will differ from this model's wherever "
            "the router's capacity drops one.",
            stacklevel=3,
        )
    if "router_aux_loss_coef" in FAMILIES[settings["model_type"]].defaults:
        imported = source.balance_coef if "model_type" in source.settings else None
        wanted = next(c for c in (balance_coef, imported, BALANCE_COEF) if c is not None)
        full = with_defaults(settings)
        if wanted != (full["router_aux_loss_coef"] or 0) * full["num_experts_per_tok"]:
            settings["router_aux_loss_coef"] = wanted / full["num_experts_per_tok"]
    return settings


def _assets(source: Source, family: str) -> dict[str, bytes]:
    """Return the tokenizer and config files, edited to load the same tokenizer without its code."""
    files = dict(source.assets)
    if TOKENIZER not in files:
        return files
    try:
        before = source.json(TOKENIZER_CONFIG)
    except UsageError as error:
        warnings.warn(f"{error} It is exported unchanged.", stacklevel=3)
        return files
    after = {key: value for key, value in before.items() if key != "auto_map"}
    unnamed = not (before.get("tokenizer_class") or source.settings.get("tokenizer_class"))
    old = source.settings.get("model_type", family)
    # If no tokenizer class is named, the family decides it. The Qwen families share one.
    if unnamed and old != family and not (old.startswith("qwen") and family.startswith("qwen")):
        after |= PLAIN_TOKENIZER
    return files if after == before else files | {TOKENIZER_CONFIG: dump_json(after)}


def _is_exact_in(dtype: str, tensor: np.ndarray) -> bool:
    if dtype == "fp32":
        return True
    with np.errstate(over="ignore"):
        return np.array_equal(tensor.astype(DTYPES[dtype]).astype(np.float32), tensor, True)


def cast_tensor(name: str, tensor: np.ndarray, dtype: str, stochastic: bool = False) -> np.ndarray:
    """Cast `tensor` to `dtype`, and raise if it overflows."""
    if stochastic and tensor.ndim == 3 and dtype != "fp32":
        # One expert at a time: rounding has several temporaries of the tensor's size.
        cast = np.empty(tensor.shape, DTYPES[dtype])
        for expert, matrix in enumerate(tensor):
            cast[expert] = cast_tensor(name, matrix, dtype, stochastic)
        return cast
    try:
        with np.errstate(over="raise"):
            if stochastic and not _is_exact_in(dtype, tensor):
                return round_stochastically(tensor, DTYPES[dtype])
            return tensor.astype(DTYPES[dtype], copy=False)
    except FloatingPointError:
        raise UsageError(f"{name} has values too large for {dtype}. Use bf16 or fp32.") from None


def exported_config(config: TransformerConfig, original: Settings) -> TransformerConfig:
    """Turn on interleaved RoPE for latent attention, unless the model was imported without it.

    Releases have it, and servers assume it. Interleaving only reorders the rotated features of
    queries and keys alike, so no logit changes.
    """
    if not (config.latent and original.get("rope_interleave", True)):
        return config
    return dataclasses.replace(config, rope=dataclasses.replace(config.rope, interleaved=True))


def interleave(
    key: Key, weight: Float[np.ndarray, "*shape"], config: TransformerConfig
) -> Float[np.ndarray, "*shape"]:
    """Reorder a weight's RoPE outputs, if it has any, from two halves to adjacent pairs."""
    assert config.latent
    module, rotated = key.name.rpartition("/")[0], config.latent.rope_dim
    if module not in ("attention/q", "attention/q_up", "attention/kv_down"):
        return weight
    head = weight.shape[-1] if module == "attention/kv_down" else config.head_size
    order = np.arange(weight.shape[-1]).reshape(-1, head)
    order[:, -rotated:] = order[:, -rotated:][:, np.arange(rotated).reshape(2, -1).T.ravel()]
    return weight[..., order.ravel()]
