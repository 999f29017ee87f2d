"""A run's metrics as arrays, read from its folder or from what `Trainer.step` returned."""

from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config.loading import MAX_CONFIG_BYTES
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.sweep.outcome import read_rows
from jaxmoe.mesh import AnyMesh, MeshShape
from jaxmoe.routing import imbalance

MAX_METRICS = 1024
MAX_EXPERTS = 1 << 20  # layers times the most experts in one
MAX_DEVICES = 1 << 20
DEAD_SHARE = 0.01  # an expert with less than this fraction of an even share is dead
_RECENT = 0.1  # the last fraction of a run, on which it is judged
_FEWEST_TOKENS = 10  # per expert, below which chance alone leaves some unused
_MAX_WINDOWS = 256
_FIRST_SAMPLES, _LAST_SAMPLES = 4, 12
_MAX_COUNT = 2**53  # floats count exactly up to here
_MAX_DRAWN = 1e100  # the axes overflow near a float's limit

Curve = tuple[Int[np.ndarray, " _n"], Float[np.ndarray, " _n"]]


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
        if len(counts) * max(counts) > MAX_EXPERTS:
            raise ValueError(f"load has more than {MAX_EXPERTS:,} experts")
        self.counts, load = counts, np.concatenate(layers).astype(float)
        if load.ndim != 1 or not np.all((load >= 0) & (load < _MAX_COUNT)) or 0 in counts:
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

    @property
    def recent(self) -> int:
        """Return the number of windows in a tenth of the run."""
        return max(1, round(len(self.steps) * _RECENT))

    def smoothed_shares(self) -> Iterator[Float[np.ndarray, "windows _experts"]]:
        """Yield each layer's `shares` over a moving tenth of the run; NaN for too few tokens."""
        for layer in self.by_layer():
            sums = layer.cumsum(0)
            sums[self.recent :] -= sums[: -self.recent].copy()
            yield np.where(sums.mean(1, keepdims=True) >= _FEWEST_TOKENS, shares(sums), np.nan)


def shares(load: Float[np.ndarray, "*windows E"]) -> Float[np.ndarray, "*windows E"]:
    """Return loads as multiples of an even share, and NaN where no token was routed."""
    mean = load.mean(-1, keepdims=True)
    return load / np.where(mean > 0, mean, np.nan)


@dataclass
class History:
    """One run's metrics. `curves` maps each to its steps and values, with NaN for non-finite."""

    name: str
    curves: dict[str, Curve]
    loads: Loads
    mesh: MeshShape | None = None
    layers: list[int] | None = None  # the number of each MoE layer, where dense ones lie between
    sliced: bool = False
    moves: list[int] = field(default_factory=list)  # the steps after which experts were placed
    path: Path | None = None
    config: str = ""
    is_fine_tune: bool = False
    teacher: str | None = None
    samples: list[dict[str, Any]] = field(default_factory=list)  # the first and the last few

    @property
    def has_rewards(self) -> bool:
        """Tell whether the run is GRPO's, whose loss says nothing of its progress."""
        return "reward" in self.curves and "sampler_kl" in self.curves

    @property
    def has_preferences(self) -> bool:
        return "reward_accuracy" in self.curves

    @property
    def layer_numbers(self) -> Sequence[int]:
        count = len(self.loads.counts)
        known = (self.layers or [])[:count]  # prediction layers come last, and may not have run
        return known if len(known) == count else range(count)

    @property
    def sources(self) -> dict[str, str]:
        """Return the name of each data source in a mixture, by its held-out loss's key."""
        keys = (key for key in self.curves if key.startswith("eval_loss/"))
        return {key: key.partition("/")[2] for key in keys}

    @property
    def recent_steps(self) -> tuple[int, int]:
        """Return the first and last step of the run's last tenth."""
        steps, loads = self.curves["loss"][0], self.loads
        if len(loads.steps) > loads.recent:
            return loads.steps[-loads.recent - 1] + 1, steps[-1]
        return steps[-max(1, round(len(steps) * _RECENT))], steps[-1]

    def finite(self, key: str) -> Curve:
        """Return a metric's finite points. There are none if the run has no such metric."""
        steps, values = self.curves.get(key, (np.zeros(0, int), np.zeros(0)))
        return steps[np.isfinite(values)], values[np.isfinite(values)]

    def spent(self, cost: str, steps: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"] | None:
        """Return the "tokens" or "flops" of the run up to each of `steps`, if it logs them."""
        logged, amounts = self.finite(cost)
        totals = np.r_[0, amounts.cumsum()]
        return totals[np.searchsorted(logged, steps, "right")] if totals[-1] > 0 else None

    def recent(self, key: str) -> Float[np.ndarray, " _n"]:
        steps, values = self.finite(key)
        return values[steps >= self.recent_steps[0]]

    def recent_shares(self) -> dict[int, Float[np.ndarray, " _experts"]]:
        """Return each layer's `shares` over the run's last tenth, by layer number."""
        layers = self.loads.smoothed_shares() if self.loads.seen else ()
        return {number: x[-1] for number, x in zip(self.layer_numbers, layers, strict=True)}

    def first_shares(self) -> dict[int, Float[np.ndarray, " _experts"]]:
        """Return each layer's `shares` over the run's first tenth, by layer number."""
        layers = self.loads.smoothed_shares() if self.loads.seen else ()
        end = self.loads.recent - 1
        return {number: x[end] for number, x in zip(self.layer_numbers, layers, strict=True)}

    def dead_experts(self) -> list[tuple[int, int]]:
        """Return `(layer, expert)` for each expert that was almost unused in the last tenth."""
        layers = self.recent_shares().items()
        return [(layer, int(i)) for layer, x in layers for i in np.flatnonzero(x < DEAD_SHARE)]


def from_folder(path: Path, name: str) -> History:
    folder = RunFolder(path)
    history = _collect(name, read_rows(folder), str(folder.metrics))
    history.path, history.is_fine_tune = path, folder.source.is_dir()
    samples = folder.read_samples()
    history.samples = [*islice(samples, _FIRST_SAMPLES), *deque(samples, _LAST_SAMPLES)]
    if folder.info.is_file():
        info = folder.read_info()
        try:
            history.mesh = MeshShape(**{name: int(n) for name, n in dict(info["mesh"]).items()})
            history.layers = [int(layer["layer"]) for layer in info["layers"]]
            history.sliced = info.get("split") == "hidden"
            match info.get("data"):
                case {"teacher": {"name": str(teacher)}}:
                    history.teacher = teacher
            if min(history.mesh) < 1 or history.mesh.devices > MAX_DEVICES:
                raise ValueError(f"a mesh has from 1 to {MAX_DEVICES:,} devices")
            if not all(0 <= layer < MAX_EXPERTS for layer in history.layers):
                raise ValueError("a layer's number is out of range")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"{folder.info} is damaged ({error!r:.200}). Restore it.") from None
    if folder.config.is_file():
        with folder.config.open(encoding="utf-8-sig", errors="replace") as file:
            history.config = file.read(MAX_CONFIG_BYTES)  # only shown, so any text will do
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
                row |= {key: getattr(stats, key) for key in ("entropy", "drop_rate", "rounds")}
                row["load"] = [np.asarray(layer.load) for layer in stats.layers]
            yield row

    history = _collect(name, rows(), name)
    history.mesh = None if mesh is None else MeshShape.of(mesh)
    return history


def _collect(name: str, rows: Iterable[dict[str, Any]], origin: str) -> History:
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, ...
    loads, moves = Loads(), []
    for row in rows:
        step, load = row.pop("step"), row.pop("load", None)
        try:
            if not abs(step) < _MAX_COUNT:
                raise ValueError("the step is out of range")
            if load is not None and len(load):
                loads.add(int(step), load)
                row["imbalance"] = imbalance(load)
            for key in [key for key in row if str(key).startswith("initial_eval_")]:
                if (initial := row.pop(key)) is not None:
                    points[key.removeprefix("initial_")].extend((0, float(initial)))
            if isinstance(row.get("placement"), list):
                moves.append(int(step))
            for key, value in row.items():
                if (
                    value is None
                    or isinstance(value, int | float)
                    or getattr(value, "ndim", 1) == 0
                ):
                    points[str(key)].extend((int(step), np.nan if value is None else float(value)))
            if len(points) > MAX_METRICS:
                raise ValueError(f"more than {MAX_METRICS:,} metrics")
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"{origin}, step {step!s:.20}: {error!s:.200}. Fix or delete that row."
            ) from None
    if "loss" not in points:
        raise UsageError(f"{origin} holds no step with a loss yet. Train first, then report.")
    curves = {}
    for key, pairs in points.items():
        steps, values = np.reshape(pairs, (-1, 2)).T
        curves[key] = steps.astype(int), np.where(abs(values) < _MAX_DRAWN, values, np.nan)
    if loads.seen:
        dead = sum((layer < DEAD_SHARE).sum(1) for layer in loads.smoothed_shares())
        curves["dead"] = np.array(loads.steps), np.asarray(dead, float)
    return History(name, curves, loads, moves=moves)
