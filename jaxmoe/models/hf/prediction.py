"""A checkpoint's multi-token prediction layers, which transformers' own classes do not load."""

from collections.abc import Collection, Iterator, Mapping

from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families import FAMILIES, Settings
from jaxmoe.models.hf.families.family import Shape
from jaxmoe.models.hf.naming import EMBED, HEAD, Link, fillers, links, plain_link
from jaxmoe.models.hf.settings import with_defaults
from jaxmoe.models.weights import Key


def stored_layers(names: Collection[str], settings: Settings) -> list[list[str]]:
    """Among a checkpoint's tensors, those of each prediction layer."""
    s, layers = with_defaults(settings), []
    if layout := FAMILIES[s["model_type"]].prediction:
        depth = s["num_hidden_layers"]
        count = (s.get(layout.setting) or 0) if layout.setting else 1
        for prefix in map(layout.prefix.format, range(depth, depth + count)):
            if not (own := [name for name in names if name.startswith(prefix)]):
                break
            layers.append(own)
    return layers


def has_room(config: TransformerConfig, family: str) -> bool:
    """Whether a checkpoint of this family can hold the model's prediction layers."""
    layout = FAMILIES[family].prediction
    return bool(layout and (layout.setting or config.mtp_layers <= 1))


def model_links(
    shapes: Mapping[Key, Shape],
    config: TransformerConfig,
    family: str,
    fused: bool,
    prediction_fused: bool,
) -> Iterator[Link]:
    """The links for the weights of a model's layers, and of `config`'s prediction layers.

    A release may store the experts of one kind of layer fused, and those of the other singly.
    """
    layout, depth = FAMILIES[family].prediction, config.num_layers
    for key, shape in shapes.items():
        if key.layer is None or key.layer < depth:
            yield from links({key: shape}, family, fused)
        elif layout and config.mtp_layers:
            prefix = layout.prefix.format(key.layer)
            if own := layout.parts.get(key.name.partition("/")[0]):
                yield plain_link(f"{prefix}{own}.weight", key, shape)
            else:
                yield from links({key: shape}, family, prediction_fused, prefix + layout.layer)


def model_fillers(config: TransformerConfig, family: str) -> dict[str, Shape]:
    """The `fillers` of both kinds of layer."""
    layout = FAMILIES[family].prediction
    layers = [prefix + layout.layer for prefix in _prefixes(config, family)] if layout else []
    return fillers(config, family) | fillers(config, family, layers)


def table_copies(config: TransformerConfig, family: str) -> dict[str, str]:
    """The tensors in which prediction layers repeat the embedding and the head, and which one."""
    layout, head = FAMILIES[family].prediction, EMBED if config.tie_embeddings else HEAD
    return {
        prefix + name: original
        for prefix in _prefixes(config, family)
        for name, original in zip(layout.copies if layout else (), (EMBED, head), strict=False)
    }


def _prefixes(config: TransformerConfig, family: str) -> list[str]:
    layout, depth = FAMILIES[family].prediction, config.num_layers
    return [layout.prefix.format(depth + i) for i in range(config.mtp_layers) if layout]
