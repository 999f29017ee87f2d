"""One device's forward and backward passes over its microbatches, inside `shard_map`."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmoe.errors import UsageError
from jaxmoe.layers import MoE, Stack
from jaxmoe.layers.randomness import Microbatch, RowKey
from jaxmoe.layers.state import Path, changes, path_name, snapshot, variables
from jaxmoe.layers.weight_gather import WeightGather
from jaxmoe.mesh import batch_axes, rank, varies_over, varying
from jaxmoe.sharding.reduction import Reducer, Tensors
from jaxmoe.training.abstract_model import AbstractModel, leaf_name
from jaxmoe.training.accumulation import Accumulator, divert
from jaxmoe.training.loss import Loss, across_devices, across_microbatches, per_weight
from jaxmoe.training.precision import carried, cast_floats
from jaxmoe.training.prefetch import PrefetchPlan, first_use
from jaxmoe.training.rewrites.float32_sums import with_float32_sums
from jaxmoe.training.rewrites.padding import keeping_zeros

LossFn = Callable[[Any, Any], Loss | Array]


@dataclass(frozen=True, eq=False)
class ForwardBackward:
    """Runs `loss_fn` on one device's part of each microbatch."""

    abstract_model: AbstractModel
    loss_fn: LossFn
    reducer: Reducer
    prefetch_plans: dict[Path, PrefetchPlan]
    dtype: Any
    microbatches: int

    def evaluate(
        self, weights: Tensors, buffers: Tensors, step: Int[Array, ""], batch: Any
    ) -> Loss:
        """The loss, with the model in evaluation mode."""
        weights = self._at_hand(weights)

        def one(_: None, index: Int[Array, ""], part: Any) -> tuple[None, Loss]:
            model = self._model(self.abstract_model.eval_graph, weights, {}, buffers)[0]
            return None, self._run(model, step, index, part)[0]

        return self._each_microbatch(one, None, batch)[1]

    def gradients(
        self,
        weights: Tensors,
        buffers: Tensors,
        step: Int[Array, ""],
        batch: Any,
        scale: Float[Array, ""],
    ) -> tuple[Loss, Tensors, Float[Array, ""], Tensors]:
        """The loss, its reduced and unscaled gradients, their norm, and the model's new state."""
        if self.reducer.zero.packing.by_first_use:
            self = self._ordered_by_use(weights, buffers, step, batch)
        reducer, zero = self.reducer, self.reducer.zero
        weights = self._at_hand(weights)
        reduced = zero.reduces_in_backward or zero.stage == 2

        def one(carry: tuple, index: Int[Array, ""], part: Any) -> tuple[tuple, Loss]:
            sums, buffers = carry
            run = functools.partial(self._run, step=step, index=index, batch=part)
            if zero.reduces_in_backward or (self.microbatches > 1 and not reduced):
                sums, loss, changed = self._add_in_backward(run, weights, buffers, sums, scale)
            else:
                sums, loss, changed = self._add_afterwards(run, weights, buffers, sums, scale)
            return (sums, buffers | changed), loss

        sums = Accumulator(reducer.zeros(reduced), jnp.float32(0))
        (sums, buffers), loss = self._each_microbatch(one, (sums, buffers), batch)
        grads = sums.grads if reduced else reducer.reduce(lax.optimization_barrier(sums.grads))
        if self.microbatches > 1:
            grads = jax.tree.map(lambda g: g * per_weight(sums.unit, loss.weight), grads)
        grads = jax.tree.map(lambda g: g / scale, grads)
        return loss, grads, reducer.norm(grads), self._end_step(weights, buffers)

    def _add_in_backward(
        self,
        run: Callable,
        weights: Tensors,
        buffers: Tensors,
        sums: Accumulator,
        scale: Float[Array, ""],
    ) -> tuple[Accumulator, Loss, Tensors]:
        """Each gradient joins its sum as it appears: the sums are the cotangent of the sinks."""

        def objective(sinks: Tensors) -> tuple[tuple, tuple[Loss, Tensors]]:
            model, weight_gathers = self._model(
                self.abstract_model.train_graph, weights, sinks, buffers
            )
            loss, changed = run(model)
            outlets = {
                name: x
                for weight_gather in weight_gathers
                for name, x in weight_gather.outlet().items()
            }
            return (loss.value, sinks | outlets), (loss, changed)

        sinks = self.reducer.zeros(self.reducer.zero.reduces_in_backward)
        pull, loss, changed = _forward(objective, sinks)
        sums, share = self._admit(sums, loss)
        grads = _backward(pull, (scale * share, sums.grads))
        return sums._replace(grads=grads), loss, changed

    def _add_afterwards(
        self,
        run: Callable,
        weights: Tensors,
        buffers: Tensors,
        sums: Accumulator,
        scale: Float[Array, ""],
    ) -> tuple[Accumulator, Loss, Tensors]:
        """All gradients wait for the end of the backward pass."""

        def objective(local: Tensors) -> tuple[ArrayLike, tuple[Loss, Tensors]]:
            model, _ = self._model(self.abstract_model.train_graph, weights | local, {}, buffers)
            loss, changed = run(model)
            return loss.value, (loss, changed)

        # Varying inputs give local gradients: nothing is summed unless the reducer does it.
        local = {name: varying(weights[name]) for name in self.abstract_model.trainable}
        pull, loss, changed = _forward(objective, local)
        sums, share = self._admit(sums, loss)
        grads = _backward(pull, scale * share)
        if self.reducer.zero.stage == 2:
            grads = self.reducer.reduce(lax.optimization_barrier(grads))
        grads = cast_floats(grads, jnp.float32)
        if self.microbatches > 1:
            grads = jax.tree.map(jnp.add, sums.grads, grads)
        return sums._replace(grads=grads), loss, changed

    def _admit(self, sums: Accumulator, loss: Loss) -> tuple[Accumulator, Any]:
        """The sums, ready for a microbatch with this loss, and the factor on its gradient."""
        if self.microbatches == 1:
            return sums, 1
        return sums.admit(jnp.asarray(loss.weight), narrow=self.dtype == jnp.float16)

    def _at_hand(self, weights: Tensors) -> Tensors:
        """The weights that serve every microbatch of this step."""
        return self.reducer.gather(weights) if self.reducer.zero.overlap_param_gather else weights

    def _each_microbatch(self, one: Callable, carry: Any, batch: Any) -> tuple[Any, Loss]:
        one = with_float32_sums(one)
        if self.microbatches == 1:
            return one(carry, jnp.int32(0), batch)

        def body(carry: Any, index: Int[Array, ""]) -> tuple[Any, Loss]:
            return one(carry, index, _microbatch(batch, index))

        carry, losses = lax.scan(body, carry, jnp.arange(self.microbatches, dtype=jnp.int32))
        return carry, across_microbatches(losses)

    def _model(
        self, graph: nnx.GraphDef, weights: Tensors, sinks: Tensors, buffers: Tensors
    ) -> tuple[Any, list[WeightGather]]:
        """The model, wired to gather at stage 3 and to send its gradients to `sinks`."""
        reducer, gathers = self.reducer, self.reducer.zero.stage == 3
        if not (gathers or sinks):
            return self.abstract_model.merge(graph, varying(weights), buffers), []
        widen = functools.partial(cast_floats, dtype=jnp.float32)
        collect = reducer.reduce if reducer.zero.reduces_in_backward else widen

        def pick(names: list[str]) -> tuple[Tensors, Tensors]:
            return {n: weights[n] for n in names}, {n: sinks[n] for n in names if n in sinks}

        def load(stored: Tensors, sinks: Tensors) -> Tensors:
            return divert(collect, varying(reducer.gather(stored) if gathers else stored), sinks)

        stacks = self.abstract_model.stacks
        stacked = {name for names in stacks.values() for name in names}
        params: Tensors = {}
        # Stacks are loaded whole too, for code that reads their weights directly. Otherwise
        # that is dead code, and each block loads its own.
        for names in [[name for name in weights if name not in stacked], *stacks.values()]:
            params |= load(*pick(names))
        model, weight_gathers = self.abstract_model.merge(graph, params, buffers), []
        for path, module in nnx.iter_modules(model):
            if isinstance(module, Stack) and (names := stacks.get(path, [])):

                def load_block(stored: Tensors, sinks: Tensors, names: list[str] = names) -> list:
                    block = load(stored, sinks)
                    return [block[name] for name in names]

                stored, own = pick(names)
                keep, prefetch = self.prefetch_plans.get(path, PrefetchPlan())
                whole = [params[name] for name in names]
                module.weight_gather = WeightGather(
                    stored, load_block, whole, gathers, keep, prefetch, own
                )
                weight_gathers.append(module.weight_gather)
        return model, weight_gathers

    def _run(
        self, model: Any, step: Int[Array, ""], index: Int[Array, ""], batch: Any
    ) -> tuple[Loss, Tensors]:
        """One microbatch's loss over all devices, and the state that it changed."""
        _reseed(model, step, index)
        before = snapshot(model)
        with _naming_varying():
            result = self.loss_fn(model, cast_floats(batch, self.dtype))
        changed = changes(model, before)
        for path in variables(model, nnx.RngState):
            changed.pop(path, None)  # keys follow from the step, so they need no carrying
        for path in self.abstract_model.frozen_statistics:
            changed.pop(path, None)
        new = {}
        for path, value in changed.items():
            for (at, old), leaf in zip(
                jax.tree.leaves_with_path(before[path]), jax.tree.leaves(value), strict=True
            ):
                name = path_name((*path, leaf_name(at)) if at else path)
                new[name] = carried(f"The model's {name}", leaf, old)
                if varies_over(new[name]):
                    raise UsageError(
                        f"The model assigns {name} a value that may differ between devices. Sum "
                        "their parts with jaxmoe.total(x). If it comes from weights alone, "
                        "assign the mean, jaxmoe.total(x) / jaxmoe.total(1)."
                    )
        return across_devices(result), new

    def _end_step(self, weights: Tensors, buffers: Tensors) -> Tensors:
        model = self.abstract_model.merge(self.abstract_model.train_graph, weights, buffers)
        before = snapshot(model)
        for _, module in nnx.iter_modules(model):
            if isinstance(module, MoE):
                module.end_step()
        changed, frozen = changes(model, before), self.abstract_model.frozen_statistics
        return buffers | {path_name(path): v for path, v in changed.items() if path not in frozen}

    def _ordered_by_use(
        self, weights: Tensors, buffers: Tensors, step: Array, batch: Any
    ) -> "ForwardBackward":
        part = batch if self.microbatches == 1 else _microbatch(batch, 0)

        def forward(whole: Tensors) -> Loss:
            model = self.abstract_model.merge(self.abstract_model.train_graph, whole, buffers)
            return self._run(model, step, jnp.int32(0), part)[0]

        whole = self.reducer.gather(weights) if self.reducer.zero.stores_shards else weights
        layouts = {name: self.reducer.layouts[name] for name in first_use(forward, varying(whole))}
        return dataclasses.replace(self, reducer=dataclasses.replace(self.reducer, layouts=layouts))


def _forward(objective: Callable, inputs: Tensors) -> tuple[Callable, Loss, Tensors]:
    """The backward pass to come, the loss, and the state that changed."""
    with _naming_varying():
        result: tuple = jax.vjp(objective, inputs, has_aux=True)  # type: ignore[call-overload]
    _, pull, (loss, changed) = result
    return pull, loss, changed


def _backward(pull: Callable, cotangent: Any) -> Tensors:
    with _naming_varying():
        return keeping_zeros(pull)(cotangent)[0]


@contextlib.contextmanager
def _naming_varying() -> Iterator[None]:
    """Turn JAX's complaints about varying types into their fix."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not re.search(r"manual ax[ie]s", str(error)):
            raise
        raise UsageError(
            "A value that is the same on all devices stands for one that differs. Wrap it in "
            "jaxmoe.varying(...): the initial carry of a scan or loop, the constant that a cond's "
            "branch returns, or a custom_vjp's constant argument. For nnx.RNN, pass "
            "initial_carry=jaxmoe.varying(carry)."
        ) from error


def _microbatch(batch: Any, index: Int[Array, ""] | int) -> Any:
    return jax.tree.map(lambda x: x[index] if x.ndim else x, batch)


def _reseed(model: nnx.Module, step: Int[Array, ""], index: Int[Array, ""]) -> None:
    """Give every key a new value each step, and Flax's own a new one on each device too."""
    for variable in variables(model, nnx.RngKey).values():
        keys = variable.get_value()
        for salt in [step] if isinstance(variable, RowKey) else [step, index, rank(batch_axes())]:
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), salt).reshape(keys.shape)
        variable.set_value(keys)
    for variable in variables(model, Microbatch).values():
        variable.set_value(jnp.full(variable.shape, index))
