"""Detecting a file's format, and the record keys that every format shares."""

import glob
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxmoe.data.chat.conversation import CHAT_KEYS
from jaxmoe.data.config import DataConfig
from jaxmoe.data.documents import PIECE
from jaxmoe.data.text import BinaryFile, first_bytes, read_chunks
from jaxmoe.errors import UsageError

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
        raise BinaryFile(
            f"{path} is not text, JSON, CSV, Parquet, Arrow or a token file. Convert it to one of "
            "those."
        )
    if first_bytes(path, 5) == b"PAR1\x15":
        return "parquet"
    start = next(trimmed(read_chunks(path, config.encoding)), "")
    if suffix == ".jl" and start.startswith("{"):  # or else it is Julia
        return "jsonl"
    keys = "|".join(map(re.escape, (config.text_key, *DATA_KEYS)))
    if re.match(rf'(\[\s*)?\{{\s*("[^\n]*)?"({keys})"\s*:', start):
        raise UsageError(
            f"{path}, line 1: this looks like JSON Lines or JSON, but the file's extension does "
            'not say so. Rename it, or set data.format to "json" or "text".'
        )
    return "text"


def formats_of(
    files: Sequence[Path], config: DataConfig, verbatim: bool, others: Sequence[Path] = ()
) -> dict[Path, str]:
    """Detect each file's format. One refusal covers all binary files, those of `others` too."""
    try:
        return {file: format_of(file, config, verbatim) for file in files}
    except BinaryFile as error:
        binary = [file for file in (*files, *others) if _is_binary(file, config, verbatim)]
        if {*files} <= {*binary}:
            raise
        readable = {file.suffix for file in {*files, *others} - {*binary}} | {""}
        names = (glob.escape(f.name) if f.suffix in readable else f"*{f.suffix}" for f in binary)
        patterns = json.dumps([*dict.fromkeys([*config.exclude, *names])], ensure_ascii=False)
        flag = f"--set {shlex.quote(f'data.exclude={patterns}')}"
        raise UsageError(f"{error} To leave out every binary file, use {flag}") from None


def _is_binary(path: Path, config: DataConfig, verbatim: bool) -> bool:
    with suppress(UsageError):  # another fault is reported once the binary files are gone
        try:
            format_of(path, config, verbatim)
        except BinaryFile:
            return True
    return False


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UsageError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def trimmed(chunks: Iterable[str]) -> Iterator[str]:
    """Strip leading blank lines and trailing white space, which editors add and remove freely."""
    held, started = "", False
    for chunk in chunks:
        text = held + chunk
        body = text.rstrip() if len(text) < 16 * PIECE else text  # bounds the memory held
        held = text[len(body) :]
        if body:
            yield body if started else re.sub(r"\A\s*\n", "", body)
            started = True
