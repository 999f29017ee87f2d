"""Run an MoE layer under `jax.set_mesh`, and route whole rows under context parallelism."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Integer

from jaxmoe.errors import UsageError
from jaxmoe.layers.params import expert_split
from jaxmoe.layers.state import assign, changes, entries, snapshot
from jaxmoe.mesh import Grid, MeshShape, context_size, expert_axes, join_sequence, split_sequence
from jaxmoe.routing import Context, Routing, Stats


def call_on_mesh(
    layer: nnx.Module,
    mesh: AbstractMesh,
    x: Float[Array, "B ... D"],
    mask: Bool[Array, "B ..."],
    routes: Integer[Array, "B ... K"] | None,
    router_input: Float[Array, "B ... D"] | None,
    **options: Any,
) -> tuple[Float[Array, "B ... D"], Stats]:
    """Call `layer` in its own `shard_map`, with the batch and the experts split over the mesh."""
    shape = MeshShape.of(mesh)
    if shape.context > 1 or shape.pipeline > 1:
        raise UsageError(
            f"A mesh of {shape} needs a Trainer, for context or pipeline parallelism. "
            f"Under jax.set_mesh, use jaxmoe.make_mesh({MeshShape(shape.data, shape.expert)})."
        )
    graph, state = nnx.split(layer)
    values, structure = jax.tree.flatten(state)
    splits = [expert_split(entry, mesh, 0) for entry in entries(state)]
    width = shape.expert
    owners, rows = expert_axes(mesh, width), P(Grid.of(mesh).rows)
    specs = [P(*[None] * dim, owners) if ways > 1 else P() for dim, ways in splits]

    def on_device(values: list, batch: tuple) -> tuple:
        local: Any = nnx.merge(graph, jax.tree.unflatten(structure, values), copy=True)
        before = snapshot(local)
        y, stats = local(*batch[:3], router_input=batch[3], **options)
        by_token = {name: getattr(stats.layers[0], name) for name in ("routes", "norms")}
        return y, by_token, _with(stats, dict.fromkeys(by_token)), changes(local, before)

    def run(values: list, batch: tuple) -> tuple:
        # The user's mesh cannot be factored inside their `jit`, so experts that are fewer than
        # the devices are replicated. Autodiff sums the copies' gradients.
        values = [
            jnp.concatenate([value] * (width // ways), dim) if 1 < ways < width else value
            for value, (dim, ways) in zip(values, splits, strict=True)
        ]
        # Masked rows fill the batch up to a multiple of the devices.
        spare = -len(x) % mesh.size
        batch = jax.tree.map(lambda v: jnp.pad(v, [(0, spare)] + [(0, 0)] * (v.ndim - 1)), batch)
        sharded = jax.shard_map(on_device, in_specs=(specs, rows), out_specs=(rows, rows, P(), P()))
        y, by_token, stats, changed = sharded(values, batch)
        return *jax.tree.map(lambda v: v[: len(x)], (y, by_token)), stats, changed

    if mesh.explicit_axes:
        spec = jax.typeof(x).sharding.spec
        run = jax.sharding.auto_axes(run, out_sharding=(spec, P(*spec[:-1]), P(), P()))
    y, by_token, stats, changed = jax.jit(run)(values, (x, mask, routes, router_input))
    assign(layer, changed)
    return y, _with(stats, by_token)


def _with(stats: Stats, fields: dict[str, Any]) -> Stats:
    return stats.map(lambda layer: dataclasses.replace(layer, **fields))


@dataclass(frozen=True)
class SplitRows:
    """Converts per-token arrays between this device's parts of rows and whole rows.

    Under context parallelism a layer holds a part of each row, but its router must see whole rows,
    or its per-sequence options would change. Otherwise every method returns its argument.

    Attributes:
        shape: The shape of this device's tokens before they were flattened, `[rows, part, ...]`.
    """

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if context_size() > 1 and len(self.shape) < 2:
            raise UsageError(
                f"With context={context_size()} a router must put each row together again: "
                "give the layer [rows, part, d_model], not [tokens, d_model]."
            )

    def join(self, tree: Any) -> Any:
        """Gather this device's tokens into whole rows."""
        return self._by_row(join_sequence, tree)

    def split(self, tree: Any) -> Any:
        """Take this device's part of whole rows: the inverse of `join`."""
        return self._by_row(split_sequence, tree)

    def contexts(self, context: Context) -> tuple[Context, Context]:
        """Return contexts for `perturb_input`, which sees parts, and for the router's call."""
        if (parts := context_size()) == 1:
            return context, context
        assert context.mask is not None
        assert context.sequence_length is not None
        tokens, offset = len(context.mask), context.offset * parts
        local = _replace(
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
        return local, whole

    def local_routing(self, routing: Routing) -> Routing:
        """Keep the part of a whole-row routing that concerns this device's tokens."""
        by_token = {name: vars(routing)[name] for name in ("experts", "weights", "kept", "logits")}
        return dataclasses.replace(routing, **self.split(by_token))

    def _by_row(self, function: Any, tree: Any) -> Any:
        def apply(x: jax.Array) -> jax.Array:
            return function(x.reshape(self.shape[0], -1, *x.shape[1:])).reshape(-1, *x.shape[1:])

        return jax.tree.map(apply, tree) if context_size() > 1 else tree


def _replace(context: Context, **changes: Any) -> Context:
    # `dataclasses.replace` would read `key`, and `Context` would record it as used.
    return Context(**vars(context) | changes)
