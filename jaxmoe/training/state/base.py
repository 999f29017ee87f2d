"""LoRA's frozen base weights, which are held once, in the compute dtype.

They have no masters, and a checkpoint holds only their fingerprints. A step does not donate them,
so a state shares them with the model that they came from wherever dtype and sharding agree.
A packed weight has the fingerprint of its widened values, so packing changes no checkpoint.
An offloaded one stays in host memory, and whatever reads or converts it does so a block at a time.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, UInt32

from jaxmoe.errors import UsageError, some
from jaxmoe.layers.host_arrays import fetch_block, is_on_host, map_blocks, on_device
from jaxmoe.layers.offload import reserve_host_memory
from jaxmoe.layers.packed import SCALES, Format, format_of, is_scales, widen
from jaxmoe.sharding.layout import TensorLayout
from jaxmoe.sharding.reduction import Tensors
from jaxmoe.training.batch import put
from jaxmoe.training.precision import is_float
from jaxmoe.training.state.layout import StateLayout
from jaxmoe.training.state.train_state import TrainState
from jaxmoe.workarounds.programs import sum_over_slices


class BaseWeights:
    """Loads and identifies `TrainState.base`, which is empty for a model without LoRA.

    Attributes:
        shapes: The shapes, dtypes and shardings in which it is held.
    """

    def __init__(self, layout: StateLayout):
        self._layout, self._model = layout, layout.abstract_model
        self._sharded = layout.reducer.stores_shards
        self._replicated = NamedSharding(layout.mesh, P())
        self.shapes = {name: self._stored_shape(name) for name in self._model.base}
        self._identified = [n for n in self.shapes if not is_scales((), self._model.params[n])]
        self._fingerprints = jax.jit(
            lambda base: fingerprints(base, self._model.params, self._model.dtype, self._logical),
            out_shardings=self._replicated,
        )

    def load(self, seed: int, given: Tensors) -> Tensors:
        """Shard the base among the `given` parameters. If none are given, draw it from `seed`."""
        layouts, shapes = self._layout.layouts, self.shapes
        moving = [n for n in shapes if layouts[n].offloaded and not is_on_host(given.get(n))]
        reserve_host_memory(shapes[name] for name in moving)
        if given or not shapes:
            return {n: shard_weight(given[n], layouts[n], like) for n, like in shapes.items()}

        def initialise(key: Array) -> Tensors:
            params, _ = self._model.values(key)
            return {n: _stored(layouts[n], like, params[n]) for n, like in shapes.items()}

        shardings = {name: x.sharding for name, x in self.shapes.items()}
        program = jax.jit(initialise, out_shardings=shardings)
        return jax.block_until_ready(program(jax.random.key(seed)))

    def reload(self, seed: int, given: Tensors, tree: dict[str, Any]) -> Tensors:
        """Load the base, and refuse it unless it has the fingerprints in the logical `tree`."""
        base = self.load(seed, given)
        fix = "Give the trainer the model" if given else "Pass the seed or the weights"
        if base:
            found = self._fingerprints(base)
            check_fingerprints(found, tree.get("base", {}), f"{fix} that they started from.")
        return base

    def params(self, state: TrainState) -> Tensors:
        """Return the base in logical shapes and order. Only a padded or moved weight is copied."""
        in_order, unpadded = self._layout.experts.in_order, self._layout.unpadded
        return {n: unpadded(n, in_order(n, x, state.placement)) for n, x in state.base.items()}

    def fingerprints(self, state: TrainState) -> dict[str, Tensors]:
        """Return the base weights' fingerprints, as the "base" entry of a checkpoint."""
        base, tables, experts = state.base, state.placement, self._layout.experts
        if not base:
            return {}
        placed = [name for name in base if experts.is_placed(name, tables)]
        found = self._fingerprints({n: x for n, x in base.items() if n not in placed})
        for name in self._identified:
            if name in placed:  # one copy at a time
                parts = base.keys() & {name, name + SCALES}
                one = self._fingerprints({n: experts.in_order(n, base[n], tables) for n in parts})
                found |= jax.block_until_ready(one)
        return {"base": found}

    def fingerprint_shapes(self) -> dict[str, Any]:
        """Return the shapes of `fingerprints`' result."""
        scalar = jax.ShapeDtypeStruct((), jnp.uint32, sharding=self._replicated)
        return {"base": dict.fromkeys(self._identified, scalar)} if self.shapes else {}

    def _stored_shape(self, name: str) -> jax.ShapeDtypeStruct:
        layout = self._layout.layouts[name]
        return jax.ShapeDtypeStruct(
            layout.stored_shape if self._sharded(name) else layout.shape,
            self._model.dtypes[name],
            sharding=layout.sharding(self._layout.mesh, self._sharded(name)),
        )

    def _logical(self, name: str, stored: Array) -> Array:
        return self._layout.layouts[name].logical(stored) if self._sharded(name) else stored


def shard_weight(weight: Any, layout: TensorLayout, like: Any) -> Array:
    """Give a logical weight the shape, dtype and sharding of `like`, copying it only if need be."""
    spread = NamedSharding(like.sharding.mesh, layout.logical_spec)
    resident = NamedSharding(like.sharding.mesh, like.sharding.spec)
    convert = jax.jit(functools.partial(_stored, layout, like), out_shardings=resident)
    same = (weight.shape, weight.dtype) == (like.shape, like.dtype)
    if not layout.offloaded:
        weight = on_device(weight)
    elif not (same and is_on_host(weight) and _equivalent(weight, like)):
        return map_blocks(lambda block: convert(put(block, spread)), like, weight)
    return jax.block_until_ready(
        put(weight, like.sharding) if same else convert(put(weight, spread))
    )


def _equivalent(x: Array, like: Any) -> bool:
    return like.sharding.is_equivalent_to(x.sharding, x.ndim)


def _stored(layout: TensorLayout, like: Any, weight: Array) -> Array:
    weight = weight.astype(like.dtype)
    return weight if like.shape == layout.shape else layout.store(weight)


def fingerprints(
    arrays: Tensors,
    params: Mapping[str, nnx.Variable],
    dtype: DTypeLike,
    as_held: Callable[[str, Array], Array] = lambda _, x: x,
) -> Tensors:
    """Fingerprint the `arrays` of these `params`, widening packed ones to the compute `dtype`.

    `as_held(name, x)` first converts an array, or one block of it, such as by removing padding.
    """

    def one(name: str) -> UInt32[Array, ""]:
        held = format_of(params[name])
        names = [name, name + SCALES] if held else [name]
        if not is_on_host(arrays[name]):
            whole = [as_held(n, arrays[n]) for n in names]
            return _packed_fingerprint(held, dtype, *whole) if held else fingerprint(*whole)

        def of_block(index: UInt32[Array, ""]) -> UInt32[Array, ""]:
            parts = [as_held(n, fetch_block(arrays[n], index)) for n in names]
            return _checksum(widen(*parts, held, dtype) if held else parts[0], index)

        return lax.map(of_block, jnp.arange(len(arrays[name]), dtype=jnp.uint32)).sum()

    return {name: one(name) for name in arrays if not is_scales((), params[name])}


def _packed_fingerprint(
    held: Format, dtype: DTypeLike, codes: Array, scales: Array
) -> UInt32[Array, ""]:
    if codes.ndim < 3:
        return _checksum(widen(codes, scales, held, dtype))
    return sum_over_slices(lambda x, i: _checksum(widen(x, scales[i], held, dtype), i), codes)


def fingerprint(weight: Array) -> UInt32[Array, ""]:
    """Compute a checksum of the values, rounded to bf16, and their indices. No mesh changes it.

    Checkpoints store it, so it must never change.
    """
    if weight.ndim < 3:
        return _checksum(weight)
    by_layer = functools.partial(sum_over_slices, _checksum)
    return lax.platform_dependent(weight, cpu=by_layer, default=_checksum)


def _checksum(weight: Array, *outer: UInt32[Array, ""]) -> UInt32[Array, ""]:
    """Hash `weight`. If it is a slice of a larger array, `outer` is its index there."""
    if is_float(weight):
        weight = lax.bitcast_convert_type(weight.astype(jnp.bfloat16), jnp.uint16)
    mixed = weight.astype(jnp.uint32)
    inner = (lax.broadcasted_iota(jnp.uint32, weight.shape, axis) for axis in range(weight.ndim))
    for place in (*outer, *inner):
        mixed = _scramble(mixed) + place
    return _scramble(mixed).sum(dtype=jnp.uint32)


def check_fingerprints(found: dict[str, Any], saved: dict[str, Any], fix: str) -> None:
    """Refuse a base whose fingerprints differ from the saved ones."""
    found, saved = jax.device_get((found, saved))
    if changed := [name for name in found | saved if found.get(name) != saved.get(name)]:
        raise UsageError(
            f"The adapters were trained on another base: {len(changed)} of {len(found)} weights "
            f"differ ({some(changed)}). {fix} A change to or from fp16 also changes the base."
        )


def _scramble(x: UInt32[Array, "*s"]) -> UInt32[Array, "*s"]:
    """Mix the bits of `x`, one to one."""
    x = (x + jnp.uint32(1)) * jnp.uint32(0x9E3779B1)
    return x ^ (x >> 15)
