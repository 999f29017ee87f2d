"""Framework-neutral descriptions of what to run. Each side builds its own program from them."""

from dataclasses import dataclass
from typing import Any

BALANCE_COEF = 0.01
# A flagged row adds this times one weight to the loss: in fp16, that one gradient overflows.
SPIKE = 1e6
# For the tiny models that PEFT and TRL run.
VOCAB, LORA_RANK, LORA_ALPHA = 64, 3, 5

Ids = tuple[int, ...]


@dataclass(frozen=True)
class CapacitySpec:
    factor: float
    rule: str = "megatron"
    drop: str = "position"
    minimum: int = 0
    eval_factor: float | None = None
    scope: str = "device"


@dataclass(frozen=True)
class RouterSpec:
    k: int = 2
    score: str = "softmax"  # or "sigmoid" or "sinkhorn"
    renormalize: bool = True
    scale: float = 1.0
    groups: int | None = None
    top_groups: int | None = None
    group_top: int | None = None
    bias_rate: float | None = None
    balance: str = "global"
    capacity: CapacitySpec | None = None
    noise: str | None = None  # "jitter", "input-jitter" or "gaussian", at upstream's strength


@dataclass(frozen=True)
class LayerSpec:
    d_model: int = 12
    d_hidden: int = 20
    experts: int = 8
    router: RouterSpec = RouterSpec()
    activation: str = "swiglu"
    bias: bool = False
    router_bias: bool = False
    shared_hidden: int | None = None
    shared_gate: bool = False
    residual: bool = False
    split: str = "experts"


@dataclass(frozen=True)
class ClassifierSpec:
    """A linear layer, checkpointed residual MoE blocks, and a linear head.

    Few of its sizes divide by a mesh axis. Each of `layers` is repeated `depth` times. One weight
    belongs to the root module (ColossalAI calls that "hanging"). `unused_weights` adds two that the
    forward pass never reads: `unused` counts as having a zero gradient, and `frozen` as having
    none.
    """

    layers: tuple[LayerSpec, ...] = ()
    depth: int = 1
    features: int = 7
    width: int = 12
    classes: int = 5
    unused_weights: bool = False


@dataclass(frozen=True)
class LanguageSpec:
    """transformers' GPT-2, or its Mixtral if there are experts."""

    vocab: int
    length: int
    width: int
    heads: int
    depth: int = 2
    experts: int = 0


@dataclass(frozen=True)
class Recipe:
    """How to train. `wrapper` reduces the gradients: "handler", "ddp" or "fsdp"."""

    model: ClassifierSpec | LanguageSpec
    wrapper: str = "handler"
    steps: int = 1
    rows: int = 8  # for each rank
    half_reduce: bool = False
    clip: float | None = None
    learning_rate: float = 1e-2
    decay: float = 0.1
    # About the size of the gradients. Far below that, Adam cancels any constant factor in them,
    # and a tensor's error is that of the one or two elements whose gradient is nearly zero.
    eps: float = 3e-2
    initial_scale: float = 256.0
    growth_interval: int = 2
    overflow_step: int | None = None

    @property
    def checked(self) -> list[int]:
        """The steps that are compared tightly: all of a short run, about 25 of a long one."""
        steps = {
            *range(0, self.steps, max(self.steps // 25, 1)),
            self.steps - 1,
            self.overflow_step,
        }
        return sorted(step for step in steps if step is not None)


@dataclass(frozen=True)
class ObjectiveSpec:
    """An objective ("dpo", "distill" or "grpo"), and options with the same names on both sides."""

    kind: str
    lora: bool
    settings: tuple[tuple[str, Any], ...] = ()

    @property
    def options(self) -> dict[str, Any]:
        return {key: list(x) if isinstance(x, tuple) else x for key, x in self.settings}


@dataclass(frozen=True)
class Answers:
    """Prompts, each with a group of answers and their rewards. A reward may be missing."""

    prompts: tuple[Ids, ...]
    answers: tuple[tuple[Ids, ...], ...]
    rewards: tuple[tuple[float | None, ...], ...]

    @property
    def rows(self) -> list[tuple[Ids, Ids]]:
        """List each answer with its prompt."""
        groups = zip(self.prompts, self.answers, strict=True)
        return [(prompt, answer) for prompt, group in groups for answer in group]
