"""A model's sizes, from which a command chooses a mesh, checks it and describes the run."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxmoe.errors import UsageError, either
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.config.build import is_frozen, with_adapter_shapes
from jaxmoe.experiments.config.freezing import count_parameters, trained_weights
from jaxmoe.experiments.config.layer_ranges import by_path
from jaxmoe.experiments.workload import moe_layers
from jaxmoe.kernels import choose_grouped
from jaxmoe.layers import Stack
from jaxmoe.layers.adapter import is_adapter, is_base
from jaxmoe.layers.offload import is_offloaded
from jaxmoe.layers.packed import format_of
from jaxmoe.layers.state import variables
from jaxmoe.mesh import Placement, divisors, mesh_sizes, placement
from jaxmoe.models import Transformer, TransformerConfig
from jaxmoe.models.flops import TrainedWeights
from jaxmoe.models.transformer import stack_specs
from jaxmoe.models.weights import abstract_model
from jaxmoe.training.abstract_model import AbstractModel, ModelSource
from jaxmoe.training.assembly import check_pipeline, check_splits_sequences
from jaxmoe.training.precision import is_float
from jaxmoe.utils.dtypes import DTYPES


@dataclass(frozen=True)
class Architecture:
    """The built-in model or a custom one, without its weights.

    Attributes:
        abstract: The built-in model's config, or a custom model with shapes in place of arrays.
        transformer: Its config, if it is a `Transformer`.
        experts: The number of experts in each layer, or in each `MoE` module of a custom model.
        splittable: The sizes that the expert axis should divide.
        split: "hidden" if every layer splits its experts' width, or else "experts".
    """

    abstract: TransformerConfig | nnx.Module
    transformer: TransformerConfig | None
    experts: list[int]
    splittable: list[int]
    split: str
    _adapted: dict[Any, nnx.Module] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def module(self) -> Any:
        """Trace the model once, with shapes in place of arrays."""
        model = self.abstract
        return abstract_model(model) if isinstance(model, TransformerConfig) else model

    def count_parameters(self, config: Config) -> tuple[int, int]:
        """Count all parameters and the trained ones. This checks `frozen` and LoRA's targets."""
        total, trained = count_parameters(self.abstract, config.frozen, self.module)
        return total, self.count_adapters(config) if config.lora else trained

    def count_adapters(self, config: Config) -> int:
        """Count the parameters that LoRA trains."""
        frozen = by_path(config.frozen, self.abstract)
        adapters = variables(self._with_adapters(config), is_adapter).items()
        return sum(math.prod(x.shape) for path, x in adapters if not is_frozen(path, frozen))

    def describe_base(self, config: Config) -> dict[str, Any]:
        """Return the formats and the bytes of LoRA's base, and how many are in host memory."""
        model = self._with_adapters(config)
        width = DTYPES[config.precision].itemsize

        def size(kind: nnx.filterlib.Filter) -> int:
            return sum(
                math.prod(x.shape) * (width if is_float(x) else x.dtype.itemsize)
                for x in variables(model, kind).values()
            )

        formats = {held.codes for x in variables(model).values() if (held := format_of(x))}
        return {"formats": sorted(formats), "bytes": size(is_base), "offloaded": size(is_offloaded)}

    def trained_weights(self, config: Config) -> TrainedWeights:
        """Describe what a run of the built-in model freezes and adapts, to count its FLOPs."""
        assert self.transformer
        return trained_weights(config, self.transformer, self._with_adapters(config))

    def _with_adapters(self, config: Config) -> Any:
        if config.lora not in self._adapted:
            self._adapted[config.lora] = with_adapter_shapes(config, self.module)
        return self._adapted[config.lora]

    def placed_layers(self, mesh: Mesh) -> list[dict[str, int]]:
        """List each MoE layer's index, its number of experts, and their layout on `mesh`."""
        data, expert = mesh_sizes(mesh)

        layers = []
        for index, count in enumerate(self.experts):
            if count:
                hidden = self.split == "hidden"
                place = Placement(expert, data, count) if hidden else placement(count, mesh)
                layers.append({"layer": index, "experts": count, **dataclasses.asdict(place)})
        return layers

    def check_context(self, context: int) -> None:
        """Refuse a context-parallel size that the model cannot run with."""
        if isinstance(self.abstract, nnx.Module):
            check_splits_sequences(self.abstract, context)
        if self.transformer is None:
            return
        counts = {"attention heads": self.transformer.num_heads}
        if self.transformer.delta_net:
            counts["key heads of linear attention"] = self.transformer.delta_net.key_heads
        if self.transformer.mamba:
            counts["heads of Mamba"] = self.transformer.mamba.heads
        for name, heads in counts.items():
            if heads % context:
                raise UsageError(
                    f"The model's {heads} {name} cannot be split over context={context}. "
                    f"Use context={either(divisors(math.gcd(*counts.values())))}."
                )

    def check_pipeline(self, stages: int, zero_stage: int) -> None:
        """Refuse a number of pipeline stages that the model's blocks cannot be divided among."""
        if isinstance(self.abstract, TransformerConfig):
            depths = [spec.depth for spec in stack_specs(self.abstract)]
        else:
            depths = [m.depth for _, m in nnx.iter_modules(self.abstract) if isinstance(m, Stack)]
        check_pipeline(stages, zero_stage, depths)

    def kernel(self, mesh: Mesh, precision: str) -> str | None:
        """Name the kernel that runs the built-in model's experts. Custom models give None."""
        if not isinstance(self.abstract, TransformerConfig):
            return None
        with jax.set_mesh(mesh):
            return choose_grouped(self.abstract.kernel, DTYPES[precision])


def describe(source: TransformerConfig | ModelSource) -> Architecture:
    """Describe the built-in model from its config, or a custom model by tracing it."""
    if isinstance(source, TransformerConfig):
        experts = [layer.num_experts for layer in source.layers + source.prediction_layers]
        splittable = [source.d_hidden] if source.split == "hidden" else experts
        return Architecture(source, source, experts, splittable, source.split)
    model: Any = AbstractModel(source, jnp.float32, None).model
    if isinstance(model, Transformer):
        return dataclasses.replace(describe(model.config), abstract=model)
    layers = moe_layers(model)
    experts = [layer.num_experts for layer in layers]
    splittable = [m.d_hidden if m.split == "hidden" else m.num_experts for m in layers]
    hidden = layers and all(layer.split == "hidden" for layer in layers)
    return Architecture(model, None, experts, splittable, "hidden" if hidden else "experts")


def check_length(length: int, context: int) -> None:
    """Refuse a sequence length that `context` does not divide."""
    if length % context:
        raise UsageError(
            f"Rows of {length} tokens cannot be split over context={context}. Use --set "
            f"data.seq_len={length + -length % context}, or another multiple of {context}."
        )
