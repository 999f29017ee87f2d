"""The ways in which a layer's branch reads from the residual stream, and writes back to it.

Each has `y, write = residual.read(x)`. The branch runs on `y`, and `write(output)` is the new `x`.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmoe.kernels.common import wide
from jaxmoe.layers import Linear
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.norm import RMSNorm, scaled

Hidden = Float[Array, "batch seq d"]
Stream = Float[Array, "batch seq _streams"]  # all residual streams, side by side
Write = Callable[[Hidden], Stream]


class PreNorm(RMSNorm):
    """`x + branch(norm(x))`. With `sandwich_norm`, the branch's output is normalised too."""

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, config.d_model, rngs)
        self.branch_scale = config.branch_scale
        self.after = RMSNorm(config, config.d_model, rngs) if config.sandwich_norm else None

    def read(self, x: Stream) -> tuple[Hidden, Write]:
        """Return the branch's input, and the function that adds its output."""

        def write(y: Hidden) -> Stream:
            return x + scaled(y if self.after is None else self.after(y), self.branch_scale)

        return self(x), write


class StreamMixer(nnx.Module):
    """Normalises several residual streams, and averages them under learned gates."""

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        assert config.streams is not None
        self.count, rank, width = config.streams.count, config.streams.rank, config.stream_width
        self.norm = RMSNorm(config, width, rngs, groups=self.count)
        gate = partial(Linear, use_bias=False, role="router", rngs=rngs)
        self.down, self.up = gate(width, rank), gate(rank, width)

    def __call__(self, x: Stream) -> Hidden:
        return self._mix(self.norm(x))

    def _mix(self, normed: Stream) -> Hidden:
        logits = self.up(jax.nn.silu(scaled(self.down(normed), 1 / self.count)))
        gated = jax.nn.sigmoid(logits.astype(wide(logits.dtype))) * normed
        return gated.reshape(*normed.shape[:2], self.count, -1).mean(2).astype(normed.dtype)


class HyperConnection(StreamMixer):
    """Gives a branch a mix of the streams, and adds its output to each with a learned weight."""

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.branch_scale = config.branch_scale
        width = config.stream_width
        self.inject = Linear(width, self.count, use_bias=False, role="router", rngs=rngs)

    def read(self, x: Stream) -> tuple[Hidden, Write]:
        """Return the branch's input, and the function that adds its output."""
        normed = self.norm(x)
        logits = self.inject(normed).astype(wide(x.dtype)) / self.count
        weights = 2 * self.branch_scale * jax.nn.sigmoid(logits)

        def write(y: Hidden) -> Stream:
            return (x + (weights[..., None] * y[:, :, None]).reshape(x.shape)).astype(x.dtype)

        return self._mix(normed), write


def residual(config: TransformerConfig, rngs: nnx.Rngs) -> PreNorm | HyperConnection:
    """Build the connection of one branch."""
    return (HyperConnection if config.streams else PreNorm)(config, rngs)


def first_stream(config: TransformerConfig, embedded: Hidden) -> Stream:
    """Start each residual stream as a copy of the embeddings."""
    return jnp.tile(embedded, config.streams.count) if config.streams else embedded


def final_norm(config: TransformerConfig, rngs: nnx.Rngs) -> RMSNorm | StreamMixer:
    """Build the module that turns the last layer's output into the head's input."""
    return StreamMixer(config, rngs) if config.streams else RMSNorm(config, config.d_model, rngs)
