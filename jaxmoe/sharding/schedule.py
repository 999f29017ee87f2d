"""When, in a step, gradients are summed over data-parallel replicas."""

import enum

from jaxmoe.sharding.zero import Zero


class ReductionSchedule(enum.Enum):
    """When gradients are reduced. Every schedule gives the same sums.

    Attributes:
        IN_BACKWARD: Each bucket as the backward pass produces it, so that communication overlaps
            computation and no device holds all gradients unsharded.
        AFTER_BACKWARD: All buckets at the end of each microbatch's backward pass.
        AFTER_ACCUMULATION: Once a step. Until then each device accumulates its own gradients.
    """

    IN_BACKWARD = enum.auto()
    AFTER_BACKWARD = enum.auto()
    AFTER_ACCUMULATION = enum.auto()


def reduction_schedule(zero: Zero, microbatches: int) -> ReductionSchedule:
    """The schedule that these options ask for."""
    if zero.for_microbatches(microbatches).reduces_in_backward:
        return ReductionSchedule.IN_BACKWARD
    if zero.stage == 2:  # it shards the accumulated gradients, so each microbatch's are reduced
        return ReductionSchedule.AFTER_BACKWARD
    return ReductionSchedule.AFTER_ACCUMULATION
