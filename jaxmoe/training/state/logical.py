"""The training state with no layout: global arrays in their logical shapes, by name."""

from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmoe.sharding.reduction import Tensors
from jaxmoe.training.state.layout import StateLayout
from jaxmoe.training.state.train_state import TrainState

Logical = dict[str, Any]


def to_logical(state_layout: StateLayout, state: TrainState) -> Logical:
    """Strip padding, precision and placement. Random keys become their raw data."""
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
        state_layout.write_optimizer(_wrap_keys(tree["optimizer"], state_layout.slots)),
        _wrap_keys(tree["state"], state_layout.abstract_model.buffer_shapes()),
        tree["loss_scale"],
    )


def logical_shardings(state_layout: StateLayout) -> Logical:
    """Each logical array is sharded as widely as its stored form, where its shape allows."""
    mesh, replicated = state_layout.mesh, NamedSharding(state_layout.mesh, P())
    return {
        "step": replicated,
        "params": {
            name: NamedSharding(mesh, state_layout.layouts[name].logical_spec)
            for name in state_layout.master_shapes
        },
        "optimizer": {
            n: NamedSharding(mesh, s.layout.logical_spec) for n, s in state_layout.slots.items()
        },
        "state": replicated,
        "loss_scale": replicated,
    }


def is_key(x: Any) -> bool:
    """Whether `x` holds typed random keys."""
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def unwrap_keys(arrays: Tensors) -> Tensors:
    """`arrays`, with random keys as their raw data."""
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in arrays.items()}


def _wrap_keys(arrays: Tensors, like: dict[str, Any]) -> Tensors:
    return {n: jax.random.wrap_key_data(x) if is_key(like[n]) else x for n, x in arrays.items()}
