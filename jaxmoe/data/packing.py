"""Packing examples into sequences without splitting them, and choosing a sequence length."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxmoe.data.chat import Chat, Example
from jaxmoe.data.config import DataConfig
from jaxmoe.data.corpus import PADDING, Arrays, Corpus
from jaxmoe.data.store import BLOCK, BOUNDARY, Notes, Tokens, stored_tokens
from jaxmoe.errors import UsageError

OPEN_ROWS = 64  # rows being filled at once; stored runs depend on it
UNSCORED = -100  # the label of a token that is read but not predicted

# A packed position is (input, label). `~input` starts an example, and `~label` is not scored.
_EMPTY = np.iinfo(np.int32).min
_SEPARATOR = BOUNDARY - 1  # between the examples of one record, which are held out together

MULTIPLE = 64  # a chosen length's factor: it suits kernel blocks, and up to 64 context devices
TEXT_LENGTH = 1024
_TEXT_ROWS = 64  # a short text is cut into at least this many rows


@dataclass(frozen=True)
class Examples:
    """Tokenized examples before packing, concatenated with a boundary between records.

    A token is stored as `2 * id + scored`. `settings` and the files determine `tokens`, and make
    its cache key. If `paired`, each record is a chosen and a rejected example, which share a row.
    """

    name: str
    tokens: Tokens
    settings: Any
    bos_id: int | None
    eos_id: int | None
    chat: Chat | None = None
    paired: bool = False

    def groups(self) -> Iterator[tuple[Example, ...]]:
        """Yield the examples in the groups that must share a row: alone, or in pairs."""
        return zip(*[iter(self)] * (1 + self.paired), strict=True)

    def __iter__(self) -> Iterator[Example]:
        begun: list[np.ndarray] = []
        for start in range(0, len(self.tokens), BLOCK):
            block = self.tokens.read(start, BLOCK)
            *ended, rest = np.split(
                block, np.flatnonzero((block == BOUNDARY) | (block == _SEPARATOR))
            )
            for piece in ended:
                codes, begun = np.concatenate([*begun, piece])[1:], []
                if len(codes):
                    yield Example(codes >> 1, codes % 2 == 1)
            begun.append(rest)

    def packed(self, config: DataConfig) -> "PackedCorpus":
        """Pack the examples into rows of `config.seq_len`, by best fit among `OPEN_ROWS` rows."""
        length, cut = config.seq_len, config.too_long == "cut"

        def padded(row: list[np.ndarray], room: int) -> np.ndarray:
            return np.concatenate([*row, np.full((room, 2), _EMPTY)])

        def fill(notes: Notes) -> Iterator[np.ndarray]:
            for file in self.tokens.files:
                file.check()
            notes.update(
                {key: self.tokens.notes[key] for key in ("unscored", "longest", "positions")}
            )
            rows: list[list[np.ndarray]] = []
            room: list[int] = []
            for pairs in _positions(self.groups(), length, cut, notes):
                fitting = [i for i, free in enumerate(room) if free >= len(pairs)]
                if not fitting:
                    if len(rows) == OPEN_ROWS:
                        fullest = room.index(min(room))
                        yield padded(rows.pop(fullest), room.pop(fullest))
                    fitting = [len(rows)]
                    rows.append([])
                    room.append(length)
                best = min(fitting, key=room.__getitem__)
                rows[best].append(pairs)
                room[best] -= len(pairs)
            yield from map(padded, rows, room)

        files = [file.path for file in self.tokens.files]
        tokens = stored_tokens(files, ["rows", length, cut, self.settings], np.dtype("<i4"), fill)
        return PackedCorpus(
            self.name, tokens, self.bos_id, self.eos_id, config, chat=self.chat, paired=self.paired
        )


def example_tokens(
    records: Iterable[list[Example]], files: Sequence[Path], settings: Any, paired: bool = False
) -> Tokens:
    """Store the records' examples for `Examples`. Count and drop those with no scored token."""
    dtype = np.dtype("<u4")

    def fill(notes: Notes) -> Iterator[np.ndarray]:
        for record in records:
            examples = [example for example in record if example.scored[1:].any()]
            if paired and len(examples) < 2:
                examples = []
            notes["documents" if examples else "unscored"] += 1
            notes["split"] += len(examples) > 1 and not paired
            sizes = [len(example.tokens) - 1 for example in examples]
            notes["positions"] = max([notes["positions"], *sizes])
            notes["longest"] = max(notes["longest"], sum(sizes) if paired else notes["positions"])
            for example in examples:
                ids = example.tokens.astype(np.int64)
                notes["largest"] = max(notes["largest"], int(ids.max()))
                end = BOUNDARY if example is examples[-1] else _SEPARATOR
                yield np.append(2 * ids + example.scored, end).astype(dtype)

    return stored_tokens(files, ["examples", settings], dtype, fill)


def _positions(
    groups: Iterable[Sequence[Example]], length: int, cut: bool, notes: Notes
) -> Iterator[Int[np.ndarray, "n 2"]]:
    """Yield each group's (input, label) pairs. Count those too long, and cut or drop them."""
    for group in groups:
        pairs = np.concatenate([_inputs_and_labels(example) for example in group])
        too_long, pairs = len(pairs) > length, pairs[:length]
        notes["too_long"] += too_long
        if too_long and (len(group) > 1 or not cut):
            continue
        if not (scored := np.count_nonzero(pairs[:, 1] >= 0)):
            notes["unscored"] += 1
            continue
        notes["documents"] += 1
        notes["tokens"] += len(pairs) + len(group)
        notes["scored"] += int(scored)
        yield pairs


def _inputs_and_labels(example: Example) -> Int[np.ndarray, "n 2"]:
    ids, scored = example
    pairs = np.stack([ids[:-1], np.where(scored[1:], ids[1:], ~ids[1:])], axis=1)
    pairs[0, 0] = ~ids[0]
    return pairs


@dataclass(frozen=True)
class PackedCorpus(Corpus):
    """Rows of packed examples. No example spans two rows, so rows can be held out."""

    chat: Chat | None = None
    paired: bool = False

    @property
    def rows(self) -> int:
        return len(self.tokens) // (2 * self.config.seq_len)

    @property
    def size(self) -> int:
        return self.tokens.notes["tokens"]

    def read(self, rows: Int[np.ndarray, " B"]) -> Arrays:
        pairs = np.full((len(rows), self.config.seq_len, 2), _EMPTY, np.int32)
        for i, row in enumerate(rows.tolist()):
            if row != PADDING:
                pairs[i] = self._pairs(row)
        inputs, labels = pairs[..., 0], pairs[..., 1]
        mask = inputs != _EMPTY
        arrays = {
            "tokens": np.where(inputs < 0, ~inputs, inputs) * mask,
            "labels": np.where(labels < 0, UNSCORED, labels),
            "mask": mask,
        }
        if self.config.isolate_documents:
            opens = inputs < 0
            opens[:, 1:] &= mask[:, :-1]  # the padding is one more segment
            arrays["segments"] = np.cumsum(opens, axis=1, dtype=np.int32)
        return arrays

    def examples(self, row: int) -> Iterator[Example]:
        """Unpack the examples of a row."""
        pairs = self._pairs(row)
        pairs = pairs[pairs[:, 0] != _EMPTY]
        for example in np.split(pairs, np.flatnonzero(pairs[:, 0] < 0)[1:]):
            inputs, labels = example.T
            tokens = np.r_[~inputs[0], np.where(labels < 0, ~labels, labels)]
            yield Example(tokens, np.r_[False, labels >= 0])

    def example(self, number: int = 0) -> list[tuple[str, bool]]:
        """Return an example of the first row as runs of text, each with whether it is scored."""
        tokens, scored = list(self.examples(0))[number]
        if self.chat:
            return self.chat.show(Example(tokens, scored))
        cuts = np.flatnonzero(scored[1:] != scored[:-1]) + 1
        runs = zip(np.split(tokens, cuts), np.split(scored, cuts), strict=True)
        return [(f" {' '.join(map(str, ids))} ", bool(flags[0])) for ids, flags in runs]

    def _pairs(self, row: int) -> Int[np.ndarray, "seq 2"]:
        size = 2 * self.config.seq_len
        return self.tokens.read(row * size, size).reshape(-1, 2)


def suitable_length(parsed: Corpus | Examples, limit: int | None) -> int:
    """Return a sequence length that fits the longest example, up to the model's `limit`."""
    if isinstance(parsed, Examples):
        needed = parsed.tokens.notes["longest"]
    else:
        needed = min(len(parsed.tokens) // _TEXT_ROWS, TEXT_LENGTH)
    length = max(needed + -needed % MULTIPLE, MULTIPLE)
    if isinstance(parsed, Examples) and parsed.paired and limit:
        limit *= 1 + (parsed.tokens.notes["positions"] <= limit)  # it applies to each answer
    return min(length, limit or length)


def check_lengths(examples: Examples, config: DataConfig, limit: int | None) -> None:
    """Refuse examples that are longer than a row, unless `data.too_long` says what to do."""
    length, longest = config.seq_len, examples.tokens.notes["longest"]
    if longest <= length or config.too_long:
        return
    sizes = [sum(len(example.tokens) - 1 for example in group) for group in examples.groups()]
    count = sum(size > length for size in sizes)
    noun = "conversations" if examples.chat else "examples"
    cut = "data.too_long=cut to keep their start, "
    if examples.paired:
        noun, cut = "pairs", ""
    bound = f"the model's {limit:,} positions" if length == limit else f"data.seq_len = {length}"
    raise UsageError(
        f"{count:,} of the {len(sizes):,} {noun} of {examples.name} {'are' if count > 1 else 'is'} "
        f"too long for {bound}. The longest needs {longest}. Use --set data.too_long=drop to "
        f"leave such {noun} out, {cut}or data.seq_len={longest + -longest % MULTIPLE} to keep "
        "them whole."
    )
