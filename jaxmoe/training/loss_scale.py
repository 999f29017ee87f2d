"""Loss scaling, which keeps small fp16 gradients from rounding to zero."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from jaxmoe.errors import UsageError, check_count, check_positive

# The powers of two that fp32 holds. A scale of 0 or infinity could never recover.
_SMALLEST, _LARGEST = 2.0**-126, 2.0**127


@dataclass(frozen=True)
class LossScale:
    """A dynamic loss scale, with the update rule that ColossalAI and Megatron share.

    Loss scaling is from "Mixed Precision Training" (arXiv:1710.03740).

    Attributes:
        initial: The scale of the first step.
        growth_interval: The scale doubles after this many finite steps in a row.
        hysteresis: The scale halves at this overflow and every later one, until it next grows.
        minimum: The scale never falls below this. None sets no limit.
        maximum: The scale never grows past this, or past `initial` if that is larger. None sets
            no limit.

    Examples:
        >>> from jaxmoe import LossScale
        >>> scale = LossScale(initial=1024, hysteresis=1)
        >>> float(scale.update(scale.init(), finite=False)["scale"])
        512.0
    """

    initial: float = 2.0**16
    growth_interval: int = 1000
    hysteresis: int = 2
    minimum: float | None = 1.0
    maximum: float | None = 2.0**24

    def __post_init__(self) -> None:
        check_count("The loss scale's growth_interval", self.growth_interval)
        check_count("The loss scale's hysteresis", self.hysteresis)
        check_positive("The initial loss scale", self.initial)
        if not _SMALLEST <= self.initial <= _LARGEST:
            raise UsageError(f"A loss scale of {self.initial:g} does not fit fp32. Try 2**16.")
        if self.maximum is not None:
            check_positive("The loss scale's maximum", self.maximum)
        if self.minimum is not None:
            check_positive("The loss scale's minimum", self.minimum)
            for name, value in (("initial", self.initial), ("maximum", self.maximum)):
                if value is not None and value < self.minimum:
                    raise UsageError(
                        f"The loss scale's {name}={value:g} is below its "
                        f"minimum={self.minimum:g}. Raise the first or lower the second."
                    )

    @classmethod
    def constant(cls, value: float) -> "LossScale":
        """A scale that never changes. Steps that overflow are still skipped."""
        return cls(value, minimum=value, maximum=value)

    def init(self) -> dict[str, Array]:
        """The state before the first step."""
        return {
            "scale": jnp.asarray(float(self.initial), jnp.float32),
            "finite_steps": jnp.zeros((), jnp.int32),
            "overflows": jnp.zeros((), jnp.int32),
        }

    def update(self, state: dict[str, Array], finite: Bool[ArrayLike, ""]) -> dict[str, Array]:
        """The state after a step whose gradients were all `finite`, or were not."""
        finite_steps = jnp.where(finite, state["finite_steps"] + 1, 0)
        overflows = jnp.where(finite, state["overflows"], state["overflows"] + 1)
        grow = finite_steps >= self.growth_interval
        shrink = jnp.logical_not(finite) & (overflows >= self.hysteresis)
        scale = state["scale"] * jnp.where(grow, 2.0, jnp.where(shrink, 0.5, 1.0))
        floor = self.minimum or _SMALLEST
        ceiling = min(max(self.maximum or _LARGEST, self.initial), _LARGEST)
        return {
            "scale": jnp.clip(scale, float(floor), float(ceiling)),
            "finite_steps": jnp.where(grow, 0, finite_steps),
            "overflows": jnp.where(grow, 0, overflows),
        }
