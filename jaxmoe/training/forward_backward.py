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
from jaxmoe.layers.weight_gather import Feed
from jaxmoe.mesh import batch_axes, rank, varies_over, varying
from jaxmoe.sharding.reduction import Reducer, Tensors
from jaxmoe.training.abstract_model import Blueprint, leaf_name
from jaxmoe.training.accumulation import Sums, divert
from jaxmoe.training.loss import Loss, across_devices, across_microbatches, per_weight
from jaxmoe.training.precision import carried, cast_floats
from jaxmoe.training.prefetch import Allowance, first_use
from jaxmoe.training.rewrites.float32_sums import with_float32_sums
from jaxmoe.training.rewrites.padding import keeping_zeros

LossFn = Callable[[Any, Any], Loss | Array]


@dataclass(frozen=True, eq=False)
class Passes:
    """Runs `loss_fn` on one device's part of each microbatch."""

    blueprint: Blueprint
    loss_fn: LossFn
    reducer: Reducer
    allowances: dict[Path, Allowance]
    dtype: Any
    microbatches: int

    def evaluate(self, weights: Tensors, rest: Tensors, step: Int[Array, ""], batch: Any) -> Loss:
        """The loss, with the model in evaluation mode."""
        weights = self._at_hand(weights)

        def one(_: None, index: Int[Array, ""], part: Any) -> tuple[None, Loss]:
            model = self._model(self.blueprint.eval_graph, weights, {}, rest)[0]
            return None, self._run(model, step, index, part)[0]

        return self._each_microbatch(one, None, batch)[1]

    def gradients(
        self,
        weights: Tensors,
        rest: Tensors,
        step: Int[Array, ""],
        batch: Any,
        scale: Float[Array, ""],
    ) -> tuple[Loss, Tensors, Float[Array, ""], Tensors]:
        """The loss, its reduced and unscaled gradients, their norm, and the model's new state."""
        if self.reducer.zero.packing.by_first_use:
            self = self._ordered_by_use(weights, rest, step, batch)
        reducer, zero = self.reducer, self.reducer.zero
        weights = self._at_hand(weights)
        reduced = zero.reduces_in_backward or zero.stage == 2

        def one(carry: tuple, index: Int[Array, ""], part: Any) -> tuple[tuple, Loss]:
            sums, rest = carry
            run = functools.partial(self._run, step=step, index=index, batch=part)
            if zero.reduces_in_backward or (self.microbatches > 1 and not reduced):
                sums, loss, changed = self._add_in_backward(run, weights, rest, sums, scale)
            else:
                sums, loss, changed = self._add_afterwards(run, weights, rest, sums, scale)
            return (sums, rest | changed), loss

        sums = Sums(reducer.zeros(reduced), jnp.float32(0))
        (sums, rest), loss = self._each_microbatch(one, (sums, rest), batch)
        grads = sums.grads if reduced else reducer.reduce(lax.optimization_barrier(sums.grads))
        if self.microbatches > 1:
            grads = jax.tree.map(lambda g: g * per_weight(sums.unit, loss.weight), grads)
        grads = jax.tree.map(lambda g: g / scale, grads)
        return loss, grads, reducer.norm(grads), self._end_step(weights, rest)

    def _add_in_backward(
        self, run: Callable, weights: Tensors, rest: Tensors, sums: Sums, scale: Float[Array, ""]
    ) -> tuple[Sums, Loss, Tensors]:
        """Each gradient joins its sum as it appears: the sums are the cotangent of the sinks."""

        def objective(sinks: Tensors) -> tuple[tuple, tuple[Loss, Tensors]]:
            model, feeds = self._model(self.blueprint.train_graph, weights, sinks, rest)
            loss, changed = run(model)
            outlets = {name: x for feed in feeds for name, x in feed.outlet().items()}
            return (loss.value, sinks | outlets), (loss, changed)

        sinks = self.reducer.zeros(self.reducer.zero.reduces_in_backward)
        pull, loss, changed = _forward(objective, sinks)
        sums, share = self._admit(sums, loss)
        grads = _backward(pull, (scale * share, sums.grads))
        return sums._replace(grads=grads), loss, changed

    def _add_afterwards(
        self, run: Callable, weights: Tensors, rest: Tensors, sums: Sums, scale: Float[Array, ""]
    ) -> tuple[Sums, Loss, Tensors]:
        """All gradients wait for the end of the backward pass."""

        def objective(local: Tensors) -> tuple[ArrayLike, tuple[Loss, Tensors]]:
            model, _ = self._model(self.blueprint.train_graph, weights | local, {}, rest)
            loss, changed = run(model)
            return loss.value, (loss, changed)

        # Varying inputs give local gradients: nothing is summed unless the reducer does it.
        local = {name: varying(weights[name]) for name in self.blueprint.trainable}
        pull, loss, changed = _forward(objective, local)
        sums, share = self._admit(sums, loss)
        grads = _backward(pull, scale * share)
        if self.reducer.zero.stage == 2:
            grads = self.reducer.reduce(lax.optimization_barrier(grads))
        grads = cast_floats(grads, jnp.float32)
        if self.microbatches > 1:
            grads = jax.tree.map(jnp.add, sums.grads, grads)
        return sums._replace(grads=grads), loss, changed

    def _admit(self, sums: Sums, loss: Loss) -> tuple[Sums, Any]:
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
        self, graph: nnx.GraphDef, weights: Tensors, sinks: Tensors, rest: Tensors
    ) -> tuple[Any, list[Feed]]:
        """The model, wired to gather at stage 3 and to send its gradients to `sinks`."""
        reducer, gathers = self.reducer, self.reducer.zero.stage == 3
        if not (gathers or sinks):
            return self.blueprint.merge(graph, varying(weights), rest), []
        widen = functools.partial(cast_floats, dtype=jnp.float32)
        collect = reducer.reduce if reducer.zero.reduces_in_backward else widen

        def pick(names: list[str]) -> tuple[Tensors, Tensors]:
            return {n: weights[n] for n in names}, {n: sinks[n] for n in names if n in sinks}

        def load(stored: Tensors, sinks: Tensors) -> Tensors:
            return divert(collect, varying(reducer.gather(stored) if gathers else stored), sinks)

        stacks = self.blueprint.stacks
        stacked = {name for names in stacks.values() for name in names}
        params: Tensors = {}
        # Stacks are loaded whole too, for code that reads their weights directly. Otherwise
        # that is dead code, and each block loads its own.
        for names in [[name for name in weights if name not in stacked], *stacks.values()]:
            params |= load(*pick(names))
        model, feeds = self.blueprint.merge(graph, params, rest), []
        for path, module in nnx.iter_modules(model):
            if isinstance(module, Stack) and (names := stacks.get(path, [])):

                def load_block(stored: Tensors, sinks: Tensors, names: list[str] = names) -> list:
                    block = load(stored, sinks)
                    return [block[name] for name in names]

                stored, own = pick(names)
                keep, prefetch = self.allowances.get(path, Allowance())
                whole = [params[name] for name in names]
                module.feed = Feed(stored, load_block, whole, gathers, keep, prefetch, own)
                feeds.append(module.feed)
        return model, feeds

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
        for path in self.blueprint.frozen_statistics:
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

    def _end_step(self, weights: Tensors, rest: Tensors) -> Tensors:
        model = self.blueprint.merge(self.blueprint.train_graph, weights, rest)
        before = snapshot(model)
        for _, module in nnx.iter_modules(model):
            if isinstance(module, MoE):
                module.end_step()
        changed, frozen = changes(model, before), self.blueprint.frozen_statistics
        return rest | {path_name(path): v for path, v in changed.items() if path not in frozen}

    def _ordered_by_use(self, weights: Tensors, rest: Tensors, step: Array, batch: Any) -> "Passes":
        part = batch if self.microbatches == 1 else _microbatch(batch, 0)

        def forward(whole: Tensors) -> Loss:
            model = self.blueprint.merge(self.blueprint.train_graph, whole, rest)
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
