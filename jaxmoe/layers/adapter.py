"""LoRA's adapters: low-rank updates, which a weight's layer adds to its output."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmoe.kernels import LowRank
from jaxmoe.layers.packed import shape_of
from jaxmoe.layers.params import ExpertParam
from jaxmoe.layers.state import Path

# The adapter of a layer's attribute `w` is its attribute `w_lora`. These are checkpoint keys.
SUFFIX = "_lora"
# Saved token rows are scaled by these, so they must never change.
_WIDE, _MAX_BOOST = 4096, 8


class Adapter(nnx.Module):
    """The update `scale * a @ b` of `weight`, with one pair of factors for each block and expert.

    `b` starts at zero, and `a` as it does in PEFT: uniform within `fan_in ** -0.5`.
    """

    def __init__(self, weight: nnx.Variable, rank: int, scale: float, *, rngs: nnx.Rngs) -> None:
        *leading, fan_in, fan_out = shape_of(weight)
        kind = ExpertParam if isinstance(weight, ExpertParam) else nnx.Param
        given = weight.get_metadata()
        shared = {key: given[key] for key in ("stacked_axes", "split_hidden") if key in given}

        def factor(value: Array, outer_axis: int) -> nnx.Param:
            # Where experts are cut along their hidden width, so is the factor that has that axis.
            hidden_axis = outer_axis if given.get("hidden_axis") == outer_axis else None
            return kind(value, role="projection", lora="adapter", hidden_axis=hidden_axis, **shared)

        shape, bound = (*leading, fan_in, rank), fan_in**-0.5
        self.a = factor(jax.random.uniform(rngs.params(), shape, jnp.float32, -bound, bound), -2)
        self.b = factor(jnp.zeros((*leading, rank, fan_out), jnp.float32), -1)
        self.scale = scale

    def update(self, dtype: Any) -> LowRank:
        """Return the update, with its factors in the dtype of the rows that they multiply."""
        return LowRank(self.a[...].astype(dtype), self.b[...].astype(dtype), self.scale)


class TokenRows(nnx.Module):
    """Trainable rows of an embedding or a head: token `ids[i]` gains `scale * rows[i]`.

    It is an adapter with one fixed, one-hot factor. `rows` starts at zero.

    A step of Adam moves a logit in proportion to the model's width. `boost` raises `scale` for
    narrow models, so that they too learn a token within a short run.
    """

    def __init__(self, table: nnx.Variable, axis: int, ids: tuple[int, ...], scale: float) -> None:
        """Add zero rows for `ids` to `table`, whose vocabulary axis is `axis`."""
        zeros = jnp.zeros((len(ids), table.shape[1 - axis]), jnp.float32)
        self.rows = nnx.Param(zeros, role="embedding", lora="adapter")
        self.ids, self.axis, self.vocab_size = ids, axis, table.shape[axis]
        self.boost = min(max(_WIDE / zeros.shape[1], 1), _MAX_BOOST)
        self.scale = scale * self.boost

    def update(self, dtype: Any) -> LowRank:
        """Return the update as two factors."""
        rows = self.rows[...].astype(dtype)
        chosen = jax.nn.one_hot(jnp.array(self.ids), self.vocab_size, dtype=dtype)
        return LowRank(*((rows.T, chosen) if self.axis else (chosen.T, rows)), self.scale)

    def changes(self) -> Float[Array, "n d"]:
        """Return the update of each trained token's row, in float32."""
        return self.scale * self.rows[...].astype(jnp.float32)

    def look_up(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch d"]:
        """Return the update of the embeddings of `tokens`, which is zero for untrained ones."""
        matches = tokens[..., None] == jnp.array(self.ids)
        return jnp.where(matches.any(-1, keepdims=True), self.changes()[matches.argmax(-1)], 0)

    def added_to(self, x: Float[Array, "*s V"], gain: Float[Array, "*s n"]) -> Float[Array, "*s V"]:
        """Add `gain` to the tokens' columns of `x`, rounding once."""
        ids = jnp.array(self.ids)
        return x.at[..., ids].set((x[..., ids] + gain).astype(x.dtype), unique_indices=True)


def adapter_of(layer: nnx.Module, name: str) -> Any:
    """Return the `Adapter` or `TokenRows` of the layer's weight `name`, or None."""
    return getattr(layer, name + SUFFIX, None)


def is_adapter(path: Path, value: Any) -> bool:
    """Match the parameters that `add_lora` added. It is an NNX filter."""
    return isinstance(value, nnx.Param) and value.get_metadata().get("lora") == "adapter"


def is_base(path: Path, value: Any) -> bool:
    """Match the parameters that a model had before `add_lora`. It is an NNX filter."""
    return isinstance(value, nnx.Param) and value.get_metadata().get("lora") == "base"
