"""Read and load a transformer's weights layer by layer, however its stacks group them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmoe.errors import UsageError, some
from jaxmoe.layers import Fp32Param, MoE, RouterBias
from jaxmoe.layers.host_arrays import fetch_block, host_zeros, write_block
from jaxmoe.layers.offload import is_offloaded, reserve_host_memory
from jaxmoe.layers.packed import is_packed, is_scales, widening_to
from jaxmoe.layers.params import RouterLoad
from jaxmoe.layers.state import Path, assign, path_name, variables
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.transformer import Transformer, stack_specs
from jaxmoe.sharding.layout import param_shardings

WEIGHT = nnx.Any(nnx.Param, RouterBias)


class Key(NamedTuple):
    """A weight's name: its layer, or None outside the layers, and its path within that layer.

    Prediction layers are numbered on from the last layer.
    """

    layer: int | None
    name: str


# Reads a slice of a weight's leading axis, so that a process reads only its own experts.
Reader = Callable[[Key, slice], np.ndarray]


def abstract_model(config: TransformerConfig) -> Transformer:
    """Build a model with shapes in place of arrays."""
    return nnx.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0)))


def checked_config(model: Transformer) -> TransformerConfig:
    """Return the model's config with its current router. Refuse weights that do not match it."""
    layers = [layer for _, layer in nnx.iter_modules(model) if isinstance(layer, MoE)]
    routers = [] if model.config.make_router else [layer.router for layer in layers]
    if other := next((router for router in routers if router != routers[0]), None):
        raise UsageError(f"The layers must share one router, but have {routers[0]} and {other}.")
    config = dataclasses.replace(model.config, router=routers[0]) if routers else model.config
    found, expected = _shapes(model), _shapes(abstract_model(config))
    problems = [f"{name} has no place" for name in found if name not in expected]
    problems += [f"{name} is missing, or tied" for name in expected if name not in found]
    problems += [
        f"{name} is {list(found[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]
    if problems:
        raise UsageError(
            f"The model's weights are not those of its config: {some(problems)}. Fold what you "
            "added into the model's own weights and remove it, or make the config match."
        )
    return config


def weight_shapes(model: Transformer) -> dict[Key, tuple[int, ...]]:
    """Return the shape of every weight, without its stack's depth axis."""
    weights = variables(model, WEIGHT)
    return {key: weights[path].shape[at is not None :] for key, path, at in weight_locations(model)}


def weight_reader(model: Transformer) -> Callable[[Key], np.ndarray]:
    """Return a function that copies a weight to the host. All processes must call it in step."""
    weights = variables(model, WEIGHT)
    found = {key: (weights[path].get_value(), at) for key, path, at in weight_locations(model)}

    def read(key: Key) -> np.ndarray:
        value, at = found[key]
        if at is not None:
            value = value[at] if isinstance(value, np.ndarray) else _take(value, at)
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            value = multihost_utils.process_allgather(value, tiled=True)
        return np.asarray(value)

    return read


def assemble(model: Transformer, read: Reader, mesh: Mesh | None, dtype: np.dtype) -> Transformer:
    """Load an `abstract_model`'s weights, a layer at a time on the host. Routers stay in fp32.

    Those marked as offloaded go to host memory, and no device holds more than a layer of them.
    """
    model = widening_to(model, dtype)
    weights = variables(model, WEIGHT)
    shardings: Mapping[Path, Any] = dict.fromkeys(variables(model))
    if mesh is not None:
        whole = NamedSharding(mesh, PartitionSpec())
        shardings = dict.fromkeys(shardings, whole) | param_shardings(model, mesh)
    specs = {
        path: jax.ShapeDtypeStruct(v.shape, _held_dtype(path, v, dtype), sharding=shardings[path])
        for path, v in weights.items()
    }
    offloaded = {path: specs[path] for path in variables(model, is_offloaded)}
    reserve_host_memory(offloaded.values())
    assign(model, {path: host_zeros(spec) for path, spec in offloaded.items()})
    layers: dict[tuple[int | None, int], dict[Path, Key]] = {}
    for key, path, at in weight_locations(model):
        if at is None:
            assign(model, {path: _load(partial(read, key), specs[path], stacked=False)})
        else:
            layers.setdefault((key.layer, at), {})[path] = key
    stacked: dict[tuple[Path, ...], list[jax.Array]] = {}
    for (_, at), keys in layers.items():
        for path in filter(offloaded.__contains__, keys):
            block = _load(partial(read, keys[path]), specs[path], stacked=True)
            weights[path].set_value(write_block(weights[path].get_value(), block, at))
        if not (paths := tuple(path for path in keys if path not in offloaded)):
            continue
        mine = tuple(specs[path] for path in paths)
        layer = [_load(partial(read, keys[path]), specs[path], stacked=True) for path in paths]
        stack = stacked.pop(paths, None) or _zeros(mine)
        stacked[paths] = jax.block_until_ready(_put(stack, layer, at, mine))
        del layer  # or it would still be held while the next one is read
    for paths, stack in stacked.items():
        assign(model, dict(zip(paths, stack, strict=True)))
    if rest := [path for path in shardings if path not in weights]:  # random state and counters

        def fresh() -> dict[Path, jax.Array]:
            made = variables(Transformer(model.config, rngs=nnx.Rngs(0)))
            return {path: made[path].get_value() for path in rest}

        assign(model, jax.jit(fresh, out_shardings=shardings[rest[0]])())
    return model


def weight_locations(model: Transformer) -> Iterator[tuple[Key, Path, int | None]]:
    """Yield each weight's key, its array's path and its index along the depth, layer by layer."""
    weights = variables(model, WEIGHT)
    paths: list[Any] = list(weights)
    for path in paths:
        if path[0] == "ngrams":  # each part of a table counts as a weight
            parts = range(weights[path].shape[0])
            yield from ((Key(None, path_name((*path, part))), path, part) for part in parts)
        elif path[0] not in ("stacks", "mtp"):
            yield Key(None, path_name(path)), path, None
    members: dict[Path, list[Path]] = {}
    for path in paths:
        members.setdefault(path[:5], []).append(path)
    for stack, spec in enumerate(stack_specs(model.config)):
        for offset in range(spec.depth * len(spec.kinds)):
            at, member = divmod(offset, len(spec.kinds))
            for path in members["stacks", stack, "block", "layers", member]:
                yield Key(spec.start + offset, path_name(path[5:])), path, at
    for path in (path for path in paths if path[0] == "mtp"):  # mtp/N/block/...
        name = path_name(path[3:]).removeprefix("layer/")
        yield Key(model.config.num_layers + path[1], name), path, 0


def _held_dtype(path: Path, weight: nnx.Variable, dtype: np.dtype) -> Any:
    if is_packed(path, weight) or is_scales(path, weight):
        return weight.dtype
    return np.float32 if isinstance(weight, Fp32Param | RouterBias) else dtype


def _shapes(model: Transformer) -> dict[str, tuple[int, ...]]:
    """Return the shapes of all state that may affect the logits, buffers and bare arrays too."""
    transient = nnx.Any(nnx.RngState, nnx.Intermediate, nnx.Cache, RouterLoad)
    state = nnx.to_flat_state(nnx.state(model, nnx.Not(transient)))
    return {path_name(path): getattr(value, "shape", ()) for path, value in state}


def _load(
    read: Callable[[slice], np.ndarray], spec: jax.ShapeDtypeStruct, *, stacked: bool
) -> jax.Array:
    if spec.sharding is None:
        return jnp.asarray(read(slice(None)).astype(spec.dtype, copy=False))
    shape = spec.shape[stacked:]
    sharding = NamedSharding(spec.sharding.mesh, PartitionSpec(*spec.sharding.spec[stacked:]))
    local: Any = sharding.addressable_devices_indices_map(shape)
    spans = [index[0].indices(shape[0]) for index in local.values()]
    first, last = min(span[0] for span in spans), max(span[1] for span in spans)
    rows = read(slice(first, last))

    def shard(index: Any) -> np.ndarray:
        start, stop, _ = index[0].indices(shape[0])
        return rows[start - first : stop - first, *index[1:]].astype(spec.dtype)

    return jax.make_array_from_callback(shape, sharding, shard)


def _with_sharding(array: jax.Array, spec: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, spec.sharding) if spec.sharding else array


def _zeros(specs: tuple[jax.ShapeDtypeStruct, ...]) -> list[jax.Array]:
    shardings = [spec.sharding for spec in specs]
    return jax.jit(lambda: [jnp.zeros(s.shape, s.dtype) for s in specs], out_shardings=shardings)()


@partial(jax.jit, donate_argnums=0, static_argnums=3)
def _put(
    stack: list[jax.Array], layer: list[jax.Array], at: int, specs: tuple[jax.ShapeDtypeStruct, ...]
) -> list[jax.Array]:
    return [
        _with_sharding(jax.lax.dynamic_update_index_in_dim(array, value, at, 0), spec)
        for array, value, spec in zip(stack, layer, specs, strict=True)
    ]


@jax.jit
def _take(array: jax.Array, at: int) -> jax.Array:
    return fetch_block(array, at)
