"""Tokens on disk, read by position.

Reads use `pread` rather than a memory map, whose touched pages count as the process's memory.
"""

import bisect
import errno
import hashlib
import io
import itertools
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pydantic
from filelock import FileLock
from jaxtyping import Int

from jaxmoe.data.documents import PIECE, Document, pieces
from jaxmoe.data.text import is_gzip, open_bytes
from jaxmoe.data.tokenizer import Tokenizer
from jaxmoe.data.watch import Stamp, Watched, stamp
from jaxmoe.errors import RunError, UsageError
from jaxmoe.utils.caches import cache_dir
from jaxmoe.utils.files import atomic_file

BOUNDARY = -1  # stands between documents in what `Tokens.read` returns
BLOCK = 1 << 20  # tokens held at once in a pass over the corpus
CACHE_FROM_BYTES = 1 << 24  # smaller corpora are prepared again, rather than left on disk
FILES_PER_CHECK = 64  # looked at in turn, as a corpus may have thousands on a network disk

Notes = dict[str, Any]


class _Entry(pydantic.BaseModel):
    """A cache entry's notes. `state` and `digests` are of the corpus's files."""

    state: str
    digests: list[str]
    bytes: int
    fingerprint: str
    documents: int = 0
    empty: int = 0
    largest: int = 0
    starts: list[int] = []


@dataclass(frozen=True)
class Part:
    """`length` ids of type `dtype` from byte `offset` of `file`; `boundary` ends documents."""

    file: Watched | IO[bytes]
    offset: int
    dtype: np.dtype
    length: int
    boundary: int | None = None

    def raw(self, start: int, count: int) -> np.ndarray:
        size = self.dtype.itemsize
        span = count * size, self.offset + start * size
        if isinstance(self.file, Watched):
            path = self.file.path
            try:
                with path.open("rb", buffering=0) as file:  # a corpus may have thousands
                    data = os.pread(file.fileno(), *span)
            except OSError as error:
                raise RunError(
                    f"Could not read {path}: {error.strerror}. Restore it, then resume."
                ) from None
            self.file.check()
        else:
            data = os.pread(self.file.fileno(), *span)
        if len(data) != count * size:
            raise RunError("The data's tokens were cut short while in use. Resume to remake them.")
        return np.frombuffer(data, self.dtype)

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, self.length, BLOCK):
            yield start, self.raw(start, min(BLOCK, self.length - start))


class Tokens:
    """Parts joined into one sequence. `notes` holds its `fingerprint` and other counts."""

    def __init__(
        self, parts: Sequence[Part], notes: Notes, spill: IO[bytes], files: Sequence[Watched]
    ) -> None:
        self.parts, self.notes, self.files = parts, notes, files
        self._in_turn = itertools.cycle(files)
        self._starts = [0, *itertools.accumulate(part.length for part in parts)]
        weakref.finalize(self, spill.close)

    def __len__(self) -> int:
        return self._starts[-1]

    def check_files(self) -> None:
        """Refuse to go on if one of the next few files has changed."""
        for file in itertools.islice(self._in_turn, min(len(self.files), FILES_PER_CHECK)):
            file.check()

    def read(self, start: int, count: int) -> Int[np.ndarray, " n"]:
        """Up to `count` ids from `start` on."""
        stop, found = min(start + count, len(self)), []
        while start < stop:
            i = bisect.bisect_right(self._starts, start) - 1
            part, end = self.parts[i], min(stop, self._starts[i + 1])
            raw = part.raw(start - self._starts[i], end - start)
            found.append(np.where(raw == part.boundary, BOUNDARY, raw.astype(np.int32)))
            start = end
        return np.concatenate(found)


def text_tokens(
    documents: Iterable[Document], tokenizer: Tokenizer, files: Sequence[Path], settings: Any
) -> Tokens:
    """Tokenize `documents`, which `files` and `settings` fully determine."""
    size = 255 if tokenizer.identity == "bytes" else tokenizer.vocab_size
    dtype = np.min_scalar_type(size).newbyteorder("<")
    boundary = int(np.iinfo(dtype).max)
    notes: Notes = {"documents": 0, "empty": 0, "largest": 0}

    def texts() -> Iterator[str]:
        """Pieces of text, with an empty one after each document."""
        for document in documents:
            key = "empty"
            for piece in pieces(document):
                key = "documents"
                yield piece
            notes[key] += 1
            if key == "documents":
                yield ""

    def write(out: IO[bytes], _: Sequence[Watched]) -> Notes:
        mark, digest = np.array([boundary], dtype), hashlib.sha256()
        out.write(mark.tobytes())
        for group in _groups(texts()):
            encoded = zip(group, tokenizer.encode(group), strict=True)
            ids = np.concatenate([np.asarray(x, dtype) if text else mark for text, x in encoded])
            notes["largest"] = int(ids.max(where=ids != boundary, initial=notes["largest"]))
            digest.update(ids.data)
            out.write(ids.tobytes())
        return notes | {"fingerprint": digest.hexdigest()}

    spill, saved, watched = _prepared(files, ["text", tokenizer.identity, settings], write)
    length = os.fstat(spill.fileno()).st_size // dtype.itemsize
    return Tokens([Part(spill, 0, dtype, length, boundary)], saved, spill, watched)


def npy_tokens(
    files: Sequence[Path], vocab_size: int, eos_id: int | None, pretrained: bool
) -> Tokens:
    """Token files, checked once and then read where they are. Only gzipped ones are copied."""

    def parts(spill: IO[bytes], starts: list[int], watched: Sequence[Watched]) -> Iterator[Part]:
        for path, file, start, end in zip(files, watched, starts[:-1], starts[1:], strict=True):
            dtype, length, offset = _npy_header(path)
            zipped = is_gzip(path)
            held = ((end - start if zipped else path.stat().st_size) - offset) // dtype.itemsize
            if held != length:
                raise UsageError(
                    f"{path} should hold {length:,} tokens but has room for {held:,}: it is cut "
                    "off or holds several arrays. Write it again, with one call of numpy.save."
                )
            yield Part(spill if zipped else file, start * zipped + offset, dtype, length, eos_id)

    def write(out: IO[bytes], watched: Sequence[Watched]) -> Notes:
        starts, digest = [0], hashlib.sha256()
        for path in files:
            if is_gzip(path):
                dtype, length, offset = _npy_header(path)
                end = out.tell() + offset + (length + 1) * dtype.itemsize  # enough to see excess
                with open_bytes(path) as file:
                    while out.tell() < end and (block := file.read(BLOCK)):
                        out.write(block)
            starts.append(out.tell())
        out.flush()
        for path, part in zip(files, parts(out, starts, watched), strict=True):
            for start, ids in part.blocks():
                if ids.min() < 0 or ids.max() >= vocab_size:
                    at = int(np.argmax((ids < 0) | (ids >= vocab_size)))
                    advice = vocabulary_advice(int(ids.max()) + 1, pretrained)
                    advice = "Ids start at 0." if ids[at] < 0 else advice
                    raise UsageError(
                        f"{path}: token {ids[at]} at position {start + at:,} is outside the "
                        f"vocabulary of {vocab_size:,}. {advice}"
                    )
                digest.update(ids.astype("<i4").data)
        return {"starts": starts, "fingerprint": digest.hexdigest()}

    spill, notes, watched = _prepared(files, ["npy", vocab_size], write)
    return Tokens(list(parts(spill, notes["starts"], watched)), notes, spill, watched)


def vocabulary_advice(needed: int, pretrained: bool) -> str:
    """What to do about a token that takes a vocabulary of `needed`."""
    if pretrained:
        return (
            "The init model has no embedding for it. Take the token out of the data, or first grow "
            f"the model with transformers: resize_token_embeddings({needed}), then save_pretrained."
        )
    return f"Set model.vocab_size to at least {needed}, or use the model's own tokenizer."


def _groups(texts: Iterable[str]) -> Iterator[list[str]]:
    """Enough text to keep the tokenizer's threads busy, and little enough to keep memory flat."""
    group, size = [], 0
    for text in texts:
        group.append(text)
        size += len(text) + 64
        if size >= 16 * PIECE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _npy_header(path: Path) -> tuple[np.dtype, int, int]:
    """The tokens' type and number, and the byte at which they start."""
    with open_bytes(path) as stream:
        file = io.BytesIO(stream.read(1 << 14))  # NumPy's limit is lower, but it reads first
    formats = np.lib.format
    try:
        old = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except Exception as error:  # a broken header fails in NumPy's parser in many ways
        raise UsageError(f"{path} is not a .npy file ({error!s:.200}). Use numpy.save.") from None
    if dtype.kind not in "iu":
        raise UsageError(f"{path} holds {dtype} values, but token ids are integers. Save those.")
    transposed = fortran and len(shape) == 2 and min(shape) > 1
    if len(shape) not in (1, 2) or min(shape) < 0 or transposed:
        raise UsageError(
            f"{path} has shape {shape}{' in Fortran order' * fortran}. Save the tokens in reading "
            "order, as one row or as rows in C order: numpy.save(path, tokens.ravel())."
        )
    return dtype, int(np.prod(shape, dtype=object)), file.tell()


def _prepared(
    files: Sequence[Path], settings: Any, write: Callable[[IO[bytes], Sequence[Watched]], Notes]
) -> tuple[IO[bytes], Notes, list[Watched]]:
    """The file that `write` fills, the notes that it returns, and `files` as they then were."""
    paths = [path.absolute() for path in files]
    stamps = list(map(stamp, paths))

    def fill(out: IO[bytes]) -> tuple[Notes, list[Watched]]:
        watched = list(map(Watched.now, paths))
        notes = write(out, watched)
        out.flush()
        for file in watched:
            file.check()
        return notes, watched

    if sum(size for size, *_ in stamps) < CACHE_FROM_BYTES:
        with _writing_in(tempfile.gettempdir(), "TMPDIR"):
            spill = tempfile.TemporaryFile()  # noqa: SIM115  (Tokens closes it)
            try:
                return spill, *fill(spill)
            except BaseException:
                spill.close()
                raise
    # An entry is named by its paths, so an edited corpus replaces its old tokens.
    name = json.dumps([1, settings, [str(path.resolve()) for path in files]])
    folder = cache_dir() / "tokens" / hashlib.sha256(name.encode()).hexdigest()[:24]
    tokens, index = folder / "tokens.bin", folder / "notes.json"
    with _writing_in(cache_dir(), "JAXMOE_CACHE"):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if entry := _cached(index, tokens, stamps):
                watched = list(map(Watched, paths, stamps, entry.digests))
                return tokens.open("rb"), entry.model_dump(), watched
            index.unlink(missing_ok=True)
            tokens.unlink(missing_ok=True)  # a run that has it open keeps its own copy
            with atomic_file(tokens) as out:
                notes, watched = fill(out)
            digests, size = [file.digest for file in watched], tokens.stat().st_size
            entry = _Entry(state=repr(stamps), digests=digests, bytes=size, **notes)
            with atomic_file(index) as out:
                out.write(entry.model_dump_json().encode())
            return tokens.open("rb"), notes, watched


def _cached(index: Path, tokens: Path, stamps: Sequence[Stamp]) -> _Entry | None:
    """The entry, unless it is damaged or its corpus has changed."""
    try:
        with index.open("rb") as file:
            entry = _Entry.model_validate_json(file.read(1024 * (len(stamps) + 1)))
        untouched = tokens.stat().st_mtime_ns <= index.stat().st_mtime_ns
        found = entry.state, len(entry.digests), entry.bytes
        intact = untouched and found == (repr(stamps), len(stamps), tokens.stat().st_size)
    except (OSError, ValueError):
        return None
    return entry if intact else None


@contextmanager
def _writing_in(folder: str | Path, variable: str) -> Iterator[None]:
    """Name the folder that cannot be written to, as it is not one that the user chose."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EIO:  # may as well be the data's disk
            raise
        raise RunError(
            f"Could not write the data's tokens in {folder}: {error.strerror}. Set {variable} to "
            "a folder that has room and that you may write to."
        ) from None
