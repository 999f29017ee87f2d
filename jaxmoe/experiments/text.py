"""The one place that turns users' files into text, however they were saved."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from jaxmoe.errors import UsageError

CHUNK_BYTES = 1 << 14  # larger strings of mixed widths fragment the heap, and memory creeps up
MAX_LINE = 1 << 26  # characters; bounds the memory that one record can take


def is_gzip(path: Path) -> bool:
    """Told by content, so the file's name does not matter."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unzipped if they are gzip."""
    try:
        with gzip.open(path) if is_gzip(path) else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None


def read_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file's text in pieces of bounded size, with no byte-order mark and `\\n` line ends.

    A byte-order mark decides the encoding; without one `encoding` does, and else it is UTF-8, or
    UTF-16 or UTF-32 where the first bytes show that.
    """
    with open_bytes(path) as file:
        raw = file.read(CHUNK_BYTES)
        name: str = json.detect_encoding(raw)
        if encoding in ("utf-16", "utf-32"):  # these leave the byte order to the file
            if raw and name == "utf-8":
                raise UsageError(
                    f"{path} has no byte-order mark, and does not look like {encoding.upper()}. "
                    f'Remove data.encoding, or set it to "{encoding}-le" or "{encoding}-be".'
                )
        elif encoding and name not in ("utf-8-sig", "utf-16", "utf-32"):
            name = encoding
        # Without a mark, zero bytes are the only sign of UTF-16, and binary files have those too.
        binary = "[\0-\x08\x0e-\x1a]" if name.endswith(("-le", "-be")) and not encoding else "\0"
        decoder = codecs.getincrementaldecoder(name)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        while True:
            try:
                text = newlines.decode(decoder.decode(raw, not raw), not raw)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].decode(name, "ignore").count("\n")
                raise UsageError(
                    f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not "
                    f"{name.upper().removesuffix('-SIG')} text. Save the file as UTF-8."
                ) from None
            if found := re.search(binary, text):
                line += text.count("\n", 0, found.start())
                raise UsageError(f"{path}, line {line}: a NUL byte, so this is not a text file.")
            line += text.count("\n")
            yield text
            if not raw:
                return
            raw = file.read(CHUNK_BYTES)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Numbered lines. Only line ends split them, not the Unicode separators that JSON may hold."""
    number, line = 1, io.StringIO()
    for chunk in read_chunks(path, encoding):
        *ends, rest = chunk.split("\n")
        for end in ends:
            yield number, line.getvalue() + end
            number, line = number + 1, io.StringIO()
        line.write(rest)
        if line.tell() > MAX_LINE:
            raise UsageError(
                f"{path}, line {number}: longer than {MAX_LINE:,} characters. Split the record."
            )
    if line.tell():
        yield number, line.getvalue()
