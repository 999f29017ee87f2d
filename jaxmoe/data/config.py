"""The `[data]` table of a config file. docs/config.md describes each key."""

import codecs
import glob
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from jaxmoe.errors import UsageError
from jaxmoe.utils.schema import BelowOne, Count, Natural, Patterns, Positive, Section, Text

# The data pipeline's version. A run stores it in run.json as "reading", and resumes with the same.
#   1: Every file in a folder is data, unknown formats are text, and special tokens are ordinary.
#   2: Recognises more formats, splits and special tokens. See legacy_splits.py and chat/legacy.py.
#   3: Holds out whole documents by hash, removes their duplicates, and refuses ambiguous data.
#   4: If some records of a source need the chat template, its plain prompts get it too.
DATA_VERSION = 4


def _text_encoding(name: str) -> str:
    try:
        b"\n".decode(name, "ignore")
    except (LookupError, UnicodeError):
        raise UsageError(f'{name!r:.60} is not a text encoding, such as "cp1252".') from None
    return codecs.lookup(name).name


def _paths(value: Any) -> Any:
    paths = list(value) if isinstance(value, list | tuple) else [value]
    if not paths or not all(isinstance(path, str) and path for path in paths):
        raise UsageError(f"It must be a path or a list of paths, not {value!r:.60}.")
    return paths[0] if len(paths) == 1 else tuple(paths)


Paths = Annotated[str | tuple[str, ...], BeforeValidator(_paths)]


@dataclass(frozen=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class SourceConfig:
    """One source of a mixture. It supplies `weight / sum(weights)` of the sequences."""

    path: Paths
    weight: Positive = 1.0
    name: Text | None = None
    text_key: Text | None = None


class DataConfig(Section):
    # A new key defaults to None, so that stored configs and sweeps compare equal.
    main = "path"
    path: Paths | None = None
    sources: Annotated[tuple[SourceConfig, ...], Field(min_length=1)] | None = None
    eval_path: Paths | None = None
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] = "auto"
    token_dtype: Literal["uint8", "uint16", "uint32", "int64"] | None = None
    train_on: Literal["assistant", "last", "all"] | None = None
    text_key: Text = "text"
    prompt_key: Annotated[Patterns, Field(min_length=1)] | None = None
    answer_key: Text | None = None
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    exclude: Patterns = ()
    tokenizer: Text | None = None
    eos_id: Natural | None = None
    seq_len: Count = 64
    too_long: Literal["drop", "cut"] | None = None
    batch_size: Count = 48
    holdout: BelowOne = 0.05
    holdout_rows: Count = 480
    holdout_documents: bool | None = None
    isolate_documents: bool = True

    @property
    def named_keys(self) -> tuple[str, ...]:
        """Return the record keys that `prompt_key` and `answer_key` name."""
        return (*(self.prompt_key or ()), *([self.answer_key] if self.answer_key else ()))


def as_tuple(paths: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (paths,) if isinstance(paths, str) else paths or ()


def anchored(value: Any, folder: Path | None) -> Any:
    """Make each path or glob absolute, in the value of `path`, `eval_path` or `sources`.

    A relative path is looked up in `folder` first, and then in the current folder.
    """
    if isinstance(value, list | tuple):
        return [anchored(entry, folder) for entry in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": anchored(value["path"], folder)}
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        return value
    if "\0" in str(value):
        raise UsageError("A data path holds a NUL character, which no path can. Remove it.")
    path = os.path.expanduser(value)
    for start in (os.path.abspath(folder or ""), os.getcwd()):
        whole = os.path.abspath(os.path.join(start, path))
        if os.path.lexists(whole) or os.path.lexists(f"{whole}.idx"):
            return whole
        pattern = os.path.normpath(os.path.join(glob.escape(start), path))
        if any(glob.iglob(pattern, recursive=True)):
            return pattern
    if folder and re.fullmatch("[^/:@]+/[^/:@]+", path) and (folder / path).parent.is_dir():
        return os.path.abspath(folder / path)  # mistyped, and not to be taken for a hub name
    return path  # a hub name, or a mistake that `find_files` reports
