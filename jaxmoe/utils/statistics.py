"""Student's t distribution, for telling a difference from sampling noise."""

import bisect
import math


def t_tail(t: float, freedom: int) -> float:
    """Return P(T > t), by the finite series for whole degrees of freedom."""
    angle, odd = math.atan(t / math.sqrt(freedom)), freedom % 2
    term, total = math.sin(angle) * math.cos(angle) ** odd, 0.0
    for n in range(1 + odd, freedom, 2):
        total += term
        term *= math.cos(angle) ** 2 * n / (n + 1)
    within = (angle + total) * 2 / math.pi if odd else total
    return max((1 - within) / 2, 0.0)


def t_threshold(chance: float, freedom: int) -> float:
    """Return the least t, in hundredths from 0, that T exceeds with at most this `chance`."""
    steps = range(10**9)
    return bisect.bisect_left(steps, True, key=lambda n: t_tail(n / 100, freedom) <= chance) / 100
