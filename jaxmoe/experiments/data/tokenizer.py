"""Text to token ids: bytes, or a Hugging Face `tokenizer.json`."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxmoe.errors import UsageError
from jaxmoe.experiments.text import read_chunks
from jaxmoe.models import Source

_BESIDE = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
)
_STAND_IN = 2**32 - 1


@dataclass(frozen=True)
class Tokenizer:
    """A document is read as `bos_id, *tokens`, and predicted as `*tokens, eos_id`."""

    identity: str
    vocab_size: int
    bos_id: int
    eos_id: int
    encode: Callable[[list[str]], Sequence[Any]]


def _encode_bytes(texts: list[str]) -> list[np.ndarray]:
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


# UTF-8 never uses the byte 255, so it is free to end documents.
BYTES = Tokenizer("bytes", 256, 255, 255, _encode_bytes)


def read_tokenizer_files(path: Path) -> Source:
    """A `tokenizer.json`, given itself or by its folder, with the files that name its tokens."""
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise UsageError(
            f"There is no tokenizer at {file}. Set data.tokenizer to a tokenizer.json, its folder "
            'or "bytes".'
        )
    paths = {name: file.with_name(name) for name in _BESIDE} | {"tokenizer.json": file}
    found = {name: "".join(read_chunks(p)).encode() for name, p in paths.items() if p.is_file()}
    return Source(tuple(found.items()))


def load_tokenizer(source: Source, eos_id: int | None = None) -> Tokenizer:
    """The tokenizer among a model's files. `eos_id` overrides theirs."""
    inner = source.tokenizer()
    eos_id = source.eos_id if eos_id is None else eos_id
    if eos_id is None:
        raise UsageError("The tokenizer's files name no token that ends a text. Set data.eos_id.")
    # A tokenizer that opens texts with a special token did so in pretraining too.
    text = inner.encode("", add_special_tokens=False)
    text.pad(1, pad_id=_STAND_IN)  # not a word, which a small vocabulary might lack
    first = inner.post_process(text).ids[0]
    bos_id = eos_id if first == _STAND_IN else first

    def encode(texts: list[str]) -> list[list[int]]:
        try:
            return [e.ids for e in inner.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # The library raises nothing narrower.
            raise UsageError(
                f"The tokenizer cannot encode the data ({error}). Use one that covers its text."
            ) from None

    identity = hashlib.sha256(dict(source.side_files)["tokenizer.json"]).hexdigest()
    return Tokenizer(identity, max(inner.get_vocab().values()) + 1, bos_id, eos_id, encode)
