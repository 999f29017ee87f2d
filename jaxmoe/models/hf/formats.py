"""Work out a checkpoint's `Storage`, from its tensors' headers or else from its config.json."""

import re
from collections.abc import Iterator

from jaxmoe.layers.packed import Format
from jaxmoe.models.config import Storage, TransformerConfig
from jaxmoe.models.hf import naming
from jaxmoe.models.hf.families import FAMILIES, Settings
from jaxmoe.models.hf.files import StoredTensors
from jaxmoe.models.hf.naming import Link
from jaxmoe.models.hf.quantised import declared_scheme, stated_dtype
from jaxmoe.models.weights import Key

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
    if not (scheme := declared_scheme(settings)):
        return Storage((), stated_dtype(settings) or "fp32")
    formats, release = [], FAMILIES[settings["model_type"]].multimodal
    predicting = settings.get("num_nextn_predict_layers") or 1
    for key, links in _projections(settings, config, predicting, 1, (False, False)):
        module = next(links).tensor.removesuffix(".weight")
        names = {module, naming.name_in_release(module, release) if release else module}
        targeted = scheme.targets is None or _is_listed(names, scheme.targets)
        if targeted and not _is_listed(names, scheme.kept):
            formats.append((key.layer or 0, key.name, scheme.format))
    return Storage(tuple(formats))


def _is_listed(names: set[str], patterns: list[str]) -> bool:
    return any(_matches(pattern, name) for pattern in patterns for name in names)


def _matches(pattern: str, module: str) -> bool:
    """Match a module against a part of its name, or a regular expression."""
    if not (pattern.startswith("re:") or "*" in pattern):
        return f".{pattern}." in f".{module}."
    # An intricate expression could take forever, and this is only an estimate.
    if re.search(r"\)[*+{]", pattern) or sum(map(pattern.count, "*+?{(")) > 4:
        return True
    try:
        return re.match(pattern.removeprefix("re:"), module) is not None
    except re.error:
        return True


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
    layout = FAMILIES[family].prediction
    for layer in range(config.num_layers + predicting * bool(layout and layout.loadable)):
        prediction = layer >= config.num_layers
        for name in naming.projection_names(family, prediction):
            key, shape = Key(layer, name), (experts, 1, 1) if name.startswith(_EXPERTS) else (1, 1)
            yield key, naming.layer_links(key, shape, config, family, fused[prediction])
