"""Take global arrays apart, and put them together, in host memory."""

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

Index = tuple[slice, ...] | None


def pinned(sharding: Sharding) -> Sharding:
    """The same partitioning, in host memory."""
    return sharding.with_memory_kind("pinned_host")


def region(x: jax.Array | np.ndarray, index: Index) -> np.ndarray:
    """`x[index]`, which must lie within one of this process's shards."""
    if isinstance(x, np.ndarray):
        return np.asarray(x[index or ()])
    wanted = _ranges(index, x.shape)
    for shard in x.addressable_shards:
        pairs = list(zip(wanted, _ranges(shard.index, x.shape), strict=True))
        if all(held.start <= part.start and part.stop <= held.stop for part, held in pairs):
            inside = tuple(slice(p.start - held.start, p.stop - held.start) for p, held in pairs)
            return np.asarray(np.asarray(shard.data)[inside])
    raise IndexError(f"No local shard holds {index} of an array of shape {x.shape}.")


def unsharded(x: jax.Array, room: int) -> np.ndarray:
    """All of `x`. Other processes' shards pass through at most `room` bytes of each device."""
    if x.is_fully_addressable:
        return np.asarray(x)
    mesh, shape = x.sharding.mesh, x.sharding.shard_shape(x.shape)  # type: ignore[attr-defined]
    by_device, everywhere = NamedSharding(mesh, P(mesh.axis_names)), NamedSharding(mesh, P())
    local = {shard.device: np.asarray(shard.data).reshape(1, -1) for shard in x.addressable_shards}
    rows = np.empty((mesh.size, np.prod(shape, dtype=int)), x.dtype)
    width = max(room // (2 * mesh.size * x.dtype.itemsize), 1)
    for start in range(0, rows.shape[1], width):
        span = np.s_[:, start : start + width]
        parts = [jax.device_put(row[span], device) for device, row in local.items()]
        piece = jax.make_array_from_single_device_arrays(rows[span].shape, by_device, parts)
        rows[span] = jax.device_put(piece, everywhere)
    joined, places = np.empty(x.shape, x.dtype), x.sharding.devices_indices_map(x.shape)
    for device, row in zip(mesh.devices.flat, rows, strict=True):
        joined[places[device]] = row.reshape(shape)
    return joined


def _ranges(index: Index, shape: tuple[int, ...]) -> list[range]:
    return [range(size)[part] for part, size in zip(index or (), shape, strict=True)]
