"""The forward and backward passes over a step's microbatches, and the reduction of gradients."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmoe.layers.state import Path, snapshot
from jaxmoe.mesh import AnyMesh, Grid, group_size, rank, varying
from jaxmoe.sharding.reduction import Reducer, Tensors
from jaxmoe.sharding.zero import ReductionSchedule
from jaxmoe.training.abstract_model import AbstractModel
from jaxmoe.training.batch import batch_specs, microbatch, microbatches_per_stage
from jaxmoe.training.buffers import changed_buffers, end_step, reseed
from jaxmoe.training.loss import (
    Loss,
    across_devices,
    across_microbatches,
    across_stages,
    explain_varying_errors,
    per_weight,
)
from jaxmoe.training.model_loader import ModelLoader
from jaxmoe.training.precision import cast_floats
from jaxmoe.training.prefetch import PrefetchPlan, first_use
from jaxmoe.training.rewrites.float32_sums import with_float32_sums
from jaxmoe.training.rewrites.padding import keeping_zeros
from jaxmoe.training.state.train_state import TrainState

LossFn = Callable[[Any, Any], Loss | Array]


class Accumulator(NamedTuple):
    """The running sum of the microbatches' gradients, each scaled by its weight over `unit`.

    Gradients are added inside the backward pass, so the loss must be scaled before it. A weight
    counts tokens, and dividing by `unit` keeps the factor near 1.
    """

    grads: Tensors
    unit: Float[Array, ""]

    def prepare(self, weight: ArrayLike, dtype: Any) -> tuple["Accumulator", Float[Array, ""]]:
        """Return the accumulator for the next microbatch, of `weight`, and its loss's factor.

        The unit is the first weight above 0. In float16, whose range is narrow, it is the largest
        so far, so that no factor exceeds 1, at the cost of rescaling the sums. The stages of a
        pipeline add to the same sums at once, so they share the unit.
        """
        weight = largest = jnp.asarray(weight)
        if stages := Grid.current().stages:
            weight = varying(weight, stages)
            largest = lax.pmax(weight, stages)
        if dtype == jnp.float16:
            unit = jnp.maximum(self.unit, largest)
            grads = jax.tree.map(lambda g: g * per_weight(self.unit, unit), self.grads)
        else:
            unit, grads = jnp.where(self.unit > 0, self.unit, largest), self.grads
        return Accumulator(grads, unit), per_weight(weight, unit)

    def mean(self, total_weight: ArrayLike) -> Tensors:
        """Return the weighted mean of the gradients."""
        return jax.tree.map(lambda g: g * per_weight(self.unit, total_weight), self.grads)


class StepInputs(NamedTuple):
    """The inputs of the forward and backward passes. In `shard_map`, one device's shards."""

    params: Tensors  # the compute parameters
    buffers: Tensors
    step: Int[Array, ""]
    batch: Any
    loss_scale: Float[Array, ""]


class Gradients(NamedTuple):
    """The results of the forward and backward passes."""

    loss: Loss
    grads: Tensors  # reduced and unscaled, in float32
    norm: Float[Array, ""]
    buffers: Tensors  # with the forward pass's updates


@dataclass(frozen=True, eq=False)
class ForwardBackward:
    """Runs `loss_fn` on each device's part of each microbatch, and differentiates it.

    A device runs one microbatch in each turn of a loop. In a pipeline each stage runs its own, so
    there are fewer turns than microbatches, and the `pipelined` stacks pass them between stages.
    """

    abstract_model: AbstractModel
    loss_fn: LossFn
    reducer: Reducer
    schedule: ReductionSchedule
    prefetch_plans: dict[Path, PrefetchPlan]
    microbatches: int
    mesh: AnyMesh
    pipelined: frozenset[Path] = frozenset()

    def __call__(self, state: TrainState, batch: Any) -> Gradients:
        """Compute the loss on a placed batch, and its gradients as unpadded global arrays."""
        layouts = {name: self.reducer.layouts[name] for name in self.abstract_model.trainable}
        shards = {name: layout.spec(sharded=True) for name, layout in layouts.items()}
        on_all_devices = self._shard_map(self.on_device, batch, out_specs=(P(), shards, P(), P()))
        loss, grads, norm, buffers = on_all_devices(_inputs(state, batch))
        grads = {name: layouts[name].logical(grad) for name, grad in grads.items()}
        return Gradients(loss, grads, norm, buffers)

    def on_device(self, inputs: StepInputs) -> tuple[Loss, Tensors, Float[Array, ""], Tensors]:
        """Compute one device's part of `Gradients`. A one-device mesh needs no `shard_map`."""
        if self.reducer.zero.packing.by_first_use:
            self = self._bucketed_by_first_use(inputs)
        inputs = self._with_gathered_params(inputs)
        reduces_last = self.schedule is ReductionSchedule.AFTER_ACCUMULATION

        add_microbatch = with_float32_sums(functools.partial(self._add_microbatch, inputs))
        empty = Accumulator(self.reducer.zeros(reduced=not reduces_last), unit=jnp.float32(0))
        start = empty, inputs.buffers
        if self._turns == 1:
            (accumulator, buffers), loss = add_microbatch(start, jnp.int32(0))
        else:
            (accumulator, buffers), losses = lax.scan(add_microbatch, start, self._all_turns())
            loss = across_microbatches(losses)

        if reduces_last:
            reduced = self.reducer.reduce_after_backward(accumulator.grads)
            accumulator = accumulator._replace(grads=reduced)
        grads = accumulator.mean(loss.weight) if self.microbatches > 1 else accumulator.grads
        grads = {name: grad / inputs.loss_scale for name, grad in grads.items()}
        buffers = end_step(self.abstract_model, inputs.params, buffers)
        return loss, grads, self.reducer.norm(grads), buffers

    def _add_microbatch(
        self, inputs: StepInputs, carry: tuple[Accumulator, Tensors], turn: Int[Array, ""]
    ) -> tuple[tuple[Accumulator, Tensors], Loss]:
        """Run one forward and one backward pass, and add the gradients to the accumulator."""
        accumulator, buffers = carry
        abstract, rows = self.abstract_model, self._rows(inputs.batch, turn)

        def objective(trained: Tensors, proxies: Tensors) -> tuple[tuple, tuple[Loss, Tensors]]:
            params = inputs.params | trained
            model, weight_gathers = self._loader.load(
                abstract.train_graph, params, buffers, proxies
            )
            reseed(model, inputs.step, _microbatch_number(turn))
            before = snapshot(model)
            result = self.loss_fn(model, rows)
            changed = changed_buffers(abstract, model, before, weight_gathers)
            loss = across_devices(result)
            for weight_gather in weight_gathers:
                proxies = proxies | weight_gather.returned_proxies()
            return (varying(loss.value, Grid.current().stages), proxies), (loss, changed)

        if self._uses_backward_hooks:
            # Differentiate with respect to zeros, the proxies, instead of the parameters. Autodiff
            # returns a gradient in its input's shape and dtype, once the pass has ended. ZeRO-3 and
            # accumulation want it at once, in float32, sharded or added to a running sum. So a hook
            # on each parameter hands its gradient to one of the proxies, which has that form. They
            # are outputs too, with the sums so far as their cotangent, so their gradient is the
            # new sums. Nothing reads the zeros, so they take no memory.
            in_backward = self.schedule is ReductionSchedule.IN_BACKWARD
            trained, proxies = {}, self.reducer.zeros(reduced=in_backward)
        else:
            # Varying inputs give local gradients: nothing is summed unless the reducer does it.
            trained, proxies = {n: varying(inputs.params[n]) for n in abstract.trainable}, {}

        with explain_varying_errors():
            forward: tuple = jax.vjp(objective, trained, proxies, has_aux=True)  # type: ignore[call-overload]
            _, backward, (loss, changed) = forward
            share: Any = 1
            if self.microbatches > 1:
                accumulator, share = accumulator.prepare(loss.weight, abstract.dtype)
            sums = {name: accumulator.grads[name] for name in proxies}
            grads, sums = keeping_zeros(backward)((inputs.loss_scale * share, sums))

        if not self._uses_backward_hooks:
            if self.schedule is ReductionSchedule.AFTER_BACKWARD:
                grads = self.reducer.reduce_after_backward(grads)
            sums = cast_floats(grads, jnp.float32)
            if self.microbatches > 1:
                sums = jax.tree.map(jnp.add, accumulator.grads, sums)
        return (accumulator._replace(grads=sums), buffers | changed), across_stages(loss)

    def evaluate(self, state: TrainState, batch: Any) -> Loss:
        """Compute the loss on a placed batch, with the model in evaluation mode."""

        def loss_of(model: Any, rows: Any) -> Loss:
            return across_stages(across_devices(self.loss_fn(model, rows)))

        def on_device(inputs: StepInputs) -> Loss:
            losses = self._each_turn(loss_of, inputs)
            return losses if self._turns == 1 else across_microbatches(losses)

        return self._shard_map(on_device, batch, out_specs=P())(_inputs(state, batch))

    def predict(self, function: Callable, state: TrainState, batch: Any) -> Any:
        """Compute `function(model, rows)` in evaluation mode, and join its rows in order."""
        grid, turns = Grid.of(self.mesh), [None] * (self._turns > 1)
        on_device = functools.partial(self._each_turn, function)
        by_row = P(*turns, grid.stages + grid.rows)
        outputs = self._shard_map(on_device, batch, out_specs=by_row)(_inputs(state, batch))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(by_row) :]), outputs)

    def _each_turn(self, function: Callable, inputs: StepInputs) -> Any:
        """Run `function(model, rows)` in evaluation mode. Several turns' results are stacked."""

        def forward(inputs: StepInputs, turn: Int[Array, ""]) -> Any:
            graph = self.abstract_model.eval_graph
            model, weight_gathers = self._loader.load(graph, inputs.params, inputs.buffers, {})
            reseed(model, inputs.step, _microbatch_number(turn))
            before = snapshot(model)
            with explain_varying_errors():
                result = function(model, self._rows(inputs.batch, turn))
            # Refuse the same assignments as a step does, but keep none.
            changed_buffers(self.abstract_model, model, before, weight_gathers)
            return result

        run = with_float32_sums(functools.partial(forward, self._with_gathered_params(inputs)))
        return run(jnp.int32(0)) if self._turns == 1 else lax.map(run, self._all_turns())

    @property
    def _uses_backward_hooks(self) -> bool:
        """Whether each gradient is reduced or accumulated as the backward pass produces it."""
        if self.schedule is ReductionSchedule.AFTER_ACCUMULATION:
            return self.microbatches > 1
        return self.schedule is ReductionSchedule.IN_BACKWARD

    @property
    def _loader(self) -> ModelLoader:
        return ModelLoader(
            self.abstract_model, self.reducer, self.schedule, self.prefetch_plans, self.pipelined
        )

    def _shard_map(self, on_device: Callable, batch: Any, out_specs: Any) -> Callable:
        rows = batch_specs(batch, self.mesh, self.microbatches)
        in_specs = StepInputs(self.reducer.compute_specs(), P(), P(), rows, P())  # type: ignore[arg-type]
        # On one device there is nothing to check, and a user's collective must not alter types.
        check = self.mesh.size > 1
        return jax.shard_map(on_device, in_specs=(in_specs,), out_specs=out_specs, check_vma=check)

    def _with_gathered_params(self, inputs: StepInputs) -> StepInputs:
        """Gather the updated weights, if `overlap_param_gather` left that to the next step."""
        if not self.reducer.zero.overlap_param_gather:
            return inputs
        layouts = self.reducer.layouts  # offloaded weights are gathered a block at a time
        shards = {name: x for name, x in inputs.params.items() if not layouts[name].offloaded}
        return inputs._replace(params=inputs.params | self.reducer.gather(shards))

    @property
    def _turns(self) -> int:
        return microbatches_per_stage(self.mesh, self.microbatches)

    def _all_turns(self) -> Int[Array, " turns"]:
        return jnp.arange(self._turns, dtype=jnp.int32)

    def _rows(self, batch: Any, turn: Int[Array, ""] | int) -> Any:
        return cast_floats(microbatch(batch, turn, self._turns), self.abstract_model.dtype)

    def _bucketed_by_first_use(self, inputs: StepInputs) -> "ForwardBackward":
        """Return a copy whose reducer orders the parameters as `loss_fn` first reads them."""
        abstract, reducer = self.abstract_model, self.reducer

        def forward(params: Tensors) -> None:
            model = abstract.merge(abstract.train_graph, params, inputs.buffers)
            with explain_varying_errors():
                self.loss_fn(model, self._rows(inputs.batch, 0))

        unsharded = reducer.unsharded(inputs.params)
        layouts = {name: reducer.layouts[name] for name in first_use(forward, varying(unsharded))}
        return dataclasses.replace(self, reducer=dataclasses.replace(reducer, layouts=layouts))


def _microbatch_number(turn: Int[Array, ""]) -> Int[Array, ""]:
    stages = Grid.current().stages
    return turn * group_size(stages) + rank(stages) if stages else turn


def _inputs(state: TrainState, batch: Any) -> StepInputs:
    loss_scale = state.loss_scale.get("scale", jnp.float32(1))
    return StepInputs(state.params, state.buffers, state.step, batch, loss_scale)
