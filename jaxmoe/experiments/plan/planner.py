"""The `Planner`, which estimates all layouts of a workload from one trace per remat policy."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxmoe.errors import UsageError
from jaxmoe.experiments.hardware import Hardware
from jaxmoe.experiments.plan import traffic
from jaxmoe.experiments.plan.estimate import Estimate, sum_traffic
from jaxmoe.experiments.plan.layout import Layout, microbatch_counts, shapes
from jaxmoe.experiments.plan.persistent import PersistentMemory, persistent_memory, trainer_parts
from jaxmoe.experiments.plan.timing import Rates, step_seconds
from jaxmoe.experiments.plan.trace import Trace, choosing_for, trace
from jaxmoe.experiments.plan.transient import transient_memory
from jaxmoe.experiments.workload import Workload, valid_meshes
from jaxmoe.layers.offload import is_offloaded
from jaxmoe.layers.state import variables
from jaxmoe.mesh import MeshShape
from jaxmoe.sharding import Zero

# The safety margin on everything except the training state, whose size is known exactly.
_MARGIN_GPU, _MARGIN_CPU = 0.1, 0.3
# Offloading's savings are unverified by any compile, so it must be this much faster to win.
_OFFLOAD_GAIN = 1.1


class Choices(NamedTuple):
    """The memory savings that a plan may try besides the mesh. None changes the result."""

    remats: Sequence[str | None] = (None,)  # from the least memory to the fastest
    reuse_fp32_param: bool = False
    offload: bool = False
    offload_base: Sequence[bool] = (False,)  # the first is preferred
    offload_adapters: bool = False  # their optimizer's state, as the other way to fit a base


class Footprint(NamedTuple):
    """A layout's bytes on one device."""

    layout: Layout
    memory: dict[str, int]
    state_bytes: int

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())


def cost(row: Estimate) -> float:
    """Return the cost that the planner minimises: step time, with a penalty for offloading."""
    return row.estimated_seconds * (_OFFLOAD_GAIN if row.offload else 1)


class Planner:
    """An estimator of one workload's layouts on one kind of hardware.

    `routing` is as in `timing.skew`. By default `flops_per_token` is read from the trace.
    """

    def __init__(
        self,
        workload: Workload,
        hardware: Hardware,
        devices: int,
        choices: Choices = Choices(),  # noqa: B008
        routing: str = "even",
        flops_per_token: float | None = None,
    ):
        self.workload, self.hardware, self.devices = workload, hardware, devices
        self.choices, self.routing, self.cpu = choices, routing, hardware.name == "cpu"
        self.abstract_model = model = workload.abstract_model()
        if not self.cpu and variables(model.model, is_offloaded):
            self.choices = choices._replace(offload_base=(True,))
        self.rates = Rates.of(hardware, workload.products)
        rows = workload.rows // devices
        traced = functools.partial(trace, workload, model, rows, hardware.name)
        self.traced = functools.cache(traced)
        self._choosing = functools.partial(choosing_for, self.cpu, hardware.name)
        self._parts = functools.cache(functools.partial(trainer_parts, workload, model))
        self._held: dict[tuple[int, int, int], PersistentMemory] = {}
        self._flops_per_token = flops_per_token

    @property
    def trace(self) -> Trace:
        """Return any one trace, for facts that do not depend on the remat policy."""
        return self.traced(self.choices.remats[0])

    def with_margin(self, row: Estimate | Footprint) -> float:
        """Return peak memory plus a safety margin on everything except the training state."""
        margin = _MARGIN_CPU if self.cpu else _MARGIN_GPU
        return row.peak_bytes + margin * (row.peak_bytes - row.state_bytes)

    def rows(self, memory: float, devices: int) -> list[Estimate]:
        """Estimate each mesh, ZeRO stage and microbatch count, as fast as `memory` allows."""
        with self._choosing():
            return self.rows_of(self._layouts(devices), memory)

    def rows_of(self, layouts: Sequence[Layout], memory: float) -> list[Estimate]:
        """Find the fastest way to fit each of these layouts in `memory`."""
        with self._choosing():
            return [self._fastest_placement(each, memory) for each in layouts]

    def best(self, rows: Sequence[Estimate], memory: float) -> Estimate | None:
        """Return the row of least `cost` that fits with the safety margin, if any does.

        LoRA offloads only if no other row fits.
        """

        def order(row: Estimate) -> tuple[bool, float]:
            return row.offload_base or bool(row.offload and self.choices.offload_adapters), cost(
                row
            )

        fitting = (r for r in rows if self.with_margin(r) <= memory and self.host_holds(r))
        return min(fitting, key=order, default=None)

    def host_holds(self, row: Estimate) -> bool:
        return self.hardware.host_holds(row.host_bytes, row.mesh.devices)

    def least_memory(self, devices: int) -> float:
        """Return the least memory, with the safety margin, that a layout of `devices` needs."""
        with self._choosing():
            layouts = (way for each in self._layouts(devices) for way in self._placements(each, 0))
            return min(self.with_margin(self._leanest(each)) for each in layouts)

    def estimate(self, layout: Layout) -> Estimate:
        """Estimate exactly this layout."""
        with self._choosing():
            return self._estimate(self._footprint(layout))

    def _layouts(self, devices: int) -> list[Layout]:
        """List every layout, except at ZeRO stages that the workload's ZeRO options rule out.

        If `devices` is more than the planner's, the batch grows in proportion.
        """
        batch_rows = self.workload.rows * devices // self.devices
        layouts, refusal = [], None
        for data, expert in valid_meshes(self.abstract_model.model, devices):
            for stage in range(4):
                try:
                    zero = dataclasses.replace(self.workload.zero, stage=stage)
                    held = self.held(MeshShape(data, expert), zero)
                except UsageError as error:
                    refusal = error
                    continue
                stages = stage == 3 and not zero.cache_bytes
                depth = max(block.depth for block in held.blocks) if stages else 1
                splits = getattr(self.abstract_model.model, "splits_sequences", False)
                layouts += [
                    Layout(mesh, zero, count, batch_rows)
                    for mesh in shapes(data, expert, self.trace, depth)
                    if splits or mesh.context == 1
                    for count in microbatch_counts(mesh, batch_rows)
                ]
        if refusal and not self._held:
            raise refusal
        return layouts

    def held(self, mesh: MeshShape, zero: Zero) -> PersistentMemory:
        key = mesh.data, mesh.expert, zero.stage
        if key not in self._held:
            parts = self._parts(mesh.data, mesh.expert, zero.stage > 0)
            self._held[key] = persistent_memory(parts, zero)
        return self._held[key]

    def _host_has_room(self, layout: Layout) -> bool:
        size = self.held(layout.mesh, layout.zero).host_bytes(layout)
        return self.hardware.host_holds(size, layout.mesh.devices)

    def _placements(self, layout: Layout, memory: float) -> list[Layout]:
        """List the ways to offload LoRA's base or its optimizer's state, unless both fit."""
        preferred, *others = (layout._replace(offload_base=x) for x in self.choices.offload_base)
        if self.choices.offload_adapters and not preferred.offload_base:
            others.append(preferred._replace(zero=dataclasses.replace(layout.zero, offload=1.0)))
        others = [
            each for each in others if layout.mesh.pipeline == 1 and self._host_has_room(each)
        ]
        if others and self.with_margin(self._leanest(preferred)) > memory:
            return others
        return [preferred]

    def _fastest_placement(self, layout: Layout, memory: float) -> Estimate:
        rows = [self._fastest(each, memory) for each in self._placements(layout, memory)]
        return self.best(rows, memory) or min(rows, key=lambda row: row.peak_bytes)

    def _zeros(self, layout: Layout) -> list[Zero]:
        """Return the layout's `Zero`, and variants that each add one more allowed memory saving."""
        zeros = [layout.zero]
        if self.choices.reuse_fp32_param:
            zeros.append(dataclasses.replace(zeros[-1], reuse_fp32_param=True))
        if self.choices.offload:
            offloaded = dataclasses.replace(zeros[-1], offload=1.0)
            zeros += [offloaded] * self._host_has_room(layout._replace(zero=offloaded))
        return zeros

    def _leanest(self, layout: Layout) -> Footprint:
        zero = self._zeros(layout)[-1]
        return self._footprint(layout._replace(zero=zero, remat=self.choices.remats[0]))

    def _fastest(self, layout: Layout, memory: float) -> Estimate:
        """Estimate the fastest variant of `layout` that fits safely, or else the smallest.

        It stops at the first remat policy that does not fit, so a large model needs few traces.
        """
        zeros, fitting = self._zeros(layout), {}
        for remat in self.choices.remats:
            footprints = (self._footprint(layout._replace(zero=z, remat=remat)) for z in zeros)
            found = next((each for each in footprints if self.with_margin(each) <= memory), None)
            if found is None:
                break
            fitting[found.layout.zero.offload] = found
        return min(map(self._estimate, fitting.values() or [self._leanest(layout)]), key=cost)

    def _footprint(self, layout: Layout) -> Footprint:
        held, traced = self.held(layout.mesh, layout.zero), self.traced(layout.remat)
        exchanges = [traffic.exchange(call, layout) for call in traced.calls]
        extra = transient_memory(layout, traced, held, exchanges, self.cpu)
        optimizer, _ = held.optimizer_bytes(layout.zero)
        weights = held.resident_bytes(layout)
        memory = extra._asdict()
        memory["weights"] += weights
        memory["optimizer"] += optimizer
        rounded = {name: round(size) for name, size in memory.items()}
        return Footprint(layout, rounded, weights + optimizer)

    def _estimate(self, footprint: Footprint) -> Estimate:
        layout, workload = footprint.layout, self.workload
        mesh, zero = layout.mesh, layout.zero
        held, traced = self.held(mesh, zero), self.traced(layout.remat)
        exchanges = [traffic.exchange(call, layout) for call in traced.calls]
        transfers = [
            *traffic.weight_transfers(held, layout),
            *traffic.context_transfers(traced, layout),
            *traffic.ring_transfers(traced, layout),
            *(each for moves in exchanges for each in traffic.token_transfers(moves, layout)),
        ]
        # A run rebalances its experts only if that is faster.
        routings = ("placed", "skewed") if self.routing == "placed" else (self.routing,)
        times = (step_seconds(layout, traced, held, exchanges, self.rates, r) for r in routings)
        seconds = min(times, key=lambda parts: sum(parts.values()))
        total, row_tokens = sum(seconds.values()), workload.tokens / workload.rows
        speed = layout.batch_rows * row_tokens / mesh.devices / total
        useful = self._flops_per_token or traced.useful_flops / row_tokens
        return Estimate(
            mesh.data,
            mesh.expert,
            zero.stage,
            layout.microbatches,
            footprint.memory,
            footprint.state_bytes,
            held.host_bytes(layout),
            *sum_traffic(transfers, mesh, self.hardware.devices_per_host),
            total,
            context=mesh.context,
            pipeline=mesh.pipeline,
            remat=layout.remat,
            offload=zero.offload,
            reuse_fp32_param=zero.reuse_fp32_param,
            seconds=seconds,
            tokens_per_second=speed,
            mfu=speed * useful / self.hardware.peak(workload.products),
            offload_base=layout.offload_base,
        )
