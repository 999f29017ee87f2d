"""The `[objective]` keys of DPO. Their names and defaults are TRL's."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config.objectives.objective import ObjectiveConfig
from jaxmoe.utils.schema import NonNegative, Positive, listed

_Term = Literal["sigmoid", "ipo", "sft"]


class DpoConfig(ObjectiveConfig):
    kind: Literal["dpo"] = "dpo"
    beta: Positive = 0.1
    loss_type: Annotated[tuple[_Term, ...], BeforeValidator(listed)] = ("sigmoid",)
    loss_weights: (
        Annotated[tuple[NonNegative, ...], Field(min_length=1), BeforeValidator(listed)] | None
    ) = None

    def check(self) -> None:
        super().check()
        terms, weights = self.loss_type, self.loss_weights or (1,) * len(self.loss_type)
        if len(weights) != len(terms):
            raise UsageError(
                f"objective.loss_weights has {len(weights)} entries, but objective.loss_type has "
                f"{len(terms)}. Give one weight for each."
            )
        if not any(w for term, w in zip(terms, weights, strict=True) if term != "sft"):
            raise UsageError(
                'objective.loss_type needs "sigmoid" or "ipo", with a weight above 0, or the '
                "rejected answers count for nothing."
            )
