"""The top-k router, whose options cover ColossalAI, Megatron, Mixtral, Qwen and DeepSeek."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxmoe.errors import UsageError, check_choice, check_count, check_positive, either
from jaxmoe.mesh import divisors
from jaxmoe.routing.balance import SCOPES, Scope, balance_loss
from jaxmoe.routing.base import BuiltInRouter
from jaxmoe.routing.capacity import Capacity
from jaxmoe.routing.context import Context, Routing
from jaxmoe.routing.noise import Gaussian, Jitter


@dataclass(frozen=True)
class TopK(BuiltInRouter):
    """Send each token to the `k` experts that score best, the lowest index on ties.

    Top-k gating is from Shazeer et al. (arXiv:1701.06538); sigmoid scores, group-limited routing
    and the selection bias are as in DeepSeek-V3 (arXiv:2412.19437).

    Attributes:
        k: The experts that a token goes to.
        score: What turns logits into weights.
        renormalize: Make a token's weights sum to 1, before any drop. By default, when k > 1.
        scale: Multiplies the weights, after renormalising.
        groups: Split the experts into this many equal, contiguous groups.
        top_groups: A token chooses only within this many of the groups, its best.
        capacity: A limit for each expert. Without one, nothing is dropped.
        noise: Applied in training only.
        balance: The tokens that the balance loss balances together.
        bias_rate: None for no selection bias. Otherwise the layer keeps one, which steers the
            choice but not the weights, and the trainer moves it by this much each step.
        group_top: A group ranks by the sum of this many of its best scores. By default
            `k // top_groups` as in Megatron; transformers' DeepSeek-V3 has 2.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxmoe
        >>> routing = jaxmoe.TopK(2)(jnp.array([[1.0, 0.0, 1.0, -1.0]]))
        >>> routing.experts.tolist(), routing.weights.tolist()
        ([[0, 2]], [[0.5, 0.5]])
    """

    k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool | None = None
    scale: float = 1.0
    groups: int | None = None
    top_groups: int | None = None
    capacity: Capacity | None = None
    _: KW_ONLY
    noise: Jitter | Gaussian | None = None
    balance: Scope = "global"
    bias_rate: float | None = None
    group_top: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("The router's score", self.score, ("softmax", "sigmoid"))
        check_choice("The router's renormalize", self.renormalize, (True, False, None))
        check_choice("The router's balance", self.balance, SCOPES)
        check_positive("The router's scale", self.scale)
        if self.bias_rate is False or self.bias_rate not in (None, 0):
            check_positive("The router's bias_rate, unless 0 or None,", self.bias_rate)
        self._check_groups()
        if self.renormalize is None:
            object.__setattr__(self, "renormalize", self.k > 1)
        if self.renormalize and self.k == 1:
            warnings.warn(
                "With k=1, renormalize=True makes every weight the same, so the task loss cannot "
                "train the router. Use renormalize=False, or k of at least 2.",
                stacklevel=3,
            )

    def _check_groups(self) -> None:
        for name in ("groups", "top_groups", "group_top"):
            if getattr(self, name) is not None:
                check_count(f"The router's {name}", getattr(self, name))
        if self.groups is None or self.top_groups is None:
            if self.groups or self.top_groups or self.group_top:
                raise UsageError(
                    "Group-limited routing needs both groups and top_groups, but has "
                    f"groups={self.groups} and top_groups={self.top_groups}."
                )
        elif self.top_groups > self.groups:
            raise UsageError(
                f"The router cannot keep top_groups={self.top_groups} of groups={self.groups}. "
                f"Use top_groups of at most {self.groups}."
            )

    def check(self, num_experts: int) -> None:
        """Refuse a number of experts that this router cannot choose from."""
        super().check(num_experts)
        if self.groups is None or self.top_groups is None:
            return
        size, rest = divmod(num_experts, self.groups)
        if rest:
            raise UsageError(
                f"{num_experts} experts cannot form {self.groups} equal groups. "
                f"Use groups={either(divisors(num_experts))}."
            )
        if self.k > self.top_groups * size:
            raise UsageError(
                f"top_groups={self.top_groups} groups of {size} experts hold fewer than "
                f"k={self.k}. Use top_groups of at least {-(-self.k // size)}, or a smaller k."
            )
        if (self.group_top or 1) > size:
            raise UsageError(
                f"group_top={self.group_top} is more than a group's {size} experts. "
                f"Use at most {size}."
            )

    def __call__(
        self,
        logits: Float[ArrayLike, "T E"],
        bias: Float[ArrayLike, " E"] | None = None,
        *,
        context: Context | None = None,
    ) -> Routing:
        context = context or Context()
        logits = self._prepare(logits, context)
        softmax = self.score == "softmax"
        # Normalising is a softmax of these, which stays finite where the scores underflow.
        log_scores = logits if softmax else jax.nn.log_sigmoid(logits)
        probs = jax.nn.softmax(log_scores)
        scores = probs if softmax else jax.nn.sigmoid(logits)

        if bias is None and self.groups is None:
            # Logits rank as the scores do, and do not round to ties.
            experts = unsteered = context.choose(logits, self.k)
        else:
            experts = context.choose(self._steer(logits, scores, bias), self.k)
            unsteered = Context().choose(logits, self.k)

        if self.renormalize:
            weights = jax.nn.softmax(jnp.take_along_axis(log_scores, experts, axis=1))
        else:
            weights = jnp.take_along_axis(scores, experts, axis=1)
        balance = balance_loss(probs, unsteered, context, scope=self.balance)
        return self._finish(logits, experts, weights * self.scale, balance, context)

    def _steer(
        self,
        logits: Float[Array, "T E"],
        scores: Float[Array, "T E"],
        bias: Float[ArrayLike, " E"] | None,
    ) -> Float[Array, "T E"]:
        """The scores to choose by: biased, and minus infinity outside each token's best groups."""
        tokens, num_experts = logits.shape
        if bias is not None:
            bias = jnp.asarray(bias)
            if bias.shape != (num_experts,):
                raise UsageError(f"The bias has shape {bias.shape}, not ({num_experts},).")
            scores = scores + bias
        elif self.score == "softmax" and self.renormalize:
            scores = logits  # Megatron takes this softmax after the choice, so groups sum logits.
        if self.groups is None or self.top_groups is None:
            return scores
        grouped = lax.stop_gradient(scores).reshape(tokens, self.groups, num_experts // self.groups)
        best, _ = lax.top_k(grouped, self.group_top or max(self.k // self.top_groups, 1))
        _, chosen = lax.top_k(best.sum(-1), self.top_groups)
        allowed = (chosen[:, None, :] == jnp.arange(self.groups)[:, None]).any(-1, keepdims=True)
        return jnp.where(allowed, grouped, -jnp.inf).reshape(tokens, num_experts)
