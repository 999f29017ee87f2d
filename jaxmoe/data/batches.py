"""Training and evaluation batches: the mixture of sources, their order, and `load_dataset`."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxmoe.data.config import DATA_VERSION, DataConfig, SourceConfig, as_tuple
from jaxmoe.data.corpus import PADDING, Arrays, Batch, Corpus, lazy_batch, shuffled
from jaxmoe.data.holdout import Reserved, Tokenized, hold_out
from jaxmoe.data.legacy_splits import legacy_document_split
from jaxmoe.data.loader import CorpusLoader
from jaxmoe.data.packing import suitable_length
from jaxmoe.data.vocabulary import Vocabulary
from jaxmoe.errors import RunError, UsageError


@dataclass(frozen=True)
class Rows:
    """A subset of a corpus's rows: `count` of them, from `start` in a fixed random order."""

    corpus: Corpus
    start: int
    count: int

    def numbers(self, index: Int[np.ndarray, " B"]) -> Int[np.ndarray, " B"]:
        """Map positions in this subset to row numbers in the corpus."""
        # Without the seed, so that runs with different seeds hold out the same rows.
        return shuffled(self.start + index, self.corpus.rows)

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Yield each row once, in batches padded to `size` rows (default: the config's)."""
        size = size or self.corpus.config.batch_size
        for start in range(0, self.count, size):
            index = np.arange(start, min(start + size, self.count))
            rows = index if self.count == self.corpus.rows else self.numbers(index)
            yield self.corpus.batch(np.pad(rows, (0, size - len(rows)), constant_values=PADDING))


@dataclass(frozen=True)
class DataSource:
    """One source of a mixture, or all of the data."""

    name: str
    weight: float
    train: Rows
    held_out: Rows | None

    def read(self, draws: Int[np.ndarray, " B"], seed: int) -> Arrays:
        """Read rows by their position in this source's stream, which is reshuffled each epoch."""
        epochs, index = np.divmod(draws, self.train.count)
        for epoch in np.unique(epochs).tolist():
            chosen = epochs == epoch
            index[chosen] = shuffled(index[chosen], self.train.count, seed, epoch)
        return self.train.corpus.read(self.train.numbers(index))


@dataclass(frozen=True)
class Dataset:
    """Batches as a pure function of the step, so that resuming needs no iterator state.

    Attributes:
        batch_size: The most rows in a step, not counting padding.
        whole_epochs: Spread each epoch's rows evenly over a whole number of steps.
        microbatches: The number of microbatches in a step.
        multiple: Pad each microbatch with empty rows to a multiple of this, so that it shards.
    """

    sources: Sequence[DataSource]
    held_out: Rows | None  # from `data.eval_path`, which replaces the sources' hold-outs
    seed: int
    batch_size: int
    held_fingerprints: tuple[str, ...] = ()  # of the sources' held-out data
    whole_epochs: bool = False
    microbatches: int = 1
    multiple: int = 1

    @property
    def batch_rows(self) -> int:
        """Return the number of rows in every batch, padding included."""
        return padded_rows(self.batch_size, self.microbatches, self.multiple)

    @property
    def epoch_steps(self) -> float:
        steps = self.train_rows / self.batch_size
        return math.ceil(steps) if self.whole_epochs else steps

    @property
    def train(self) -> Corpus:
        """Return the first source's training corpus."""
        return self.sources[0].train.corpus

    @property
    def name(self) -> str:
        return " + ".join(source.train.corpus.name for source in self.sources)

    @property
    def size(self) -> int:
        return sum(source.train.corpus.size for source in self.sources)

    @property
    def corpora(self) -> list[Corpus]:
        parts = [source.train for source in self.sources] + self._evaluated
        return list({id(rows.corpus): rows.corpus for rows in parts}.values())

    @property
    def train_rows(self) -> int:
        return sum(source.train.count for source in self.sources)

    @property
    def eval_rows(self) -> int:
        return sum(rows.count for rows in self._evaluated)

    @property
    def shares(self) -> list[Fraction]:
        weights = [Fraction(str(source.weight)) for source in self.sources]
        return [weight / sum(weights) for weight in weights]

    @property
    def fingerprint(self) -> str:
        """Return a hash of the tokens, which does not depend on the files' paths or formats."""
        marks: list[Any] = [*self.held_fingerprints]
        for source in self.sources:
            tokens = source.train.corpus.tokens
            marks.append(tokens.notes["fingerprint"])
            if source.held_out and source.held_out.corpus.tokens.notes is tokens.notes:
                marks += [len(tokens)] * (source.held_out.corpus is not source.train.corpus)
        if len(marks) == 1:
            return marks[0]
        return hashlib.sha256(" ".join(map(str, marks + self.shares)).encode()).hexdigest()

    def padded(self, microbatches: int, multiple: int) -> "Dataset":
        """Return the same data, with each microbatch padded to a multiple of `multiple` rows."""
        return replace(self, microbatches=microbatches, multiple=multiple)

    def batch(self, step: int) -> Batch:
        """Return the global batch for `step`, counted from 0."""
        for corpus in self.corpora:
            corpus.tokens.check_files()
        rows, shares = self._rows_of(step), self.shares

        def read(at: Int[np.ndarray, " n"]) -> Arrays:
            empty = len(shares), PADDING
            picks = [
                empty if row == PADDING else _source_of(row, shares) for row in rows[at].tolist()
            ]
            owners, draws = np.array(picks, np.int64).reshape(-1, 2).T
            parts = [s.read(draws[owners == i], self.seed) for i, s in enumerate(self.sources)]
            parts.append(self.train.read(draws[owners == len(shares)]))
            order = np.argsort(np.argsort(owners, kind="stable"))
            return {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}

        return lazy_batch(read, len(rows))

    def eval_batches(self) -> Iterator[Batch]:
        """Yield each held-out row once, in batches of the training batch's shape."""
        return (batch for rows in self._evaluated for batch in rows.batches(self.batch_rows))

    def _rows_of(self, step: int) -> Int[np.ndarray, " B"]:
        """Return the positions of a step's rows in the run's stream, with `PADDING` for empty."""
        start, stop = step * self.batch_size, (step + 1) * self.batch_size
        if self.whole_epochs:
            start, stop = (n * self.train_rows // int(self.epoch_steps) for n in (step, step + 1))
        block = -(-self.batch_size // self.microbatches)
        width = self.batch_rows // self.microbatches
        rows = np.full(self.batch_rows, PADDING)
        blocks, places = np.divmod(np.arange(stop - start), block)
        rows[blocks * width + places] = np.arange(start, stop)
        return rows

    @property
    def _evaluated(self) -> list[Rows]:
        return [rows for rows in (self.held_out, *(s.held_out for s in self.sources)) if rows]


def padded_rows(batch_size: int, microbatches: int, multiple: int) -> int:
    """Count a batch's rows once each microbatch is padded to a multiple of `multiple`."""
    return -(-batch_size // (microbatches * multiple)) * microbatches * multiple


def _source_of(row: int, shares: Sequence[Fraction]) -> tuple[int, int]:
    """Return the source of the run's `row`-th row, and that row's position in the source's stream.

    Each source in turn takes its share of the rows that the earlier ones left, evenly spaced.
    """
    left = Fraction(1)
    for source, share in enumerate(shares[:-1]):
        before, after = row * share // left, (row + 1) * share // left
        if after > before:
            return source, before
        row, left = row - before, left - share
    return len(shares) - 1, row


def load_dataset(
    config: DataConfig,
    vocabulary: Vocabulary,
    *,
    seed: int,
    say: Callable[[str], None] = lambda _: None,
    version: int = DATA_VERSION,
    fit: bool = False,
    pairs: bool = False,
) -> Dataset:
    """Find, tokenize and split the data. `version` is the data pipeline's.

    With `fit`, `seq_len` is chosen from the data, and is the same for all corpora. With `pairs`,
    the data is preference pairs.
    """
    if config.path and config.sources:
        raise UsageError("data.path and data.sources both name the data. Remove one of them.")
    loader = CorpusLoader(vocabulary, say, version, pairs)
    dataset = _dataset(loader, config, seed, fit)
    sources, length = dataset.sources, dataset.train.config.seq_len
    too_few = dataset.train_rows < config.batch_size and not dataset.whole_epochs
    if too_few or not all(s.train.count for s in sources):
        raise UsageError(
            f"{dataset.name} is too short: its {dataset.size:,} tokens make "
            f"{dataset.train_rows:,} training sequences of length {length}. A batch needs "
            f"{config.batch_size}, and every source must have at least one. Give more data, or "
            "lower data.batch_size or data.seq_len."
        )
    loader.warn_of_unused_keys(config)
    return dataset


@dataclass(frozen=True)
class _Parsed:
    """A source's tokens, before they are cut or packed into rows.

    `held` is its held-out data. `unused` lists the files of each split that is neither trained on
    nor evaluated, such as the test split.
    """

    config: DataConfig
    train: Tokenized
    held: Tokenized | None = None
    unused: Sequence[Sequence[Path]] = ()


def _dataset(loader: CorpusLoader, config: DataConfig, seed: int, fit: bool) -> Dataset:
    given = config.sources or [SourceConfig(config.path) if config.path else None]
    names = _source_names(config.sources) if config.sources else [""]
    parsed = [_parse_source(loader, config, source) for source in given]
    eval_data = (
        parse_whole(loader, as_tuple(config.eval_path), config) if config.eval_path else None
    )
    if fit:
        parts = [eval_data, *(data for each in parsed for data in (each.train, each.held))]
        limit = loader.vocabulary.max_length
        length = {"seq_len": max(suitable_length(data, limit) for data in parts if data)}
        config = config.model_copy(update=length)
        parsed = [replace(each, config=each.config.model_copy(update=length)) for each in parsed]
    if loader.version >= 3:
        parsed = _hold_out_documents(loader, parsed, eval_data)
    sources = [
        DataSource(name, source.weight if source else 1, *_lay_out(loader, each))
        for name, source, each in zip(names, given, parsed, strict=True)
    ]
    # Fingerprinted, since a run that lost its validation split would hold out what it trained on.
    held = [each.held for each in parsed if each.held and loader.version >= 3]
    marks = tuple(data.tokens.notes["fingerprint"] for data in held)
    held_out = _all_rows(loader.lay_out(eval_data, config)) if eval_data else None
    whole_epochs = loader.vocabulary.pretrained and loader.version >= 3 and len(sources) == 1
    return Dataset(sources, held_out, seed, config.batch_size, marks, whole_epochs)


def parse_whole(loader: CorpusLoader, paths: Sequence[str], config: DataConfig) -> Tokenized:
    """Tokenize data for evaluation: the validation split, or else the test split, or else all."""
    name, found = ", ".join(paths), loader.find(paths, config, evaluating=True)
    files = found.validation or found.test or found.train
    unused = sorted({*found.train, *found.test, *found.skipped} - {*files})
    loader.report_unused(name, unused)
    return loader.parse(name, files, config)


def _all_rows(corpus: Corpus) -> Rows:
    return Rows(corpus, 0, corpus.rows)


def _source_names(sources: Sequence[SourceConfig]) -> list[str]:
    """Name each source for the metrics, by default after its path's last literal part."""
    names = []
    for source in sources:
        parts = Path(as_tuple(source.path)[0]).parts
        plain = [part for part in parts if not {*part} & {*"*?["}]
        names.append(source.name or (plain or parts or ["."])[-1])
    return [f"{n}-{i}" if names.count(n) > 1 else n for i, n in enumerate(names, 1)]


def _parse_source(loader: CorpusLoader, config: DataConfig, source: SourceConfig | None) -> _Parsed:
    """Tokenize a source and its validation split. Without a source, use the built-in text."""
    if source is None:
        return _Parsed(config, loader.builtin(config))
    if source.text_key:
        config = config.model_copy(update={"text_key": source.text_key})
    paths = as_tuple(source.path)
    name, found = ", ".join(paths), loader.find(paths, config)
    validation = found.validation if _holds_out(config) else []
    unused = [found.test, [] if validation else found.validation]
    loader.report_unused(name, found.skipped + unused[0] + unused[1])
    train, held = loader.parse(name, found.train, config), None
    if validation:
        loader.say("Holding out the validation split.")
        held = loader.parse(f"the validation split of {name}", validation, config)
    return _Parsed(config, train, held, list(filter(None, unused)))


def _holds_out(config: DataConfig) -> bool:
    return bool(config.holdout and not config.eval_path)


def _hold_out_documents(
    loader: CorpusLoader, parsed: list[_Parsed], eval_data: Tokenized | None
) -> list[_Parsed]:
    """Choose each source's held-out documents, and remove their copies from every source."""
    reserved, quiet = Reserved(), replace(loader, say=lambda _: None, seen=set())
    for data in filter(None, [eval_data, *(each.held for each in parsed)]):
        reserved.add(data)
    for each in parsed:
        loader.check_lengths(each.train, each.config)
        for files in each.unused:
            try:
                reserved.add(quiet.parse(str(files[0]), list(files), each.config))
            except (UsageError, RunError) as error:  # as for a test split without answers
                loader.say(f"Could not check the data for duplicates of {files[0].name}: {error}")

    def chosen(each: _Parsed) -> Tokenized | None:
        by_row = each.config.holdout_documents is False and isinstance(each.train, Corpus)
        if each.held or by_row or not _holds_out(each.config):
            return None
        return hold_out(each.train, each.config, reserved, loader.say)

    result = []
    for each, held in zip(parsed, list(map(chosen, parsed)), strict=True):
        train, removed = reserved.remove_from(each.train)
        count = held.tokens.notes["documents"] if held else 0
        loader.report_held_out(train, count, removed - count)
        result.append(replace(each, train=train, held=held or each.held))
    return result


def _lay_out(loader: CorpusLoader, parsed: _Parsed) -> tuple[Rows, Rows | None]:
    """Make a source's training rows and its held-out rows."""
    config, corpus = parsed.config, loader.lay_out(parsed.train, parsed.config)
    count = min(max(1, int(config.holdout * corpus.rows)), config.holdout_rows) * _holds_out(config)
    held, is_text = None, isinstance(parsed.train, Corpus)
    by_document = config.holdout_documents
    if by_document is None:
        by_document = bool(config.sources) or loader.version >= 3
    if parsed.held:
        held = loader.lay_out(parsed.held, config, needed=not config.too_long)
    elif loader.version >= 3:
        count *= is_text and not by_document
    elif count and by_document and is_text and corpus.rows > 1:
        corpus, held = legacy_document_split(corpus, count * config.seq_len)
    if held:
        count = min(held.rows, config.holdout_rows)
        return _all_rows(corpus), Rows(held, 0, count) if count else None
    return Rows(corpus, count, corpus.rows - count), Rows(corpus, 0, count) if count else None
