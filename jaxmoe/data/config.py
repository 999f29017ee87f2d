"""The `[data]` table of a config file. docs/config.md describes each key."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator

from jaxmoe.errors import UsageError
from jaxmoe.utils.schema import BelowOne, Count, Natural, Patterns, Section, Text


def _text_encoding(name: str) -> str:
    try:
        b"\n".decode(name, "ignore")
    except (LookupError, UnicodeError):
        raise UsageError(f'{name!r:.60} is no text encoding. Name one such as "cp1252".') from None
    return codecs.lookup(name).name


class DataConfig(Section):
    main = "path"
    path: Text | None = None
    eval_path: Text | None = None
    format: Literal["auto", "text", "jsonl"] = "auto"
    text_key: Text = "text"
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    exclude: Patterns = ()
    tokenizer: Text | None = None
    eos_id: Natural | None = None
    seq_len: Count = 64
    batch_size: Count = 48
    holdout: BelowOne = 0.05
    holdout_rows: Count = 480
    isolate_documents: bool = True
