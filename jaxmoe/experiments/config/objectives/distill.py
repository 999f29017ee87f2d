"""The `[objective]` keys of distillation."""

from typing import Literal

from jaxmoe.experiments.config.objectives.objective import ObjectiveConfig
from jaxmoe.utils.schema import Count, Positive, SavedStep, Share, Text


class DistillConfig(ObjectiveConfig):
    kind: Literal["distill"] = "distill"
    teacher: Text | None = None
    teacher_revision: Text | None = None
    teacher_step: SavedStep | None = None
    teacher_quantize: Literal["nf4"] | None = None
    beta: Share = 1.0
    temperature: Positive = 1.0
    max_completion_length: Count = 512

    paths = ("teacher",)
    # A checkpoint has the teacher's fingerprint, so a resume may find it under another name.
    may_change = ("teacher", "teacher_revision", "teacher_step")
