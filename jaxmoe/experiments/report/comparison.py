"""Several runs side by side: their ranking, the settings that differ, and their curves by cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxmoe.errors import some
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.report import charts, page
from jaxmoe.experiments.report.history import History, from_folder
from jaxmoe.experiments.sweep.implied import with_defaults
from jaxmoe.experiments.sweep.keys import result_settings
from jaxmoe.experiments.sweep.outcome import (
    FIGURES,
    Outcome,
    common_figure,
    figure_mismatch,
    read_outcome,
)
from jaxmoe.experiments.sweep.ranking import Entry, Ranking, setting_text
from jaxmoe.experiments.sweep.results import key_of, varied_keys
from jaxmoe.experiments.sweep.runs import RunSweep
from jaxmoe.utils.units import format_table

_MAX_LABEL_KEYS = 3
_MAX_CHARTED_SETTINGS = 20  # the number of colours
_MAX_SMOOTHED = 100  # points of a training curve
_COSTS = {"tokens": "tokens", "flops": "FLOPs"}
# Data with one digest is the same, under any path or commit.
_NAMED_BY = {"data": ("data.path", "data.sources"), "held_out": ("data.eval_path",)}
_MORE_SEEDS = "Train each setting with the same two or more seeds."
_EVALUATE = "To compare them on one file, use `jaxmoe eval RUN --data FILE`."


@dataclass
class Comparison:
    """Runs and what sets them apart.

    Attributes:
        rankings: One for each set of runs that are scored alike, with its conclusions.
        caveats: Why runs are not all in one ranking.
        settings: The table of the settings that differ.
        command: The command that trains the best run again.
    """

    runs: list[History]
    rankings: list[tuple[Ranking, list[str]]] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    settings: list[dict[str, str]] = field(default_factory=list)
    command: str = ""

    def __post_init__(self) -> None:
        # A setting's seeds share a label, and so a colour.
        self._labels = {run.name: run.name for run in self.runs}
        self._diverged, order = set(), []
        for ranking, _ in self.rankings:
            for standing in ranking.standings:
                label = ": ".join(dict.fromkeys([standing.names, ranking.label(standing)]))
                entries = standing.entries + standing.repeats
                self._labels |= {entry.name: label for entry in entries}
                self._diverged |= {entry.name for entry in entries if entry.outcome.divergence}
                order += [entry.name for entry in entries]
        self.runs = sorted(self.runs, key=lambda run: [*order, run.name].index(run.name))
        labels = dict.fromkeys(self._labels[run.name] for run in self.runs)
        self.legend = {label: charts.colour(i) for i, label in enumerate(labels)}

    def colour(self, run: History) -> str:
        return self.legend[self._labels[run.name]]

    def curve(
        self, run: History, x: np.ndarray, y: np.ndarray, marked: bool, dashed: bool = False
    ) -> charts.Curve:
        return charts.Curve(x, y, self.colour(run), marked, dashed, run.name in self._diverged)

    def text(self) -> Iterator[str]:
        """Yield the paragraphs for a terminal."""
        if self.settings:
            yield f"Settings that differ:\n{format_table(self.settings)}"
        if self.caveats:
            yield "\n".join(self.caveats)
        for ranking, conclusions in self.rankings:
            yield format_table(ranking.table())
            yield "\n".join([*ranking.notes(), *conclusions])

    def parts(self) -> Iterator[str]:
        """Yield the sections for the page."""
        if self.rankings or self.caveats:
            yield page.heading("Ranking")
        yield from map(page.paragraph, self.caveats)
        for ranking, conclusions in self.rankings:
            yield from map(page.paragraph, conclusions)
            yield page.table(ranking.table())
            yield from map(page.note, ranking.notes())
        if self.command:
            yield page.note("This trains the best setting again:") + page.command(self.command)
        if figures := list(self._figures()):
            yield page.heading("By tokens and by FLOPs")
            yield page.legend(self.legend) + page.grid(figures, wide=True)
            if self._diverged:
                yield page.note("A run that diverged may lie outside the charts.")
        if self.settings:
            yield page.heading("Settings that differ") + page.table(self.settings)

    def _figures(self) -> Iterator[str]:
        if len(self.runs) < 2:
            return
        names = dict.fromkeys(ranking.figure for ranking, _ in self.rankings) or ["loss"]
        caption = "Dots are evaluations." + " Not all runs can be compared." * bool(self.caveats)
        for metric, name in {FIGURES[name].metric: name for name in names}.items():
            name = "loss" if metric == "eval_loss" else name  # whichever the objective logs
            yield from self._by_cost(f"Held-out {name}", caption, [metric])
        rewarded = all(run.has_rewards for run in self.runs)
        keys = ["reward"] if rewarded else ["nll", "divergence", "preference_loss", "loss"]
        title = "Training reward" if rewarded else "Training loss"
        yield from self._by_cost(title, "Averaged over neighbouring steps.", keys)

    def _by_cost(self, title: str, caption: str, keys: list[str]) -> Iterator[str]:
        """Draw the first of `keys` that each run has, against its tokens and against its FLOPs."""
        for cost, unit in _COSTS.items():
            curves, missing = [], []
            for run in self.runs:
                key = next((key for key in keys if key in run.curves), None)
                if key and (spent := run.spent(cost, run.curves[key][0])) is not None:
                    x, y = _smoothed(spent, run.curves[key][1])
                    curves.append(self.curve(run, x, y, marked=key.startswith("eval_")))
                else:
                    missing.append(run.name)
            if curves:
                note = f"{caption} Not logged by {some(missing)}." if missing else caption
                yield page.figure(f"{title} by {unit}", note, charts.by_cost(curves, unit))


def compare(runs: list[History]) -> Comparison:
    """Rank the runs that are scored alike, and say why any others are not."""
    outcomes = {run.name: read_outcome(RunFolder(run.path)) for run in runs if run.path}
    if len(outcomes) < 2:
        return Comparison(runs)
    entries, unscored = [], []
    for name, outcome in outcomes.items():
        if outcome.figures and (outcome.step or outcome.divergence):
            entries.append(Entry(name, _setting(outcome, list(outcomes.values())), outcome))
        else:
            unscored.append(name)
    caveats = [f"Not ranked, for lack of a held-out figure on known tokens: {some(unscored)}."]
    caveats *= bool(unscored)
    sets = _by_tokens(entries)
    if len(sets) > 1:
        why = "their held-out tokens differ"
        caveats.append(f"{_apart(sets)} are not ranked together, as {why}. {_EVALUATE}")
    rankings = []
    for same_tokens in sets:
        if len(alike := _by_figure(same_tokens)) > 1:
            why = figure_mismatch([entry.outcome for entry in same_tokens])
            caveats.append(f"{_apart(alike)} are not ranked together, as {why}. {_EVALUATE}")
        for rivals in filter(lambda rivals: len(rivals) > 1, alike):
            figure = common_figure([entry.outcome for entry in rivals])
            assert figure
            ranking = Ranking.of(rivals, figure, _MAX_LABEL_KEYS)
            rankings.append((ranking, [ranking.verdict(_MORE_SEEDS)]))
    return Comparison(runs, rankings, caveats, _differing(outcomes))


def compare_sweep(sweep: RunSweep, folder: Path) -> Comparison:
    """Compare a sweep's runs by its own record, which outlives their folders."""
    ranking, best = sweep.ranking, sweep.best
    charted = [
        e for standing in ranking.standings[:_MAX_CHARTED_SETTINGS] for e in standing.entries
    ]
    names = [entry.name for entry in charted] + [
        p.run for p in sweep.points if p.status == "pending"
    ]
    paths = [folder / name for name in names if _has_steps(RunFolder(folder / name))]
    conclusions = list(sweep.conclusions())
    if len(ranking.standings) > _MAX_CHARTED_SETTINGS:
        conclusions.append(f"The charts show the best {_MAX_CHARTED_SETTINGS} settings.")
    return Comparison(
        [from_folder(path, path.name) for path in paths],
        [(ranking, conclusions)],
        settings=_differing(
            {point.run: point.outcome for point in sweep.points if point.outcome.data}
        ),
        command=best.command if best else "",
    )


def _setting(outcome: Outcome, among: list[Outcome]) -> dict[str, Any]:
    """Return the keys that decide a run's result, spelt as in the runs that have the same."""
    given = {key for other in among for key in other.config} - {"seed"}
    settings = with_defaults(outcome.config)
    for digest, keys in _NAMED_BY.items():
        if own := getattr(outcome, digest):
            first = next(other for other in among if getattr(other, digest) == own)
            settings = {key: value for key, value in settings.items() if key not in keys}
            settings |= {key: first.config[key] for key in keys if key in first.config}
    return result_settings({key: value for key, value in settings.items() if key in given})


def _has_steps(run: RunFolder) -> bool:
    return run.metrics.is_file() and any(run.read_metrics())


def _by_tokens(entries: Sequence[Entry]) -> list[list[Entry]]:
    sets: list[list[Entry]] = []
    for entry in entries:
        for each in sets:
            if all(entry.outcome.has_tokens_of(other.outcome) for other in each):
                each.append(entry)
                break
        else:
            sets.append([entry])
    return sets


def _by_figure(entries: list[Entry]) -> list[list[Entry]]:
    """Split runs by the meaning of the figure of theirs that the fewest keys change."""
    sets: dict[str, list[Entry]] = {}
    for entry in entries:
        *_, figure = entry.outcome.figures
        sets.setdefault(key_of([figure, entry.outcome.definition(figure)]), []).append(entry)
    return list(sets.values())


def _apart(sets: list[list[Entry]]) -> str:
    names = [", ".join(entry.name for entry in each) for each in sets]
    *rest, last = (
        f"({name})" if len(each) > 1 else name for name, each in zip(names, sets, strict=True)
    )
    return f"{', '.join(rest)} and {last}"


def _differing(outcomes: dict[str, Outcome]) -> list[dict[str, str]]:
    """Tabulate the settings that differ, with whichever are fewer as columns: keys or runs."""
    configs = {name: outcome.config for name, outcome in outcomes.items() if outcome.config}
    keys = varied_keys(list(configs.values()))
    if len(keys) > len(configs):
        return [
            {"": key} | {name: setting_text(config, key) for name, config in configs.items()}
            for key in keys
        ]
    return [
        {"run": name} | {key: setting_text(config, key) for key in keys}
        for name, config in configs.items()
        if keys
    ]


def _smoothed(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    parts = np.array_split(np.arange(len(x)), min(len(x), _MAX_SMOOTHED))
    return np.array([x[part].mean() for part in parts]), np.array(
        [y[part].mean() for part in parts]
    )
