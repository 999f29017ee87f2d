"""The training state with no layout: global arrays in their logical shapes, by name."""

from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmoe.sharding.reduction import Tensors
from jaxmoe.training.state.layout import StateLayout, TrainState

Logical = dict[str, Any]


def to_logical(storage: StateLayout, state: TrainState) -> Logical:
    """Strip padding, precision and packing. Random keys become their raw data."""
    return {
        "step": state.step,
        "params": storage.read_params(state, list(storage.layouts)),
        "optimizer": unwrap_keys(storage.read_optimizer(state)),
        "state": unwrap_keys(state.buffers),
        "loss_scale": state.loss_scale,
    }


def from_logical(storage: StateLayout, tree: Logical) -> TrainState:
    """Undo `to_logical`, for this storage's mesh and options."""
    return TrainState(
        tree["step"],
        *storage.write_params(tree["params"]),
        storage.write_optimizer(_wrap_keys(tree["optimizer"], storage.slots)),
        _wrap_keys(tree["state"], storage.abstract_model.buffer_shapes()),
        tree["loss_scale"],
    )


def logical_shardings(storage: StateLayout) -> Logical:
    """Each logical array is spread as widely as its stored form, where its shape allows."""
    mesh, whole = storage.mesh, NamedSharding(storage.mesh, P())
    return {
        "step": whole,
        "params": {n: NamedSharding(mesh, lay.logical_spec) for n, lay in storage.layouts.items()},
        "optimizer": {
            n: NamedSharding(mesh, s.layout.logical_spec) for n, s in storage.slots.items()
        },
        "state": whole,
        "loss_scale": whole,
    }


def is_key(x: Any) -> bool:
    """Whether `x` holds typed random keys."""
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def unwrap_keys(arrays: Tensors) -> Tensors:
    """`arrays`, with random keys as their raw data."""
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in arrays.items()}


def _wrap_keys(arrays: Tensors, like: dict[str, Any]) -> Tensors:
    return {n: jax.random.wrap_key_data(x) if is_key(like[n]) else x for n, x in arrays.items()}
