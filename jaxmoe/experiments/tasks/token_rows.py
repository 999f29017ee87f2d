"""Finding the tokens that LoRA's base never learnt, whose rows must train too."""

import math
from collections.abc import Collection

import numpy as np
from jaxtyping import Float

from jaxmoe.data.batches import Dataset
from jaxmoe.errors import some
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.trained.base import base_model
from jaxmoe.experiments.trained.stage import EMBEDDING, Stage
from jaxmoe.models import Source
from jaxmoe.models.hf.assets import TOKENIZER
from jaxmoe.models.hf.naming import HEAD, links
from jaxmoe.models.hf.source import open_checkpoint
from jaxmoe.models.weights import Key

# Rows closer than this share of a typical row's distance from the mean count as equal.
# benchmarks/figures.md has the distances in real models.
_NEAR = 0.1
_SAMPLED_TOKENS, _SAMPLED_ROWS, _BLOCK_ROWS = 1 << 22, 4096, 8192


def token_rows(
    config: Config, files: Source, stage: Stage | None, dataset: Dataset, say: Say
) -> dict[str, list[int]]:
    """Return `lora.tokens` as an override, if the data has tokens that the base never learnt.

    A base model's template tokens often share one row. They are then equally likely whatever the
    adapters do, so the model cannot learn to stop.
    """
    if not (config.lora and config.init):
        return {}
    # The rows that an earlier run trained go on training, and this run's data may need more.
    known, before = config.lora.tokens, stage and stage.configs[-1].lora
    inherited = known and before and config.init_adapters == "continue" and known == before.tokens
    if not (known is None or inherited):
        return {}
    if not (names := _added_tokens(files)):
        return {}
    read, scored = _tokens_in(dataset)
    embed, head = _token_tables(config, stage)
    # Embeddings are compared among the data's tokens, and the head's rows among all tokens.
    inputs = untrained_rows(embed, read & names.keys(), among=read)
    untrained = inputs | untrained_rows(head, scored & names.keys())
    if not (new := sorted(untrained.difference(known or ()))):
        return {}
    ids = sorted([*new, *(known or ())])
    say(
        f"The base has not learnt {some([f'{names[token]:.40}' for token in new])}, so their rows "
        f"of the embedding and the head train too: lora.tokens = {ids}."
    )
    return {"lora.tokens": ids}


def _token_tables(config: Config, stage: Stage | None) -> tuple[np.ndarray, np.ndarray]:
    """Read the embedding and the head of LoRA's base, each with a row for every token."""
    if stage and not stage.lineage.base:
        read = stage.weights(config)
        embed = read(EMBEDDING)
        return embed, embed if stage.model.tie_embeddings else read(Key(None, "head/kernel")).T
    source, tensors = open_checkpoint(*base_model(stage.base_config(config) if stage else config))
    (link,) = links({EMBEDDING: (1, 1)}, source.settings["model_type"], source.fused)
    embed = tensors[source.tables[0] if source.config.tie_embeddings else link.tensor].read()
    return embed, tensors[HEAD].read() if HEAD in tensors else embed


def untrained_rows(
    table: Float[np.ndarray, "vocab d"], ids: Collection[int], among: Collection[int] | None = None
) -> set[int]:
    """Return the `ids` whose row is near zero, near the mean, or near another row in `among`."""
    wanted = np.array(sorted(ids), int)
    others = np.arange(len(table)) if among is None else np.array(sorted(among), int)
    mean = table.mean(0, dtype=np.float64).astype(np.float32)
    sample = table[:: math.ceil(len(table) / _SAMPLED_ROWS)].astype(np.float32) - mean
    limit = np.median(np.square(sample).sum(1)) * _NEAR**2
    rows = table[wanted].astype(np.float32) - mean
    squares = np.square(rows).sum(1)
    nearest = np.minimum(squares, np.square(rows + mean).sum(1))
    for start in range(0, len(others), _BLOCK_ROWS):
        numbers = others[start : start + _BLOCK_ROWS]
        block = table[numbers].astype(np.float32) - mean
        distances = squares[:, None] + np.square(block).sum(1) - 2 * rows @ block.T
        distances[wanted[:, None] == numbers] = np.inf
        nearest = np.minimum(nearest, distances.min(1))
    return set(wanted[nearest <= limit].tolist())


def _added_tokens(origin: Source) -> dict[int, str]:
    """Return the text of the tokens that were added to the tokenizer, as a template's are."""
    if TOKENIZER not in dict(origin.assets):
        return {}
    return {i: token.content for i, token in origin.tokenizer().get_added_tokens_decoder().items()}


def _tokens_in(dataset: Dataset) -> tuple[set[int], set[int]]:
    """Return the inputs and the scored labels of one epoch, or of its first millions of tokens."""
    read: set[int] = set()
    scored: set[int] = set()
    rows, length = dataset.batch_size, dataset.train.config.seq_len
    for step in range(math.ceil(min(dataset.train_rows, _SAMPLED_TOKENS / length) / rows)):
        batch = dataset.batch(step)
        tokens, labels, mask = (np.asarray(batch[name]) for name in ("tokens", "labels", "mask"))
        read.update(tokens[mask].tolist())
        scored.update(labels[mask & (labels >= 0)].tolist())
    return read, scored
