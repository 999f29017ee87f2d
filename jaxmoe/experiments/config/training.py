"""The `[zero]`, `[loss_scale]` and `[lora]` tables. docs/config.md describes each key."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import Field, SerializeAsAny

import jaxmoe  # its packages load at first use, so a config is checked without JAX
from jaxmoe.errors import UsageError
from jaxmoe.utils.schema import Bytes, Count, Kind, Natural, Patterns, Positive, Section, Share


class BucketingConfig(Kind):
    table = "zero.packing"
    kind: str = "buckets"

    @abstractmethod
    def build(self) -> Any:
        """Build the rule that groups tensors into collectives."""


class BucketsConfig(BucketingConfig):
    kind: Literal["buckets"] = "buckets"
    max_bytes: Bytes | None = None

    def build(self) -> Any:
        return jaxmoe.sharding.Buckets(**self.options())


class PerTensorConfig(BucketingConfig):
    kind: Literal["per_tensor"] = "per_tensor"

    def build(self) -> Any:
        return jaxmoe.sharding.PerTensor(**self.options())


class ChunksConfig(BucketingConfig):
    kind: Literal["chunks"] = "chunks"
    search: Literal["simple", "minimum_waste", "optimal"] | None = None
    split_number: Count | None = None
    min_bytes: Bytes | None = None
    step_bytes: Bytes | None = None

    def build(self) -> Any:
        return jaxmoe.sharding.Chunks(**self.options())


class ZeroConfig(Section):
    main = "stage"
    stage: Annotated[Natural, Field(le=3)] = 0
    packing: SerializeAsAny[BucketingConfig] = BucketsConfig()
    overlap_grad_reduce: bool | None = None
    overlap_param_gather: bool | None = None
    reuse_fp32_param: bool | None = None
    cache_bytes: Bytes | None = None
    prefetch: Natural | None = None
    offload: Share | None = None

    def build(self) -> Any:
        return jaxmoe.sharding.Zero(**self.given("packing"), packing=self.packing.build())


class LossScaleConfig(Section):
    main = "constant"
    constant: Positive | None = None
    initial: Positive | None = None
    growth_interval: Count | None = None
    hysteresis: Count | None = None
    minimum: Positive | None = None
    maximum: Positive | None = None

    def build(self) -> Any:
        dynamic = self.given("constant")
        if self.constant is None:
            return jaxmoe.training.LossScale(**dynamic)
        if dynamic:
            raise UsageError("loss_scale is either constant or dynamic. Remove one kind of key.")
        return jaxmoe.training.LossScale.constant(self.constant)


class LoraConfig(Section):
    main = "rank"
    rank: Count = 16
    alpha: Positive | None = None
    targets: Patterns | None = None
    tokens: tuple[Natural, ...] | None = None
    quantize: Literal["nf4"] | None = None
    offload: bool | None = None

    def adapt(self, model: Any, seed: int) -> Any:
        """Add adapters to `model`: a built module, or a function of `nnx.Rngs` that builds one."""
        from flax import nnx

        from jaxmoe.layers.lora import add_lora

        def adapted(base: nnx.Module) -> nnx.Module:
            return add_lora(base, self.rank, **self.given("rank"), rngs=nnx.Rngs(seed))

        if isinstance(model, nnx.Module):
            return adapted(model)
        return lambda rngs: adapted(model(rngs))
