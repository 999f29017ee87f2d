"""Training and evaluation batches: the mixture of sources, and their order."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxmoe.data.corpus import PADDING, Arrays, Batch, Corpus, lazy_batch, shuffled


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
