"""Finding a corpus's files, and reading their documents in pieces of bounded size."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from jaxmoe.data.config import DataConfig
from jaxmoe.data.text import open_bytes, read_chunks, read_lines
from jaxmoe.errors import UsageError
from jaxmoe.utils.files import is_run

PIECE = 1 << 16  # characters handed to the tokenizer at once
MAX_DEPTH = 256  # folders within folders
MAX_STRUCTURE = 1 << 23  # a record's characters outside its strings, each of which can cost 30 B

_NOT_TEXT = re.compile(
    r"\.(arrow|bin|bz2|docx|jpe?g|npz|parquet|pdf|pickle|pkl|png|pt|pyc|safetensors|tar|xz|zip|zst)"
)
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')

Document = Iterable[str]


def find_files(
    path: Path, exclude: Iterable[str], held_out: str | None = None
) -> tuple[list[Path], list[Path]]:
    """The files of a file or folder, in the order of their names, and what was passed over.

    `held_out` is passed over if it lies in the folder, as `valid.jsonl` does beside `train.jsonl`.
    """
    if not path.exists():
        raise UsageError(
            f"The data {path} does not exist. Give a text, JSON Lines or .npy file, or a folder."
        )
    files, passed, visited = [], [], set()
    held = os.path.realpath(held_out) if held_out else None

    def visit(entry: Path) -> None:
        if entry.is_file():
            files.append(entry)
        elif not entry.is_dir():
            raise UsageError(
                f"{entry} is a pipe, a device or a broken link, but data is read more than once. "
                "Save it to a file."
            )
        elif entry.resolve() in visited:
            passed.append(entry)
        elif len(entry.parts) - len(path.parts) > MAX_DEPTH:
            raise UsageError(f"{path} has folders more than {MAX_DEPTH} deep. Move its files up.")
        else:
            visited.add(entry.resolve())
            for child in sorted(entry.iterdir(), key=lambda p: (p.name.lower(), p.name)):
                names = (child.name, child.relative_to(path).as_posix())
                unwanted = any(fnmatch(name, pattern) for name in names for pattern in exclude)
                unwanted |= held is not None and os.path.realpath(child) == held
                if unwanted or child.name.startswith(".") or is_run(child):
                    passed.append(child)
                else:
                    visit(child)

    visit(path)
    if not files:
        raise UsageError(
            f"The folder {path} holds no data. Put text, JSON Lines or .npy files in it."
        )
    return files, passed


def is_npy(path: Path) -> bool:
    with open_bytes(path) as file:
        return file.read(6) == b"\x93NUMPY" or _suffix(path) == ".npy"


def format_of(path: Path, config: DataConfig) -> str | None:
    """The format that the config or the file's name gives, if either does."""
    known = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".py": "text"}
    return known.get(_suffix(path)) if config.format == "auto" else config.format


def read_documents(path: Path, config: DataConfig) -> Iterator[Document]:
    """A text file is one document, and JSON Lines has one on each line."""
    format = format_of(path, config)
    if not format and _NOT_TEXT.fullmatch(_suffix(path)):
        raise UsageError(
            f"{path} is not text, JSON Lines or .npy, plain or gzipped. Convert it to one of "
            f'those, or leave it out of a folder with data.exclude = "*{path.suffix}".'
        )
    if format == "jsonl":
        for number, line in read_lines(path, config.encoding):
            # Files joined by `cat` keep each one's byte-order mark.
            if line := line.lstrip("\ufeff").strip():
                yield [_record_text(line, config.text_key, f"{path}, line {number}")]
        return
    chunks = _trimmed(read_chunks(path, config.encoding))
    first = next(chunks, "")
    if not format and re.match(rf'\{{[^\n]*"{re.escape(config.text_key)}"\s*:', first):
        raise UsageError(
            f"{path}, line 1: this looks like JSON Lines, but is not named so. Rename it to "
            '.jsonl, or set data.format to "jsonl" or "text".'
        )
    yield itertools.chain([first], chunks)


def pieces(document: Document) -> Iterator[str]:
    """The same text, cut between words into pieces of at most `PIECE` characters.

    The cuts depend only on the text, so a file's encoding cannot change its tokens.
    """
    text = ""
    for chunk in document:
        text, start = text + chunk, 0
        while len(text) - start > PIECE:
            gap = _LAST_GAP.match(text, start, start + PIECE)
            end = gap.end() if gap else start + PIECE
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)


def _suffix(path: Path) -> str:
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def _trimmed(chunks: Iterable[str]) -> Iterator[str]:
    """Without blank lines at the start and white space at the end, which editors come and go on."""
    held, started = "", False
    for chunk in chunks:
        text = held + chunk
        body = text.rstrip() if len(text) < 16 * PIECE else text  # hold back only so much
        held = text[len(body) :]
        if body:
            yield body if started else re.sub(r"\A\s*\n", "", body)
            started = True


def _record_text(line: str, key: str, where: str) -> str:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) < len(pairs) and Counter(name for name, _ in pairs)[key] > 1:
            raise UsageError(f"{where}: the key {key!r} stands twice. Keep one.")
        return record

    shape = f'Each line must be one object, such as {{"{key}": "..."}}.'
    if len(line) > MAX_STRUCTURE and len(_STRING.sub("0", line, MAX_STRUCTURE)) > MAX_STRUCTURE:
        raise UsageError(f"{where}: over {MAX_STRUCTURE:,} characters outside strings. {shape}")
    try:
        record = json.loads(line, object_pairs_hook=unique, parse_int=float, strict=False)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        near = line[max(error.pos - 20, 0) : error.pos + 20]
        raise UsageError(f"{where}: not JSON ({cause}, in {near!r}). {shape}") from None
    except RecursionError:
        raise UsageError(f"{where}: nested too deeply. {shape}") from None
    if not isinstance(record, dict):
        raise UsageError(f"{where}: {line[:40]!r} is not an object. {shape}")
    if key not in record:
        raise UsageError(
            f"{where}: no key {key!r} among {list(record)[:10]!s:.200}. Name the key that holds "
            "the text with data.text_key."
        )
    text = record[key]
    if not isinstance(text, str):
        raise UsageError(f"{where}: {key!r} is {json.dumps(text)[:40]}, not a string. {shape}")
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise UsageError(f"{where}: {half[0]!r} is half of a character. Mend or remove it.")
    return text
