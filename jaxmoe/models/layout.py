"""What the layers know of a batch's tokens beyond their features: positions and documents."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from jaxmoe.models.rope import Angles


class TokenLayout(NamedTuple):
    """The arguments that every layer takes.

    Attributes:
        angles: The rotary angles in layers with a window.
        global_angles: Those in layers without.
        mask: False for padding.
        segments: The documents' ids. Padding has the lowest of all.
        ngrams: The tokens' embeddings in each table of n-grams.
    """

    angles: Angles
    global_angles: Angles
    mask: Shaped[Array, "batch seq"] | None
    segments: Int[Array, "batch seq"] | None
    ngrams: tuple[Float[Array, "batch seq _dim"], ...] = ()


class Documents(NamedTuple):
    """The order that makes each document of a row contiguous, and puts padding first.

    Attributes:
        order: The tokens' positions, in that order. Without segments it is None.
        segments: Their ids, in that order.
    """

    order: Int[Array, "batch seq"] | None
    segments: Int[Array, "batch seq"] | None

    @classmethod
    def of(cls, segments: Int[Array, "batch seq"] | None) -> "Documents":
        """Sort whole rows by segment."""
        if segments is None:
            return cls(None, None)
        order = jnp.argsort(segments, axis=1, stable=True)
        return cls(order, _take(segments, order))

    def sort(self, x: Shaped[Array, "batch seq *rest"]) -> Shaped[Array, "batch seq *rest"]:
        """Put the tokens of `x` in this order."""
        return x if self.order is None else _take(x, self.order)

    def unsort(self, x: Shaped[Array, "batch seq *rest"]) -> Shaped[Array, "batch seq *rest"]:
        """Undo `sort`."""
        return x if self.order is None else _take(x, jnp.argsort(self.order, axis=1))


def _take(x: Array, order: Int[Array, "batch seq"]) -> Array:
    rows = jnp.arange(len(x))[:, None]
    return x.at[rows, order].get(unique_indices=True, mode="promise_in_bounds")
