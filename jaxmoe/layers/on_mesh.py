"""Run a layer under `jax.set_mesh`, in a `shard_map` of its own."""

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
from jaxmoe.mesh import Grid, MeshShape, expert_axes
from jaxmoe.routing import Stats


def call_on_mesh(
    layer: nnx.Module,
    mesh: AbstractMesh,
    x: Float[Array, "B ... D"],
    mask: Bool[Array, "B ..."],
    routes: Integer[Array, "B ... K"] | None,
) -> tuple[Float[Array, "B ... D"], Stats]:
    """Split the batch over all devices and the experts over theirs, and call `layer` on each."""
    shape = MeshShape.of(mesh)
    if shape.context > 1 or shape.pipeline > 1:
        raise UsageError(
            f"A mesh of {shape} needs a Trainer, which alone shares out rows and blocks. "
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
        y, stats = local(*batch)
        return y, stats.routes[0], stats.with_routes(lambda _: None), changes(local, before)

    def run(values: list, batch: tuple) -> tuple:
        # The user's mesh cannot be refined from inside their `jit`, so too few experts are
        # repeated to fill its axis. Autodiff sums the copies' gradients.
        values = [
            jnp.concatenate([value] * (width // ways), dim) if 1 < ways < width else value
            for value, (dim, ways) in zip(values, splits, strict=True)
        ]
        # Masked rows fill the batch up to a multiple of the devices.
        spare = -len(x) % mesh.size
        batch = jax.tree.map(lambda v: jnp.pad(v, [(0, spare)] + [(0, 0)] * (v.ndim - 1)), batch)
        sharded = jax.shard_map(on_device, in_specs=(specs, rows), out_specs=(rows, rows, P(), P()))
        y, chosen, stats, changed = sharded(values, batch)
        return y[: len(x)], chosen[: len(x)], stats, changed

    if mesh.explicit_axes:
        spec = jax.typeof(x).sharding.spec
        run = jax.sharding.auto_axes(run, out_sharding=(spec, P(*spec[:-1]), P(), P()))
    y, chosen, stats, changed = jax.jit(run)(values, (x, mask, routes))
    assign(layer, changed)
    return y, stats.with_routes(lambda _: chosen)
