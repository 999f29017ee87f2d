"""Timing work that a GPU does while Python runs ahead."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

Output = TypeVar("Output")

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 5, 0.2, 10


def seconds(work: Callable[[], Output], wait: Callable[[Output], object]) -> float:
    """The median time of `work`, which has run before. `wait` returns when the device is done.

    Short work is queued several times over, as in training, so that the device is never idle.
    """

    def mean_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            work()
        wait(work())
        return (time.perf_counter() - start) / calls

    calls = min(max(round(_ROUND_SECONDS / mean_of(1)), 1), _MOST_CALLS)
    return statistics.median(mean_of(calls) for _ in range(_ROUNDS))
