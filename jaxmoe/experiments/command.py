"""What to type to train with a layout that `plan` or `sweep` has chosen."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxmoe.experiments.config import Config, format_override, load_config
from jaxmoe.mesh import MeshShape

# The keys that have a flag of their own.
_FLAGS = ("mesh", "zero.stage", "init", "revision", "precision")


def train_command(file: Path | None, settings: Mapping[str, Any], cpu_devices: int | None) -> str:
    """The shell command that trains the config in `file`, changed by `settings`."""
    words = ["jaxmoe", "train", *([_as_argument(file)] if file else [])]
    flagged = [key for key in _FLAGS if settings.get(key) is not None]
    for key in flagged:
        words += [f"--{key.removesuffix('.stage')}", str(settings[key])]
    for key, value in settings.items():
        if key not in flagged:
            words += ["--set", format_override(key, value)]
    if cpu_devices:
        words += ["--cpu-devices", str(cpu_devices)]
    return " ".join(map(_quote, words))


def mesh_name(mesh: MeshShape) -> str:
    """The short form that `--mesh` reads: `2x4`, or `2x4,context=2`."""
    others = [f"{name}={size}" for name, size in mesh.named().items()][2:]
    return ",".join([f"{mesh.data}x{mesh.expert}", *others])


def settings_of(config: Config) -> dict[str, Any]:
    """The settings that make `config` without a file."""
    defaults = load_config(None, {"init": config.init}).flat() | {"init": None}
    return {key: value for key, value in config.flat().items() if value != defaults.get(key)}


def _as_argument(path: Path) -> str:
    """A name that starts with a dash would be read as a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _quote(word: str) -> str:
    """For a shell. Control codes are spelled out, in a form that it reads back."""
    if word.isprintable():
        return shlex.quote(word)
    plain = (
        chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\{b:03o}" for b in os.fsencode(word)
    )
    return f"$'{''.join(plain)}'"
