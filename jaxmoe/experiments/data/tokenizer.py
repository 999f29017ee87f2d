"""Text to token ids: bytes, or a Hugging Face `tokenizer.json`."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from jaxmoe.errors import UsageError
from jaxmoe.experiments.text import read_chunks


@dataclass(frozen=True)
class Tokenizer:
    """A document is read as `bos_id, *tokens`, and predicted as `*tokens, eos_id`."""

    name: str
    identity: str
    vocab_size: int
    bos_id: int
    eos_id: int
    encode: Callable[[list[str]], Sequence[Any]]


def _encode_bytes(texts: list[str]) -> list[np.ndarray]:
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


# UTF-8 never uses the byte 255, so it is free to end documents.
BYTES = Tokenizer("bytes", "bytes", 256, 255, 255, _encode_bytes)


def load_tokenizer(path: Path, eos_id: int | None = None) -> Tokenizer:
    """From a `tokenizer.json`, or the folder that holds one."""
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise UsageError(
            f"There is no tokenizer at {file}. Set data.tokenizer to a tokenizer.json, its folder "
            'or "bytes", or pass token ids as a .npy file.'
        )
    text = "".join(read_chunks(file))
    try:
        inner = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise UsageError(f"{file} is not a tokenizer: {error}.") from None
    inner.no_truncation()
    inner.no_padding()
    if eos_id is None:
        eos_id = _find_eos(file.parent, inner)
    # A tokenizer that opens texts with a special token does so in pretraining too.
    sample = inner.encode("a")
    opens = sample.special_tokens_mask[:1] == [1] and len(sample.ids) > 1

    def encode(texts: list[str]) -> list[list[int]]:
        return [e.ids for e in inner.encode_batch_fast(texts, add_special_tokens=False)]

    size = max(inner.get_vocab().values(), default=0) + 1
    identity = hashlib.sha256(text.encode()).hexdigest()
    return Tokenizer(str(file), identity, size, sample.ids[0] if opens else eos_id, eos_id, encode)


def _find_eos(folder: Path, inner: tokenizers.Tokenizer) -> int:
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = _read_json(folder / name).get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and (found := inner.token_to_id(token)) is not None:
            return found
    found = _read_json(folder / "config.json").get("eos_token_id")
    found = found[0] if isinstance(found, list) and found else found
    if not isinstance(found, int) or found < 0:
        raise UsageError(f"Nothing in {folder} says which token ends a document. Set data.eos_id.")
    return found


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads("".join(read_chunks(path))) if path.is_file() else {}
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
    return value if isinstance(value, dict) else {}
