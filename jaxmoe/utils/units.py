"""Parsing and formatting mesh shapes, byte sizes, counts, times and tables for the terminal."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from rich.cells import cell_len

from jaxmoe.errors import UsageError

_PREFIXES = "kmgtp"
_COUNT_POWERS = {"": 0, "k": 1, "m": 2, "b": 3, "g": 3, "t": 4}
_MESH_SIZES = ("data", "expert", "context", "pipeline")
_SIZE = r"(-1|[0-9]{1,9})"


def parse_mesh_sizes(text: str) -> tuple[int, int, int, int]:
    """Parse `data=2,expert=4,context=2` or `2x4,context=2` as (data, expert, context, pipeline).

    A size that is left out is 1. Of data and expert, one may be -1, for the rest of the devices.
    """
    forms = "Write data=2,expert=4 or 2x4 (data first); -1 stands for the rest of the devices."
    clean = " ".join(text.lower().split())
    clean = re.sub(rf"^{_SIZE}\s*[x*\u00d7]\s*{_SIZE}", r"data=\1,expert=\2", clean)
    sizes = {}
    for part in re.split(r"[,;\s]+", re.sub(r"\s*[=:]\s*", "=", clean).strip(",; ")):
        if not (named := re.fullmatch(rf"(\w+)={_SIZE}", part)):
            raise UsageError(f"Cannot read the mesh {text!r:.60}. {forms}")
        axis = named[1]
        if axis not in _MESH_SIZES:
            raise UsageError(
                f"The mesh {text!r:.60} has an axis {axis!r:.60}, but there are only data, "
                f"expert, context and pipeline, and no tensor parallelism. {forms}"
            )
        if axis in sizes:
            raise UsageError(f"The mesh {text!r} gives {axis} twice. {forms}")
        sizes[axis] = int(named[2])
    data, expert, context, pipeline = (sizes.get(axis, 1) for axis in _MESH_SIZES)
    if 0 in (data, expert) or data == expert == -1 or min(context, pipeline) < 1:
        raise UsageError(
            f"The mesh {text!r} is impossible: sizes are at least 1, and only one may be -1, "
            "which is data or expert."
        )
    return data, expert, context, pipeline


def format_mesh(data: int, expert: int, context: int = 1, pipeline: int = 1) -> str:
    """Format a mesh as a config holds it, omitting a context or pipeline of 1."""
    optional = {"context": context, "pipeline": pipeline}.items()
    return f"data={data},expert={expert}" + "".join(f",{k}={n}" for k, n in optional if n != 1)


def parse_bytes(size: str | int) -> int:
    """Parse `80GB` (powers of 1000), `25 MiB` (powers of 1024) or a bare number of bytes."""
    pattern = rf"([0-9]{{1,20}}(?:\.[0-9]+)?)\s*(?:([{_PREFIXES}])(i?))?b?"
    if not (match := re.fullmatch(pattern, str(size).strip().lower())):
        raise UsageError(f"Cannot read the size {size!r:.60}. Write 80GB, 25MiB or a byte count.")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def parse_memory(size: str | int, name: str = "memory") -> int:
    """Parse the size of a device or a host, and refuse one so small that it must lack its unit."""
    count, text = parse_bytes(size), str(size).strip()
    is_bare = text[-1].isdigit()
    # A config holds "200kB" as a bare integer, so only text has the higher limit.
    if 0 < count < (10**6 if is_bare and isinstance(size, str) else 1000):
        example = f"{text if is_bare else count}{'GB' if count < 4096 else 'MiB'}"
        raise UsageError(f"A {name} of {text} is {count:,} bytes. Give a unit, as in {example}.")
    return count


def parse_count(count: str | int) -> int:
    """Parse a number of tokens: `1T`, `300B`, `1.5e9` or a bare number."""
    pattern = r"([0-9]{1,20}(?:\.[0-9]{1,20})?(?:e\+?[0-9]{1,2})?)\s*([kmbgt]?)"
    match = re.fullmatch(pattern, str(count).strip().lower().replace("_", ""))
    if not (match and (value := int(Decimal(match[1]) * 1000 ** _COUNT_POWERS[match[2]]))):
        raise UsageError(
            f"Cannot read {count!r:.60} as a number of tokens above 0. Write 1T, 300B or 20M."
        )
    return value


def format_count(count: float) -> str:
    """Format a count to three significant figures, such as `30.5B`."""
    for suffix in ("", "k", "M", "B"):
        if count < 999.5:
            return f"{count:.3g}{suffix}"
        count /= 1000
    return f"{count:,.3g}T" if count < 999.5 else f"{count:,.0f}T"


def format_bytes(size: float) -> str:
    """Format a size to three significant figures in powers of 1000, such as `1.25 GB`."""
    for prefix in ("", "k", "M", "G", "T"):
        if size < 999.5:
            return f"{size:.3g} {prefix}B"
        size /= 1000
    return f"{size:.3g} PB"


def format_duration(seconds: float) -> str:
    """Format a time in at most two units, such as `45 s`, `12 min` or `3 h 20 min`."""
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def format_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Format right-aligned columns. They never wrap, so a wide table can be piped or scrolled."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    widths = [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]
    padded = (
        (" " * (width - cell_len(cell)) + cell for cell, width in zip(line, widths, strict=True))
        for line in lines
    )
    return "\n".join("  ".join(line).rstrip() for line in padded)
