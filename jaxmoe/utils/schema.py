"""The base classes of a config file's tables, and the value types that they share."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from jaxmoe.errors import UsageError, either
from jaxmoe.utils.units import parse_bytes

MAX_ENTRIES = 1 << 14


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise UsageError(f"It must be a number, not {str(value).lower()}.")
    return value


def listed(value: Any) -> Any:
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
Patterns = Annotated[tuple[Text, ...], BeforeValidator(listed)]
PerLayer = Annotated[tuple[Natural, ...], Field(min_length=1), BeforeValidator(listed)]
SomeLayers = Annotated[tuple[bool, ...], Field(min_length=1), BeforeValidator(listed)]


def _step(value: Any) -> Any:
    try:
        return value if value == "best" else TypeAdapter(Count).validate_python(value)
    except ValidationError:
        raise UsageError(f'It must be a saved step or "best", not {value!r:.60}.') from None


SavedStep = Annotated[int | Literal["best"], BeforeValidator(_step)]


class Section(BaseModel):
    """A config table. If it has a `main` key, a bare value sets that key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    main: ClassVar[str | None] = None

    @field_validator("*", mode="before")
    @classmethod
    def _spell_choice(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, str) and Literal in map(get_origin, (kind, *get_args(kind))):
            return _spelled(value)
        return value

    def given(self, *without: str) -> dict[str, Any]:
        """Return the keys whose value is not None, except those in `without`."""
        return {key: value for key, value in self if value is not None and key not in without}


class Kind(Section):
    """A config table whose `kind` key selects a subclass, which builds the object described.

    A direct subclass defines a table, with the keys that all its kinds share. Its subclasses are
    the kinds. Defining one registers it, under the default of its `kind` field.

    A key of another kind is kept, as a later override may change the kind; `check` refuses it.
    Annotate a field that holds such a table with `SerializeAsAny`, so that the subclass's keys are
    saved too.
    """

    model_config = ConfigDict(extra="allow")
    main = "kind"
    table: ClassVar[str]  # its dotted key
    kind: str

    @classmethod
    def kinds(cls) -> dict[str, type[Self]]:
        """Return this table's kinds, by name."""
        return {kind.model_fields["kind"].default: kind for kind in cls.__subclasses__()}

    @classmethod
    def owner(cls, key: str) -> "type[Kind] | None":
        """Return the first kind of this class's table that has `key`, if any."""
        table = next(base for base in cls.__mro__ if Kind in base.__bases__)
        kinds: list[Any] = table.__subclasses__()
        return next((kind for kind in kinds if key in kind.model_fields), None)

    @model_validator(mode="wrap")
    @classmethod
    def _choose(cls, values: Any, validate: Callable[[Any], Any]) -> Any:
        """Validate a table with the subclass that its `kind` names."""
        if Kind not in cls.__bases__ or not isinstance(values, dict):
            return validate(values)
        name = values.get("kind", cls.model_fields["kind"].default)
        kinds = cls.kinds()
        if not isinstance(name, str) or (chosen := kinds.get(_spelled(name))) is None:
            expected = {"expected": either([repr(kind) for kind in kinds])}
            fault = "literal_error" if "kind" in values else "missing"
            error: Any = {"type": fault, "loc": ("kind",), "input": name, "ctx": expected}
            raise ValidationError.from_exception_data(cls.__name__, [error])
        checked = dict(values)
        for key, value in values.items():
            if key not in chosen.model_fields and (owner := cls.owner(key)):
                checked[key] = getattr(owner.model_validate({key: value}), key)
        return chosen.model_validate(checked)

    def check(self) -> None:
        """Refuse a key that this kind would ignore."""
        if foreign := sorted(self.model_extra or ()):
            raise UsageError(
                f'{self.table}.{foreign[0]} does not apply to {self.table}.kind = "{self.kind}". '
                "Remove it, or change the kind."
            )

    def options(self, *without: str) -> dict[str, Any]:
        """Return the keys that are set, as keyword arguments for what this kind builds."""
        self.check()
        return self.given("kind", *without)


def _spelled(choice: str) -> str:
    """Normalise a choice's spelling: `BF16` to `bf16`, and `all-to-all` to `all_to_all`."""
    return choice.strip().lower().replace("-", "_")
