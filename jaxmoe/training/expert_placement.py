"""Expert placement: choosing which device holds each expert, so that devices get equal work.

A layer's `E` experts fill `E` slots, and each device holds consecutive slots. At first expert `i`
is in slot `i`. This module chooses other slots, on the host; `state/experts.py` moves the weights.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, Real

from jaxmoe.errors import UsageError, some
from jaxmoe.layers import ExpertParam
from jaxmoe.layers.state import variables
from jaxmoe.routing import LayerStats, Stats
from jaxmoe.sharding.layout import TensorLayout
from jaxmoe.sharding.zero import Zero
from jaxmoe.training.abstract_model import AbstractModel


@dataclass(frozen=True)
class ExpertLayer:
    """One `MoE` module, and the cost of moving its experts. In a `Stack` it covers every block.

    Attributes:
        shape: The shape of its table of slots: any depth axes, and the number of experts.
        devices: The number of devices that its experts are split over.
        weights: The names of the experts' parameters.
        obstacle: Why moving its experts cannot help, or None.
        row_flops: The least FLOPs that a step spends on a routed token.
        move_bytes: The bytes that a device sends to move the experts once.
        step_bytes: The extra bytes that it sends in every step while they are out of order.
    """

    shape: tuple[int, ...]
    devices: int
    weights: tuple[str, ...]
    obstacle: str | None
    row_flops: float
    move_bytes: float
    step_bytes: float

    @property
    def in_order(self) -> Int[np.ndarray, "*depth E"]:
        """The table of slots before any expert has moved."""
        return np.broadcast_to(np.arange(self.shape[-1], dtype=np.int32), self.shape)


@dataclass(frozen=True, eq=False)
class ExpertPlacement:
    """The slot, and so the device, of each expert in a state. `Trainer.placement` returns it.

    Attributes:
        layers: The model's `MoE` modules, by path.
        slots: Each expert's slot, by layer. The devices of an expert-parallel group hold equal,
            consecutive ranges of slots. It is empty while all experts are in order.

    Examples:
        >>> import jaxmoe, optax
        >>> trainer = jaxmoe.Trainer(
        ...     lambda rngs: jaxmoe.MoE(4, 4, num_experts=4, rngs=rngs),
        ...     lambda moe, x: moe(x)[0].mean(),
        ...     optax.sgd(0.1),
        ...     mesh=jaxmoe.make_mesh(expert=2),
        ... )
        >>> stats = jaxmoe.Stats((jaxmoe.LayerStats(0, 0, 0, 0, np.array([5, 4, 2, 1]), 0, 1),))
        >>> in_order = trainer.placement()
        >>> in_order.busiest(stats), in_order.packed(stats).busiest(stats)
        (array([1.5]), array([1.]))
    """

    layers: Mapping[str, ExpertLayer]
    slots: Mapping[str, Int[np.ndarray, "..."]] = field(default_factory=dict)

    @property
    def movable(self) -> list[str]:
        """The names of the layers whose load can be balanced by moving experts."""
        return [name for name, layer in self.layers.items() if layer.obstacle is None]

    def table(self, name: str) -> Int[np.ndarray, "*depth E"]:
        """Return the slots of one layer's experts, moved or not."""
        return self.slots.get(name, self.layers[name].in_order)

    def in_order(self) -> "ExpertPlacement":
        """Return the placement in which no expert has moved."""
        return dataclasses.replace(self, slots={})

    def packed(self, stats: Stats) -> "ExpertPlacement":
        """Balance the loads in `stats`. A block keeps its slots unless new ones are better."""
        loads, slots = self.loads(stats), {}
        for name in self.movable:
            slots[name], devices = self.table(name), self.layers[name].devices
            if name in loads:
                tables = pack(loads[name], devices), slots[name]
                new, old = (device_loads(loads[name], t, devices).max(-1) for t in tables)
                slots[name] = np.where((new < old)[..., None], *tables)
        return dataclasses.replace(self, slots=slots)

    def unmoved(self, stats: Stats) -> Iterator[str]:
        """Yield a message for each reason that `packed` leaves some layers unchanged."""
        if not self.layers:
            yield "There are no experts to place: the model has no MoE layer."
        loads, reasons = self.loads(stats), collections.defaultdict(list)
        for name, layer in self.layers.items():
            if layer.obstacle or name not in loads:
                reason = layer.obstacle or "loss_fn must return their statistics in Loss(stats=...)"
                reasons[reason].append(name or "the model")
        for reason, names in reasons.items():
            yield f"The experts of {some(names)} are not moved: {reason}."

    def recognises(self, stats: Stats) -> bool:
        """Check that all of `stats` come from these layers, as the other methods require."""
        layers = jax.tree.leaves(stats, is_leaf=lambda node: isinstance(node, LayerStats))
        return all(self._source(layer) is not None for layer in layers)

    def busiest(self, stats: Stats) -> Float[np.ndarray, " layers"]:
        """Return the busiest device's load over the mean, for each of `stats.layers`; 1 is even."""
        loads = [
            device_loads(load, self.table(name)[block], self.layers[name].devices)
            for name, block, load in self._calls(stats)
        ]
        return np.array([load.max() / load.mean() if load.any() else 1.0 for load in loads])

    def slots_by_call(self, stats: Stats) -> list[Int[np.ndarray, " _"]]:
        """Return the experts' slots for each of `stats.layers`."""
        return [self.table(name)[block] for name, block, _ in self._calls(stats)]

    def loads(self, stats: Stats) -> dict[str, Float[np.ndarray, "..."]]:
        """Sum each expert's tokens over its layer's calls, in the shape of the layer's table."""
        loads: dict[str, np.ndarray] = {}
        for name, block, load in self._calls(stats):
            loads.setdefault(name, np.zeros(self.layers[name].shape))[block] += load
        return loads

    def to_json(self) -> dict[str, list]:
        """Return `slots` as plain lists."""
        return {name: table.tolist() for name, table in self.slots.items()}

    def from_json(self, saved: Any) -> "ExpertPlacement":
        """Read what `to_json` wrote, on any mesh. Layers that cannot move here stay in order."""
        if not isinstance(saved, dict) or not all(self._fits(*item) for item in saved.items()):
            raise UsageError(
                "The placement is not an order of this model's experts. "
                "If it is a checkpoint's, undo any edit in its checkpoint.json."
            )
        if not saved.keys() & self.movable:
            return self.in_order()
        tables = {name: saved.get(name, self.layers[name].in_order) for name in self.movable}
        return dataclasses.replace(
            self, slots={name: np.array(table, np.int32) for name, table in tables.items()}
        )

    def _fits(self, name: str, table: Any) -> bool:
        try:
            return np.array_equal(np.sort(table), self.layers[name].in_order)
        except (KeyError, TypeError, ValueError):
            return False

    def _source(self, stats: LayerStats) -> str | None:
        """Name the layer behind `stats`. If they name none, a model's only layer matches."""
        name = stats.origin.path
        if name is None and len(self.layers) == 1:
            (name,) = self.layers
        if name is None or name not in self.layers:
            return None
        return name if np.shape(stats.load)[-1:] == self.layers[name].shape[-1:] else None

    def _calls(self, stats: Stats) -> Iterator[tuple[str, tuple[int, ...], np.ndarray]]:
        """Yield the layer's name, the block's index and the load of each call in `stats`."""
        if not isinstance(stats, Stats):
            raise UsageError(f"Expected a step's metrics.stats, not {type(stats).__name__}.")
        if not self.recognises(stats):
            raise UsageError(
                "These statistics do not come from this trainer's MoE layers. Pass the "
                "metrics.stats of its step or evaluate."
            )
        seen: dict[str, int] = collections.defaultdict(int)
        for layer in jax.device_get(stats).layers:
            name, load = str(self._source(layer)), np.asarray(layer.load, float)
            depth = self.layers[name].shape[:-1]
            for row in load.reshape(-1, load.shape[-1]):  # a user's own scan stacks several calls
                block = np.unravel_index(seen[name] % math.prod(depth), depth)
                seen[name] += 1
                yield name, tuple(map(int, block)), row


def pack(loads: Real[np.ndarray, "*depth E"], devices: int) -> Int[np.ndarray, "*depth E"]:
    """Assign slots greedily: each expert, heaviest first, goes to the lightest device with room.

    This is the packing of DeepSeek's EPLB, without its spare copies.

    Examples:
        >>> pack(np.array([5, 4, 2, 1]), devices=2)
        array([0, 2, 3, 1], dtype=int32)
    """
    rows = loads.reshape(-1, loads.shape[-1])
    blocks, room = np.arange(len(rows)), rows.shape[1] // devices
    work, held = np.zeros((len(rows), devices)), np.zeros((len(rows), devices), int)
    slots = np.empty(rows.shape, np.int32)
    for expert in np.argsort(-rows.astype(float), kind="stable").T:
        device = np.where(held < room, work, np.inf).argmin(1)
        slots[blocks, expert] = device * room + held[blocks, device]
        work[blocks, device] += rows[blocks, expert]
        held[blocks, device] += 1
    return slots.reshape(loads.shape)


def device_loads(
    loads: Real[np.ndarray, "*depth E"], slots: Int[np.ndarray, "*depth E"], devices: int
) -> Real[np.ndarray, "*depth devices"]:
    """Sum the experts' loads on each device of an expert-parallel group."""
    by_slot = np.take_along_axis(loads, np.argsort(slots), -1)
    return by_slot.reshape(*loads.shape[:-1], devices, -1).sum(-1)


def expert_layers(
    model: AbstractModel, layouts: Mapping[str, TensorLayout], zero: Zero
) -> dict[str, ExpertLayer]:
    """Describe each `MoE` module of the model, by path, on the mesh of `layouts`."""
    names = {id(param): name for name, param in model.params.items()}
    weights = {
        path: tuple(names[id(p)] for p in variables(moe.experts, ExpertParam).values())
        for path, moe in model.moe_layers.items()
    }
    users = collections.Counter(name for own in weights.values() for name in own)

    def describe(path: str) -> ExpertLayer:
        moe, own = model.moe_layers[path], weights[path]
        shape = (*moe.gate.shape[:-2], moe.num_experts)
        devices = 1 if moe.split == "hidden" else layouts[own[0]].split.ways
        obstacle = None
        if moe.split == "hidden":
            obstacle = 'split="hidden" already gives all devices equal work'
        elif devices == 1:
            obstacle = "every device holds all experts"
        elif devices == moe.num_experts:
            obstacle = "a device holds only one expert, so use a smaller expert axis"
        elif any(users[name] > 1 for name in own):
            obstacle = "several layers share the experts"

        sent = 2 * (devices - 1) / devices  # a move is two all-to-alls
        row_flops = move_bytes = step_bytes = 0.0
        for name in own:
            layout, itemsize = layouts[name], model.dtypes[name].itemsize
            trained = name in model.trainable
            row_flops += (6 if trained else 4) * math.prod(layout.shape[len(shape) :])
            held = layout.local_shape(zero.stores_shards or layout.offloaded)
            move_bytes += sent * itemsize * math.prod(held)
            if trained:
                # The gradient is moved back into order, and the new weight into its slot. The old
                # weight is moved back too if it serves as its own master, or half of it.
                trips = 2 if itemsize == 4 or zero.reuse_fp32_param else 1
                step_bytes += sent * (4 + trips * itemsize) * math.prod(layout.local_shape(True))
        return ExpertLayer(shape, devices, own, obstacle, row_flops, move_bytes, step_bytes)

    return {path: describe(path) for path in weights}
