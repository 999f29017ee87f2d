"""File helpers: atomic writes, checks on paths, and detecting that a file has changed."""

import difflib
import hashlib
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from jaxmoe.errors import RunError, UsageError

Stamp = tuple[int, int, int]


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` once it is all on disk. An error leaves `path` as it was."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def write_atomically(path: Path, text: str) -> None:
    """Replace a file's contents with `text`, or leave it unchanged and raise `RunError`."""
    try:
        with atomic_file(path) as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror}. Check the disk's free space and the "
            "folder's permissions."
        ) from None


def refuse_url(path: str | os.PathLike[str]) -> None:
    """Refuse to write to `s3://bucket`, which as a `Path` would be the local folder `s3:`."""
    if url := re.match(r"([A-Za-z][\w+.-]+):/+(.*)", os.fspath(path)):
        raise UsageError(
            f"{url[1]}://{url[2]} is a URL. Give a local or mounted folder, and copy it afterwards."
        )


def is_run(path: Path) -> bool:
    """Tell whether `path` is a run's folder."""
    return (path / "run.json").is_file() and (path / "config.toml").is_file()


def refuse_sweep(path: Path) -> None:
    """Refuse a sweep's folder where a run or a model is expected."""
    if (path / "sweep.json").is_file() and not (is_run(path) or (path / "config.json").is_file()):
        raise UsageError(
            f"{path} is a sweep's folder, not a run's. Give one of the runs in it: "
            f"`jaxmoe report {shlex.quote(str(path))}` writes a page that names the best."
        )


def near_folder(path: Path) -> str:
    """Return a sentence to end an error with, if `path` is missing and a folder is named alike."""
    with suppress(OSError):
        names = [] if path.exists() else [p.name for p in path.parent.iterdir() if p.is_dir()]
        if near := difflib.get_close_matches(path.name, names, 1):
            return f" Did you mean the folder {path.parent / near[0]}?"
    return ""


def stamp(path: Path) -> Stamp:
    """Return a file's size and times, which change when it is written to or replaced."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class TrackedFile:
    """A file, with the digest of its contents as of `stamp`."""

    path: Path
    stamp: Stamp
    digest: str

    @staticmethod
    def now(path: Path) -> "TrackedFile":
        return TrackedFile(path, stamp(path), digest(path))

    def check(self) -> None:
        """Raise if the contents changed. A new stamp, as after `chmod`, only causes a rehash."""
        try:
            latest = stamp(self.path)
            same = latest[0] == self.stamp[0] and (
                latest == self.stamp or digest(self.path) == self.digest
            )
        except OSError:
            return  # a missing file is an error only when it is next read
        if not same:
            raise RunError(f"{self.path} was changed while in use. Restore it, then resume.")
        self.stamp = latest
