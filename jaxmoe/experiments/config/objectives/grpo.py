"""The `[objective]` keys of GRPO, with TRL's names and defaults. docs/grpo.md describes each."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jaxmoe.experiments.config.objectives.objective import ObjectiveConfig
from jaxmoe.utils.schema import BelowOne, Count, Natural, NonNegative, Patterns, Positive


def _scope(value: Any) -> Any:
    return ("group" if value else "none") if isinstance(value, bool) else value


class GrpoConfig(ObjectiveConfig):
    paths = ("rewards",)
    # A reward that stopped a run may be mended, or moved, before the run resumes.
    may_change = ("rewards", "reward_weights")

    kind: Literal["grpo"] = "grpo"
    rewards: Annotated[Patterns, Field(min_length=1)] = ("exact_match",)
    reward_weights: tuple[float, ...] | None = None
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scope)] = "group"
    num_generations: Annotated[Count, Field(ge=2)] = 8
    num_generations_eval: Count | None = None
    max_completion_length: Count = 512
    mask_truncated_completions: bool = False
    temperature: Positive = 1.0
    top_k: Natural = 0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    beta: NonNegative = 0.0
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    num_iterations: Count = 1
    epsilon: BelowOne = 0.2
    epsilon_high: NonNegative | None = None
    importance_sampling_level: Literal["token", "sequence"] = "token"
    importance_sampling_clip_max: Annotated[Positive, Field(ge=1)] = 3.0
