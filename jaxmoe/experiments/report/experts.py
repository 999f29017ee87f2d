"""The page of `jaxmoe experts`: its findings, then heat maps, specialists and spare experts."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jaxmoe.experiments.report import charts, page
from jaxmoe.experiments.report.expert_findings import Findings, Specialist
from jaxmoe.experiments.report.history import DEAD_SHARE

EXPERTS_FILE = "experts.html"
_MOST_LOAD, _MOST_SALIENCY = 4, 3  # fixed, so that the sources' maps can be compared
_SHOWN = 8  # specialists in each source's table
_SPARE, _DISPUTED = "#1c2430", "#e0a030"


def expert_parts(found: Findings) -> Iterator[str]:
    """Yield the page's fragments."""
    yield from (page.verdict(*verdict) for verdict in found.verdicts())
    yield from _heat_maps(found)
    if any(found.specialists.values()):
        yield from _specialists(found)
    if found.spare.any() or found.disputed.any():
        yield from _spare(found)


def _overview(found: Findings) -> Iterator[dict[str, str]]:
    for name, profile in found.profiles.items():
        row = {"source": name, "tokens": f"{profile.tokens:,}"}
        if name in found.judged:
            row["top load"] = f"{np.nanmax(profile.load):.1f}x"
            row["unused"] = f"{np.count_nonzero(profile.load < DEAD_SHARE):,}"
        yield row


def _heat_maps(found: Findings) -> Iterator[str]:
    def maps(tables: Mapping[str, np.ndarray], label: str, most: float) -> str:
        def figure(name: str) -> str:
            svg = charts.loads(
                tables[name], "expert", "layer", rows=found.layers, label=label, most=most
            )
            return page.figure(name, "" if name in found.judged else "Too little data.", svg)

        return page.grid(map(figure, tables), wide=True)

    profiles = found.profiles.items()
    yield page.heading("Load")
    yield page.table(list(_overview(found)))
    yield page.note(
        "How many tokens each expert serves, as a multiple of an even share. Red is busy, and blue "
        f"is seldom chosen. An expert under {DEAD_SHARE:.0%} of an even share counts as unused."
    )
    yield maps({name: each.load for name, each in profiles}, "load / even share", _MOST_LOAD)
    yield page.heading("Saliency")
    yield page.note(
        "How much an expert adds when it is chosen: the mean of its routing weight times the norm "
        "of its output. Blue adds little."
    )
    relative = {name: each.saliency.value / each.median_saliency for name, each in profiles}
    yield maps(relative, "saliency / layer's median", _MOST_SALIENCY)


def _specialists(found: Findings) -> Iterator[str]:
    lists = {name: each for name, each in found.specialists.items() if each}
    marks = {name: np.zeros_like(found.spare) for name in lists}
    for name, specialists in lists.items():
        for each in specialists:
            marks[name][found.layers.index(each.layer), each.expert] = True
    colours = {name: charts.colour(i) for i, name in enumerate(lists)}
    yield page.heading("Which experts specialise")
    yield _marked(found, "Specialists", "By the source that each prefers.", marks, colours)
    yield page.grid(_clearest(n, lists[n], _by_layer(found.layers, marks[n])) for n in lists)


def _clearest(name: str, specialists: list[Specialist], everything: str) -> str:
    rows = [
        {
            "layer": str(each.layer),
            "expert": str(each.expert),
            "this source": f"{each.share:.1%}",
            "the others": f"{each.elsewhere:.1%}",
        }
        for each in specialists[:_SHOWN]
    ]
    caption = page.paragraph(f"The clearest in {name}, with the share of tokens that they serve:")
    rest = page.folded(f"All {len(specialists):,}", everything) * (len(specialists) > _SHOWN)
    return f"<div>{caption}{page.table(rows)}{rest}</div>"


def _spare(found: Findings) -> Iterator[str]:
    kinds = {"could go": (found.spare, _SPARE), "the sources disagree": (found.disputed, _DISPUTED)}
    marks = {name: chosen for name, (chosen, _) in kinds.items() if chosen.any()}
    colours = {name: kinds[name][1] for name in marks}
    yield page.heading("Which experts could go")
    yield _marked(found, "Spare experts", "Only for data like these sources.", marks, colours)
    for name, chosen in marks.items():
        yield page.folded(f"{name.capitalize()}: {chosen.sum():,}", _by_layer(found.layers, chosen))


def _marked(
    found: Findings,
    title: str,
    caption: str,
    marks: Mapping[str, np.ndarray],
    colours: Mapping[str, str],
) -> str:
    cells = np.where(found.exists, -1, np.nan)
    for index, chosen in enumerate(marks.values()):
        cells[chosen] = index
    svg = charts.marked_experts(cells, list(colours.values()), found.layers)
    return page.grid([page.figure(title, caption, svg, colours)], wide=True)


def _by_layer(layers: Iterable[int], chosen: np.ndarray) -> str:
    rows = zip(layers, map(np.flatnonzero, chosen), strict=True)
    return "\n".join(f"layer {n}: {' '.join(map(str, each))}" for n, each in rows if len(each))
