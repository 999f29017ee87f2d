"""A finished model's cross-entropy on any data, and how much of that data it was trained on."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxmoe.data.batches import Dataset, Rows
from jaxmoe.data.config import DataConfig, anchored, as_tuple
from jaxmoe.data.files import find_files
from jaxmoe.data.holdout import Tokenized, digest_of, digests_of
from jaxmoe.data.packing import TEXT_LENGTH, Examples, PackedCorpus, suitable_length
from jaxmoe.data.store import CACHE_FROM_BYTES
from jaxmoe.distributed.devices import device_memory
from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.architecture import check_length, describe
from jaxmoe.experiments.config import Config, load_config
from jaxmoe.experiments.config.loading import dotted_items
from jaxmoe.experiments.dataset import evaluation_data, load_data, tokenizer_files
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.trained.loading import as_run, default_precision
from jaxmoe.experiments.trained.preferences import PairEvaluation, pair_sums
from jaxmoe.experiments.trained.saved_run import SavedRun, Step, saved_run
from jaxmoe.mesh import MeshShape, total
from jaxmoe.models import Transformer, TransformerConfig, from_hf, lm_loss, read_source
from jaxmoe.models.hf.files import PathOrName
from jaxmoe.models.inference import InferenceModel, default_mesh, shard_for_inference
from jaxmoe.utils.dtypes import DTYPES
from jaxmoe.utils.units import format_bytes

BATCH_SIZE = 4  # rows, for a model that is not a run
_READING_KEYS = ("text_key", "prompt_key", "answer_key", "eos_id", "exclude", "isolate_documents")
_UNUSED_DATA_KEYS = ("data.path", "data.sources", "data.eval_path", "data.holdout")
_HOLDING_KEYS = ("lora.quantize", "lora.offload")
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
    data: PathOrName | Sequence[PathOrName],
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
        data: Files, folders or globs, in any format that training reads.
        mesh: By default the one that is set, or else one device. With a `context`, devices share
            each row. The stages of a `pipeline` just take different rows.
        step: A run's checkpoint, or "best". By default the newest.
        revision: A hub model's branch, tag or commit.
        overrides: `precision`, `kernel`, `lora.quantize`, `lora.offload` and keys of `[data]`, such
            as `{"data.seq_len": 512}`.
        say: Gets lines on what was read, and on how much of it a run was trained on.
    """
    mesh = mesh or default_mesh()
    load: Callable[..., Transformer]
    if run := as_run(run_or_model, step, revision):
        saved = saved_run(run, step)
        load, config, model_config, source = saved.load, saved.config, saved.model, saved.init
    else:
        source = read_source(run_or_model, revision=revision)
        load = functools.partial(from_hf, run_or_model, revision=source.commit)
        config, model_config = _default_config(run_or_model, mesh), source.config
    overrides = dict(dotted_items(overrides or {}))
    held = _holding(overrides)
    context = MeshShape.of(mesh).context
    describe(model_config).check_context(context)
    trained, config = config, _for_evaluation(config, data, overrides)
    tokenizer = tokenizer_files(config, source, RunFolder(run) if run else None)
    loader, table, parsed = evaluation_data(config, model_config.vocab_size, tokenizer, say)

    length = table.seq_len
    if "data.seq_len" not in overrides:
        limit = source.settings.get("max_position_embeddings") if source else trained.data.seq_len
        length = _length(parsed, limit, context, bool(table.too_long), say)
    check_length(length, context)
    rows = table.batch_size
    if "data.batch_size" not in overrides:
        rows = max(trained.data.seq_len * rows // trained.microbatches // length, 1)
    rows += -rows % (mesh.size // context)
    _check_memory(config, model_config, rows, length, mesh)
    table = table.model_copy(update={"seq_len": length, "batch_size": rows})
    corpus = loader.lay_out(parsed, table)  # bad data is refused before a weight is read
    if run:
        _say_differences(trained.data, config.data, overrides, say)
        files = [file.path for file in parsed.tokens.files]
        if overlap := describe_overlap(saved, files, table.text_key):
            say(overlap)

    model = load(mesh, dtype=config.precision, kernel=config.kernel, packed=True, **held)
    placed = shard_for_inference(model, mesh, splits_rows=True)
    del model
    paired = isinstance(corpus, PackedCorpus) and corpus.paired
    sums = []
    with jax.set_mesh(placed.mesh):
        for batch in Rows(corpus, 0, corpus.rows).batches():
            arrays = placed.place_batch({name: np.asarray(batch[name]) for name in batch})
            sums.append(jax.device_get((pair_sums if paired else _sums)(placed, arrays)))
    nll, tokens, *counts = np.sum(sums, axis=0, dtype=float).tolist()
    if not tokens:
        raise UsageError(f"{data} has no token to score. Give a file with some text or answers.")
    if not (loss := nll / tokens) < _LARGEST_EXPONENT:
        raise RunError(
            f"The loss is {loss:g}. In fp16, set precision to bf16 or fp32; otherwise the model's "
            "weights have diverged."
        )
    result = Evaluation(loss, math.exp(loss), int(tokens))
    return PairEvaluation(*result, counts[0] / counts[1], int(counts[1])) if paired else result


def _holding(overrides: dict[str, Any]) -> dict[str, Any]:
    """Take from `overrides` how the weights are held, which a model without adapters may choose."""
    given = {key: overrides.pop(key) for key in _HOLDING_KEYS if key in overrides}
    lora = load_config(None, given).lora if given else None
    return lora.given("rank") if lora else {}


def _default_config(model: PathOrName, mesh: Mesh) -> Config:
    sizes = {"data.seq_len": TEXT_LENGTH, "data.batch_size": BATCH_SIZE}
    precision = default_precision(model, None, mesh)
    return load_config(None, {"init": os.fspath(model), "precision": precision, **sizes})


def _for_evaluation(
    config: Config, data: PathOrName | Sequence[PathOrName], overrides: Mapping[str, Any]
) -> Config:
    """Point `config` at `data`, and unset the keys that would change which tokens are scored."""
    unset = dict.fromkeys(("data.sources", "data.eval_path", "data.train_on", "data.too_long"))
    if config.data.text_key == "text":  # a run stores its defaults, which the user never chose
        unset["data.text_key"] = None
    config = config.replace({"data.path": anchored(data, None), **unset}).replace(overrides)
    for key in overrides:
        reads_data = key.startswith("data.") and not key.startswith(_UNUSED_DATA_KEYS)
        if not (reads_data or key in ("precision", "kernel")):
            raise UsageError(
                f"{key} cannot be set in an evaluation. It takes precision, kernel, lora.quantize, "
                "lora.offload and the keys that say how data is read, such as data.seq_len."
            )
    return config


def _length(parsed: Tokenized, limit: int | None, context: int, shortens: bool, say: Say) -> int:
    """Choose the sequence length from the data and the model's `limit`, as for a run's base."""
    if not isinstance(parsed, Examples):
        return min(TEXT_LENGTH, limit or TEXT_LENGTH)
    longest = parsed.tokens.notes["positions" if parsed.paired else "longest"]
    if limit and longest > limit and shortens:
        return limit * (1 + parsed.paired)
    if limit and longest > limit:
        say(f"The longest example has {longest:,} tokens, and the model was made for {limit:,}.")
    length = suitable_length(parsed, None)
    return length + -length % context


def _check_memory(
    config: Config, model: TransformerConfig, rows: int, length: int, mesh: Mesh
) -> None:
    """Refuse a batch for which even one layer's activations do not fit."""
    widest = max(model.d_hidden if kind.num_experts else model.dense_size for kind in model.layers)
    width = np.dtype(DTYPES[config.precision]).itemsize
    need = rows * length // mesh.size * width * (6 * model.d_model + 2 * widest)
    if need > (have := device_memory(mesh)):
        raise UsageError(
            f"Batches of {rows:,} x {length:,} tokens need at least {format_bytes(need)} of memory "
            f"a device, but each has {format_bytes(have)}. Lower data.seq_len or data.batch_size "
            "with --set, or let devices share each row with a context in --mesh."
        )


def _say_differences(
    trained: DataConfig, used: DataConfig, overrides: Mapping[str, Any], say: Say
) -> None:
    """Name the run's data settings that the evaluation of another model would not share."""
    if trained.train_on not in (None, "assistant") and "data.train_on" not in overrides:
        say(f"The run trained with data.train_on = {trained.train_on}. To score that, --set it.")
    kept = used.model_dump(include={*_READING_KEYS}, exclude_defaults=True)
    if keys := [f"data.{key} = {kept[key]}" for key in kept if f"data.{key}" not in overrides]:
        say(f"As in the run, {' and '.join(keys)}. Set the same for a model that you compare.")


@jax.jit
def _sums(placed: InferenceModel, batch: dict[str, Array]) -> _Sums:
    """Return a batch's summed cross-entropy, and its number of scored tokens."""

    def on_device(model: Transformer, batch: dict[str, Array]) -> _Sums:
        loss: Any = lm_loss(model, batch)
        return total((loss.metrics["nll"] * loss.weight, loss.weight))

    return placed.on_devices(on_device, (placed.rows,), P())(batch)


def describe_overlap(run: SavedRun, files: Sequence[Path], text_key: str = "text") -> str | None:
    """Say how many of the documents in `files` the run's training data holds, if it holds any.

    The run's data is read again, so large data is searched only for one of its own files.
    """
    training = _training_files(run)
    shared = {*map(os.path.realpath, training)} & {*map(os.path.realpath, files)}
    if not (
        training and (shared or sum(file.stat().st_size for file in training) < CACHE_FROM_BYTES)
    ):
        return None
    # Both sides are read as the run reads, so that equal records give equal tokens.
    paths = {"path": [*map(str, files)], "sources": None, "eval_path": None, "text_key": text_key}
    alone = {**paths, "holdout": 0, "batch_size": 1, "too_long": run.config.data.too_long or "drop"}
    trained, found = (
        _read_as_run(run, run.config),
        _read_as_run(run, run.config.replace({"data": alone})),
    )
    if not trained or trained.fingerprint != run.folder.read_info()["data"].get("fingerprint"):
        changed = "The run was trained on this data, which has changed since"
        return f"{changed}, so it is not known how much of it is new." if shared else None
    if not found:
        return None
    corpus, digests = found.train, _digests(found)
    count, total = int(np.isin(digests, _digests(trained)).sum()), len(digests)
    noun, how = "documents", ", in whole or in part"
    if isinstance(corpus, PackedCorpus):
        noun, how = "examples", ""
        dropped = corpus.tokens.notes["too_long"] * (corpus.config.too_long == "drop")
        noun, total = "answers" if corpus.paired else noun, total + dropped * (1 + corpus.paired)
    if not (count or shared):
        return None
    return (
        f"The run's training data holds {count:,} of these {total:,} {noun} ({count / total:.0%})"
        f"{how}.{' The loss on new data may be higher.' * bool(count)}"
    )


def _training_files(run: SavedRun) -> list[Path]:
    """List the files that the run trains on, or none if they are gone."""
    data, version = run.config.data, run.folder.read_info()["data"].get("reading", 1)
    given = [data.path, *(source.path for source in data.sources or ())]
    paths = [path for each in given for path in as_tuple(each)]
    if not paths or "batches" in run.folder.own_parts():
        return []
    try:
        return find_files(paths, data.exclude, as_tuple(data.eval_path), version).train
    except UsageError:
        return [Path(path) for path in paths if os.path.isfile(path)]


def _read_as_run(run: SavedRun, config: Config) -> Dataset | None:
    """Read data as the run would, or return None if that fails."""
    origin = tokenizer_files(config, run.init, run.folder)
    try:
        with warnings.catch_warnings(action="ignore"):
            return load_data(config, run.model.vocab_size, origin, run.folder, lambda _: None)[0]
    except (UsageError, RunError):
        return None


def _digests(dataset: Dataset) -> np.ndarray:
    return np.array(
        [d for source in dataset.sources for d in _trained_digests(source.train)], np.int64
    )


def _trained_digests(rows: Rows) -> Iterator[int]:
    """Yield the digest of each document that has a part in `rows`."""
    corpus = rows.corpus
    if isinstance(corpus, PackedCorpus):
        for row in rows.numbers(np.arange(rows.count)).tolist():
            yield from (digest_of(example.tokens) for example in corpus.examples(row))
    else:
        yield from digests_of(corpus).tolist()
        yield from corpus.tokens.notes.get("shortened", ())
