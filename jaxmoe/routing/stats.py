"""Routing statistics: auxiliary losses, expert loads and drops, for each layer and overall."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer

from jaxmoe.errors import UsageError
from jaxmoe.mesh import Grid, total, varies_over
from jaxmoe.routing.protocol import Routing


@dataclass(frozen=True)
class LayerPath:
    """The path, in a trainer's model, of the `MoE` that some statistics come from.

    All compare equal, so that different layers' statistics have the same pytree structure.
    """

    path: str | None = field(default=None, compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerStats:
    """One layer's statistics, over all devices' real tokens. A `Stack` adds a leading axis.

    Attributes:
        balance_loss: 1 at perfect balance.
        z_loss: The mean squared logsumexp of the logits.
        entropy: The mean entropy of the logits' softmax, in nats.
        probs: The mean of that softmax.
        load: The rows that each expert served, after drops.
        dropped: The choices that capacity dropped.
        rounds: The rounds that the dispatcher took.
        routes: The experts that this device's tokens chose. A step's metrics leave them out.
        origin: Tells `Trainer.rebalance` which layer this is.
        norms: For each of `routes`, its weight times the norm of its expert's output, or -1 if no
            expert served it. Only a call with `measure=True` has them.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxmoe
        >>> def call(x):
        ...     return jaxmoe.MoE(8, 16, 4, rngs=nnx.Rngs(0))(x)[1].layers[0]
        >>> layer = jax.eval_shape(call, jnp.ones((2, 5, 8)))
        >>> layer.load.shape, layer.routes.shape
        ((4,), (2, 5, 2))
    """

    balance_loss: Float[Array, "*depth"]
    z_loss: Float[Array, "*depth"]
    entropy: Float[Array, "*depth"]
    probs: Float[Array, "*depth E"]
    load: Int[Array, "*depth E"]
    dropped: Int[Array, "*depth"]
    rounds: Int[Array, "*depth"]
    routes: Integer[Array, "... K"] | None = None
    origin: LayerPath = field(default=LayerPath(), repr=False, metadata={"static": True})
    norms: Float[Array, "... K"] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stats:
    """The statistics of any number of MoE layers. `a + b` joins two; `Stats()` has none.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxmoe
        >>> layer = jaxmoe.LayerStats(
        ...     *jnp.ones(3), probs=jnp.ones(2) / 2, load=jnp.array([4, 2]),
        ...     dropped=jnp.int32(2), rounds=jnp.int32(1),
        ... )
        >>> stats = jaxmoe.Stats((layer,)) + jaxmoe.Stats((layer,))
        >>> len(stats.layers), stats.load.tolist(), float(stats.drop_rate)
        (2, [8, 4], 0.25)
    """

    parts: tuple["LayerStats | Stats", ...] = ()
    # A Stack's parts stay stacked, so that the program does not grow with its depth.
    depth: int | None = field(default=None, metadata={"static": True})

    @staticmethod
    def join(tree: Any) -> "Stats":
        """Join every `Stats` in a list or other pytree, in order."""
        parts = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Stats))
        if not all(isinstance(part, Stats) for part in parts):
            raise UsageError(
                f"Expected the stats that MoE layers return, or None, not {type(tree).__name__}."
            )
        return Stats(tuple(parts))

    def __add__(self, other: "Stats | None") -> "Stats":
        return Stats.join([self, other])

    def __radd__(self, other: int | None) -> "Stats":
        return Stats.join([other or None, self])  # `sum` starts from 0

    @property
    def layers(self) -> list[LayerStats]:
        """List each layer's statistics, in the order of the calls."""
        if self.depth is not None:
            blocks = (jax.tree.map(operator.itemgetter(i), self.parts) for i in range(self.depth))
            return [layer for block in blocks for layer in Stats(block).layers]
        nested = (part.layers if isinstance(part, Stats) else [part] for part in self.parts)
        return [layer for layers in nested for layer in layers]

    @property
    def balance_loss(self) -> Float[Array, ""]:
        """Return the mean balance loss over layers; 0 with none."""
        return self._mean("balance_loss")

    @property
    def z_loss(self) -> Float[Array, ""]:
        """Return the mean z-loss over layers; 0 with none."""
        return self._mean("z_loss")

    @property
    def entropy(self) -> Float[Array, ""]:
        """Return the mean router entropy over layers; 0 with none."""
        return self._mean("entropy")

    @property
    def load(self) -> Int[Array, " E"]:
        """Sum each expert's load over the layers, which must have the same number of experts."""
        loads = [load.reshape(-1, load.shape[-1]) for load in self._values("load")]
        counts = sorted({load.shape[-1] for load in loads})
        if len(counts) > 1:
            raise UsageError(f"The layers have {counts} experts: read stats.layers[i].load.")
        return jnp.concatenate(loads).sum(0) if loads else jnp.zeros(0, jnp.int32)

    @property
    def dropped(self) -> Int[Array, ""]:
        """Count the dropped choices of all layers."""
        return self._flat("dropped", jnp.int32).sum()

    @property
    def drop_rate(self) -> Float[Array, ""]:
        """Return the fraction of all layers' choices that were dropped."""
        dropped = self._flat("dropped").sum()
        return dropped / jnp.maximum(dropped + self._flat("load").sum(), 1)

    @property
    def rounds(self) -> Int[Array, ""]:
        """Return the most dispatch rounds that any layer took."""
        return self._flat("rounds", jnp.int32).max(initial=0)

    @property
    def routes(self) -> list[Integer[Array, "... K"] | None]:
        """List each layer's chosen experts, which its `routes` argument can replay."""
        return [layer.routes for layer in self.layers]

    def map(self, f: Callable[..., LayerStats], *others: "Stats") -> "Stats":
        """Apply `f` to each `LayerStats`, stacked or not, and its counterparts in `others`."""
        return jax.tree.map(f, self, *others, is_leaf=_is_layer)

    def with_routes(self, f: Callable[[Array], Array | None]) -> "Stats":
        """Return a copy with `f` applied to each layer's routes."""
        return self.map(lambda layer: dataclasses.replace(layer, routes=f(layer.routes)))

    def _values(self, name: str) -> list[Array]:
        return [getattr(layer, name) for layer in jax.tree.leaves(self, is_leaf=_is_layer)]

    def _flat(self, name: str, dtype: Any = jnp.float32) -> Array:
        values = [value.ravel().astype(dtype) for value in self._values(name)]
        return jnp.concatenate(values) if values else jnp.zeros(0, dtype)

    def _mean(self, name: str) -> Float[Array, ""]:
        values = self._flat(name)
        return values.sum() / max(values.size, 1)


def layer_stats(
    logits: Float[Array, "T E"],
    routing: Routing,
    real: Bool[Array, " T"],
    kept: Bool[Array, "T K"],
    rounds: Int[Array, ""],
    batch: tuple[int, ...],
) -> LayerStats:
    """Compute a layer's statistics over all devices. `batch` is the local tokens' shape."""
    if routing.logits is not None:
        logits = routing.logits
    count = logits.shape[1]
    probs = jax.nn.softmax(logits)
    entropy = -(probs * jax.nn.log_softmax(logits)).sum(-1)
    load, dropped, tokens, devices, entropy, probs = total(
        (
            jnp.bincount(jnp.where(kept, routing.experts, count).ravel(), length=count + 1)[:count],
            (real[:, None] & ~kept).sum(),
            real.sum(),
            real.any().astype(jnp.int32),
            jnp.where(real, entropy, 0).sum(),
            jnp.where(real[:, None], probs, 0).sum(0),
        )
    )

    def over_devices(loss: Any) -> Float[Array, ""]:
        loss = jnp.asarray(loss, logits.dtype)
        if varies_over(loss).isdisjoint(Grid.current().tokens):
            return loss
        return total(jnp.where(real.any(), loss, 0)) / jnp.maximum(devices, 1)

    return LayerStats(
        balance_loss=over_devices(routing.balance_loss),
        z_loss=over_devices(routing.z_loss),
        entropy=entropy / jnp.maximum(tokens, 1),
        probs=probs / jnp.maximum(tokens, 1),
        load=load,
        dropped=dropped,
        rounds=rounds,
        routes=routing.experts.reshape(*batch, -1),
    )


def imbalance(loads: Iterable[Any]) -> float:
    """Return the busiest expert's load over the mean, in the worst layer; 1 is perfect balance.

    Examples:
        >>> from jaxmoe.routing import imbalance
        >>> imbalance([[4, 4], [6, 2, 0, 0]])
        3.0
    """
    layers = [np.asarray(load, float) for load in loads]
    ratios = [load.max() * load.size / load.sum() for load in layers if load.any()]
    return float(max(ratios, default=1))


def _is_layer(node: object) -> bool:
    return isinstance(node, LayerStats)
