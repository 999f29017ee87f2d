"""The model of a step's time, from its FLOPs and bytes and the hardware's nominal speeds."""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, harmonic_mean
from typing import NamedTuple

from jaxmoe.experiments.hardware import H100_RATES, NCCL_SHARE, PROFILES, Hardware
from jaxmoe.experiments.plan import traffic
from jaxmoe.experiments.plan.layout import Layout
from jaxmoe.experiments.plan.persistent import PersistentMemory
from jaxmoe.experiments.plan.trace import Trace
from jaxmoe.experiments.plan.traffic import Exchange, Transfer

# Each kernel's share of an expert's nine matmuls, forward and backward.
_EXPERT_PRODUCTS = {"up": 2, "down": 1, "activation": 1, "input": 2, "weights": 3}
_HALF_BLOCK = 64  # the rows that an expert's last block leaves empty, on average
# The fraction of each kind of transfer that a compiled GPU step overlaps with computation.
_HIDDEN = {"all-gather": 0.84, "all-to-all": 0.5, "weights": 0.35}
_COPIES = 1.3  # a compiled step's non-matmul memory traffic, as a multiple of our count
# The standard deviation of an expert's load over the mean, and the least fraction of the skew
# that remains after rebalancing. Both are from granite-3.1-1b-a400m on 4 to 16 devices.
_LOAD_DEVIATION, _LEFT_BY_PLACEMENT = 0.8, 0.13


class Rates(NamedTuple):
    """The speeds that a step reaches, in FLOPs or bytes per second."""

    matmuls: float
    experts: float
    attention: float
    attention_backward: float
    memory: float
    link: float
    network: float
    host: float
    hardware: Hardware

    @staticmethod
    def of(hardware: Hardware, products: str) -> "Rates":
        """Assume that a GPU reaches an H100's fractions of its peaks, scaled by `efficiency`."""
        h100 = PROFILES["h100"]

        def reached(peak: float, on_h100: float, h100_peak: float = h100.flops) -> float:
            factor = 1 if hardware.name == "cpu" else on_h100 / h100_peak / h100.efficiency
            return peak * min(1, hardware.efficiency * factor)

        peak, rates = hardware.peak(products), H100_RATES
        experts = [rates[f"experts {kernel}"] for kernel in _EXPERT_PRODUCTS]
        return Rates(
            matmuls=reached(peak, rates["dense"]),
            experts=reached(peak, harmonic_mean(experts, _EXPERT_PRODUCTS.values())),
            attention=reached(peak, rates["triton forward"]),
            attention_backward=reached(peak, rates["triton backward"]),
            memory=reached(hardware.memory_bandwidth, rates["memory"], h100.memory_bandwidth),
            link=reached(hardware.link, rates["link"], h100.link),
            network=reached(hardware.network, rates["link"], h100.link),
            host=reached(hardware.offload, rates["link"], h100.link),
            hardware=hardware,
        )

    def sending(self, transfers: Iterable[Transfer]) -> float:
        """Return the seconds that these transfers take, one after another."""
        seconds = 0.0
        for transfer in transfers:
            if len(transfer.group) > 1:
                far = transfer.share_between_hosts(self.hardware.devices_per_host)
                seconds += transfer.sent * (far / self.network + (1 - far) / self.link)
                seconds += transfer.times * self.hardware.latency
        return seconds


def step_seconds(
    layout: Layout,
    traced: Trace,
    held: PersistentMemory,
    exchanges: Sequence[Exchange],
    rates: Rates,
    routing: str,
) -> dict[str, float]:
    """Return the step's time by cause. `routing` is as in `skew`."""
    rows, overlaps = layout.rows * layout.turns, rates.hardware.name != "cpu"
    copied = traced.traffic * rows + _weight_traffic(held, layout)
    spared = sum(4 * moves.bytes_in_place * moves.call.forward for moves in exchanges)
    copied += (sum(map(_row_traffic, exchanges)) - spared) * layout.turns
    forward = traced.attention_flops + sum(call.flops * call.runs for call in traced.attention)
    backward = sum(2 * call.flops * call.layers for call in traced.attention)
    seconds = {
        "matmuls": traced.flops * rows / rates.matmuls,
        "attention": (forward / rates.attention + backward / rates.attention_backward) * rows,
        "experts": 0.0,
        "other kernels": copied * _COPIES / rates.memory,
        "dispatch": 0.0,
        "imbalance": 0.0,
        "context": rates.sending(traffic.context_transfers(traced, layout)),
    }
    for moves in exchanges:
        work = _expert_seconds(moves, rates) * layout.turns
        sending = rates.sending(traffic.token_transfers(moves, layout))
        seconds["experts"] += work
        # While one part of the tokens travels, another is computed.
        hidden = _HIDDEN["all-gather" if moves.gathers else "all-to-all"] if moves.parts > 1 else 0
        seconds["dispatch"] += _exposed(sending, work, hidden)
        seconds["imbalance"] += _waiting(moves, skew(moves, routing), work, sending)
    blocks = sum(seconds.values())

    depth = max((loop.depth for loop in traced.loops), default=1)
    idle = (layout.mesh.pipeline - 1) / depth
    seconds["pipeline"] = blocks * idle + rates.sending(traffic.ring_transfers(traced, layout))
    sending = rates.sending(traffic.weight_transfers(held, layout))
    hidden = _HIDDEN["weights"] if overlaps and layout.mesh.pipeline == 1 else 0
    seconds["weights"] = _exposed(sending, blocks, hidden)
    if routing == "placed":
        seconds["imbalance"] += rates.sending(traffic.placement_transfers(held, layout))
    _, on_host = held.optimizer_bytes(layout.zero)
    seconds["offload"] = 2 * on_host / (rates.hardware.offload * rates.hardware.efficiency)
    fetching = held.offloaded_base_bytes(layout) * layout.turns / rates.host
    seconds["offload"] += _waiting_for_base(fetching, blocks, depth)
    return {cause: time for cause, time in seconds.items() if time}


def skew(moves: Exchange, routing: str) -> float:
    """Return the busiest device's load over the mean.

    `routing` is "even", "skewed" (like a released router), or "placed" (skewed, after `rebalance`).
    """
    if routing == "even" or moves.peers == 1 or moves.call.sliced:
        return 1
    largest = NormalDist().inv_cdf((moves.peers - 0.375) / (moves.peers + 0.25))  # Blom's rule
    excess = _LOAD_DEVIATION * largest / math.sqrt(moves.local_experts)
    if routing == "placed":
        excess *= max(_LEFT_BY_PLACEMENT, moves.local_experts**-1.25)
    return min(1 + excess, moves.peers)


def _exposed(sending: float, work: float, hidden: float) -> float:
    """Return the seconds that a transfer adds to `work`. Even overlapped, it occupies some SMs."""
    return sending - min(sending, work) * hidden * (1 - NCCL_SHARE)


def _waiting_for_base(fetching: float, work: float, depth: int) -> float:
    """Return the seconds that an offloaded base adds, if each pass needs `fetching` to read it.

    A block is fetched while the one before it runs. The forward pass is a third of the `work`.
    """
    return sum(max(fetching - part * work, fetching / depth) for part in (1 / 3, 2 / 3))


def _waiting(moves: Exchange, load: float, work: float, sending: float) -> float:
    """Return the seconds spent waiting for the busiest device and its extra dispatch rounds."""
    rounds = math.ceil(load * moves.tokens * moves.call.k / moves.rows)
    return (load - 1) * work + (rounds - 1) * sending * moves.resends


def _expert_seconds(moves: Exchange, rates: Rates) -> float:
    """Return the experts' time per microbatch. With few rows, reading the weights dominates."""
    call, cpu = moves.call, rates.hardware.name == "cpu"
    weights: float = call.weights * (call.products + call.layers) + call.trained * call.layers
    if call.fused:  # the backward pass needs no output, so the last matrix is not applied again
        last = call.weights / len(call.matrices)
        weights -= last * max(call.products - call.returns, 0)
    groups = moves.local_experts * moves.parts
    rows = moves.tokens * call.k + (0 if cpu else _HALF_BLOCK * groups)
    return max(2 * rows * weights / rates.experts, groups * weights * call.itemsize / rates.memory)


def _row_traffic(moves: Exchange) -> float:
    """Count the bytes moved to permute and combine the routed rows of one microbatch."""
    call = moves.call
    routed = moves.tokens * call.k if call.fused else moves.rows
    copies = 1 if moves.gathers or moves.peers == 1 else 4
    copies += 0 if call.fused else 6
    passes = call.returns + call.layers + (0 if moves.gathers else call.sends - call.returns)
    gathered = moves.tokens * moves.peers * moves.gathers
    return (copies * routed + gathered) * call.width * call.itemsize * passes


def _weight_traffic(held: PersistentMemory, layout: Layout) -> float:
    """Count the bytes moved to copy or widen blocks, accumulate gradients and update the state."""
    size = 0.0
    for block in held.blocks:
        share = 1 / layout.mesh.pipeline if block.stacked and layout.pipelines(block.depth) else 1
        for tensors in block.tensors:
            written = tensors.widened or tensors.itemsize
            loads = 2 * (tensors.itemsize + written) * block.stacked * share
            size += tensors.unsharded * (loads + (tensors.itemsize + 8) * tensors.trained)
    on_device, on_host = held.optimizer_bytes(layout.zero)
    gradients = 4 * sum(t.shard for t in held.tensors if t.trained)
    return size * layout.turns + 2 * (on_device + on_host + gradients)
