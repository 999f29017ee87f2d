"""One layout's memory, traffic and step time."""

import math
from collections import Counter
from dataclasses import dataclass

from jaxmoe.experiments.hardware import Hardware
from jaxmoe.experiments.plan.persistent import PersistentMemory
from jaxmoe.experiments.plan.trace import Trace, choosing_for
from jaxmoe.experiments.plan.traffic import exchange, token_transfers, weight_transfers
from jaxmoe.experiments.plan.transient import transient_memory
from jaxmoe.experiments.workload import Workload
from jaxmoe.utils.collectives import AXES


@dataclass(frozen=True)
class Estimate:
    """One row of a plan. Bytes are for one device and one step.

    Attributes:
        data: The size of the mesh's first axis.
        expert: The size of its second.
        zero: The ZeRO stage.
        microbatches: How many parts the batch is accumulated in.
        memory: Bytes at the step's fullest moment: "weights" (gathered ones included),
            "gradients", "optimizer" (with master weights), "activations" and "dispatch".
        state_bytes: What stays on the device between steps.
        host_bytes: What offloading keeps in host memory instead.
        traffic: Bytes sent, by axis ("data", "expert", "both"), "within" and "between" hosts.
        collective_bytes: The same bytes, by the kind of collective.
        estimated_seconds: The step's time, from the hardware's nominal speeds.

    Examples:
        >>> from jaxmoe.experiments.plan import plan
        >>> row = plan(devices=1, hardware="cpu").recommended
        >>> row.peak_bytes == sum(row.memory.values()), row.collective_bytes
        (True, {})
    """

    data: int
    expert: int
    zero: int
    microbatches: int
    memory: dict[str, int]
    state_bytes: int
    host_bytes: int
    traffic: dict[str, dict[str, int]]
    collective_bytes: dict[str, int]
    estimated_seconds: float

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())


def estimate(
    workload: Workload,
    traced: Trace,
    held: PersistentMemory,
    hardware: Hardware,
    mesh: tuple[int, int],
    microbatches: int,
    rows: int,
) -> Estimate:
    """`rows` is the size of one device's microbatch."""
    (data, expert), devices = mesh, math.prod(mesh)
    cpu = hardware.name == "cpu"
    with choosing_for(cpu):
        exchanges = [exchange(call, rows, expert) for call in traced.calls]
    extra = transient_memory(held, traced, exchanges, rows, microbatches, cpu)
    memory = {
        "weights": held.weight_bytes + extra.weights,
        "gradients": extra.gradients,
        "optimizer": held.optimizer_bytes,
        "activations": extra.activations,
        "dispatch": extra.dispatch,
    }

    transfers = list(weight_transfers(held, devices, microbatches))
    transfers += [t for moves in exchanges for t in token_transfers(moves, devices, microbatches)]
    transfers = [transfer for transfer in transfers if len(transfer.group) > 1]
    traffic = {axis: {"within": 0, "between": 0} for axis in AXES}
    by_kind: Counter[str] = Counter()
    for transfer in transfers:
        sent = round(transfer.sent)
        between = round(sent * transfer.share_between_hosts(hardware.devices_per_host))
        traffic[transfer.axis(expert)]["between"] += between
        traffic[transfer.axis(expert)]["within"] += sent - between
        by_kind[transfer.kind] += sent

    # Nothing is taken to overlap, so the parts add up.
    rate = hardware.fp32_flops if workload.options["precision"] == "fp32" else hardware.flops
    microbatch = traced.flops * rows / rate
    for moves in exchanges:
        call, size = moves.call, sum(map(math.prod, moves.call.shapes))
        arithmetic = 2 * moves.tokens * call.k * size / rate
        reading = moves.local_experts * size * call.itemsize / hardware.memory_bandwidth
        microbatch += (call.products + 2 * call.layers) * max(arithmetic, reading)
    state = held.weight_bytes + held.optimizer_bytes
    busy = microbatches * (microbatch + 2 * sum(extra) / hardware.memory_bandwidth)
    busy += 2 * state / hardware.memory_bandwidth + 2 * held.host_bytes / hardware.offload
    for links in traffic.values():
        busy += links["within"] / hardware.link + links["between"] / hardware.network
    waiting = hardware.latency * sum(transfer.times for transfer in transfers)
    return Estimate(
        data,
        expert,
        held.zero.stage,
        microbatches,
        {name: round(size) for name, size in memory.items()},
        state,
        held.host_bytes,
        traffic,
        dict(by_kind),
        busy / hardware.efficiency + waiting,
    )
