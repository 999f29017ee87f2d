"""The mapping between the transformer's weights and a Hugging Face checkpoint's tensors.

It includes multi-token prediction layers, which transformers does not load, and the text model
inside a multimodal release.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families import FAMILIES, Settings
from jaxmoe.models.hf.families.family import Multimodal, Names, Shape, Tensor, View
from jaxmoe.models.hf.files import StoredTensors
from jaxmoe.models.hf.ngram_tables import table_part
from jaxmoe.models.hf.settings import with_defaults
from jaxmoe.models.weights import Key

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_LAYER = "model.layers.{}."
_TEXT_PREFIXES = "model.", "lm_head."  # in a checkpoint that is not multimodal
_MLPS = ("mlp", "moe/shared")
_MODULES = {
    "embed": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention/q": "self_attn.q_proj",
    "attention/k": "self_attn.k_proj",
    "attention/v": "self_attn.v_proj",
    "attention/out": "self_attn.o_proj",
    "attention/q_norm": "self_attn.q_norm",
    "attention/k_norm": "self_attn.k_norm",
    "attention/q_down": "self_attn.q_a_proj",
    "attention/q_down_norm": "self_attn.q_a_layernorm",
    "attention/q_up": "self_attn.q_b_proj",
    "attention/kv_down": "self_attn.kv_a_proj_with_mqa",
    "attention/kv_down_norm": "self_attn.kv_a_layernorm",
    "attention/kv_up": "self_attn.kv_b_proj",
    "attention": "self_attn",
}


class Link(NamedTuple):
    """The place of a weight in a checkpoint: `view(tensor)` is the weight `key`, or one expert.

    Views share memory with the tensor, so import reads through them and export writes.
    `inputs` is the axis of a matrix's inputs in the tensor. A view leaves that axis whole, so it
    also applies to packed codes and scales. A family's own views have None.
    `padding` counts the rows at the weight's end that the tensor lacks.
    """

    tensor: str
    shape: Shape
    key: Key
    view: View
    expert: int | None = None
    inputs: int | None = None
    padding: int = 0


def is_fused(tensors: Iterable[str]) -> bool:
    """Return whether experts are fused, as transformers 5 holds them and can also save them."""
    return any(name.endswith((".experts.gate_up_proj", ".experts.up_proj")) for name in tensors)


def links(
    shapes: Mapping[Key, Shape], family: str, fused: bool, layer: str | None = None
) -> Iterator[Link]:
    """Yield the links of weights with these shapes, in order. `layer` is a layer's name prefix."""
    names = FAMILIES[family].tensor_names(fused)
    layer = layer or names.root + ".layers.{}."
    for key, shape in shapes.items():
        prefix = "" if key.layer is None else layer.format(key.layer)
        module, _, leaf = key.name.rpartition("/")
        custom = names.others.get(key.name)
        if isinstance(custom, Tensor):
            yield Link(prefix + custom.name, custom.shape(shape), key, custom.view)
        elif module == "moe/experts":
            yield from _expert_links(prefix + names.in_block(""), key, shape, names)
        elif names.fused_mlp and module in _MLPS and not custom:
            yield _fused_mlp_link(
                f"{prefix}{_mlp_name(module, names)}.", key, shape, names.fused_mlp
            )
        else:
            yield _plain_link(prefix + (custom or _tensor_name(module, leaf, names)), key, shape)


def _plain_link(tensor: str, key: Key, shape: Shape) -> Link:
    """Return the link to a tensor that holds one whole weight."""
    if len(shape) == 2 and key.name != "embed/embedding":  # stored as (out, in)
        return Link(tensor, shape[::-1], key, _transpose, inputs=-1)
    return Link(tensor, shape, key, _identity)


def projection_names(family: str, prediction: bool) -> list[str]:
    """List the projections that a layer, or a `prediction` layer, may have in this family."""
    parts = ("attention/", "ngrams/", "moe/latent")
    known = {**_MODULES, **FAMILIES[family].names.modules}
    modules = [m for m in known if m.startswith(parts) and not m.endswith("norm")]
    kernels = [f"{module}/kernel" for module in modules + ["join"] * prediction]
    kernels += [name for name in FAMILIES[family].names.others if name.endswith("/kernel")]
    mlps = (*_MLPS, "moe/experts")
    matrices = [f"{mlp}/w_{part}" for mlp in mlps for part in ("gate", "up", "down")]
    return list(dict.fromkeys(kernels + matrices))


def placeholder_shapes(config: TransformerConfig, family: str) -> dict[str, Shape]:
    """Return the tensors of a shared expert of width 0, which some families require."""
    names, layout = FAMILIES[family].names, FAMILIES[family].prediction
    if config.shared_hidden or not names.always_shared:
        return {}
    shared, d = _mlp_name("moe/shared", names), config.d_model
    *first, down = names.fused_mlp or ("gate_proj", "up_proj", "down_proj")
    shapes = {f"{shared}.{name}": (0, d) for name in first} | {f"{shared}.{down}": (d, 0)}
    if names.always_shared == "gated":
        shapes[names.in_block("shared_expert_gate")] = (1, d)
    layers = [_LAYER.format(i) for i, kind in enumerate(config.layers) if kind.num_experts]
    if layout:
        layers += [prefix + layout.layer for prefix in _prediction_prefixes(config, family)]
    return {f"{layer}{name}.weight": shape for layer in layers for name, shape in shapes.items()}


def _tensor_name(module: str, leaf: str, names: Names) -> str:
    if module in _MLPS:
        kind, part = leaf.split("_")
        return f"{_mlp_name(module, names)}.{part}_proj.{'weight' if kind == 'w' else 'bias'}"
    if module == "moe":
        tails = {
            "gate": f"{names.router}.weight",
            "gate_bias": f"{names.router}.bias",
            "selection_bias": f"{names.router}.e_score_correction_bias",
            "shared_gate": "shared_expert_gate.weight",
        }
        return names.in_block(tails[leaf])
    name = {**_MODULES, **names.modules}[module]
    return f"{name}.{leaf if leaf in ('bias', 'sinks') else 'weight'}"


def _mlp_name(module: str, names: Names) -> str:
    return names.modules.get(module, "mlp" if module == "mlp" else names.in_block(names.shared))


def _fused_mlp_link(prefix: str, key: Key, shape: Shape, matrices: tuple[str, str]) -> Link:
    """Return the link to an MLP's down matrix, or to its half of the gate and up matrices."""
    (inputs, width), (gate_up, down) = shape, (f"{prefix}{name}.weight" for name in matrices)
    if key.name.endswith("down"):
        return _plain_link(down, key, shape)
    half = slice(width, None) if key.name.endswith("up") else slice(width)
    return Link(gate_up, (2 * width, inputs), key, lambda t: _transpose(t)[..., half], inputs=-1)


def _expert_links(prefix: str, key: Key, shape: Shape, names: Names) -> Iterator[Link]:
    kind, part = key.name.rpartition("/")[2].split("_")
    experts, *inner = shape
    if names.each:
        matrix = names.each[("gate", "up", "down").index(part)]
        for e in range(experts):
            name = f"{prefix}experts.{e}.{matrix}.weight"
            yield Link(name, tuple(inner[::-1]), key, _transpose, e, inputs=-1)
        return
    name, width, columns = names.down, inner[-1], slice(None)
    if part != "down" and not names.gated:
        name = names.gate_up
    elif part != "down":
        name, second = names.gate_up, int(part == "up")
        half = slice(second * width, (second + 1) * width)
        columns, width = slice(second, None, 2) if names.interleaved else half, 2 * width
    if names.interleaved:  # stored as (in, out), unlike every other matrix
        name += "_bias" if kind == "b" else ""
        yield Link(prefix + name, (*shape[:-1], width), key, lambda t: t[..., columns], inputs=-2)
    else:
        stored = (experts, width, inner[0])
        yield Link(prefix + name, stored, key, lambda t: _transpose(t)[..., columns], inputs=-1)


def _transpose(tensor: np.ndarray) -> np.ndarray:
    return tensor.swapaxes(-1, -2)


def _identity(tensor: np.ndarray) -> np.ndarray:
    return tensor


def prediction_layers(tensors: StoredTensors, settings: Settings) -> list[StoredTensors]:
    """Pick out the tensors of each multi-token prediction layer in a checkpoint."""
    s, layers = with_defaults(settings), []
    if layout := FAMILIES[s["model_type"]].prediction:
        depth = s["num_hidden_layers"]
        count = (s.get(layout.setting) or 0) if layout.setting else 1
        for prefix in map(layout.prefix.format, range(depth, depth + count)):
            if not (found := {name: t for name, t in tensors.items() if name.startswith(prefix)}):
                break
            layers.append(found)
    return layers


def supports_prediction_layers(config: TransformerConfig, family: str) -> bool:
    """Return whether a checkpoint of this family can hold the model's prediction layers."""
    layout = FAMILIES[family].prediction
    return bool(layout and layout.loadable and (layout.setting or config.mtp_layers <= 1))


def model_links(
    shapes: Mapping[Key, Shape],
    config: TransformerConfig,
    family: str,
    fused: bool,
    prediction_fused: bool,
) -> Iterator[Link]:
    """Yield the links of a model's weights, including its prediction layers'.

    A release may fuse the experts in only one of the two kinds of layer.
    """
    for key, shape in shapes.items():
        if key.layer is None and key.name.startswith("ngrams/"):
            tensor, rows = table_part(key, config)
            yield Link(tensor, (rows, shape[1]), key, _identity, padding=shape[0] - rows)
        elif (key.layer or 0) < config.num_layers:
            yield from links({key: shape}, family, fused)
        elif config.mtp_layers:
            yield from layer_links(key, shape, config, family, prediction_fused)


def layer_links(
    key: Key, shape: Shape, config: TransformerConfig, family: str, fused: bool
) -> Iterator[Link]:
    """Yield the links of a weight in a layer, or in a prediction layer that need not be loaded."""
    if (key.layer or 0) < config.num_layers:
        yield from links({key: shape}, family, fused)
    elif layout := FAMILIES[family].prediction:
        prefix = layout.prefix.format(key.layer)
        if part := layout.parts.get(key.name.partition("/")[0]):
            yield _plain_link(f"{prefix}{part}.weight", key, shape)
        else:
            yield from links({key: shape}, family, fused, prefix + layout.layer)


def embedding_copies(config: TransformerConfig, family: str) -> dict[str, str]:
    """Map each prediction layer's copies of the embedding and head to the originals' names."""
    layout, head = FAMILIES[family].prediction, EMBED if config.tie_embeddings else HEAD
    return {
        prefix + name: original
        for prefix in _prediction_prefixes(config, family)
        for name, original in zip(layout.copies if layout else (), (EMBED, head), strict=False)
    }


def _prediction_prefixes(config: TransformerConfig, family: str) -> list[str]:
    layout, depth = FAMILIES[family].prediction, config.num_layers
    return [layout.prefix.format(depth + i) for i in range(config.mtp_layers) if layout]


def other_tensors(tensors: StoredTensors, release: Multimodal) -> StoredTensors:
    """Return the tensors of a multimodal release's other parts, such as its vision tower."""
    prefixes = tuple(release.left_out.values())
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def text_tensors(tensors: StoredTensors, release: Multimodal) -> StoredTensors:
    """Return the tensors of a multimodal release's text model, named as if it stood alone."""
    others = other_tensors(tensors, release)
    return {
        _renamed(name, (release.prefix, release.head), _TEXT_PREFIXES): tensor
        for name, tensor in tensors.items()
        if name not in others
    }


def name_in_release(name: str, release: Multimodal) -> str:
    """Undo the renaming of `text_tensors`."""
    return _renamed(name, _TEXT_PREFIXES, (release.prefix, release.head))


def _renamed(name: str, before: tuple[str, str], after: tuple[str, str]) -> str:
    pairs = zip(before, after, strict=True)
    return next((new + name.removeprefix(old) for old, new in pairs if name.startswith(old)), name)
