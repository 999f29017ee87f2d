"""Loading files into a corpus, and reporting what was read and what was left out."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxmoe.data import records
from jaxmoe.data.chat import is_conversation
from jaxmoe.data.chat.dialects import PREFERENCE_KEYS
from jaxmoe.data.chat.preferences import is_preference
from jaxmoe.data.config import DATA_VERSION, DataConfig, as_tuple
from jaxmoe.data.corpus import Corpus
from jaxmoe.data.documents import Document, builtin_documents, id_tokens, text_tokens
from jaxmoe.data.files import Files, find_files
from jaxmoe.data.formats import TOKEN_FORMATS, formats_of
from jaxmoe.data.packing import Examples, check_lengths, example_tokens
from jaxmoe.data.readers import READERS, read_entries
from jaxmoe.data.splits import SPLITS, of_one_split
from jaxmoe.data.store import BOUNDARY, stored_tokens
from jaxmoe.data.summary import counted, file_names, noun_of, report_rows
from jaxmoe.data.token_files import ends_its_documents, file_tokens, header_of
from jaxmoe.data.vocabulary import Vocabulary
from jaxmoe.errors import UsageError
from jaxmoe.utils.progress import heartbeat

BUILTIN = "Python's documentation and source"

_TEXT_FILES = {"text", "jsonl", "json", "csv", "tsv"}
# For each config key, what the data must contain for it to have an effect, and a name for that.
_KEY_NEEDS = {
    "format": ({*READERS} - {"megatron"}, "text file"),
    "encoding": (_TEXT_FILES, "text file"),
    "text_key": ({*READERS} - {"text", "megatron"}, "records"),
    "exclude": ({"folder"}, "folder or glob"),
    "token_dtype": ({"bin"}, "flat .bin file"),
    "prompt_key": ({records.CHAT, records.PAIR}, "records with such keys"),
    "train_on": ({records.CHAT, records.PAIR}, "conversations"),
    "too_long": (
        {records.CHAT, records.LABELLED, records.PAIR},
        "conversations or labelled examples",
    ),
}


@dataclass(frozen=True)
class CorpusLoader:
    """Loads corpora for one model. `version` is the data pipeline's version.

    `pairs` says whether the data must be preference pairs, or must not. With None it may be.
    """

    vocabulary: Vocabulary
    say: Callable[[str], None]
    version: int = DATA_VERSION
    pairs: bool | None = False
    seen: set[str] = field(default_factory=set)  # formats and kinds of record
    place: list[str] = field(default_factory=lambda: [""])  # of the record that was read last

    @property
    def verbatim(self) -> bool:
        """Tell whether this is version 1, which takes files exactly as they are."""
        return self.version == 1

    def find(self, paths: Sequence[str], config: DataConfig, evaluating: bool = False) -> Files:
        held_out = [path for path in as_tuple(config.eval_path) if path not in paths]
        found = find_files(paths, config.exclude, held_out, self.version, evaluating, SPLITS)
        if not all(Path(path).is_file() for path in paths):
            self.seen.add("folder")
        return found

    def report_unused(self, name: str, unused: Sequence[Path]) -> None:
        if unused:
            self.say(f"Skipped {counted(len(unused), 'file')} of {name}: {file_names(unused)}")

    def report_held_out(self, data: Corpus | Examples, held: int, copies: int) -> None:
        noun = noun_of(data)
        if held:
            self.say(f"Holding out {counted(held, noun)} of {data.name}.")
        if copies:
            self.say(f"Left out {counted(copies, noun)} of {data.name} duplicating held-out data.")

    def warn_of_unused_keys(self, config: DataConfig) -> None:
        for key, (needs, kind) in _KEY_NEEDS.items():
            given = getattr(config, key) != DataConfig.model_fields[key].default
            if given and not needs & self.seen:
                message = f"data.{key} changes nothing, as the data has no {kind}."
                warnings.warn(message, stacklevel=3)

    def builtin(self, config: DataConfig) -> Corpus:
        return self._text(BUILTIN, builtin_documents(), [], None, config)

    def lay_out(self, parsed: Corpus | Examples, config: DataConfig, needed: bool = True) -> Corpus:
        """Cut or pack tokens into rows, and report. If `needed`, having no rows is an error."""
        self.check_lengths(parsed, config)
        if isinstance(parsed, Corpus):
            corpus = replace(parsed, config=config)
        else:
            corpus = parsed.packed(config)
        if needed or corpus.rows:
            report_rows(corpus, self.say)
        else:
            self.say(f"Every example of {corpus.name} is too long, so there is no held-out loss.")
        return corpus

    def check_lengths(self, parsed: Corpus | Examples, config: DataConfig) -> None:
        """Refuse examples that are longer than a row. Versions 1 and 2 dropped them."""
        if isinstance(parsed, Examples) and self.version >= 3:
            check_lengths(parsed, config, self.vocabulary.max_length)

    def parse(
        self, name: str, files: list[Path], config: DataConfig, alike: Sequence[Path] = ()
    ) -> Corpus | Examples:
        """Tokenize the files. The result does not depend on `seq_len`.

        If the files `alike`, such as another split, need the chat template, these get it too.
        """
        formats = formats_of(files, config, self.verbatim, alike)
        self.seen.update(formats.values())
        arrays = {format in TOKEN_FORMATS: file for file, format in formats.items()}
        if len(arrays) > 1:
            raise UsageError(
                f"{name} mixes token files ({arrays[True].name}) with others "
                f"({arrays[False].name}). Leave one kind out with data.exclude, or list each kind "
                "as its own entry in data.sources."
            )
        if self.pairs and True in arrays:
            raise records.not_pairs(f"{arrays[True]} holds tokens")
        # Without EOS tokens, only Megatron's index says where a document ends.
        indexed = {*formats.values()} == {"megatron"}
        by_index = indexed and not all(ends_its_documents(f, config.eos_id) for f in files)
        parsed: Corpus | Examples
        if True in arrays and not by_index:
            with heartbeat(f"reading {name}"):
                parsed = self._token_files(name, formats, config)
        else:
            with heartbeat(f"tokenizing {name}", lambda _: os.path.basename(self.place[0])):
                parsed = self._records(name, formats, config, alike)
        kinds = Counter(self._describe(file, format, config) for file, format in formats.items())
        described = " and ".join(counted(n, f"{kind} file") for kind, n in kinds.items())
        self.say(f"Read {described}: {file_names(files)}")
        if split := parsed.tokens.notes.get("split"):
            self.say(
                f"Split {counted(split, 'conversation')} into several examples, because the chat "
                "template shortens or changes some answers unless they are the last turn."
            )
        return parsed

    def _describe(self, file: Path, format: str, config: DataConfig) -> str:
        if format != "bin":
            return format
        return f"{header_of(file, format, config, self.vocabulary.size)[0].name} bin"

    def _token_files(self, name: str, formats: dict[Path, str], config: DataConfig) -> Corpus:
        vocabulary, eos_id = self.vocabulary, config.eos_id
        tokens = file_tokens(formats, config, vocabulary)
        self._check_largest(name, eos_id or 0)
        if self.verbatim:
            return Corpus(name, tokens, eos_id, eos_id, config)
        fillers = (BOUNDARY,) if vocabulary.bos_id is None else (BOUNDARY, vocabulary.bos_id)
        corpus = Corpus(name, tokens, eos_id, eos_id, config, fillers, vocabulary.pad_id)
        return self._with_end_ids(corpus)

    def _with_end_ids(self, corpus: Corpus) -> Corpus:
        """Make every EOS token of the model a document boundary, for files without records."""
        others = tuple(token for token in self.vocabulary.end_ids if token != corpus.eos_id)
        return replace(corpus, end_ids=others) if self.version >= 3 else corpus

    def _records(
        self,
        name: str,
        formats: dict[Path, str],
        config: DataConfig,
        alike: Sequence[Path],
    ) -> Corpus | Examples:
        """Tokenize records. The first that is not null decides the kind, which all must share."""
        vocabulary, files, eos_id = self.vocabulary, list(formats), config.eos_id

        known = (entry for entry in self._entries(formats, config) if entry[0])
        kind, first_place, first = next(known, (records.TEXT, name, None))
        self.seen.add(kind or "")
        if kind == records.PAIR and not config.isolate_documents:
            raise UsageError("The answers of a pair share a row. Set data.isolate_documents=true.")

        def each(convert: Callable[[str, Any], Any], null: Any) -> Iterator[Any]:
            for found, where, record in self._entries(formats, config):
                if found not in (kind, None):
                    raise UsageError(
                        f"{where} holds {found}, but {first_place} holds {kind}. Give each kind "
                        "its own files, and mix those with data.sources."
                    )
                yield convert(where, record) if found else null

        def ids(where: str, record: Any) -> Any:
            return records.ids_of(where, record, vocabulary, eos_id)

        settings: list[Any] = [[*formats.values()], config.text_key, config.encoding]
        settings += [config.train_on, self.version]
        if kind == records.TEXT:
            by_default = self.version >= 3 and "text_key" not in config.model_fields_set
            if by_default and vocabulary.pretrained and is_conversation(first):
                raise UsageError(
                    f"{first_place} has both 'text' and a conversation. To use the conversation's "
                    "answers, with the model's chat template, add --set data.train_on=assistant. "
                    "To use the text as it is, add --set data.text_key=text."
                )
            if isinstance(first, dict) and (is_conversation(first) or "input_ids" in first):
                other = "input_ids" if "input_ids" in first else "a conversation"
                key = 'text_key = "input_ids"' if "input_ids" in first else 'train_on = "assistant"'
                self.say(f"Training on {config.text_key!r}. For {other} instead, set data.{key}.")
            texts = each(lambda where, record: records.text_of(where, record, config.text_key), "")
            corpus = self._text(name, texts, files, settings, config)
            return self._with_end_ids(corpus) if {*formats.values()} == {"text"} else corpus
        nothing = ids(name, {"input_ids": []})
        settings += [eos_id, vocabulary.pad_id, vocabulary.size]
        if kind == records.IDS:
            documents = (example.tokens for example in each(ids, nothing))
            tokens = id_tokens(documents, vocabulary.size, files, settings)
            return Corpus(name, tokens, eos_id, eos_id, config, bare=True)
        if kind == records.LABELLED:
            tokens = example_tokens(([e] for e in each(ids, nothing)), files, settings)
            return Examples(name, tokens, settings, eos_id, eos_id)
        chat, tokenizer = vocabulary.chat(), vocabulary.tokenizer()
        paired = kind == records.PAIR
        read = records.pair_of if paired else records.conversation_of
        templated = self.version >= 4 and self._templates_plain_text(name, files, alike, config)
        examples = each(lambda at, record: read(at, record, chat, config, templated), [])
        settings += [chat.identity, tokenizer.identity, config.prompt_key, config.answer_key]
        settings += [kind] * paired + ["templated"] * templated
        tokens = example_tokens(examples, files, settings, paired)
        self._check_largest(name, tokens.notes["largest"], tokenizer.vocab_size)
        return Examples(name, tokens, settings, tokenizer.bos_id, tokenizer.eos_id, chat, paired)

    def _entries(
        self, formats: dict[Path, str], config: DataConfig
    ) -> Iterator[tuple[str | None, str, Any]]:
        """Yield each record's kind, its place, and the record."""
        for file, format in formats.items():
            found = read_entries(file, format, config, self.version)
            for where, record in of_one_split(found) if self.version >= 3 else found:
                self.place[0] = where
                yield self._kind_of(where, record, config), where, record

    def _templates_plain_text(
        self, name: str, files: Sequence[Path], alike: Sequence[Path], config: DataConfig
    ) -> bool:
        """Tell whether the files have plain prompts beside records that need the chat template."""
        plain, chats = self._count_forms(files, config)
        if not (plain and (chats or (alike and self._count_forms(alike, config)[1]))):
            return False
        self.say(
            f"Using the chat template for {counted(plain, 'plain prompt')} of {name} too, as other "
            "records of the data need it."
        )
        return True

    def _count_forms(self, files: Sequence[Path], config: DataConfig) -> list[int]:
        """Count the records of plain text, and those that need the template. This is cached."""
        formats = formats_of(files, config, self.verbatim)

        def count(_: Any) -> Iterator[list[int]]:
            forms: Counter[bool | None] = Counter()
            for kind, _, record in self._entries(formats, config):
                if kind in (records.CHAT, records.PAIR):
                    forms[records.needs_template(kind, record, config)] += 1
                elif kind:
                    break
            yield [forms[False], forms[True]]

        if not {*formats.values()}.isdisjoint(TOKEN_FORMATS):
            return [0, 0]
        reading = [config.encoding, config.text_key, config.train_on, config.named_keys]
        settings = ["forms", [*formats.values()], reading, self.pairs, self.version]
        return stored_tokens(files, settings, np.dtype("<i4"), count).read(0, 2).tolist()

    def _kind_of(self, where: str, record: Any, config: DataConfig) -> str | None:
        named = config.answer_key or "text_key" in config.model_fields_set
        may_be = self.pairs is None and isinstance(record, dict) and not named
        may_be = may_be and any(record.get(key) is not None for key in PREFERENCE_KEYS)
        if self.pairs or (may_be and is_preference(record)):
            return records.pair_kind_of(where, record, config)
        return records.kind_of(where, record, config, self.version)

    def _text(
        self,
        name: str,
        documents: Iterator[Document],
        files: list[Path],
        settings: Any,
        config: DataConfig,
    ) -> Corpus:
        tokenizer = self.vocabulary.tokenizer()
        bos_id, eos_id = tokenizer.bos_id, tokenizer.eos_id
        tokens = text_tokens(documents, tokenizer, files, settings, self.verbatim)
        largest = max(tokens.notes["largest"], bos_id, eos_id)
        self._check_largest(name, largest, tokenizer.vocab_size)
        fillers = () if self.verbatim else (BOUNDARY, bos_id)
        return Corpus(name, tokens, bos_id, eos_id, config, fillers)

    def _check_largest(self, name: str, largest: int, needed: int = 0) -> None:
        if largest >= self.vocabulary.size:
            raise UsageError(
                f"{name} uses token {largest}, which is outside the vocabulary of "
                f"{self.vocabulary.size:,}. {self.vocabulary.advice(max(needed, largest + 1))}"
            )
