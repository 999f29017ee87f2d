"""The trainer: any NNX model, any Optax optimizer, any mesh, one result."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.errors import UsageError, check_choice, check_count, check_positive
from jaxmoe.mesh import AnyMesh, make_mesh
from jaxmoe.sharding.layout import model_layouts
from jaxmoe.sharding.reduction import Reducer
from jaxmoe.sharding.zero import Zero
from jaxmoe.training.abstract_model import AbstractModel, ModelSource
from jaxmoe.training.batch import PlacedBatch, batch_shapes, place_batch, put
from jaxmoe.training.depth_check import check_depth_axes
from jaxmoe.training.forward_backward import ForwardBackward, LossFn
from jaxmoe.training.loss import Metrics
from jaxmoe.training.loss_scale import LossScale
from jaxmoe.training.prefetch import PrefetchPlan, plan_prefetch
from jaxmoe.training.state import logical
from jaxmoe.training.state.initialisation import in_parts, run_once_options
from jaxmoe.training.state.layout import StateLayout, TrainState
from jaxmoe.training.state.transfer import CheckpointTransfer
from jaxmoe.training.step import StepFunctions
from jaxmoe.training.workarounds import compiler_options
from jaxmoe.utils.dtypes import DTYPES


class NonFiniteGradient(FloatingPointError):
    """A step's gradient was not finite. The step was skipped, and `state` carries on from it."""

    def __init__(self, state: TrainState, metrics: Metrics):
        super().__init__(
            f"Step {int(state.step)} has a gradient norm of {float(metrics['grad_norm'])} at a "
            f"loss of {float(metrics['loss'])}. No weight was changed. Check the data, the "
            'learning rate and divisions by a count of 0, or set on_nonfinite to "skip".'
        )
        self.state, self.metrics = state, metrics


class Trainer:
    """Trains a model over a `data` x `expert` mesh.

    Args:
        model: A function of `nnx.Rngs`, such as a module's class, or a module already built.
        loss_fn: `loss_fn(model, batch)` on one device's part of one microbatch. It returns a
            `Loss`, or a scalar.
        optimizer: Any Optax transformation.
        mesh: By default, all devices along `data`.
        zero: A ZeRO stage, or a `Zero`.
        precision: "fp32", "bf16" or "fp16": the dtype of the compute parameters and of the batch's
            floats. Masters, routers and the model's outputs are float32.
        microbatches: How many parts a batch is accumulated in.
        clip_norm: The largest global gradient norm.
        loss_scale: A `LossScale` or a constant. fp16 has a dynamic one by default.
        reduce_dtype: Sum gradients across devices in "fp32", or in "half", the compute dtype.
        frozen: An NNX filter for the parameters that get no gradient and no optimizer state. A
            module with only such parameters also keeps its batch statistics and selection bias.
        on_nonfinite: After skipping a step, carry on ("skip") or "raise" `NonFiniteGradient`.
    """

    def __init__(
        self,
        model: ModelSource,
        loss_fn: LossFn,
        optimizer: optax.GradientTransformation,
        *,
        mesh: Mesh | None = None,
        zero: int | Zero = 0,
        precision: str = "fp32",
        microbatches: int = 1,
        clip_norm: float | None = None,
        loss_scale: LossScale | float | None = None,
        reduce_dtype: str = "fp32",
        frozen: nnx.filterlib.Filter = None,
        on_nonfinite: str = "skip",
    ):
        check_count("microbatches", microbatches)
        check_choice("on_nonfinite", on_nonfinite, ("skip", "raise"))
        if clip_norm is not None:
            check_positive("clip_norm", clip_norm)
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise UsageError(f"optimizer must be like optax.adamw(3e-4), not {optimizer!r}.")
        if not isinstance(mesh, AnyMesh | None):
            raise UsageError(f"mesh must come from jaxmoe.make_mesh(data, expert), not {mesh!r}.")
        self.mesh = make_mesh(data=-1) if mesh is None else mesh
        self.zero = zero if isinstance(zero, Zero) else Zero(zero)
        self.precision, self.microbatches = precision, microbatches
        self._raises = on_nonfinite == "raise"
        self._saved_to: str | os.PathLike | None = None
        self._scale = scale = _check_precision(precision, self.zero, reduce_dtype, loss_scale)

        dtype = DTYPES[precision]
        abstract_model = self._blueprint = AbstractModel(model, dtype, frozen)
        self._mesh, by_path = model_layouts(abstract_model.model, self.mesh, self.zero.stage > 0)
        layouts = {name: by_path[path] for name, path in abstract_model.paths.items()}
        half = reduce_dtype == "half"
        wire = {
            n: abstract_model.dtypes[n] if half else jnp.float32 for n in abstract_model.trainable
        }
        reducer = Reducer(layouts, self.zero.for_microbatches(microbatches), wire)
        prefetch_plans = plan_prefetch(self.zero, abstract_model, layouts)
        passes = ForwardBackward(
            abstract_model, loss_fn, reducer, prefetch_plans, dtype, microbatches
        )
        storage = StateLayout(abstract_model, optimizer, reducer, self._mesh)
        check_depth_axes(optimizer, abstract_model.trainable_tree(storage.master_shapes))
        optimizer = optax.with_extra_args_support(optimizer)
        programs = StepFunctions(passes, storage, optimizer, clip_norm, scale)

        with jax.set_mesh(self._mesh):
            shapes = jax.eval_shape(
                programs.start, storage.master_shapes, abstract_model.buffer_shapes()
            )
        placed, whole = storage.shardings(shapes), NamedSharding(self._mesh, P())
        self._shapes = _with_shardings(shapes, placed)
        self._outline = _outline(shapes)
        _warn_of_idle_options(self.zero, abstract_model, prefetch_plans, placed)
        self._transfer = CheckpointTransfer(storage, self._shapes)
        self._spread = spread = logical.logical_shardings(storage)
        self._start = programs.start
        self._init = jax.jit(
            lambda key: programs.start(*abstract_model.values(key)),
            out_shardings=placed,
            compiler_options=run_once_options(self._mesh),
        )
        self._step = jax.jit(
            programs.step,
            out_shardings=(placed, whole),
            donate_argnums=0,
            compiler_options=compiler_options(self._mesh),
        )
        self._evaluate = jax.jit(programs.evaluate)
        self._gradients = jax.jit(programs.gradients, out_shardings=(whole, spread["params"]))
        self._model = jax.jit(
            lambda state: (storage.read_params(state, list(layouts)), state.buffers),
            out_shardings=(spread["params"], whole),
        )
        self._export = jax.jit(functools.partial(logical.to_logical, storage), out_shardings=spread)
        self._import = jax.jit(
            functools.partial(logical.from_logical, storage), out_shardings=placed
        )

    def init(self, seed: int = 0) -> TrainState:
        """The first state, built already sharded. A built model keeps its weights and keys."""
        key, spread = jax.random.key(seed), (self._spread["params"], self._spread["state"])
        if self._blueprint.built:
            values = self._blueprint.values(key)
            values = jax.tree.map(put, values, jax.tree.broadcast(spread, values))
        elif self.zero.offload:
            values = self._run(jax.jit(self._blueprint.values, out_shardings=spread), key)
        else:
            return jax.block_until_ready(self._run(self._init, key))
        with jax.set_mesh(self._mesh):
            return in_parts(self._start, values, self._shapes)

    def place(self, batch: Any) -> PlacedBatch:
        """Read `batch` and copy it to the devices. Another thread may do so while a step runs."""
        return PlacedBatch(self._place(batch), self._mesh, self.microbatches)

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """One update on a pytree of global arrays. It consumes `state`: use the returned one."""
        state, metrics = self._run(self._step, self._checked(state), self._place(batch))
        if self._raises and metrics["skipped"]:
            raise NonFiniteGradient(state, metrics)
        return state, metrics

    def evaluate(self, state: TrainState, batch: Any) -> Metrics:
        """The loss after `model.eval()`. Weigh batches by the `weight` that it reports."""
        return self._run(self._evaluate, self._checked(state), self._place(batch))

    def gradients(self, state: TrainState, batch: Any) -> tuple[Float[Array, ""], nnx.State]:
        """The loss, and its reduced, unscaled, unclipped gradients as global arrays."""
        loss, grads = self._run(self._gradients, self._checked(state), self._place(batch))
        return loss, self._blueprint.param_tree(grads)

    def model(self, state: TrainState) -> Any:
        """The model, with a copy of its float32 masters in their logical shapes."""
        params, buffers = self._run(self._model, self._checked(state))
        return self._blueprint.merge(self._blueprint.graph, params, buffers)

    def lower(self, batch: Any) -> jax.stages.Lowered:
        """The step before compilation. `batch` may hold `jax.ShapeDtypeStruct`s."""
        with jax.set_mesh(self._mesh):
            return self._step.lower(
                self._shapes, batch_shapes(batch, self._mesh, self.microbatches)
            )

    def compile(self, batch: Any) -> jax.stages.Compiled:
        """The compiled step, without allocating any state."""
        with jax.set_mesh(self._mesh):  # so that `step` finds it in the cache
            return self.lower(batch).compile()

    def save(
        self,
        path: str | os.PathLike,
        state: TrainState,
        *,
        keep: int | None = 3,
        extra: Any = None,
        wait: bool = False,
    ) -> None:
        """Add a checkpoint to the folder `path`, in the background, and keep the last `keep`.

        `extra` is any JSON value to store with it.
        """
        checkpoints = Checkpoints(path)
        checkpoints.wait()  # so that the host holds one copy of the state at a time
        tree = self._transfer.outgoing(self._checked(state))
        checkpoints.save(tree, keep=keep, extra=extra, wait=wait)
        self._saved_to = path

    def wait(self) -> None:
        """Block until the last `save` is on disk, and raise its error if it failed."""
        if self._saved_to is not None:
            Checkpoints(self._saved_to).wait()

    def restore(
        self, path: str | os.PathLike, step: int | None = None, *, reset_loss_scale: bool = False
    ) -> TrainState:
        """The newest whole checkpoint in `path`, or that of `step`, in this trainer's layout.

        With `reset_loss_scale`, this trainer's starts afresh, whatever the checkpoint has.
        """
        checkpoints, wanted = Checkpoints(path), self._transfer.request()
        if reset_loss_scale:
            tree = checkpoints.restore(
                wanted | {"loss_scale": {}}, step=step, ignore=["loss_scale"]
            )
            tree["loss_scale"] = jax.device_get(self._scale.init()) if self._scale else {}
        else:
            tree = checkpoints.restore(wanted, step=step)
        return self._transfer.incoming(tree)

    def to_logical(self, state: TrainState) -> logical.Logical:
        """A copy of `state` that knows no layout: what a checkpoint holds."""
        return self._run(self._export, self._checked(state))

    def from_logical(self, tree: logical.Logical) -> TrainState:
        """The state for this trainer's layout, from any trainer's `to_logical`."""
        scale = (tree["loss_scale"] or self._scale.init()) if self._scale else {}
        tree = tree | {"loss_scale": scale}
        placed = jax.tree.map(lambda x, like: put(x, like.sharding), tree, self.logical_shapes())
        return self._run(self._import, placed)

    def logical_shapes(self) -> logical.Logical:
        """The shapes, dtypes and shardings of `to_logical`'s arrays."""
        with jax.set_mesh(self._mesh):
            shapes = self._export.eval_shape(self._shapes)
        return _with_shardings(shapes, jax.tree.broadcast(self._spread, shapes))

    def _place(self, batch: Any) -> Any:
        if not isinstance(batch, PlacedBatch):
            return place_batch(batch, self._mesh, self.microbatches)
        if (batch.mesh, batch.microbatches) != (self._mesh, self.microbatches):
            raise UsageError(
                "This batch was placed for another mesh or number of microbatches. "
                "Place it with the trainer that uses it."
            )
        return batch.arrays

    def _checked(self, state: TrainState) -> TrainState:
        if not isinstance(state, TrainState):
            raise UsageError(f"Expected a state from init or restore, not {type(state).__name__}.")
        if isinstance(state.step, jax.Array) and state.step.is_deleted():
            raise UsageError("An earlier step consumed this state. Use the state that it returned.")
        if _outline(state) != self._outline:
            raise UsageError(
                "This state is laid out for a trainer with another model or other options. "
                "Convert it with trainer.from_logical(other.to_logical(state))."
            )
        return state

    def _run(self, program: Callable, *args: Any) -> Any:
        with jax.set_mesh(self._mesh):
            result = program(*args)
        # Simulated devices share a thread pool, and deadlock if many steps queue up.
        on_cpu = self._mesh.devices.flat[0].platform == "cpu"
        return jax.block_until_ready(result) if on_cpu else result


def _outline(state: TrainState) -> tuple:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(x.shape, x.dtype) for x in leaves]


def _with_shardings(shapes: Any, shardings: Any) -> Any:
    return jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings
    )


def _warn_of_idle_options(
    zero: Zero,
    abstract_model: AbstractModel,
    prefetch_plans: dict[Any, PrefetchPlan],
    placed: TrainState,
) -> None:
    idle = []
    if (zero.cache_bytes or zero.prefetch) and not abstract_model.stacks:
        idle.append(
            "cache_bytes and prefetch change nothing: they act on the blocks of a jaxmoe.Stack, "
            "and this model has none. Stack its layers, or leave them out."
        )
    elif zero.cache_bytes and prefetch_plans and not any(map(any, prefetch_plans.values())):
        idle.append(
            f"cache_bytes={zero.cache_bytes} changes nothing: it is less than one gathered block "
            "of a Stack. Raise it, or leave it out."
        )
    if zero.offload and all(s.memory_kind != "pinned_host" for s in jax.tree.leaves(placed)):
        idle.append(
            f"offload={zero.offload} changes nothing: no master or array of the optimizer fits "
            "within that share of them. Raise it, or leave it out."
        )
    for message in idle:
        warnings.warn(message, stacklevel=3)


def _check_precision(
    precision: str, zero: Zero, reduce_dtype: str, loss_scale: LossScale | float | None
) -> LossScale | None:
    """Refuse options that do not suit the precision, and settle the loss scale."""
    check_choice("precision", precision, DTYPES)
    check_choice("reduce_dtype", reduce_dtype, ("fp32", "half"))
    if reduce_dtype == "half" and precision == "fp32":
        raise UsageError('reduce_dtype="half" needs precision "bf16" or "fp16", not "fp32".')
    if zero.reuse_fp32_param and precision != "bf16":
        raise UsageError(f'reuse_fp32_param needs precision "bf16", not "{precision}".')
    if loss_scale is None:
        return LossScale() if precision == "fp16" else None
    return loss_scale if isinstance(loss_scale, LossScale) else LossScale.constant(loss_scale)
