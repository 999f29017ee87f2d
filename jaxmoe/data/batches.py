"""Rows of packed documents, and which of them each step and each evaluation gets."""

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxmoe.data.builtin import builtin_documents
from jaxmoe.data.config import DataConfig
from jaxmoe.data.documents import find_files, format_of, is_npy, read_documents
from jaxmoe.data.shuffle import shuffled
from jaxmoe.data.store import (
    BOUNDARY,
    Tokens,
    npy_tokens,
    text_tokens,
    vocabulary_advice,
)
from jaxmoe.data.tokenizer import Tokenizer
from jaxmoe.errors import UsageError

PADDING = -1  # the number of a row that only fills up the last evaluation batch

Batch = dict[str, Any]


@dataclass(frozen=True)
class Column:
    """One of a batch's arrays. Slicing it reads those rows from disk, and no others."""

    shape: tuple[int, int]
    dtype: np.dtype
    read: Callable[[tuple[int, ...]], np.ndarray]

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows, *rest = rows if isinstance(rows, tuple) else (rows,)
        return self.read(tuple(np.arange(self.shape[0])[rows].tolist()))[:, *rest]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


@dataclass(frozen=True)
class Corpus:
    """Tokens cut into rows, so that every token but the first is the label of one position."""

    name: str
    tokens: Tokens
    bos_id: int | None  # None for token files with no `eos_id`, which have no boundaries
    eos_id: int | None
    config: DataConfig

    @property
    def rows(self) -> int:
        return -(-(len(self.tokens) - 1) // self.config.seq_len)

    def batch(self, rows: Int[np.ndarray, " B"]) -> Batch:
        read = functools.cache(lambda chosen: self._read(rows[list(chosen)]))

        def column(name: str, dtype: np.dtype) -> Column:
            return Column((len(rows), self.config.seq_len), dtype, lambda at: read(at)[name])

        return {name: column(name, empty.dtype) for name, empty in read(()).items()}

    def _read(self, rows: Int[np.ndarray, " B"]) -> dict[str, np.ndarray]:
        length = self.config.seq_len
        ids = np.zeros((len(rows), length + 1), np.int32)
        mask = np.zeros((len(rows), length), bool)
        for i, row in enumerate(rows.tolist()):
            if row != PADDING:
                found = self.tokens.read(row * length, length + 1)
                ids[i, : len(found)], mask[i, : len(found) - 1] = found, True
        # A boundary ends one document as a label, and opens the next as an input.
        opens, ends = ids[:, :-1] == BOUNDARY, ids[:, 1:] == BOUNDARY
        arrays = {
            "tokens": np.where(opens, self.bos_id or 0, ids[:, :-1]),
            "labels": np.where(ends, self.eos_id or 0, ids[:, 1:]),
            "mask": mask,
        }
        if self.config.isolate_documents:
            arrays["segments"] = np.cumsum(opens, axis=1, dtype=np.int32)
        return arrays


@dataclass(frozen=True)
class Dataset:
    """Batches as a function of the step. Nothing here knows the mesh, or keeps a position."""

    train: Corpus
    held_out: Corpus | None  # a corpus of its own, or else...
    held_rows: int  # ...this many of the training corpus's rows
    seed: int

    @property
    def corpora(self) -> list[Corpus]:
        return [self.train, self.held_out] if self.held_out else [self.train]

    @property
    def train_rows(self) -> int:
        return self.train.rows - self.held_rows

    @property
    def eval_rows(self) -> int:
        return self.held_out.rows if self.held_out else self.held_rows

    @property
    def fingerprint(self) -> str:
        """Equal for equal training tokens, wherever and however their files are saved."""
        return self.train.tokens.notes["fingerprint"]

    def batch(self, step: int) -> Batch:
        """The global batch of the step that follows `step` finished ones."""
        for corpus in self.corpora:
            corpus.tokens.check_files()
        size = self.train.config.batch_size
        epochs, index = np.divmod(np.arange(step * size, (step + 1) * size), self.train_rows)
        for epoch in np.unique(epochs).tolist():
            chosen = epochs == epoch
            index[chosen] = shuffled(index[chosen], self.train_rows, self.seed, epoch)
        return self.train.batch(self._rows(self.held_rows + index))

    def eval_batches(self) -> Iterator[Batch]:
        """Each held-out row once, in batches of the training batch's shape."""
        size = self.train.config.batch_size
        for start in range(0, self.eval_rows, size):
            rows = np.arange(start, min(start + size, self.eval_rows))
            rows = rows if self.held_out else self._rows(rows)
            filled = np.pad(rows, (0, size - len(rows)), constant_values=PADDING)
            yield (self.held_out or self.train).batch(filled)

    def _rows(self, index: Int[np.ndarray, " B"]) -> Int[np.ndarray, " B"]:
        # Without the seed, so that runs with different seeds hold out the same rows.
        return shuffled(index, self.train.rows)


def load_dataset(
    config: DataConfig,
    tokenizer: Callable[[], Tokenizer],
    *,
    vocab_size: int,
    seed: int,
    say: Callable[[str], None] = lambda _: None,
    pretrained: bool = False,
) -> Dataset:
    """Check and prepare the data. `tokenizer` is called only if there is text to tokenize.

    `pretrained` says that an `init` model decides the vocabulary.
    """
    train = _corpus(config.path, config, tokenizer, vocab_size, pretrained, say)
    held_out, held_rows = None, 0
    if config.eval_path:
        held_out = _corpus(config.eval_path, config, tokenizer, vocab_size, pretrained, say)
    elif config.holdout:
        held_rows = min(max(1, int(config.holdout * train.rows)), config.holdout_rows)
    if train.rows - held_rows < config.batch_size:
        need = (config.batch_size + held_rows) * config.seq_len
        raise UsageError(
            f"{train.name} is too short: it has {len(train.tokens):,} tokens, and one batch of "
            f"{config.batch_size} x {config.seq_len} with the held-out rows takes {need:,}. "
            "Give more data, or lower data.batch_size or data.seq_len."
        )
    dataset = Dataset(train, held_out, held_rows, seed)
    _warn_of_unused_keys(
        config, [f.path for corpus in dataset.corpora for f in corpus.tokens.files]
    )
    return dataset


def _warn_of_unused_keys(config: DataConfig, files: list[Path]) -> None:
    def texts() -> Iterator[Path]:
        return (file for file in files if not is_npy(file))

    records = (file for file in texts() if format_of(file, config) == "jsonl")
    folders = (path for path in (config.path, config.eval_path) if path and Path(path).is_dir())
    for key, users, kind in (
        ("format", texts(), "text file"),
        ("encoding", texts(), "text file"),
        ("text_key", records, "JSON Lines"),
        ("exclude", folders, "folder"),
    ):
        if getattr(config, key) != DataConfig.model_fields[key].default and not any(users):
            warnings.warn(f"data.{key} changes nothing, as the data has no {kind}.", stacklevel=3)


def _corpus(
    path: str | None,
    config: DataConfig,
    get_tokenizer: Callable[[], Tokenizer],
    vocab_size: int,
    pretrained: bool,
    say: Callable[[str], None],
) -> Corpus:
    name = path or "Python's documentation and source"
    files, passed = find_files(Path(path), config.exclude, config.eval_path) if path else ([], [])
    if passed:
        some = ", ".join(entry.name for entry in passed[:3]) + ", ..." * (len(passed) > 3)
        say(
            f"Passed over {len(passed)} hidden, excluded, held-out or run entries of {name}: {some}"
        )
    kinds = {is_npy(file): file for file in files}
    if len(kinds) > 1:
        raise UsageError(
            f"{name} mixes token files ({kinds[True].name}) with others ({kinds[False].name}). "
            "Leave one kind out with data.exclude."
        )
    if True in kinds:
        tokens = npy_tokens(files, vocab_size, config.eos_id, pretrained)
        bos_id = eos_id = config.eos_id
        largest = eos_id or 0
        needed = largest + 1
    else:
        tokenizer = get_tokenizer()
        documents = (document for file in files for document in read_documents(file, config))
        settings = [config.format, config.text_key, config.encoding]
        tokens = text_tokens(
            documents if path else ([text] for text in builtin_documents()),
            tokenizer,
            files,
            settings,
        )
        bos_id, eos_id = tokenizer.bos_id, tokenizer.eos_id
        largest = max(tokens.notes["largest"], tokenizer.bos_id, tokenizer.eos_id)
        needed = max(tokenizer.vocab_size, largest + 1)
    if len(tokens) < 2:
        raise UsageError(f"{name} is empty. Give a file with text or tokens in it.")
    if largest >= vocab_size:
        raise UsageError(
            f"{name} uses token {largest}, which is outside the vocabulary of {vocab_size:,}. "
            + vocabulary_advice(needed, pretrained)
        )
    if empty := tokens.notes.get("empty"):
        say(f"Left out {empty:,} empty document{'s' * (empty > 1)} of {name}.")
    return Corpus(name, tokens, bos_id, eos_id, config)
