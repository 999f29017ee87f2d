"""The `report` function: it finds runs and sweeps, and writes their page."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmoe.errors import UsageError
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.report import page
from jaxmoe.experiments.report.comparison import Comparison, compare, compare_sweep
from jaxmoe.experiments.report.history import from_folder, from_metrics
from jaxmoe.experiments.report.runs import run_parts
from jaxmoe.experiments.report.sweeps import sweep_parts
from jaxmoe.experiments.sweep.results import JSON_FILE, Sweep
from jaxmoe.experiments.sweep.runs import load_sweep
from jaxmoe.mesh import AnyMesh
from jaxmoe.utils.files import is_run, refuse_url, write_atomically

Steps = Iterable[Mapping[str, Any]]
Reportable = str | os.PathLike[str] | Steps | Mapping[str, Steps]
REPORT_FILE = "report.html"
COMPARISON_FILE = "comparison.html"


class Contents(NamedTuple):
    runs: Comparison
    sweeps: dict[str, Sweep | Comparison]
    folder: Path  # where the page goes by default


def report(
    *sources: Reportable, out: str | os.PathLike[str] | None = None, mesh: AnyMesh | None = None
) -> Path:
    """Write one HTML page that needs no network, and return its path.

    Args:
        sources: Folders of runs or sweeps, or their parent folders. For a custom loop: the
            list of the metrics that `Trainer.step` returned, or a dict of such lists by name.
        out: The page, or a folder for it. By default `report.html` in the first folder given,
            or else in the current one. In a run's or a sweep's folder, a page about several is
            `comparison.html`.
        mesh: The mesh that the lists of metrics came from, to draw where the experts live.
    """
    return write(gather(sources, mesh), out)


def gather(sources: Sequence[Reportable], mesh: AnyMesh | None = None) -> Contents:
    """Read the runs and sweeps in `sources`."""
    if not sources:
        raise UsageError("Give report a run's folder, a sweep's, or a list of metrics.")
    given = [Path(os.path.expanduser(s)) for s in sources if isinstance(s, str | os.PathLike)]
    found = {folder.resolve(): folder for path in given for folder in _folders(path)}
    names = [path.name for path in found]
    distinct = len(set(names)) == len(names)
    folders = {full.name if distinct else str(path): path for full, path in found.items()}
    sweeps = {name: _read_sweep(path) for name, path in folders.items() if _is_sweep(path)}
    runs = [from_folder(path, name) for name, path in folders.items() if _has_metrics(path)]
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            named = source if isinstance(source, Mapping) else {f"run {len(runs) + 1}": source}
            for name, steps in named.items():
                if not isinstance(steps, Iterable) or getattr(steps, "ndim", 1) == 0:
                    raise UsageError("Give report a list of metrics, one for each step.")
                runs.append(from_metrics(steps, str(name), mesh))
    return Contents(compare(runs), sweeps, given[0] if given else Path())


def _read_sweep(folder: Path) -> Sweep | Comparison:
    sweep = load_sweep(folder)
    return sweep if isinstance(sweep, Sweep) else compare_sweep(sweep, folder)


def write(contents: Contents, out: str | os.PathLike[str] | None) -> Path:
    """Write the page. It may replace an earlier report, but no other file."""
    runs, sweeps = contents.runs, contents.sweeps
    parts = list(run_parts(runs))
    shown = [run.name for run in runs.runs] + list(sweeps)
    for name, sweep in sweeps.items():
        parts += [page.heading(f"Sweep {name}")] * (len(shown) > 1)
        parts += sweep_parts(sweep) if isinstance(sweep, Sweep) else run_parts(sweep)
    title = ", ".join(shown) if len(shown) <= 3 else f"{shown[0]} and {len(shown) - 1} more"
    place = Path(os.path.expanduser(out or contents.folder))
    has_own_page = _is_sweep(place) or _has_metrics(place)
    name = COMPARISON_FILE if has_own_page and len(shown) > 1 else REPORT_FILE
    return write_page(page_path(out or place, name), title, parts)


def page_path(out: str | os.PathLike[str], name: str) -> Path:
    """Return the file `out`, or `name` in the folder `out`. Refuse one that is not ours."""
    target = Path(os.path.expanduser(out))
    refuse_url(target)
    if target.is_dir():
        target /= name
    elif target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{target} is neither a folder nor an .html file. Name one of those.")
    if target.exists() and not _is_replaceable(target):
        raise UsageError(f"{target} is not a report of jaxmoe's. Move it, or choose another --out.")
    return target


def write_page(target: Path, title: str, parts: Iterable[str]) -> Path:
    """Write a page to a path from `page_path`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, page.page(f"jaxmoe: {title}", parts))
    return target


def _is_replaceable(path: Path) -> bool:
    """Return whether the file is an earlier report, or is empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return not start or b"<title>jaxmoe: " in start


def _is_sweep(path: Path) -> bool:
    return (path / JSON_FILE).is_file()


def _has_metrics(path: Path) -> bool:
    return RunFolder(path).metrics.is_file() or is_run(path)


def _folders(path: Path) -> list[Path]:
    """Return `[path]` if it holds a run or a sweep, or else its subfolders that have results."""
    if not path.is_dir():
        raise UsageError(f"There is no folder {path}. Give the folder of a run or of a sweep.")
    if _is_sweep(path) or _has_metrics(path):
        return [path]

    def has_results(child: Path) -> bool:
        metrics = RunFolder(child).metrics
        return _is_sweep(child) or (metrics.is_file() and metrics.stat().st_size > 0)

    if children := sorted(filter(has_results, path.iterdir())):
        return children
    raise UsageError(
        f"{path} holds no run (metrics.jsonl) and no sweep ({JSON_FILE}), nor do its folders. "
        "Give the --out folder of `jaxmoe train` or `jaxmoe sweep`."
    )
