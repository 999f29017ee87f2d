"""List the layouts, choose one, and find what would fit if none does."""

import bisect
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from jaxmoe.distributed.devices import GPU_MEMORY_FRACTION, MAX_CPU_DEVICES
from jaxmoe.errors import UsageError, check_count
from jaxmoe.experiments.hardware import Hardware, parse_hardware
from jaxmoe.experiments.plan.estimate import Estimate, estimate
from jaxmoe.experiments.plan.persistent import persistent_memory
from jaxmoe.experiments.plan.request import What, read_request
from jaxmoe.experiments.plan.result import Plan, describe
from jaxmoe.experiments.plan.trace import trace
from jaxmoe.experiments.workload import Workload, valid_meshes
from jaxmoe.mesh import divisors
from jaxmoe.training import Zero
from jaxmoe.training.batch import check_batch_size
from jaxmoe.utils.units import format_bytes, parse_bytes

MAX_DEVICES = 2**17
MAX_TOKENS = 2**24  # a device, in a step
# Peak memory is known to about this factor, so a recommendation leaves that much room if it can.
_ROOM = 1.2
_JAX_FRACTION = 0.75
# With one of these set, `jaxmoe train` leaves the fraction to JAX.
_ALLOCATOR_SETTINGS = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR")


def plan(
    what: What | Workload = None,
    *,
    devices: int,
    memory: int | str | None = None,
    devices_per_host: int | None = None,
    hardware: str | Hardware = "h100",
    overrides: Mapping[str, Any] | None = None,
) -> Plan:
    """Estimate every valid mesh, ZeRO stage and number of microbatches. No weight is allocated.

    Args:
        what: A config, its path, the path of a Hugging Face `config.json` or of its folder, a
            hub name, None for the default config, or your own model as a `Workload`.
        devices: How many there are in all.
        memory: Each one's, such as "80GB". By default the config's, or else the hardware's.
        devices_per_host: By default the hardware's.
        hardware: A `Hardware`, or a profile's name with any changes: "h100,network=25GB".
        overrides: Config keys to change, such as `{"data.batch_size": 512}`.
    """
    check_count("devices", devices)
    if devices > MAX_DEVICES:
        raise UsageError(f"A plan takes at most {MAX_DEVICES:,} devices, not {devices:,}.")
    hardware = parse_hardware(hardware) if isinstance(hardware, str) else hardware
    cpu = hardware.name == "cpu"
    if isinstance(what, Workload):
        if overrides:
            raise UsageError("overrides are for configs. Give the Workload its options instead.")
        request, workload, notes = None, what, []
    else:
        if cpu and devices > MAX_CPU_DEVICES:
            raise UsageError(
                f"`jaxmoe train` simulates at most {MAX_CPU_DEVICES} CPU devices, not {devices:,}. "
                "Plan for fewer, or for other hardware."
            )
        request = read_request(what, overrides or {}, devices, cpu)
        workload, notes = request.workload, list(request.notes)
        memory = request.config.memory if memory is None else memory
    if memory is not None:
        hardware = dataclasses.replace(hardware, memory=parse_bytes(memory))
    if devices_per_host is not None:
        hardware = dataclasses.replace(hardware, devices_per_host=devices_per_host)

    def advice(multiple: int, nearest: list[int]) -> str:
        return f"Use a multiple of {multiple}, such as {nearest[-1]} (data.batch_size in a config)."

    check_batch_size(workload.rows, devices, advice=advice)

    if workload.tokens > MAX_TOKENS * devices:
        raise UsageError(
            f"A plan takes at most {MAX_TOKENS:,} tokens per device in a step, not "
            f"{workload.tokens // devices:,}. Use a smaller batch."
        )

    fraction = 1.0
    if not cpu and (request or memory is None):  # a workload's `memory` is what its script has
        fraction, note = _memory_fraction(by_command=request is not None)
        notes.append(note)
    usable = hardware.memory * fraction
    planner = Planner(workload, hardware, workload.rows // devices)
    rows = sorted(planner.rows(devices), key=lambda row: (row.estimated_seconds, row.peak_bytes))
    roomy = (row for row in rows if row.peak_bytes * _ROOM <= usable)
    smallest = min(rows, key=lambda row: row.peak_bytes)
    best = next(roomy, smallest if smallest.peak_bytes <= usable else None)
    command = None
    if best is None:
        notes += _what_would_fit(planner, devices, smallest, fraction)
    else:
        if best.peak_bytes * _ROOM > usable:
            notes.append("The fit is tight: peak memory is an estimate, good to about 20%.")
        if request and not cpu and devices > hardware.devices_per_host:
            notes.append("Start the command on every host, with a launcher and one --out.")
        command = request.command(best, cpu, usable) if request else _arguments(best, workload.zero)
    parameters = sum(math.prod(p.shape) for p in planner.abstract_model.params.values())
    return Plan(devices, hardware, parameters, rows, best, command, notes, fraction)


def _memory_fraction(by_command: bool) -> tuple[float, str]:
    """The share of a GPU that the run will have, given this environment, and a note on it."""
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(name):
            try:
                fraction = float(text)
            except ValueError:
                fraction = math.nan
            if not 0 < fraction < math.inf:
                raise UsageError(f"{name} must be a number above 0, such as 0.9, not {text!r}.")
            return min(fraction, 1), f"A layout must fit in {fraction:.0%} of a device: see {name}."
    if by_command and not any(map(os.environ.get, _ALLOCATOR_SETTINGS)):
        return GPU_MEMORY_FRACTION, f"`jaxmoe train` takes {GPU_MEMORY_FRACTION:.0%} of a device."
    return _JAX_FRACTION, (
        f"JAX takes {_JAX_FRACTION:.0%} of a device. For more, plan and train with "
        f"XLA_CLIENT_MEM_FRACTION={GPU_MEMORY_FRACTION}."
    )


class Planner:
    """One trace of a workload at `local_rows` a device, from which all layouts are estimated."""

    def __init__(self, workload: Workload, hardware: Hardware, local_rows: int):
        self.workload, self.hardware, self.local_rows = workload, hardware, local_rows
        self.abstract_model = workload.blueprint()
        self.trace = trace(workload, self.abstract_model, local_rows, hardware.name == "cpu")

    def rows(self, devices: int) -> list[Estimate]:
        """Every layout, but for stages that the workload's other ZeRO options rule out."""
        rows, counts, refusal = [], divisors(self.local_rows), None
        for mesh in valid_meshes(self.abstract_model.model, devices):
            for stage in range(4):
                try:
                    rows += self.at(
                        mesh, dataclasses.replace(self.workload.zero, stage=stage), counts
                    )
                except UsageError as error:
                    refusal = error
        if refusal and not rows:
            raise refusal
        return rows

    def at(self, mesh: tuple[int, int], zero: Zero, counts: list[int]) -> list[Estimate]:
        """A row for each number of microbatches in `counts`."""
        held = persistent_memory(self.workload, self.abstract_model, *mesh, zero)
        return [
            estimate(self.workload, self.trace, held, self.hardware, mesh, n, self.local_rows // n)
            for n in counts
        ]


def _what_would_fit(
    planner: Planner, devices: int, smallest: Estimate, fraction: float
) -> Iterator[str]:
    memory, workload = planner.hardware.memory * fraction, planner.workload
    yield f"\nNothing fits in {format_bytes(memory)}. What would:"
    yield f"- {format_bytes(smallest.peak_bytes / fraction)} a device, for {describe(smallest)}."
    counts, sharded = [1, planner.local_rows], Zero(3, offload=workload.zero.offload)

    def least(count: int, zero: Zero) -> Estimate:
        meshes = valid_meshes(planner.abstract_model.model, count)
        rows = (row for mesh in meshes for row in planner.at(mesh, zero, counts))
        return min(rows, key=lambda row: row.peak_bytes)

    if (row := least(devices, Zero(3, offload=1.0))).peak_bytes <= memory:
        host = format_bytes(row.host_bytes)
        yield f"- zero.offload = 1 and {host} of host memory per device, for {describe(row)}."
    most = MAX_CPU_DEVICES if planner.hardware.name == "cpu" else MAX_DEVICES
    doublings = [devices << i for i in range(1, (most // devices).bit_length())]
    first = bisect.bisect_left(
        doublings, True, key=lambda n: least(n, sharded).peak_bytes <= memory
    )
    if first < len(doublings):
        count = doublings[first]
        rows = count * planner.local_rows
        layout = describe(least(count, sharded))
        yield f"- {count:,} devices and a batch of {rows:,} rows, for {layout}."
    else:
        half = ", bf16" * (workload.options["precision"] == "fp32")
        yield f"More devices would not: try shorter sequences{half}, more remat or smaller layers."


def _arguments(row: Estimate, zero: Zero) -> str:
    """The arguments of `Trainer` that make this layout."""
    stage = row.zero if zero == Zero(zero.stage) else dataclasses.replace(zero, stage=row.zero)
    mesh = f"jaxmoe.make_mesh(data={row.data}, expert={row.expert})"
    return f"jaxmoe.Trainer(..., mesh={mesh}, zero={stage}, microbatches={row.microbatches})"
