"""Remove experts from a Hugging Face checkpoint, a tensor at a time.

Tensors are only left out, renamed or sliced. So every kept value keeps its bits, and a quantised
release stays quantised.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxmoe.errors import UsageError, some
from jaxmoe.models.hf import naming
from jaxmoe.models.hf.families import FAMILIES, Settings
from jaxmoe.models.hf.families.common import EXPERT_COUNTS, has_experts
from jaxmoe.models.hf.families.family import Tensor
from jaxmoe.models.hf.files import CONFIG, StoredTensor, dump_json
from jaxmoe.models.hf.quantised import QUANTISATION
from jaxmoe.models.hf.save import Tensors
from jaxmoe.models.hf.settings import (
    release_settings,
    text_settings,
    to_config,
    to_settings,
    with_defaults,
)
from jaxmoe.models.hf.source import Source
from jaxmoe.models.weights import Key

# The experts to keep, in ascending order, by layer. Prediction layers follow the last layer.
Kept = Mapping[int, Int[np.ndarray, " kept"]]

_WEIGHTS = ["moe/gate", "moe/gate_bias", "moe/selection_bias"]
_WEIGHTS += [f"moe/experts/{kind}_{part}" for kind in "wb" for part in ("gate", "up", "down")]
# The endings that the parts of a quantised tensor add to its name.
_PART = re.compile(r"(_scale_inv|_blocks|_scales|_packed|_scale|_shape)?$")


class _Edit(NamedTuple):
    """A tensor's new name, or None if it goes; and the rows to keep, if it holds all experts."""

    name: str | None
    rows: Int[np.ndarray, " kept"] | None = None


def pruned_checkpoint(settings: Settings, tensors: Tensors, kept: Kept) -> tuple[Settings, Tensors]:
    """Return config.json's settings and the tensors of a checkpoint with the `kept` experts."""
    edits = _edits(settings, kept)

    def pruned() -> Tensors:
        for stored, tensor in tensors:
            name, rows = _edit_of(stored, edits)
            if name and rows is not None and name.endswith("_shape"):  # int4's, as a vector
                yield name, np.array([len(rows), *tensor[1:]], tensor.dtype)
            elif name:
                yield name, tensor if rows is None else tensor[rows]

    return pruned_settings(settings, _count(kept)), pruned()


def pruned_settings(settings: Settings, experts: int) -> Settings:
    """Set the number of experts in a config.json, and keep its `quantization_config`."""
    text = text_settings(settings)
    if found := re.search(r"[\w.]*experts\\*\.\d+", json.dumps(text.get(QUANTISATION))):
        raise UsageError(
            f"{QUANTISATION} names single experts, such as {found[0]:.80}, which pruning would "
            "renumber. Prune the unquantised release."
        )
    config = to_config(text)
    counts = tuple(experts if kind.num_experts else 0 for kind in config.layers)
    # Every name that the count has, or transformers might read one that is out of date.
    edited = text | {key: experts for key in EXPERT_COUNTS if text.get(key) is not None}
    pruned = to_settings(dataclasses.replace(config, num_experts=counts), edited)
    if text is settings:
        return pruned | _quantisation(settings)
    inner = pruned | _quantisation(settings["text_config"])
    return release_settings(settings, inner) | _quantisation(settings)


def pruned_source(source: Source, kept: Kept) -> Source:
    """Return the files of a model with the `kept` experts, and the tensors that it only carries."""
    if "model_type" not in source.settings or not has_experts(source.config):  # as after `upcycle`
        return source
    edits = _edits(source.settings, kept)

    def renamed(tensors: Iterable[str]) -> Iterator[tuple[str, _Edit]]:
        return ((name, edit) for name in tensors if (edit := _edit_of(name, edits)).name)

    stored, dtypes = dict(source.carried), dict(source.other_dtypes)
    settings = dump_json(pruned_settings(source.settings, _count(kept)))
    return dataclasses.replace(
        source,
        assets=tuple((dict(source.assets) | {CONFIG: settings}).items()),
        other_dtypes=tuple((str(edit.name), dtypes[name]) for name, edit in renamed(dtypes)),
        carried=tuple((str(e.name), _rows_of(stored[name], e.rows)) for name, e in renamed(stored)),
    )


def check_tensors(settings: Settings, names: Iterable[str]) -> None:
    """Refuse a checkpoint with a tensor that cannot be pruned. It needs only their names."""
    count = max(kind.num_experts for kind in to_config(settings).layers)
    edits = _edits(settings, {0: np.arange(count)})
    for name in names:
        _edit_of(name, edits)


def _count(kept: Kept) -> int:
    return len(next(iter(kept.values())))


def _quantisation(settings: Settings) -> Settings:
    return {key: settings[key] for key in settings.keys() & {QUANTISATION}}


def _edit_of(name: str, edits: Mapping[str, _Edit]) -> _Edit:
    """Return what becomes of a tensor, which may be the codes or the scales of a quantised one."""
    plain = name if name in edits else _PART.sub("", name, count=1)
    if (edit := edits.get(plain)) is None:
        if ".experts." in name:
            raise UsageError(
                f"{name} is an expert's tensor in no layer that {CONFIG} describes, so it cannot "
                "be pruned. Write the model without it first: to_hf(from_hf(MODEL), FOLDER)."
            )
        return _Edit(name)
    if plain != name and re.search(r"\.(gate|router|router\.layer|router\.proj)\.weight$", plain):
        raise UsageError(
            f"The router {plain} is quantised, and its experts may share their scales, so it "
            "cannot be pruned. Dequantise the model first: to_hf(from_hf(MODEL), FOLDER)."
        )
    return edit._replace(name=edit.name and edit.name + name.removeprefix(plain))


def _edits(settings: Settings, kept: Kept) -> dict[str, _Edit]:
    """Return the edit of each name that a router's or an expert's tensor may have in this model.

    A prediction layer that is not in `kept` keeps the first experts of each group.
    """
    full, config = with_defaults(settings), to_config(settings)
    family, count = FAMILIES[full["model_type"]], max(k.num_experts for k in config.layers)
    weights = _WEIGHTS + ["moe/gains"] * config.expert_scales
    if custom := [name for name in weights if isinstance(family.names.others.get(name), Tensor)]:
        raise UsageError(
            f"{family.model_type} has its own layout for {some(custom)}, which cannot be pruned."
        )
    layers = [layer for layer, kind in enumerate(config.layers) if kind.num_experts]
    if layout := family.prediction:
        predicting = (full.get(layout.setting) or 0) if layout.setting else 1
        layers += range(config.num_layers, config.num_layers + predicting)
    groups = getattr(config.router, "groups", None) or 1
    first = np.arange(count).reshape(groups, -1)[:, : _count(kept) // groups].ravel()
    shapes = {Key(layer, name): (count, 1, 1) for layer in layers for name in weights}
    edits: dict[str, _Edit] = {}
    for fused in (False, True):  # a release may fuse the experts of only some layers
        for key, shape in shapes.items():
            links = naming.layer_links(key, shape, config, family.model_type, fused)
            names, rows = [link.tensor for link in links], kept.get(key.layer or 0, first)
            for spelt in (names, *_in_release(names, family.model_type)):
                if len(spelt) == 1:
                    edits[spelt[0]] = _Edit(spelt[0], rows)
                else:
                    edits |= dict.fromkeys(spelt, _Edit(None))
                    edits |= {spelt[old]: _Edit(spelt[new]) for new, old in enumerate(rows)}
    return edits


def _in_release(names: list[str], family: str) -> Iterator[list[str]]:
    if release := FAMILIES[family].multimodal:
        yield [naming.name_in_release(name, release) for name in names]


def _rows_of(tensor: StoredTensor, rows: Int[np.ndarray, " kept"] | None) -> StoredTensor:
    if rows is None:
        return tensor
    read = functools.partial(_read_rows, tensor, rows)
    return dataclasses.replace(tensor, shape=(len(rows), *tensor.shape[1:]), read=read, packed=None)


def _read_rows(
    tensor: StoredTensor, rows: Int[np.ndarray, " kept"], expert: int | None = None
) -> np.ndarray:
    return tensor.read()[rows] if expert is None else tensor.read(int(rows[expert]))
