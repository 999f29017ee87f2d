"""The `[router]` and `[transport]` tables. docs/config.md describes each key."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SerializeAsAny

import jaxmoe  # its packages load at first use, so a config is checked without JAX
from jaxmoe.utils.schema import Count, Kind, Natural, NonNegative, Positive, Section


class CapacityConfig(Section):
    main = "factor"
    factor: Positive
    eval_factor: Annotated[float, Field(gt=0, allow_inf_nan=True)] | None = None
    minimum: Natural | None = None
    rule: Literal["megatron", "colossalai"] | None = None
    drop: Literal["position", "probs", "random"] | None = None
    scope: Literal["device", "sequence"] | None = None


class NoiseConfig(Kind):
    table = "router.noise"

    @abstractmethod
    def build(self) -> Any:
        """Build the noise that the router adds in training."""


class JitterConfig(NoiseConfig):
    kind: Literal["jitter"] = "jitter"
    eps: Positive | None = None
    on: Literal["logits", "input"] | None = None

    def build(self) -> Any:
        return jaxmoe.routing.Jitter(**self.options())


class GaussianConfig(NoiseConfig):
    kind: Literal["gaussian"] = "gaussian"
    std: Positive | None = None

    def build(self) -> Any:
        return jaxmoe.routing.Gaussian(**self.options())


class RouterConfig(Kind):
    table = "router"
    kind: str = "top_k"
    k: Count = 2
    capacity: CapacityConfig | None = None
    noise: SerializeAsAny[NoiseConfig] | None = None

    @abstractmethod
    def build(self, imported: Any = None) -> Any:
        """Build the router. `imported` is the `init` model's router, if there is one."""

    def arguments(self, imported: Any) -> dict[str, Any]:
        """Return the router's arguments. If `k` is not given, an imported router keeps its own."""
        arguments = self.options()
        if self.capacity:
            arguments["capacity"] = jaxmoe.routing.Capacity(**self.capacity.given())
        if self.noise:
            arguments["noise"] = self.noise.build()
        if imported is not None and "k" not in self.model_fields_set:
            arguments["k"] = imported.k
        return arguments


class TopKConfig(RouterConfig):
    kind: Literal["top_k"] = "top_k"
    score: Literal["softmax", "sigmoid"] | None = None
    renormalize: bool | None = None
    scale: Positive | None = None
    groups: Count | None = None
    top_groups: Count | None = None
    group_top: Count | None = None
    balance: Literal["global", "device", "sequence"] | None = None
    bias_rate: NonNegative | None = None

    def build(self, imported: Any = None) -> Any:
        inherited = vars(imported) if isinstance(imported, jaxmoe.routing.TopK) else {}
        return jaxmoe.routing.TopK(**inherited | self.arguments(imported))


class SinkhornConfig(RouterConfig):
    kind: Literal["sinkhorn"] = "sinkhorn"
    scope: Literal["global", "device"] | None = None
    tolerance: Positive | None = None
    max_iterations: Count | None = None

    def build(self, imported: Any = None) -> Any:
        return jaxmoe.routing.Sinkhorn(**self.arguments(imported))


class DispatcherConfig(Kind):
    table = "transport"
    kind: str = "auto"

    @abstractmethod
    def build(self) -> Any:
        """Build the token dispatcher, or return None to let each layer choose."""


class _SlotKeys(BaseModel):
    """The keys shared by the dispatchers that send fixed-size buffers."""

    margin: NonNegative | None = None
    parts: Count | None = None


class AutoConfig(DispatcherConfig):
    kind: Literal["auto"] = "auto"
    parts: Count | None = None

    def build(self) -> Any:
        return jaxmoe.dispatch.Auto(**options) if (options := self.options()) else None


class AllToAllConfig(_SlotKeys, DispatcherConfig):
    kind: Literal["all_to_all"] = "all_to_all"

    def build(self) -> Any:
        return jaxmoe.dispatch.AllToAll(**self.options())


class AllGatherConfig(_SlotKeys, DispatcherConfig):
    kind: Literal["all_gather"] = "all_gather"

    def build(self) -> Any:
        return jaxmoe.dispatch.AllGather(**self.options())


class RaggedAllToAllConfig(_SlotKeys, DispatcherConfig):
    kind: Literal["ragged_all_to_all"] = "ragged_all_to_all"

    def build(self) -> Any:
        return jaxmoe.dispatch.RaggedAllToAll(**self.options())
