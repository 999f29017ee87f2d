"""Tokens on disk, read by position, and the cache that keeps them between runs.

Reads use `pread` rather than a memory map, whose touched pages count as the process's memory.
"""

import bisect
import copy
import errno
import hashlib
import itertools
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pydantic
from filelock import FileLock
from jaxtyping import Int

from jaxmoe.errors import RunError
from jaxmoe.utils.caches import cache_dir
from jaxmoe.utils.files import Stamp, TrackedFile, atomic_file, stamp

BOUNDARY = -1  # separates documents in what `Tokens.read` returns
BLOCK = 1 << 20  # tokens held at once in a pass over the corpus
CACHE_FROM_BYTES = 1 << 24  # smaller corpora are tokenized on each run, and not cached
FILES_PER_CHECK = 64  # checked in rotation, as a corpus may have thousands on a network disk

Notes = dict[str, Any]


class _CacheEntry(pydantic.BaseModel):
    """A cache entry's notes.json. `state` and `digests` identify the source files."""

    state: str
    digests: list[str]
    bytes: int
    fingerprint: str
    documents: int = 0
    empty: int = 0  # documents dropped as empty
    largest: int = 0  # the largest token id
    too_long: int = 0  # examples longer than a row
    longest: int = 0  # the `seq_len` that the longest example needs
    positions: int = 0  # the same, but for one answer of a pair
    unscored: int = 0  # records dropped for having no scored token
    split: int = 0  # conversations that became several examples
    scored: int = 0  # tokens that the loss scores
    tokens: int = 0
    starts: list[int] = []  # the byte offsets of decompressed token files


@dataclass(frozen=True)
class FileSlice:
    """A run of `length` ids at byte `offset` of `file`. The id `boundary` ends a document."""

    file: TrackedFile | IO[bytes]
    offset: int
    dtype: np.dtype
    length: int
    boundary: int | None = None

    def raw(self, start: int, count: int) -> np.ndarray:
        size = self.dtype.itemsize
        span = count * size, self.offset + start * size
        if isinstance(self.file, TrackedFile):
            path = self.file.path
            try:
                with path.open("rb", buffering=0) as file:  # too many files to keep open
                    data = os.pread(file.fileno(), *span)
            except OSError as error:
                raise RunError(
                    f"Could not read {path}: {error.strerror}. Restore it, then resume."
                ) from None
            self.file.check()
        else:
            data = os.pread(self.file.fileno(), *span)
        if len(data) != count * size:
            raise RunError("The tokenized data was truncated while in use. Resume to rebuild it.")
        return np.frombuffer(data, self.dtype)

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, self.length, BLOCK):
            yield start, self.raw(start, min(BLOCK, self.length - start))


class Tokens:
    """File slices read as one sequence of ids. `notes` holds its fingerprint and counts."""

    def __init__(
        self,
        parts: Sequence[FileSlice],
        notes: Notes,
        backing: IO[bytes],
        files: Sequence[TrackedFile],
    ) -> None:
        self.parts, self.notes, self.files = parts, notes, files
        self._in_turn = itertools.cycle(files)
        self._starts = [0, *itertools.accumulate(part.length for part in parts)]
        self._whole: Tokens | None = None  # in a view, the original, which keeps the file open
        weakref.finalize(self, backing.close)

    def __len__(self) -> int:
        return self._starts[-1]

    def check_files(self) -> None:
        """Raise if a source file has changed. Each call checks the next `FILES_PER_CHECK`."""
        for file in itertools.islice(self._in_turn, min(len(self.files), FILES_PER_CHECK)):
            file.check()

    def read(self, start: int, count: int) -> Int[np.ndarray, " n"]:
        """Read up to `count` ids from position `start`."""
        found = []
        for part, first, length in self._locate(start, min(start + count, len(self))):
            raw = part.raw(first, length)
            ids = raw.astype(np.int32)
            if part.boundary is not None:
                ids[raw == part.boundary] = BOUNDARY
            found.append(ids)
        return np.concatenate(found)

    def select(self, spans: Iterable[tuple[int, int]]) -> "Tokens":
        """Return a view that joins the (start, stop) `spans`. Nothing is copied."""
        parts = [
            replace(part, offset=part.offset + first * part.dtype.itemsize, length=length)
            for span in spans
            for part, first, length in self._locate(*span)
        ]
        view = copy.copy(self)
        view.parts, view._whole = parts, self
        view._starts = [0, *itertools.accumulate(part.length for part in parts)]
        return view

    def _locate(self, start: int, stop: int) -> Iterator[tuple[FileSlice, int, int]]:
        """Yield each slice that a span overlaps, with the overlap's start in it and its length."""
        while start < stop:
            i = bisect.bisect_right(self._starts, start) - 1
            end = min(stop, self._starts[i + 1])
            yield self.parts[i], start - self._starts[i], end - start
            start = end


def stored_tokens(
    files: Sequence[Path], settings: Any, dtype: np.dtype, fill: Callable[[Notes], Iterable[Any]]
) -> Tokens:
    """Store the arrays that `fill(notes)` yields, or load them from the cache.

    `files` and `settings` must fully determine them. In an unsigned `dtype`, the largest value is
    the boundary between documents.
    """

    def write(out: IO[bytes], _: Sequence[TrackedFile]) -> Notes:
        notes: Notes = {key: 0 for key, f in _CacheEntry.model_fields.items() if f.default == 0}
        digest = hashlib.sha256()
        if boundary is not None:
            out.write(np.array([boundary], dtype).tobytes())
        for ids in fill(notes):
            data = np.asarray(ids, dtype).tobytes()
            digest.update(data)
            out.write(data)
        return notes | {"fingerprint": digest.hexdigest()}

    boundary = int(np.iinfo(dtype).max) if dtype.kind == "u" else None
    backing, saved, tracked = prepared(files, settings, write)
    length = os.fstat(backing.fileno()).st_size // dtype.itemsize
    return Tokens([FileSlice(backing, 0, dtype, length, boundary)], saved, backing, tracked)


def prepared(
    files: Sequence[Path], settings: Any, write: Callable[[IO[bytes], Sequence[TrackedFile]], Notes]
) -> tuple[IO[bytes], Notes, list[TrackedFile]]:
    """Run `write`, or reuse its cached output. Return the open file, its notes, and the sources."""
    paths = [path.absolute() for path in files]
    stamps = list(map(stamp, paths))

    def fill(out: IO[bytes]) -> tuple[Notes, list[TrackedFile]]:
        tracked = list(map(TrackedFile.now, paths))
        notes = write(out, tracked)
        out.flush()
        for file in tracked:
            file.check()
        return notes, tracked

    if sum(size for size, *_ in stamps) < CACHE_FROM_BYTES:
        with _writing_in(tempfile.gettempdir(), "TMPDIR"):
            backing = tempfile.TemporaryFile()  # noqa: SIM115  (Tokens closes it)
            try:
                return backing, *fill(backing)
            except BaseException:
                backing.close()
                raise
    # The key has the files' paths and not their contents, so an edited corpus replaces its entry.
    name = json.dumps([1, settings, [str(path.resolve()) for path in files]])
    folder = cache_dir() / "tokens" / hashlib.sha256(name.encode()).hexdigest()[:24]
    tokens, index = folder / "tokens.bin", folder / "notes.json"
    with _writing_in(cache_dir(), "JAXMOE_CACHE"):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if entry := _cached(index, tokens, stamps):
                tracked = list(map(TrackedFile, paths, stamps, entry.digests))
                return tokens.open("rb"), entry.model_dump(), tracked
            index.unlink(missing_ok=True)
            tokens.unlink(missing_ok=True)  # a run that has it open keeps its own copy
            with atomic_file(tokens) as out:
                notes, tracked = fill(out)
            digests, size = [file.digest for file in tracked], tokens.stat().st_size
            entry = _CacheEntry(state=repr(stamps), digests=digests, bytes=size, **notes)
            with atomic_file(index) as out:
                out.write(entry.model_dump_json().encode())
            return tokens.open("rb"), notes, tracked


def _cached(index: Path, tokens: Path, stamps: Sequence[Stamp]) -> _CacheEntry | None:
    """Load a cache entry, or return None if it is damaged or its source files have changed."""
    try:
        with index.open("rb") as file:
            entry = _CacheEntry.model_validate_json(file.read(1024 * (len(stamps) + 1)))
        untouched = tokens.stat().st_mtime_ns <= index.stat().st_mtime_ns
        found = entry.state, len(entry.digests), entry.bytes
        intact = untouched and found == (repr(stamps), len(stamps), tokens.stat().st_size)
    except (OSError, ValueError):
        return None
    return entry if intact else None


@contextmanager
def _writing_in(folder: str | Path, variable: str) -> Iterator[None]:
    """Turn a failed write into an error that names the folder, which the user did not choose."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EIO:  # may come from reading the data instead
            raise
        raise RunError(
            f"Could not write the data's tokens in {folder}: {error.strerror}. Set {variable} to "
            "a writable folder with free space."
        ) from None
