"""Put a trainer's parts together for one mesh. Nothing is allocated or compiled."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from flax import nnx

from jaxmoe.errors import UsageError
from jaxmoe.layers.state import Path
from jaxmoe.mesh import AnyMesh, MeshShape
from jaxmoe.sharding.layout import TensorLayout, model_layouts
from jaxmoe.sharding.reduction import Reducer
from jaxmoe.sharding.schedule import reduction_schedule
from jaxmoe.sharding.zero import Zero
from jaxmoe.training.abstract_model import AbstractModel
from jaxmoe.training.batch import microbatches_per_stage
from jaxmoe.training.forward_backward import ForwardBackward, LossFn
from jaxmoe.training.pipelining import pipelined_stacks
from jaxmoe.training.prefetch import PrefetchPlan, plan_prefetch
from jaxmoe.training.state.layout import StateLayout


class TrainerParts(NamedTuple):
    """What a `Trainer` is made of, and what the planner counts."""

    layouts: dict[str, TensorLayout]
    reducer: Reducer
    prefetch_plans: dict[Path, PrefetchPlan]
    forward_backward: ForwardBackward
    state_layout: StateLayout  # its `mesh` is the given one, refined for the model's experts


def assemble(
    abstract_model: AbstractModel,
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    mesh: AnyMesh,
    *,
    zero: Zero,
    microbatches: int = 1,
    reduce_dtype: str = "fp32",
) -> TrainerParts:
    """The parts for these options, which mean what `Trainer`'s do. The mesh may be abstract."""
    check_splits_sequences(abstract_model.model, MeshShape.of(mesh).context)
    pipelined = pipelined_stacks(abstract_model, MeshShape.of(mesh).pipeline, zero)
    microbatches_per_stage(mesh, microbatches)
    mesh, by_path = model_layouts(abstract_model.model, mesh, shard=zero.stage > 0)
    layouts = {name: by_path[path] for name, path in abstract_model.paths.items()}
    reduce_dtypes = {
        name: abstract_model.dtypes[name] if reduce_dtype == "half" else jnp.dtype(jnp.float32)
        for name in abstract_model.trainable
    }
    reducer = Reducer(layouts, zero, reduce_dtypes)
    schedule = reduction_schedule(zero, microbatches)
    prefetch_plans = plan_prefetch(zero, abstract_model, layouts, pipelined)
    forward_backward = ForwardBackward(
        abstract_model, loss_fn, reducer, schedule, prefetch_plans, microbatches, mesh, pipelined
    )
    state_layout = StateLayout(abstract_model, optimizer, reducer, mesh)
    return TrainerParts(layouts, reducer, prefetch_plans, forward_backward, state_layout)


def check_splits_sequences(model: nnx.Module, context: int) -> None:
    """Refuse a model that would take whole rows for parts of them."""
    if context > 1 and not getattr(model, "splits_sequences", False):
        raise UsageError(
            f"With context={context} a model must cut its rows with jaxmoe.split_sequence, and "
            f"{type(model).__name__} does not say that it does. Make it do so, and set "
            "`splits_sequences = True` on its class; or leave context out."
        )
