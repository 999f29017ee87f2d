"""The model card (README.md) of an export, which says what it was made from, and how."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxmoe.errors import printable
from jaxmoe.models.hf.hub import is_hub_name
from jaxmoe.models.hf.source import Source

CARD = "README.md"
_HEADER = re.compile(r"\A\s*---[ \t]*\r?\n(.{0,65536}?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
# Metadata that stays true of a derived model, unlike the base's scores or data sets.
_INHERITED = ("license", "license_name", "license_link", "language")


def with_card(
    source: Source, base: str | None, made: str, facts: Mapping[str, object], adapter: bool = False
) -> Source:
    """Return `source` with a new model card, followed by the text of its old one.

    Args:
        source: The files to export. It has a commit if the base came from the hub.
        base: The base's hub name or folder, if there is one.
        made: A verb, such as "Fine-tuned".
        facts: The settings to list. Names and values are shown as they are, never as markup.
        adapter: Whether the export holds only LoRA's adapters.
    """
    files = dict(source.assets)
    inherited, earlier = _split(files.get(CARD, b"").decode("utf-8-sig", "replace"))
    header = inherited | {"library_name": "peft" if adapter else "transformers"}
    header |= {"pipeline_tag": "text-generation", "tags": ["jaxmoe"]}
    origin = "from scratch"
    if base and source.commit and is_hub_name(base):
        header |= {"base_model": base, "base_model_relation": "adapter" if adapter else "finetune"}
        origin = f"from {_code(base)} at commit {_code(source.commit)}"
    elif base:
        origin = f"from {_code(file_name(base))}"
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {made} {'LoRA adapter' if adapter else 'model'}",
        f"{made} {origin} with jaxmoe.",
        "\n".join(f"- {_code(name)}: {_code(value)}" for name, value in facts.items()),
    ]
    if earlier:
        parts += ["# The base model's card", "What follows describes the base model.", earlier]
    files[CARD] = ("\n\n".join(parts) + "\n").encode()
    return dataclasses.replace(source, assets=tuple(files.items()))


def card_notice(base: Source | None) -> str:
    """Return a line that says what the card contains, so the user knows before publishing it."""
    quoted = ", and ends in the base model's card" if base and CARD in dict(base.assets) else ""
    return f"{CARD} says how the model was made{quoted}."


def file_name(path: str) -> str:
    """Return the last part of a path. Cards get published, and the rest may be private."""
    return Path(os.path.abspath(os.path.expanduser(path))).name


def _split(card: str) -> tuple[dict[str, Any], str]:
    """Split a card into the metadata that a derived model inherits, and its text."""
    found = _HEADER.match(card)
    try:
        header = found and yaml.load(found[1], yaml.BaseLoader)  # builds no Python objects
    except (yaml.YAMLError, RecursionError):
        header = None
    if not (found and isinstance(header, dict)):
        return {}, card.strip()

    def is_text(value: object) -> bool:
        return all(isinstance(x, str) for x in (value if isinstance(value, list) else [value]))

    kept = {key: header[key] for key in _INHERITED if is_text(header.get(key))}
    return kept, card[found.end() :].strip()


def _code(value: object) -> str:
    """Format `value` as a one-line Markdown code span that it cannot break out of."""
    text = " ".join(printable(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"
