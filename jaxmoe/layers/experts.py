"""The built-in expert network, and its dense counterpart."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmoe.errors import check_choice, check_count
from jaxmoe.kernels import (
    Affine,
    KernelChoice,
    Routes,
    Stacked,
    check_kernel,
    grouped_network,
    is_fused,
)
from jaxmoe.kernels.common import wide
from jaxmoe.layers.adapter import adapter_of
from jaxmoe.layers.linear import project, with_adapter
from jaxmoe.layers.packed import dtype_of, format_of, just_in_time, read
from jaxmoe.layers.params import ExpertParam
from jaxmoe.layers.weight_gather import find_in_stack

# GPT-OSS's constants: where it clamps, and the slope that makes a sigmoid resemble GELU.
SWIGLU_LIMIT, SWIGLU_ALPHA = 7.0, 1.702


@dataclass(frozen=True)
class _Activation:
    """A function of (gate, up), or of up alone, evaluated in at least float32."""

    function: Callable[..., Array]
    gated: bool

    def __call__(self, *inputs: Array) -> Array:
        dtype = inputs[0].dtype
        return self.function(*(x.astype(wide(dtype)) for x in inputs)).astype(dtype)


def _clamped_swiglu(gate: Array, up: Array) -> Array:
    # `where` passes the whole gradient at the limit itself, as PyTorch's clamp does.
    gate = jnp.where(gate > SWIGLU_LIMIT, SWIGLU_LIMIT, gate)
    up = jnp.where(jnp.abs(up) > SWIGLU_LIMIT, jnp.sign(up) * SWIGLU_LIMIT, up)
    return (up + 1) * gate * jax.nn.sigmoid(SWIGLU_ALPHA * gate)


ACTIVATIONS = {
    "swiglu": _Activation(lambda gate, up: jax.nn.silu(gate) * up, gated=True),
    "geglu": _Activation(lambda gate, up: jax.nn.gelu(gate, approximate=True) * up, gated=True),
    "gelu": _Activation(lambda up: jax.nn.gelu(up, approximate=False), gated=False),
    "relu": _Activation(jax.nn.relu, gated=False),
    "relu2": _Activation(lambda up: jnp.square(jax.nn.relu(up)), gated=False),
    "clamped_swiglu": _Activation(_clamped_swiglu, gated=True),
}


class _TwoLayers(nnx.Module):
    """The weights of `down(activation(gate(x), up(x)))`, with `leading` axes before each."""

    def __init__(
        self,
        param: type[nnx.Param],
        leading: tuple[int, ...],
        d_model: int,
        d_hidden: int,
        activation: str,
        bias: bool,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("d_model", d_model)
        check_count("d_hidden", d_hidden)
        check_choice("activation", activation, ACTIVATIONS)
        self.activation = activation
        gated = ACTIVATIONS[activation].gated

        # `hidden_axis`, counted from the end, is where `split="hidden"` cuts each of them.
        def weight(fan_in: int, fan_out: int, hidden_axis: int) -> nnx.Param:
            value = jax.random.normal(rngs.params(), (*leading, fan_in, fan_out)) * fan_in**-0.5
            return param(value, role="projection", hidden_axis=hidden_axis)

        def offset(width: int, hidden_axis: int | None) -> nnx.Param:
            return param(jnp.zeros((*leading, width)), role="bias", hidden_axis=hidden_axis)

        self.w_gate = weight(d_model, d_hidden, hidden_axis=-1) if gated else None
        self.w_up = weight(d_model, d_hidden, hidden_axis=-1)
        self.w_down = weight(d_hidden, d_model, hidden_axis=-2)
        self.b_gate = offset(d_hidden, hidden_axis=-1) if bias and gated else None
        self.b_up = offset(d_hidden, hidden_axis=-1) if bias else None
        self.b_down = offset(d_model, hidden_axis=None) if bias else None

    def _names(self) -> list[str]:
        return [name for name in ("gate", "up", "down") if getattr(self, f"w_{name}") is not None]

    def _affine(self, name: str) -> Affine:
        weight, bias = read(self, f"w_{name}"), getattr(self, f"b_{name}")
        adapter = adapter_of(self, f"w_{name}")
        update = None if adapter is None else adapter.update(weight.dtype)
        return Affine(weight, None if bias is None else bias[...], update)

    def _layers(self) -> tuple[tuple[Affine, ...], tuple[Affine]]:
        *first, down = map(self._affine, self._names())
        return tuple(first), (down,)


class FeedForward(_TwoLayers):
    """`num_experts` two-layer networks, each applied to its own rows.

    `activation` is gated, as "swiglu", "geglu" (with tanh's GELU) and "clamped_swiglu" (GPT-OSS's)
    are, or else "gelu" (exact), "relu" or "relu2" (squared). `kernel` is as in `grouped_matmul`.

    SwiGLU is from GLU Variants Improve Transformer (arXiv:2002.05202).

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxmoe
        >>> def apply(rows, sizes):
        ...     return jaxmoe.FeedForward(8, 16, num_experts=2, rngs=nnx.Rngs(0))(rows, sizes)
        >>> jax.eval_shape(apply, jnp.ones((5, 8)), jnp.array([2, 3])).shape
        (5, 8)
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        kernel: str | KernelChoice = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        check_count("num_experts", num_experts)
        check_kernel(kernel)
        super().__init__(ExpertParam, (num_experts,), d_model, d_hidden, activation, bias, rngs)
        self.kernel = kernel

    def __call__(self, rows: Float[Array, "N D"], sizes: Int[Array, " E"]) -> Float[Array, "N D"]:
        """Apply expert `e` to its `sizes[e]` of the sorted rows. Any further rows give zero."""
        return just_in_time(FeedForward._apply, self, rows, sizes)

    @property
    def mixes(self) -> bool:
        """Return whether `mix` can be used: a fused kernel applies and `__call__` is unchanged."""
        changed = type(self).__call__ is not FeedForward.__call__
        return not changed and is_fused(self.kernel, dtype_of(self.w_up))

    def mix(
        self,
        tokens: Float[Array, "T D"],
        sizes: Int[Array, " E"],
        routes: Routes,
        stacked: Stacked | None = None,
    ) -> Float[Array, "T D"]:
        """Permute the tokens, apply the experts and combine by weight, without storing the rows."""
        return just_in_time(FeedForward._apply, self, tokens, sizes, routes, stacked)

    def _apply(
        self,
        x: Float[Array, "N D"],
        sizes: Int[Array, " E"],
        routes: Routes | None = None,
        stacked: Stacked | None = None,
    ) -> Float[Array, "N D"]:
        layers, activation = self._layers(), ACTIVATIONS[self.activation]
        return grouped_network(
            x, layers, sizes, activation, kernel=self.kernel, routes=routes, stacked=stacked
        )

    def in_stack(self) -> Stacked | None:
        """Find the weights in the `Stack` that is running, if they are slices of its arrays."""
        matrices = [getattr(self, f"w_{name}") for name in self._names()]
        if any(map(format_of, matrices)):  # the kernels read the widened copy
            return None
        return find_in_stack([matrix.get_value() for matrix in matrices])


class MLP(_TwoLayers):
    """A dense feed-forward network, with an expert's architecture, applied to every token.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxmoe
        >>> jaxmoe.MLP(8, 8, activation="gelu", rngs=nnx.Rngs(0))(jnp.ones((2, 5, 8))).shape
        (2, 5, 8)
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(nnx.Param, (), d_model, d_hidden, activation, bias, rngs)

    def __call__(self, x: Float[Array, "*batch D"]) -> Float[Array, "*batch D"]:
        def apply(name: str, rows: Array) -> Array:
            weight, bias, _ = self._affine(name)
            return with_adapter(project(rows, weight, bias), rows, adapter_of(self, f"w_{name}"))

        (*first, down), rows = self._names(), x.reshape(-1, x.shape[-1])
        hidden = ACTIVATIONS[self.activation](*(apply(name, rows) for name in first))
        return apply(down, hidden).reshape(x.shape)
