"""The `[objective]` keys of distillation."""

from typing import Literal

from jaxmoe.experiments.config.objectives.objective import ObjectiveConfig


class DistillConfig(ObjectiveConfig):
    kind: Literal["distill"] = "distill"
