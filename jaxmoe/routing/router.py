"""The base class of routers."""

from collections.abc import Callable

from jaxtyping import Array, Float

from jaxmoe.errors import UsageError
from jaxmoe.routing.context import Context, Routing

RouterLike = Callable[..., Routing]


class Router:
    """Chooses each token's experts. Subclass it and write `__call__`; the rest is optional.

    A router with parameters also subclasses `nnx.Module`, and finds the hidden states in
    `context.hidden`. A plain function with `__call__`'s arguments is a router too.

    Attributes:
        bias_rate: Unless it is None, the layer keeps a selection bias and passes it as `bias`,
            and the trainer moves it against the load by this much each step.
        random: Whether the context must carry a key. False spares the layer its random state.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import jaxmoe
        >>> class Best(jaxmoe.Router):
        ...     random = False
        ...     def __call__(self, logits, bias=None, *, context=None):
        ...         experts = context.choose(logits, 1)
        ...         weights = jnp.take_along_axis(jax.nn.sigmoid(logits), experts, axis=1)
        ...         return jaxmoe.Routing(experts, weights)
        >>> Best()(jnp.array([[0.0, 2.0, 1.0]]), context=jaxmoe.Context()).experts.tolist()
        [[1]]
    """

    bias_rate: float | None = None
    random: bool = True

    def __call__(
        self,
        logits: Float[Array, "T E"],
        bias: Float[Array, " E"] | None = None,
        *,
        context: Context | None = None,
    ) -> Routing:
        """Route one device's tokens, given the logits of the layer's gate."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    def check(self, num_experts: int) -> None:
        """Refuse a number of experts that this router cannot choose from, as a layer is built."""

    def perturb_input(self, x: Float[Array, "T D"], context: Context) -> Float[Array, "T D"]:
        """What the layer's gate sees of its input."""
        return x


def as_router(router: RouterLike) -> Router:
    """`router` as a `Router`, whatever callable it is."""
    if not callable(router) or isinstance(router, type):
        raise UsageError(f"router must be a router, such as TopK(2), not {router!r}.")
    return router if isinstance(router, Router) else _Adapter(router)


class _Adapter(Router):
    """Any other callable, with those of `Router`'s members that it has."""

    def __init__(self, router: RouterLike) -> None:
        self._router = router
        for name in ("bias_rate", "random", "check", "perturb_input"):
            if hasattr(router, name):
                setattr(self, name, getattr(router, name))

    def __call__(
        self,
        logits: Float[Array, "T E"],
        bias: Float[Array, " E"] | None = None,
        *,
        context: Context | None = None,
    ) -> Routing:
        return self._router(logits, bias, context=context)
