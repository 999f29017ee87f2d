"""A run's metrics as arrays, read from its folder or from what `Trainer.step` returned."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxmoe.errors import UsageError
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.sweep.results import imbalance
from jaxmoe.mesh import AnyMesh, mesh_sizes

_MAX_WINDOWS = 256


@dataclass
class Loads:
    """Each MoE layer's loads, summed over windows of steps that widen as the run grows."""

    steps: list[int] = field(default_factory=list)  # each window's last step
    windows: list[Float[np.ndarray, " all_experts"]] = field(default_factory=list)
    counts: tuple[int, ...] = ()
    width: int = 1
    seen: int = 0

    def add(self, step: int, layers: list[Any]) -> None:
        counts = tuple(map(len, layers))
        if self.seen and counts != self.counts:
            raise ValueError(f"load has {counts} experts, and had {self.counts} before")
        self.counts, load = counts, np.concatenate(layers).astype(float)
        if load.ndim != 1 or not np.all((load >= 0) & (load < np.inf)) or 0 in counts:
            raise ValueError("load must hold a list of counts for each layer")
        if self.seen == self.width * _MAX_WINDOWS:
            pairs = zip(self.windows[::2], self.windows[1::2], strict=True)
            self.windows, self.steps = [a + b for a, b in pairs], self.steps[1::2]
            self.width *= 2
        if self.seen % self.width:
            load += self.windows.pop()
            self.steps.pop()
        self.windows.append(load)
        self.steps.append(step)
        self.seen += 1

    def by_layer(self) -> list[Float[np.ndarray, "windows _experts"]]:
        return np.split(np.stack(self.windows), np.cumsum(self.counts)[:-1], axis=1)


@dataclass
class History:
    """One run. `curves` maps a metric to its steps and values; NaN is a non-finite value."""

    name: str
    curves: dict[str, tuple[Int[np.ndarray, " _n"], Float[np.ndarray, " _n"]]]
    loads: Loads
    mesh: tuple[int, int] | None = None
    layers: list[int] | None = None  # the number of each MoE layer, where dense ones lie between
    sliced: bool = False
    config: str = ""


def from_folder(path: Path, name: str) -> History:
    folder = RunFolder(path)
    rows = folder.read_metrics() if folder.metrics.is_file() else ()
    history = _collect(name, rows, str(folder.metrics))
    if folder.info.is_file():
        info = folder.read_info()
        try:
            history.mesh = int(info["mesh"]["data"]), int(info["mesh"]["expert"])
            history.layers = [int(layer["layer"]) for layer in info["layers"]]
            history.sliced = info.get("split") == "hidden"
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{folder.info} is damaged ({error!r}). Restore it.") from None
    if folder.config.is_file():
        history.config = folder.config.read_text(encoding="utf-8-sig", errors="replace")
    return history


def from_metrics(steps: Iterable[Mapping[str, Any]], name: str, mesh: AnyMesh | None) -> History:
    def rows() -> Iterator[dict[str, Any]]:
        for step, metrics in enumerate(steps, 1):
            if not isinstance(metrics, Mapping):
                raise UsageError(
                    f"{name}, item {step}: expected the metrics that Trainer.step returns, "
                    f"not {type(metrics).__name__}."
                )
            row = {"step": step, **metrics}
            if (stats := getattr(metrics, "stats", None)) and stats.layers:
                row |= {"entropy": stats.entropy, "drop_rate": stats.drop_rate}
                row["load"] = [np.asarray(layer.load) for layer in stats.layers]
            yield row

    history = _collect(name, rows(), name)
    history.mesh = None if mesh is None else mesh_sizes(mesh)
    return history


def _collect(name: str, rows: Iterable[dict[str, Any]], origin: str) -> History:
    points: dict[str, list[tuple[int, float]]] = defaultdict(list)
    loads = Loads()
    for row in rows:
        step, load = int(row.pop("step")), row.pop("load", None)
        try:
            if load is not None and len(load):
                loads.add(step, load)
                row["imbalance"] = max(imbalance(np.asarray(layer, float)) for layer in load)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{origin}, step {step}: {error}. Mend or delete that row.") from None
        for key, value in row.items():
            if value is None or isinstance(value, int | float) or getattr(value, "ndim", 1) == 0:
                points[key].append((step, np.nan if value is None else float(value)))
    if "loss" not in points:
        raise UsageError(f"{origin} holds no step with a loss yet. Train first, then report.")
    curves = {}
    for key, pairs in points.items():
        steps, values = map(np.array, zip(*pairs, strict=True))
        curves[key] = steps, np.where(np.isfinite(values), values, np.nan)
    return History(name, curves, loads)
