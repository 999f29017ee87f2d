"""Meshes and sizes as people type them."""

import re
from decimal import Decimal

from jaxmoe.errors import UsageError

_PREFIXES = "kmgtp"
_SIZE = r"(-1|[0-9]{1,9})"


def parse_mesh(text: str) -> tuple[int, int]:
    """`(data, expert)` from `data=2,expert=4` or `2x4`; -1 is the rest, an axis left out is 1."""
    forms = "Write data=2,expert=4 or 2x4 (data first); -1 stands for the rest of the devices."
    clean = " ".join(text.lower().split())
    if short := re.fullmatch(rf"{_SIZE}\s*[x*\u00d7]\s*{_SIZE}", clean):
        sizes = {"data": int(short[1]), "expert": int(short[2])}
    else:
        sizes = {}
        for part in re.split(r"[,;\s]+", re.sub(r"\s*[=:]\s*", "=", clean).strip(",; ")):
            if not (named := re.fullmatch(rf"(\w+)={_SIZE}", part)):
                raise UsageError(f"Cannot read the mesh {text!r:.60}. {forms}")
            axis = named[1]
            if axis not in ("data", "expert"):
                raise UsageError(
                    f"The mesh {text!r:.60} has an axis {axis!r:.60}, but the only axes are data "
                    f"and expert: there is no tensor or pipeline parallelism. {forms}"
                )
            if axis in sizes:
                raise UsageError(f"The mesh {text!r} gives {axis} twice. {forms}")
            sizes[axis] = int(named[2])
    data, expert = sizes.get("data", 1), sizes.get("expert", 1)
    if 0 in (data, expert) or data == expert == -1:
        raise UsageError(
            f"The mesh {text!r} is impossible: sizes are at least 1, and only one may be -1."
        )
    return data, expert


def format_mesh(data: int, expert: int) -> str:
    return f"data={data},expert={expert}"


def parse_bytes(size: str | int) -> int:
    """Bytes from `80GB` (powers of 1000), `25 MiB` (powers of 1024) or a bare number."""
    pattern = rf"([0-9]{{1,20}}(?:\.[0-9]+)?)\s*(?:([{_PREFIXES}])(i?))?b?"
    if not (match := re.fullmatch(pattern, str(size).strip().lower())):
        raise UsageError(f"Cannot read the size {size!r:.60}. Write 80GB, 25MiB or a byte count.")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_bytes(size: float) -> str:
    """Three figures in powers of 1000, such as `1.25 GB`."""
    for prefix in ("", "k", "M", "G", "T"):
        if size < 999.5:
            return f"{size:.3g} {prefix}B"
        size /= 1000
    return f"{size:.3g} PB"
