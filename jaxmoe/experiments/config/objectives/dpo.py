"""The `[objective]` keys of DPO."""

from typing import Literal

from jaxmoe.experiments.config.objectives.objective import ObjectiveConfig


class DpoConfig(ObjectiveConfig):
    kind: Literal["dpo"] = "dpo"
