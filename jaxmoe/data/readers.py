"""A streaming reader for each file format, which yields records in bounded memory."""

import csv
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxmoe.data import text
from jaxmoe.data.chat.conversation import CHAT_KEYS, is_conversation
from jaxmoe.data.chat.dialects import ALPACA_KEYS, EXTRA_KEYS, FLAGS, key_advice
from jaxmoe.data.chat.preferences import is_preference
from jaxmoe.data.config import DataConfig
from jaxmoe.data.documents import PIECE
from jaxmoe.data.text import first_bytes, read_chunks, read_lines
from jaxmoe.data.token_files import MegatronIndex
from jaxmoe.errors import UsageError

MAX_STRUCTURE = 1 << 23  # characters outside a record's strings; each can take 30 bytes to parse
TABLE_ROWS = 64  # Parquet or Arrow rows converted to Python objects at once

TOKEN_FORMATS = ("npy", "bin", "megatron")
MASK_KEYS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
LIST_KEYS = ("input_ids", "attention_mask", *MASK_KEYS, *CHAT_KEYS)
DATA_KEYS = ("input_ids", *CHAT_KEYS, "prompt", "completion")
SPLIT_KEY = "split"

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".jsonlines": "jsonl", ".json": "json"}
_SUFFIXES |= {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet"}
_SUFFIXES |= {".arrow": "arrow", ".feather": "arrow", ".npy": "npy", ".bin": "bin"}
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zstd?)$")
_NOT_DATA = re.compile(r"\.(docx|idx|jpe?g|npz|pdf|pickle|pkl|png|pt|pyc|safetensors|tar|xlsx|zip)")
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_SPACE = re.compile(r"\s*")

Record = dict[str, Any]
# A location for error messages ("a.jsonl, line 3"), and a record or a text file's chunks.
Entry = tuple[str, Record | Iterator[str]]


def plain_name(path: Path) -> Path:
    """Return the file's name in lower case, without a compression suffix."""
    return Path(_COMPRESSED.sub("", path.name.lower()))


def named_format(path: Path) -> str | None:
    """Return the format that a file's name implies, also for `split`'s `train.jsonl.aa`."""
    name = plain_name(path)
    return _SUFFIXES.get(name.suffix) or ("jsonl" if ".jsonl" in name.suffixes else None)


def format_of(path: Path, config: DataConfig, verbatim: bool) -> str:
    """Detect a file's format: a key of `READERS`, or one of `TOKEN_FORMATS`.

    With `verbatim`, whatever data version 1 read as text is text.
    """
    suffix, format = plain_name(path).suffix, named_format(path)
    if format == "bin" and config.format == "auto":
        indexed = path.with_suffix(".idx").is_file()
        _refuse_pointer(path)
        return "megatron" if indexed else "bin"
    if not verbatim:
        _refuse_pointer(path)
    if format == "npy" or first_bytes(path, 6) == b"\x93NUMPY":
        return "npy"
    if config.format != "auto":
        return config.format
    if verbatim and suffix not in (".jsonl", ".ndjson", ".json", ".parquet", ".arrow"):
        return "text"
    if format or suffix == ".py":
        return format or "text"
    if _NOT_DATA.fullmatch(suffix):
        raise UsageError(
            f"{path} is not text, JSON, CSV, Parquet, Arrow or a token file. Convert it to one of "
            f'those, or leave it out of a folder with data.exclude = "*{path.suffix}".'
        )
    if first_bytes(path, 5) == b"PAR1\x15":
        return "parquet"
    start = next(_trimmed(read_chunks(path, config.encoding)), "")
    if suffix == ".jl" and start.startswith("{"):  # or else it is Julia
        return "jsonl"
    keys = "|".join(map(re.escape, (config.text_key, *DATA_KEYS)))
    if re.match(rf'(\[\s*)?\{{\s*("[^\n]*)?"({keys})"\s*:', start):
        raise UsageError(
            f"{path}, line 1: this looks like JSON Lines or JSON, but the file's extension does "
            'not say so. Rename it, or set data.format to "json" or "text".'
        )
    return "text"


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UsageError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def _text(path: Path, config: DataConfig) -> Iterator[Entry]:
    yield str(path), _trimmed(read_chunks(path, config.encoding))


def _trimmed(chunks: Iterable[str]) -> Iterator[str]:
    """Strip leading blank lines and trailing white space, which editors add and remove freely."""
    held, started = "", False
    for chunk in chunks:
        text = held + chunk
        body = text.rstrip() if len(text) < 16 * PIECE else text  # bounds the memory held
        held = text[len(body) :]
        if body:
            yield body if started else re.sub(r"\A\s*\n", "", body)
            started = True


def _json_lines(path: Path, config: DataConfig) -> Iterator[Entry]:
    decoder = _decoder(config.text_key)
    for number, line in read_lines(path, config.encoding):
        # Files joined by `cat` keep each one's byte-order mark.
        if line := line.lstrip("\ufeff").strip():
            where = f"{path}, line {number}"
            with _parsing(where, line, config.text_key):
                record = decoder.decode(line)
            yield where, _object(record, where, config.text_key)


def _json(path: Path, config: DataConfig) -> Iterator[Entry]:
    """Read a JSON array, indented records or JSON Lines. Any of them may be named `.json`."""
    chunks = _trimmed(read_chunks(path, config.encoding))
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
                with _parsing(where, buffer, key):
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
def _parsing(where: str, source: str, key: str) -> Iterator[None]:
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


def _delimited(
    path: Path, config: DataConfig, checks_quotes: bool = True, any_columns: bool = False
) -> Iterator[Entry]:
    """Read CSV or TSV. The header decides the delimiter, which spreadsheets choose by locale."""
    key = config.text_key
    lines = itertools.dropwhile(
        lambda line: not line[1].strip(" \t,;") or re.fullmatch("sep=.", line[1]),
        read_lines(path, config.encoding),
    )
    start, header = next(lines, (0, ""))
    if not header:
        return
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_LINE))
    known = {
        name.casefold(): name
        for name in (*DATA_KEYS, *LIST_KEYS, *ALPACA_KEYS, *config.named_keys, key)
    }

    def columns(delimiter: str) -> list[str]:
        names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter))]
        return [name if key in names else known.get(name.casefold(), name) for name in names]

    tabs = config.format == "tsv" or (config.format == "auto" and named_format(path) == "tsv")
    delimiter = max("\t,;|" if tabs else ",;\t|", key=lambda each: len(columns(each)))
    names = columns(delimiter)
    any_columns |= is_preference(names)
    if not (any_columns or {key, *DATA_KEYS} & {*names} or _has_answers(names, config)):
        raise UsageError(
            f"{path}, line {start}: no column {key!r} among {names[:10]!s:.200}. The first line "
            f"must name the columns. {key_advice(names)}"
        )
    if names.count(key) > 1:
        raise UsageError(f"{path}, line {start}: the column {key!r} appears twice. Keep one.")
    spaced = f"{delimiter} " in header
    body = (f"{line}\n" for _, line in lines)
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    quoting = 'Quote each field that contains the delimiter or a quote, and write " as "".'
    while True:
        where = f"{path}, line {start + rows.line_num + 1}"
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(f"{where}: {error}. {quoting}") from None
        if checks_quotes and delimiter == "\t" and config.format != "csv":
            _refuse_joined_rows(where, row)
        if not "".join(row).strip() or [cell.strip() for cell in row] == names:
            continue  # files joined by `cat` keep each one's header
        if len(row) < len(names) or any(row[len(names) :]):
            raise UsageError(
                f"{where}: {len(row)} fields, but the header has {len(names)}. {quoting}"
            )
        record: Record = {name: cell or None for name, cell in zip(names, row, strict=False)}
        for name in LIST_KEYS if not record.get(key) or key in LIST_KEYS else ():
            if cell := record.get(name):
                with _parsing(f"{where}, column {name}", cell, key):
                    record[name] = json.loads(cell) if cell.startswith("[") else cell
        yield where, record


def _refuse_joined_rows(where: str, row: list[str]) -> None:
    """Refuse a quoted field whose lines could also be rows, since many TSV files never quote."""
    lines = [line for line in "\t".join(row).split("\n") if line]
    escapes = any('"' in cell for cell in row if "\n" in cell)  # only a writer that quotes does
    if len(lines) > 1 and not escapes and all(line.count("\t") == len(row) - 1 for line in lines):
        raise UsageError(
            f'{where}: a field opens with " and closes on a later line, so these '
            f"{len(lines)} lines may be one row or {len(lines)}. Save the table as JSON Lines or "
            'CSV, or set data.format = "csv" if its fields are quoted.'
        )


def _parquet(
    path: Path, config: DataConfig, parses_json: bool = True, any_columns: bool = False
) -> Iterator[Entry]:
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        # By default a whole row group is read ahead, and a file may be one group.
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            columns = None if any_columns else _wanted(file.schema_arrow.names, config)
            yield from file.iter_batches(TABLE_ROWS, columns=columns, use_threads=False)

    return _table_rows(path, "Parquet", batches(), parses_json)


def _arrow(
    path: Path, config: DataConfig, parses_json: bool = True, any_columns: bool = False
) -> Iterator[Entry]:
    """Read Arrow's file format, or its stream format, which `save_to_disk` writes."""
    import pyarrow.ipc

    def batches() -> Iterator[Any]:
        with text.open_bytes(path) as file:
            if first_bytes(path, 6) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                stored = map(reader.get_batch, range(reader.num_record_batches))
            else:
                stored = pyarrow.ipc.open_stream(file)
            for batch in stored:
                batch.validate(full=True)  # Arrow trusts a file's offsets otherwise
                if not any_columns:
                    batch = batch.select(_wanted(batch.schema.names, config))
                yield from (batch.slice(at, TABLE_ROWS) for at in range(0, len(batch), TABLE_ROWS))

    return _table_rows(path, "Arrow", batches(), parses_json)


def _has_answers(names: list[str], config: DataConfig) -> bool:
    named = config.named_keys and {*config.named_keys} <= {*names}
    return bool(named) or is_conversation(dict.fromkeys(names, ""))


def _wanted(names: list[str], config: DataConfig) -> list[str]:
    """Choose the columns to read. If none can be trained on, keep all, for the error to list."""
    if is_preference(names):
        return names
    used = {config.text_key, *DATA_KEYS, *LIST_KEYS, *config.named_keys}
    used.update(name for name in names if name.lower() in (SPLIT_KEY, *FLAGS))
    if _has_answers(names, config):
        used.update(name for name in names if name.lower() in EXTRA_KEYS)
    elif not {config.text_key, "input_ids"} & {*names}:
        return names
    return [name for name in names if name in used]


def _table_rows(
    path: Path, kind: str, batches: Iterator[Any], parses_json: bool
) -> Iterator[Entry]:
    import pyarrow

    try:
        rows = ((row, batch.schema) for batch in batches for row in batch.to_pylist())
        for number, (row, schema) in enumerate(rows, 1):
            where = f"{path}, row {number}"
            row = {name: _without_nulls(value) for name, value in row.items()}
            for column in schema if parses_json else ():
                if _holds_json(column.type):
                    row[column.name] = _parse_json(row[column.name], column.type, where)
            yield where, row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        raise UsageError(
            f"{path} is not an intact {kind} file ({error!s:.200}). Copy it again."
        ) from None


def _without_nulls(value: Any) -> Any:
    """Drop null fields, recursively. Arrow gives each struct every field that any other has."""
    if isinstance(value, dict):
        return {key: _without_nulls(field) for key, field in value.items() if field is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return value


@functools.cache
def _holds_json(type: Any) -> bool:
    inner = (type.field(i).type for i in range(type.num_fields))
    return getattr(type, "extension_name", "") == "arrow.json" or any(map(_holds_json, inner))


def _parse_json(value: Any, type: Any, where: str) -> Any:
    """Decode values of Arrow's JSON type, which `datasets` uses for fields of mixed types."""
    if value is None or not _holds_json(type):
        return value
    if isinstance(value, str):
        with _parsing(where, value, "text"):
            return json.loads(value)
    if isinstance(value, dict):
        return {key: _parse_json(part, type[key].type, where) for key, part in value.items()}
    return [_parse_json(part, type.field(0).type, where) for part in value]


def _megatron(path: Path, _: DataConfig) -> Iterator[Entry]:
    for number, ids in enumerate(MegatronIndex.of(path).read_documents(path), 1):
        yield f"{path}, document {number}", {"input_ids": ids}


READERS: dict[str, Callable[[Path, DataConfig], Iterator[Entry]]] = {
    "text": _text,
    "jsonl": _json,
    "json": _json,
    "csv": _delimited,
    "tsv": _delimited,
    "parquet": _parquet,
    "arrow": _arrow,
    "megatron": _megatron,
}
# For resuming runs of data versions 1 and 2.
_LEGACY_READERS = READERS | {
    "csv": functools.partial(_delimited, checks_quotes=False),
    "tsv": functools.partial(_delimited, checks_quotes=False),
    "parquet": functools.partial(_parquet, parses_json=False),
    "arrow": functools.partial(_arrow, parses_json=False),
}


def read_entries(path: Path, format: str, config: DataConfig, version: int) -> Iterator[Entry]:
    """Yield a file's records, each with its location."""
    return (READERS if version > 2 else _LEGACY_READERS)[format](path, config)


def read_records(path: Path, config: DataConfig) -> Iterator[tuple[str, Record]]:
    """Yield a file's records with all their columns, whatever those are called."""
    format = format_of(path, config, verbatim=False)
    if format in ("text", *TOKEN_FORMATS):
        raise UsageError(
            f"{path} holds {'text' if format == 'text' else 'tokens'}, not records. Give JSON, "
            "CSV, Parquet or Arrow, or train on it with --set objective=sft."
        )
    reader: Any = READERS[format]
    options = {} if format in ("json", "jsonl") else {"any_columns": True}
    return reader(path, config, **options)
