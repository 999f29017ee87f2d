"""The lines that tell the user what a corpus holds, and what was left out of it."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxmoe.data.corpus import Corpus
from jaxmoe.data.packing import Examples, PackedCorpus
from jaxmoe.errors import UsageError

LISTED = 8  # files named in a message


def report_rows(corpus: Corpus, say: Callable[[str], None]) -> None:
    """Report what was left out, and refuse a corpus with nothing left."""
    name, notes, length = corpus.name, Counter(corpus.tokens.notes), corpus.config.seq_len
    noun = noun_of(corpus)
    too_long = (
        f"{counted(notes['too_long'], noun)} of {name}, too long for data.seq_len = {length}. "
        f"The longest needs {notes['longest']}."
    )
    if corpus.rows < 1 and notes["too_long"]:
        raise UsageError(f"Nothing is left after dropping {too_long} Raise data.seq_len.")
    useless = "whose answers are missing, the same, or to different prompts"
    if corpus.rows < 1 and notes["unscored"] and noun == "pair":
        raise UsageError(f"{name} has only pairs {useless}. Check its records.")
    if corpus.rows < 1 and notes["unscored"]:
        raise UsageError(
            f"{name} has no scored token in its {counted(notes['unscored'], noun)}. Give "
            'answers or labels that are not -100, or set data.train_on = "all".'
        )
    if corpus.rows < 1:
        nulls = f", with only {counted(notes['empty'], 'empty document')}" * (notes["empty"] > 1)
        raise UsageError(f"{name} is empty{nulls}. Give a file with text or tokens in it.")
    if notes["empty"]:
        say(f"Left out {counted(notes['empty'], 'empty document')} of {name}.")
    if notes["unscored"]:
        why = useless if noun == "pair" else "with no scored token"
        say(f"Left out {counted(notes['unscored'], noun)} of {name} {why}.")
    if notes["too_long"]:
        say(f"{'Cut' if corpus.config.too_long == 'cut' else 'Left out'} {too_long}")
    if isinstance(corpus, PackedCorpus):
        say(
            f"Packed {counted(notes['documents'], noun)} into {counted(corpus.rows, 'sequence')}"
            f": {notes['scored']:,} of {notes['tokens']:,} tokens are scored."
        )


def noun_of(data: Corpus | Examples) -> str:
    """Name what the data consists of, for messages."""
    if getattr(data, "paired", False):
        return "pair"
    if getattr(data, "chat", None):
        return "conversation"
    return "example" if isinstance(data, Examples | PackedCorpus) else "document"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def file_names(files: Sequence[Path]) -> str:
    """List the first few files. Add their folders if names repeat, as with `save_to_disk`."""
    repeated = len({file.name for file in files}) < len(files)
    names = [f"{f.parent.name}/{f.name}" if repeated else f.name for f in files[:LISTED]]
    more = [f"and {len(files) - LISTED:,} more"] * (len(files) > LISTED)
    return ", ".join(itertools.chain(names, more))
