"""Holding out whole documents of a corpus that is stored end to end."""

import itertools
from dataclasses import replace

import numpy as np

from jaxmoe.data.corpus import Corpus
from jaxmoe.data.shuffle import shuffled
from jaxmoe.data.store import BLOCK, BOUNDARY, Tokens

MAX_DOCUMENTS = 1 << 14  # held out of one corpus

Span = tuple[int, int]


def choose_documents(tokens: Tokens, budget: int) -> list[Span]:
    """Random documents of about `budget` tokens in all, whatever the seed, or else the shortest.

    A span runs from a document's boundary up to the next. A single document gives none.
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


def split(corpus: Corpus, spans: list[Span]) -> tuple[Corpus, Corpus]:
    """The corpus without the spans, and the spans with the token that ends the last."""
    # A corpus need not start or end in a boundary, so each cut keeps the end that lies within it.
    cuts = [(start + 1, stop + 1) if start else (start, stop) for start, stop in spans]
    edges = [0, *itertools.chain.from_iterable(cuts), len(corpus.tokens)]
    kept = corpus.tokens.select(zip(edges[::2], edges[1::2], strict=True))
    held = corpus.tokens.select([*spans, (spans[-1][1], spans[-1][1] + 1)])
    return replace(corpus, tokens=kept), replace(corpus, tokens=held)
