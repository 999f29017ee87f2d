"""Choosing the devices and the mesh for a command."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import psutil
from jax.sharding import Mesh

from jaxmoe.errors import UsageError
from jaxmoe.mesh import MeshShape, divisors, make_mesh, parse_mesh_shape
from jaxmoe.utils.units import format_mesh
from jaxmoe.workarounds.flags import extend_cpu_collective_timeouts

DEFAULT_CPU_DEVICES = 4
MAX_CPU_DEVICES = 64  # each is a thread, and all must meet at every collective
# JAX's own default is 0.75. NCCL, cuDNN and the kernels' code need the rest.
GPU_MEMORY_FRACTION = 0.92
_GPU_MEMORY_SETTINGS = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # for each GPU, and in GiB
_XLA_PINNED_GIB = 64
# XLA rounds its pool up to a power of two or to the limit, so the limit must leave the host some.
_PINNED_SHARE = 0.8


def use_whole_gpus() -> None:
    """Set JAX's limits on GPU and pinned host memory, unless the user has set them.

    Call it before JAX starts, and only from a command: a library call may be sharing its GPUs.
    """
    if not any(os.environ.get(name) for name in _GPU_MEMORY_SETTINGS):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_FRACTION)
    # Offloaded state and checkpoints share this pool. It is a cap, and grows only as needed.
    os.environ.setdefault(PINNED_LIMIT, str(max(int(_PINNED_SHARE * host_memory() / 2**30), 1)))


def pinned_limit() -> int:
    """Return the bytes of host memory that XLA may pin for each GPU."""
    given = os.environ.get(PINNED_LIMIT, "")
    return 2**30 * (int(given) if given.isdecimal() else _XLA_PINNED_GIB)


def request_devices(cpu_devices: int | None, mesh: str | None = None) -> None:
    """Ask for `cpu_devices` simulated devices per process, and no accelerator, before JAX starts.

    With None, accelerators are used if present. Otherwise the number of simulated devices comes
    from the environment, or else from `mesh`.
    """
    extend_cpu_collective_timeouts()
    preset = jax.config.values["jax_num_cpu_devices"] > 0
    if cpu_devices is not None:
        if not 1 <= cpu_devices <= MAX_CPU_DEVICES:
            raise UsageError(
                f"--cpu-devices must be from 1 to {MAX_CPU_DEVICES}, not {cpu_devices}."
            )
        jax.config.update("jax_platforms", "cpu")
    elif preset or "device_count" in os.environ.get("XLA_FLAGS", ""):
        return
    elif jax.distributed.is_initialized():
        cpu_devices = 2
    else:
        total = _simulated_devices(parse_mesh_shape(mesh) if mesh else MeshShape(-1, 2))
        cpu_devices = total if total <= MAX_CPU_DEVICES else DEFAULT_CPU_DEVICES
    # Once JAX has started the number is fixed, and `find_devices` takes from those it has.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", cpu_devices)


def _simulated_devices(shape: MeshShape) -> int:
    """Count the devices to simulate. A size of -1 becomes at least 2, and fits the other axes."""
    if shape.devices > 0:
        return shape.devices
    given = -shape.devices
    stage = math.lcm(shape.context, max(shape.expert, 1))
    least = math.lcm(given, stage * shape.pipeline)
    return math.ceil(max(DEFAULT_CPU_DEVICES // given, 2) * given / least) * least


def find_devices(cpu_devices: int | None = None) -> list[jax.Device]:
    """Start JAX, and return its devices, ordered by process."""
    try:
        devices = jax.devices("cpu" if cpu_devices else None)
    except RuntimeError as error:
        raise UsageError(f"JAX found no devices: {error} Try --cpu-devices 4.") from None
    devices = sorted(devices, key=lambda device: (device.process_index, device.id))
    if cpu_devices is None or jax.process_count() > 1:
        return devices
    if len(devices) < cpu_devices:
        raise UsageError(
            f"JAX has already started with {len(devices)} CPU devices, not {cpu_devices}. Call "
            f'jax.config.update("jax_num_cpu_devices", {cpu_devices}) before any computation.'
        )
    return devices[:cpu_devices]


def choose_mesh(
    mesh: str | None,
    devices: list[jax.Device],
    expert_counts: Iterable[int],
    say: Callable[[str], None] = lambda _: None,
) -> Mesh:
    """Build the requested mesh, or else one over all devices that shards experts within a host."""
    if mesh:
        shape = parse_mesh_shape(mesh)
    else:
        counts = [count for count in expert_counts if count] or [1]
        # With one process per GPU the host's size is unknown, so assume the usual 8 GPUs.
        host = jax.local_device_count() if jax.local_device_count() > 1 else 8
        sizes = [n for n in divisors(len(devices)) if not host % n or jax.process_count() == 1]
        sizes = [n for n in sizes if not any(count % n for count in counts)]
        if devices[0].platform == "cpu" and len(sizes) > 2 and sizes[-1] == len(devices):
            sizes.pop()  # simulated devices are there to exercise both axes
        shape = MeshShape(-1, sizes[-1])
    if shape.devices > MAX_CPU_DEVICES >= len(devices):
        raise UsageError(
            f"The mesh {mesh} needs {shape.devices} devices, but there are {len(devices)}, and at "
            f"most {MAX_CPU_DEVICES} can be simulated. Use a smaller mesh."
        )
    chosen = make_mesh(**shape.named(), devices=devices)
    if chosen.size < len(devices):
        if jax.process_count() > 1:
            raise UsageError(
                f"The mesh {mesh} uses {chosen.size} of {len(devices)} devices, but a run on "
                f"several processes must use all. Try --mesh {format_mesh(-1, *shape[1:])}."
            )
        say(f"The mesh leaves {len(devices) - chosen.size} of {len(devices)} devices idle.")
    return chosen


def has_bf16(device: jax.Device) -> bool:
    """Tell whether the device multiplies in bf16: a TPU, or an NVIDIA GPU from Ampere on."""
    is_nvidia = "NVIDIA" in device.device_kind
    return device.platform == "tpu" or (is_nvidia and float(device.compute_capability) >= 8)


def device_memory(mesh: Mesh) -> int:
    """Return the bytes that each device may use. Simulated devices share the host's memory."""
    device = mesh.local_devices[0]
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    return host_memory() // len(mesh.local_devices)


def host_memory() -> int:
    """Return the memory in bytes of this machine, or of this container if that is less."""
    total = psutil.virtual_memory().total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", name).read_text()))
    return total


def gpu_notes(products: str, resumed: bool) -> list[str]:
    """Return notices of how a GPU's arithmetic differs from a CPU's in this run."""
    notes = []
    if products == "tf32":
        notes.append(
            "From Ampere on, this run's matrix products round their inputs to TF32. For full fp32 "
            "set tf32 = false, and leave JAX_DEFAULT_MATMUL_PRECISION unset."
        )
    if resumed and "xla_gpu_deterministic_ops" not in os.environ.get("XLA_FLAGS", ""):
        notes.append(
            "On GPUs a resumed run matches an uninterrupted one only to rounding, as sums have no "
            "fixed order. XLA_FLAGS=--xla_gpu_deterministic_ops=true fixes the order of XLA's "
            "sums, at a cost in speed."
        )
    return notes
