"""The structure in which a transformer's frozen weights are held packed, and readers for it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from jaxmoe.errors import UsageError, check_choice
from jaxmoe.layers.nf4 import check_unpacked, expert_matrices, nf4_format, to_nf4
from jaxmoe.layers.packed import (
    SCALES,
    Format,
    format_of,
    hold,
    is_packed,
    is_scales,
    shape_of,
    weights,
)
from jaxmoe.layers.state import Path, variables
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.transformer import Transformer
from jaxmoe.models.weights import (
    WEIGHT,
    Key,
    Reader,
    abstract_model,
    weight_locations,
    weight_reader,
)

QUANTIZE = (None, "nf4")
Arrays = dict[Key, np.ndarray]


def held_formats(model: Transformer, quantize: str | None) -> dict[Path, Format]:
    """Return the format of each array that stays packed, or that `quantize` packs.

    A stack's array stays packed if the checkpoint stores all of its layers in one format.
    """
    check_choice("quantize", quantize, QUANTIZE)
    storage = model.config.storage
    stored = {Key(layer, name): held for layer, name, held in storage.formats}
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


def formats_by_key(model: Transformer) -> dict[Key, Format]:
    """Return the format of each weight that the model holds packed."""
    formats = {path: format_of(param) for path, param in variables(model, is_packed).items()}
    return {key: held for key, path, _ in weight_locations(model) if (held := formats.get(path))}


def plain_shapes(model: Transformer) -> dict[Key, tuple[int, ...]]:
    """Return `weight_shapes` as they would be if no weight were packed."""
    found = variables(model, nnx.All(WEIGHT, nnx.Not(is_scales)))
    located = weight_locations(model)
    return {key: shape_of(found[p])[at is not None :] for key, p, at in located if p in found}


def stored_like(model: Transformer, config: TransformerConfig) -> Transformer:
    """Build an abstract model of `config` whose storage is what `model` holds packed."""
    formats = tuple((key.layer or 0, key.name, f) for key, f in formats_by_key(model).items())
    storage = model.config.storage._replace(formats=formats)
    return abstract_model(dataclasses.replace(config, storage=storage))


def copying_reader(model: Transformer, target: Transformer) -> Reader:
    """Return a reader of `model` that fills `target`, which may hold plain experts in NF4."""
    return filling_reader(weight_reader(model), target, formats_by_key(model))


def filling_reader(
    read: Callable[[Key], np.ndarray], target: Transformer, held: dict[Key, Format] | None = None
) -> Reader:
    """Do as `copying_reader`, from whole weights. `held` has the formats of any packed ones."""
    have, want = held or {}, formats_by_key(target)
    if have.keys() - want.keys():
        raise UsageError("stack_breaks would put packed and plain layers in one stack. Drop it.")
    if have == want:
        return lambda key, rows: read(key)[rows]

    def quantise(key: Key, rows: slice | None) -> Arrays:
        weight = read(key)[rows or slice(None)]
        if key not in want:
            return {key: weight}
        return by_expert(lambda e: in_nf4(key, weight[e], want[key]), range(len(weight)), None)

    return reader_of_groups(quantise)


def packed_arrays(key: Key, codes: np.ndarray, scales: np.ndarray) -> Arrays:
    """Name the two arrays of a packed weight."""
    return {key: codes, key._replace(name=key.name + SCALES): scales}


def in_nf4(key: Key, matrix: Float[np.ndarray, "inputs outputs"], held: Format) -> Arrays:
    """Quantise one expert's matrix, on one device of this process."""
    with jax.set_mesh(None):
        return packed_arrays(key, *jax.device_get(to_nf4(matrix, held)))


def by_expert(read: Callable[[int], Arrays], experts: range, dtype: np.dtype | None) -> Arrays:
    """Stack the arrays of some experts, converting one at a time to save memory."""
    stacked: Arrays = {}
    for row, expert in enumerate(experts):
        for key, array in read(expert).items():
            if not row:
                kind = array.dtype if dtype is None else dtype
                stacked[key] = np.empty((len(experts), *array.shape), kind)
            stacked[key][row] = array
    return stacked


def reader_of_groups(read: Callable[[Key, slice | None], Arrays]) -> Reader:
    """Return a reader that keeps the arrays which `read` makes together until each is asked for.

    `read` gets a weight, never its scales, and the experts that are wanted, or None if it has none.
    """
    waiting: dict[Key, tuple[slice | None, np.ndarray]] = {}

    def read_one(key: Key, rows: slice) -> np.ndarray:
        experts = rows if key.name.startswith("moe/experts/") else None
        if key not in waiting or waiting[key][0] != experts:
            if any(other.layer != key.layer for other in waiting):
                waiting.clear()
            made = read(key._replace(name=key.name.removesuffix(SCALES)), experts)
            waiting.update({name: (experts, array) for name, array in made.items()})
        array = waiting.pop(key)[1]
        return array if experts else array[rows]

    return read_one
