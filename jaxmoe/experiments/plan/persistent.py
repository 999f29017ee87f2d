"""What one device holds of each weight and of the optimizer, from the trainer's own layouts."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxmoe.experiments.workload import Workload
from jaxmoe.mesh import DATA, EXPERT
from jaxmoe.training import Zero
from jaxmoe.training.abstract_model import AbstractModel
from jaxmoe.training.assembly import assemble
from jaxmoe.training.prefetch import PrefetchPlan


class Tensor(NamedTuple):
    """One parameter on one device, in elements."""

    unsharded: int  # a replica: all of a dense weight, or this device's experts
    shard: int  # what ZeRO leaves of that
    itemsize: int
    ways: int  # that expert parallelism cuts it
    copies: int
    sharded: bool
    trained: bool
    wire: int  # the bytes of an element of its gradient, while that is summed


class WeightGroup(NamedTuple):
    """Tensors that are gathered together, `depth` times: a stack's, or those outside all stacks."""

    tensors: list[Tensor]
    depth: int = 1
    stacked: bool = False
    prefetch_plan: PrefetchPlan = PrefetchPlan()


@dataclass(frozen=True)
class PersistentMemory:
    """The first of `blocks` holds the tensors outside all stacks."""

    zero: Zero
    blocks: list[WeightGroup]
    weight_bytes: int
    optimizer_bytes: int
    host_bytes: int

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for block in self.blocks for tensor in block.tensors]


def persistent_memory(
    workload: Workload, abstract_model: AbstractModel, data: int, expert: int, zero: Zero
) -> PersistentMemory:
    parts = assemble(
        abstract_model,
        workload.loss_fn,
        workload.optimizer,
        AbstractMesh((data, expert), (DATA, EXPERT)),
        zero=zero,
        reduce_dtype=workload.options["reduce_dtype"],
    )
    layouts, stored, reduced_in = parts.layouts, parts.state_layout, parts.reducer.reduce_dtypes
    tensors = {
        name: Tensor(
            unsharded=math.prod(layout.local_shape(False)),
            shard=math.prod(layout.local_shape(True)),
            itemsize=abstract_model.dtypes[name].itemsize,
            ways=layout.split.ways,
            copies=layout.copies,
            sharded=bool(layout.cut),
            trained=name in abstract_model.trainable,
            wire=reduced_in[name].itemsize if name in reduced_in else 0,
        )
        for name, layout in layouts.items()
    }
    movable = sum(
        math.prod(slot.layout.local_shape(True)) * slot.dtype.itemsize
        for slot in stored.slots.values()
    )
    movable += sum(
        tensors[name].shard * (2 if zero.reuse_fp32_param else 4)
        for name, master in stored.master_shapes.items()
        if abstract_model.dtypes[name] != master.dtype
    )
    host = round(movable * zero.offload)
    weights = sum(
        (t.shard if zero.stores_shards else t.unsharded) * t.itemsize for t in tensors.values()
    )
    weights += sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(abstract_model.buffer_shapes())
    )

    stacks = [
        WeightGroup(
            [tensors.pop(name) for name in names if name in tensors],
            layouts[names[0]].shape[0],
            stacked=True,
            prefetch_plan=parts.prefetch_plans.get(path, PrefetchPlan()),
        )
        for path, names in abstract_model.stacks.items()
        if names
    ]
    return PersistentMemory(
        zero, [WeightGroup(list(tensors.values())), *stacks], weights, movable - host, host
    )
