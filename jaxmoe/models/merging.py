"""Read a model as a plain one, a weight at a time: widened if packed, and merged if adapted."""

from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from jaxmoe.layers.adapter import adapter_of, is_adapter
from jaxmoe.layers.lora import merge_lora
from jaxmoe.layers.packed import SCALES, dtype_of, format_of, is_packed, weights, widen, widened
from jaxmoe.layers.state import variables
from jaxmoe.models.transformer import Transformer
from jaxmoe.models.weights import Key, weight_locations, weight_reader

_widen = jax.jit(widen, static_argnums=(2, 3))


def merged_shapes(model: Transformer) -> Transformer:
    """Return `model` if it is plain, or else an abstract model with its `merged_reader`'s keys."""
    if variables(model, is_adapter):
        return nnx.eval_shape(merge_lora, model)
    return nnx.eval_shape(widened, model) if variables(model, is_packed) else model


def merged_reader(model: Transformer) -> Callable[[Key], np.ndarray]:
    """Return a `weight_reader` that widens as the model does, and adds adapters in float32."""
    read, by_path = weight_reader(model), {weight.path: weight for weight in weights(model)}
    found = {key: (by_path.get(path), at) for key, path, at in weight_locations(model)}

    def merged(key: Key) -> np.ndarray:
        stored, (weight, at) = read(key), found[key]
        held = weight and format_of(weight.param)
        adapter = weight and adapter_of(weight.layer, weight.name)
        if not (weight and (held or adapter)):
            return stored
        if held:
            scales = read(key._replace(name=key.name + SCALES))
        if adapter:
            update = adapter.update(np.float32)
            a, b = (np.asarray(x if at is None else x[at]) for x in (update.a, update.b))
        *experts, rows, outputs = stored.shape
        result = np.empty((*experts, rows * (held.per_byte if held else 1), outputs), np.float32)
        for e in np.ndindex(*experts):  # one matrix at a time, to save memory
            if held:
                with jax.set_mesh(None):
                    result[e] = _widen(stored[e], scales[e], held, dtype_of(weight.param))
            else:
                result[e] = stored[e]
            if adapter:
                result[e] += update.scale * (a[e] @ b[e])
        return result

    return merged
