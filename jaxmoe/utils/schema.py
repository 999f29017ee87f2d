"""What every table of a config file shares: its base class and the types of its keys."""

from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from jaxmoe.errors import UsageError
from jaxmoe.utils.units import parse_bytes

MAX_ENTRIES = 1 << 14


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise UsageError(f"It must be a number, not {str(value).lower()}.")
    return value


def _listed(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) > MAX_ENTRIES:
        raise UsageError(f"A list takes at most {MAX_ENTRIES:,} entries, not {len(value):,}.")
    return [value] if isinstance(value, str | int | float) else value


Natural = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_not_bool)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_bool)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_bool)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_bool)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_bool)]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]
Text = Annotated[str, Field(min_length=1)]
Patterns = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
PerLayer = Annotated[tuple[Natural, ...], Field(min_length=1), BeforeValidator(_listed)]


class Section(BaseModel):
    """A table. Where it has a `main` key, a bare value stands for that key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    main: ClassVar[str | None] = None

    @field_validator("*", mode="before")
    @classmethod
    def _spell_choice(cls, value: Any, info: ValidationInfo) -> Any:
        """`BF16` is `bf16`, and `all-to-all` is `all_to_all`."""
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, str) and Literal in map(get_origin, (kind, *get_args(kind))):
            return value.strip().lower().replace("-", "_")
        return value

    def given(self, *without: str) -> dict[str, Any]:
        """The keys that have a value."""
        return {key: value for key, value in self if value is not None and key not in without}
