"""The data that pruning is calibrated on, and the held-out data that it is checked on.

Both are read and split as in training, so the run that heals the model holds out the same part.
"""

import dataclasses
import math
from typing import Any

from jax.sharding import Mesh

from jaxmoe.data.batches import Rows
from jaxmoe.data.packing import PackedCorpus
from jaxmoe.errors import UsageError
from jaxmoe.experiments.architecture import check_length, describe
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.dataset import load_data, tokenizer_files
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.trained.overlap import describe_held_out
from jaxmoe.experiments.trained.saliency import count_tokens, sample_rows
from jaxmoe.experiments.trained.saved_run import SavedRun
from jaxmoe.experiments.trained.sources import check_memory
from jaxmoe.mesh import MeshShape
from jaxmoe.models import Source, TransformerConfig

_BATCH_TOKENS = 4096
_HELD_OUT_SHARE = 0.25  # of the tokens that are measured
_LEAST_LOAD = 64  # tokens that the average expert must serve, from each source


def equal_mixture(paths: list[str], always: bool = False) -> dict[str, Any]:
    """Return the config keys that mix these paths in equal shares, or `always` even one path."""
    if not paths:
        raise UsageError("There is no data to prune for. Give it with --data.")
    if len(paths) == 1 and not always:
        return {"data.path": paths[0]}
    return {"data.sources": [{"path": path} for path in paths]}


def calibration_rows(
    config: Config,
    names: list[str],
    model: TransformerConfig,
    source: Source,
    run: SavedRun | None,
    mesh: Mesh,
    tokens: int,
    say: Say,
) -> tuple[dict[str, Rows], dict[str, Rows]]:
    """Sample up to `tokens` of each source's training rows, and fewer of its held-out rows.

    `names` are those of the config's sources, and `source` has the model's tokenizer. If the model
    is a `run`, `say` is told of any held-out documents that it was trained on.
    """
    given, context = config.given_keys(), MeshShape.of(mesh).context
    describe(model).check_context(context)
    files, one_row = tokenizer_files(config, source, None), config.replace({"data.batch_size": 1})
    fit = "data.seq_len" not in given
    dataset = load_data(one_row, model.vocab_size, files, None, say, fit, any_kind=True)[0]
    length = dataset.train.config.seq_len
    check_length(length, context)
    size = config.data.batch_size if "data.batch_size" in given else max(_BATCH_TOKENS // length, 1)
    size += -size % (mesh.size // context)
    check_memory(config, model, size, length, mesh)

    def sample(rows: Rows, tokens: float) -> Rows:
        table = rows.corpus.config.model_copy(update={"batch_size": size})
        corpus = dataclasses.replace(rows.corpus, config=table)
        return sample_rows(dataclasses.replace(rows, corpus=corpus), tokens)

    measured, held_out = {}, {}
    for name, part in zip(names, dataset.sources, strict=True):
        measured[name] = sample(part.train, tokens)
        _check_enough(name, measured[name], model, measured[name].count < part.train.count)
        if not (held := dataset.held_out or part.held_out):
            raise UsageError(
                f"Nothing of {name} is held out, so the pruned model cannot be checked. Give more "
                "data, or other data to check it on with --set data.eval_path=PATH."
            )
        label = held.corpus.name if dataset.held_out else name
        held_out[label] = sample(held, tokens * _HELD_OUT_SHARE)
    for line in describe_held_out(run, dataset) if run else ():
        say(line)
    return measured, held_out


def are_pairs(rows: Rows) -> bool:
    return isinstance(rows.corpus, PackedCorpus) and rows.corpus.paired


def _check_enough(name: str, rows: Rows, model: TransformerConfig, has_more: bool) -> None:
    """Refuse a source that is too small for its scores to be more than noise."""
    router: Any = model.router
    experts = max(kind.num_experts for kind in model.layers)
    if (found := count_tokens(rows)) < (needed := math.ceil(_LEAST_LOAD * experts / router.k)):
        raise UsageError(
            f"{found:,} tokens of {name} are too few to rank {experts} experts. It takes "
            f"{needed:,} for the average expert to serve {_LEAST_LOAD}. "
            f"{'Raise --tokens' if has_more else 'Give more data'}."
        )
