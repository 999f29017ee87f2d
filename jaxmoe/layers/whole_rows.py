"""Under context parallelism a layer holds a part of each row, but its router sees whole rows.

Routing each part by itself would change whatever a router does for each sequence.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxmoe.errors import UsageError
from jaxmoe.mesh import Grid, context_size, join_sequence, split_sequence
from jaxmoe.routing import Context, Routing


@dataclass(frozen=True)
class RowParts:
    """Moves arrays with an entry for each token between this device's parts and whole rows.

    Without context parallelism, every method returns its argument.

    Attributes:
        shape: That of this device's tokens before they were flattened, `[rows, part, ...]`.
    """

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if context_size() > 1 and len(self.shape) < 2:
            raise UsageError(
                f"With context={context_size()} a router must put each row together again: "
                "give the layer [rows, part, d_model], not [tokens, d_model]."
            )

    def join(self, tree: Any) -> Any:
        """From this device's tokens to those of its whole rows."""
        return self._by_row(join_sequence, tree)

    def split(self, tree: Any) -> Any:
        """The inverse of `join`."""
        return self._by_row(split_sequence, tree)

    def contexts(self, context: Context) -> tuple[Context, Context]:
        """What `context` becomes for `perturb_input`, which sees parts, and for the router."""
        if (parts := context_size()) == 1:
            return context, context
        assert context.mask is not None
        assert context.sequence_length is not None
        tokens, offset = len(context.mask), context.offset * parts
        own = _replace(
            context,
            sequence_length=None,
            offset=offset + self.split(jnp.arange(tokens * parts)) - jnp.arange(tokens),
            axes=Grid.current().tokens,
        )
        whole = _replace(
            context,
            mask=self.join(context.mask),
            sequence_length=context.sequence_length * (parts if len(self.shape) == 2 else 1),
            offset=offset,
            replay=self.join(context.replay),
            hidden=self.join(context.hidden),  # it is sent only if the router reads it
        )
        return own, whole

    def own_choices(self, routing: Routing) -> Routing:
        """What the router decided for this device's tokens."""
        by_token = {
            name: getattr(routing, name) for name in ("experts", "weights", "kept", "logits")
        }
        return dataclasses.replace(routing, **self.split(by_token))

    def _by_row(self, function: Any, tree: Any) -> Any:
        def apply(x: jax.Array) -> jax.Array:
            return function(x.reshape(self.shape[0], -1, *x.shape[1:])).reshape(-1, *x.shape[1:])

        return jax.tree.map(apply, tree) if context_size() > 1 else tree


def _replace(context: Context, **changes: Any) -> Context:
    # `dataclasses.replace` would read the key, which counts as using it.
    return Context(**vars(context) | changes)
