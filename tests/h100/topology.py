"""H100s to compile for, on a machine that has none."""

import functools
import importlib.util

import pytest
from jax.experimental import topologies

import jaxmoe.mesh

MEMORY = 80 * 10**9
_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  core_count: 132  fpus_per_core: 128
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@functools.cache
def h100_devices(count):
    """`count` devices, 8 a host. Skips the test if the CUDA plugin or Tokamax is missing."""
    for package in ("jax_cuda12_plugin", "tokamax"):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}; `make test-all` sets up an environment with it")
    shape = f"1x{max(count // 8, 1)}x{min(count, 8)}"
    return topologies.get_topology_desc("", "cuda", target_config=_H100, topology=shape).devices


def h100_mesh(data, expert):
    """A mesh that programs can be compiled for, but not run on."""
    return jaxmoe.mesh.make_mesh(data, expert, devices=h100_devices(data * expert))
