"""Tokens on disk, read by position.

Reads use `pread` rather than a memory map, whose touched pages count as the process's memory.
"""

import bisect
import errno
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from jaxtyping import Int

from jaxmoe.errors import UsageError
from jaxmoe.experiments.caches import cache_dir
from jaxmoe.experiments.data.documents import PIECE, Document, pieces
from jaxmoe.experiments.data.tokenizer import Tokenizer
from jaxmoe.experiments.text import is_gzip, open_bytes

BOUNDARY = -1  # stands between documents in what `Tokens.read` returns
BLOCK = 1 << 20  # tokens held at once in a pass over the corpus
CACHE_FROM_BYTES = 1 << 24  # smaller corpora are prepared again, rather than left on disk

Notes = dict[str, Any]


@dataclass(frozen=True)
class Part:
    """`length` ids of type `dtype` from byte `offset` of `file`; `boundary` ends documents."""

    file: Path | IO[bytes]
    offset: int
    dtype: np.dtype
    length: int
    boundary: int | None = None

    def raw(self, start: int, count: int) -> np.ndarray:
        size = self.dtype.itemsize
        span = count * size, self.offset + start * size
        if isinstance(self.file, Path):
            with self.file.open("rb", buffering=0) as file:  # a corpus may have thousands
                data = os.pread(file.fileno(), *span)
        else:
            data = os.pread(self.file.fileno(), *span)
        if len(data) != count * size:
            raise UsageError(f"{self.file} was cut short while in use. Restore it, then resume.")
        return np.frombuffer(data, self.dtype)

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, self.length, BLOCK):
            yield start, self.raw(start, min(BLOCK, self.length - start))


class Tokens:
    """Parts joined into one sequence. `notes` holds its `fingerprint` and other counts."""

    def __init__(self, parts: Sequence[Part], notes: Notes, spill: IO[bytes]) -> None:
        self.parts, self.notes = parts, notes
        self._starts = [0, *itertools.accumulate(part.length for part in parts)]
        weakref.finalize(self, spill.close)

    def __len__(self) -> int:
        return self._starts[-1]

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

    def write(out: IO[bytes]) -> Notes:
        mark, digest = np.array([boundary], dtype), hashlib.sha256()
        out.write(mark.tobytes())
        for group in _groups(texts()):
            encoded = zip(group, tokenizer.encode(group), strict=True)
            ids = np.concatenate([np.asarray(x, dtype) if text else mark for text, x in encoded])
            notes["largest"] = int(ids.max(where=ids != boundary, initial=notes["largest"]))
            digest.update(ids.data)
            out.write(ids.tobytes())
        return notes | {"fingerprint": digest.hexdigest()}

    spill, saved = _prepared(files, ["text", tokenizer.identity, settings], write)
    length = os.fstat(spill.fileno()).st_size // dtype.itemsize
    return Tokens([Part(spill, 0, dtype, length, boundary)], saved, spill)


def npy_tokens(files: Sequence[Path], vocab_size: int, eos_id: int | None) -> Tokens:
    """Token files, checked once and then read where they are. Only gzipped ones are copied."""

    def parts(spill: IO[bytes], starts: list[int]) -> Iterator[Part]:
        for path, start, end in zip(files, starts[:-1], starts[1:], strict=True):
            with open_bytes(path) as file:
                dtype, length = _npy_header(file, path)
                offset = file.tell()
            zipped = is_gzip(path)
            held = ((end - start if zipped else path.stat().st_size) - offset) // dtype.itemsize
            if held != length:
                raise UsageError(
                    f"{path} should hold {length:,} tokens but has room for {held:,}: it is cut "
                    "off or holds several arrays. Write it again, with one call of numpy.save."
                )
            yield Part(spill if zipped else path, start * zipped + offset, dtype, length, eos_id)

    def write(out: IO[bytes]) -> Notes:
        starts, digest = [0], hashlib.sha256()
        for path in files:
            if is_gzip(path):
                with open_bytes(path) as file:
                    shutil.copyfileobj(file, out)
            starts.append(out.tell())
        out.flush()
        for path, part in zip(files, parts(out, starts), strict=True):
            for start, ids in part.blocks():
                if ids.min() < 0 or ids.max() >= vocab_size:
                    at = int(np.argmax((ids < 0) | (ids >= vocab_size)))
                    raise UsageError(
                        f"{path}: token {ids[at]} at position {start + at:,} is outside the "
                        f"vocabulary of {vocab_size:,}. Ids go from 0 to model.vocab_size - 1; "
                        "raise it, or tokenize with the model's tokenizer."
                    )
                digest.update(ids.astype("<i4").data)
        return {"starts": starts, "fingerprint": digest.hexdigest()}

    spill, notes = _prepared(files, ["npy", vocab_size], write)
    return Tokens(list(parts(spill, notes["starts"])), notes, spill)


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


def _npy_header(file: IO[bytes], path: Path) -> tuple[np.dtype, int]:
    formats = np.lib.format
    try:
        old = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except Exception as error:  # a broken header fails in NumPy's parser in many ways
        raise UsageError(f"{path} is not a .npy file ({error}). Use numpy.save.") from None
    if dtype.kind not in "iu":
        raise UsageError(f"{path} holds {dtype} values, but token ids are integers. Save those.")
    if len(shape) not in (1, 2) or (fortran and len(shape) == 2 and min(shape) > 1):
        raise UsageError(
            f"{path} has shape {shape}{' in Fortran order' * fortran}. Save the tokens in reading "
            "order, as one row or as rows in C order: numpy.save(path, tokens.ravel())."
        )
    return dtype, int(np.prod(shape, dtype=object))


def _prepared(
    files: Sequence[Path], settings: Any, write: Callable[[IO[bytes]], Notes]
) -> tuple[IO[bytes], Notes]:
    """The file that `write` fills and the notes that it returns, from the cache if possible."""
    stats = [(str(path.resolve()), path.stat()) for path in files]
    if sum(stat.st_size for _, stat in stats) < CACHE_FROM_BYTES:
        with _writing_in(tempfile.gettempdir(), "TMPDIR"):
            spill = tempfile.TemporaryFile()  # noqa: SIM115  (Tokens closes it)
            try:
                notes = write(spill)
                spill.flush()
            except BaseException:
                spill.close()
                raise
        return spill, notes
    # An entry is named by its paths, so an edited corpus replaces its old tokens.
    name = json.dumps([1, settings, [path for path, _ in stats]])
    state = repr([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for _, stat in stats])
    entry = cache_dir() / "tokens" / hashlib.sha256(name.encode()).hexdigest()[:24]
    entry.mkdir(parents=True, exist_ok=True)
    tokens, index = entry / "tokens.bin", entry / "notes.json"
    with _writing_in(cache_dir(), "JAXMOE_CACHE"), FileLock(entry / "lock"):
        try:
            notes = json.loads(index.read_text())
            whole = (notes["state"], notes["bytes"]) == (state, tokens.stat().st_size)
        except (OSError, ValueError, KeyError):
            whole = False
        if not whole:
            index.unlink(missing_ok=True)
            tokens.unlink(missing_ok=True)  # a run that has it open keeps its own copy
            try:
                with tokens.open("w+b") as out:
                    notes = write(out)
            except BaseException:
                tokens.unlink(missing_ok=True)
                raise
            index.write_text(json.dumps(notes | {"state": state, "bytes": tokens.stat().st_size}))
        return tokens.open("rb"), notes


@contextmanager
def _writing_in(folder: str | Path, variable: str) -> Iterator[None]:
    """Name the disk that is full, as it is not one that the user chose."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UsageError(
            f"Could not write the data's tokens in {folder}: {error.strerror}. Set {variable} to "
            "a folder with room."
        ) from None
