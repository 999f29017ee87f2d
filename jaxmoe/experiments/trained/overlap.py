"""How much of some data a run, or a stage before it, was trained on."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxmoe.data.batches import Dataset, Rows
from jaxmoe.data.config import as_tuple
from jaxmoe.data.files import find_files
from jaxmoe.data.holdout import digest_of, digests_of
from jaxmoe.data.packing import PackedCorpus
from jaxmoe.data.store import CACHE_FROM_BYTES
from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.dataset import load_data, tokenizer_files
from jaxmoe.experiments.trained.saved_run import SavedRun


def describe_overlap(run: SavedRun, files: Sequence[Path], text_key: str = "text") -> str | None:
    """Say how many of the documents in `files` each stage's training data holds, if any does.

    That data is read again, so large data is searched only for one of its own files.
    """
    lines = (_overlap(run, config, name, files, text_key) for name, config in _stages(run))
    return " ".join(filter(None, lines)) or None


def _stages(run: SavedRun) -> Iterator[tuple[str, Config]]:
    """Yield the name and the config of the run, and then of each stage before it."""
    yield str(run.folder.path), run.config
    for number, config in enumerate(run.configs[:-1], 1):
        yield f"stage {number} (before {run.folder.path})", config


def _overlap(
    run: SavedRun, config: Config, name: str, files: Sequence[Path], text_key: str
) -> str | None:
    training, is_last = _training_files(run, config), config is run.config
    shared = _share_a_file(training, files)
    if not (shared or _is_small(training)):
        return None
    # Both sides are read as the run reads, so that equal records give equal tokens.
    paths = {"path": [*map(str, files)]}
    mixed = bool(config.data.named_keys)  # in a mixture, records may lack those
    alone: dict[str, object] = {"path": None, "sources": [paths] if mixed else None}
    alone |= {} if mixed else paths
    alone |= {"eval_path": None, "text_key": text_key, "holdout": 0, "batch_size": 1}
    alone["too_long"] = config.data.too_long or "drop"
    trained, found = _read_as_run(run, config), _read_as_run(run, config.replace({"data": alone}))
    fingerprint = run.folder.read_info()["data"].get("fingerprint")  # only the last stage's is kept
    if not trained or (is_last and trained.fingerprint != fingerprint):
        changed = "The run was trained on this data, which has changed since"
        changed = changed if is_last else f"This data trained {name}, and cannot be read as it was"
        return f"{changed}, so it is not known how much of it is new." if shared else None
    if not found:
        return None
    corpus, digests = found.train, _digests(found)
    count, total = int(np.isin(digests, _digests(trained)).sum()), len(digests)
    noun, how = "documents", ", in whole or in part"
    if isinstance(corpus, PackedCorpus):
        noun, how = "examples", ""
        dropped = corpus.tokens.notes["too_long"] * (corpus.config.too_long == "drop")
        noun, total = "answers" if corpus.paired else noun, total + dropped * (1 + corpus.paired)
    if not (count or shared):
        return None
    whose = "The run's training data" if is_last else f"The training data of {name}"
    return (
        f"{whose} holds {count:,} of these {total:,} {noun} ({count / total:.0%})"
        f"{how}.{' The loss on new data may be higher.' * bool(count)}"
    )


def describe_held_out(run: SavedRun, dataset: Dataset) -> Iterator[str]:
    """Yield a line for each stage of `run` that trained on documents which `dataset` holds out."""
    held_out = [dataset.held_out, *(source.held_out for source in dataset.sources)]
    digests = [digest for rows in held_out if rows for digest in _trained_digests(rows)]
    files = [file.path for corpus in dataset.corpora for file in corpus.tokens.files]
    for name, config in _stages(run) if digests else ():
        training = _training_files(run, config)
        searched = _share_a_file(training, files) or _is_small(training)
        if not (searched and (trained := _read_as_run(run, config))):
            continue
        # A long document's end is held out, and the run trained on that unless it held it out too.
        ends = _shortened(dataset) - _shortened(trained)
        if count := min(int(np.isin([*digests, *ends], _digests(trained)).sum()), len(digests)):
            yield (
                f"The training data of {name} holds {count:,} of the {len(digests):,} "
                "held-out documents, so the held-out loss may be too low. Give new ones with "
                "data.eval_path."
            )


def _shortened(dataset: Dataset) -> set[int]:
    """Return the digests of the training documents whose ends are held out."""
    notes = (source.train.corpus.tokens.notes for source in dataset.sources)
    return {digest for each in notes for digest in each.get("shortened", ())}


def _share_a_file(first: Sequence[Path], second: Sequence[Path]) -> bool:
    return not {*map(os.path.realpath, first)}.isdisjoint(map(os.path.realpath, second))


def _is_small(files: Sequence[Path]) -> bool:
    return bool(files) and sum(file.stat().st_size for file in files) < CACHE_FROM_BYTES


def _training_files(run: SavedRun, config: Config) -> list[Path]:
    """List the files that a stage of the run trains on, or none if they are gone."""
    data, version = config.data, run.folder.read_info()["data"].get("reading", 1)
    given = [data.path, *(source.path for source in data.sources or ())]
    paths = [path for each in given for path in as_tuple(each)]
    if not paths or (config is run.config and "batches" in run.folder.own_parts()):
        return []
    try:
        return find_files(paths, data.exclude, as_tuple(data.eval_path), version).train
    except UsageError:
        return [Path(path) for path in paths if os.path.isfile(path)]


def _read_as_run(run: SavedRun, config: Config) -> Dataset | None:
    """Read data with the run's tokenizer, or return None if that fails."""
    origin = tokenizer_files(run.config, run.init, run.folder)
    try:
        with warnings.catch_warnings(action="ignore"):
            return load_data(config, run.model.vocab_size, origin, run.folder, lambda _: None)[0]
    except (UsageError, RunError):
        return None


def _digests(dataset: Dataset) -> np.ndarray:
    return np.array(
        [d for source in dataset.sources for d in _trained_digests(source.train)], np.int64
    )


def _trained_digests(rows: Rows) -> Iterator[int]:
    """Yield the digest of each document that has a part in `rows`."""
    corpus = rows.corpus
    if isinstance(corpus, PackedCorpus):
        for row in rows.numbers(np.arange(rows.count)).tolist():
            yield from (digest_of(example.tokens) for example in corpus.examples(row))
    else:
        yield from digests_of(corpus).tolist()
        yield from corpus.tokens.notes.get("shortened", ())
