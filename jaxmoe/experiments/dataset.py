"""Reading a config's data with its model's tokenizer and special tokens."""

import dataclasses
import datetime
import functools
import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from jaxmoe.data.batches import Dataset
from jaxmoe.data.chat import Chat
from jaxmoe.data.chat.legacy import LegacyChat, legacy_source
from jaxmoe.data.config import DATA_VERSION, DataConfig, as_tuple
from jaxmoe.data.holdout import Tokenized
from jaxmoe.data.hub import HubData, hub_data
from jaxmoe.data.loader import CorpusLoader
from jaxmoe.data.packing import PackedCorpus
from jaxmoe.data.sources import load_dataset, parse_whole
from jaxmoe.data.tokenizer import BYTES, Tokenizer, load_tokenizer, read_tokenizer_files
from jaxmoe.data.vocabulary import Vocabulary
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.models import Source
from jaxmoe.models.hf.assets import SETTINGS, TOKENIZER, TOKENIZER_CONFIG
from jaxmoe.models.hf.files import CONFIG
from jaxmoe.models.hf.hub import is_commit
from jaxmoe.models.hf.source import token_text


def read_tokenizer(config: Config, earlier: RunFolder | None) -> Source | None:
    """Read the files that `data.tokenizer` names. A resumed run reads its own copies."""
    if config.data.tokenizer is None or config.data.tokenizer == "bytes":
        return None
    if earlier and earlier.tokenizer.is_dir():
        return read_tokenizer_files(earlier.tokenizer)
    files = read_tokenizer_files(Path(config.data.tokenizer))
    check_assets(files)
    return files


def check_assets(source: Source) -> None:
    """Parse the tokenizer and config files now, so that a bad one does not fail the export."""
    for name in SETTINGS:
        source.json(name)
    list(source.end_tokens())


def pin_data(config: Config, earlier: RunFolder | None = None, say: Say = lambda _: None) -> Config:
    """Name the commit of each data set on the hub. A resumed run keeps those that it began with."""
    began: list[HubData] = []
    if earlier:
        with suppress(UsageError):  # the config that resumes it may be another file
            stored = load_config(earlier.config).data
            lists = stored.path, stored.eval_path, *(each.path for each in stored.sources or ())
            began = [*filter(None, (hub_data(p) for paths in lists for p in as_tuple(paths)))]

    def pinned(path: str) -> str:
        if not (data := hub_data(path)):
            return path
        same = [old for old in began if old.name == data.name]
        if same and not is_commit(data.revision):
            old = next((old for old in same if old.parts == data.parts), same[0])
            data = data._replace(revision=old.revision)
        data = data.pinned()
        kept = ", as when the run began" * any(old.revision == data.revision for old in same)
        say(f"Data files: the hub's {data.name}, at commit {data.revision}{kept}")
        return str(data)

    def with_commits(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(with_commits, value))
        return (
            value | {"path": with_commits(value["path"])}
            if isinstance(value, dict)
            else pinned(value)
        )

    given = config.data.model_dump(include={"path", "eval_path", "sources"}, exclude_none=True)
    changed = {f"data.{k}": new for k, old in given.items() if (new := with_commits(old)) != old}
    return config.replace(changed) if changed else config


def load_data(
    config: Config,
    vocab_size: int,
    files: Source | None,
    earlier: RunFolder | None,
    say: Say,
    fit: bool = False,
    any_kind: bool = False,
) -> tuple[Dataset, dict[str, Any]]:
    """Load the config's data. Return it with its description for `run.json`.

    `files` has the tokenizer's files, if any, and `earlier` is a run to resume. With `fit`,
    the rows are as long as the data needs. With `any_kind`, a source may be preference pairs or
    not, whatever the objective.
    """
    version = earlier.read_info()["data"].get("reading", 1) if earlier else DATA_VERSION
    if version not in range(1, DATA_VERSION + 1):
        raise UsageError("The run's data was read by a newer release. Upgrade jaxmoe.")
    date = template_date(earlier)
    data, vocabulary = _vocabulary(config, vocab_size, files, date, version)
    tokenizer = functools.cache(vocabulary.tokenizer)
    pairs = config.objective.kind == "dpo"
    dataset = load_dataset(
        data,
        dataclasses.replace(vocabulary, tokenizer=tokenizer),
        seed=config.seed,
        say=say,
        version=version,
        fit=fit,
        pairs=None if any_kind else pairs,
    )
    corpus, tokenized = dataset.train, bool(tokenizer.cache_info().currsize or data.tokenizer)
    # A stored run resumes even with a damaged file that it never needed.
    with suppress(UsageError) if earlier else nullcontext():
        lines = token_notices(config, files, corpus.bos_id, corpus.eos_id, tokenized)
        # Records of ids and conversations bring their own special tokens.
        for line in () if corpus.bare or isinstance(corpus, PackedCorpus) else lines:
            say(line)
    return dataset, {
        "name": dataset.name,
        "tokens": dataset.size,
        "fingerprint": dataset.fingerprint,
        "tokenizer": _tokenizer_name(files) if tokenized else None,
        "bos_id": corpus.bos_id,
        "eos_id": corpus.eos_id,
        "reading": version,
        "date": date,
        **_stop_ids(dataset),
        **({"positions": _positions(dataset)} if pairs else {}),
    }


def tokenizer_files(config: Config, source: Source | None, run: RunFolder | None) -> Source | None:
    """Return the tokenizer files that the config names, or else the model's, `source`."""
    return read_tokenizer(config, run) or (source if config.data.tokenizer is None else None)


def evaluation_data(
    config: Config, vocab_size: int, files: Source | None, say: Say
) -> tuple[CorpusLoader, DataConfig, Tokenized]:
    """Parse all of `data.path` as a new run would. Also return its reader and its settings."""
    if not config.data.path:
        raise UsageError("There is no data to evaluate. Give it with --data.")
    data, vocabulary = _vocabulary(config, vocab_size, files, template_date(None))
    loader = CorpusLoader(vocabulary, say, pairs=None)
    return loader, data, parse_whole(loader, as_tuple(data.path), data)


def describe_batches(config: Config, fingerprint: str, files: Source | None) -> dict[str, Any]:
    """Describe custom batches for `run.json`. A tokenizer is recorded only for the export."""
    data = config.data
    bos_id = eos_id = data.eos_id
    if data.tokenizer:
        eos_id = files.eos_id if files and eos_id is None else eos_id
        tokenizer = load_tokenizer(files, eos_id) if files else BYTES
        bos_id, eos_id = tokenizer.bos_id, tokenizer.eos_id
    return {
        "name": "own batches",
        "fingerprint": fingerprint,
        "tokenizer": _tokenizer_name(files) if data.tokenizer else None,
        "bos_id": bos_id,
        "eos_id": eos_id,
    }


def _positions(dataset: Dataset) -> int:
    """Return the longest context that pairs train on. A row is longer, as it holds both answers."""
    longest = max(corpus.tokens.notes["positions"] for corpus in dataset.corpora)
    return min(longest, dataset.train.config.seq_len)


def _stop_ids(dataset: Dataset) -> dict[str, int | None]:
    """Return the tokens that end an answer and a tool call, if the data has conversations."""
    for corpus in dataset.corpora:
        if isinstance(corpus, PackedCorpus) and corpus.chat:
            with suppress(UsageError):  # plain prompts and completions need no template
                return {"answer_end_id": corpus.chat.end_id, "call_end_id": corpus.chat.call_end_id}
    return {"answer_end_id": None, "call_end_id": None}


def template_date(run: RunFolder | None) -> str:
    """Return the date for chat templates that print one. A run keeps its first day's."""
    kept = run.read_info()["data"].get("date") if run else None
    # A sweep sets the variable, so that all its runs read the same tokens.
    return kept or os.environ.get("JAXMOE_TEMPLATE_DATE") or datetime.date.today().isoformat()


def _tokenizer_name(files: Source | None) -> str:
    return "tokenizer.json" if files else "bytes"


def _vocabulary(
    config: Config, size: int, files: Source | None, date: str, version: int = DATA_VERSION
) -> tuple[DataConfig, Vocabulary]:
    """Return the `[data]` table with the model's EOS token, and the vocabulary to read with."""
    data, pretrained = config.data, bool(config.init)
    if files is None:
        return data, Vocabulary(size, lambda: _byte_tokenizer(data), lambda: Chat(None), pretrained)
    ends: tuple[int, ...] = ()
    chat_type = Chat
    if version < 3:
        files, chat_type = legacy_source(files), LegacyChat
    if data.eos_id is None:
        data = data.model_copy(update={"eos_id": files.eos_id})
        with suppress(UsageError):  # a new run has checked its files, and a stored one must resume
            ends = tuple(sorted({token for _, ids in files.end_tokens() for token in ids}))
    tokenizer = functools.cache(lambda: load_tokenizer(files, data.eos_id))
    chat = functools.cache(lambda: chat_type(files, config.data.eos_id, date=date))
    bos_id, pad_id = _special_id(files, "bos"), _special_id(files, "pad")
    limit = files.settings.get("max_position_embeddings") if pretrained else None
    return data, Vocabulary(size, tokenizer, chat, pretrained, bos_id, pad_id, limit, ends)


def _byte_tokenizer(data: DataConfig) -> Tokenizer:
    if data.eos_id not in (None, BYTES.eos_id):
        raise UsageError(f"Byte-level text ends in {BYTES.eos_id}. Remove data.eos_id.")
    return BYTES


def _special_id(files: Source, role: str) -> int | None:
    """Return the id of the model's "bos" or "pad" token, if its files name one."""
    try:
        stated = files.settings.get(f"{role}_token_id")
        if isinstance(stated, int) and stated >= 0:
            return stated
        token = token_text(files.json(TOKENIZER_CONFIG).get(f"{role}_token"))
        return files.tokenizer().token_to_id(token) if token else None
    except UsageError:  # token files need no tokenizer, and text reports what is wrong with it
        return None


def token_notices(
    config: Config, files: Source | None, bos_id: int | None, eos_id: int | None, text: bool
) -> Iterator[str]:
    """Yield lines that name the BOS and EOS tokens, and any files that disagree on them.

    `files` has the tokenizer's files, and `text` says whether the data went through it.
    """
    if eos_id is None:
        yield "Special tokens: none, so the data is one document. data.eos_id would cut it up."
        return
    tokenizer = files.tokenizer() if files and TOKENIZER in dict(files.assets) else None

    def spell(token: int | None) -> str:
        name = tokenizer.id_to_token(token) if tokenizer and token is not None else None
        return f"{token}" if name is None else f"{name!r:.40} ({token})"

    yield f"Special tokens: a document opens with {spell(bos_id)} and ends with {spell(eos_id)}"
    if files is None:
        return
    ends = dict(files.end_tokens())
    if others := [f"{name} has {spell(ids[0])}" for name, ids in ends.items() if ids[0] != eos_id]:
        chosen = config.data.eos_id is not None
        followed = "data.eos_id" if chosen else f"{next(iter(ends))} (data.eos_id overrides it)"
        yield f"  the EOS token follows {followed}; {', '.join(others)}"
    stated, adds = files.settings.get("bos_token_id"), bos_id != eos_id
    asked = files.json(TOKENIZER_CONFIG).get("add_bos_token")
    if text and asked is (not adds) and stated != eos_id:
        yield f"  the BOS token follows {TOKENIZER}, not add_bos_token in {TOKENIZER_CONFIG}"
    elif text and stated not in (None, bos_id):
        yield f"  the BOS token follows {TOKENIZER}; {CONFIG} has {stated!r:.40}"
