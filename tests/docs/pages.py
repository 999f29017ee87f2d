"""The pages of the manual, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "benchmarks/*.md")
    for page in sorted(ROOT.glob(pattern))
]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """Each block of `language`, after enough empty lines that errors give the page's line."""
    text = page.read_text("utf-8")
    return [
        "\n" * text.count("\n", 0, found.start(2)) + found[2]
        for found in FENCE.finditer(text)
        if found[1] == language
    ]


def inline_code(page):
    prose = FENCE.sub("", page.read_text("utf-8"))
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
