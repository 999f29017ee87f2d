"""Turning the `[data]` table into a `Dataset`: reading each source, and holding data out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxmoe.data.batches import Dataset, DataSource, Rows
from jaxmoe.data.config import DATA_VERSION, DataConfig, SourceConfig, as_tuple
from jaxmoe.data.corpus import Corpus
from jaxmoe.data.holdout import Reserved, Tokenized, hold_out
from jaxmoe.data.hub import data_name, hub_data
from jaxmoe.data.legacy_splits import legacy_document_split
from jaxmoe.data.loader import CorpusLoader
from jaxmoe.data.packing import suitable_length
from jaxmoe.data.vocabulary import Vocabulary
from jaxmoe.errors import RunError, UsageError
from jaxmoe.utils.progress import heartbeat


@heartbeat("preparing the data")
def load_dataset(
    config: DataConfig,
    vocabulary: Vocabulary,
    *,
    seed: int,
    say: Callable[[str], None] = lambda _: None,
    version: int = DATA_VERSION,
    fit: bool = False,
    pairs: bool | None = False,
) -> Dataset:
    """Find, tokenize and split the data. `version` is the data pipeline's.

    With `fit`, `seq_len` is chosen from the data, and is the same for all corpora. With `pairs`,
    the data is preference pairs, and with None it may be.
    """
    if config.path and config.sources:
        raise UsageError("data.path and data.sources both name the data. Remove one of them.")
    loader = CorpusLoader(vocabulary, say, version, pairs)
    dataset = _dataset(loader, config, seed, fit)
    sources, length = dataset.sources, dataset.train.config.seq_len
    too_few = dataset.train_rows < config.batch_size and not dataset.whole_epochs
    if too_few or not all(s.train.count for s in sources):
        raise UsageError(
            f"{dataset.name} is too short: its {dataset.size:,} tokens make "
            f"{dataset.train_rows:,} training sequences of length {length}. A batch needs "
            f"{config.batch_size}, and every source must have at least one. Give more data, or "
            "lower data.batch_size or data.seq_len."
        )
    loader.warn_of_unused_keys(config)
    return dataset


@dataclass(frozen=True)
class _Parsed:
    """A source's tokens, before they are cut or packed into rows.

    `held` is its held-out data. `unused` lists the files of each split that is neither trained on
    nor evaluated, such as the test split, and `files` those of `train` and `held`.
    """

    config: DataConfig
    train: Tokenized
    held: Tokenized | None = None
    unused: Sequence[Sequence[Path]] = ()
    files: Sequence[Path] = ()


def _dataset(loader: CorpusLoader, config: DataConfig, seed: int, fit: bool) -> Dataset:
    given = config.sources or [SourceConfig(config.path) if config.path else None]
    names = _source_names(config.sources) if config.sources else [""]
    parsed = [_parse_source(loader, config, source) for source in given]
    eval_data = None
    if config.eval_path:
        alike = parsed[0].files if len(parsed) == 1 else ()
        eval_data = parse_whole(loader, as_tuple(config.eval_path), config, alike)
    if fit:
        parts = [eval_data, *(data for each in parsed for data in (each.train, each.held))]
        limit = loader.vocabulary.max_length
        length = {"seq_len": max(suitable_length(data, limit) for data in parts if data)}
        config = config.model_copy(update=length)
        parsed = [replace(each, config=each.config.model_copy(update=length)) for each in parsed]
    if loader.version >= 3:
        parsed = _hold_out_documents(loader, parsed, eval_data)
    sources = [
        DataSource(name, source.weight if source else 1, *_lay_out(loader, each))
        for name, source, each in zip(names, given, parsed, strict=True)
    ]
    # Fingerprinted, since a run that lost its validation split would hold out what it trained on.
    held = [each.held for each in parsed if each.held and loader.version >= 3]
    marks = tuple(data.tokens.notes["fingerprint"] for data in held)
    held_out = _all_rows(loader.lay_out(eval_data, config)) if eval_data else None
    whole_epochs = loader.vocabulary.pretrained and loader.version >= 3 and len(sources) == 1
    return Dataset(sources, held_out, seed, config.batch_size, marks, whole_epochs)


def parse_whole(
    loader: CorpusLoader, paths: Sequence[str], config: DataConfig, alike: Sequence[Path] = ()
) -> Tokenized:
    """Tokenize data for evaluation: the validation split, or else the test split, or else all."""
    name, found = data_name(paths), loader.find(paths, config, evaluating=True)
    files = found.validation or found.test or found.train
    unused = sorted({*found.train, *found.test, *found.skipped} - {*files})
    loader.report_unused(name, unused)
    return loader.parse(name, files, config, alike)


def _all_rows(corpus: Corpus) -> Rows:
    return Rows(corpus, 0, corpus.rows)


def _source_names(sources: Sequence[SourceConfig]) -> list[str]:
    """Name each source for the metrics, by default after its path's last literal part."""
    names = []
    for source in sources:
        path = as_tuple(source.path)[0]
        parts = Path(path.partition("@")[0] if hub_data(path) else path).parts
        plain = [part for part in parts if not {*part} & {*"*?["}]
        names.append(source.name or (plain or parts or ["."])[-1])
    return [f"{n}-{i}" if names.count(n) > 1 else n for i, n in enumerate(names, 1)]


def _parse_source(loader: CorpusLoader, config: DataConfig, source: SourceConfig | None) -> _Parsed:
    """Tokenize a source and its validation split. Without a source, use the built-in text."""
    if source is None:
        return _Parsed(config, loader.builtin(config))
    if source.text_key:
        config = config.model_copy(update={"text_key": source.text_key})
    paths = as_tuple(source.path)
    name, found = data_name(paths), loader.find(paths, config)
    validation = found.validation if _holds_out(config) else []
    unused = [found.test, [] if validation else found.validation]
    loader.report_unused(name, found.skipped + unused[0] + unused[1])
    train, held = loader.parse(name, found.train, config, validation), None
    if validation:
        loader.say("Holding out the validation split.")
        held = loader.parse(f"the validation split of {name}", validation, config, found.train)
    return _Parsed(config, train, held, list(filter(None, unused)), found.train + validation)


def _holds_out(config: DataConfig) -> bool:
    return bool(config.holdout and not config.eval_path)


def _hold_out_documents(
    loader: CorpusLoader, parsed: list[_Parsed], eval_data: Tokenized | None
) -> list[_Parsed]:
    """Choose each source's held-out documents, and remove their copies from every source."""
    reserved, quiet = Reserved(), replace(loader, say=lambda _: None, seen=set())
    for data in filter(None, [eval_data, *(each.held for each in parsed)]):
        reserved.add(data)
    for each in parsed:
        loader.check_lengths(each.train, each.config)
        for files in each.unused:
            try:
                reserved.add(quiet.parse(str(files[0]), list(files), each.config, each.files))
            except (UsageError, RunError) as error:  # as for a test split without answers
                loader.say(f"Could not check the data for duplicates of {files[0].name}: {error}")

    def chosen(each: _Parsed) -> Tokenized | None:
        by_row = each.config.holdout_documents is False and isinstance(each.train, Corpus)
        if each.held or by_row or not _holds_out(each.config):
            return None
        return hold_out(each.train, each.config, reserved, loader.say)

    result = []
    for each, held in zip(parsed, list(map(chosen, parsed)), strict=True):
        train, removed = reserved.remove_from(each.train)
        count = held.tokens.notes["documents"] if held else 0
        loader.report_held_out(train, count, removed - count)
        result.append(replace(each, train=train, held=held or each.held))
    return result


def _lay_out(loader: CorpusLoader, parsed: _Parsed) -> tuple[Rows, Rows | None]:
    """Make a source's training rows and its held-out rows."""
    config, corpus = parsed.config, loader.lay_out(parsed.train, parsed.config)
    count = min(max(1, int(config.holdout * corpus.rows)), config.holdout_rows) * _holds_out(config)
    held, is_text = None, isinstance(parsed.train, Corpus)
    by_document = config.holdout_documents
    if by_document is None:
        by_document = bool(config.sources) or loader.version >= 3
    if parsed.held:
        held = loader.lay_out(parsed.held, config, needed=not config.too_long)
    elif loader.version >= 3:
        count *= is_text and not by_document
    elif count and by_document and is_text and corpus.rows > 1:
        corpus, held = legacy_document_split(corpus, count * config.seq_len)
    if held:
        count = min(held.rows, config.holdout_rows)
        return _all_rows(corpus), Rows(held, 0, count) if count else None
    return Rows(corpus, count, corpus.rows - count), Rows(corpus, 0, count) if count else None
