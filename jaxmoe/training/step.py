"""The programs that a trainer compiles: gradients inside `shard_map`, the optimizer outside it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxmoe.kernels.choice import device_kind
from jaxmoe.sharding.reduction import Tensors
from jaxmoe.training.abstract_model import flatten
from jaxmoe.training.batch import batch_spec
from jaxmoe.training.forward_backward import ForwardBackward
from jaxmoe.training.loss import Loss, Metrics, report
from jaxmoe.training.loss_scale import LossScale
from jaxmoe.training.precision import carried, strongly_typed
from jaxmoe.training.state.layout import StateLayout, TrainState


@dataclass(frozen=True, eq=False)
class StepFunctions:
    """Pure functions of the state and a placed batch, to be jitted."""

    passes: ForwardBackward
    storage: StateLayout
    optimizer: optax.GradientTransformationExtraArgs
    clip_norm: float | None
    loss_scale: LossScale | None

    def start(self, params: Tensors, buffers: Tensors) -> TrainState:
        """The state before the first step."""
        storage = self.storage
        params = {n: jnp.asarray(params[n], x.dtype) for n, x in storage.master_shapes.items()}
        moments = self.optimizer.init(storage.abstract_model.trainable_tree(params))
        return TrainState(
            jnp.int32(0),
            *storage.write_params(params),
            storage.write_optimizer(storage.optimizer_arrays(moments)),
            {name: strongly_typed(x) for name, x in buffers.items()},
            self.loss_scale.init() if self.loss_scale else {},
        )

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """One update, or none on any device if a gradient on any device is not finite."""
        return self._update(state, *self._gradients(state, batch))

    @jax.named_scope("update")
    def _update(
        self,
        state: TrainState,
        loss: Loss,
        grads: Tensors,
        norm: Float[Array, ""],
        buffers: Tensors,
    ) -> tuple[TrainState, Metrics]:
        storage, abstract_model = self.storage, self.storage.abstract_model
        finite = jnp.isfinite(norm)
        if self.clip_norm is not None:
            factor = jnp.minimum(1, self.clip_norm / (norm + 1e-6))
            grads = {name: grad * factor for name, grad in grads.items()}

        def update(params: Tensors, moments: Tensors) -> tuple[Tensors, Tensors]:
            # Optax sees global arrays in logical shapes, so it means what it means on one device.
            tree, gradient = (
                abstract_model.trainable_tree(params),
                abstract_model.trainable_tree(grads),
            )
            updates, after = self._optimize(gradient, storage.optimizer_tree(moments), tree, loss)
            return flatten(optax.apply_updates(tree, updates)), {
                name: carried(f"The optimizer's state {name!r}", x, moments[name])
                for name, x in storage.optimizer_arrays(after).items()
            }

        old = storage.read_params(state, abstract_model.trainable), storage.read_optimizer(state)
        params, moments = _update_if(finite, update, old)
        buffers = _select(finite, buffers, state.buffers)

        compute_params, masters = storage.write_params(params)
        scale = self.loss_scale.update(state.loss_scale, finite) if self.loss_scale else {}
        state = TrainState(
            state.step + 1,
            state.compute_params | compute_params,
            state.masters | masters,
            storage.write_optimizer(moments),
            buffers,
            scale,
        )
        scaling = {"loss_scale": scale["scale"]} if scale else {}
        return state, report(loss, grad_norm=norm, skipped=~finite, **scaling)

    def gradients(self, state: TrainState, batch: Any) -> tuple[Array, Tensors]:
        """The loss and every parameter's gradient; zeros for the frozen."""
        loss, grads, _, _ = self._gradients(state, batch)
        shapes = self.storage.master_shapes
        zeros = {name: jnp.zeros(x.shape, x.dtype) for name, x in shapes.items()}
        return jnp.asarray(loss.value), zeros | grads

    def evaluate(self, state: TrainState, batch: Any) -> Metrics:
        """The loss in evaluation mode."""
        run = self._per_device(self.passes.evaluate, in_specs=self._specs(batch), out_specs=P())
        return report(run(state.compute_params, state.buffers, state.step, batch))

    def _optimize(self, grads: Any, moments: optax.OptState, params: Any, loss: Loss) -> tuple:
        try:
            return self.optimizer.update(grads, moments, params, value=loss.value)
        except TypeError as error:
            # Some, such as SAM, declare extra arguments and still refuse this one.
            if "unexpected keyword argument 'value'" not in str(error):
                raise
        return self.optimizer.update(grads, moments, params)

    def _gradients(
        self, state: TrainState, batch: Any
    ) -> tuple[Loss, Tensors, Float[Array, ""], Tensors]:
        layouts = {
            name: self.storage.layouts[name] for name in self.storage.abstract_model.trainable
        }
        run = self._per_device(
            self.passes.gradients,
            in_specs=(*self._specs(batch), P()),
            out_specs=(
                P(),
                {name: layout.spec(True) for name, layout in layouts.items()},
                P(),
                P(),
            ),
        )
        scale = state.loss_scale.get("scale", jnp.float32(1))
        loss, grads, norm, buffers = run(
            state.compute_params, state.buffers, state.step, batch, scale
        )
        grads = {name: layouts[name].logical(grad) for name, grad in grads.items()}
        return loss, grads, norm, buffers

    def _per_device(self, f: Callable, **specs: Any) -> Callable:
        # One device has nothing to check, and a user's collective must not change its types.
        return jax.shard_map(f, **specs, check_vma=self.storage.mesh.size > 1)

    def _specs(self, batch: Any) -> tuple:
        mesh, microbatches = self.storage.mesh, self.passes.microbatches
        rows = jax.tree.map(lambda x: batch_spec(x, mesh, microbatches), batch)
        return self.storage.compute_specs(), P(), P(), rows


def _select(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: b if a is b else jnp.where(condition, a, b), new, old)


def _update_if(condition: Array, update: Callable[..., tuple], old: tuple) -> tuple:
    if device_kind() != "cpu":
        return _select(condition, update(*old), old)

    # XLA:CPU copies every moment for a select, but runs a loop of one turn in place.
    def turn(carry: tuple) -> tuple:
        return False, jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), update(*carry[1]), old)

    return jax.lax.while_loop(lambda carry: carry[0], turn, (condition, old))[1]
