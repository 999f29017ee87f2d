"""The command lines that jaxmoe prints for its user to paste."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxmoe.experiments.config import Config, format_override, load_config
from jaxmoe.mesh import MeshShape

# The config keys that have a flag, and so need no `--set`.
_FLAGS = ("mesh", "zero.stage", "init", "revision", "precision")


def shell_command(*words: object) -> str:
    """Return `jaxmoe` with these words, quoted for the shell. A `Path` never reads as a flag."""
    spelled = (_as_argument(word) if isinstance(word, Path) else str(word) for word in words)
    return " ".join(["jaxmoe", *map(_quote, spelled)])


def train_command(
    file: Path | None, settings: Mapping[str, Any], cpu_devices: int | None, out: Path | None = None
) -> str:
    """Return the shell command that trains the config in `file`, overridden by `settings`."""
    words: list[object] = ["train", *([file] if file else [])]
    flagged = [key for key in _FLAGS if settings.get(key) is not None]
    for key in flagged:
        words += [f"--{key.removesuffix('.stage')}", str(settings[key])]
    if out:
        words += ["--out", out]
    for key, value in settings.items():
        if key not in flagged:
            words += ["--set", format_override(key, value)]
    if cpu_devices:
        words += ["--cpu-devices", str(cpu_devices)]
    return shell_command(*words)


def mesh_name(mesh: MeshShape) -> str:
    """Format a mesh as `--mesh` reads it: `2x4`, or `2x4,context=2`."""
    others = [f"{name}={size}" for name, size in mesh.named().items()][2:]
    return ",".join([f"{mesh.data}x{mesh.expert}", *others])


def settings_of(config: Config) -> dict[str, Any]:
    """Return the overrides that reproduce `config` from the defaults."""
    defaults = load_config(None, {"init": config.init}).flat() | {"init": None}
    return {key: value for key, value in config.flat().items() if value != defaults.get(key)}


def _as_argument(path: Path) -> str:
    """Prefix a path that starts with a dash, which would otherwise be read as a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _quote(word: str) -> str:
    """Quote a word for the shell. Control codes become `$'...'` escapes."""
    if word.isprintable():
        return shlex.quote(word)
    plain = (
        chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\{b:03o}" for b in os.fsencode(word)
    )
    return f"$'{''.join(plain)}'"
