"""Which files a path, a glob or a data set's folder stands for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from jaxmoe.data.readers import named_format, plain_name
from jaxmoe.data.text import read_chunks
from jaxmoe.errors import UsageError, either
from jaxmoe.utils.files import is_run

MAX_DEPTH = 256  # folders within folders

_SPLITS = {"train": "train(ing)?", "validation": "validation|valid|val|dev|eval", "test": "test"}
# What comes with a data set and is not its data.
_PAPERS = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([-_]\w+)?(\.(md|txt|rst|cff|bib))?"
    r"|.*\.(py|sh|ipynb|ya?ml|lock)"
    r"|(dataset_(info|infos|dict)|state)\.json|cache-\w+\.arrow|meta\.pkl"
)


@dataclass(frozen=True)
class Files:
    """The files to train on, those of a data set's other splits, and what was passed over."""

    train: list[Path]
    validation: list[Path]
    test: list[Path]
    passed: list[Path]


def find_files(
    paths: Sequence[str], exclude: Sequence[str], held_out: Sequence[str] = (), splits: bool = True
) -> Files:
    """The files of `paths`, each once, and those of a folder or a glob in the order of their names.

    `held_out` is passed over where it lies in a folder or matches a glob. Without `splits`, a
    data set's folder is read like any other.
    """
    held = {os.path.realpath(match) for path in held_out for match in matches_of(path)}
    found = Files([], [], [], [])
    for given in paths:
        if not (matches := matches_of(given)):
            raise UsageError(f"The data {given} does not exist. Give a file, a folder or a glob.")
        for path in matches:
            unwanted = os.path.realpath(path) in held or _excluded([path.name], exclude)
            if not os.path.exists(given) and unwanted:
                found.passed.append(path)
                continue
            files = list(_walk(path, exclude, held, found.passed))
            by_split = _by_split(path, files) if splits and path.is_dir() else {"train": files}
            for split in _SPLITS:
                getattr(found, split).extend(by_split.get(split, []))
            used = {file for split in _SPLITS for file in by_split.get(split, [])}
            found.passed.extend(file for file in files if file not in used)
    if not found.train:
        raise UsageError(f"{', '.join(paths)} holds no data to train on. Put data files in it.")
    return Files(_once(found.train), _once(found.validation), _once(found.test), found.passed)


def _once(files: list[Path]) -> list[Path]:
    """Megatron's pair of files goes by its `.bin`."""
    pairs = (f.with_suffix(".bin") if f.suffix == ".idx" else f for f in files)
    return list(dict.fromkeys(p if p.exists() else f for p, f in zip(pairs, files, strict=True)))


def matches_of(path: str) -> list[Path]:
    """A name is taken literally first, as it may hold brackets. Megatron's may lack its suffix."""
    if os.path.exists(path):
        return [Path(path)]
    if os.path.exists(f"{path}.idx"):
        return [Path(f"{path}.idx")]
    return sorted(map(Path, glob.glob(path, recursive=True)), key=lambda p: (str(p).lower(), p))


def _excluded(names: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for name in names for pattern in patterns)


def _walk(top: Path, exclude: Sequence[str], held: set[str], passed: list[Path]) -> Iterator[Path]:
    visited = set()

    def visit(entry: Path) -> Iterator[Path]:
        if entry.is_file():
            yield entry
        elif not entry.is_dir():
            raise UsageError(
                f"{entry} is a pipe, a device or a broken link, but data is read more than once. "
                "Save it to a file."
            )
        elif entry.resolve() in visited:
            passed.append(entry)
        elif len(entry.parts) - len(top.parts) > MAX_DEPTH:
            raise UsageError(f"{top} has folders more than {MAX_DEPTH} deep. Move its files up.")
        else:
            visited.add(entry.resolve())
            for child in sorted(entry.iterdir(), key=lambda p: (p.name.lower(), p.name)):
                unwanted = _excluded([child.name, child.relative_to(top).as_posix()], exclude)
                unwanted |= bool(held) and os.path.realpath(child) in held
                if unwanted or child.name.startswith(".") or is_run(child):
                    passed.append(child)
                else:
                    yield from visit(child)

    return visit(top)


def _by_split(folder: Path, files: list[Path]) -> dict[str | None, list[Path]]:
    """A data set's files, by its card or else their names. Other folders are all for training."""
    data = [file for file in files if not _PAPERS.fullmatch(file.name.lower())]
    names = {file: file.relative_to(folder).as_posix() for file in data}
    carded: dict[str | None, list[Path]] = {}
    for split, pattern in _card_patterns(folder / "README.md"):
        chosen = [file for file in data if fnmatch(names[file], pattern.removeprefix("./"))]
        carded.setdefault(_split_of(split), []).extend(chosen)
    if carded.get("train"):
        return carded
    named: dict[str | None, list[Path]] = {}
    for file in data:
        # Source code has a train.c and a test folder too.
        is_data = named_format(file) or plain_name(file).suffix in (".txt", ".raw", ".jl", ".idx")
        named.setdefault(_split_of(names[file]) if is_data else None, []).append(file)
    if "train" in named and named.keys() & {"validation", "test"}:
        return named
    return {"train": data if any(map(named_format, data)) else files}


def _split_of(name: str) -> str | None:
    """The split that the first part of a path to name one names."""
    for part in name.lower().split("/"):
        for split, words in _SPLITS.items():
            if re.search(f"(?<![a-z])({words})(?![a-z])", part):
                return split
    return None


def _card_patterns(card: Path) -> list[tuple[str, str]]:
    """Each split and pattern of files in the default subset of a Hugging Face data set's card."""

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    try:
        start = "".join(chunk for chunk, _ in zip(read_chunks(card), range(64), strict=False))
        header = re.match(r"---\n(.*?)\n---", start, re.DOTALL)
        subsets = yaml.safe_load(header[1] if header else "")["configs"]
        names = [str(subset["config_name"])[:40] for subset in subsets]
        defaults = [s for s in subsets if s.get("default") or s["config_name"] == "default"]
        entries = listed((defaults or subsets)[0]["data_files"])
        tables = [e if isinstance(e, dict) else {"split": "train", "path": e} for e in entries]
        pairs = [(table["split"], path) for table in tables for path in listed(table["path"])]
    except (OSError, UsageError, yaml.YAMLError, LookupError, TypeError, ValueError):
        return []  # a README that lists no files
    if len(subsets) > 1 and not defaults:
        raise UsageError(
            f"{card} lists {len(names)} subsets and no default. Give the folder or the files of "
            f"one, such as {either(names[:5])}."
        )
    return [pair for pair in pairs if all(isinstance(part, str) for part in pair)]
