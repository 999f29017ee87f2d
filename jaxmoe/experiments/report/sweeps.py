"""The report's section on a sweep of layouts."""

from collections.abc import Iterator

from jaxmoe.experiments.report import charts, page
from jaxmoe.experiments.sweep.results import Row, Sweep, as_text, varied_keys
from jaxmoe.mesh import CONTEXT, PIPELINE
from jaxmoe.utils.collectives import AXES

_MAX_CHARTED = 100
_MAX_NAMED = 16  # more labels would overlap
_MAX_LETTERS = 40


def sweep_parts(sweep: Sweep) -> Iterator[str]:
    picks = sweep.picks
    for pick in picks:
        yield page.paragraph(pick.text) + (page.command(pick.command) if pick.command else "")
    if sweep.caveat:
        yield page.paragraph(sweep.caveat)
    yield page.note(f"Measured on {sweep.hardware}. {sweep.verdict}")
    measured = {i: row for i, row in enumerate(sweep.rows, 1) if row.step_seconds is not None}
    picked = {pick.number for pick in picks}
    ranked = sorted(measured, key=lambda i: (i not in picked, measured[i].step_seconds))
    if measured:
        rows = {i: measured[i] for i in sorted(ranked[:_MAX_CHARTED])}
        yield from _charts(rows, picked, named=set(ranked[:_MAX_NAMED]))
    if len(ranked) > _MAX_CHARTED:
        yield page.note(f"The charts show {_MAX_CHARTED} points: the picks, then the fastest.")
    yield page.heading("Points")
    yield page.table(sweep.table())
    yield page.note(sweep.KEY)
    if reasons := sweep.reasons():
        yield page.heading("Reasons")
        yield from map(page.note, reasons)


def _charts(rows: dict[int, Row], picked: set[int], named: set[int]) -> Iterator[str]:
    works = {number: row.work for number, row in rows.items()}
    varied = varied_keys(list(works.values()))
    names = {
        number: ", ".join(f"{key} = {as_text(work.get(key, 'default'))}" for key in varied)
        for number, work in works.items()
    }
    labels = _labels(rows)
    colours = {name: charts.colour(i) for i, name in enumerate(dict.fromkeys(names.values()))}
    points = [
        charts.Point(
            labels[number] if number in named else str(number),
            row.peak_bytes or 0,
            row.step_seconds or 0,
            colours[names[number]],
            "*" if number in picked else "X" if row.status == "differs" else "o",
        )
        for number, row in rows.items()
    ]
    axes = [
        *AXES,
        *(a for a in (CONTEXT, PIPELINE) if any(a in r.axis_bytes for r in rows.values())),
    ]
    sent = {axis: [row.axis_bytes.get(axis, 0) for row in rows.values()] for axis in axes}
    yield page.heading("Layouts")
    if varied:
        yield page.legend(colours)
    scatter = page.figure(
        "Time against memory",
        "Numbers are table rows. A star is the layout to use; a cross differs from one device.",
        charts.time_against_memory(points),
    )
    bars = page.figure(
        "Traffic per axis",
        'From the compiled step. "both" is a collective over devices along both axes.',
        charts.traffic(list(labels.values()), sent),
    )
    yield page.grid([scatter, bars], wide=True)


def _labels(rows: dict[int, Row]) -> dict[int, str]:
    """Label each row with its number and the layout settings that vary: `3: 2x4, zero 1`."""
    varied = varied_keys([row.settings for row in rows.values()])
    labels = {}
    for number, row in rows.items():
        layout = {key: row.settings[key] for key in varied if key in row.settings.keys() - row.work}
        parts = [f"{key} " * (key != "mesh") + as_text(value) for key, value in layout.items()]
        label = ascii(f"{number}: {', '.join(parts)}" if parts else str(number))[1:-1]
        labels[number] = label if len(label) <= _MAX_LETTERS else f"{label[: _MAX_LETTERS - 3]}..."
    return labels
