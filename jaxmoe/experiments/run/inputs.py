"""A run's data and tokenizer, and what `run.json` says of them."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from jaxmoe.data.batches import Dataset, load_dataset
from jaxmoe.data.own import OwnBatches, count_rows
from jaxmoe.data.tokenizer import BYTES, load_tokenizer, read_tokenizer_files
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.run.folder import RunFolder
from jaxmoe.experiments.run.notices import token_notices
from jaxmoe.models import Source
from jaxmoe.models.hf.side_files import SETTINGS


def read_tokenizer(config: Config, earlier: RunFolder | None) -> Source | None:
    """The files that `data.tokenizer` names. A run that goes on reads its own copy of them."""
    if config.data.tokenizer is None or config.data.tokenizer == "bytes":
        return None
    if earlier and earlier.tokenizer.is_dir():
        return read_tokenizer_files(earlier.tokenizer)
    files = read_tokenizer_files(Path(config.data.tokenizer))
    check_side_files(files)
    return files


def check_side_files(source: Source) -> None:
    """Refuse now what the export would stumble over after the training."""
    for name in SETTINGS:
        source.json(name)
    list(source.end_tokens())


def load_data(
    config: Config,
    vocab_size: int,
    origin: Source | None,
    resumed: bool,
    say: Callable[[str], None],
) -> tuple[Dataset, dict[str, Any]]:
    """The config's data and its description. `origin` has the tokenizer's files, if any."""
    data = config.data
    if origin and data.eos_id is None:
        data = data.model_copy(update={"eos_id": origin.eos_id})

    @functools.cache
    def tokenizer() -> Any:
        if origin:
            return load_tokenizer(origin, data.eos_id)
        if data.eos_id not in (None, BYTES.eos_id):
            raise UsageError(f"Byte-level text ends in {BYTES.eos_id}. Remove data.eos_id.")
        return BYTES

    dataset = load_dataset(
        data,
        tokenizer,
        vocab_size=vocab_size,
        seed=config.seed,
        say=say,
        pretrained=bool(config.init),
    )
    corpus, tokenized = dataset.train, bool(tokenizer.cache_info().currsize or data.tokenizer)
    # A stored run goes on even with a damaged file that it never needed.
    with suppress(UsageError) if resumed else nullcontext():
        for line in token_notices(config, origin, corpus.bos_id, corpus.eos_id, tokenized):
            say(line)
    return dataset, {
        "name": corpus.name,
        "tokens": len(corpus.tokens),
        "fingerprint": dataset.fingerprint,
        "tokenizer": _tokenizer_name(origin) if tokenized else None,
        "bos_id": corpus.bos_id,
        "eos_id": corpus.eos_id,
    }


def describe_batches(config: Config, batches: OwnBatches, origin: Source | None) -> dict[str, Any]:
    """Own batches count as token files: a tokenizer that the config names is only exported."""
    data = config.data
    bos_id = eos_id = data.eos_id
    if data.tokenizer:
        eos_id = origin.eos_id if origin and eos_id is None else eos_id
        tokenizer = load_tokenizer(origin, eos_id) if origin else BYTES
        bos_id, eos_id = tokenizer.bos_id, tokenizer.eos_id
    return {
        "name": "own batches",
        "fingerprint": batches.fingerprint,
        "tokenizer": _tokenizer_name(origin) if data.tokenizer else None,
        "bos_id": bos_id,
        "eos_id": eos_id,
    }


def batch_keys(batch: Any) -> dict[str, int]:
    """The config keys that describe a batch, as far as they apply to it."""
    keys = {"data.batch_size": count_rows(batch)}
    tokens = batch.get("tokens") if isinstance(batch, Mapping) else None
    shape: tuple[int, ...] = getattr(tokens, "shape", ())
    return keys | {"data.seq_len": shape[-1]} if len(shape) > 1 else keys


def _tokenizer_name(origin: Source | None) -> str:
    return "tokenizer.json" if origin else "bytes"
