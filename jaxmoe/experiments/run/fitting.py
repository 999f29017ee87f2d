"""Fitting a fine-tune into memory without changing its result, or suggesting what would fit."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from jax.sharding import Mesh

from jaxmoe.data.batches import padded_rows
from jaxmoe.distributed.devices import device_memory, host_memory
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, build
from jaxmoe.experiments.hardware import Hardware, hardware_of
from jaxmoe.experiments.plan import advice
from jaxmoe.experiments.plan.estimate import Estimate
from jaxmoe.experiments.plan.floor import leanest_bytes, least_bytes
from jaxmoe.experiments.plan.layout import Layout
from jaxmoe.experiments.plan.request import Request, traceable, without_offload
from jaxmoe.experiments.run.preflight import CPU_ESTIMATE
from jaxmoe.experiments.tasks.choices import LAYOUT_KEYS, Choices, sums_over_rows
from jaxmoe.experiments.tasks.task import Task
from jaxmoe.mesh import MeshShape, divisors
from jaxmoe.models import TransformerConfig
from jaxmoe.utils.units import format_bytes

_AMPLE = 4  # with this many times its lower bound, a run fits without planning
_OVERESTIMATE = 1.15  # an estimate may be this much too high, so the compiled step decides
# Advice that is given before the data is read is for a microbatch of one such row.
_USUAL_BATCH = {"data.seq_len": 2048, "data.batch_size": 1}
_TEACHER_NF4 = {"objective.teacher_quantize": "nf4"}


@dataclasses.dataclass(frozen=True)
class Fitter:
    """Fits configs of the `imported` model on a mesh.

    Attributes:
        hardware: The devices' profile, with the memory that each may use and the host's.
        reserved: Returns the bytes that a device holds outside the step, such as a teacher's.
    """

    imported: TransformerConfig
    balance_coef: float | None
    mesh: MeshShape
    hardware: Hardware
    reserved: Callable[[Config], int] = lambda _: 0

    @classmethod
    def of(cls, choices: Choices, mesh: Mesh, kind: type[Task]) -> "Fitter":
        """Make the fitter for a fine-tune on this machine's cards."""
        imported = choices.imported
        assert imported
        hardware = dataclasses.replace(
            hardware_of(mesh.devices.flat[0].device_kind),
            memory=choices.config.memory or device_memory(mesh),
            host_memory=host_memory(),
            devices_per_host=len(mesh.local_devices),
        )

        def reserved(config: Config) -> int:
            return kind.reserved_bytes(config, imported, mesh)

        return cls(imported, choices.imported_coef, MeshShape.of(mesh), hardware, reserved)

    @property
    def memory(self) -> int:
        return self.hardware.memory

    def choose(self, choices: Choices) -> None:
        """Set the keys that the config leaves open, if it needs any in order to fit."""
        config, model = choices.config, self._model(choices.config)
        if _AMPLE * least_bytes(without_offload(config), model, *self.mesh) <= self._room(config):
            return
        need, row, _ = self._best(config, self._can_microbatch(config))
        if not row or need > _OVERESTIMATE * self.memory:
            raise self.refusal(config, need)
        on_host, have = row.host_bytes * self.hardware.devices_per_host, self.hardware.host_memory
        if have and on_host > have:  # only if the user asked for it
            raise UsageError(
                f"This run offloads {format_bytes(on_host)}, but the host has "
                f"{format_bytes(have)}, so it cannot fit. {self._advice(config)}"
            )
        if row.offload_base:
            reason = f"to fit, it gives up {advice.offload_cost(row, self.hardware)}"
            if advice.waits_for_base(row) and advice.takes_nf4(config, model):
                reason += ". lora.quantize=nf4 would wait less, and give up some accuracy"
            choices.choose({"lora.offload": True}, reason)
        choices.choose(_settings(row), f"the fastest way to fit in {format_bytes(self.memory)}")

    def check_floor(self, config: Config) -> None:
        """Refuse, before any data is read, a run that no layout can fit."""
        if (need := self._floor(config)) > self.memory:
            usual = {k: v for k, v in _USUAL_BATCH.items() if k not in config.given_keys()}
            length = usual.get("data.seq_len")
            rows = f", with rows of up to {length:,} tokens" if length else ""
            fix = self._advice(config.replace(usual), rows)
            raise UsageError(f"{self._shortage(config, need)} {fix}")

    def check_compiled(self, config: Config, need: int) -> None:
        """Refuse a compiled step of `need` bytes that does not fit, and say what would."""
        if need > self.memory:
            raise self.refusal(config, need, max(need / self._best(config, splits=False)[0], 1))

    def refusal(self, config: Config, need: float, error: float = 1) -> UsageError:
        """Build an error that says what would fit, if estimates are low by the factor `error`."""
        smaller = dataclasses.replace(self.hardware, memory=int(self.memory / error))
        fix = dataclasses.replace(self, hardware=smaller)._advice(config)
        return UsageError(f"{self._shortage(config, need)} {fix}")

    def _shortage(self, config: Config, need: float) -> str:
        text = f"This run needs at least {format_bytes(int(need))} of memory a device (an estimate"
        if reserved := self.reserved(config):
            text += f", with {format_bytes(reserved)} for objective={config.objective.kind}"
        text += f"), but each has {format_bytes(self.memory)}"
        if self.hardware.name == "cpu":
            return f"{text}, so it cannot fit. {CPU_ESTIMATE}"
        host = format_bytes(self.hardware.host_memory or 0)
        return f"{text} and the host {host}, so it cannot fit."

    def _advice(self, config: Config, condition: str = "") -> str:
        """Say which flags would make the run fit, and what they give up."""
        unplanned = without_offload(config).replace(dict.fromkeys(LAYOUT_KEYS))

        def flags(changes: advice.Changes, row: Estimate) -> str:
            return advice.as_flags(changes | self._unchosen(config, row))

        def fit(changes: advice.Changes) -> Estimate | None:
            _, row, fits = self._best(unplanned.replace(changes), splits=True)
            return row if row and fits and flags(changes, row) else None

        model, teacher, lines = self._model(config), self._teacher_nf4(config), list[str]()
        for found in advice.alternatives(config, model, self.hardware, fit, teacher):
            opening = "So should this" if lines else f"This should fit{condition}"
            lines.append(f"{opening}: {flags(found.changes, found.row)}")
            lines += [f"  It gives up {cost}." for cost in found.gives_up]
        more = "Use more devices or a smaller model; `jaxmoe plan` says how many it takes."
        return "\n".join(lines or self._larger_hosts(config, unplanned, condition)) or more

    def _larger_hosts(self, config: Config, unplanned: Config, condition: str) -> Iterator[str]:
        """Say what would fit with more host memory, and how much it takes."""
        if self.hardware.name == "cpu":
            return
        hardware = dataclasses.replace(self.hardware, host_memory=None)
        roomy, model = dataclasses.replace(self, hardware=hardware), self._model(config)

        def fit(changes: advice.Changes) -> Estimate | None:
            _, row, fits = roomy._best(unplanned.replace(changes), splits=True)
            return row if fits else None

        for found in advice.alternatives(config, model, hardware, fit, self._teacher_nf4(config)):
            if not self.hardware.host_holds(found.row.host_bytes, self.mesh.devices):
                flagged = found._replace(changes=found.changes | self._unchosen(config, found.row))
                yield f"This should fit{condition}: {advice.larger_host(flagged, hardware)}"

    def _teacher_nf4(self, config: Config) -> advice.Changes:
        """Return the change that quantises the teacher, if there is one that it makes smaller."""
        with suppress(UsageError):  # other objectives have no such key, nor dense teachers experts
            if self.reserved(config.replace(_TEACHER_NF4)) < self.reserved(config):
                return _TEACHER_NF4
        return {}

    def _unchosen(self, config: Config, row: Estimate) -> dict[str, Any]:
        """Return the row's settings that the user must give, as the run would not choose them."""
        fixed = config.given_keys() | (set() if self._can_microbatch(config) else {"microbatches"})
        values = config.flat()
        settings = {k: v for k, v in _settings(row).items() if k in fixed and v != values.get(k)}
        if row.offload_base != values.get("lora.offload", False):
            settings["lora.offload"] = row.offload_base
        if config.lora and row.offload != values.get("zero.offload", 0):
            settings["zero.offload"] = row.offload
        return settings

    def _best(self, config: Config, splits: bool) -> tuple[float, Estimate | None, bool]:
        """Find the fastest layout that fits safely, or else the smallest.

        Return its bytes, its estimate unless a lower bound rules all out, and whether it is safe.
        """
        if (floor := self._floor(config)) > self.memory:
            return floor, None, False
        resolved, model = build.resolve(config, self.balance_coef), self._model(config)
        layouts, room = list(self._layouts(config, splits)), self._room(config)
        batch = resolved.replace({"data.batch_size": layouts[0].batch_rows})
        workload = traceable(batch, model, self.hardware.name == "cpu")
        request = Request(config, None, {}, model, workload, [])
        planner = request.planner(self.hardware, self.mesh.devices)
        rows = planner.rows_of(layouts, room)
        best = planner.best(rows, room)
        row = best or min(rows, key=lambda row: row.peak_bytes)
        return row.peak_bytes + self.memory - room, row, bool(best)

    def _layouts(self, config: Config, splits: bool) -> Iterator[Layout]:
        given, mesh, size = config.given_keys(), self.mesh, config.data.batch_size
        counts = [config.microbatches]
        if splits and "microbatches" not in given:
            turns = -(-size // (mesh.row_shards * mesh.pipeline))
            counts = [n * mesh.pipeline for n in divisors(turns)]
        fixed = "zero.stage" in given or mesh.devices == 1
        for stage in [config.zero.stage] if fixed else range(4):
            with suppress(UsageError):  # the other options may rule a stage out
                zero = config.replace({"zero.stage": stage}).zero.build()
                for count in counts:
                    yield Layout(mesh, zero, count, padded_rows(size, count, mesh.row_shards))

    def _room(self, config: Config) -> int:
        """Return the bytes of a device that are left for the step."""
        return self.memory - self.reserved(config)

    def _floor(self, config: Config) -> int:
        least = leanest_bytes(config, self._model(config), self.mesh, self.hardware)
        return least + self.reserved(config)

    def _can_microbatch(self, config: Config) -> bool:
        return sums_over_rows(build.resolve(config, self.balance_coef), self._model(config))

    def _model(self, config: Config) -> TransformerConfig:
        return build.model_config(config, self.imported)


def _settings(row: Estimate) -> dict[str, Any]:
    settings = {"zero.stage": row.zero, "microbatches": row.microbatches, "remat": row.remat}
    more = {"zero.reuse_fp32_param": row.reuse_fp32_param, "zero.offload": row.offload}
    return settings | {key: value for key, value in more.items() if value}
