"""A plan, as values, as text and as JSON."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from jaxmoe.errors import printable
from jaxmoe.experiments.hardware import Hardware
from jaxmoe.experiments.plan.estimate import Estimate
from jaxmoe.utils.table import format_table
from jaxmoe.utils.units import format_bytes


@dataclass(frozen=True)
class Plan:
    """Every valid layout, fastest first. Print it to see the table.

    Attributes:
        devices: How many there are.
        hardware: The profile, with its overrides.
        parameters: How many the model has.
        rows: The layouts.
        recommended: The row to use; None if none fits.
        command: The shell command that runs it, or for a `Workload` the trainer's arguments.
        notes: What was assumed, and what would fit if nothing does.
        memory_fraction: The share of a device's memory that JAX will take.

    Examples:
        >>> from jaxmoe.experiments.plan import plan
        >>> found = plan(devices=2, hardware="cpu")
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

    def fits(self, row: Estimate) -> bool:
        return row.peak_bytes <= self.hardware.memory * self.memory_fraction

    def to_dict(self) -> dict[str, Any]:
        """What `jaxmoe plan --json` prints."""

        def described(row: Estimate) -> dict[str, Any]:
            return dataclasses.asdict(row) | {"peak_bytes": row.peak_bytes, "fits": self.fits(row)}

        return {
            "format": 1,
            "devices": self.devices,
            "hardware": dataclasses.asdict(self.hardware),
            "memory_fraction": self.memory_fraction,
            "parameters": self.parameters,
            "rows": list(map(described, self.rows)),
            "recommended": self.recommended and described(self.recommended),
            "command": self.command,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        hardware, best = self.hardware, self.recommended
        lines = [
            format_table(list(map(self._cells, self.rows))),
            "",
            f"{self.parameters:,} parameters on {self.devices} x {hardware.name} with "
            f"{format_bytes(hardware.memory)}, {hardware.devices_per_host} a host.",
            "Bytes are for one device. Traffic is a step's, within + between hosts.",
            "Step times are estimates from nominal speeds, not measurements.",
            *self.notes,
        ]
        if best:
            lines += [
                "",
                f"Recommended (*): {describe(best)}, at {format_bytes(best.peak_bytes)} per device "
                f"and an estimated {_seconds(best.estimated_seconds)} a step.",
                f"  {self.command}",
            ]
        return printable("\n".join(lines))

    def _cells(self, row: Estimate) -> dict[str, str]:
        def short(size: float) -> str:
            return format_bytes(size).replace(" ", "") if size else "0"

        return {
            "mesh": f"{row.data}x{row.expert}",
            "zero": str(row.zero),
            "micro": str(row.microbatches),
            **{name: short(size) for name, size in row.memory.items()},
            "peak": short(row.peak_bytes),
            **{
                f"{axis} ax{'e' if axis == 'both' else 'i'}s": "+".join(map(short, links.values()))
                for axis, links in row.traffic.items()
            },
            "est. step": _seconds(row.estimated_seconds),
            "fits": "*" if row is self.recommended else "yes" if self.fits(row) else "no",
        }


def describe(row: Estimate) -> str:
    plural = "es" * (row.microbatches > 1)
    return f"mesh {row.data}x{row.expert}, ZeRO-{row.zero}, {row.microbatches} microbatch{plural}"


def _seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"
