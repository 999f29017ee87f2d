"""The digest in `run.json` that tells whether two runs' held-out figures can be compared."""

import hashlib

import numpy as np

from jaxmoe.data.batches import Dataset, Rows
from jaxmoe.data.prompts import Prompts

_ROWS_AT_ONCE = 64
_ODD = np.uint64(0x9E3779B97F4A7C15)


def held_out_digest(data: Dataset | Prompts) -> str | None:
    """Hash the tokens that an evaluation scores. Return None if nothing is held out.

    It does not depend on the training data, nor on how the tokens are cut or packed into rows.
    """
    if isinstance(data, Prompts):
        return Prompts("", [], data.held_out).fingerprint[:16] if data.held_out else None
    parts = [(data.held_out, 1.0), *((source.held_out, source.weight) for source in data.sources)]
    weighted = [(rows, weight) for rows, weight in parts if rows]
    # A mixture's held-out loss is the weighted mean of its sources'.
    total = sum(weight for _, weight in weighted)
    marks = sorted((_sum_of_hashes(rows), round(weight / total, 9)) for rows, weight in weighted)
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16] if marks else None


def _sum_of_hashes(rows: Rows) -> int:
    """Add up a hash of each scored label and the token before it, so that order does not count."""
    total = 0
    for batch in rows.batches(min(rows.count, _ROWS_AT_ONCE)):
        tokens, labels, mask = (np.asarray(batch[name]) for name in ("tokens", "labels", "mask"))
        scored = mask & (labels >= 0)
        x = tokens[scored].astype(np.uint64) << 32 | labels[scored].astype(np.uint64)
        for _ in range(2):
            x = (x + _ODD) * _ODD
            x ^= x >> 32
        total += int(x.sum())
    return total % 2**64
