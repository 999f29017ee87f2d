"""Sorting a data set's files into train, validation and test, by its card or by their names."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pydantic
import yaml

from jaxmoe.data.formats import SPLIT_KEY, Entry, named_format, plain_name
from jaxmoe.data.text import read_chunks
from jaxmoe.errors import UsageError, either

SPLITS = TRAIN, VALIDATION, TEST = "train", "validation", "test"
COLLECTION_SIZE = 8  # with this many distinct names, a folder's file names are taken as titles

_WORDS = {
    TRAIN: "train(?:ing)?",
    VALIDATION: "validation|valid|val|dev|eval(?:uation)?|h[eo]ld[-_ ]?out",
    TEST: "test(?:ing)?",
}
_ANY_WORD = "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items())
_SPLIT_WORD = re.compile(f"(?<![a-z])(?:{_ANY_WORD})(?:[-_ ]?(?:set|data|split))?(?![a-z])")
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")  # as the hub names a split's files
_DATA_SUFFIXES = (".txt", ".text", ".raw", ".tokens", ".md", "", ".jl", ".idx")
# Files that ship with a data set but are not data.
METADATA_FILES = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([-_]\w+)?(\.(md|txt|rst|cff|bib))?"
    r"|.*\.(py|sh|ipynb|ya?ml|lock)"
    r"|(dataset_(info|infos|dict)|state)\.json|cache-\w+\.arrow|meta\.pkl"
)

Splits = dict[str, list[Path]]


class AmbiguousSplits(UsageError):
    """The files' names or the card do not say which split is meant."""


class ListedSplit(pydantic.BaseModel, coerce_numbers_to_str=True):
    """An entry of a subset's `data_files`."""

    split: str
    path: str | list[str]


class Subset(pydantic.BaseModel, coerce_numbers_to_str=True):
    """An entry of `configs` in a Hugging Face data set's card."""

    config_name: str = "default"
    default: bool = False
    data_dir: str | None = None
    data_files: str | list[str] | list[ListedSplit] | None = None


def folder_splits(folder: Path, files: list[Path], evaluating: bool) -> Splits:
    """Sort a folder's files into splits. Files that are not data are left out."""
    subsets = read_subsets(card := folder / "README.md")
    if (subset := default_subset(subsets)) is None:
        raise UsageError(
            f"{card} lists {len(subsets)} subsets and no default. Give the folder or the files of "
            f"one, such as {either([subset.config_name[:40] for subset in subsets[:5]])}."
        )
    return subset_splits(folder, files, subset, evaluating)


def subset_splits(folder: Path, files: list[Path], subset: Subset, evaluating: bool) -> Splits:
    """Sort the files of one subset of a folder into splits."""
    listed, folder = listed_splits(folder, files, subset), folder / (subset.data_dir or "")
    if listed:
        return _choose(folder, listed, evaluating)
    files = [file for file in files if file.is_relative_to(folder)]
    data = [file for file in files if not METADATA_FILES.fullmatch(file.name.lower())]
    named = named_splits(folder, files)
    held = {*named[VALIDATION], *named[TEST]}
    if not (named[TRAIN] and held):
        rest = data if any(map(named_format, data)) else files
        return named | {TRAIN: [file for file in rest if file not in held]}
    unnamed = {*_data_files(folder, data)} - held - {*named[TRAIN]}
    if len(unnamed) > len(held) + len(named[TRAIN]):
        doubt = f"names a split, but {len(unnamed):,} other files do not"
        raise _ambiguous(folder, named[TRAIN][0], doubt)
    return named


def named_splits(folder: Path, files: list[Path]) -> Splits:
    """Find the files whose paths within `folder` name a split, as `test/a.txt` does."""
    data = _data_files(folder, files)
    unnamed = {_base_name(stem) for stem in map(_stem, files) if not splits_in(stem)}
    trained = {_base_name(stem) for stem in map(_stem, data) if splits_in(stem) == {TRAIN}}
    held = {_base_name(stem) for stem in map(_stem, data) if splits_in(stem) - {TRAIN}}
    collection = len(unnamed) >= COLLECTION_SIZE

    def split_of(file: Path) -> set[str]:
        stem = _stem(file)
        parents = [part.lower() for part in file.relative_to(folder).parent.parts]
        parents = [part for part in parents if len(splits_in(part)) == 1]  # not train_test_split
        # A part that is only a split's name, such as "test-00", outranks one that holds the word.
        if plain := [part for part in (*parents, stem) if _is_split_name(part)]:
            return splits_in("/".join(plain))
        name = stem if splits_in(stem) else "/".join(parents)
        found, spaced = splits_in(name), " " in name
        if not found or (_base_name(name) in trained and _base_name(name) in held):
            return found
        if named_format(file) or plain_name(file).suffix in (".jl", ".idx"):
            return set() if spaced and collection and file.suffix == ".json" else found
        # A text's name may be a title, such as "Turing test".
        if found == {TRAIN}:
            return set() if spaced or collection else found
        has_twin = _base_name(name) in unnamed  # as "book_test" has in "book"
        if has_twin and not (spaced or collection):
            return found
        if (spaced and collection) or (not has_twin and (spaced or (collection and name == stem))):
            return set()
        raise _ambiguous(folder, file, "may be a document, or a held-out split")

    named: Splits = {split: [] for split in _WORDS}
    for file in data:
        if TRAIN in (found := split_of(file)) and len(found) > 1:
            raise _ambiguous(folder, file, f"names the splits {' and '.join(sorted(found))}")
        if found:
            named[min(found)].append(file)
    return named


def splits_in(name: str) -> set[str]:
    """Return the splits that the words in `name` refer to."""
    return {str(word.lastgroup) for word in _SPLIT_WORD.finditer(name.lower())}


def of_one_split(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the entries, and raise if their `split` keys mix training and held-out records."""
    first: dict[bool, str] = {}
    for where, record in entries:
        keys = record.items() if isinstance(record, dict) else ()
        value = next((value for key, value in keys if key.lower() == SPLIT_KEY), None)
        if isinstance(value, str) and (splits := splits_in(value[:100])):
            first.setdefault(splits == {TRAIN}, f"{where} has the split {value!r:.40}")
        if len(first) > 1:
            raise UsageError(
                f"{first[False]}, but {first[True]}. Save each split as a file of its own, such "
                "as train.jsonl and test.jsonl, and give their folder."
            )
        yield where, record


def _is_split_name(name: str) -> bool:
    return bool(splits_in(name)) and not _base_name(name)


def _data_files(folder: Path, files: list[Path]) -> list[Path]:
    """Keep data files and drop source code, which may also have a train.c and a test folder.

    Files of an unknown format count as data if two splits have them, as with train.de and test.de.
    """
    files = [file for file in files if not METADATA_FILES.fullmatch(file.name.lower())]
    kinds = {file: (plain_name(file).suffix, len(file.parts)) for file in files}
    splits: dict[tuple[str, int], set[str]] = defaultdict(set)
    for file, kind in kinds.items():
        if _is_split_name(top := _stem(Path(file.relative_to(folder).parts[0]))):
            splits[kind] |= splits_in(top)
    return [
        file
        for file, kind in kinds.items()
        if named_format(file) or kind[0] in _DATA_SUFFIXES or len(splits[kind]) > 1
    ]


def _stem(file: Path) -> str:
    return plain_name(file).stem.partition(".jsonl")[0]


def _base_name(name: str) -> str:
    """Reduce a name to its letters, without the split's name and the shard's number."""
    return re.sub(r"\d+-of-\d+.*|[\W\d_]", "", _SPLIT_WORD.sub("", name))


def _ambiguous(folder: Path, file: Path, doubt: str) -> UsageError:
    return AmbiguousSplits(
        f"It is not clear which files of {folder} are held out: {file.relative_to(folder)} "
        f"{doubt}. To train on that file, name it with one more --data. Otherwise rename it, give "
        "it as data.eval_path, or leave it out with data.exclude."
    )


def listed_splits(folder: Path, files: list[Path], subset: Subset) -> Splits:
    """Group files by the splits in the card, or else by those in the hub's shard names."""
    folder = folder / (subset.data_dir or "")
    names = {
        file: file.relative_to(folder).as_posix()
        for file in files
        if file.is_relative_to(folder) and not METADATA_FILES.fullmatch(file.name.lower())
    }
    listed: Splits = defaultdict(list)
    entries = subset.data_files or []
    for entry in [entries] if isinstance(entries, str) else entries:
        split, paths = (TRAIN, entry) if isinstance(entry, str) else (entry.split, entry.path)
        for pattern in [paths] if isinstance(paths, str) else paths:
            listed[split] += [file for file in names if matches_pattern(names[file], pattern)]
    if any(listed.values()):
        return listed
    shards: Splits = defaultdict(list)
    for file, name in names.items():
        if shard := _SHARD.fullmatch(name):
            shards[shard[1]].append(file)
    return shards if len(shards) > 1 and splits_in(" ".join(shards)) else {}


def with_held_out_twins(folder: Path, listed: Splits, split: str) -> Splits:
    """Train on one listed split, and hold out its counterparts, as `test_sft` for `train_sft`."""
    held = {name for name in listed if splits_in(name) and TRAIN not in splits_in(name)}
    if split in held:
        return {TRAIN: listed[split]}
    twins = [
        name for name in listed if name in held and _base_name(name) in ("", _base_name(split))
    ]
    return _choose(folder, {name: listed[name] for name in (split, *twins)}, evaluating=False)


def _choose(folder: Path, listed: Splits, evaluating: bool) -> Splits:
    """Map the listed splits to train, validation and test. Refuse to guess among several."""

    def called(*splits: str) -> list[str]:
        return [name for name in listed if min(splits_in(name), default="") in splits]

    def pattern(name: str) -> str:
        return re.sub(r"-\d{5}-of-.*", "-*", str(next(iter(listed[name]), "")))

    found = {s: [file for name in called(s) for file in listed[name]] for s in (VALIDATION, TEST)}
    held = {*found[VALIDATION], *found[TEST]}
    candidates = [TRAIN] if TRAIN in listed else called(TRAIN) or called("")
    validation, test = ([name for name in called(s) if listed[name]] for s in (VALIDATION, TEST))
    # Beside a single training split, they are parts of one held-out set.
    if evaluating and len(candidates) != 1 and len(scored := validation or test) > 1:
        raise AmbiguousSplits(
            f"{folder} has several splits to evaluate on: {either(scored[:8])}. In place of the "
            f'folder, give the files of one, such as "{pattern(scored[0])}".'
        )
    if len(candidates) > 1 and not (evaluating and held):
        first = candidates[0]
        twins = [name for name in validation + test if _base_name(name) == _base_name(first)]
        held_out = f' --set data.eval_path="{pattern(twins[0])}"' if twins else ""
        raise AmbiguousSplits(
            f"{folder} has several splits to {'evaluate' if evaluating else 'train'} on: "
            f'{either(candidates[:8])}. Give the files of one, as in --data "{pattern(first)}"'
            f"{held_out}."
        )
    train = [file for name in candidates for file in listed[name] if file not in held]
    # A pattern such as *.jsonl also matches test.jsonl.
    named = named_splits(Path(os.path.commonpath(train)), train) if len({*train}) > 1 else {}
    for split in found:
        found[split] += named.get(split, [])
        held.update(found[split])
    return found | {TRAIN: [file for file in train if file not in held]}


def matches_pattern(name: str, pattern: str) -> bool:
    """Match a path as `datasets` does: `*` stays within a folder, and `**` crosses folders."""
    parts, reached = name.split("/"), {0}
    for piece in posixpath.normpath(pattern).split("/"):
        if piece == "**" and reached:
            reached = {*range(min(reached), len(parts) + 1)}
        else:
            reached = {i + 1 for i in reached if i < len(parts) and fnmatchcase(parts[i], piece)}
    return len(parts) in reached


def card_header(card: Path) -> str:
    """Read the YAML at the top of a README, if there is any."""
    try:
        start = "".join(chunk for chunk, _ in zip(read_chunks(card), range(64), strict=False))
    except (OSError, UsageError):
        return ""
    header = re.match(r"---\n(.*?)\n---", start, re.DOTALL)
    return header[1] if header else ""


def read_subsets(card: Path) -> list[Subset]:
    """Read the subsets that a data set's card lists, if any."""
    if not re.search("^configs:", header := card_header(card), re.MULTILINE):
        return []
    try:
        entries: Any = yaml.safe_load(header)["configs"] or [{}]
        # Older cards list only the subsets' names.
        tables = [e if isinstance(e, dict) else {} for e in entries]
        return list(map(Subset.model_validate, tables))
    except (yaml.YAMLError, RecursionError, LookupError, TypeError, ValueError):
        raise UsageError(
            f"The configs in the header of {card} cannot be read, so it is not clear which files "
            "are held out. Fix them, or give the files to train on with --data."
        ) from None


def default_subset(subsets: list[Subset]) -> Subset | None:
    """Return the subset to read if none is named, or None if there are several and no default."""
    defaults = [s for s in subsets if s.default or s.config_name == "default"]
    return None if len(subsets) > 1 and not defaults else (defaults or subsets or [Subset()])[0]
