"""The `[objective]` keys of GRPO."""

from typing import Literal

from jaxmoe.experiments.config.objectives.objective import ObjectiveConfig


class GrpoConfig(ObjectiveConfig):
    kind: Literal["grpo"] = "grpo"
