"""GPUs to compile for, on a machine that has none. It needs JAX's CUDA plugin, but no driver."""

import functools
from typing import NamedTuple

import jax
from jax.experimental import topologies

from jaxmoe.distributed.devices import GPU_MEMORY_FRACTION
from jaxmoe.kernels.device import shared_memory
from jaxmoe.utils.cards import find_card


class CompileTarget(NamedTuple):
    """The details that XLA needs beyond `utils.cards`. A server card's are not rounded."""

    device_kind: str
    cores: int
    memory: int
    bandwidth: float


TARGETS = {
    "a100": CompileTarget("NVIDIA A100-SXM4-80GB", 108, 85_097_971_712, 2.039e12),
    "l40": CompileTarget("NVIDIA L40", 142, 47_677_177_856, 0.864e12),
    "h100": CompileTarget("NVIDIA H100 80GB HBM3", 132, 84_942_979_072, 3.35232e12),
    "b200": CompileTarget("NVIDIA B200", 148, 191_495_471_104, 8e12),
}
# The desktop cards have the L40's architecture, so `make kernels` need not compile for them too.
ALL_TARGETS = TARGETS | {
    "4070": CompileTarget("NVIDIA GeForce RTX 4070", 46, 12_400_000_000, 0.504e12),
    "4080": CompileTarget("NVIDIA GeForce RTX 4080", 76, 16_700_000_000, 0.717e12),
    "4090": CompileTarget("NVIDIA GeForce RTX 4090", 128, 25_200_000_000, 1.008e12),
}


@functools.cache
def absent_devices(card: str, count: int, memory: int | None = None) -> list[jax.Device]:
    """Return `count` devices, 8 to a host, that programs can be compiled for but not run on."""
    name, cores, own_memory, bandwidth = ALL_TARGETS[card]
    version = find_card(name).capability
    shared, (major, minor) = shared_memory(version), divmod(round(10 * version), 10)
    capability = f"major: {major}" + (f" minor: {minor}" if minor else "")
    if major in (9, 10):
        capability += " feature_extension: ACCELERATED_FEATURES"
    # XLA schedules for the allocator's limit, and with no allocator to ask, for 80% of this.
    memory = int((memory or own_memory) * GPU_MEMORY_FRACTION / 0.8)
    description = f"""
    gpu_device_info {{
      threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
      shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared}
      shared_memory_per_core: {shared + 1024}  core_count: {cores}  fpus_per_core: 128
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
      memory_bandwidth: {int(bandwidth)}  l2_cache_size: 52428800  clock_rate_ghz: 1.98
      device_memory_size: {memory}  cuda_compute_capability {{ {capability} }}
      registers_per_core_limit: 65536  registers_per_block_limit: 65536
    }}
    platform_name: "CUDA"
    device_description_str: "{name}"
    """
    shape = f"1x{max(count // 8, 1)}x{min(count, 8)}"
    return topologies.get_topology_desc(
        "", "cuda", target_config=description, topology=shape
    ).devices
