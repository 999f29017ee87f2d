"""Decompressing and decoding users' files into text."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from jaxmoe.errors import UsageError

CHUNK = 1 << 14  # characters; larger strings of mixed widths fragment the heap
MAX_LINE = 1 << 26  # characters; bounds the memory that one record can take

_CONTROL = re.compile("[\0-\x08\x0e-\x1a]")


class BinaryFile(UsageError):
    """The error for a file that is neither text nor in a format of data."""


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))


# Each compression format's magic bytes, and the function that opens it.
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Path], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bz2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
}


def compression(path: Path) -> str | None:
    """Detect a file's compression from its first bytes, whatever its name."""
    with path.open("rb") as file:
        start = file.read(10)
    return next((name for name, (mark, _) in _COMPRESSIONS.items() if re.match(mark, start)), None)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading bytes, decompressing it if needed."""
    kind = compression(path)
    try:
        with _COMPRESSIONS[kind][1](path) if kind else path.open("rb") as file:
            yield file
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if not kind or getattr(error, "errno", None):  # the system's errors have a number
            raise
        raise UsageError(f"{path} is a damaged {kind} file ({error}). Copy it again.") from None


def first_bytes(path: Path, count: int) -> bytes:
    with open_bytes(path) as file:
        return file.read(count)


def read_text(path: Path, limit: int, advice: str) -> str:
    """Read a whole file. Past `limit` characters, raise an error that ends in `advice`."""
    text = next(_read(path, None, lambda file: file.read(limit + 1)), "")
    if len(text) > limit:
        raise UsageError(f"{path} is too large: it has over {limit:,} characters. {advice}")
    return text


def read_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's text in bounded chunks, with `\\n` line ends and no byte-order mark."""
    return _read(path, encoding, lambda file: file.read(CHUNK))


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield numbered lines. Unicode line separators, which JSON strings may hold, end no line."""
    for number, line in enumerate(_read(path, encoding, lambda f: f.readline(MAX_LINE + 1)), 1):
        if len(line := line.removesuffix("\n")) > MAX_LINE:
            raise UsageError(
                f"{path}, line {number}: longer than {MAX_LINE:,} characters. Split the record."
            )
        yield number, line


def _read(path: Path, named: str | None, read: Callable[[IO[str]], str]) -> Iterator[str]:
    """Decode UTF-8, -16 or -32, by the first four bytes. `named` overrides all but a BOM."""
    with open_bytes(path) as raw:
        encoding: str = json.detect_encoding(first_bytes(path, 4))
        if named and encoding not in ("utf-8-sig", "utf-16", "utf-32"):
            encoding = encoding if encoding.startswith(named) else named
        # Without a BOM, zero bytes are the only sign of UTF-16, and binary files have those too.
        unmarked = not named and encoding.endswith(("-le", "-be"))
        file, line = io.TextIOWrapper(raw, encoding, "surrogateescape"), 1
        try:
            while text := read(file):
                if found := (unmarked and _CONTROL.search(text)) or _not_text(text):
                    line += text.count("\n", 0, found.start())
                    error_type = BinaryFile if _CONTROL.search(text) else UsageError
                    raise error_type(f"{path}, line {line}: {_fault(text, found[0], encoding)}")
                line += text.count("\n")
                yield text
        except UnicodeError as error:
            raise UsageError(
                f"{path} does not look like {encoding.upper()} ({error}). Save it as UTF-8."
            ) from None


def _not_text(text: str) -> re.Match[str] | None:
    """Find the first NUL or undecodable byte. ASCII text gets a much faster search."""
    return re.search("\0" if text.isascii() else "[\0\ud800-\udfff]", text)


def _fault(text: str, character: str, encoding: str) -> str:
    if _CONTROL.search(text):
        return "binary data, so this is not a text file."
    name = encoding.upper().removesuffix("-SIG")
    return f"byte 0x{ord(character) & 0xFF:02x} is not {name} text. Save the file as UTF-8."
