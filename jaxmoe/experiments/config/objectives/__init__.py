"""The `[objective]` table. Each kind is a file here, and a `Task` in `experiments/tasks`."""

from jaxmoe.experiments.config.objectives.distill import DistillConfig
from jaxmoe.experiments.config.objectives.dpo import DpoConfig
from jaxmoe.experiments.config.objectives.grpo import GrpoConfig
from jaxmoe.experiments.config.objectives.objective import ObjectiveConfig, SftConfig

__all__ = ["DistillConfig", "DpoConfig", "GrpoConfig", "ObjectiveConfig", "SftConfig"]
