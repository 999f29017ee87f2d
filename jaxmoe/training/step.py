"""The training step, and the other functions of the state that a trainer compiles.

Gradients are computed inside `shard_map`, on each device's part. The optimizer runs outside it, on
global arrays in their logical shapes, so that it means what it means on one device.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmoe.sharding.reduction import Tensors
from jaxmoe.training.abstract_model import named_arrays
from jaxmoe.training.forward_backward import ForwardBackward, Gradients
from jaxmoe.training.loss import Loss, Metrics, as_metrics
from jaxmoe.training.precision import LossScale, cast_like
from jaxmoe.training.state.layout import StateLayout
from jaxmoe.training.state.train_state import TrainState
from jaxmoe.workarounds.programs import select, strongly_typed, update_if


@dataclass(frozen=True, eq=False)
class StepFunctions:
    """Pure functions of the state and a placed batch, to be jitted."""

    forward_backward: ForwardBackward
    state_layout: StateLayout
    optimizer: optax.GradientTransformationExtraArgs
    clip_norm: float | None
    loss_scale: LossScale | None

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Run one update. All devices skip it if a gradient on any of them is not finite."""
        gradients = self._gradients(state, batch)
        with jax.named_scope("update"):
            finite = jnp.isfinite(gradients.norm)
            clipped = self._clip(gradients)
            updated = self._update(state, clipped, finite)
            rescaled = self._update_loss_scale(updated, finite)
            metrics = self._metrics(rescaled, gradients, finite)
        return rescaled, metrics

    def _gradients(self, state: TrainState, batch: Any) -> Gradients:
        """Run the forward and backward passes, and put moved experts' gradients back in order."""
        gradients = self.forward_backward(_with_expert_slots(state), batch)
        return gradients._replace(
            grads=self.state_layout.read_grads(gradients.grads, state.placement),
            buffers={name: gradients.buffers[name] for name in state.buffers},
        )

    def _clip(self, gradients: Gradients) -> Gradients:
        if self.clip_norm is None:
            return gradients
        factor = jnp.minimum(1, self.clip_norm / (gradients.norm + 1e-6))
        return gradients._replace(grads={name: g * factor for name, g in gradients.grads.items()})

    def _update(
        self, state: TrainState, gradients: Gradients, finite: Bool[Array, ""]
    ) -> TrainState:
        """Apply the optimizer's update. Unless `finite`, only the step count changes."""
        layout = self.state_layout
        as_tree = layout.abstract_model.trainable_tree

        def update(params: Tensors, arrays: Tensors) -> tuple[Tensors, Tensors]:
            updates, optimizer_state = self._call_optimizer(
                as_tree(gradients.grads),
                layout.optimizer_tree(arrays),
                as_tree(params),
                gradients.loss,
            )
            new_params = named_arrays(optax.apply_updates(as_tree(params), updates))
            new_arrays = {
                name: cast_like(f"The optimizer's state {name!r}", x, arrays[name])
                for name, x in layout.optimizer_arrays(optimizer_state).items()
            }
            return new_params, new_arrays

        if state.placement:
            # Moving the weights back before the passes have read them would force a copy.
            weights, finite = lax.optimization_barrier((state.params, finite))
            weights = {name: weights[name] for name in state.compute_params}
            state = dataclasses.replace(state, compute_params=weights)
        old_params = layout.read_params(state, layout.abstract_model.trainable)
        params, arrays = update_if(finite, update, (old_params, layout.read_optimizer(state)))
        buffers = select(finite, gradients.buffers, state.buffers)
        compute_params, masters = layout.write_params(params, state.placement)
        return dataclasses.replace(
            state,
            step=state.step + 1,
            compute_params=state.compute_params | compute_params,
            masters=state.masters | masters,
            optimizer=layout.write_optimizer(arrays),
            buffers=buffers,
        )

    def _update_loss_scale(self, state: TrainState, finite: Bool[Array, ""]) -> TrainState:
        if self.loss_scale is None:
            return state
        return dataclasses.replace(
            state, loss_scale=self.loss_scale.update(state.loss_scale, finite)
        )

    def _metrics(self, state: TrainState, gradients: Gradients, finite: Bool[Array, ""]) -> Metrics:
        scale = {"loss_scale": state.loss_scale["scale"]} if self.loss_scale else {}
        return as_metrics(gradients.loss, grad_norm=gradients.norm, skipped=~finite, **scale)

    def _call_optimizer(self, grads: Any, state: optax.OptState, params: Any, loss: Loss) -> tuple:
        try:
            return self.optimizer.update(grads, state, params, value=loss.value)
        except TypeError as error:
            # Some, such as SAM, declare extra arguments and still refuse this one.
            if "unexpected keyword argument 'value'" not in str(error):
                raise
        return self.optimizer.update(grads, state, params)

    def init(self, params: Tensors, buffers: Tensors) -> TrainState:
        """Build the state before the first step."""
        layout = self.state_layout
        params = {n: jnp.asarray(params[n], x.dtype) for n, x in layout.master_shapes.items()}
        optimizer_state = self.optimizer.init(layout.abstract_model.trainable_tree(params))
        compute_params, masters = layout.write_params(params, tables={})
        return TrainState(
            step=jnp.int32(0),
            compute_params=compute_params,
            masters=masters,
            optimizer=layout.write_optimizer(layout.optimizer_arrays(optimizer_state)),
            buffers={name: strongly_typed(x) for name, x in buffers.items()},
            loss_scale=self.loss_scale.init() if self.loss_scale else {},
        )

    def gradients(self, state: TrainState, batch: Any) -> tuple[Float[Array, ""], Tensors]:
        """Compute the loss and every parameter's gradient, which is zero for frozen ones."""
        gradients = self._gradients(state, batch)
        shapes = self.state_layout.abstract_model.params | self.state_layout.master_shapes
        zeros = {name: jnp.zeros(x.shape, x.dtype) for name, x in shapes.items()}
        return jnp.asarray(gradients.loss.value), zeros | gradients.grads

    def evaluate(self, state: TrainState, batch: Any) -> Metrics:
        """Compute the loss in evaluation mode."""
        return as_metrics(self.forward_backward.evaluate(_with_expert_slots(state), batch))

    def predict(self, function: Callable, state: TrainState, batch: Any) -> Any:
        """Compute `function(model, rows)` in evaluation mode."""
        return self.forward_backward.predict(function, _with_expert_slots(state), batch)


def _with_expert_slots(state: TrainState) -> TrainState:
    """Add the tables of expert slots to the buffers, where the MoE layers read them."""
    return dataclasses.replace(state, buffers=state.buffers | state.placement)
