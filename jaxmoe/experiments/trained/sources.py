"""A finished model with the data to measure it on, for `eval`, `experts` and `prune`."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxmoe.data.batches import Rows
from jaxmoe.data.config import DataConfig, SourceConfig, anchored, as_tuple
from jaxmoe.data.holdout import Tokenized
from jaxmoe.data.packing import TEXT_LENGTH, Examples, PackedCorpus, suitable_length
from jaxmoe.distributed.devices import device_memory
from jaxmoe.errors import UsageError
from jaxmoe.experiments.architecture import check_length, describe
from jaxmoe.experiments.config import Config, load_config
from jaxmoe.experiments.config.loading import dotted_items
from jaxmoe.experiments.dataset import evaluation_data, tokenizer_files
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.trained.loading import as_run, default_precision
from jaxmoe.experiments.trained.overlap import describe_overlap
from jaxmoe.experiments.trained.saved_run import SavedRun, Step, saved_run
from jaxmoe.mesh import MeshShape
from jaxmoe.models import Transformer, TransformerConfig, from_hf, read_source
from jaxmoe.models.hf.files import PathOrName
from jaxmoe.models.inference import InferenceModel, default_mesh, shard_for_inference
from jaxmoe.utils.dtypes import DTYPES
from jaxmoe.utils.units import format_bytes

BATCH_SIZE = 4  # rows, for a model that is not a run
READING_KEYS = ("text_key", "prompt_key", "answer_key", "eos_id", "exclude", "isolate_documents")
_UNUSED_DATA_KEYS = ("data.path", "data.sources", "data.eval_path", "data.holdout")
_HOLDING_KEYS = ("lora.quantize", "lora.offload")

Data = PathOrName | Sequence[PathOrName]


@dataclass(frozen=True)
class Sources:
    """Data that is ready for a model whose weights have not been read yet.

    Attributes:
        rows: All of each source, by its name, in batches that suit the mesh.
        load: Reads the weights. It takes `from_hf`'s options.
        run: The run's checkpoint, if the model is a run.
    """

    rows: dict[str, Rows]
    model: TransformerConfig
    mesh: Mesh
    load: Callable[..., Transformer]
    run: SavedRun | None

    def place(self, model: Transformer | None = None) -> InferenceModel:
        """Shard a model for these rows: by default the one that `load` reads."""
        model = self.load() if model is None else model
        return shard_for_inference(model, self.mesh, splits_rows=True)

    def overlaps(self) -> Iterator[str]:
        """Yield a line for each source that the run was trained on, in whole or in part."""
        for name, rows in self.rows.items():
            files = [file.path for file in rows.corpus.tokens.files]
            if self.run and (
                line := describe_overlap(self.run, files, rows.corpus.config.text_key)
            ):
                yield f"{name}: {line}" if len(self.rows) > 1 else line


def read_sources(
    run_or_model: PathOrName,
    data: Data,
    *,
    mesh: Mesh | None = None,
    step: Step | None = None,
    revision: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    say: Say = lambda _: None,
    check: Callable[[TransformerConfig], None] = lambda _: None,
) -> Sources:
    """Read each path in `data` as a source of its own, and no weight yet.

    `check` may refuse the model, before any data is read. The rest is as in `evaluate_model`.
    """
    mesh, saved = mesh or default_mesh(), None
    load: Callable[..., Transformer]
    if run := as_run(run_or_model, step, revision):
        saved = saved_run(run, step)
        load, trained, model, source = saved.load, saved.config, saved.model, saved.init
    else:
        source = read_source(run_or_model, revision=revision)
        load = functools.partial(from_hf, run_or_model, revision=source.commit)
        trained, model = _default_config(run_or_model, mesh), source.config
    check(model)
    given = dict(dotted_items(overrides or {}))
    held = _holding(given)
    context = MeshShape.of(mesh).context
    describe(model).check_context(context)
    configs = {name: _for_evaluation(trained, path, given) for name, path in _named(data).items()}
    first = next(iter(configs.values()))
    tokenizer = tokenizer_files(first, source, RunFolder(run) if run else None)
    limit = source.settings.get("max_position_embeddings") if source else trained.data.seq_len

    sets_keys = "data.answer_key" in given

    def read(config: Config) -> Rows:
        if config.data.named_keys and (len(configs) > 1 or not sets_keys):
            config = _as_part_of_a_mixture(config)
        loader, table, parsed = evaluation_data(config, model.vocab_size, tokenizer, say)
        length, rows = table.seq_len, table.batch_size
        if "data.seq_len" not in given:
            length = _length(parsed, limit, context, bool(table.too_long), say)
        check_length(length, context)
        if "data.batch_size" not in given:
            rows = max(trained.data.seq_len * rows // trained.microbatches // length, 1)
        rows += -rows % (mesh.size // context)
        check_memory(config, model, rows, length, mesh)
        table = table.model_copy(update={"seq_len": length, "batch_size": rows})
        corpus = loader.lay_out(parsed, table)
        return Rows(corpus, 0, corpus.rows)

    sources = {name: read(config) for name, config in configs.items()}
    packed = (isinstance(rows.corpus, PackedCorpus) for rows in sources.values())
    if sets_keys and len(sources) > 1 and first.data.named_keys and not any(packed):
        raise UsageError(
            f"No --data has the keys {' and '.join(first.data.named_keys)}. Correct "
            "data.prompt_key and data.answer_key."
        )
    if run:
        _say_differences(trained.data, first.data, given, say)
    held |= {"dtype": first.precision, "kernel": first.kernel, "packed": True}
    return Sources(sources, model, mesh, functools.partial(load, mesh, **held), saved)


def _named(data: Data) -> dict[str, str]:
    """Name each distinct path by its last part, or by as many parts as tell it from the others."""
    typed = [data] if isinstance(data, str | os.PathLike) else data
    if not typed:
        raise UsageError("There is no data to evaluate. Give it with --data.")
    paths = {os.path.realpath(path): path for path in anchored(typed, None)}.values()
    parts = {path: Path(path).parts or (path,) for path in paths}

    def name(path: str) -> str:
        if not os.path.isabs(path):  # a hub name
            return path
        own, others = parts[path], [parts[other] for other in parts if other != path]
        least = 2 if "*" in own[-1] else 1  # `*.jsonl` says little without its folder
        for size in range(least, len(own)):
            if all(other[-size:] != own[-size:] for other in others):
                return os.path.join(*own[-size:])
        return path

    return {name(path): path for path in parts}


def _holding(overrides: dict[str, Any]) -> dict[str, Any]:
    """Take from `overrides` how the weights are held, which a model without adapters may choose."""
    given = {key: overrides.pop(key) for key in _HOLDING_KEYS if key in overrides}
    lora = load_config(None, given).lora if given else None
    return lora.given("rank") if lora else {}


def _default_config(model: PathOrName, mesh: Mesh) -> Config:
    sizes = {"data.seq_len": TEXT_LENGTH, "data.batch_size": BATCH_SIZE}
    precision = default_precision(model, None, mesh)
    return load_config(None, {"init": os.fspath(model), "precision": precision, **sizes})


def _for_evaluation(config: Config, path: str, overrides: Mapping[str, Any]) -> Config:
    """Point `config` at `path`, and unset the keys that would change which tokens are scored."""
    unset = dict.fromkeys(("data.sources", "data.eval_path", "data.train_on", "data.too_long"))
    if config.data.text_key == "text":  # a run stores its defaults, which the user never chose
        unset["data.text_key"] = None
    config = config.replace({"data.path": path, **unset}).replace(overrides)
    for key in overrides:
        reads_data = key.startswith("data.") and not key.startswith(_UNUSED_DATA_KEYS)
        if not (reads_data or key in ("precision", "kernel")):
            raise UsageError(
                f"{key} cannot be set in an evaluation. It takes precision, kernel, lora.quantize, "
                "lora.offload and the keys that say how data is read, such as data.seq_len."
            )
    return config


def _as_part_of_a_mixture(config: Config) -> Config:
    """Let records lack `prompt_key` and `answer_key`, which may be meant for other data."""
    sources = (SourceConfig(as_tuple(config.data.path)),)
    return config.model_copy(update={"data": config.data.model_copy(update={"sources": sources})})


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


def check_memory(
    config: Config, model: TransformerConfig, rows: int, length: int, mesh: Mesh
) -> None:
    """Refuse a batch for which even one layer's activations do not fit."""
    widest = model.widest_hidden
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
    kept = used.model_dump(include={*READING_KEYS}, exclude_defaults=True)
    if keys := [f"data.{key} = {kept[key]}" for key in kept if f"data.{key}" not in overrides]:
        say(f"As in the run, {' and '.join(keys)}. Set the same for a model that you compare.")
