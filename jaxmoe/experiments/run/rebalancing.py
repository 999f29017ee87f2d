"""Deciding when a run moves experts between devices to even out their loads.

A decision depends only on one step's loads, the placement proposed at the previous check, which
checkpoints store, and nominal hardware speeds. It reads neither a clock nor the run's length, so
all processes decide alike, and a resumed run decides as an uninterrupted one would.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmoe.distributed.devices import device_memory
from jaxmoe.distributed.processes import gather
from jaxmoe.experiments.config import build
from jaxmoe.experiments.folder.logs import Record, Say
from jaxmoe.experiments.hardware import Hardware, hardware_of
from jaxmoe.experiments.run.job import Job
from jaxmoe.routing import Stats
from jaxmoe.training import ExpertPlacement, Metrics, Trainer, TrainState
from jaxmoe.training.expert_placement import ExpertLayer, device_loads
from jaxmoe.utils.collectives import peak_bytes
from jaxmoe.utils.units import format_bytes

EVERY = 50
# Placement must save this much per step, so that 1,000 steps repay recompiling the step.
_LEAST_SECONDS = 0.02
# Above this imbalance, the dispatcher's default margin overflows into a second round.
_SKEWED = 1.25


@dataclass(frozen=True)
class Costs:
    """A model of the seconds per step on `devices` devices. It ignores extra dispatch rounds."""

    hardware: Hardware
    devices: int
    products: str

    def experts(self, placement: ExpertPlacement, stats: Stats) -> float:
        """Estimate the experts' matmuls, where each layer waits for its busiest device."""
        flops = 0.0
        for name, load in placement.loads(stats).items():
            layer = placement.layers[name]
            rows = device_loads(load, placement.table(name), layer.devices).max(-1).sum()
            flops += layer.row_flops * rows * layer.devices / self.devices
        return flops / (self.hardware.peak(self.products) * self.hardware.efficiency)

    def moving(self, layers: Iterable[ExpertLayer]) -> float:
        """Estimate one move of these layers' experts."""
        return sum(self._sending(layer, layer.move_bytes, moves=1) for layer in layers)

    def upkeep(self, layers: Iterable[ExpertLayer]) -> float:
        """Estimate the extra communication of each step while trained experts are out of order."""
        return sum(self._sending(x, x.step_bytes, moves=2) for x in layers if x.step_bytes)

    def _sending(self, layer: ExpertLayer, sent: float, moves: int) -> float:
        hardware = self.hardware
        rate = hardware.link if layer.devices <= hardware.devices_per_host else hardware.network
        collectives = 2 * moves * len(layer.weights) * math.prod(layer.shape[:-1])
        return sent / (rate * hardware.efficiency) + collectives * hardware.latency


class Rebalancer:
    """Checks the loads after steps 1, 2, 4, 8 and so on, and then at a fixed interval.

    Attributes:
        placement: The experts' current placement.
    """

    def __init__(
        self, job: Job, trainer: Trainer, state: TrainState, saved: dict | None, say: Say
    ) -> None:
        """Start from `state`. `saved` is the `extra` of the checkpoint being resumed, if any."""
        self._job, self._trainer, self._say = job, trainer, functools.cache(say)  # no repeats
        self.placement = trainer.placement(state)
        self._movable = [self.placement.layers[name] for name in self.placement.movable]
        self._costs = Costs(
            hardware_of(job.info["device_kind"]), job.mesh.size, build.products(job.config)
        )
        self._proposal = self.placement.from_json((saved or {}).get("proposal", {}))
        self._fits: bool | None = None

        every = job.config.rebalance_every
        self._automatic = every is None
        # A run stored before placement existed resumes without it, unless its config asks.
        self._predates = self._automatic and saved is not None and "proposal" not in saved
        if every is None:
            spread = any(layer.devices > 1 for layer in self.placement.layers.values())
            every = EVERY if spread and not self._predates else 0
        self._every = every

    def extra(self) -> dict[str, Any]:
        """Return what a checkpoint must store for a resumed run to make the same decisions."""
        return {} if self._predates else {"proposal": self._proposal.to_json()}

    def after(
        self, step: int, state: TrainState, metrics: Metrics, batch: Any
    ) -> tuple[TrainState, Record]:
        """Move experts if due. Return the state and metrics to log. A check waits for the step."""
        if not self._due(step):
            return state, {}
        loss, stats = jax.device_get((metrics["loss"], metrics.stats))
        if not (np.isfinite(loss) and self._can_help(stats)):
            return state, {}
        proposal, self._proposal = self._proposal, self.placement.packed(stats)

        if self._automatic and not self._pays(proposal, stats):
            if not self.placement.slots:
                if proposal.slots and self.placement.busiest(stats).mean() > _SKEWED:
                    self._say(
                        "The devices' loads are uneven, but moving experts would cost more than "
                        f"it saves. To move them anyway, set rebalance_every={EVERY}."
                    )
                return state, {}
            self._say("Placement no longer pays: the experts go back in order.")
            state = self._trainer.rebalance(state, None)
        elif self._improves(self._proposal, stats) and self._has_room(state, batch):
            state = self._trainer.rebalance(state, stats)
        else:
            return state, {}

        before, self.placement = self.placement, self._trainer.placement(state)
        if not before.slots:
            old, new = (each.busiest(stats).mean() for each in (before, self.placement))
            self._say(
                f"Placed the experts by step {step}'s loads: the busiest device has {new:.2f} "
                f"times the mean, where it had {old:.2f}."
            )
        return state, {"placement": [x.tolist() for x in self.placement.slots_by_call(stats)]}

    def _due(self, step: int) -> bool:
        if step < self._every:
            return step.bit_count() == 1
        return self._every > 0 and step % self._every == 0

    def _can_help(self, stats: Stats) -> bool:
        """Tell whether any layer can move. If none can but a move is wanted, say why."""
        if not self.placement.recognises(stats):
            self._say("No expert is moved: the loss reports statistics of other layers too.")
            return False
        if self.placement.loads(stats).keys() & self.placement.movable:
            return True
        if not self._automatic or (self.placement.busiest(stats) > _SKEWED).any():
            for reason in self.placement.unmoved(stats):
                self._say(reason)
        return False

    def _pays(self, proposal: ExpertPlacement, stats: Stats) -> bool:
        """Tell whether the previous check's proposal would have saved time on this step's loads.

        Judged on the loads that it was made from, a placement would get credit for fitting noise.
        """
        costs = self._costs
        gain = costs.experts(proposal.in_order(), stats) - costs.experts(proposal, stats)
        starting = 0 if self.placement.slots else _LEAST_SECONDS + self._moving_per_step
        return gain > costs.upkeep(self._movable) + starting

    def _improves(self, target: ExpertPlacement, stats: Stats) -> bool:
        gain = self._costs.experts(self.placement, stats) - self._costs.experts(target, stats)
        return gain > (self._moving_per_step if self._automatic else 0)

    @property
    def _moving_per_step(self) -> float:
        return self._costs.moving(self._movable) / self._every

    def _has_room(self, state: TrainState, batch: Any) -> bool:
        """Tell whether the step fits after a move, and a second copy of a weight during one."""
        if self._fits is None:
            job = self._job
            compiled = self._trainer.compile(batch, placed=True)
            weights = (state.params[name] for x in self._movable for name in x.weights)
            largest = max(weight.addressable_data(0).nbytes for weight in weights)
            held = compiled.memory_analysis().argument_size_in_bytes  # type: ignore[union-attr]
            need = max(peak_bytes(compiled), held + largest)
            self._fits = bool(gather(need <= (job.config.memory or device_memory(job.mesh))).all())
            if not self._fits:
                self._say(f"No expert is moved: that needs {format_bytes(need)} on each device.")
        return self._fits
