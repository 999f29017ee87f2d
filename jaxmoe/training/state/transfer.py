"""The state on its way to and from a checkpoint, with no second copy on the devices.

An array that is stored in its logical form is handed over as it is. Any other is converted in host
memory: unsharded in NumPy, or shard by shard where several processes share the work. A placed
weight that is all or half of its master is first put in order on the devices, one at a time.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmoe.sharding.layout import TensorLayout
from jaxmoe.training.precision import join_bits, split_bits
from jaxmoe.training.state import host
from jaxmoe.training.state.layout import StateLayout
from jaxmoe.training.state.logical import Logical, is_key, unwrap_keys
from jaxmoe.training.state.train_state import TrainState

# The share of a device's state that arrays may take on their way between processes.
_ROOM = 0.05


@dataclass(frozen=True, eq=False)
class CheckpointTransfer:
    """`shapes` is a state's shapes, dtypes and shardings."""

    state_layout: StateLayout
    shapes: TrainState

    def outgoing(self, state: TrainState) -> Logical:
        """What `to_logical` gives, in arrays that are the state's own or lie on the host."""
        slots = self.state_layout.slots
        moments = unwrap_keys(state.optimizer)
        return {
            "step": state.step,
            "params": {n: self._master(state, n) for n in self.state_layout.master_shapes},
            "optimizer": {n: self._logical(moments[n], slot.layout) for n, slot in slots.items()},
            "state": unwrap_keys(state.buffers),
            "loss_scale": state.loss_scale,
        }

    def request(self) -> Logical:
        """Where `incoming` wants each logical array. One without a sharding goes to NumPy."""
        shapes = self.shapes
        return {
            "step": shapes.step,
            "params": {n: self._request_param(n) for n in self.state_layout.master_shapes},
            "optimizer": {
                name: jax.ShapeDtypeStruct(layout.shape, dtype)
                if layout.padded
                else _raw(shapes.optimizer[name])
                for name, (layout, dtype) in self.state_layout.slots.items()
            },
            "state": {name: _raw(x) for name, x in shapes.buffers.items()},
            "loss_scale": shapes.loss_scale,
        }

    def incoming(self, tree: Logical) -> TrainState:
        """The state made of arrays that were read as `request` says. It takes them over."""
        shapes, compute_params, masters = self.shapes, {}, {}
        for name in self.state_layout.master_shapes:
            compute_params[name], master = self._place_param(name, tree["params"].pop(name))
            if master is not None:
                masters[name] = master
        moments = {
            name: _place(slot.layout.store(tree["optimizer"].pop(name)), shapes.optimizer[name])
            for name, slot in self.state_layout.slots.items()
        }
        buffers = {name: _place(x, shapes.buffers[name]) for name, x in tree["state"].items()}
        scale = jax.tree.map(_place, tree["loss_scale"], shapes.loss_scale)
        return TrainState(tree["step"], compute_params, masters, moments, buffers, scale)

    def _master(self, state: TrainState, name: str) -> Any:
        layout, zero = self.state_layout.layouts[name], self.state_layout.zero
        weight, stored = state.compute_params[name], state.masters.get(name)
        if stored is not None and not zero.reuse_fp32_param:
            return self._logical(stored, layout)
        weight = self.state_layout.experts.in_order(name, weight, state.placement)
        if stored is None:
            if zero.stores_shards and layout.padded:
                return self._logical(weight, layout)
            return weight if weight is state.compute_params[name] else _on_host(weight)
        if _in_numpy(layout):
            high = host.unsharded(weight, self._room)
            low = layout.logical(host.unsharded(stored, self._room))
            return np.asarray(join_bits(layout.logical(high) if zero.stores_shards else high, low))
        return jax.make_array_from_callback(
            stored.shape,
            host.pinned(self.shapes.masters[name].sharding),
            lambda at: join_bits(host.region(weight, at), host.region(stored, at)),
        )

    def _logical(self, stored: jax.Array, layout: TensorLayout) -> Any:
        return layout.logical(host.unsharded(stored, self._room)) if layout.padded else stored

    def _request_param(self, name: str) -> jax.ShapeDtypeStruct:
        layout, weight = self.state_layout.layouts[name], self.shapes.compute_params[name]
        if name not in self.shapes.masters and weight.shape == layout.shape:
            return _raw(weight)
        sharding = None if _in_numpy(layout) else host.pinned(weight.sharding)
        dtype = self.state_layout.master_shapes[name].dtype
        return jax.ShapeDtypeStruct(layout.shape, dtype, sharding=sharding)

    def _place_param(self, name: str, param: Any) -> tuple[jax.Array, jax.Array | None]:
        """The compute parameter and, if it has one, the master."""
        zero, stored = self.state_layout.zero, self.state_layout.layouts[name].store
        weight, master = self.shapes.compute_params[name], self.shapes.masters.get(name)
        source = stored(param) if zero.stores_shards else param
        if master is None:
            return _place(source, weight), None

        def convert(x: Any, like: Any, half: int) -> jax.Array:
            def read(index: host.Index) -> np.ndarray:
                part = host.region(x, index)
                return (split_bits(part)[half] if zero.reuse_fp32_param else part).astype(
                    like.dtype
                )

            return jax.make_array_from_callback(like.shape, like.sharding, read)

        shards = source if zero.stores_shards else stored(param)
        return convert(source, weight, half=0), convert(shards, master, half=1)

    @property
    def _room(self) -> int:
        arrays = [*self.shapes.compute_params.values(), *self.shapes.masters.values()]
        resident = [x for x in arrays if x.sharding.memory_kind != "pinned_host"]
        size = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in resident)
        return int(_ROOM * size)


def _on_host(x: jax.Array) -> Any:
    if jax.process_count() == 1:
        return np.array(x)
    return jax.block_until_ready(jax.device_put(x, host.pinned(x.sharding)))


def _in_numpy(layout: TensorLayout) -> bool:
    # JAX has no uneven shards, and CUDA limits pinned memory.
    return layout.padded or jax.process_count() == 1


def _raw(like: Any) -> jax.ShapeDtypeStruct:
    """The form that a checkpoint holds: a random key is its data."""
    if not is_key(like):
        return like
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(like.shape, like.dtype))
    return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=like.sharding)


def _place(x: Any, like: Any) -> jax.Array:
    if isinstance(x, np.ndarray):
        return jax.make_array_from_callback(like.shape, like.sharding, x.__getitem__)
    return jax.device_put(jax.random.wrap_key_data(x), like.sharding) if is_key(like) else x
