"""Workarounds for arrays in pinned host memory."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxlib import version as jaxlib
from jaxtyping import Array, Int

from jaxmoe.kernels.device import device_kind
from jaxmoe.mesh import make_mesh

_HOST = "pinned_host"
_READS_COUNTERS = jaxlib.__version_info__ >= (0, 12, 1)  # see `host_index`


class _AbsentHostSharding(NamedSharding):
    memory_kind = _HOST  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AbsentHostSharding) and super().__eq__(other)

    def __hash__(self) -> int:
        return hash((super().__hash__(), _HOST))


def in_host_memory(sharding: Sharding) -> NamedSharding:
    """Return the same partitioning, in pinned host memory.

    An array's type shows its memory reliably only under a `NamedSharding`, so a single device gets
    a mesh. One over absent GPUs drops its memory kind, and a program compiled for them would count
    the array as the device's. Both were seen on JAX 0.10.2.
    """
    if not isinstance(sharding, NamedSharding):
        sharding = on_one_device(*sharding.device_set)
    pinned = sharding.with_memory_kind(_HOST)
    return pinned if pinned.memory_kind else _AbsentHostSharding(sharding.mesh, sharding.spec)


def on_one_device(device: Any) -> NamedSharding:
    """Return the sharding of an array on `device` alone."""
    return NamedSharding(make_mesh(devices=[device]), PartitionSpec())


def host_index(index: Int[Array, ""]) -> Int[Array, ""]:
    """Return `index`, in a form that is safe for slicing an array in host memory.

    XLA:GPU replaces any function of a loop's counter, such as `i + 1` or `n - 1 - i`, by the
    counter itself there, and silently copies the wrong slice. It leaves alone an index that depends
    on a side effect, and then copies with a kernel, not with the copy engine. Seen on JAX 0.10.2,
    and not on 0.12.1 (openxla/xla#46308).
    """
    if _READS_COUNTERS or device_kind() == "cpu":
        return index
    return index + (lax.rng_uniform(jnp.float32(0), jnp.float32(1), ()) > 2)


def index_ahead(index: Int[Array, ""], stride: int) -> Int[Array, ""]:
    """Return `index + stride`, for a copy that is to start before the rest of the iteration.

    XLA:GPU would compute it in the kernel that increments the loop's counter, and that one waits
    for all the counter's readers. A barrier prevents this on JAX 0.10.2. On 0.12.1 a barrier does
    not compile, and it is enough to write the sum in another way.
    """
    if _READS_COUNTERS:
        return stride - 1 - ~index
    return lax.optimization_barrier(index) + stride


def starting_early() -> AbstractContextManager:
    """Return a context whose copies from host memory start early, and are waited for late.

    XLA:GPU's scheduler takes any such copy to be short, and so overlaps it with only a few kernels.
    Seen on JAX 0.10.2.
    """
    return set_xla_metadata(scheduler_hint="force_delay_async")


def reserve_pinned(device: jax.Device, size: int) -> None:
    """Make a GPU's pool of pinned memory take `size` bytes in one piece.

    The pool grows by regions that are powers of two and never get smaller, and it keeps them. Three
    arrays of 18 GiB would take regions of 32, 32 and 64 GiB, but together they fit in one of 64.
    This is from XLA's source, and has not been seen on a GPU, so it is done on every version.
    """
    if device.platform == "gpu":
        sharding = in_host_memory(on_one_device(device))
        jax.device_put(np.zeros(size, np.uint8), sharding).block_until_ready().delete()
