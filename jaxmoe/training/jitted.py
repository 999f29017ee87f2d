"""The trainer's programs under `jax.jit`, with the shardings of their results."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmoe.sharding.bucketing import Buckets
from jaxmoe.sharding.reduction import Tensors
from jaxmoe.training.batch import put
from jaxmoe.training.loss import Metrics
from jaxmoe.training.state.layout import Logical, from_logical, logical_shardings, to_logical
from jaxmoe.training.state.train_state import TrainState
from jaxmoe.training.step import StepFunctions
from jaxmoe.workarounds.flags import run_once_options, step_options
from jaxmoe.workarounds.programs import wait_on_cpus

Tree = TypeVar("Tree")
_PARTS = 12  # offloaded state is initialised in about this many programs


class JittedFunctions:
    """Every program that a trainer runs. Each is compiled on its first use, under `mesh`.

    Attributes:
        shapes: A state's shapes, dtypes and shardings, without LoRA's base.
        placed_shapes: The same once its experts have moved. A program compiles once for each.
    """

    def __init__(self, functions: StepFunctions, products: Callable[[], AbstractContextManager]):
        """Jit `functions`. `products()` is the context that sets the matmul precision."""
        layout, model = functions.state_layout, functions.state_layout.abstract_model
        self._functions, self.mesh = functions, layout.mesh
        with jax.set_mesh(self.mesh):
            shapes = jax.eval_shape(functions.init, layout.master_shapes, model.buffer_shapes())
        state, replicated = layout.shardings(shapes), NamedSharding(self.mesh, P())
        self.shapes = _with_shardings(shapes, state)
        tables: Any = layout.experts.table_shapes()
        self.placed_shapes = dataclasses.replace(self.shapes, placement=tables)
        self._logical = logical_shardings(layout)
        params = self._logical["params"]
        placed_or_not = dataclasses.replace(state, placement=replicated)  # type: ignore[arg-type]
        grads = {n: NamedSharding(self.mesh, lay.logical_spec) for n, lay in layout.layouts.items()}

        def precise(function: Callable) -> Callable:
            @functools.wraps(function)
            def traced(*args: Any) -> Any:
                with products():
                    return function(*args)

            return traced

        def step(state: TrainState, batch: Any, base: Tensors) -> tuple[TrainState, Metrics]:
            # As an argument of its own the base is neither donated nor returned, so never copied.
            state, metrics = functions.step(dataclasses.replace(state, base=base), batch)
            return dataclasses.replace(state, base={}), metrics

        offloads = any(tensor.offloaded for tensor in layout.layouts.values())
        options = step_options(self.mesh, offloads)
        forward = functools.partial(jax.jit, compiler_options=options if offloads else None)
        self.init = jax.jit(
            lambda key: functions.init(*model.values(key)),
            out_shardings=state,
            compiler_options=run_once_options(self.mesh),
        )
        self.step = jax.jit(
            precise(step),
            out_shardings=(placed_or_not, replicated),
            donate_argnums=0,
            compiler_options=options,
        )
        self.evaluate = forward(precise(functions.evaluate))
        self.predict = forward(
            precise(functions.predict), static_argnums=0, out_shardings=replicated
        )
        self.gradients = jax.jit(precise(functions.gradients), out_shardings=(replicated, grads))
        self.model_arrays = jax.jit(
            lambda state: (layout.read_params(state, list(params)), state.buffers),
            out_shardings=(params, replicated),
        )
        self.to_logical = jax.jit(
            functools.partial(to_logical, layout), out_shardings=self._logical
        )
        self.from_logical = jax.jit(functools.partial(from_logical, layout), out_shardings=state)

    def run(self, program: Callable, *args: Any) -> Any:
        """Call `program` under the mesh, and on CPUs wait for its result."""
        with jax.set_mesh(self.mesh):
            return wait_on_cpus(program(*args), self.mesh)

    def first_state(self, seed: int, given: Tensors, buffers: Tensors) -> TrainState:
        """Build the first state, sharded and without the base. `seed` draws what is not given."""
        layout, shardings = self._functions.state_layout, self._logical["params"]
        key = jax.random.key(seed)
        if not (given or layout.zero.offload):
            return jax.block_until_ready(self.run(self.init, key))
        params = {name: put(given[name], s) for name, s in shardings.items() if name in given}
        buffers = {name: put(x, self._logical["state"]) for name, x in buffers.items()}
        if missing := {name: s for name, s in shardings.items() if name not in given}:

            def draw(key: jax.Array) -> tuple[Tensors, Tensors]:
                params, buffers = layout.abstract_model.values(key)
                return {name: params[name] for name in missing}, {} if given else buffers

            drawn = self.run(jax.jit(draw, out_shardings=(missing, self._logical["state"])), key)
            params, buffers = params | drawn[0], buffers | drawn[1]
        with jax.set_mesh(self.mesh):
            return _run_in_parts(self._functions.init, (params, buffers), self.shapes)

    def logical_shapes(self) -> Logical:
        """Return the shapes, dtypes and shardings of `to_logical`'s arrays."""
        with jax.set_mesh(self.mesh):
            shapes = self.to_logical.eval_shape(self.shapes)
        return _with_shardings(shapes, jax.tree.broadcast(self._logical, shapes))


def _with_shardings(shapes: Any, shardings: Any) -> Any:
    return jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings
    )


def _run_in_parts(program: Callable[..., Tree], args: tuple, shapes: Tree) -> Tree:
    """Run `program(*args)` into the shardings of `shapes`, a few offloaded results at a time.

    Offloaded results are still computed on the devices, where they might not all fit at once.
    """
    leaves, structure = jax.tree.flatten(shapes)
    on_host = [i for i, x in enumerate(leaves) if x.sharding.memory_kind == "pinned_host"]
    sizes = [leaves[i].size * leaves[i].dtype.itemsize for i in on_host]
    groups = Buckets(sum(sizes) // _PARTS + 1).plan(sizes, itemsize=1, group_size=1).groups
    parts = [[on_host[i] for i in group] for group in groups]
    traced_once = jax.jit(program)
    results: dict[int, jax.Array] = {}
    for part in [*parts, sorted(set(range(len(leaves))) - set(on_host))]:

        def some(*args: Any, part: list[int] = part) -> list[jax.Array]:
            everything = jax.tree.leaves(traced_once(*args))
            return [everything[i] for i in part]

        made = jax.jit(some, out_shardings=[leaves[i].sharding for i in part])(*args)
        results.update(zip(part, jax.block_until_ready(made), strict=True))
    return jax.tree.unflatten(structure, [results[i] for i in range(len(leaves))])
