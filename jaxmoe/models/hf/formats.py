"""Work out a checkpoint's `Storage`, from its tensors' headers or else from its config.json."""

import dataclasses
from collections.abc import Iterator
from functools import partial

from jaxmoe.layers.packed import Format
from jaxmoe.models.config import Storage, TransformerConfig
from jaxmoe.models.hf import naming
from jaxmoe.models.hf.families import FAMILIES, Settings
from jaxmoe.models.hf.files import StoredTensors
from jaxmoe.models.hf.naming import Link
from jaxmoe.models.hf.quantised import declared_format
from jaxmoe.models.weights import Key
from jaxmoe.utils.dtypes import DTYPES

_EXPERTS = "moe/experts/"


def found_storage(settings: Settings, config: TransformerConfig, tensors: StoredTensors) -> Storage:
    """Describe how `tensors` are stored. They include those of any prediction layers."""
    layers = naming.prediction_layers(tensors, settings)
    predicting = {name for layer in layers for name in layer}
    fused = naming.is_fused(tensors.keys() - predicting), naming.is_fused(predicting)
    experts = max(kind.num_experts for kind in config.layers)
    formats, dtypes = [], set()
    for key, links in _projections(settings, config, len(layers), experts, fused):
        found: set[Format | None] = set()
        for link in links:
            if not (tensor := tensors.get(link.tensor)):
                break
            packed = tensor.packed
            found.add(packed.format if packed and packed.inputs == link.inputs else None)
            dtypes |= {tensor.dtype} if key.name.startswith(_EXPERTS) else set()
        if len(found) == 1 and (held := found.pop()):
            formats.append((key.layer or 0, key.name, held))
    return Storage(tuple(formats), dtypes.pop() if len(dtypes) == 1 else "fp32")


def declared_storage(settings: Settings, config: TransformerConfig) -> Storage:
    """Predict how the weights are stored, from the `quantization_config` and the `dtype`."""
    format_of, formats = declared_format(settings), []
    predicting = settings.get("num_nextn_predict_layers") or 1
    for key, links in _projections(settings, config, predicting, 1, (False, False)):
        link, expert = next(links, None), key.name.startswith(_EXPERTS)
        if link and (held := format_of(link.tensor.removesuffix(".weight"), expert)):
            formats.append((key.layer or 0, key.name, held))
    return Storage(tuple(formats), "fp32" if formats else stated_dtype(settings) or "fp32")


def stated_dtype(settings: Settings) -> str | None:
    """Return the dtype that config.json says the model computes in, if it is one of ours."""
    stated = settings.get("dtype") or settings.get("torch_dtype")
    return next((name for name, dtype in DTYPES.items() if dtype.name == stated), None)


def _projections(
    settings: Settings,
    config: TransformerConfig,
    predicting: int,
    experts: int,
    fused: tuple[bool, bool],
) -> Iterator[tuple[Key, Iterator[Link]]]:
    """Yield each projection that a layer of this family may have, and its links.

    Going by names spares every reader of a config the tracing of its model.
    """
    family = settings["model_type"]
    predicting *= bool(FAMILIES[family].prediction)
    config = dataclasses.replace(config, mtp_layers=min(predicting, 1))
    links = partial(naming.model_links, config=config, family=family, fused=fused[0])
    for layer in range(config.num_layers + predicting):
        for name in naming.projection_names(family, prediction=layer >= config.num_layers):
            key, shape = Key(layer, name), (experts, 1, 1) if name.startswith(_EXPERTS) else (1, 1)
            yield key, links({key: shape}, prediction_fused=fused[1])
