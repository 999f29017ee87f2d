"""The streaming reader of each file format, which yields records in bounded memory."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxmoe.data.config import DataConfig
from jaxmoe.data.formats import TOKEN_FORMATS, Entry, Record, format_of, trimmed
from jaxmoe.data.json_reader import read_json
from jaxmoe.data.table_readers import read_arrow, read_delimited, read_parquet
from jaxmoe.data.text import read_chunks
from jaxmoe.data.token_files import MegatronIndex
from jaxmoe.errors import UsageError


def _text(path: Path, config: DataConfig) -> Iterator[Entry]:
    yield str(path), trimmed(read_chunks(path, config.encoding))


def _megatron(path: Path, _: DataConfig) -> Iterator[Entry]:
    for number, ids in enumerate(MegatronIndex.of(path).read_documents(path), 1):
        yield f"{path}, document {number}", {"input_ids": ids}


READERS: dict[str, Callable[[Path, DataConfig], Iterator[Entry]]] = {
    "text": _text,
    "jsonl": read_json,
    "json": read_json,
    "csv": read_delimited,
    "tsv": read_delimited,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "megatron": _megatron,
}
# For resuming runs of data versions 1 and 2.
_LEGACY_READERS = READERS | {
    "csv": functools.partial(read_delimited, checks_quotes=False),
    "tsv": functools.partial(read_delimited, checks_quotes=False),
    "parquet": functools.partial(read_parquet, parses_json=False),
    "arrow": functools.partial(read_arrow, parses_json=False),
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
