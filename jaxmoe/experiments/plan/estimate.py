"""One layout's memory, traffic and step time."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from jaxmoe.experiments.plan.traffic import Transfer
from jaxmoe.mesh import MeshShape
from jaxmoe.utils.collectives import traffic_axes


@dataclass(frozen=True)
class Estimate:
    """One row of a plan. Bytes are for one device and one step.

    Attributes:
        data: The size of the mesh's data axis.
        expert: The size of its expert axis.
        zero: The ZeRO stage.
        microbatches: The number of microbatches in a step.
        memory: Bytes at the step's peak: "weights" (gathered ones included),
            "gradients", "optimizer" (with master weights), "activations" and "dispatch".
        state_bytes: The training state, which stays on the device between steps.
        host_bytes: The optimizer's state or LoRA's base, if offloaded to host memory.
        traffic: Bytes sent, by axis ("data", "expert", "both", and "context" or "pipeline" if the
            mesh has one), "within" and "between" hosts.
        collective_bytes: The same bytes, by the kind of collective.
        estimated_seconds: The step's time, from the hardware's nominal speeds.
        context: The number of devices that share a row, in context parallelism.
        pipeline: The number of pipeline stages.
        remat: The recomputation policy. It is None for a `Workload`, whose model decides.
        offload: The fraction of the optimizer's state in host memory.
        reuse_fp32_param: `Zero`'s option of that name.
        seconds: The step's time by cause. Overlapped transfers do not count.
        tokens_per_second: The throughput of one device.
        mfu: The model's useful FLOPs a second, over the device's peak.
        offload_base: Whether LoRA's base is in host memory, as with `lora.offload`.

    Examples:
        >>> from jaxmoe.experiments.plan import plan
        >>> row = plan(devices=1, hardware="cpu", overrides={"remat": "none"}).recommended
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
    context: int
    pipeline: int
    remat: str | None
    offload: float
    reuse_fp32_param: bool
    seconds: dict[str, float]
    tokens_per_second: float
    mfu: float
    offload_base: bool = False

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def mesh(self) -> MeshShape:
        return MeshShape(self.data, self.expert, self.context, self.pipeline)

    @property
    def offload_share(self) -> float:
        """Return the share of a step that is spent waiting for the host's memory."""
        return self.seconds.get("offload", 0) / self.estimated_seconds

    def device_hours(self, tokens: int) -> float:
        """Return the hours that training on `tokens` takes, summed over the devices."""
        return tokens / self.tokens_per_second / 3600


def sum_traffic(
    transfers: Iterable[Transfer], mesh: MeshShape, devices_per_host: int
) -> tuple[dict[str, dict[str, int]], dict[str, int]]:
    """Sum the bytes sent, into `Estimate.traffic` and `Estimate.collective_bytes`."""
    axes = traffic_axes(mesh.context, mesh.pipeline)
    by_axis = {axis: {"within": 0, "between": 0} for axis in axes}
    by_kind: Counter[str] = Counter()
    for transfer in transfers:
        if len(transfer.group) > 1:
            sent, links = round(transfer.sent), by_axis[transfer.axis(mesh)]
            between = round(sent * transfer.share_between_hosts(devices_per_host))
            links["between"] += between
            links["within"] += sent - between
            by_kind[transfer.kind] += sent
    return by_axis, dict(by_kind)
