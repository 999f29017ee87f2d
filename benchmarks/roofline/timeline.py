"""A simulation of a step: its kernels and collectives in their scheduled order, at given rates."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.roofline.job import ReferenceJob
from benchmarks.roofline.work import Data, inside, work
from jaxmoe.experiments.hardware import H100_RATES, NCCL_SHARE, PROFILES
from jaxmoe.utils.collectives import as_collective
from jaxmoe.utils.hlo import Instruction, Program

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
FREE |= {"after-all", "partition-id", "replica-id", "add-dependency"}
_SCOPES = re.compile(
    r"\b(attention|route|dispatch|experts|combine|loss|gather|reduce|update|move)\)*/"
)


class Rates(NamedTuple):
    """Each kernel's FLOPs or bytes per second, and fixed costs in seconds."""

    kernels: Mapping[str, float]
    useful_only: bool = False  # whether attention's rates leave out masked and repeated scores
    nccl_share: float = 0  # of the SMs, while a collective runs
    launch: float = 0
    latency: float = 0
    host_wait: float = 0


# An H100 SXM's data sheet. The table of cards rounds its 989 TFLOP/s to 990.
_H100 = PROFILES["h100"]
_OTHER_PEAKS = {"fp32": _H100.fp32_flops, "memory": _H100.memory_bandwidth, "link": _H100.link}
_HOST = {"host": _H100.offload}  # over PCIe
PEAK = Rates(dict.fromkeys(H100_RATES, 989e12) | _OTHER_PEAKS | _HOST)
# The fixed costs are assumptions too.
_ASSUMED_HOST = {"host": _H100.offload * _H100.efficiency}
ASSUMED = Rates(
    H100_RATES | _ASSUMED_HOST, True, NCCL_SHARE, launch=2e-6, latency=15e-6, host_wait=50e-6
)


@dataclass
class Event:
    """All runs of one instruction in a step. `seconds` is what it adds to the step's time."""

    kind: str  # "matmul", "memory", "collective", "fetch", "NCCL's SMs" or "host wait"
    scope: str
    op: Instruction
    runs: float
    seconds: float = 0
    flops: float = 0
    bytes: float = 0
    link_seconds: float = 0


@dataclass
class Timeline:
    """Streams for kernels, collectives and fetches, on a device with `skew` times the mean load."""

    program: Program
    job: ReferenceJob
    rates: Rates
    skew: float = 1
    events: list[Event] = field(default_factory=list)

    def run(self) -> list[Event]:
        self._walk(self.program.entry, 1, 0)
        return self.events

    def _walk(self, computation: str, runs: float, round: int) -> float:
        """Record `runs` runs of a computation, and return the seconds of one."""
        clock = link_free = host_free = 0.0
        started: dict[Instruction, tuple[float, Event]] = {}
        for op in self.program.computations[computation]:
            if op.opcode in FREE or op.attribute("custom_call_target") == "AllocateBuffer":
                continue
            if op.opcode in ("while", "call", "conditional"):
                clock += self._host_wait(op, runs)
                seconds = self._control_flow(op, runs, round)
                clock += self._beside_nccl(op, runs, seconds, link_free - clock)
            elif op.opcode.endswith("-done"):
                end, event = started.pop(op.operands[0], (clock, None))
                if event and end > clock:
                    event.seconds, clock = (end - clock) * runs, end
            elif op.on_host and op.opcode.endswith("-start"):
                copied = self.program.computations[op.callees[0]] if op.callees else op.operands
                size = copied[-1].bytes
                host_free = max(clock, host_free) + size / self.rates.kernels["host"]
                self.events.append(Event("fetch", "offload", op, runs, bytes=size * runs))
                started[op] = host_free, self.events[-1]
            elif event := self._collective(op, runs):
                link_free = max(clock, link_free) + event.link_seconds / runs
                if op.opcode.endswith("-start") and '"is_sync":true' not in op.attributes:
                    started[op] = link_free, event
                else:
                    event.seconds, clock = (link_free - clock) * runs, link_free
            else:
                seconds = self._kernel(op, runs, round)
                clock += self._beside_nccl(op, runs, seconds, link_free - clock)
        return clock

    def _beside_nccl(self, op: Instruction, runs: float, seconds: float, busy: float) -> float:
        """Stretch a kernel's time, as collectives occupy some SMs for the next `busy` seconds."""
        share = self.rates.nccl_share
        lost = share * min(max(busy, 0), seconds / (1 - share))
        self.events.append(Event("NCCL's SMs", "all", op, 0, lost * runs))
        return seconds + lost

    def _host_wait(self, op: Instruction, runs: float) -> float:
        """Record the waits for the host: one for a branch, and one for each dispatch round."""
        if op.opcode == "call" or op.trips is not None:
            return 0
        scope, count = ("rounds", self._rounds) if op.opcode == "while" else ("branches", 1)
        wait = count * self.rates.host_wait
        self.events.append(Event("host wait", scope, op, runs * count, wait * runs))
        return wait

    def _control_flow(self, op: Instruction, runs: float, round: int) -> float:
        if op.opcode == "conditional":
            if self._scope(op) != "attention":
                raise ValueError(f"The account cannot tell which branch {op.name} takes.")
            # Each document is contiguous, so attention takes the branch that sorts nothing.
            branch = min(op.callees, key=lambda name: len(self.program.computations[name]))
            return self._walk(branch, runs, round)
        body = op.attribute("body") or op.attribute("to_apply")
        if op.opcode == "call" or op.trips is not None:
            trips = 1 if op.trips is None else op.trips
            return trips * self._walk(body, runs * trips, round)
        # The only loops of unknown length are further rounds.
        return sum(self._walk(body, runs, later) for later in range(1, self._rounds))

    def _collective(self, op: Instruction, runs: float) -> Event | None:
        wrapped = self.program.computations[op.callees[0]] if op.opcode == "async-start" else []
        for candidate in (op, *wrapped):
            if found := as_collective(candidate, self.program.devices):
                event = Event(
                    "collective", self._scope(candidate), op, runs, bytes=found.sent * runs
                )
                seconds = found.sent / self.rates.kernels["link"] + self.rates.latency
                event.link_seconds = runs * seconds
                self.events.append(event)
                return event
        return None

    def _kernel(self, op: Instruction, runs: float, round: int) -> float:
        if op.opcode == "async-start":  # a kernel on another stream still takes the card's time
            return self._walk(op.callees[0], runs, round)
        rows = min(self._routed_rows - round * self._room, self._room)
        done, scope = work(op, self.program, Data(rows, self.job.document)), self._scope(op)
        rates = self.rates
        flops = done.useful_flops if rates.useful_only and done.useful_flops else done.flops
        times = flops / rates.kernels[done.kernel], done.bytes / rates.kernels["memory"]
        seconds = max(times) + rates.launch
        kind = "matmul" if done.flops else "memory"
        totals = (runs * x for x in (seconds, done.flops, done.bytes))
        self.events.append(Event(kind, scope, op, runs, *totals))
        return seconds

    def _scope(self, op: Instruction) -> str:
        """Return the innermost named scope of the instruction, or of the end of its fusion."""
        for part in (op, *reversed(list(inside(op, self.program)))):
            if name := part.attribute("op_name"):
                return next(reversed(_SCOPES.findall(name)), "other")
        return "other"

    @property
    def _routed_rows(self) -> float:
        """Count the rows that the device receives in one part of one layer's dispatch."""
        return self.skew * self.job.exchange.rows

    @property
    def _rounds(self) -> int:
        return math.ceil(self._routed_rows / self._room)

    @property
    def _room(self) -> int:
        return self.job.exchange.room
