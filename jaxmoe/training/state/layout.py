"""The sharding of each array of the training state, and its conversion to and from logical form.

A logical array is global and unpadded, with its experts in order. No mesh or option affects it.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jaxmoe.layers.host_arrays import map_blocks
from jaxmoe.layers.params import Split
from jaxmoe.sharding.layout import TensorLayout, lay_out
from jaxmoe.sharding.reduction import Reducer, Tensors
from jaxmoe.training.abstract_model import AbstractModel, leaf_name
from jaxmoe.training.precision import cast_floats, is_float, join_bits, split_bits
from jaxmoe.training.state.experts import ExpertMover
from jaxmoe.training.state.train_state import TrainState
from jaxmoe.workarounds.programs import computed_once, strongly_typed

# Optimizer state that mirrors no parameter is sharded only from this size.
_SMALL = 1024
Logical = dict[str, Any]


class OptimizerArray(NamedTuple):
    """The layout and dtype of one array of the optimizer's state."""

    layout: TensorLayout
    dtype: Any


class StateLayout:
    """Shards, pads, casts and offloads the state. Its methods run under `jit`, on global arrays."""

    def __init__(
        self,
        abstract_model: AbstractModel,
        optimizer: optax.GradientTransformation,
        reducer: Reducer,
        mesh: Any,
    ):
        self.abstract_model, self.reducer, self.mesh = abstract_model, reducer, mesh
        self.layouts, self.zero = reducer.layouts, reducer.zero
        self.experts = ExpertMover(abstract_model, self.layouts, self.zero, mesh)
        # LoRA's base has no masters.
        self.master_shapes: dict[str, Any] = {
            name: jax.ShapeDtypeStruct(p.shape, jnp.float32 if is_float(p) else p.dtype)
            for name, p in abstract_model.params.items()
            if name not in abstract_model.base
        }
        trainable = abstract_model.trainable_tree(self.master_shapes)
        paths = [path for path, _ in jax.tree.leaves_with_path(trainable)]
        mirrored = dict(zip(paths, abstract_model.trainable, strict=True))
        leaves, self._structure = jax.tree.flatten_with_path(
            jax.eval_shape(optimizer.init, trainable)
        )
        self.optimizer_layouts = {
            leaf_name(path): self._lay_out(path, leaf, mirrored) for path, leaf in leaves
        }

    def _lay_out(self, path: tuple, leaf: Any, mirrored: dict[tuple, str]) -> OptimizerArray:
        """Lay out a moment like its parameter, and any other array like a dense weight."""
        for start in range(len(path)):
            name = mirrored.get(path[start:])
            if name is not None and self.layouts[name].shape == leaf.shape:
                return OptimizerArray(self.layouts[name], leaf.dtype)
        shard = self.zero.stage > 0 and leaf.size >= _SMALL and is_float(leaf)
        return OptimizerArray(lay_out(leaf.shape, Split(0, 1), 0, self.mesh, shard), leaf.dtype)

    def shardings(self, shapes: TrainState) -> TrainState:
        """Return the sharding and memory kind of each array of a state with these shapes."""
        offloadable = {("masters", n): (x, self.layouts[n]) for n, x in shapes.masters.items()}
        offloadable |= {
            ("optimizer", n): (x, self.optimizer_layouts[n].layout)
            for n, x in shapes.optimizer.items()
        }
        sizes = {
            key: math.prod(layout.local_shape(True)) * x.dtype.itemsize
            for key, (x, layout) in offloadable.items()
            if x.ndim
        }
        on_host = _take_share(sizes, self.zero.offload)
        sharded: dict[str, dict] = {"masters": {}, "optimizer": {}}
        for (field, name), (_, layout) in offloadable.items():
            kind = "pinned_host" if (field, name) in on_host else None
            sharded[field][name] = NamedSharding(self.mesh, layout.spec(True), memory_kind=kind)
        specs = self.reducer.compute_specs()
        compute_params: Any = {n: NamedSharding(self.mesh, specs[n]) for n in self.master_shapes}
        replicated = jax.tree.map(lambda _: NamedSharding(self.mesh, P()), shapes)
        return TrainState(
            replicated.step,
            compute_params,
            **sharded,
            buffers=replicated.buffers,
            loss_scale=replicated.loss_scale,
        )

    def unpadded(self, name: str, weight: Array) -> Array:
        """Return a compute parameter in its logical shape. It is copied only if it was padded."""
        layout = self.layouts[name]
        if layout.offloaded and layout.padded:  # never under `jit`
            sharding = layout.sharding(self.mesh, sharded=False)
            like = jax.ShapeDtypeStruct(layout.shape, weight.dtype, sharding=sharding)
            return map_blocks(layout.logical, like, weight)
        return layout.logical(weight) if self.zero.stores_shards else weight

    def read_params(self, state: TrainState, names: list[str]) -> Tensors:
        """Return the float32 masters of these parameters, in logical form."""
        masters = {}
        for name in names:
            layout, weight = self.layouts[name], state.compute_params[name]
            shard = weight if self.zero.stores_shards else self._shard(weight, layout)
            if name not in state.masters or self.zero.reuse_fp32_param:
                shard = self.experts.from_slots(name, shard, state.placement)
            if name in state.masters:
                stored = self._on_device(state.masters[name])
                shard = join_bits(shard, stored) if self.zero.reuse_fp32_param else stored
            masters[name] = layout.logical(shard)
        return masters

    def write_params(self, params: Tensors, tables: Tensors) -> tuple[Tensors, Tensors]:
        """Turn logical parameters into compute parameters, permuted by `tables`, and masters."""
        compute_params, masters = {}, {}
        for name, param in cast_floats(params, jnp.float32).items():
            shard, dtype = self._shard(param, self.layouts[name]), self.abstract_model.dtypes[name]
            if dtype == shard.dtype:
                compute_params[name] = shard
                continue
            shard = computed_once(shard)
            if self.zero.reuse_fp32_param:
                compute_params[name], masters[name] = split_bits(shard)
            else:
                compute_params[name], masters[name] = shard.astype(dtype), shard
        compute_params = {n: self.experts.to_slots(n, x, tables) for n, x in compute_params.items()}
        if self.zero.stage > 0 and not self.zero.stores_shards:
            # Each bucket waits only for its own update, so gathering overlaps the optimizer.
            compute_params = jax.shard_map(
                lambda shards: self.reducer.gather(shards, to="invarying"),
                in_specs=({name: self.layouts[name].spec(True) for name in compute_params},),
                out_specs={name: self.layouts[name].spec(False) for name in compute_params},
            )(compute_params)
        return compute_params, masters

    def read_grads(self, grads: Tensors, tables: Tensors) -> Tensors:
        """Permute the gradients of moved experts back to the experts' order."""
        grads = dict(grads)
        for name, grad in grads.items():
            if self.experts.is_placed(name, tables):
                layout = self.layouts[name]
                shard = self.experts.from_slots(name, self._shard(grad, layout), tables)
                grads[name] = layout.logical(shard)
        return grads

    def read_optimizer(self, state: TrainState) -> Tensors:
        """Return the optimizer's arrays in logical form."""
        return {
            name: array.layout.logical(self._on_device(state.optimizer[name]))
            for name, array in self.optimizer_layouts.items()
        }

    def write_optimizer(self, arrays: Tensors) -> Tensors:
        """Pad and shard the optimizer's logical arrays."""
        return {
            name: self._shard(strongly_typed(arrays[name]).astype(dtype), layout)
            for name, (layout, dtype) in self.optimizer_layouts.items()
        }

    def optimizer_tree(self, arrays: Tensors) -> optax.OptState:
        """Arrange the optimizer's named arrays as its Optax state."""
        return jax.tree.unflatten(
            self._structure, [arrays[name] for name in self.optimizer_layouts]
        )

    def optimizer_arrays(self, tree: optax.OptState) -> Tensors:
        """Flatten the Optax state into arrays by name."""
        return dict(zip(self.optimizer_layouts, jax.tree.leaves(tree), strict=True))

    def _shard(self, x: Array, layout: TensorLayout) -> Array:
        return lax.with_sharding_constraint(layout.store(x), layout.spec(True))

    def _on_device(self, x: Array) -> Array:
        return jax.device_put(x, jax.memory.Space.Device) if self.zero.offload else x


def _take_share(sizes: dict[Any, int], share: float) -> set[Any]:
    """Choose arrays, largest first, whose bytes add up to at most `share` of the total."""
    left, taken = share * sum(sizes.values()), set()
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        if sizes[key] <= left:
            left -= sizes[key]
            taken.add(key)
    return taken


def to_logical(state_layout: StateLayout, state: TrainState) -> Logical:
    """Convert a state to logical form, with float32 masters and the raw data of random keys."""
    return {
        "step": state.step,
        "params": state_layout.read_params(state, list(state_layout.master_shapes)),
        "optimizer": unwrap_keys(state_layout.read_optimizer(state)),
        "state": unwrap_keys(state.buffers),
        "loss_scale": state.loss_scale,
    }


def from_logical(state_layout: StateLayout, tree: Logical) -> TrainState:
    """Undo `to_logical`, for this layout's mesh and options."""
    return TrainState(
        tree["step"],
        *state_layout.write_params(tree["params"], tables={}),
        state_layout.write_optimizer(_wrap_keys(tree["optimizer"], state_layout.optimizer_layouts)),
        _wrap_keys(tree["state"], state_layout.abstract_model.buffer_shapes()),
        tree["loss_scale"],
    )


def logical_shardings(state_layout: StateLayout) -> Logical:
    """Shard each logical array as widely as its stored form, where its shape allows."""
    mesh, replicated = state_layout.mesh, NamedSharding(state_layout.mesh, P())
    return {
        "step": replicated,
        "params": {
            name: NamedSharding(mesh, state_layout.layouts[name].logical_spec)
            for name in state_layout.master_shapes
        },
        "optimizer": {
            n: NamedSharding(mesh, s.layout.logical_spec)
            for n, s in state_layout.optimizer_layouts.items()
        },
        "state": replicated,
        "loss_scale": replicated,
    }


def is_key(x: Any) -> bool:
    """Check whether `x` holds typed random keys."""
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def unwrap_keys(arrays: Tensors) -> Tensors:
    """Replace the random keys among `arrays` with their raw data."""
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in arrays.items()}


def _wrap_keys(arrays: Tensors, like: dict[str, Any]) -> Tensors:
    return {n: jax.random.wrap_key_data(x) if is_key(like[n]) else x for n, x in arrays.items()}
