"""Data sets on the Hugging Face hub: their names, and choosing and downloading their files.

Files are chosen from the card and the list of names, so only those that are read are downloaded.
"""

import functools
import glob
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxmoe.data.formats import named_format, plain_name
from jaxmoe.data.splits import (
    METADATA_FILES,
    TEST,
    TRAIN,
    VALIDATION,
    AmbiguousSplits,
    ListedSplit,
    Splits,
    Subset,
    default_subset,
    listed_splits,
    matches_pattern,
    read_subsets,
    splits_in,
    subset_splits,
    with_held_out_twins,
)
from jaxmoe.errors import UsageError, either
from jaxmoe.models.hf.card import CARD, file_name
from jaxmoe.models.hf.hub import is_commit
from jaxmoe.models.hf.repository import NAME_PART, Repository
from jaxmoe.utils.progress import announce
from jaxmoe.utils.units import format_bytes

PREFIX = "hf://datasets/"  # marks a hub name that could be taken for a path
PARQUET_BRANCH = "refs/convert/parquet"  # where the hub keeps its own conversion of a data set
_LISTED = 40  # subsets, splits or files named in a message

_NAME = re.compile(f"({re.escape(PREFIX)})?({NAME_PART}/{NAME_PART})((?::[^:@]+){{0,2}})(?:@(.+))?")
_SLICE = re.compile(
    rf"((?:{re.escape(PREFIX)})?{NAME_PART}/{NAME_PART}:[^\[]+)\[[-\d_%]*:[-\d_%]*\]"
)
_CONVERTED = re.compile(r"([^/]+)/(?:partial-)?([^/]+?)(?:-part\d+)?/\d{4}\.parquet")
_TEXT_SUFFIXES = (".txt", ".text", ".raw", ".tokens", ".jl")


class HubData(NamedTuple):
    """A parsed `OWNER/NAME[:SUBSET][:SPLIT][@REVISION]`, or `OWNER/NAME:FILES[@REVISION]`."""

    name: str
    parts: tuple[str, ...] = ()
    revision: str | None = None

    def __str__(self) -> str:
        return ":".join((self.name, *self.parts)) + (f"@{self.revision}" if self.revision else "")

    @property
    def repository(self) -> Repository:
        return Repository(self.name, "dataset")

    def pinned(self) -> "HubData":
        """Resolve the revision to a commit, and download the card."""
        if self.is_known():
            return self
        # Every repository has the second, and the client complains if nothing matches.
        folder = self.repository.download(self.revision, [CARD, ".gitattributes"])
        return self._replace(revision=folder.name)

    def is_known(self) -> bool:
        """Tell whether the cache has this commit's list of files, and its card if it has one."""
        commit = self.revision or ""
        sizes = self.repository.saved_listing(commit) if is_commit(commit) else None
        card = self.repository.snapshot(commit) / CARD
        return sizes is not None and (CARD not in sizes or card.is_file())


def hub_data(path: str) -> HubData | None:
    """Parse a data set's hub name. Return None for a local path, even a mistyped one."""
    if (sliced := _SLICE.match(path)) and not os.path.exists(path):
        raise UsageError(
            f"{path} is a slice of a split, and slices are not supported. Give {sliced[1]}, and "
            "train on a part of it with --steps N or --set epochs=0.1. Or name some of its files, "
            "as in OWNER/NAME:data/train-00000*, or save the rows as a file."
        )
    if not (found := _NAME.fullmatch(path)) or os.path.exists(path):
        return None
    marked, name, parts, revision = found.groups()
    is_file = named_format(Path(name)) or plain_name(Path(name)).suffix in _TEXT_SUFFIXES
    if not (marked or parts or revision) and (is_file or os.path.exists(name.partition("/")[0])):
        return None
    return HubData(name, tuple(parts.split(":")[1:]), revision)


def data_name(paths: Sequence[str]) -> str:
    """Name data for messages, with any commit shortened."""
    return ", ".join(re.sub(r"(@[0-9a-f]{8})[0-9a-f]{32}$", r"\1", path) for path in paths)


def public_name(path: str) -> str:
    """Name data for a model card: a hub name in full, and a path without its folders."""
    return str(data) if (data := hub_data(path)) else file_name(path)


def hub_splits(
    data: HubData, is_excluded: Callable[[str], bool], evaluating: bool, fetch: Collection[str]
) -> tuple[Splits, list[Path]]:
    """Return a data set's files in the cache by split, and those that are skipped.

    The splits in `fetch` are downloaded. With none, the hub is not asked, and the cache must have
    the training split. With `evaluating`, only the split that is scored is returned.
    """
    repository = data.repository
    if not (fetch or data.is_known()):
        raise UsageError(repository.incomplete(data.revision))
    commit = str(data.pinned().revision)
    folder, listing = repository.snapshot(commit), repository.listing(commit)
    sizes = {folder / name: listing[name] for name in _data_names(data, listing)}
    files = [file for file in sizes if not is_excluded(file.relative_to(folder).as_posix())]
    splits, offered = _choose(data, folder, files, evaluating)
    if evaluating:
        scored = next((split for split in (VALIDATION, TEST) if splits.get(split)), TRAIN)
        splits = {scored: splits.get(scored, [])}
    needed = dict.fromkeys(file for split in fetch or [TRAIN] for file in splits.get(split, []))
    needed |= {index: None for f in needed if (index := f.with_suffix(".idx")) in sizes}
    if fetch and (missing := {file: sizes[file] for file in needed if not file.is_file()}):
        _download(data, commit, missing)
    if not all(file.is_file() for file in needed):
        raise UsageError(f"{repository.incomplete(commit)} Try again when the hub can be reached.")
    used = {*needed, *(file for files in splits.values() for file in files)}
    return splits, [file for file in offered if file not in used]


def _data_names(data: HubData, listing: Collection[str]) -> list[str]:
    """List a repository's data files in the order of a folder's. Refuse one that has none."""
    names = [name for name in listing if all(part and part[0] != "." for part in name.split("/"))]
    names.sort(key=lambda name: [(part.lower(), part) for part in name.split("/")])
    others = [name for name in names if not METADATA_FILES.fullmatch(Path(name).name.lower())]
    if found := [name for name in others if _kind(Path(name))]:
        return found
    if script := next((name for name in names if re.fullmatch(r"[^/]+\.py", name)), None):
        raise UsageError(
            f"{data.name} has a loading script, {script}, in place of data files, and jaxmoe runs "
            "no data set's code. If the hub has converted it, give "
            f"{data._replace(revision=PARQUET_BRANCH)}. Otherwise save it as files, and give those."
        )
    has = f", only {_some(others, 3)}" if others else ""
    raise UsageError(f"{data.name} has no text, JSON, CSV, Parquet, Arrow or token files{has}.")


def _kind(file: Path) -> str | None:
    """Return the format that a name implies. Megatron's index counts with its `.bin`."""
    suffix = plain_name(file).suffix
    other = "bin" if suffix == ".idx" else "text" if suffix in _TEXT_SUFFIXES else None
    return named_format(file) or other


def _choose(
    data: HubData, folder: Path, files: list[Path], evaluating: bool
) -> tuple[Splits, list[Path]]:
    """Sort the files that `data` names into splits. Also return all of its subset's files."""
    names = {file: file.relative_to(folder).as_posix() for file in files}
    subsets = read_subsets(folder / CARD) or _converted_subsets(names.values())
    by_name, parts = {subset.config_name: subset for subset in subsets}, list(data.parts)
    subset = by_name[parts.pop(0)] if parts and parts[0] in by_name else default_subset(subsets)
    whole = data._replace(parts=data.parts[: len(data.parts) - len(parts)])
    listed = listed_splits(folder, files, subset) if subset else {}
    name_one = functools.partial(_name_one, wanted=(VALIDATION, TEST) if evaluating else (TRAIN,))

    if len(data.parts) == len(parts) == 1 and parts[0] not in listed:
        patterns = parts[0], f"{parts[0]}/**"
        if chosen := [f for f in files if any(matches_pattern(names[f], p) for p in patterns)]:
            if len(chosen) == 1 or splits_in(parts[0]):
                return {TRAIN: chosen}, chosen
            subset, files, parts, listed = Subset(), chosen, [], {}
    if subset is None or len(parts) > 1:
        asked = f"no subset {parts[0]!r:.60}" if parts else f"{len(subsets)} subsets and no default"
        raise name_one(data._replace(parts=()), asked, "subsets", [*by_name] or ["default"])
    if subset.data_files and not any(listed.values()):
        raise UsageError(
            f"No data file of {data.name} matches its card's subset {subset.config_name!r:.60}."
        )
    inside = [file for file in files if file.is_relative_to(folder / (subset.data_dir or ""))]
    offered = [file for each in listed.values() for file in each] or inside
    files = offered if listed else _of_main_format(inside)
    try:
        splits = {} if parts and listed else subset_splits(folder, files, subset, evaluating)
    except AmbiguousSplits:
        if len(listed) > 1:
            raise name_one(whole, "several splits that could be meant", "splits", listed) from None
        shown = [names[file] for file in files]
        fault = "names that do not show which files are held out"
        raise name_one(data._replace(parts=()), fault, "files", shown) from None
    listed = {name: files for name, files in (listed or splits).items() if files}
    if not parts and listed and not (evaluating or splits[TRAIN]):
        raise name_one(whole, "only held-out data", "splits", listed)
    if not parts:
        return splits, offered
    if parts[0] not in listed:
        fault = f"no split {parts[0]!r:.60}"
        if len(by_name) > 1 and not whole.parts:
            fault += f", and its subsets are {_some([*by_name])}"
        raise name_one(whole, fault, "splits", listed)
    if evaluating:
        return {TRAIN: listed[parts[0]]}, offered
    return with_held_out_twins(folder, listed, parts[0]), offered


def _converted_subsets(names: Collection[str]) -> list[Subset]:
    """Find the subsets of the hub's conversion, which has `SUBSET/SPLIT/0000.parquet`."""
    found: dict[str, list[ListedSplit]] = defaultdict(list)
    for name in names:
        if not (shard := _CONVERTED.fullmatch(name)):
            return []
        found[shard[1]].append(ListedSplit(split=shard[2], path=glob.escape(name)))
    return [Subset(config_name=name, data_files=splits) for name, splits in found.items()]


def _of_main_format(files: list[Path]) -> list[Path]:
    """Keep the commonest format, as `datasets` does, since others often hold the same records."""
    counts = Counter(map(_kind, files))
    main = max(
        counts, key=lambda kind: (counts[kind], kind == "parquet", kind != "text"), default=""
    )
    return [file for file in files if _kind(file) == main]


def _name_one(
    data: HubData, fault: str, kind: str, choices: Collection[str], wanted: Sequence[str]
) -> UsageError:
    """Build an error that lists subsets, splits or files, and shows how to name a `wanted` one."""
    suited = [name for split in wanted for name in choices if splits_in(name) == {split}]
    example = data._replace(parts=(*data.parts, [*suited, *choices, "NAME"][0]), revision=None)
    if data.revision == PARQUET_BRANCH:
        example = example._replace(revision=data.revision)
    return UsageError(
        f"{data._replace(revision=None)} has {fault}. Name one of its {kind}, as in {example}: "
        f"{_some(choices)}."
    )


def _some(names: Collection[str], most: int = _LISTED) -> str:
    more = [f"{len(names) - most:,} more"] * (len(names) > most)
    return either([*(name[:80] for name in list(names)[:most]), *more] or ["none"])


def _download(data: HubData, commit: str, sizes: Mapping[Path, int]) -> None:
    """Say how large the files are, and download them if they fit on the cache's disk."""
    repository, total = data.repository, sum(sizes.values())
    folder, cache = repository.snapshot(commit), repository.cache
    files = f"{len(sizes):,} file{'s' * (len(sizes) > 1)}"
    names = [file.relative_to(folder).as_posix() for file in sizes]
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    if total > free:
        raise UsageError(
            f"{data._replace(revision=None)} needs {format_bytes(total)} for {files}, but the disk "
            f"of {cache.parent} has {format_bytes(free)} free. Set HF_HUB_CACHE to a folder on a "
            f"larger disk, or name a subset or some files, as in {data.name}:{names[0]}."
        )
    shown = data_name([str(data._replace(revision=commit))])
    announce(f"Downloading {files} of {shown}, {format_bytes(total)}, to {cache.parent}")
    repository.download(commit, [*map(glob.escape, names)], progress=True, size=total)
