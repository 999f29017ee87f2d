"""Noticing that a file has changed since it was first read."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from jaxmoe.errors import RunError

Stamp = tuple[int, int, int]


def stamp(path: Path) -> Stamp:
    """What any write to a file, and any replacement of it, changes."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class Watched:
    """A file, and the digest of the bytes that it had at `stamp`."""

    path: Path
    stamp: Stamp
    digest: str

    @staticmethod
    def now(path: Path) -> "Watched":
        return Watched(path, stamp(path), digest(path))

    def check(self) -> None:
        """Refuse other bytes. They are read only after a new stamp, which `chmod` also gives."""
        try:
            latest = stamp(self.path)
            same = latest[0] == self.stamp[0] and (
                latest == self.stamp or digest(self.path) == self.digest
            )
        except OSError:
            return  # a file that is gone fails whoever still needs it, and nobody else
        if not same:
            raise RunError(f"{self.path} was changed while in use. Restore it, then resume.")
        self.stamp = latest
