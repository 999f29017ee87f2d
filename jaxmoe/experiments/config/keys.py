"""The dotted keys of a config, and the errors for a wrong key or value."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from jaxmoe.errors import UsageError, either
from jaxmoe.utils.schema import Kind, Section

# Replacements for pydantic's messages that do not fit the sentence in `explain`.
_RULES = {
    "int_parsing_size": f"should be a whole number that is not negative and below {2**31:,}",
    "too_short": "should have at least one entry",
    "tuple_type": "should be a list",
}
_OFF = ("none", "null", "false", "off")
_OTHER_NAMES = {"lr": "learning_rate", "name": "kind", "type": "kind", "top_k": "k"}
_OTHER_NAMES |= {"patience": "early_stopping_patience", "min_delta": "early_stopping_threshold"}


class Keys(dict[str, type[Section] | None]):
    """Every dotted key below the table `root`, with its class if it is a table."""

    def __init__(self, root: type[Section]) -> None:
        super().__init__(_keys(root))
        self._root = root

    def is_optional(self, table: str) -> bool:
        """Return whether a table, such as `lora`, is off unless it is given."""
        parent, _, name = table.rpartition(".")
        field = (self.get(parent) or self._root).model_fields.get(name)
        return field is not None and field.default is None

    def expand(self, key: str, table: bool) -> str:
        """Check a key, and expand a table's name to its main key: `zero` becomes `zero.stage`."""
        if key not in self:
            raise UsageError(f"Unknown key {key!r:.100}. {self._suggest(key[:100])}")
        if table or (section := self[key]) is None:
            return key
        if section.main is None:
            example = next(iter(section.model_fields))
            raise UsageError(f"{key} is a table. Set a key in it, such as {key}.{example}.")
        return f"{key}.{section.main}"

    def explain(self, error: Mapping[str, Any], where: Callable[[str], str]) -> str:
        """Turn one of pydantic's errors into a sentence. `where` gives a key's file and line."""
        key = ".".join(part for part in error["loc"] if isinstance(part, str))
        if error["type"] == "missing":
            return f"{key} is missing, and its table needs it."
        unset = self._how_to_unset(key, error["input"])
        if error["type"] == "value_error":
            return f"{where(key)}{key}: {error['ctx']['error']}{unset}"
        rule = error["msg"].partition(", unable")[0].partition(", got")[0].partition(" ")[2]
        try:
            given = f"{error['input']!r:.60}"
        except (ValueError, RecursionError):  # more digits or brackets than Python prints
            given = "a value of that size"
        return f"{where(key)}{key} {_RULES.get(error['type'], rule)}, not {given}.{unset}"

    def _suggest(self, key: str) -> str:
        table, _, name = key.lower().replace("-", "_").rpartition(".")
        name = _OTHER_NAMES.get(name, name)
        siblings = {k.rpartition(".")[2]: k for k in self if k.rpartition(".")[0] == table}
        close = (
            [siblings[name]]
            if name in siblings
            else [k for k in self if k.rpartition(".")[2] == name][:3]
            or [siblings[n] for n in difflib.get_close_matches(name, siblings, 1)]
            or difflib.get_close_matches(key, self, 1, 0.7)
        )
        if close:
            return f"Did you mean {either(close)}?"
        return f"Use {either(siblings or self._root.model_fields)}."

    def _how_to_unset(self, key: str, value: Any) -> str:
        """Say how to remove a key, if its refused value was meant to turn it off."""
        if not (isinstance(value, str | bool) and str(value).lower() in _OFF and key in self):
            return ""
        table, _, name = key.rpartition(".")
        if (section := self.get(table)) and section.main == name and self.is_optional(table):
            key = table
        return f" To unset {key}, leave it out, or give it no value: --set {key}="


def _keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, type[Section] | None]]:
    classes = section.kinds().values() if issubclass(section, Kind) else [section]
    fields = {name: field for each in classes for name, field in each.model_fields.items()}
    for name, field in fields.items():
        table = _table_in(field.annotation)
        yield prefix + name, table
        if table:
            yield from _keys(table, f"{prefix}{name}.")


def _table_in(annotation: Any) -> type[Section] | None:
    if type(annotation) is type(Section):
        return annotation
    return next(filter(None, map(_table_in, get_args(annotation))), None)
