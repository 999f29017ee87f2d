"""The part of the page that shows a sweep."""

from collections.abc import Iterator

from jaxmoe.experiments.report import charts, page
from jaxmoe.experiments.sweep.results import Row, Sweep, as_text
from jaxmoe.utils.collectives import AXES

_MAX_CHARTED = 100


def sweep_parts(sweep: Sweep) -> Iterator[str]:
    yield page.note(f"Measured on {sweep.hardware}. {sweep.verdict}")
    measured = {i: row for i, row in enumerate(sweep.rows, 1) if row.step_seconds is not None}
    best = set(map(id, sweep.best))
    ranked = sorted(measured, key=lambda i: (id(measured[i]) not in best, measured[i].step_seconds))
    if measured:
        yield from _charts({i: measured[i] for i in sorted(ranked[:_MAX_CHARTED])}, best)
    if len(ranked) > _MAX_CHARTED:
        yield page.note(f"The charts show {_MAX_CHARTED} points: the best, then the fastest.")
    yield page.heading("Points")
    yield page.table(sweep.table())
    yield page.note(sweep.KEY)
    if reasons := sweep.reasons():
        yield page.heading("Reasons")
        yield from map(page.note, reasons)


def _charts(rows: dict[int, Row], best: set[int]) -> Iterator[str]:
    works = [row.work for row in rows.values()]
    keys = dict.fromkeys(key for work in works for key in work)  # a wider grid adds keys
    varied = [key for key in keys if any(work.get(key) != works[0].get(key) for work in works)]
    names = {
        number: ", ".join(f"{key} = {as_text(row.work.get(key, 'default'))}" for key in varied)
        for number, row in rows.items()
    }
    colours = {name: charts.colour(i) for i, name in enumerate(dict.fromkeys(names.values()))}
    points = [
        charts.Point(
            number,
            row.peak_bytes or 0,
            row.step_seconds or 0,
            colours[names[number]],
            "*" if id(row) in best else "X" if row.status == "differs" else "o",
        )
        for number, row in rows.items()
    ]
    sent = {axis: [row.axis_bytes.get(axis, 0) for row in rows.values()] for axis in AXES}
    yield page.heading("Layouts")
    if varied:
        yield page.legend(colours)
    scatter = page.figure(
        "Time against memory",
        "Numbers are rows of the table. Stars are the best layouts; a cross gave another result.",
        charts.time_against_memory(points),
    )
    bars = page.figure(
        "Traffic per axis",
        'From the compiled step. "both" is a collective over devices along both axes.',
        charts.traffic(list(rows), sent),
    )
    yield page.grid([scatter, bars], wide=True)
