"""The user's model as a graph and named arrays, and its adjustment for the trainer's step."""

import functools
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import DictKey, GetAttrKey
from jaxtyping import Array

from jaxmoe.errors import UsageError, some
from jaxmoe.layers import Fp32Param, MoE, Stack
from jaxmoe.layers.adapter import is_adapter, is_base
from jaxmoe.layers.packed import format_of, is_packed, widening_to
from jaxmoe.layers.params import ExpertSlots, RouterBias, RouterLoad
from jaxmoe.layers.state import Path, adopt_arrays, entries, path_name, split_params, variables
from jaxmoe.mesh import Grid
from jaxmoe.sharding.reduction import Tensors
from jaxmoe.training.precision import cast_floats, is_float

ModelSource = nnx.Module | Callable[[nnx.Rngs], nnx.Module]
_SPEED_SETTINGS = {"remat", "kernel", "dispatch", "split", "storage"}
# The shapes check these, which a config may spell in several ways.
_SHAPE_SETTINGS = {"num_kv_heads", "head_dim", "dense_hidden", "num_experts", "linear_attention"}
_SHAPE_SETTINGS |= {"branches"}


class AbstractModel:
    """A model's structure, with its parameters and buffers (all other state) listed by name.

    Attributes:
        model: The model, with shapes in place of arrays.
        params: Its parameters, in the order of their definition.
        dtype: The compute dtype.
        dtypes: Each parameter's compute dtype, which for some is float32 in any precision.
        trainable: The names of the parameters that get gradients.
        base: The names of LoRA's frozen base weights.
        frozen_statistics: The batch statistics and selection biases that no step changes.
        stacks: The parameter names of each outermost `Stack`, in the order of its pytree leaves.
        moe_layers: Its `MoE` modules, by path.
    """

    def __init__(self, source: ModelSource, dtype: Any, frozen: nnx.filterlib.Filter):
        self._shapes_only = isinstance(source, nnx.Module) and _is_abstract(source)
        self._source, self.dtype = source, dtype
        order: list[Path] = []

        def build() -> tuple:
            model = widening_to(self._build(jax.random.key(0)), dtype)
            # Built on tracers, because Flax treats shapes inside a tuple or dict as static data.
            self.train_graph = _step_graph(model, dtype, training=True)
            self.eval_graph = _step_graph(model, dtype, training=False)
            paths = {id(v): path for path, v in variables(model, nnx.Param).items()}
            order.extend(paths.pop(id(v)) for v in _as_defined(model, set()) if id(v) in paths)
            order.extend(paths.values())
            return split_params(model)

        with nnx.use_eager_sharding(False):
            self.graph, self._params, self._buffers = jax.eval_shape(build)
        self.model: Any = nnx.merge(self.graph, self._params, self._buffers)
        by_path = variables(self.model, nnx.Param)
        self.paths = {path_name(path): path for path in order}
        self.params = {name: by_path[path] for name, path in self.paths.items()}
        self.base = [name for name, path in self.paths.items() if is_base(path, by_path[path])]
        matched = variables(self.model, nnx.All(nnx.Param, frozen))
        fixed = matched | variables(self.model, is_base)
        for path, param in by_path.items():
            _check_param(path, param, path in fixed)
        self.dtypes = {name: _compute_dtype(p, dtype) for name, p in self.params.items()}

        if frozen is not None and not matched:
            raise UsageError(f"frozen matches no parameter. Some are: {list(self.params)[:5]}.")
        self._trained = nnx.filter_state(
            self._params, lambda at, p: at not in fixed and is_float(p)
        )
        self.trainable = list(named_arrays(self._trained))
        if not self.trainable:
            raise UsageError("The model has no parameter to train: none, or all frozen.")

        self.frozen_statistics = _frozen_statistics(self.model, fixed.values())
        self.moe_layers = _moe_layers(self.model)

        names = {id(p): name for name, p in self.params.items()}
        self.stacks: dict[Path, list[str]] = {}
        for path, module in sorted(nnx.iter_modules(self.model), key=lambda item: len(item[0])):
            if isinstance(module, Stack) and not any(path[: len(p)] == p for p in self.stacks):
                self.stacks[path] = [names[id(p)] for p in entries(nnx.state(module, nnx.Param))]

    def values(self, key: jax.Array) -> tuple[Tensors, Tensors]:
        """Return the parameters and buffers of a model initialised from `key`."""
        with nnx.use_eager_sharding(False):
            return _arrays(self._build(key))

    def given_values(self, weights: nnx.Module | None) -> tuple[Tensors, Tensors]:
        """Return the parameters and buffers that need not be drawn from a seed.

        They are those of `weights`, or else of the trainer's model if that came with arrays.
        `weights` must match the model, except that it may lack all of LoRA's adapters.
        """
        built = isinstance(self._source, nnx.Module) and not self._shapes_only
        own = _arrays(self._source) if built else ({}, {})  # type: ignore[arg-type]
        if weights is None and self._shapes_only:
            raise UsageError("The trainer's model has only shapes. Pass weights=, a loaded model.")
        if weights is None:
            return own
        if not isinstance(weights, nnx.Module) or _is_abstract(weights):
            raise UsageError("weights must be an nnx.Module that holds arrays, as from_hf returns.")
        params, buffers = _arrays(weights)
        found = _types(params, buffers)
        expected = _types(named_arrays(self._params), self.buffer_shapes())
        if not (self._shapes_only or variables(weights, is_adapter)):
            for path in variables(self.model, is_adapter):
                del expected[path_name(path)]
        problems = [f"{n} {expected[n]} is missing" for n in expected if n not in found]
        problems += [f"{n} {found[n]} is extra" for n in found if n not in expected]
        problems += [
            f"{n} is {found[n]}, not {x}" for n, x in expected.items() if found.get(n, x) != x
        ]
        problems += _other_formats(self.model, weights)
        if problems := problems or _other_settings(self.model, weights):
            raise UsageError(
                f"weights does not match the trainer's model: {some(problems)}. Build both from "
                "the same config."
            )
        gc.collect()  # Flax's filters leave cycles, which would keep the arrays past `weights`
        return own[0] | params, buffers

    def buffer_shapes(self) -> Tensors:
        """Return the shapes of all state that is not a parameter."""
        return named_arrays(self._buffers)

    def merge(self, graph: nnx.GraphDef, params: Tensors, buffers: Tensors) -> Any:
        """Build the model on these arrays. `buffers` may hold an MoE's slots, under its path."""
        model = nnx.merge(graph, self.param_tree(params), _fill(self._buffers, buffers), copy=True)
        if placed := self.moe_layers.keys() & buffers.keys():
            layers = _moe_layers(model)
            for path in placed:
                layers[path].expert_slots = ExpertSlots(buffers[path])
        return model

    def param_tree(self, params: Tensors) -> nnx.State:
        """Arrange `params` in the tree of `nnx.state(model, nnx.Param)`."""
        return _fill(self._params, params)

    def trainable_tree(self, params: Tensors) -> nnx.State:
        """Arrange the trainable ones of `params` in the tree that the optimizer sees."""
        return _fill(self._trained, params)

    def _build(self, key: jax.Array) -> nnx.Module:
        source = self._source
        model = source if isinstance(source, nnx.Module) else source(nnx.Rngs(key))
        if not isinstance(model, nnx.Module):
            raise UsageError(f"model(rngs) must return an nnx.Module, not {type(model).__name__}.")
        if self._shapes_only:  # these zeros are only ever traced
            graph, state = nnx.split(model)
            model = nnx.merge(graph, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state))
        return adopt_arrays(model)


def _other_settings(model: nnx.Module, weights: nnx.Module) -> list[str]:
    """List differences that shapes do not show, such as how a width is split into heads."""
    ours, theirs = (getattr(getattr(m, "config", None), "__dict__", {}) for m in (model, weights))
    names = sorted(ours.keys() & theirs.keys() - _SPEED_SETTINGS - _SHAPE_SETTINGS)
    return [f"{n} is {theirs[n]!r}, not {ours[n]!r}" for n in names if ours[n] != theirs[n]]


def _other_formats(model: nnx.Module, weights: nnx.Module) -> list[str]:
    """List the packed weights whose codes would be read in the wrong format."""
    ours, theirs = (variables(m, is_packed) for m in (model, weights))
    return [
        f"{path_name(path)} is {format_of(theirs[path])}, not {format_of(param)}"
        for path, param in ours.items()
        if path in theirs and format_of(theirs[path]) != format_of(param)
    ]


def named_arrays(state: nnx.State) -> Tensors:
    """Return the arrays of `state` by name, in the order of its pytree leaves."""
    return {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def leaf_name(path: tuple) -> str:
    """Format a pytree path, without the key that Flax adds for a variable's value."""
    keys = [
        key
        for before, key in itertools.pairwise([None, *path])
        if not (isinstance(before, DictKey) and key == GetAttrKey("value"))
    ]
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def _arrays(model: nnx.Module) -> tuple[Tensors, Tensors]:
    with nnx.use_eager_sharding(False):
        params, buffers = nnx.state(model, nnx.Param, ...)
    return named_arrays(params), named_arrays(buffers)


def _is_abstract(model: nnx.Module) -> bool:
    return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(nnx.state(model)))


def _types(params: Tensors, buffers: Tensors) -> dict[str, str]:
    """Describe each array's dtype and shape. A parameter may be of any float dtype."""
    return {
        name: f"{'float' if name in params and is_float(x) else x.dtype}{list(x.shape)}"
        for name, x in jax.tree.map(jax.typeof, params | buffers).items()
    }


def _fill(template: nnx.State, values: Tensors) -> nnx.State:
    return jax.tree.map_with_path(lambda path, _: values[leaf_name(path)], template)


def _moe_layers(model: nnx.Module) -> dict[str, MoE]:
    return {path_name(path): m for path, m in nnx.iter_modules(model) if isinstance(m, MoE)}


def _frozen_statistics(model: nnx.Module, frozen: Iterable[nnx.Variable]) -> set[Path]:
    """Find the running statistics of modules whose parameters, adapters aside, are all frozen."""
    fixed, kinds = set(map(id, frozen)), (nnx.BatchStat, RouterBias, RouterLoad)
    found: set[int] = set()
    statistics = variables(model, kinds)
    for _, module in nnx.iter_modules(model) if fixed and statistics else ():
        params = variables(module, nnx.All(nnx.Param, nnx.Not(is_adapter))).values()
        if params and fixed.issuperset(map(id, params)):
            found.update(map(id, variables(module, kinds).values()))
    return {path for path, variable in statistics.items() if id(variable) in found}


def _check_param(path: Path, param: nnx.Variable, frozen: bool) -> None:
    if is_packed(path, param) and not is_base(path, param):
        raise UsageError(
            f"{path_name(path)} is packed, so it cannot be trained. Call add_lora on the model, or "
            "load it without packed and quantize."
        )
    value = param.get_value()
    if not isinstance(value, jax.ShapeDtypeStruct):
        raise UsageError(
            f"The parameter {path_name(path)} holds a {type(value).__name__}. "
            "Give each array an nnx.Param of its own."
        )
    if jnp.issubdtype(value.dtype, jnp.complexfloating) and not frozen:
        raise UsageError(
            f"The parameter {path_name(path)} is complex, and masters are float32. "
            "Keep its real and imaginary parts as two parameters."
        )


def _compute_dtype(param: nnx.Variable, dtype: Any) -> Any:
    if not is_float(param):
        return param.dtype
    return jnp.dtype(jnp.float32 if isinstance(param, Fp32Param) else dtype)


def _as_defined(node: Any, seen: set[int]) -> Iterator[nnx.Variable]:
    """Yield variables in order of assignment, which is near their order of use. NNX sorts them."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, nnx.Variable):
        yield node
    elif isinstance(node, nnx.Pytree | dict | list | tuple):
        children = vars(node) if isinstance(node, nnx.Pytree) else node
        for child in children.values() if isinstance(children, dict) else children:
            yield from _as_defined(child, seen)


def _step_graph(model: nnx.Module, dtype: Any, training: bool) -> nnx.GraphDef:
    """Return the graph of a copy of `model` that is adjusted to run in `shard_map` and `dtype`."""
    model = nnx.clone(model)
    if not training:
        model.eval()
    for path, module in nnx.iter_modules(model):
        if isinstance(module, MoE):
            module.counts_load, module.origin = training, path_name(path)
        elif isinstance(module, nnx.BatchNorm):
            module.__class__ = _with_sync_batch_norm(type(module))
    set_embedding_dtype(model, dtype)
    if dtype != jnp.float32 and callable(model):
        model.__class__ = _with_fp32_outputs(type(model))
    return nnx.graphdef(model)


def set_embedding_dtype(model: nnx.Module, dtype: Any) -> None:
    """Stop each `nnx.Embed` from casting its table back to the dtype that it was built in."""
    for _, module in nnx.iter_modules(model):
        if isinstance(module, nnx.Embed) and not variables(module, Fp32Param):
            module.dtype = dtype if module.dtype == module.param_dtype else module.dtype


class _SyncBatchNorm(nnx.BatchNorm):
    """A `BatchNorm` whose statistics cover all devices that share a microbatch."""

    def __call__(self, x: Array, use_running_average: Any = None, *, mask: Any = None) -> Array:
        fixed = self.use_running_average if use_running_average is None else use_running_average
        axes = Grid.current().tokens
        if mask is not None and axes and not fixed:
            raise UsageError(
                "BatchNorm with a mask weighs devices equally, whatever their real rows, so its "
                "result would depend on the mesh. Drop the mask, or use LayerNorm."
            )
        self.axis_name = axes or None  # type: ignore[assignment]
        y = super().__call__(x, use_running_average, mask=mask)
        return y.astype(self.dtype or x.dtype)  # the float32 statistics would promote it


@functools.cache
def _with_sync_batch_norm(base: type) -> type:
    # A subclass stays first in the MRO, because its `__call__` may take other arguments.
    return (
        _SyncBatchNorm if base is nnx.BatchNorm else type(base.__name__, (base, _SyncBatchNorm), {})
    )


@functools.cache
def _with_fp32_outputs(base: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return cast_floats(base.__call__(self, *args, **kwargs), jnp.float32)

    return type(base.__name__, (base,), {"__call__": call})
