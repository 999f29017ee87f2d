"""The tensors of Qwen4's tables of n-grams: their parts, and the constants of their hashes."""

import dataclasses
import functools
import re

import numpy as np

from jaxmoe.errors import UsageError
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.files import StoredTensors
from jaxmoe.models.ngrams import table_hash, table_shape
from jaxmoe.models.weights import Key

_WHOLE = "ngram_embedding.weight"
_PART = "ngram_embedding.shard_{}.weight"


def table_part(key: Key, config: TransformerConfig) -> tuple[str, int]:
    """Return the tensor that holds the part `ngrams/TABLE/table/PART`, and its number of rows."""
    table, part = map(int, key.name.split("/")[1::2])
    rows, length = table_hash(config, table).rows, table_shape(config, table)[1]
    return _prefixes(config)[table] + _PART.format(part), min(length, rows - part * length)


def hash_tensors(config: TransformerConfig) -> dict[str, np.ndarray]:
    """Return the hashes' constants, which a checkpoint stores although its config decides them."""
    tensors = {}
    for table, prefix in enumerate(_prefixes(config)):
        multipliers, primes, offsets, _ = table_hash(config, table)
        tensors[f"{prefix}layer_multipliers"] = np.array(multipliers, np.int64)
        tensors[f"{prefix}ngram_heads_vocab_sizes"] = np.array(primes, np.int64)
        tensors[f"{prefix}ngram_heads_offsets"] = np.array(offsets, np.int64)
    return tensors


def weights_only(tensors: StoredTensors, config: TransformerConfig) -> StoredTensors:
    """Check and drop the hashes' constants, and cut a table that is stored whole into its parts."""
    if not config.ngrams:
        return tensors
    constants, kept = hash_tensors(config), {}
    tables = {prefix + _WHOLE: table for table, prefix in enumerate(_prefixes(config))}
    for name, tensor in tensors.items():
        plain = re.sub(r"^model\.language_model\.", "model.", name)
        if (expected := constants.get(plain)) is not None:
            if tensor.shape != expected.shape or not np.array_equal(tensor.read(), expected):
                raise UsageError(
                    f"{name} in {tensor.file} is not what config.json's seed, vocab_size and "
                    "ngram_vocab_size_base give. Check that both come from one model."
                )
        elif plain in tables and len(tensor.shape) == 2:
            length = table_shape(config, tables[plain])[1]
            for part, start in enumerate(range(0, tensor.shape[0], length)):
                rows = range(tensor.shape[0])[start : start + length]
                kept[name.removesuffix(_WHOLE) + _PART.format(part)] = dataclasses.replace(
                    tensor,
                    shape=(len(rows), tensor.shape[1]),
                    read=functools.partial(tensor.read, rows=rows),  # type: ignore[call-arg]
                )
        else:
            kept[name] = tensor
    return kept


def _prefixes(config: TransformerConfig) -> list[str]:
    layers = config.ngrams.layers if config.ngrams else ()
    return [f"model.layers.{layer}.ple.ple_embedding." for layer in layers]
