"""HTML fragments for the report. Each function escapes the text that it is given."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 1180px; margin: 0 auto; padding: 8px 20px 40px; overflow-wrap: anywhere; }
h1 { font-size: 1.6em; margin-bottom: .2em; }
h2 { font-size: 1.2em; margin-top: 1.6em; border-bottom: 1px solid #d9dee5; }
h3 { font-size: 1em; margin-bottom: 0; }
.grid { display: grid; gap: 14px 24px;
        grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); }
.grid.wide { grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)); }
figure { margin: 0; }
figure img { width: 100%; }
figcaption span, .note { display: block; color: #566173; font-size: .88em; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .92em; }
th, td { text-align: left; padding: 4px 16px 4px 0; border-bottom: 1px solid #e8ebf0;
         white-space: nowrap; }
.swatch { display: inline-block; width: 1.4em; height: .35em; margin: 0 .4em .2em 0; }
.legend span { display: inline-block; margin-right: 1.4em; padding-left: 1.8em;
               text-indent: -1.8em; }
.verdict { border-left: 4px solid #c8501e; background: #fdf4ef; padding: 8px 14px; margin: 8px 0; }
.verdict p { margin: .2em 0; }
pre { background: #f4f6f9; padding: 12px; overflow-x: auto; }
.command, .sample { white-space: pre-wrap; }
.sample { margin-top: -.8em; }
.sample span { color: #566173; }
"""
# With this policy, even an escaping bug cannot run a script or reach the network.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(title: str, parts: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>\n'
        f"</head><body><h1>{escape(title)}</h1>\n" + "\n".join(parts) + "\n</body></html>\n"
    )


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def subheading(text: str) -> str:
    return f"<h3>{escape(text)}</h3>"


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def verdict(finding: str, evidence: str, advice: str) -> str:
    action = f"<p><i>Try:</i> {escape(advice)}</p>" if advice else ""
    return f'<div class="verdict"><p><b>{escape(finding)}</b> {escape(evidence)}</p>{action}</div>'


def command(text: str) -> str:
    return f'<pre class="command">{escape(text)}</pre>'


def sample(caption: str, prompt: str, answer: str) -> str:
    text = f"<span>{escape(prompt)}</span><b>{escape(answer)}</b>"
    return f'{note(caption)}<pre class="sample">{text}</pre>'


def folded(title: str, text: str) -> str:
    return f"<details><summary>{escape(title)}</summary><pre>{escape(text)}</pre></details>"


def figure(title: str, caption: str, svg: bytes, colours: Mapping[str, str] | None = None) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return (
        f"<figure><figcaption><b>{escape(title)}</b><span>{escape(caption)}</span></figcaption>"
        f'<img alt="{escape(title)}" src="{source}">{legend(colours) if colours else ""}</figure>'
    )


def grid(figures: Iterable[str], *, wide: bool = False) -> str:
    return f'<div class="grid{" wide" * wide}">{"".join(figures)}</div>'


def legend(colours: Mapping[str, str]) -> str:
    """Render a legend in HTML, since the charts' font lacks the glyphs of most scripts."""
    items = (
        f'<span><i class="swatch" style="background:{escape(colour)}"></i>{escape(name)}</span> '
        for name, colour in colours.items()
    )
    return f'<p class="legend">{"".join(items)}</p>'


def table(rows: Sequence[Mapping[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))

    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", (row.get(column, "") for column in columns)) for row in rows)
    return f'<div class="scroll"><table>{line("th", columns)}{body}</table></div>'
