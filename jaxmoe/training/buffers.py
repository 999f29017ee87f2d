"""What a step does to the model's buffers: its random keys, statistics and selection biases."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from jaxmoe.errors import UsageError
from jaxmoe.layers import MoE
from jaxmoe.layers.randomness import Microbatch, RowKey
from jaxmoe.layers.state import Path, changes, path_name, snapshot, variables
from jaxmoe.mesh import Grid, rank, varies_over
from jaxmoe.sharding.reduction import Tensors
from jaxmoe.training.abstract_model import AbstractModel, leaf_name
from jaxmoe.training.precision import carried


def reseed(model: nnx.Module, step: Int[Array, ""], index: Int[Array, ""]) -> None:
    """Give every key a new value each step, and Flax's own one for each microbatch and device."""
    for variable in variables(model, nnx.RngKey).values():
        keys = variable.get_value()
        salts = [step] if isinstance(variable, RowKey) else [step, index, rank(Grid.current().all)]
        for salt in salts:
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), salt).reshape(keys.shape)
        variable.set_value(keys)
    for variable in variables(model, Microbatch).values():
        variable.set_value(jnp.full(variable.shape, index))


def changed_buffers(
    abstract_model: AbstractModel, model: nnx.Module, before: dict[Path, Array]
) -> Tensors:
    """The buffers that a forward pass assigned since the snapshot `before`, by name."""
    # Keys follow from the step, so they need no carrying.
    ignored = {*variables(model, nnx.RngState), *abstract_model.frozen_statistics}
    changed = {}
    for path, value in changes(model, before).items():
        if path in ignored:
            continue
        old_leaves = jax.tree.leaves_with_path(before[path])
        for (at, old), new in zip(old_leaves, jax.tree.leaves(value), strict=True):
            name = path_name((*path, leaf_name(at)) if at else path)
            changed[name] = carried(f"The model's {name}", new, old)
            if varies_over(changed[name]):
                raise UsageError(
                    f"The model assigns {name} a value that may differ between devices. Sum "
                    "their parts with jaxmoe.total(x). If it comes from weights alone, "
                    "assign the mean, jaxmoe.total(x) / jaxmoe.total(1)."
                )
    return changed


def end_step(abstract_model: AbstractModel, params: Tensors, buffers: Tensors) -> Tensors:
    """The buffers after the last microbatch, when each MoE layer has moved its selection bias."""
    model = abstract_model.merge(abstract_model.train_graph, params, buffers)
    before = snapshot(model)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, MoE):
            module.end_step()
    changed, frozen = changes(model, before), abstract_model.frozen_statistics
    return buffers | {path_name(path): x for path, x in changed.items() if path not in frozen}
