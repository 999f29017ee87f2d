"""Reading JSON Lines, arrays and indented records, one record at a time."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxmoe.data import text
from jaxmoe.data.config import DataConfig
from jaxmoe.data.formats import Entry, Record, trimmed
from jaxmoe.data.text import read_chunks, read_lines
from jaxmoe.errors import UsageError

MAX_STRUCTURE = 1 << 23  # characters outside a record's strings; each can take 30 bytes to parse

_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_SPACE = re.compile(r"\s*")


def _json_lines(path: Path, config: DataConfig) -> Iterator[Entry]:
    decoder = _decoder(config.text_key)
    for number, line in read_lines(path, config.encoding):
        # Files joined by `cat` keep each one's byte-order mark.
        if line := line.lstrip("\ufeff").strip():
            where = f"{path}, line {number}"
            with parsing(where, line, config.text_key):
                record = decoder.decode(line)
            yield where, _object(record, where, config.text_key)


def read_json(path: Path, config: DataConfig) -> Iterator[Entry]:
    """Read a JSON array, indented records or JSON Lines. Any of them may be named `.json`."""
    chunks = trimmed(read_chunks(path, config.encoding))
    buffer, key = next(chunks, "").lstrip(), config.text_key
    is_array = buffer.startswith("[")
    lines = (line.strip() for _, line in read_lines(path, config.encoding))
    if not is_array and not next(filter(None, lines), "").endswith(("{", "[", ",")):
        yield from _json_lines(path, config)
        return
    decoder, at = _decoder(key), int(is_array)

    def read_more() -> bool:
        """Double the unparsed buffer, so that a long record is parsed only a few times."""
        nonlocal buffer, at
        more = "".join(itertools.islice(chunks, 1 + (len(buffer) - at) // text.CHUNK))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    def peek() -> str:
        nonlocal at
        while True:
            at = _SPACE.match(buffer, at).end()  # type: ignore[union-attr]
            if at < len(buffer) or not read_more():
                return buffer[at : at + 1]

    for number in itertools.count(1):
        where = f"{path}, record {number}"
        if peek() == ("]" if is_array else ""):
            break
        while True:
            try:
                with parsing(where, buffer, key):
                    record, at = decoder.raw_decode(buffer, at)
                break
            except UsageError as error:
                if len(buffer) - at > text.MAX_LINE:
                    limit = f"A record may take {text.MAX_LINE:,} characters."
                    raise UsageError(f"{error} {limit}") from None
                if not read_more():
                    raise
        yield where, _object(record, where, key)
        if is_array and peek() not in (",", "]"):
            raise UsageError(f"{where}: no comma or ] follows it. The file may be cut off.")
        at += peek() == ","
    at += is_array
    if peek():
        raise UsageError(f"{path} has more text after its JSON array. Keep one array in a file.")


def _decoder(key: str) -> json.JSONDecoder:
    def unique(pairs: list[tuple[str, Any]]) -> Record:
        record = dict(pairs)
        if len(record) < len(pairs) and Counter(name for name, _ in pairs)[key] > 1:
            raise UsageError(f"the key {key!r} appears twice. Keep one.")
        return record

    def integer(digits: str) -> int | float:
        return int(digits) if len(digits) < 100 else float(digits)  # int() limits the digits

    return json.JSONDecoder(object_pairs_hook=unique, parse_int=integer, strict=False)


def _shape_advice(key: str) -> str:
    return f'Each record must be one object, such as {{"{key}": "..."}}.'


@contextmanager
def parsing(where: str, source: str, key: str) -> Iterator[None]:
    """Refuse an oversized record, and turn a failure to parse `source` into a located error."""
    if len(source) > MAX_STRUCTURE and len(_STRING.sub("0", source, MAX_STRUCTURE)) > MAX_STRUCTURE:
        raise UsageError(f"{where}: over {MAX_STRUCTURE:,} characters outside strings. Split it.")
    try:
        yield
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        near = source[max(error.pos - 20, 0) : error.pos + 20]
        raise UsageError(
            f"{where}: not JSON ({cause}, in {near!r}). {_shape_advice(key)}"
        ) from None
    except RecursionError:
        raise UsageError(f"{where}: nested too deeply. {_shape_advice(key)}") from None
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _object(record: Any, where: str, key: str) -> Record:
    if not isinstance(record, dict):
        raise UsageError(f"{where}: {record!r:.40} is not an object. {_shape_advice(key)}")
    return record
