"""The steps that the built-in routers share, before and after they choose."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer

from jaxmoe.errors import UsageError, check_count
from jaxmoe.routing.balance import clean, z_loss
from jaxmoe.routing.capacity import Capacity
from jaxmoe.routing.context import Context, Routing
from jaxmoe.routing.noise import Gaussian, Jitter
from jaxmoe.routing.router import Router


class BuiltInRouter(Router):
    """Checks, noise, padding and capacity, for a frozen dataclass with these three fields."""

    k: int
    capacity: Capacity | None
    noise: Jitter | Gaussian | None

    def __post_init__(self) -> None:
        check_count("The router's k", self.k)
        if not isinstance(self.capacity, Capacity | None):
            raise UsageError(f"capacity must be a Capacity(factor) or None, not {self.capacity!r}.")
        if not isinstance(self.noise, Jitter | Gaussian | None):
            raise UsageError(f"noise must be a Jitter(), a Gaussian() or None, not {self.noise!r}.")

    @property
    def random(self) -> bool:  # type: ignore[override]
        """Whether the context must carry a key."""
        drops_randomly = self.capacity is not None and self.capacity.drop == "random"
        return self.noise is not None or drops_randomly

    def check(self, num_experts: int) -> None:
        """Refuse a number of experts that this router cannot choose from."""
        if self.k > num_experts:
            raise UsageError(
                f"The router cannot choose k={self.k} of {num_experts} experts. "
                f"Use k of at most {num_experts}, or more experts."
            )

    def perturb_input(self, x: Float[Array, "T D"], context: Context) -> Float[Array, "T D"]:
        """What the gate sees of the layer's input."""
        return self._add_noise(x, "input", context)

    def _add_noise(self, x: Float[Array, "T N"], on: str, context: Context) -> Float[Array, "T N"]:
        if self.noise is None or not context.training:
            return x
        target = self.noise.on if isinstance(self.noise, Jitter) else "logits"
        return self.noise(x, context) if target == on else x

    def _prepare(self, logits: Float[ArrayLike, "T E"], context: Context) -> Float[Array, "T E"]:
        logits = jnp.asarray(logits)
        if logits.ndim != 2:
            raise UsageError(f"A router takes logits of [tokens, experts], not {logits.shape}.")
        if context.mask is not None and context.mask.shape != logits.shape[:1]:
            raise UsageError(f"The mask has shape {context.mask.shape}, not ({len(logits)},).")
        self.check(logits.shape[1])
        return self._add_noise(clean(logits, context), "logits", context)

    def _finish(
        self,
        logits: Float[Array, "T E"],
        experts: Integer[Array, "T K"],
        weights: Float[Array, "T K"],
        balance_loss: Float[Array, ""],
        context: Context,
    ) -> Routing:
        if self.capacity is None:
            kept = jnp.broadcast_to(context.real(len(logits))[:, None], experts.shape)
        else:
            kept = self.capacity.keep(experts, weights, logits.shape[1], context)
        weights = jnp.where(kept, weights, 0)
        return Routing(experts, weights, balance_loss, z_loss(logits, context), kept)
