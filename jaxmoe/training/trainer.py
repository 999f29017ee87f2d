"""`Trainer`, which trains any NNX model with any Optax optimizer on any mesh."""

import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.errors import UsageError, check_choice, check_count, check_positive
from jaxmoe.mesh import AnyMesh, make_mesh
from jaxmoe.routing import Stats
from jaxmoe.sharding.zero import Zero
from jaxmoe.training.abstract_model import AbstractModel, ModelSource, set_embedding_dtype
from jaxmoe.training.assembly import (
    assemble,
    check_precision,
    choose_loss_scale,
    warn_of_unused_options,
)
from jaxmoe.training.batch import PlacedBatch, batch_shapes, place_batch, put
from jaxmoe.training.depth_check import check_depth_axes
from jaxmoe.training.expert_placement import ExpertPlacement
from jaxmoe.training.forward_backward import LossFn
from jaxmoe.training.jitted import JittedFunctions
from jaxmoe.training.loss import Metrics
from jaxmoe.training.precision import LossScale
from jaxmoe.training.state.base import BaseWeights
from jaxmoe.training.state.layout import Logical
from jaxmoe.training.state.train_state import TrainState
from jaxmoe.training.state.transfer import CheckpointTransfer
from jaxmoe.training.step import StepFunctions
from jaxmoe.utils.dtypes import DTYPES, matmul_precision


class NonFiniteGradient(FloatingPointError):
    """A step's gradient was not finite. The step was skipped, and training can resume from `state`.

    Examples:
        >>> import jaxmoe, numpy as np, optax
        >>> from flax import nnx
        >>> model, mesh = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), jaxmoe.make_mesh(data=1)
        >>> trainer = jaxmoe.Trainer(
        ...     model, lambda m, x: m(x).mean(), optax.sgd(0.1), mesh=mesh, on_nonfinite="raise"
        ... )
        >>> try:
        ...     trainer.step(trainer.init(), np.full((1, 2), np.inf, np.float32))
        ... except jaxmoe.NonFiniteGradient as error:
        ...     print(error.state.step, error.metrics["skipped"])
        1 True
    """

    def __init__(self, state: TrainState, metrics: Metrics):
        super().__init__(
            f"Step {int(state.step)} has a gradient norm of {float(metrics['grad_norm'])} at a "
            f"loss of {float(metrics['loss'])}. No weight was changed. Check the data, the "
            'learning rate and divisions by a count of 0, or set on_nonfinite to "skip".'
        )
        self.state, self.metrics = state, metrics


class Trainer:
    """Trains a model over a `data` x `expert` mesh.

    It combines data parallelism, expert parallelism, ZeRO, gradient accumulation and mixed
    precision. The mesh and the ZeRO stage change speed and memory, and the result only by rounding.

    Args:
        model: A function of `nnx.Rngs`, such as a module's class, or a module already built.
            A module of shapes, from `nnx.eval_shape`, needs `init(weights=...)`.
        loss_fn: `loss_fn(model, batch)` on one device's part of one microbatch. It returns a
            `Loss`, or a scalar.
        optimizer: Any Optax transformation.
        mesh: From `make_mesh`. By default, all devices along `data`.
        zero: A ZeRO stage, or a `Zero`.
        precision: "fp32", "bf16" or "fp16": the dtype of the compute parameters and of the batch's
            floats. Masters, routers and the model's outputs are float32.
        tf32: Under "fp32", let a GPU round the inputs of matrix products to TF32, which is faster.
        microbatches: How many parts a batch is cut into, for gradient accumulation.
        clip_norm: The largest global gradient norm.
        loss_scale: A `LossScale` or a constant. fp16 has a dynamic one by default.
        reduce_dtype: Sum gradients across devices in "fp32", or in "half", the compute dtype.
        frozen: An NNX filter for the parameters that get no gradient and no optimizer state. A
            module with only such parameters also keeps its batch statistics and selection bias.
        on_nonfinite: After skipping a step, continue ("skip") or "raise" `NonFiniteGradient`.

    Examples:
        >>> import jaxmoe, numpy as np, optax
        >>> from flax import nnx
        >>> def loss_fn(model, batch):
        ...     return ((model(batch["x"]) - batch["y"]) ** 2).mean()
        >>> trainer = jaxmoe.Trainer(
        ...     lambda rngs: nnx.Linear(2, 1, rngs=rngs),
        ...     loss_fn,
        ...     optax.sgd(0.1),
        ...     mesh=jaxmoe.make_mesh(data=2),
        ...     zero=3,
        ... )
        >>> batch = {"x": np.ones((8, 2), np.float32), "y": np.ones((8, 1), np.float32)}
        >>> state, first = trainer.step(trainer.init(seed=0), batch)
        >>> state, second = trainer.step(state, batch)
        >>> bool(second["loss"] < first["loss"])
        True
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
        tf32: bool = False,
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
        check_precision(precision, self.zero, reduce_dtype, tf32)
        self._scale = choose_loss_scale(loss_scale, precision)

        self._abstract_model = AbstractModel(model, DTYPES[precision], frozen)
        parts = assemble(
            self._abstract_model,
            loss_fn,
            optimizer,
            self.mesh,
            zero=self.zero,
            microbatches=microbatches,
            reduce_dtype=reduce_dtype,
        )
        layout, self._mesh = parts.state_layout, parts.state_layout.mesh
        check_depth_axes(optimizer, self._abstract_model.trainable_tree(layout.master_shapes))
        optimizer = optax.with_extra_args_support(optimizer)
        self._jitted = JittedFunctions(
            StepFunctions(parts.forward_backward, layout, optimizer, clip_norm, self._scale),
            functools.partial(matmul_precision, precision, tf32),
        )
        self._layout, self._base, self._experts = layout, BaseWeights(layout), layout.experts
        self._signatures = [
            _signature(replace(shapes, base=self._base.shapes))
            for shapes in (self._jitted.shapes, self._jitted.placed_shapes)
        ]
        self._transfer = CheckpointTransfer(layout, self._jitted.shapes)
        warn_of_unused_options(self.zero, parts, self._jitted.shapes)

    def init(self, seed: int = 0, *, weights: nnx.Module | None = None) -> TrainState:
        """Build the first state, already sharded.

        Args:
            seed: Initialises a model that was given as a function. A built one keeps its weights
                and random keys.
            weights: A loaded model, whose parameters and buffers take the place of the initial
                ones. With LoRA it may be the base alone: the adapters are then those that
                `init(seed)` gives. The trainer keeps no reference to it.
        """
        params, buffers = self._abstract_model.given_values(weights)
        state = self._jitted.first_state(seed, params, buffers)
        return replace(state, base=self._base.load(seed, params))

    def place(self, batch: Any) -> PlacedBatch:
        """Copy `batch` to the devices ahead of its step. It is safe to call from another thread."""
        return PlacedBatch(self._place(batch), self._mesh, self.microbatches)

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Run one update on a pytree of global arrays. `state` is donated: use the returned one."""
        base, batch = dict(self._checked(state).base), self._place(batch)
        new, metrics = self._jitted.run(self._jitted.step, replace(state, base={}), batch, base)
        state.base.clear()  # or the caller's old state would keep a copy once the experts move
        state = replace(new, base=base)
        if self._raises and metrics["skipped"]:
            raise NonFiniteGradient(state, metrics)
        return state, metrics

    def rebalance(self, state: TrainState, stats: Stats | ExpertPlacement | None) -> TrainState:
        """Move experts between devices, so that the loads in `stats` would be spread evenly.

        It changes speed, and results only by rounding. `state` is donated: use the returned one.
        After the first call the step compiles once more.

        Args:
            state: The state whose experts to move.
            stats: A step's `metrics.stats`, or the sum of several. None puts experts back in order,
                and an `ExpertPlacement` puts them in its slots.
        """
        current = self.placement(state)
        if stats is None:
            return self._experts.moved(state, current.in_order())
        if isinstance(stats, ExpertPlacement):
            return self._experts.moved(state, current.from_json(stats.to_json()))
        for message in current.unmoved(stats):
            warnings.warn(message, stacklevel=2)
        return self._experts.moved(state, current.packed(stats))

    def placement(self, state: TrainState | None = None) -> ExpertPlacement:
        """Return which device holds each expert of `state`. Without one, experts are in order."""
        return self._experts.placement({} if state is None else self._checked(state).placement)

    def evaluate(self, state: TrainState, batch: Any) -> Metrics:
        """Compute the loss in evaluation mode. Average batches by the `weight` that it reports."""
        return self._jitted.run(self._jitted.evaluate, self._checked(state), self._place(batch))

    def predict(self, state: TrainState, batch: Any, function: Callable[[Any, Any], Any]) -> Any:
        """Return `function(model, batch)` for all rows, on every process, in evaluation mode.

        It runs as the loss does, so it gathers no more weights than a step. Each array that
        `function` returns has one row for each of its batch's. It compiles once per function.
        """
        state, batch = self._checked(state), self._place(batch)
        return self._jitted.run(self._jitted.predict, function, state, batch)

    def gradients(self, state: TrainState, batch: Any) -> tuple[Float[Array, ""], nnx.State]:
        """Compute the loss and its gradients: global arrays, reduced, unscaled and unclipped."""
        loss, grads = self._jitted.run(
            self._jitted.gradients, self._checked(state), self._place(batch)
        )
        return loss, self._abstract_model.param_tree(grads)

    def model(self, state: TrainState) -> Any:
        """Return the model with a copy of its float32 master weights, unpadded and in order.

        LoRA's base is in the compute dtype. It is shared with `state` unless padded or moved.
        """
        params, buffers = self._jitted.run(self._jitted.model_arrays, self._checked(state))
        params |= self._jitted.run(self._base.params, state)
        return self._abstract_model.merge(self._abstract_model.graph, params, buffers)

    def view(self, state: TrainState) -> Any:
        """Return the model on `state`'s own compute parameters, for sampling and forward passes.

        It shares its arrays with `state`, in the compute dtype, so the next `step` or `rebalance`
        deletes them: take a new view after each. Only a weight that ZeRO padded, because no axis
        divides among its replicas, is copied. Sharded weights stay sharded until a program reads
        them. Moved experts stay in their slots, so export `model(state)` instead.
        """
        model, params = self._abstract_model, self._checked(state).params
        params = {n: self._jitted.run(self._layout.unpadded, n, x) for n, x in params.items()}
        view = model.merge(model.graph, params, state.buffers | state.placement)
        set_embedding_dtype(view, model.dtype)
        return view

    def lower(self, batch: Any, *, placed: bool = False) -> jax.stages.Lowered:
        """Lower the step without compiling it. `batch` may hold `jax.ShapeDtypeStruct`s.

        With `placed`, lower the step that follows a `rebalance`.
        """
        state = self._jitted.placed_shapes if placed else self._jitted.shapes
        with jax.set_mesh(self._mesh):
            if isinstance(batch, PlacedBatch):
                rows = self._place(batch)
            else:
                rows = batch_shapes(batch, self._mesh, self.microbatches)
            return self._jitted.step.lower(state, rows, self._base.shapes)

    def compile(self, batch: Any, *, placed: bool = False) -> jax.stages.Compiled:
        """Compile the step, without allocating any state."""
        with jax.set_mesh(self._mesh):  # so that `step` finds it in the cache
            return self.lower(batch, placed=placed).compile()

    def save(
        self,
        path: str | os.PathLike,
        state: TrainState,
        *,
        keep: int | None = 3,
        spare: int | None = None,
        extra: Any = None,
        wait: bool = False,
    ) -> None:
        """Add a checkpoint to the folder `path`, in the background, and keep the last `keep`.

        Step `spare`, such as the best so far, is kept as well. `extra` is any JSON value to store
        with the checkpoint. LoRA's base is not saved, only its fingerprints.
        """
        checkpoints = Checkpoints(path)
        checkpoints.wait()  # so that the host holds one copy of the state at a time
        placement = self.placement(state).to_json()
        tree = self._transfer.to_checkpoint(state)
        tree |= self._jitted.run(self._base.fingerprints, state)
        checkpoints.save(tree, keep=keep, spare=spare, extra=extra, wait=wait, placement=placement)
        self._saved_to = path

    def wait(self) -> None:
        """Block until the last `save` is on disk, and raise its error if it failed."""
        if self._saved_to is not None:
            Checkpoints(self._saved_to).wait()

    def restore(
        self,
        path: str | os.PathLike,
        step: int | None = None,
        *,
        reset_loss_scale: bool = False,
        seed: int = 0,
        weights: nnx.Module | None = None,
        placed: bool = True,
    ) -> TrainState:
        """Load checkpoint `step` of `path`, or the newest intact one, in this trainer's layout.

        `reset_loss_scale` ignores the saved loss scale and starts this trainer's afresh. LoRA's
        base is loaded as by `init(seed, weights=weights)`, and must match the saved fingerprints.
        Experts return to their saved slots, or stay in order if `placed` is false.
        """
        checkpoints, given = Checkpoints(path), self._given_params(weights)
        wanted = self._transfer.restore_shapes() | self._base.fingerprint_shapes()
        if reset_loss_scale:
            tree = checkpoints.restore(
                wanted | {"loss_scale": {}}, step=step, ignore=["loss_scale"]
            )
            tree["loss_scale"] = jax.device_get(self._scale.init()) if self._scale else {}
        else:
            tree = checkpoints.restore(wanted, step=step)
        slots = checkpoints.placement(int(tree["step"])) if placed else {}
        placement = self.placement().from_json(slots)
        state = self._transfer.from_checkpoint(tree)
        state = replace(state, base=self._base.reload(seed, given, tree))
        return self._experts.moved(state, placement)

    def to_logical(self, state: TrainState) -> Logical:
        """Copy `state` into the form that a checkpoint holds, which no mesh or option affects."""
        tree = self._jitted.run(self._jitted.to_logical, self._checked(state))
        return tree | self._jitted.run(self._base.fingerprints, state)

    def from_logical(
        self, tree: Logical, *, seed: int = 0, weights: nnx.Module | None = None
    ) -> TrainState:
        """Build a state in this trainer's layout from any trainer's `to_logical`.

        `seed` and `weights` are as in `restore`.
        """
        base = self._base.reload(seed, self._given_params(weights), tree)
        scale = (tree["loss_scale"] or self._scale.init()) if self._scale else {}
        tree = tree | {"loss_scale": scale}
        tree = jax.tree.map(lambda x, like: put(x, like.sharding), tree, self.logical_shapes())
        return replace(self._jitted.run(self._jitted.from_logical, tree), base=base)

    def logical_shapes(self) -> Logical:
        """Return the shapes, dtypes and shardings of `to_logical`'s arrays."""
        return self._jitted.logical_shapes() | self._base.fingerprint_shapes()

    def _given_params(self, weights: nnx.Module | None) -> dict[str, Array]:
        needed = weights is not None or self._abstract_model.base
        return self._abstract_model.given_values(weights)[0] if needed else {}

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
        if not state.compute_params:
            raise UsageError("A rebalance consumed this state. Use the state that it returned.")
        if _signature(state) not in self._signatures:
            raise UsageError(
                "This state is laid out for a trainer with another model or other options. "
                "Convert it with trainer.from_logical(other.to_logical(state))."
            )
        return state


def _signature(state: TrainState) -> tuple:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(x.shape, x.dtype) for x in leaves]
