"""Expanding paths, globs, data set folders and hub names into the files of each split."""

import difflib
import glob
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from jaxmoe.data.config import DATA_VERSION
from jaxmoe.data.hub import PREFIX, data_name, hub_data, hub_splits
from jaxmoe.data.legacy_splits import legacy_folder_splits
from jaxmoe.data.splits import (
    TEST,
    TRAIN,
    VALIDATION,
    Splits,
    folder_splits,
    named_splits,
    splits_in,
)
from jaxmoe.errors import UsageError
from jaxmoe.utils.files import is_run

MAX_DEPTH = 256  # of nested folders


@dataclass(frozen=True)
class Files:
    """The files of each split, and those that were skipped."""

    train: list[Path]
    validation: list[Path]
    test: list[Path]
    skipped: list[Path]


def find_files(
    paths: Sequence[str],
    exclude: Sequence[str],
    held_out: Sequence[str] = (),
    version: int = DATA_VERSION,
    evaluating: bool = False,
    fetch: Collection[str] = (),
) -> Files:
    """List the files of `paths` by split, without repeats. Folders and globs are sorted by name.

    Files in `held_out` are skipped where a folder or a glob includes them. A file that `paths`
    names directly is always read. With `evaluating`, so is one that a glob matches. Of data on
    the hub, the splits in `fetch` are downloaded. With none, only the cache is read.
    """
    held = {os.path.realpath(match) for path in held_out for match in matches_of(path)}
    named = {os.path.realpath(path) for path in paths if os.path.isfile(path)}
    skipped: list[Path] = []

    def splits_of(path: Path) -> Splits:
        files = list(_walk(path, exclude, held, skipped))
        if version == 1 or not path.is_dir():
            return {TRAIN: files}
        if version == 2:
            splits = legacy_folder_splits(path, files)
        else:
            files = [file for file in files if not named or os.path.realpath(file) not in named]
            splits = folder_splits(path, files, evaluating)
        used = {file for split in (TRAIN, VALIDATION, TEST) for file in splits.get(split, [])}
        skipped.extend(file for file in files if file not in used)
        return splits

    def is_excluded(name: str) -> bool:
        folders = map(str, Path(name).parents[:-1])
        return _excluded([name, *Path(name).parts, *folders], exclude)

    found: Splits = {TRAIN: [], VALIDATION: [], TEST: []}
    for given in paths:
        if not (matches := matches_of(given)):
            if not (remote := hub_data(given)):
                raise _not_found(given)
            splits, unused = hub_splits(remote, is_excluded, evaluating, fetch)
            found = {split: files + splits.get(split, []) for split, files in found.items()}
            skipped.extend(unused)
            continue
        is_glob, parts = not os.path.exists(given), []
        for path in matches:
            if is_glob and (os.path.realpath(path) in held or _excluded([path.name], exclude)):
                skipped.append(path)
            else:
                parts.append(splits_of(path))
        splits = {split: [f for part in parts for f in part.get(split, [])] for split in found}
        if is_glob and version > 2 and not evaluating:
            _hold_out_matches(given, splits, named)
        for split, files in splits.items():
            found[split] += files
    others = found[VALIDATION] + found[TEST]
    if not found[TRAIN] and not (evaluating and others):
        fix = "Put data files in it."
        if others:
            fix = f"{others[0]} is a held-out split. To train on it, name the file with --data."
        raise UsageError(f"{data_name(paths)} holds no data to train on. {fix}")
    return Files(_unique(found[TRAIN]), _unique(found[VALIDATION]), _unique(found[TEST]), skipped)


def _not_found(given: str) -> UsageError:
    """Build the error for a missing path, with the likeliest correction."""
    fix = "Give a file, a folder, a glob, or a data set's hub name as OWNER/NAME."
    path = Path(given)
    with suppress(OSError):
        for close in difflib.get_close_matches(path.name, os.listdir(path.parent), 1):
            fix = f"Did you mean {path.with_name(close)}?"
    if page := re.match(r"(?:https?|hf)://(?:[^/]+/)?datasets/([^/]+/[^/?#]+)", given):
        fix = f"Give the data set's name, {page[1]}, or some of its files, as {page[1]}:FILES."
    elif hub_data(f"{PREFIX}{given}") and not path.suffix:
        fix += f" For the hub's data set of that name, give {PREFIX}{given}."
    return UsageError(f"The data {given} does not exist. {fix}")


def _hold_out_matches(pattern: str, splits: Splits, named: set[str]) -> None:
    """Move a glob's matches that are named like validation or test files into those splits."""
    parts = Path(pattern).parts
    fixed = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), parts)))
    if fixed == len(parts) or splits_in("/".join(parts[fixed:])):
        return  # the pattern asks for a split itself
    files = [file for file in splits[TRAIN] if os.path.realpath(file) not in named]
    by_name = named_splits(Path(*parts[:fixed]), files)
    held = {*by_name[VALIDATION], *by_name[TEST]}
    splits[TRAIN] = [file for file in splits[TRAIN] if file not in held]
    for split in (VALIDATION, TEST):
        splits[split] += by_name[split]


def _unique(files: list[Path]) -> list[Path]:
    """Drop repeats. Megatron's `.bin` and `.idx` count as one file, the `.bin`."""
    pairs = (f.with_suffix(".bin") if f.suffix == ".idx" else f for f in files)
    return list(dict.fromkeys(p if p.exists() else f for p, f in zip(pairs, files, strict=True)))


def matches_of(path: str) -> list[Path]:
    """Expand a path or a glob. A Megatron path may lack its suffix."""
    if os.path.exists(path):  # tried before the glob, as a name may contain brackets
        return [Path(path)]
    if os.path.exists(f"{path}.idx"):
        return [Path(f"{path}.idx")]
    return sorted(map(Path, glob.glob(path, recursive=True)), key=lambda p: (str(p).lower(), p))


def _excluded(names: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for name in names for pattern in patterns)


def _walk(top: Path, exclude: Sequence[str], held: set[str], skipped: list[Path]) -> Iterator[Path]:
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
            skipped.append(entry)
        elif len(entry.parts) - len(top.parts) > MAX_DEPTH:
            raise UsageError(f"{top} has folders more than {MAX_DEPTH} deep. Move its files up.")
        else:
            visited.add(entry.resolve())
            for child in sorted(entry.iterdir(), key=lambda p: (p.name.lower(), p.name)):
                unwanted = _excluded([child.name, child.relative_to(top).as_posix()], exclude)
                unwanted |= bool(held) and os.path.realpath(child) in held
                if unwanted or child.name.startswith(".") or is_run(child):
                    skipped.append(child)
                else:
                    yield from visit(child)

    return visit(top)
