"""A config as users type it: TOML text, `KEY=VALUE` overrides and relative paths."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxmoe.data.config import anchored
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config.objectives import ObjectiveConfig

# tomllib's time and memory grow with the square of a key's parts. Our keys have up to three.
MAX_KEY_PARTS, MAX_DOTS = 32, 1 << 16
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{MAX_KEY_PARTS}}}")
_OBJECTIVE_PATHS = [f"objective.{k}" for c in ObjectiveConfig.kinds().values() for k in c.paths]
_PATHS = ("init", "data.path", "data.eval_path", "data.tokenizer", *_OBJECTIVE_PATHS)


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML within the limits on dots and nesting. Raise `ValueError` for any fault."""
    if text.count(".") > MAX_DOTS:
        raise ValueError(f"it has more than {MAX_DOTS:,} dots")
    if _DEEP_KEY.search(text):
        raise ValueError(f"a dotted key has more than {MAX_KEY_PARTS} parts")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse_override(text: str) -> tuple[str, Any]:
    """Parse `router.k=1` as a key and a value. A value that is not valid TOML is a string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise UsageError(f"Cannot read {text!r}. Write KEY=VALUE, such as router.k=1.")
    if (key in _PATHS or key.endswith("revision")) and not value.startswith(('"', "'", '["', "['")):
        return key, value or None
    try:
        return key, parse_toml(f"value = {value}")["value"]
    except ValueError:
        return key, value or None


def format_override(key: str, value: Any) -> str:
    """Return the text that `parse_override` reads as this key and value."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    bare = f"{key}={'' if value is None else value}"
    exact = parse_override(bare) == (key, value)
    return bare if exact else f"{key}={_inline(value)}"


def _inline(value: Any) -> str:
    """Format a TOML value on one line. Apart from tables, that is the same as JSON."""
    if isinstance(value, Mapping):
        pairs = (f"{key} = {_inline(entry)}" for key, entry in value.items() if entry is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return json.dumps(value, ensure_ascii=False)


def locate(key: str, file: Path | None, text: str) -> str:
    """Return `file, line N: ` for a key, by searching the text, as tomllib keeps no positions."""
    table, key = "", f"{key}."
    for number, line in enumerate(re.sub(r"[ \t\"']", "", text).split("\n"), 1):
        if header := re.match(r"\[([\w.-]{1,100})\]", line):
            table = f"{header[1]}."
        elif "=" in line and key.startswith(f"{table}{line.partition('=')[0]}."):
            return f"{file}, line {number}: "
    return f"{file}: "


def anchor(key: str, value: Any, folder: Path | None) -> Any:
    """Make a path absolute, looking in the config's folder first and then in the current one."""
    if key in _PATHS and isinstance(value, str | os.PathLike) and "\0" in str(value):
        raise UsageError(f"{key} holds a NUL character, which no path can. Remove it.")
    if key in ("data.path", "data.eval_path", "data.sources"):
        return anchored(value, folder)
    if key in _OBJECTIVE_PATHS and isinstance(value, list | tuple):
        return [anchor(key, entry, folder) for entry in value]
    if key in _OBJECTIVE_PATHS and isinstance(value, str) and ".py:" in value:
        file, _, function = value.rpartition(":")
        return f"{anchor(key, file, folder)}:{function}"
    if key not in _PATHS or not isinstance(value, str | os.PathLike) or not os.fspath(value):
        return value
    if (key, value) == ("data.tokenizer", "bytes"):
        return value
    path = os.path.expanduser(value)
    for candidate in (os.path.join(folder or "", path), path):
        if os.path.lexists(candidate):
            return os.path.abspath(candidate)
    return path  # a hub name, or a mistake that is reported when it is read
