"""The record of a sweep that trains runs: its points, their ranking, and the files they are in."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from jaxmoe.experiments.sweep.implied import with_defaults
from jaxmoe.experiments.sweep.keys import changes_result, full_key
from jaxmoe.experiments.sweep.outcome import Number, Outcome, common_figure
from jaxmoe.experiments.sweep.ranking import Entry, Ranking
from jaxmoe.experiments.sweep.results import MAX_KEYS, Sweep, as_text, read_sweep, write_sweep

MAX_RUNS = 1000
# No value lies beyond these: a count of 1, or a coefficient of 0.
_FLOORS = {int: 1, float: 0}


class Point(pydantic.BaseModel, frozen=True):
    """One run of a sweep.

    Attributes:
        run: The name of its folder, in the sweep's.
        settings: Its values from the grid.
        matched: The steps and the schedule that give it the same tokens as the other points.
        pinned: The commits of its data and models, and the step of any that is a run.
        implied: Its values for keys that its config omits, such as the `init` model's `router.k`.
        command: The `jaxmoe train` command for the same run.
    """

    run: Annotated[str, pydantic.Field(pattern=r"^[0-9]{1,20}$")] = "0"
    settings: Annotated[dict[str, Any], pydantic.Field(max_length=MAX_KEYS)]
    matched: dict[str, Any] = {}
    pinned: dict[str, Any] = {}
    implied: dict[str, Any] = {}
    status: Literal[
        "pending", "ok", "diverged", "invalid", "failed", "out of memory", "timed out"
    ] = "pending"
    reason: str = ""
    command: str = ""
    outcome: Outcome

    @property
    def overrides(self) -> dict[str, Any]:
        """Return all that the run changes in the sweep's config."""
        return self.settings | self.matched | self.pinned

    @property
    def values(self) -> dict[str, Any]:
        """Return the run's settings, whether its config spells them out or not."""
        return with_defaults(self.implied | self.outcome.config)

    def value(self, key: str) -> Any:
        """Return the value that the run has for a key, which its own grid may not have had."""
        given = self.settings.get(key)
        return given if isinstance(given, dict) else self.values.get(full_key(key), given)


class RunSweep(pydantic.BaseModel, frozen=True):
    """The runs that a sweep has trained or is to train, and their ranking.

    Examples:
        >>> from jaxmoe.experiments.sweep import RunSweep
        >>> def point(run, k, loss):
        ...     outcome = {"config": {"router.k": k}, "figures": {"loss": loss}}
        ...     return {"run": run, "settings": {"router.k": k}, "status": "ok", "outcome": outcome}
        >>> points = [point("001", 1, 2.5), point("002", 2, 2.25)]
        >>> RunSweep(fingerprint="", points=points).ranking.best.settings
        {'router.k': 2}
    """

    format: Literal[2] = 2
    fingerprint: str
    date: str = ""  # for chat templates that print one
    inputs: dict[str, str] = {}  # digests of data and weights, by name
    versions: dict[str, str | int] = {}  # the first commit or step of each data set and model
    budgets: dict[str, Number] = {}  # the tokens that a run reads, by its `steps` and `epochs`
    points: list[Point] = pydantic.Field(default=[], max_length=MAX_RUNS)

    @property
    def keys(self) -> list[str]:
        """List the keys that tell settings apart, which the seed does not."""
        given = dict.fromkeys(key for point in self.points for key in point.settings)
        return [key for key in given if changes_result(key) and key != "seed"]

    @property
    def ranking(self) -> Ranking:
        """Rank the points that have ended."""
        keys = self.keys
        entries = [
            Entry(
                point.run,
                {key: point.value(key) for key in keys},
                point.outcome,
                "" if point.status == "ok" else f"{point.status}: {point.reason}",
            )
            for point in self.points
            if point.status != "pending"
        ]
        measured = [point.outcome for point in self.points if point.status == "ok"]
        return Ranking.of(entries, (measured and common_figure(measured)) or "loss")

    @property
    def best(self) -> Point | None:
        """Return the first run of the best setting."""
        best = self.ranking.best
        return best and next(point for point in self.points if point.run == best.entries[0].name)

    def conclusions(self) -> Iterator[str]:
        """Yield the verdict, and what to try next."""
        ranking = self.ranking
        seeds = sorted({point.outcome.seed for point in self.points}) or [0]
        more = ",".join(map(str, [*seeds, seeds[-1] + 1, seeds[-1] + 2]))
        yield ranking.verdict(f"Repeat the command with --set seed={more} to train more seeds.")
        means = [standing.mean for standing in ranking.ranked]
        if means and means[0] not in means[1:]:
            matched = {key for point in self.points for key in point.matched}
            yield from _edges(ranking, [key for key in ranking.keys if key not in matched])
        if pending := sum(point.status == "pending" for point in self.points):
            yield f"{pending} of {len(self.points)} runs are unfinished, and are not ranked."

    def save(self, folder: Path) -> None:
        """Write sweep.json and sweep.csv, each atomically."""
        keys = self.keys
        write_sweep(folder, self, [_record(point, keys) for point in self.points])


def load_sweep(folder: Path) -> Sweep | RunSweep:
    """Read the sweep in `folder`, of either kind."""
    return read_sweep(folder, _EITHER)


def _format_of(stored: Any) -> str:
    return "runs" if isinstance(stored, dict) and stored.get("format") == 2 else "layouts"


_EITHER: pydantic.TypeAdapter[Sweep | RunSweep] = pydantic.TypeAdapter(
    Annotated[
        Annotated[Sweep, pydantic.Tag("layouts")] | Annotated[RunSweep, pydantic.Tag("runs")],
        pydantic.Discriminator(_format_of),
    ]
)


def _edges(ranking: Ranking, keys: list[str]) -> Iterator[str]:
    """Yield a line for each key whose best value is the highest or the lowest that was tried."""
    for key in keys:
        tried = [standing.settings[key] for standing in ranking.standings]
        numbers, best = {x for x in tried if type(x) in _FLOORS}, tried[0]
        if type(best) not in _FLOORS or len(numbers) < 2:
            continue
        if best == max(numbers) or _FLOORS[type(best)] < best == min(numbers):
            end, side = ("highest", "above") if best == max(numbers) else ("lowest", "below")
            yield (
                f"{key}={best} is the {end} value tried, so a better one may lie {side}. Add a "
                "value: only the new runs are trained."
            )


def _record(point: Point, keys: list[str]) -> dict[str, Any]:
    outcome, values = point.outcome, {key: point.value(key) for key in keys}
    return {
        "run": point.run,
        **{k: x if isinstance(x, int | float | None) else as_text(x) for k, x in values.items()},
        "seed": outcome.seed,
        "status": point.status,
        **{f"held_out_{name.lower().replace(' ', '_')}": x for name, x in outcome.figures.items()},
        "step": outcome.step,
        "tokens": round(outcome.tokens),
        "flops": outcome.flops or None,
        "reason": point.reason,
    }
