"""A shuffle with random access and no table, so its memory does not grow with the corpus."""

import numpy as np
from jaxtyping import Int, UInt64


def shuffled(index: Int[np.ndarray, " n"], size: int, *keys: int) -> Int[np.ndarray, " n"]:
    """Where a permutation of `range(size)`, fixed by `keys`, sends each index.

    A Feistel network permutes the next power of four; values that land past `size` go through it
    again. Resumed runs rely on this exact order, so it must never change.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    rounds = np.arange(1, 7, dtype=np.uint64)
    for key in keys:
        rounds = _mix(_mix(rounds) + np.uint64(key))
    values = index.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & low
        for salt in rounds:
            left, right = right, left ^ (_mix(right + salt) & low)
        values[pending] = left << half | right
        pending = values >= size
    return values.astype(np.int64)


def _mix(x: UInt64[np.ndarray, " n"]) -> UInt64[np.ndarray, " n"]:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
