"""Reading the rows of CSV, TSV, Parquet and Arrow tables, a few at a time."""

import csv
import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxmoe.data import text
from jaxmoe.data.chat.conversation import is_conversation
from jaxmoe.data.chat.dialects import ALPACA_KEYS, EXTRA_KEYS, FLAGS, key_advice
from jaxmoe.data.chat.preferences import is_preference
from jaxmoe.data.config import DataConfig
from jaxmoe.data.formats import (
    DATA_KEYS,
    LIST_KEYS,
    SPLIT_KEY,
    Entry,
    Record,
    named_format,
)
from jaxmoe.data.json_reader import parsing
from jaxmoe.data.text import first_bytes, read_lines
from jaxmoe.errors import UsageError

TABLE_ROWS = 64  # Parquet or Arrow rows converted to Python objects at once


def read_delimited(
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
                with parsing(f"{where}, column {name}", cell, key):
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


def read_parquet(
    path: Path, config: DataConfig, parses_json: bool = True, any_columns: bool = False
) -> Iterator[Entry]:
    """Read Parquet. Without `any_columns`, only the columns that training can use."""
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        # By default a whole row group is read ahead, and a file may be one group.
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            columns = None if any_columns else _wanted(file.schema_arrow.names, config)
            yield from file.iter_batches(TABLE_ROWS, columns=columns, use_threads=False)

    return _table_rows(path, "Parquet", batches(), parses_json)


def read_arrow(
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
        with parsing(where, value, "text"):
            return json.loads(value)
    if isinstance(value, dict):
        return {key: _parse_json(part, type[key].type, where) for key, part in value.items()}
    return [_parse_json(part, type.field(0).type, where) for part in value]
