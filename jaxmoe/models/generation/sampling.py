"""Choose the next token from the logits: greedily, or with temperature, top-k and top-p."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jaxmoe.errors import UsageError, check_count, check_positive
from jaxmoe.kernels.choice import on_cpu
from jaxmoe.workarounds.programs import select

Tree = TypeVar("Tree")
_COLDEST = 1e-30  # a lower temperature could be flushed to 0
_NO_LIMIT = 2**31


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p (arXiv:1904.09751), in transformers' order."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if self.temperature != 0:
            check_positive("The temperature, unless 0,", self.temperature)
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise UsageError(
                "top_k and top_p do nothing at temperature 0, which takes the likeliest token. "
                "Set a temperature, such as 1."
            )

    def operands(self) -> "SamplingOperands":
        """Return the settings as arrays, so that new values do not compile a new program."""
        temperature = np.float32(self.temperature and max(self.temperature, _COLDEST))
        top_k = np.float32(min(self.top_k or _NO_LIMIT, _NO_LIMIT))
        # A GPU cannot skip the filters without waiting for the host, so unused ones are left out.
        unused = not (self.top_k or self.top_p or on_cpu())
        return SamplingOperands(
            temperature, None if unused else (top_k, np.float32(self.top_p or 1))
        )

    def warp(self, logits: Float[Array, "batch vocab"]) -> Float[Array, "batch vocab"]:
        """Return the logits to sample from, with minus infinity for the excluded tokens."""
        return self.operands().warp(logits)


class SamplingOperands(NamedTuple):
    """The settings of a `Sampling` inside a compiled program. `filters` is top-k and top-p."""

    temperature: Float[ArrayLike, ""]
    filters: tuple[Float[ArrayLike, ""], Float[ArrayLike, ""]] | None

    def draw(
        self, logits: Float[Array, "batch vocab"], keys: Shaped[Array, " batch"]
    ) -> tuple[Int[Array, " batch"], Float[Array, " batch"]]:
        """Draw a token for each row, and return it with its log-probability under that draw."""

        def at_random() -> tuple[Array, Array]:
            warped = self.warp(logits)
            tokens = jax.vmap(jax.random.categorical)(keys, warped).astype(jnp.int32)
            chosen = jnp.take_along_axis(warped, tokens[:, None], axis=1)[:, 0]
            return tokens, chosen - jax.nn.logsumexp(warped, axis=1)

        greedy = logits.argmax(-1).astype(jnp.int32), jnp.zeros_like(logits[:, 0])
        return _if(jnp.greater(self.temperature, 0), at_random, greedy)

    def warp(self, logits: Float[Array, "batch vocab"]) -> Float[Array, "batch vocab"]:
        """Return the logits to sample from, with minus infinity for the excluded tokens."""
        # Shifted first, so that a tiny temperature cannot overflow.
        gaps = logits - logits.max(-1, keepdims=True)
        logits = jnp.where(gaps < 0, gaps / self.temperature, 0)
        if self.filters is None:
            return logits
        top_k, top_p = map(jnp.asarray, self.filters)
        best = _if(top_k < logits.shape[1], lambda: _keep_best(logits, 1, top_k - 1), logits)
        return _if(top_p < 1, lambda: _keep_best(best, jax.nn.softmax(best), top_p), best)


def _keep_best(
    logits: Float[Array, "batch vocab"], weights: Array | int, budget: Float[Array, ""]
) -> Float[Array, "batch vocab"]:
    """Keep each token whose betters weigh at most `budget` together. No logit may be above 0.

    Positive floats are ordered as their bits are, so this finds the threshold bit by bit.
    """
    ranks = lax.bitcast_convert_type(jnp.abs(logits).astype(jnp.float32), jnp.int32)

    def try_bit(number: Int[Array, ""], worst: Int[Array, "batch 1"]) -> Int[Array, "batch 1"]:
        trial = worst | (2**30 >> number)
        weight = jnp.where(ranks < trial, weights, 0).sum(1, keepdims=True)
        return jnp.where(weight <= budget, trial, worst)

    worst = lax.fori_loop(jnp.int32(0), jnp.int32(31), try_bit, jnp.zeros_like(ranks[:, :1]))
    return jnp.where(ranks <= worst, logits, -jnp.inf)


def _if(condition: Bool[Array, ""], compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Branch on a CPU. A GPU would wait for the host to do so, and computes both sides instead."""
    if on_cpu():
        return lax.cond(condition, compute, lambda: otherwise)
    return select(condition, compute(), otherwise)
