"""What both kinds of sweep share: reading a grid, and claiming and checking the folder."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from jaxmoe.errors import UsageError
from jaxmoe.experiments.sweep.results import CSV_FILE, JSON_FILE
from jaxmoe.utils.files import refuse_url


def values_of(key: str, given: Any) -> list[Any]:
    """Return a key's values as a list that JSON can hold."""
    values = list(given) if isinstance(given, list | tuple | range) else [given]
    if not values:
        raise UsageError(f"The grid gives {key} no values. Give some, or leave it out.")
    try:
        return json.loads(json.dumps(values, allow_nan=False))
    except (TypeError, ValueError):
        raise UsageError(f"The values of {key} must be numbers or text: {values}.") from None


def combinations(axes: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def claim(folder: Path) -> AcquireReturnProxy:
    """Lock the folder. Refuse one in which the sweep would overwrite another file."""
    refuse_url(folder)
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Give the sweep a folder.")
    if (folder / CSV_FILE).exists() and not (folder / JSON_FILE).exists():
        raise UsageError(f"{folder / CSV_FILE} is not from a sweep. Choose another folder.")
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Something else is writing to {folder}. Choose another folder.") from None


def check_inputs(folder: Path, earlier: Mapping[str, str], digests: Mapping[str, str]) -> None:
    """Refuse to resume a sweep whose data or weights have changed."""
    for name, digest in digests.items():
        if earlier.get(name, digest) != digest:
            raise UsageError(
                f"Cannot resume the sweep in {folder}: {name} has changed since it began. "
                "Restore that, or choose another folder."
            )
