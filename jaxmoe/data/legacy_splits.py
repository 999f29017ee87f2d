"""The splits of data versions 1 and 2, kept so that stored runs resume on the same tokens."""

import itertools
import re
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from jaxmoe.data.corpus import Corpus, shuffled
from jaxmoe.data.formats import named_format, plain_name
from jaxmoe.data.holdout import MAX_DOCUMENTS, TokenSpan
from jaxmoe.data.splits import METADATA_FILES, Splits, card_header
from jaxmoe.data.store import BLOCK, BOUNDARY, Tokens

_SPLITS = {"train": "train(ing)?", "validation": "validation|valid|val|dev|eval", "test": "test"}


def legacy_folder_splits(folder: Path, files: list[Path]) -> Splits:
    """Split files by the data set card, or else by name if `train` and another split exist."""
    data = [file for file in files if not METADATA_FILES.fullmatch(file.name.lower())]
    names = {file: file.relative_to(folder).as_posix() for file in data}
    carded: Splits = {}
    for split, pattern in _card_patterns(folder / "README.md"):
        chosen = [file for file in data if fnmatch(names[file], pattern.removeprefix("./"))]
        carded.setdefault(_split_of(split), []).extend(chosen)
    if carded.get("train"):
        return carded
    named: Splits = {}
    for file in data:
        is_data = named_format(file) or plain_name(file).suffix in (".txt", ".raw", ".jl", ".idx")
        named.setdefault(_split_of(names[file]) if is_data else "", []).append(file)
    if "train" in named and named.keys() & {"validation", "test"}:
        return named
    return {"train": data if any(map(named_format, data)) else files}


def _split_of(name: str) -> str:
    for part in name.lower().split("/"):
        for split, words in _SPLITS.items():
            if re.search(f"(?<![a-z])({words})(?![a-z])", part):
                return split
    return ""


def _card_patterns(card: Path) -> list[tuple[str, str]]:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    try:
        subsets = yaml.safe_load(card_header(card))["configs"]
        defaults = [s for s in subsets if s["config_name"] == "default" or s.get("default")]
        entries = listed((defaults or subsets)[0]["data_files"])
        tables = [e if isinstance(e, dict) else {"split": "train", "path": e} for e in entries]
        pairs = [(table["split"], path) for table in tables for path in listed(table["path"])]
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        return []
    return [pair for pair in pairs if all(isinstance(part, str) for part in pair)]


def legacy_document_split(corpus: Corpus, budget: int) -> tuple[Corpus, Corpus]:
    """Hold out documents of about `budget` tokens, or the end of a single one."""
    last = len(corpus.tokens) - 1
    return _split(corpus, _choose_documents(corpus.tokens, budget) or [(last - budget, last)])


def _choose_documents(tokens: Tokens, budget: int) -> list[TokenSpan]:
    """Choose documents with about `budget` tokens in all, or else the shortest. No seed is used.

    A span runs from the boundary before a document up to the next. A corpus of one document gives
    no span.
    """
    sample = np.zeros((0, 3), np.int64)  # a random key, a start and a length
    shortest, last = (len(tokens), 0), 0
    for offset in range(0, len(tokens), BLOCK):
        edges = np.r_[last, offset + np.flatnonzero(tokens.read(offset, BLOCK) == BOUNDARY)]
        if offset + BLOCK >= len(tokens):
            edges = np.r_[edges, len(tokens) - 1]
        starts, lengths, last = edges[:-1], np.diff(edges), int(edges[-1])
        starts, lengths = starts[lengths > 1], lengths[lengths > 1]
        if len(starts):
            shortest = min(shortest, (int(lengths.min()), int(starts[lengths.argmin()])))
        found = np.stack([shuffled(starts, len(tokens)), starts, lengths], axis=1)
        sample = np.concatenate([sample, found[lengths <= budget]])
        sample = sample[np.argsort(sample[:, 0])[:MAX_DOCUMENTS]]
    taken = sample[np.cumsum(sample[:, 2]) - sample[:, 2] < budget]
    spans = [(start, start + length) for _, start, length in taken.tolist()]
    length, start = shortest
    return sorted(spans) or ([(start, start + length)] if 2 * length <= len(tokens) else [])


def _split(corpus: Corpus, spans: list[TokenSpan]) -> tuple[Corpus, Corpus]:
    """Return the corpus without the spans, and the spans with the token that ends the last."""
    # A corpus need not start or end in a boundary, so each cut keeps the end that lies within it.
    cuts = [(start + 1, stop + 1) if start else (start, stop) for start, stop in spans]
    edges = [0, *itertools.chain.from_iterable(cuts), len(corpus.tokens)]
    kept = corpus.tokens.select(zip(edges[::2], edges[1::2], strict=True))
    held = corpus.tokens.select([*spans, (spans[-1][1], spans[-1][1] + 1)])
    return replace(corpus, tokens=kept), replace(corpus, tokens=held)
