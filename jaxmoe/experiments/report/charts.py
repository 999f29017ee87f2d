"""SVG charts. They take numbers and short ASCII labels; the page renders any other text."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, TwoSlopeNorm, to_hex
from matplotlib.figure import Figure

from jaxmoe.mesh import Placement

_MAX_POINTS = 1000
_MAX_DEVICES = 64
_LETTER, _LINE = 0.013, 0.045  # the size of a name's letters, as shares of the axes


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    colour: str
    marked: bool = False
    dashed: bool = False
    diverged: bool = False  # then it may leave the chart, so as not to flatten the others


class Point(NamedTuple):
    name: str
    size: float
    seconds: float
    colour: str
    marker: str


def colour(index: int) -> str:
    """Return a colour from a cycle of ten strong ones and then their ten light versions."""
    return to_hex(matplotlib.colormaps["tab20"](index % 10 * 2 + index // 10 % 2))


def lines(curves: Sequence[Curve], *, log_base: int | None = None) -> bytes:
    """Draw curves by step."""
    axes = _axes("step", "", grid=True)
    for curve in curves:
        steps, values = _envelope(curve.steps, curve.values)
        if curve.marked:
            axes.plot(steps, values, "o--", color=curve.colour, lw=1, mec="black", ms=6, zorder=3)
        else:
            style = "." if len(steps) == 1 else "--" if curve.dashed else "-"
            axes.plot(steps, values, style, color=curve.colour, lw=1.2)
    everything = np.concatenate([curve.values for curve in curves])
    everything = everything[np.isfinite(everything)]
    if log_base and everything.size and 1e-100 < everything.min() < everything.max() / log_base**2:
        axes.set_yscale("log", base=log_base)
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    elif not everything.any():
        axes.set_ylim(-0.04, 1)
    elif np.all(everything % 1 == 0):
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
    elif any(curve.diverged for curve in curves):
        _fit_height(axes, [curve.values for curve in curves if not curve.diverged])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return _svg(axes)


def by_cost(curves: Sequence[Curve], unit: str) -> bytes:
    """Draw curves whose `steps` are tokens or FLOPs."""
    axes = _axes(unit, "", grid=True, width=5.2)
    for curve in reversed(curves):  # so that the first lie on top
        marker = "o" if curve.marked or len(curve.steps) == 1 else ""
        axes.plot(curve.steps, curve.values, marker=marker, color=curve.colour, lw=1.2, ms=3.5)
    # A training loss falls so far at first that it would hide the differences at the end.
    late = [c.values[c.marked | (c.steps >= c.steps[-1] / 20)] for c in curves if not c.diverged]
    _fit_height(axes, late)
    ends = [curve.steps[-1] for curve in curves]
    if 0 < 10 * min(ends) < max(ends):
        axes.set_xscale("log", nonpositive="mask")
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    return _svg(axes)


def _fit_height(axes: Axes, parts: Sequence[np.ndarray]) -> None:
    values = np.concatenate([[], *parts])
    values = values[np.isfinite(values)]
    if values.size and (size := abs(values).max()) > 1e-100:
        margin = max(np.ptp(values), size / 1000) / 20
        axes.set_ylim(values.min() - margin, values.max() + margin)


def loads(
    share: np.ndarray,
    x: str,
    y: str,
    *,
    rows: Sequence[int] | None = None,
    span: tuple[int, int] | None = None,
    label: str = "load / even share",
    most: float | None = None,
) -> bytes:
    """Draw a heatmap of multiples of a typical value, up to `most`. `rows` and `span` label it."""
    axes = _axes(x, y)
    height, columns = share.shape
    most = most or np.nanmax(share, initial=2)
    left, right = span or (0, columns - 1)
    image = axes.imshow(
        share,
        cmap=matplotlib.colormaps["RdBu_r"].with_extremes(bad="0.6"),
        norm=TwoSlopeNorm(1, 0, most),
        aspect="auto",
        interpolation="none",
        extent=(left - 0.5, right + 0.5, height - 0.5, -0.5),
    )
    if span is None and height <= 12 and columns <= 12:
        for (row, column), value in np.ndenumerate(share):
            ink = "white" if not 0.4 < value < 0.4 + 0.6 * most else "black"
            if np.isfinite(value):
                axes.text(column, row, f"{value:.1f}", ha="center", va="center", color=ink, size=9)
    axes.figure.colorbar(image, label=label, extend="max" if (share > most).any() else "neither")
    _whole_ticks(axes, x_bins=6 if span or columns > 12 else 16)
    if rows is not None:
        _name_rows(axes, rows)
    return _svg(axes)


def marked_experts(marks: np.ndarray, colours: Sequence[str], layers: Sequence[int]) -> bytes:
    """Draw a cell for each layer and expert. A mark is an index into `colours`, or -1 for none."""
    axes = _axes("expert", "layer")
    palette = ListedColormap(["0.94", *colours]).with_extremes(bad="0.6")
    limits = -1.5, len(colours) - 0.5
    axes.imshow(marks, cmap=palette, clim=limits, aspect="auto", interpolation="none")
    _whole_ticks(axes, x_bins=6 if marks.shape[1] > 12 else 16)
    _name_rows(axes, layers)
    return _svg(axes)


def _name_rows(axes: Axes, rows: Sequence[int]) -> None:
    shown = range(0, len(rows), -(-len(rows) // 10))
    axes.set_yticks(shown, [str(rows[i]) for i in shown])


def devices(where: Placement, data: int, expert: int) -> bytes:
    """Draw the mesh, with each device's experts. Replicas share a colour."""
    rows = min(data, max(1, _MAX_DEVICES // expert), 12)
    axes = _axes("expert axis", "data axis" + (f" (first {rows} of {data})" if rows < data else ""))
    shard = np.arange(rows * expert).reshape(rows, expert) % where.ep_size
    axes.imshow(shard % 12, cmap="Set3", vmin=0, vmax=11, aspect="auto", interpolation="none")
    if expert <= _MAX_DEVICES:
        axes.hlines(np.arange(rows) - 0.5, -0.5, expert - 0.5, "white", lw=2)
        axes.vlines(np.arange(expert) - 0.5, -0.5, rows - 0.5, "white", lw=min(2, 32 / expert))
    for row, column in np.ndindex(rows, expert):
        if column % -(-expert // 32):
            continue
        held = where.experts_of(row * expert + column)
        label = str(held[0]) if len(held) == 1 else f"{held[0]}-{held[-1]}"
        if expert <= 4 and rows <= 4:
            label = f"device {row * expert + column}\nexpert{'s' * (len(held) > 1)} {label}"
        axes.text(column, row, label, ha="center", va="center", size=9, rotation=90 * (expert > 8))
    _whole_ticks(axes)
    return _svg(axes)


def time_against_memory(points: Sequence[Point]) -> bytes:
    axes = _axes("peak memory per device", "step time (ms)", grid=True, width=6)
    for point in points:
        place, size = (point.size, point.seconds * 1000), 15 if point.marker == "*" else 7
        axes.plot(*place, marker=point.marker, color=point.colour, ms=size)
    axes.margins(0.1)
    _name_points(axes, points)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    axes.xaxis.set_major_formatter(ticker.EngFormatter("B"))
    return _svg(axes)


def _name_points(axes: Axes, points: Sequence[Point]) -> None:
    """Label each point on the side with more room, at the nearest free height."""
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    spots = [
        ((p.size - left) / (right - left), (p.seconds * 1000 - low) / (high - low)) for p in points
    ]
    taken = [(x - _LETTER, x + _LETTER, y) for x, y in spots]
    for point, (x, y) in zip(points, spots, strict=True):
        width = _LETTER * len(point.name)
        start = x + 0.03 if x < 0.5 else x - 0.03 - width
        near = [height for a, b, height in taken if a < start + width and start < b]
        heights = sorted(np.arange(y % (_LINE / 2), 1, _LINE / 2), key=lambda h: abs(h - y))
        height = next((h for h in heights if all(abs(h - other) > _LINE for other in near)), y)
        taken.append((start, start + width, height))
        axes.annotate(
            point.name,
            (x, y),
            (start if x < 0.5 else start + width, height),
            "axes fraction",
            ha="left" if x < 0.5 else "right",
            va="center",
            size=9,
            parse_math=False,
            arrowprops={"arrowstyle": "-", "color": "0.7", "relpos": (x >= 0.5, 0.5)},
        )


def traffic(names: Sequence[str], sent: dict[str, list[int]]) -> bytes:
    """Draw a bar for each name, stacked from the parts of `sent`."""
    axes = _axes("bytes that a device sends in a step", "", width=6, rows=len(names))
    start = np.zeros(len(names))
    for index, (name, sizes) in enumerate(sent.items()):
        axes.barh(range(len(names)), sizes, left=start, color=colour(index), label=name)
        start = start + sizes
    axes.set_yticks(range(len(names)), names, size=9, parse_math=False)
    axes.set(xlim=(0, max(start.max(), 1) * 1.03), ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    axes.xaxis.set_major_formatter(ticker.EngFormatter("B"))
    axes.figure.legend(loc="outside upper right", ncols=len(sent), frameon=False)
    return _svg(axes)


def _axes(x: str, y: str, *, grid: bool = False, width: float = 4.6, rows: int = 0) -> Axes:
    height = max(width * 0.6, rows * 0.2 + 1)
    axes = Figure(figsize=(width, height), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    if grid:
        axes.grid(color="0.92")
    return axes


def _whole_ticks(axes: Axes, x_bins: int = 16) -> None:
    for axis, bins in ((axes.xaxis, x_bins), (axes.yaxis, 10)):
        axis.set_major_locator(ticker.MaxNLocator(bins, integer=True, min_n_ticks=1))


def _envelope(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Downsample a long curve to each window's minimum and maximum, so that spikes survive."""
    if len(steps) <= _MAX_POINTS:
        return steps, values
    kept = {0, len(steps) - 1}
    for part in np.array_split(np.arange(len(steps)), _MAX_POINTS // 2):
        order = part[np.argsort(values[part])]  # NaN sorts last, so a gap survives too
        kept |= {order[0], order[-1]}
    return steps[sorted(kept)], values[sorted(kept)]


def _svg(axes: Axes) -> bytes:
    file = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    # A fixed salt and no date make the same numbers give the same page.
    with matplotlib.rc_context({"svg.hashsalt": "jaxmoe", "svg.image_inline": True}):
        axes.figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
