"""One device's memory for weights and optimizer state, computed from the trainer's layouts."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
from flax import nnx

from jaxmoe.experiments.plan.layout import Layout
from jaxmoe.experiments.workload import Workload
from jaxmoe.layers.packed import dtype_of, format_of
from jaxmoe.layers.params import ExpertParam, LookupTable
from jaxmoe.mesh import MeshShape
from jaxmoe.sharding import Zero
from jaxmoe.training.abstract_model import AbstractModel
from jaxmoe.training.assembly import TrainerParts, assemble
from jaxmoe.training.prefetch import PrefetchPlan, plan_prefetch


class WeightSizes(NamedTuple):
    """The size, in elements on one device, of parameters that are stored alike."""

    unsharded: int  # without ZeRO: whole dense weights, or this device's experts
    shard: int  # this device's ZeRO shard of those
    largest: int  # the largest single weight, without ZeRO
    itemsize: int
    ways: int  # the number of parts that expert parallelism splits them into
    copies: int
    sharded: bool
    trained: bool
    wire: int  # the itemsize in which their gradient is reduced
    experts: bool
    widened: int  # the bytes that one element becomes when it is used, if it is packed
    lookup: bool  # a table that can be offloaded though it lies outside the stacks


class WeightGroup(NamedTuple):
    """Weights that are gathered together, `depth` times: a stack's, or all those outside stacks."""

    tensors: list[WeightSizes]
    depth: int = 1
    stacked: bool = False
    prefetch_plan: PrefetchPlan = PrefetchPlan()

    @property
    def frozen(self) -> list[WeightSizes]:
        return [tensors for tensors in self.tensors if not tensors.trained]

    @property
    def offloaded_bytes(self) -> int:
        """Count a device's share of the frozen weights if offloaded. At any stage it is a shard."""
        return sum(t.unsharded * t.itemsize // t.copies for t in self.frozen)


@dataclass(frozen=True)
class PersistentMemory:
    """The training state at one ZeRO stage. `blocks[0]` has the weights outside all stacks."""

    blocks: list[WeightGroup]
    weight_bytes: int
    moment_bytes: int
    masters: int  # the elements that have a float32 master beside their compute parameter

    @cached_property
    def tensors(self) -> list[WeightSizes]:
        return [tensors for block in self.blocks for tensors in block.tensors]

    def optimizer_bytes(self, zero: Zero) -> tuple[int, int]:
        """Return the bytes of masters and optimizer state on the device, and on the host."""
        size = self.moment_bytes + self.masters * (2 if zero.reuse_fp32_param else 4)
        host = round(size * zero.offload)
        return size - host, host

    def resident_bytes(self, layout: Layout) -> int:
        """Count the bytes of the weights that stay on the device."""
        moved = [*self._lookups, *(t for block in self.blocks[1:] for t in block.frozen)]
        return self.weight_bytes - _stored_bytes(moved, layout.zero) * layout.offload_base

    def outside(self, layout: Layout) -> WeightGroup:
        """Return the weights outside all stacks that are on the device."""
        moved = self._lookups if layout.offload_base else ()
        return WeightGroup([t for t in self.blocks[0].tensors if t not in moved])

    @property
    def _lookups(self) -> list[WeightSizes]:
        return [tensors for tensors in self.blocks[0].frozen if tensors.lookup]

    def offloaded_base_bytes(self, layout: Layout) -> int:
        """Count the bytes of the stacks' weights that a device keeps in host memory."""
        return sum(block.offloaded_bytes for block in self.blocks[1:]) * layout.offload_base

    def host_bytes(self, layout: Layout) -> int:
        """Count all bytes that a device keeps in host memory."""
        tables = sum(t.unsharded * t.itemsize for t in self._lookups) * layout.offload_base
        return self.optimizer_bytes(layout.zero)[1] + self.offloaded_base_bytes(layout) + tables


def trainer_parts(
    workload: Workload, abstract_model: AbstractModel, data: int, expert: int, sharded: bool
) -> TrainerParts:
    """Assemble a trainer's parts, which suit any context, pipeline and ZeRO stage above 0."""
    return assemble(
        abstract_model,
        workload.loss_fn,
        workload.optimizer,
        MeshShape(data, expert).abstract(),
        zero=Zero(int(sharded)),
        reduce_dtype=workload.options["reduce_dtype"],
    )


def persistent_memory(parts: TrainerParts, zero: Zero) -> PersistentMemory:
    layouts, stored, reduced_in = parts.layouts, parts.state_layout, parts.reducer.reduce_dtypes
    model = stored.abstract_model
    tensors = {
        name: WeightSizes(
            unsharded=math.prod(layout.local_shape(False)),
            shard=math.prod(layout.local_shape(True)),
            largest=math.prod(layout.local_shape(False)),
            itemsize=model.dtypes[name].itemsize,
            ways=layout.split.ways,
            copies=layout.copies,
            sharded=bool(layout.cut),
            trained=name in reduced_in,
            wire=reduced_in[name].itemsize if name in reduced_in else 0,
            experts=isinstance(model.params[name], ExpertParam),
            widened=_widened_bytes(model.params[name]),
            lookup=isinstance(model.params[name], LookupTable),
        )
        for name, layout in layouts.items()
    }
    moments = sum(
        math.prod(slot.layout.local_shape(True)) * slot.dtype.itemsize
        for slot in stored.optimizer_layouts.values()
    )
    masters = sum(
        tensors[name].shard
        for name, master in stored.master_shapes.items()
        if model.dtypes[name] != master.dtype
    )
    weights = _stored_bytes(tensors.values(), zero)
    weights += sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model.buffer_shapes()))

    prefetch_plans = plan_prefetch(zero, model, layouts)
    stacks = [
        WeightGroup(
            _by_kind([tensors.pop(name) for name in names if name in tensors]),
            layouts[names[0]].shape[0],
            stacked=True,
            prefetch_plan=prefetch_plans.get(path, PrefetchPlan()),
        )
        for path, names in model.stacks.items()
        if names
    ]
    blocks = [WeightGroup(_by_kind(tensors.values())), *stacks]
    return PersistentMemory(blocks, weights, moments, masters)


def _stored_bytes(tensors: Iterable[WeightSizes], zero: Zero) -> int:
    return sum((t.shard if zero.stores_shards else t.unsharded) * t.itemsize for t in tensors)


def _widened_bytes(param: nnx.Variable) -> int:
    return held.per_byte * dtype_of(param).itemsize if (held := format_of(param)) else 0


def _by_kind(tensors: Iterable[WeightSizes]) -> list[WeightSizes]:
    """Sum the entries that differ only in size, as each layout's estimate loops over them."""
    kinds = defaultdict(list)
    for each in tensors:
        kinds[each._replace(unsharded=0, shard=0, largest=0)].append(each)
    return [
        kind._replace(
            unsharded=sum(t.unsharded for t in alike),
            shard=sum(t.shard for t in alike),
            largest=max(t.largest for t in alike),
        )
        for kind, alike in kinds.items()
    ]
