"""The `[objective]` keys of distillation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config.objectives.objective import ObjectiveConfig
from jaxmoe.utils.schema import Count, Positive, Share, Text


def _step(value: Any) -> Any:
    try:
        return value if value == "best" else TypeAdapter(Count).validate_python(value)
    except ValidationError:
        raise UsageError(f'It must be a saved step or "best", not {value!r:.60}.') from None


class DistillConfig(ObjectiveConfig):
    kind: Literal["distill"] = "distill"
    teacher: Text | None = None
    teacher_revision: Text | None = None
    teacher_step: Annotated[int | Literal["best"], BeforeValidator(_step)] | None = None
    teacher_quantize: Literal["nf4"] | None = None
    beta: Share = 1.0
    temperature: Positive = 1.0
    max_completion_length: Count = 512

    paths = ("teacher",)
    # A checkpoint has the teacher's fingerprint, so a resume may find it under another name.
    may_change = ("teacher", "teacher_revision", "teacher_step")
