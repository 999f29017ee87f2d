"""The `Plan` that the planner returns, with its text and JSON forms."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxmoe.errors import printable
from jaxmoe.experiments.command import mesh_name
from jaxmoe.experiments.hardware import Hardware
from jaxmoe.experiments.plan.advice import Alternative
from jaxmoe.experiments.plan.estimate import Estimate
from jaxmoe.utils.collectives import AXES
from jaxmoe.utils.units import format_bytes, format_count, format_table

_SHOWN = 5


@dataclass(frozen=True)
class Plan:
    """Every valid layout, fastest first. Print it to see the recommendation and the best few.

    Attributes:
        devices: The number of devices.
        hardware: The profile, with its overrides.
        parameters: The number of the model's parameters.
        rows: An estimate for each layout.
        recommended: The row to use; None if none fits.
        command: The shell command that runs it, or for a `Workload` the trainer's arguments.
        notes: Assumptions and warnings.
        memory_fraction: The share of a device's memory that JAX will take.
        tokens: The number of tokens to estimate the training time for, if any.
        remedies: Changes that would make the model fit, if no layout does.
        alternatives: Fine-tunes that fit on this hardware, and what each gives up. They are given
            if no layout fits, or if NF4 or bf16 moments would be faster than offloading.

    Examples:
        >>> from jaxmoe.experiments.plan import plan
        >>> found = plan(devices=2, hardware="cpu", overrides={"remat": "none"})
        >>> sorted({(row.data, row.expert) for row in found.rows})
        [(1, 2), (2, 1)]
        >>> found.fits(found.recommended)
        True
    """

    devices: int
    hardware: Hardware
    parameters: int
    rows: list[Estimate]
    recommended: Estimate | None
    command: str | None
    notes: list[str]
    memory_fraction: float = 1.0
    tokens: int | None = None
    remedies: tuple[str, ...] = ()
    alternatives: tuple[Alternative, ...] = ()

    def fits(self, row: Estimate) -> bool:
        on_host = self.hardware.host_holds(row.host_bytes, self.devices)
        return on_host and row.peak_bytes <= self._usable

    def to_dict(self) -> dict[str, Any]:
        """Return what `jaxmoe plan --json` prints."""

        def described(row: Estimate) -> dict[str, Any]:
            fields = dataclasses.asdict(row) | {
                "peak_bytes": row.peak_bytes,
                "fits": self.fits(row),
            }
            if self.tokens:
                fields |= {"device_hours": row.device_hours(self.tokens), "days": self._days(row)}
            return fields

        return {
            "format": 1,
            "devices": self.devices,
            "hardware": dataclasses.asdict(self.hardware),
            "memory_fraction": self.memory_fraction,
            "parameters": self.parameters,
            "tokens": self.tokens,
            "rows": list(map(described, self.rows)),
            "recommended": self.recommended and described(self.recommended),
            "command": self.command,
            "alternatives": [a._asdict() | {"row": described(a.row)} for a in self.alternatives],
            "notes": [*self.notes, *self.remedies],
        }

    def text(self, everything: bool = False) -> str:
        """Format the recommendation, the best few layouts (or `everything`) and the command."""
        lines = list(self._summary(self.recommended) if self.recommended else self._no_fit())
        if shown := self.rows if everything else self._best_few():
            lines += ["", self._table(shown, everything)]
        if not (everything or self.alternatives) and len(shown) < len(self.rows):
            fitting = sum(map(self.fits, self.rows))
            lines += ["", f"{fitting:,} of {len(self.rows):,} layouts fit; --all lists them all."]
        hardware = self.hardware
        per_host = f", {min(self.devices, hardware.devices_per_host)} per host" * (self.devices > 1)
        lines += [
            "",
            f"- {format_count(self.parameters)} parameters on {self.devices:,} x {hardware.name} "
            f"with {format_bytes(hardware.memory)}{per_host}.",
            "- Figures are for one device. They are estimates, not measurements.",
            *(f"- {note}" for note in self.notes),
        ]
        if self.command:
            lines += ["", "To train with the recommended layout:", f"  {self.command}"]
            lines += self._alternatives()
        return printable("\n".join(lines))

    def __str__(self) -> str:
        return self.text()

    @property
    def _usable(self) -> float:
        return self.hardware.memory * self.memory_fraction

    def _days(self, row: Estimate) -> float:
        return row.device_hours(self.tokens or 0) / self.devices / 24

    def _summary(self, row: Estimate) -> Iterator[str]:
        yield f"Recommended: {describe(row)}."
        yield (
            f"Speed: {_number(row.tokens_per_second)} tokens/s per device, {row.mfu:.0%} MFU, "
            f"{_duration(row.estimated_seconds)} a step."
        )
        if self.tokens:
            unit = "device" if self.hardware.name == "cpu" else "GPU"
            yield (
                f"Budget: {format_count(self.tokens)} tokens take "
                f"{_number(row.device_hours(self.tokens))} {unit}-hours, or "
                f"{_duration(self._days(row) * 86400)}."
            )
        yield f"Time: {_shares(row.seconds)}."
        parts = (f"{name} {format_bytes(size)}" for name, size in _ranked(row.memory))
        yield (
            f"Memory: {format_bytes(row.peak_bytes)} of {format_bytes(self._usable)}: "
            f"{', '.join(parts)}."
        )

    def _no_fit(self) -> Iterator[str]:
        room = f"{format_bytes(self._usable)} per device"
        if on_host := self.hardware.host_memory:
            room += f" and {format_bytes(on_host)} per host"
        if self.alternatives:
            yield f"The run does not fit as it is in {room}."
            yield from self._alternatives()
            yield from ("", "To run as it is, it needs one of these:")
        else:
            yield f"Nothing fits in {room}. What would:"
        yield from (f"- {remedy}" for remedy in self.remedies)

    def _alternatives(self) -> Iterator[str]:
        for earlier, (_, costs, row, command) in enumerate(self.alternatives, bool(self.command)):
            yield ""
            yield (
                f"This {'also ' * bool(earlier)}fits, in {format_bytes(row.peak_bytes)} and at "
                f"{_number(row.tokens_per_second)} tokens/s per device:"
            )
            yield f"  {command}"
            yield from (f"It gives up {cost}." for cost in costs)

    def _best_few(self) -> list[Estimate]:
        """Return the recommendation, and the fastest fitting row of other meshes or ZeRO stages."""
        ranked = [self.recommended] if self.recommended else []
        kinds: dict[tuple, Estimate] = {}
        for row in ranked + list(filter(self.fits, self.rows)):
            kinds.setdefault((row.mesh, row.zero), row)
        return list(kinds.values())[:_SHOWN]

    def _table(self, rows: list[Estimate], detailed: bool) -> str:
        """Format the rows, without the columns in which all of them have the default."""
        cells = [self._cells(row) | (self._details(row) if detailed else {}) for row in rows]
        defaults = {"ctx": "1", "pipe": "1", "remat": "", "saves": "", "days": ""}
        hidden = {key for key, usual in defaults.items() if all(row[key] == usual for row in cells)}
        return format_table([{k: v for k, v in row.items() if k not in hidden} for row in cells])

    def _cells(self, row: Estimate) -> dict[str, str]:
        return {
            "mesh": f"{'*' if row is self.recommended else ''}{row.data}x{row.expert}",
            "ctx": str(row.context),
            "pipe": str(row.pipeline),
            "zero": str(row.zero),
            "micro": str(row.microbatches),
            "remat": row.remat or "",
            "saves": "offload" if row.host_bytes else "reuse" if row.reuse_fp32_param else "",
            "peak": _short(row.peak_bytes),
            "tok/s": _number(row.tokens_per_second),
            "MFU": f"{row.mfu:.0%}",
            "days": _number(self._days(row)) if self.tokens else "",
        }

    def _details(self, row: Estimate) -> dict[str, str]:
        return {
            "fits": "yes" if self.fits(row) else "no",
            "step": _duration(row.estimated_seconds),
            **{name: _short(size) for name, size in row.memory.items()},
            **{
                f"sent: {axis}": "+".join(map(_short, row.traffic[axis].values()))
                for axis in (*AXES, "context", "pipeline")
                if axis in row.traffic
            },
        }


def describe(row: Estimate) -> str:
    """Describe a layout in words."""
    parts = [f"mesh {mesh_name(row.mesh)}", f"ZeRO-{row.zero}"]
    parts.append(f"{row.microbatches} microbatch{'es' if row.microbatches > 1 else ''}")
    if row.remat:
        parts.append(f'remat "{row.remat}"')
    if row.reuse_fp32_param:
        parts.append("reuse_fp32_param")
    if row.offload:
        parts.append("offload")
    if row.offload_base:
        parts.append("offloaded base")
    return ", ".join(parts)


def _ranked(parts: Mapping[str, float]) -> list[tuple[str, float]]:
    """Sort the parts, largest first, and drop those under 0.5% of the total."""
    least = sum(parts.values()) / 200
    return sorted(((k, v) for k, v in parts.items() if v > least), key=lambda part: -part[1])


def _shares(parts: Mapping[str, float]) -> str:
    total = sum(parts.values())
    return ", ".join(f"{name} {part / total:.0%}" for name, part in _ranked(parts))


def _short(size: float) -> str:
    return format_bytes(size).replace(" ", "") if size else "0"


def _number(value: float) -> str:
    """Format a number to three significant figures, which is more than an estimate has."""
    return f"{float(f'{value:.3g}'):,.12g}"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{_number(seconds / size)} {unit}"
    return f"{_number(seconds)} s" if seconds >= 0.9995 else f"{_number(seconds * 1000)} ms"
