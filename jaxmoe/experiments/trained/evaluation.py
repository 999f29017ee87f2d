"""A finished model's cross-entropy on any data."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxmoe.data.batches import Rows
from jaxmoe.data.packing import PackedCorpus
from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.trained.preferences import PairEvaluation, pair_sums
from jaxmoe.experiments.trained.saved_run import Step
from jaxmoe.experiments.trained.sources import Data, Sources, read_sources
from jaxmoe.mesh import total
from jaxmoe.models import Transformer, lm_loss
from jaxmoe.models.hf.files import PathOrName
from jaxmoe.models.inference import InferenceModel
from jaxmoe.utils.progress import progress

_LARGEST_EXPONENT = 709  # `exp` overflows above it

_Sums = tuple[Float[Array, ""], Int[Array, ""]]


class Evaluation(NamedTuple):
    """The result of `jaxmoe eval`.

    Attributes:
        loss: The mean cross-entropy in nats, without the router's losses.
        perplexity: `exp(loss)`.
        tokens: How many tokens were scored.

    Examples:
        >>> from jaxmoe.experiments.run import Evaluation
        >>> Evaluation(loss=0.0, perplexity=1.0, tokens=8)._asdict()
        {'loss': 0.0, 'perplexity': 1.0, 'tokens': 8}
    """

    loss: float
    perplexity: float
    tokens: int


def evaluate_model(
    run_or_model: PathOrName,
    data: Data,
    *,
    mesh: Mesh | None = None,
    step: Step | None = None,
    revision: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    say: Say = lambda _: None,
) -> Evaluation | PairEvaluation:
    """Measure the mean cross-entropy over all of a text, or over the answers of conversations.

    A run and its base are scored on the same tokens, and none is left out. On preference pairs it
    scores the chosen answers, and adds the `accuracy` over its `pairs`.

    Args:
        run_or_model: As in `load`.
        data: Files, folders or globs, in any format that training reads. Each is read by itself.
        mesh: By default the one that is set, or else one device. With a `context`, devices share
            each row. The stages of a `pipeline` just take different rows.
        step: A run's checkpoint, or "best". By default the newest.
        revision: A hub model's branch, tag or commit.
        overrides: `precision`, `kernel`, `lora.quantize`, `lora.offload` and keys of `[data]`, such
            as `{"data.seq_len": 512}`.
        say: Gets lines on what was read, and on how much of it a run was trained on.
    """
    sources = read_sources(
        run_or_model, data, mesh=mesh, step=step, revision=revision, overrides=overrides, say=say
    )
    return combine(evaluate_sources(sources, say).values())


def evaluate_sources(sources: Sources, say: Say) -> dict[str, Evaluation | PairEvaluation]:
    """Score each source, and say how much of it a run was trained on."""
    for line in sources.overlaps():
        say(line)
    placed = sources.place()
    return {name: score(placed, rows) for name, rows in sources.rows.items()}


def score(placed: InferenceModel, rows: Rows) -> Evaluation | PairEvaluation:
    """Measure a model's mean cross-entropy on `rows`."""
    paired = isinstance(rows.corpus, PackedCorpus) and rows.corpus.paired
    sums = np.zeros(4 if paired else 2)
    with jax.set_mesh(placed.mesh), progress("evaluating", rows.count, "rows") as advance:
        for batch in rows.batches():
            arrays = placed.place_batch({name: np.asarray(batch[name]) for name in batch})
            sums += jax.device_get((pair_sums if paired else _sums)(placed, arrays))
            advance(rows.corpus.config.batch_size)
    if not sums[1]:
        name = rows.corpus.name
        raise UsageError(f"{name} has no token to score. Give a file with some text or answers.")
    return _evaluation(*sums.tolist())


def combine(parts: Collection[Evaluation | PairEvaluation]) -> Evaluation | PairEvaluation:
    """Pool evaluations by token. The result has an accuracy only if all of them are of pairs."""
    if len(parts) == 1:
        return next(iter(parts))
    pairs = [part for part in parts if isinstance(part, PairEvaluation)]
    nll, tokens = sum(p.loss * p.tokens for p in parts), sum(p.tokens for p in parts)
    if len(pairs) < len(parts):
        return _evaluation(nll, tokens)
    wins = sum(part.accuracy * part.pairs for part in pairs)
    return _evaluation(nll, tokens, wins, sum(part.pairs for part in pairs))


def _evaluation(
    nll: float, tokens: float, wins: float = 0, pairs: float = 0
) -> Evaluation | PairEvaluation:
    if not (loss := nll / tokens) < _LARGEST_EXPONENT:
        raise RunError(
            f"The loss is {loss:g}. In fp16, set precision to bf16 or fp32; otherwise the model's "
            "weights have diverged."
        )
    result = Evaluation(loss, math.exp(loss), int(tokens))
    return PairEvaluation(*result, wins / pairs, int(pairs)) if pairs else result


@jax.jit
def _sums(placed: InferenceModel, batch: dict[str, Array]) -> _Sums:
    """Return a batch's summed cross-entropy, and its number of scored tokens."""

    def on_device(model: Transformer, batch: dict[str, Array]) -> _Sums:
        loss: Any = lm_loss(model, batch)
        return total((loss.metrics["nll"] * loss.weight, loss.weight))

    return placed.on_devices(on_device, (placed.rows,), P())(batch)
