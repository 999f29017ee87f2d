"""What all kinds of `[objective]` share, and the default kind."""

from typing import ClassVar, Literal

from jaxmoe.utils.schema import Kind


class ObjectiveConfig(Kind):
    """An objective's keys. Give each a default, since a table is checked one key at a time.

    Attributes:
        paths: The keys that name files, as `PATH` or `PATH.py:NAME`, or lists of those. They are
            looked for in the config's folder first, and stored as absolute paths.
        may_change: The keys that a resume may change.
    """

    table = "objective"
    kind: str = "sft"
    paths: ClassVar[tuple[str, ...]] = ()
    may_change: ClassVar[tuple[str, ...]] = ()


class SftConfig(ObjectiveConfig):
    kind: Literal["sft"] = "sft"
