"""Megatron's Sinkhorn router, which balances the choice itself and so needs no balance loss."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxmoe.errors import UsageError, check_choice, check_count, check_positive
from jaxmoe.routing.base import BuiltInRouter
from jaxmoe.routing.capacity import Capacity
from jaxmoe.routing.context import Context, Routing
from jaxmoe.routing.noise import Gaussian, Jitter

_EPS = 1e-8
_Carry = tuple[Array, Array, Array | int]


@dataclass(frozen=True)
class Sinkhorn(BuiltInRouter):
    """Choose the top `k` after rescaling `exp(logits)` so that every expert has an equal share.

    Evaluation takes the plain top `k`. The weights are the logits' sigmoid for k=1 and their
    softmax otherwise, not renormalised. The balance loss is 0.

    This is S-BASE, from Unified Scaling Laws for Routed Language Models (arXiv:2202.01169).

    Attributes:
        k: The experts that a token goes to.
        capacity: A limit for each expert. Without one, nothing is dropped.
        noise: Applied in training only.
        scope: Balance all devices' tokens together, or each device's by themselves as Megatron
            does, which saves a small sum an iteration but makes the result depend on the mesh.
        tolerance: Stop when the experts' factors change by no more than this on average.
        max_iterations: Stop here at the latest: fp32 may never settle for extreme logits.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import jaxmoe
        >>> logits = jnp.array([[3.0, 0.0], [1.0, 0.0]])  # both tokens prefer expert 0
        >>> jax.jit(jaxmoe.Sinkhorn(1))(logits).experts.tolist()
        [[0], [1]]
    """

    k: int
    capacity: Capacity | None = None
    _: KW_ONLY
    noise: Jitter | Gaussian | None = None
    scope: Literal["global", "device"] = "global"
    tolerance: float = 1e-4
    max_iterations: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("Sinkhorn's scope", self.scope, ("global", "device"))
        check_positive("Sinkhorn's tolerance", self.tolerance)
        check_count("Sinkhorn's max_iterations", self.max_iterations)

    def __call__(
        self,
        logits: Float[ArrayLike, "T E"],
        bias: Float[ArrayLike, " E"] | None = None,
        *,
        context: Context | None = None,
    ) -> Routing:
        if bias is not None:
            raise UsageError("Sinkhorn finds its own selection bias. Pass none, or use TopK.")
        context = context or Context()
        logits = ranking = self._prepare(logits, context)
        if context.training and context.replay is None:
            together = context if self.scope == "global" else replace(context, axes=())
            # A token's own factor does not change its ranking, so only the experts' are needed.
            ranking = logits + jnp.log(self._expert_factors(lax.stop_gradient(logits), together))
        experts = context.choose(ranking, self.k)
        scores = jax.nn.sigmoid(logits) if self.k == 1 else jax.nn.softmax(logits)
        weights = jnp.take_along_axis(scores, experts, axis=1)
        return self._finish(logits, experts, weights, jnp.zeros((), logits.dtype), context)

    def _expert_factors(self, logits: Float[Array, "T E"], context: Context) -> Float[Array, " E"]:
        tokens, num_experts = logits.shape
        real = context.real(tokens)[:, None]
        count = jnp.maximum(context.sum(real.sum()), 1)
        # The token factors absorb this shift, without which exp would overflow.
        kernel = jnp.where(real, jnp.exp(logits - logits.max(1, keepdims=True)), 0)

        def iterate(carry: _Carry) -> _Carry:
            old, _, done = carry
            token_factors = 1 / (count * ((kernel * old).sum(1, keepdims=True) + _EPS))
            new = 1 / (num_experts * (context.sum((kernel * token_factors).sum(0)) + _EPS))
            return new, jnp.abs(new - old).mean(), done + 1

        def unsettled(carry: _Carry) -> Array:
            _, change, done = carry
            return (change > self.tolerance) & (done < self.max_iterations)

        # The first iteration stands outside the loop to give the carry its type under shard_map.
        first = iterate((jnp.ones(num_experts, logits.dtype), jnp.zeros(()), 0))
        return lax.while_loop(unsettled, iterate, first)[0]
