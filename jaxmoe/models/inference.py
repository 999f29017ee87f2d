"""Shard a model over a mesh for inference: evaluation and generation."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jaxmoe.errors import UsageError
from jaxmoe.layers import Stack
from jaxmoe.layers.params import LookupTable, stacked_axes
from jaxmoe.layers.state import Path, entries, split_params
from jaxmoe.layers.weight_gather import WeightGather
from jaxmoe.mesh import Grid, MeshShape, make_mesh
from jaxmoe.models.transformer import Transformer
from jaxmoe.sharding.layout import TensorLayout, model_layouts
from jaxmoe.sharding.reduction import Reducer, Tensors
from jaxmoe.sharding.zero import Zero
from jaxmoe.training.state.base import shard_weight
from jaxmoe.utils.dtypes import matmul_precision


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InferenceModel:
    """A sharded model. By default each device holds its experts and all dense weights.

    Attributes:
        shards: The position in `arrays`, and the layout, of each weight that must be gathered.
    """

    arrays: list[Array]
    graph: nnx.GraphDef = field(metadata={"static": True})
    structure: Any = field(metadata={"static": True})
    specs: tuple[P, ...] = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})
    shards: tuple[tuple[int, TensorLayout], ...] = field(metadata={"static": True})

    @property
    def rows(self) -> P:
        """Return the batch's partitioning: by row, over all devices or context groups."""
        return P(Grid.of(self.mesh).rows or None)

    def place_batch(self, batch: Any) -> Any:
        """Shard `batch` by row. Every process must hold all of it."""
        return jax.device_put(batch, NamedSharding(self.mesh, self.rows))

    def on_devices(self, function: Callable, in_specs: tuple, out_specs: Any) -> Callable:
        """Wrap `function(model, *args)` in a `shard_map`, with the model in evaluation mode."""

        def on_device(arrays: list[Array], *args: Any) -> Any:
            model = self._merge(arrays)
            model.eval()
            is_wide = model.embed.embedding.dtype == jnp.float32
            with matmul_precision("fp32") if is_wide else nullcontext():
                return function(model, *args)

        specs = (list(self.specs), *in_specs)
        mapped = jax.shard_map(on_device, mesh=self.mesh, in_specs=specs, out_specs=out_specs)
        return lambda *args: mapped(self.arrays, *args)

    def _merge(self, arrays: list[Array]) -> Transformer:
        """Build the model on one device. Its stacks gather their shards a block at a time."""
        reducer = Reducer({str(n): layout for n, layout in self.shards}, Zero(3), {})

        def load(names: list[str], stored: Tensors, _: Any = None) -> list[Array]:
            shards = {name: x for name, x in stored.items() if name in reducer.layouts}
            whole = stored | reducer.gather(shards, to="invarying")
            return [whole[name] for name in names]

        stored = {str(n): x for n, x in enumerate(arrays)}
        # Weights outside the stacks are gathered together, as in training. The head's gather would
        # otherwise be free to run beside a block's, and Gloo can then mix up their messages.
        found = entries(jax.tree.unflatten(self.structure, arrays))
        outside = [str(n) for n, _ in self.shards if not _in_a_stack(found[n])]
        whole = dict(zip(outside, load(outside, {n: stored[n] for n in outside}), strict=True))
        # One by one, so that the compiler can remove the gathers of whole stacks.
        weights = [whole[n] if n in whole else load([n], {n: x})[0] for n, x in stored.items()]
        model = nnx.merge(self.graph, jax.tree.unflatten(self.structure, weights), copy=True)
        name_of = dict(zip(map(id, weights), stored, strict=True))
        for _, stack in nnx.iter_modules(model) if self.shards else ():
            if isinstance(stack, Stack):
                stacked = jax.tree.leaves(split_params(stack.block)[1])
                names = [name_of[id(x)] for x in stacked]
                stack.weight_gather = WeightGather(
                    inputs={name: stored[name] for name in names},
                    load=functools.partial(load, names),
                    stacked=stacked,
                    gathered=[n for n, name in enumerate(names) if name in reducer.layouts],
                    gathers=True,
                )
        return model


def _in_a_stack(param: Any) -> bool:
    return bool(stacked_axes(param)) and not isinstance(param, LookupTable)


def shard_for_inference(
    model: Transformer,
    mesh: Mesh | None = None,
    *,
    splits_rows: bool = False,
    sharded: bool = False,
) -> InferenceModel:
    """Shard `model` over `mesh`, which defaults to `default_mesh` of its weights.

    Pipeline stages become data parallelism. So do the devices of a context, unless the caller
    `splits_rows`, that is, supports context parallelism. With `sharded` all weights are stored as
    by ZeRO-3. Offloaded ones always are, and stay in host memory.
    """
    graph, state = nnx.split(model)
    arrays, structure = jax.tree.flatten(state)
    held = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    if any(x.is_deleted() for x in held):
        raise UsageError("The model's weights were donated. After a step, take a new trainer.view.")
    mesh = mesh or default_mesh(arrays[0])
    given = MeshShape.of(mesh)
    used = MeshShape(given.data, given.expert, given.context if splits_rows else 1)
    if used != given:
        mesh = make_mesh(**used.named(), devices=list(mesh.devices.flat))
    fine, by_path = model_layouts(model, mesh, shard=sharded)

    def layout_of(path: Path, _: Any) -> Any:
        return by_path.get(path, False)  # None would not be a leaf

    layouts = jax.tree.leaves(nnx.map_state(layout_of, state))
    shardings = [lay.sharding(fine, True) if lay else NamedSharding(fine, P()) for lay in layouts]
    shards = tuple((n, layout) for n, layout in enumerate(layouts) if layout and layout.cut)
    for n, layout in enumerate(layouts):
        if layout and (layout.padded or layout.offloaded):
            like = jax.ShapeDtypeStruct(layout.stored_shape, arrays[n].dtype, sharding=shardings[n])
            arrays[n] = shard_weight(arrays[n], layout, like)
    specs = tuple(sharding.spec for sharding in shardings)
    return InferenceModel(jax.device_put(arrays, shardings), graph, structure, specs, fine, shards)


def default_mesh(weight: Any = None) -> Mesh:
    """Return the mesh of `jax.set_mesh`, or else that of `weight`, or else one device."""
    if not (current := jax.sharding.get_mesh()).empty:
        return current
    if not isinstance(weight, jax.Array):
        return make_mesh(devices=jax.local_devices())
    if isinstance(weight.sharding, NamedSharding) and isinstance(weight.sharding.mesh, Mesh):
        return weight.sharding.mesh
    return make_mesh(devices=list(weight.devices()))
