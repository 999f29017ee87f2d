"""Move the experts' compute parameters to the slots that a placement gives them.

Masters, gradients and the optimizer's state stay in the experts' own order: Adafactor's factors, or
a mask by expert, could not be permuted with them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jaxmoe.layers.host_arrays import map_blocks
from jaxmoe.sharding.layout import TensorLayout
from jaxmoe.sharding.moving import move_experts
from jaxmoe.sharding.reduction import Tensors
from jaxmoe.sharding.zero import Zero
from jaxmoe.training.abstract_model import AbstractModel
from jaxmoe.training.batch import put
from jaxmoe.training.expert_placement import ExpertPlacement, expert_layers
from jaxmoe.training.state.train_state import TrainState


class ExpertMover:
    """Moves expert weights to their slots and back. `tables` holds the slots of moved layers.

    Attributes:
        layers: The model's `MoE` modules, by path.
    """

    def __init__(
        self, model: AbstractModel, layouts: Mapping[str, TensorLayout], zero: Zero, mesh: Any
    ):
        self.layers = expert_layers(model, layouts, zero)
        self._layer_of = {w: path for path, layer in self.layers.items() for w in layer.weights}
        self._layouts, self._mesh, self._sharded = layouts, mesh, zero.stores_shards

    def to_slots(self, name: str, shard: Array, tables: Tensors) -> Array:
        """Permute a stored tensor from the experts' order to the slots'. It runs under `jit`."""
        if not self.is_placed(name, tables):
            return shard
        sources = jnp.argsort(tables[self._layer_of[name]])
        return move_experts(shard, sources, self._layouts[name], sharded=True)

    def from_slots(self, name: str, shard: Array, tables: Tensors) -> Array:
        """Undo `to_slots`."""
        if not self.is_placed(name, tables):
            return shard
        return move_experts(shard, tables[self._layer_of[name]], self._layouts[name], sharded=True)

    def in_order(self, name: str, weight: Array, tables: Tensors) -> Array:
        """Return a compute parameter in the experts' order. It is copied only if it has moved."""
        if not self.is_placed(name, tables):
            return weight
        return self._move(name, weight, tables[self._layer_of[name]], donate=False)

    def is_placed(self, name: str, tables: Tensors) -> bool:
        """Check whether the parameter `name` belongs to the experts of a layer in `tables`."""
        return self._layer_of.get(name) in tables

    def table_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Return the shapes of `TrainState.placement` once experts have moved."""
        replicated = NamedSharding(self._mesh, P())
        return {
            path: jax.ShapeDtypeStruct(self.layers[path].shape, jnp.int32, sharding=replicated)
            for path in ExpertPlacement(self.layers).movable
        }

    def placement(self, tables: Tensors) -> ExpertPlacement:
        """Copy `tables` to the host, as an `ExpertPlacement`."""
        # Copies, because a step may reuse these buffers.
        return ExpertPlacement(self.layers, {path: np.array(x) for path, x in tables.items()})

    def moved(self, state: TrainState, target: ExpertPlacement) -> TrainState:
        """Return `state` with its experts in the slots of `target`. Any move donates `state`."""
        current, replicated = self.placement(state.placement), NamedSharding(self._mesh, P())
        if current.to_json() == target.to_json():
            return state
        weights, base = dict(state.compute_params), dict(state.base)
        state.compute_params.clear()  # so that each old weight is freed as soon as it has moved
        state.base.clear()
        for path in current.movable:
            old, new = current.table(path), target.table(path)
            sources = put(np.take_along_axis(old, np.argsort(new), -1), replicated)
            for name in self.layers[path].weights:
                held = base if name in base else weights
                # The base is not donated, because the user's models may share it.
                held[name] = self._move(name, held[name], sources, held is weights)
        tables = {path: put(table, replicated) for path, table in target.slots.items()}
        return dataclasses.replace(state, compute_params=weights, base=base, placement=tables)

    def _move(self, name: str, weight: Array, sources: Array, donate: bool) -> Array:
        layout = self._layouts[name]
        with jax.set_mesh(self._mesh):
            if layout.offloaded:
                return map_blocks(
                    _program(layout, True, self._mesh, False), weight, weight, sources
                )
            program = _program(layout, self._sharded, self._mesh, donate)
            return jax.block_until_ready(program(weight, sources))


@functools.cache
def _program(layout: TensorLayout, sharded: bool, mesh: Any, donate: bool) -> Callable:
    return jax.jit(
        functools.partial(move_experts, layout=layout, sharded=sharded),
        out_shardings=NamedSharding(mesh, layout.spec(sharded)),
        donate_argnums=(0,) if donate else (),
    )
