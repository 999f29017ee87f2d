"""Whether the best of several settings leads by more than the noise of their seeds."""

import math
import statistics
from collections.abc import Mapping

from jaxmoe.utils.statistics import t_tail

LEVEL = 0.05


def lead_p_value(
    leader: Mapping[int, float], other: Mapping[int, float], settings: int
) -> float | None:
    """Test whether `leader` has the lower loss, by a paired t-test over the seeds that both have.

    Any of the `settings` could have come first by luck, so the one-sided p-value is multiplied by
    their number. For two, that is the usual two-sided test. A lead over every other setting, at
    p < `LEVEL` each, is then a false finding in at most that share of sweeps.

    Returns None if the noise cannot be measured: with fewer than two seeds, or with equal gaps, as
    a coarse figure such as an accuracy may give.
    """
    gaps = [other[seed] - leader[seed] for seed in leader.keys() & other.keys()]
    if len(gaps) < 2 or math.isclose(min(gaps), max(gaps)):
        return None
    t = statistics.mean(gaps) / statistics.stdev(gaps) * math.sqrt(len(gaps))
    return min(settings * t_tail(t, len(gaps) - 1), 1.0)
