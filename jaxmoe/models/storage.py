"""Give a transformer the structure in which a checkpoint's weights are held while frozen."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmoe.errors import check_choice
from jaxmoe.layers.nf4 import check_unpacked, expert_matrices, nf4_format
from jaxmoe.layers.packed import Format, hold, weights
from jaxmoe.layers.state import Path
from jaxmoe.models.transformer import Transformer
from jaxmoe.models.weights import weight_locations


def held_formats(model: Transformer, quantize: str | None) -> dict[Path, Format]:
    """Return the format of each array that stays packed, or that `quantize` packs.

    A stack's array stays packed if the checkpoint stores all of its layers in one format.
    """
    check_choice("quantize", quantize, (None, "nf4"))
    storage = model.config.storage
    stored = {(layer, name): held for layer, name, held in storage.formats}
    found: dict[Path, set[Format | None]] = {}
    for key, path, _ in weight_locations(model) if stored else ():
        found.setdefault(path, set()).add(stored.get(key))
    formats = {path: held for path, (held, *others) in found.items() if held and not others}
    for weight in expert_matrices(model) if quantize else ():
        for held in found.get(weight.path, ()):
            check_unpacked(held)
        formats[weight.path] = nf4_format(weight.param.shape[-2], storage.expert_dtype)
    return formats


def with_packed_shapes(model: Transformer, quantize: str | None = None) -> Transformer:
    """Return a copy of an abstract or traced model, with room for the `held_formats` to be loaded.

    Its packed weights are only shapes, or zeros under a trace.
    """
    if not (formats := held_formats(model, quantize)):
        return model
    model = nnx.clone(model)
    for weight in list(weights(model, lambda path, _: path in formats)):
        arrays = formats[weight.path].arrays(weight.param.shape)
        if not isinstance(weight.param.get_value(), jax.ShapeDtypeStruct):
            arrays = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), arrays)
        hold(weight, formats[weight.path], *arrays)
    return model
