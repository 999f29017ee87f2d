"""Rotary position embeddings (RoPE), and their scaling to longer contexts."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmoe.errors import UsageError, check_choice, check_count, check_positive
from jaxmoe.workarounds.programs import computed_once

Angles = tuple[Float[Array, "#batch seq 1 half"], Float[Array, "#batch seq 1 half"]]


@dataclass(frozen=True)
class Rope:
    """Rotary embeddings with base `theta`.

    `scaling` divides frequencies by `factor`: all of them ("linear"), or those that turn fewer
    than `slow_turns` times in `original_length` tokens, with a blend up to `fast_turns`
    ("llama3", "yarn"). `truncate` rounds YaRN's blend to whole dimensions. `magnitude` multiplies
    cosines and sines. `interleaved` pairs neighbouring features instead of the two halves.
    Only the first `fraction` of a head's features are rotated, so 0 leaves positions out (NoPE).
    With `proportional` the pairs and frequencies are the whole head's, and the fastest `fraction`
    of them turn.

    RoPE is from RoFormer (arXiv:2104.09864), linear scaling is position interpolation
    (arXiv:2306.15595), and YaRN is arXiv:2309.00071.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxmoe.models import Rope
        >>> rope = Rope(scaling="yarn", factor=4.0, original_length=4096)
        >>> cos, sin = rope.angles(jnp.arange(5)[None], dim=16)
        >>> cos.shape
        (1, 5, 1, 8)
    """

    theta: float = 10_000.0
    scaling: Literal["linear", "llama3", "yarn"] | None = None
    factor: float = 1.0
    original_length: int | None = None
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    truncate: bool = True
    magnitude: float = 1.0
    interleaved: bool = False
    fraction: float = 1.0
    proportional: bool = False

    def __post_init__(self) -> None:
        check_choice("rope.scaling", self.scaling, (None, "linear", "llama3", "yarn"))
        for name in ("theta", "factor", "slow_turns", "fast_turns", "magnitude"):
            check_positive(f"rope.{name}", getattr(self, name))
        if not (isinstance(self.fraction, Real) and 0 <= float(self.fraction) <= 1):
            raise UsageError(f"rope.fraction={self.fraction!r} is a share of a head: from 0 to 1.")
        if self.scaling in ("llama3", "yarn"):
            check_count("rope.original_length", self.original_length)
        if self.scaling == "yarn" and self.theta == 1:
            raise UsageError("YaRN needs a rope.theta other than 1, the base of its logarithms.")
        if self.scaling is None and self.factor != 1:
            raise UsageError(f"rope.factor={self.factor} does nothing without rope.scaling.")

    def angles(self, positions: Int[Array, "#batch seq"], dim: int) -> Angles:
        """Compute the cosines and sines, in fp32, for heads with `dim` rotated features."""
        plain = self.theta ** -(np.arange(0, dim, 2) / dim)
        slowed = self._slowed_share(plain)
        frequencies = (plain * (1 - slowed) + plain / self.factor * slowed).astype(np.float32)
        if self.proportional:
            frequencies[int(self.fraction * dim // 2) :] = 0
        angle = positions[..., None, None].astype(jnp.float32) * frequencies
        # Outside a loop over blocks, XLA would compute them again for every row and head.
        cos, sin = computed_once(jnp.stack([jnp.cos(angle), jnp.sin(angle)]) * self.magnitude)
        return cos, sin

    def rotate(
        self, x: Float[Array, "batch seq heads dim"], angles: Angles
    ) -> Float[Array, "batch seq heads dim"]:
        """Rotate `x`. Interleaved pairs come out as two halves, which changes no dot product."""
        cos, sin = angles
        if not cos.size:
            return x
        if (dim := 2 * cos.shape[-1]) < x.shape[-1]:
            return jnp.concatenate([self.rotate(x[..., :dim], angles), x[..., dim:]], axis=-1)
        # With the halves on an axis of their own, XLA fuses this gradient into a norm's.
        y = x.astype(jnp.result_type(x, cos))
        heads = x.shape[:-1]
        halves = y.reshape(*heads, -1, 2).mT if self.interleaved else y.reshape(*heads, 2, -1)
        turned = halves * cos[..., None, :] + jnp.flip(halves, -2) * jnp.stack([-sin, sin], -2)
        return turned.reshape(x.shape).astype(x.dtype)

    def _slowed_share(self, plain: Float[np.ndarray, " half"]) -> Float[np.ndarray, " half"]:
        """Return each frequency's blend: 0 leaves it unchanged, and 1 divides it by `factor`."""
        if self.scaling in (None, "linear"):
            return np.full_like(plain, self.scaling == "linear")
        assert self.original_length is not None
        turns = self.original_length * plain / (2 * math.pi)
        if self.scaling == "llama3":  # blends linearly in the number of turns
            return np.interp(turns, [self.slow_turns, self.fast_turns], [1, 0])
        half = len(plain)  # YaRN blends linearly in the feature's index
        low, high = (
            half * math.log(turns[0] / t, self.theta) for t in (self.fast_turns, self.slow_turns)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * half - 1)
        return np.clip((np.arange(half) - low) / (high - low or 1e-3), 0, 1)
