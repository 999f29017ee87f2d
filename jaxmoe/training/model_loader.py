"""Build the model on one device, with ZeRO-3's weight gathers and the backward hooks.

Gradient proxies are zeros that a backward hook gives the parameters' gradients to, so that those
can be reduced or accumulated during the backward pass. `ForwardBackward` explains why.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmoe.layers import Stack
from jaxmoe.layers.state import Path
from jaxmoe.layers.weight_gather import Pipeline, WeightGather
from jaxmoe.mesh import varying
from jaxmoe.sharding.reduction import Reducer, Tensors
from jaxmoe.sharding.zero import ReductionSchedule
from jaxmoe.training.abstract_model import AbstractModel
from jaxmoe.training.buffers import next_value, sequential_state
from jaxmoe.training.precision import cast_floats
from jaxmoe.training.prefetch import PrefetchPlan


@dataclass(frozen=True, eq=False)
class ModelLoader:
    """Makes the model that `loss_fn` is given. It runs inside `shard_map`."""

    abstract_model: AbstractModel
    reducer: Reducer
    schedule: ReductionSchedule
    prefetch_plans: dict[Path, PrefetchPlan]
    pipelined: frozenset[Path]

    def load(
        self, graph: nnx.GraphDef, stored: Tensors, buffers: Tensors, proxies: Tensors
    ) -> tuple[Any, list[WeightGather]]:
        """Return the model and its stacks' gathers. Gradients go to `proxies`, if there are any."""
        if not (proxies or self._is_stage_3 or any(map(self._is_sharded, stored))):
            return self.abstract_model.merge(graph, varying(stored), buffers), []
        stacks = self.abstract_model.stacks
        stacked = {name for names in stacks.values() for name in names}
        unstacked = [name for name in stored if name not in stacked]
        params: Tensors = {}
        # Whole stacks are loaded too, for code that reads their weights directly. If none does,
        # the compiler removes this, since each block loads its own weights.
        for names in [unstacked, *stacks.values()]:
            params |= self._load_params(_only(names, stored), _only(names, proxies))

        model = self.abstract_model.merge(graph, params, buffers)
        weight_gathers = []
        for path, stack in nnx.iter_modules(model):
            if isinstance(stack, Stack) and (names := stacks.get(path, [])):
                plan = self.prefetch_plans.get(path, PrefetchPlan())
                stack.weight_gather = WeightGather(
                    inputs=_only(names, stored),
                    load=functools.partial(self._load_block, names),
                    stacked=[params[name] for name in names],
                    gathered=[n for n, name in enumerate(names) if self._is_sharded(name)],
                    gathers=self._is_stage_3 or any(map(self._is_sharded, names)),
                    keep=plan.keep,
                    prefetch=plan.prefetch,
                    proxies=_only(names, proxies),
                    pipeline=self._pipeline(path, stack) if path in self.pipelined else None,
                )
                weight_gathers.append(stack.weight_gather)
        return model, weight_gathers

    @property
    def _is_stage_3(self) -> bool:
        return self.reducer.zero.stage == 3

    def _is_sharded(self, name: str) -> bool:
        layout = self.reducer.layouts[name]
        return bool(layout.cut) and (self._is_stage_3 or layout.offloaded)

    def _pipeline(self, path: Path, stack: Stack) -> Pipeline:
        block = (*path, "block")
        return Pipeline(
            gather=self.reducer.gather_for_stage,
            reduce=self.reducer.reduce_from_stages,
            state=sequential_state(self.abstract_model, block, stack.block),
            checked=lambda at, new, old: next_value((*block, *at), new, old),
        )

    def _load_block(self, names: list[str], stored: Tensors, proxies: Tensors) -> list:
        params = self._load_params(stored, proxies)
        return [params[name] for name in names]

    def _load_params(self, stored: Tensors, proxies: Tensors) -> Tensors:
        shards = {name: x for name, x in stored.items() if self._is_sharded(name)}
        params = varying(stored | self.reducer.gather(shards))
        if not proxies:
            return params
        return params | _backward_hook(self._for_proxies, _only(list(proxies), params), proxies)

    def _for_proxies(self, grads: Tensors) -> Tensors:
        if self.schedule is ReductionSchedule.IN_BACKWARD:
            return self.reducer.reduce(grads)
        return cast_floats(grads, jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _backward_hook(
    hook: Callable[[Tensors], Tensors], params: Tensors, proxies: Tensors
) -> Tensors:
    """Return `params`. In the backward pass, `proxies` receive `hook` of their gradients."""
    return params


_backward_hook.defvjp(
    lambda hook, params, proxies: (params, None),
    lambda hook, _, grads: (None, hook(grads)),
)


def _only(names: list[str], tensors: Tensors) -> Tensors:
    return {name: tensors[name] for name in names if name in tensors}
