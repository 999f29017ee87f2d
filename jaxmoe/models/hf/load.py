"""Loading a Hugging Face checkpoint into a `Transformer`."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxmoe.errors import UsageError, check_choice, some
from jaxmoe.layers.offload import offload_base
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf import naming
from jaxmoe.models.hf.families import FAMILIES
from jaxmoe.models.hf.files import PathOrName, StoredTensors
from jaxmoe.models.hf.naming import EMBED, HEAD, Link
from jaxmoe.models.hf.reading import checkpoint_reader
from jaxmoe.models.hf.settings import with_defaults
from jaxmoe.models.hf.source import Source, open_checkpoint
from jaxmoe.models.storage import QUANTIZE, formats_by_key, with_packed_shapes
from jaxmoe.models.transformer import Transformer
from jaxmoe.models.weights import Key, abstract_model, assemble, weight_shapes
from jaxmoe.routing.protocol import hooks_of
from jaxmoe.utils.dtypes import DTYPES
from jaxmoe.utils.progress import progress

_OPTIONS = ("router", "remat", "kernel", "dispatch", "split", "stack_breaks", "mtp_layers")
_MAX_MISSING = 10_000  # with more tensors missing, stop early and list none


def from_hf(
    path_or_name: PathOrName,
    mesh: Mesh | None = None,
    *,
    dtype: str = "fp32",
    revision: str | None = None,
    packed: bool = False,
    quantize: str | None = None,
    offload: bool = False,
    **options: Any,
) -> Transformer:
    """Load a language model from a folder or the hub.

    Args:
        path_or_name: A folder, or else a name on the Hugging Face hub.
        mesh: Shard the weights over these devices as they are read.
        dtype: "fp32", "bf16" or "fp16". Routers are always fp32.
        revision: A hub model's branch, tag or commit. By default its main branch.
        packed: Hold a quantised release's weights as they were published, and widen each to `dtype`
            as it is used. Such a model runs, or is a base for LoRA. By default all are widened now.
        quantize: "nf4" packs the routed experts in 4 bits, from their stored values. It implies
            `packed`.
        offload: Keep the layers' weights in host memory, from where each is fetched as it runs.
        **options: Replace `router`, `remat`, `kernel`, `dispatch`, `split` or `stack_breaks` in
            its config. `mtp_layers` loads that many of its prediction layers, to be trained.
    """
    check_choice("dtype", dtype, DTYPES)
    check_choice("quantize", quantize, QUANTIZE)
    check_options(options)
    source, tensors = open_checkpoint(path_or_name, revision)
    family = source.settings["model_type"]
    asked = dataclasses.replace(source.config, mtp_layers=options.get("mtp_layers", 0))
    prediction = prediction_tensors(source, asked, path_or_name)
    tensors |= prediction
    config = dataclasses.replace(asked, **options)
    model = abstract_model(config)
    shapes = stored_shapes = weight_shapes(model)
    if len({(type(c.router), hooks_of(c.router).bias_rate is None) for c in (asked, config)}) > 1:
        stored_shapes = weight_shapes(abstract_model(asked))  # the routers' weights may differ
    if stored_shapes.keys() - shapes.keys():
        raise UsageError(f"{path_or_name} has a selection bias, so its router needs a bias_rate.")

    parts: dict[Key, list[Link]] = {}
    expected = naming.placeholder_shapes(config, family)
    layout = family, source.fused, naming.is_fused(prediction)
    for link in naming.model_links(stored_shapes, config, *layout):
        parts.setdefault(link.key, []).append(link)
        expected[link.tensor] = link.shape
        if len(expected) > len(tensors) + _MAX_MISSING:
            raise UsageError(
                f"The config.json of {path_or_name} describes over {len(expected) - 1:,} tensors, "
                f"but it has {len(tensors):,}. Check that both come from one model."
            )
    tensors = _drop_unused(tensors, source)
    _check_tensors(tensors, expected, path_or_name)

    if packed or quantize:
        model = with_packed_shapes(model, quantize)
        _warn_of_widened(model, family, parts, tensors)
    if offload:
        offload_base(model)
    stored = checkpoint_reader(parts, tensors, formats_by_key(model), DTYPES[dtype])

    def read(key: Key, rows: slice) -> np.ndarray:
        if key in parts:
            advance(math.prod(shapes[key]))
        elif key in shapes:  # a selection bias that the new router adds
            return np.zeros(shapes[key], np.float32)[rows]
        return stored(key, rows)

    model.source = source
    total = sum(math.prod(shapes[key]) for key in parts)
    with progress("loading weights", total, "parameters") as advance:
        return assemble(model, read, mesh, DTYPES[dtype])


def check_options(options: Mapping[str, Any]) -> None:
    """Raise unless each option is a config field that can be changed in a trained model."""
    for name in options:
        check_choice("An option of from_hf", name, _OPTIONS)


def _warn_of_widened(
    model: Transformer, family: str, parts: Mapping[Key, list[Link]], tensors: StoredTensors
) -> None:
    """Warn of the layers' quantised projections that cannot stay packed, and so take more room."""
    held, projections = formats_by_key(model), naming.projection_names(family, prediction=True)
    names = [
        link.tensor
        for key, links in parts.items()
        for link in links
        if key.name in projections and key not in held and tensors[link.tensor].packed
    ]
    if names:
        warnings.warn(
            f"These quantised weights are held widened: {some(names)}. A weight stays packed only "
            "if all the layers and experts that share its array are stored in one format.",
            stacklevel=3,
        )


def prediction_tensors(
    source: Source, config: TransformerConfig, where: PathOrName
) -> StoredTensors:
    """Return the tensors of the first `config.mtp_layers` multi-token prediction layers.

    Their copies of the embedding and head are left out, since they use the model's.
    """
    layers, asked = source.prediction_layers, config.mtp_layers
    family = FAMILIES[source.settings["model_type"]]
    if asked and family.prediction and not family.prediction.loadable:
        raise UsageError(
            f"The prediction layers of {family.model_type} cannot be trained. Leave out "
            "mtp_layers, and an export has them unchanged."
        )
    if asked > len(layers):
        raise UsageError(
            f"mtp_layers={asked} asks for more prediction layers than {where} has. "
            f"Use at most {len(layers)}."
        )
    copies = naming.embedding_copies(config, family.model_type)
    return {name: t for layer in layers[:asked] for name, t in layer.items() if name not in copies}


def _drop_unused(tensors: StoredTensors, source: Source) -> StoredTensors:
    """Drop tensors that do not affect the logits, and warn about whatever is ignored."""
    settings, kept = with_defaults(source.settings), dict(tensors)
    for key in ("attention_dropout", "router_jitter_noise"):
        if settings.get(key):
            message = f"{key}={settings[key]} acts only in training, and is not applied."
            warnings.warn(message, stacklevel=3)
    if (release := FAMILIES[settings["model_type"]].multimodal) and source.other_parts:
        present = [
            part
            for part, prefix in release.left_out.items()
            if any(name.startswith(prefix) for name in source.other_parts)
        ]
        warnings.warn(
            "Only the text model is loaded. Left out, but copied to an export: "
            f"{' and '.join(present)}, {some(list(source.other_parts))}.",
            stacklevel=3,
        )
    # Drop prediction layers only in a family that does not support them: nothing could load them.
    depth = settings["num_hidden_layers"]
    extra = range(depth, depth + (settings.get("num_nextn_predict_layers") or 0))
    prefixes = tuple(f"model.layers.{i}." for i in extra)
    prediction = [n for n in kept if n.startswith(prefixes) and not source.carried]
    tables = [n for n in kept if n.endswith(".rotary_emb.inv_freq")]
    for what, names in (("multi-token prediction", prediction), ("RoPE frequencies", tables)):
        if names:
            message = f"Left out, and so absent from an export: {what}, {some(names)}."
            warnings.warn(message, stacklevel=3)
        for name in names:
            del kept[name]
    if HEAD in source.tables:
        head = kept.pop(HEAD)
        embed = kept.setdefault(EMBED, head)
        if embed is not head and not np.array_equal(embed.read(), head.read()):
            raise UsageError(
                f"{HEAD} differs from {EMBED}, though the config ties them. "
                "Set tie_word_embeddings to false in config.json."
            )
    return kept


def _check_tensors(
    found: StoredTensors, expected: Mapping[str, tuple[int, ...]], where: PathOrName
) -> None:
    problems = []
    if missing := [name for name in expected if name not in found]:
        problems.append(f"Missing: {some(missing)}.")
    if unused := [name for name in found if name not in expected]:
        problems.append(f"Unused: {some(unused)}.")
    if misshapen := [
        f"{name} is {list(found[name].shape)}, not {list(shape)}"
        for name, shape in expected.items()
        if name in found and found[name].shape != shape
    ]:
        problems.append(f"Wrong shape: {some(misshapen)}.")
    if problems:
        raise UsageError(
            f"The tensors of {where} do not match its config.json. {' '.join(problems)} "
            "Check that both are complete and come from one model."
        )
