"""Ranking runs by a held-out figure. Runs that differ only in their seed count as one setting."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxmoe.experiments.sweep.noise import LEVEL, lead_p_value
from jaxmoe.experiments.sweep.outcome import FIGURES, Outcome
from jaxmoe.experiments.sweep.results import as_text, key_of, varied_keys
from jaxmoe.utils.units import format_count

_UNEQUAL_TOKENS = 1.1  # the seeds of packed examples differ by a few percent


class Entry(NamedTuple):
    """A run to rank. `fault` says why it has no result, as "failed: ..."."""

    name: str
    settings: dict[str, Any]
    outcome: Outcome
    fault: str = ""


class Standing(NamedTuple):
    """One setting's runs, their `values` by seed, and the p-value of the leader's lead over it.

    `repeats` are further runs of these seeds, which do not count.
    """

    entries: list[Entry]
    values: dict[int, float]
    repeats: list[Entry]
    p_value: float | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.entries[0].settings

    @property
    def names(self) -> str:
        return ", ".join(entry.name for entry in self.entries)

    @property
    def is_whole(self) -> bool:
        """Tell whether every seed gave a result. A mean over the survivors would flatter."""
        return len(self.values) == len(self.entries)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values.values())

    @property
    def is_beaten(self) -> bool:
        return self.p_value is not None and self.p_value < LEVEL


@dataclass(frozen=True)
class Ranking:
    """Settings from the best to the worst, and then those with a run that gave no result.

    Attributes:
        figure: What they are ranked by, such as "loss".
        keys: The keys that label a setting.
    """

    figure: str
    standings: list[Standing]
    keys: list[str]

    @staticmethod
    def of(entries: Sequence[Entry], figure: str, max_keys: int | None = None) -> "Ranking":
        """Rank runs that are scored alike. With over `max_keys` varied, only names label them."""
        sign = FIGURES[figure].sign
        entries = [_with_fault(entry, figure) for entry in entries]
        standings = [_standing(runs, figure) for runs in _by_setting(entries)]
        whole = sorted((s for s in standings if s.is_whole), key=lambda s: sign * s.mean)
        losses = [{seed: sign * x for seed, x in standing.values.items()} for standing in whole]
        for i in range(1, len(whole)):
            whole[i] = whole[i]._replace(p_value=lead_p_value(losses[0], losses[i], len(whole)))
        keys = varied_keys([entry.settings for entry in entries])
        keys = [] if max_keys is not None and len(keys) > max_keys else keys
        return Ranking(figure, whole + [s for s in standings if not s.is_whole], keys)

    @property
    def ranked(self) -> list[Standing]:
        return [standing for standing in self.standings if standing.is_whole]

    @property
    def best(self) -> Standing | None:
        return next(iter(self.ranked), None)

    @property
    def is_clear(self) -> bool:
        """Tell whether the best setting's lead over every other is beyond the noise."""
        others = self.ranked[1:]
        return bool(others) and all(standing.is_beaten for standing in others)

    def label(self, standing: Standing) -> str:
        """Name a setting by its values, or by its runs if those do not tell it from another."""
        values = ", ".join(f"{key}={setting_text(standing.settings, key)}" for key in self.keys)
        is_unique = sum(s.settings == standing.settings for s in self.standings) == 1
        return values if values and is_unique else standing.names

    def table(self) -> list[dict[str, str]]:
        """Format the standings. A column that would be empty is left out."""
        rows = [self._row(place, standing) for place, standing in enumerate(self.standings, 1)]
        used = {column for row in rows for column, cell in row.items() if cell}
        return [{column: cell for column, cell in row.items() if column in used} for row in rows]

    def _row(self, place: int, standing: Standing) -> dict[str, str]:
        values = list(standing.values.values()) if standing.is_whole else []
        outcomes = [entry.outcome for entry in standing.entries] if values else []
        tokens = sum(outcome.tokens / len(outcomes) for outcome in outcomes)
        flops = sum(outcome.flops / len(outcomes) for outcome in outcomes)
        best, p = self.best, standing.p_value
        faults = dict.fromkeys(e.fault.partition(":")[0] for e in standing.entries if e.fault)
        return {
            "#": str(place),
            f"held-out {self.figure}": f"{standing.mean:.4f}" if values else ", ".join(faults),
            **{key: setting_text(standing.settings, key) for key in self.keys},
            "sd": f"{statistics.stdev(values):.4f}" if len(values) > 1 else "",
            "gap": f"{standing.mean - best.mean:+.4f}" if best and values and place > 1 else "",
            "p": "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}",
            "tokens": format_count(tokens) if tokens else "",
            "FLOPs": f"{flops:.2e}" if flops else "",
            "runs": standing.names,
        }

    def verdict(self, more_seeds: str) -> str:
        """Name the best setting and judge its lead. `more_seeds` says how to get more of them."""
        if not self.ranked:
            return f"No setting has a held-out {self.figure} for all of its runs."
        best, *others = self.ranked
        over = f" over {len(best.values)} seeds" * (len(best.values) > 1)
        text = f"Best: {self.label(best)}, with a held-out {self.figure} of {best.mean:.4f}{over}."
        if not others:
            return f"{text} No other setting has a result to compare."
        if all(len(standing.values) == 1 for standing in self.ranked):
            if others[0].mean == best.mean:
                text += " It ties with #2."
            return f"{text} One seed cannot tell whether a lead is beyond the noise. {more_seeds}"
        if self.is_clear:
            return f"{text} Its lead over every other setting is beyond the noise."
        places = {f"#{place}": standing for place, standing in enumerate(others, 2)}
        untested = [place for place, s in places.items() if s.p_value is None]
        close = [place for place, s in places.items() if not (place in untested or s.is_beaten)]
        if close:
            text += f" Its lead over {', '.join(close)} is within the noise."
        if untested:
            text += f" The seeds cannot tell it from {', '.join(untested)}: too few are shared, or "
            text += "their gaps are all equal."
        return f"{text} {more_seeds}"

    def notes(self) -> Iterator[str]:
        """Yield what a reader of the table should know: its key, and each run's fault."""
        if any(standing.p_value is not None for standing in self.standings):
            yield (
                "sd is the spread over seeds. p is from a t-test of the gap, paired by seed and "
                f"corrected for {len(self.ranked)} settings; under {LEVEL} is beyond the noise."
            )
        tokens = [entry.outcome.tokens for standing in self.ranked for entry in standing.entries]
        if tokens and max(tokens) > _UNEQUAL_TOKENS * min(tokens):
            least, most = format_count(min(tokens)), format_count(max(tokens))
            yield f"The runs are judged after different numbers of tokens, from {least} to {most}."
        for entry in (entry for standing in self.standings for entry in standing.entries):
            if remark := entry.fault or "; ".join(_remarks(entry.outcome, self.figure)):
                yield f"{entry.name}: {remark.removesuffix('.')}."
        for standing in self.standings:
            names = {entry.outcome.seed: entry.name for entry in standing.entries}
            for entry in standing.repeats:
                result = entry.fault or f"held-out {self.figure} {_value(entry, self.figure):.4f}"
                yield (
                    f"{entry.name} ({result}) repeats the settings and seed of "
                    f"{names[entry.outcome.seed]}, so only that one counts."
                )


def setting_text(settings: dict[str, Any], key: str) -> str:
    return "unset" if settings.get(key) is None else as_text(settings[key])


def _value(entry: Entry, figure: str) -> float:
    return entry.outcome.figures[figure] or 0.0


def _with_fault(entry: Entry, figure: str) -> Entry:
    if entry.outcome.divergence:
        return entry._replace(fault=f"diverged: {entry.outcome.divergence}")
    if not entry.fault and entry.outcome.figures.get(figure) is None:
        return entry._replace(fault=f"no result: it has no finite held-out {figure}")
    return entry


def _standing(runs: list[Entry], figure: str) -> Standing:
    """Count each seed's first run. A repeat, as on another mesh, is no new sample of the noise."""
    counted: dict[int, Entry] = {}
    repeats = [run for run in runs if counted.setdefault(run.outcome.seed, run) is not run]
    values = {seed: _value(run, figure) for seed, run in counted.items() if not run.fault}
    return Standing(list(counted.values()), values, repeats)


def _is_other_setting(one: Outcome, other: Outcome) -> bool:
    """Tell whether two runs of one config and seed may differ in what that does not record."""
    return one.seed == other.seed and (one.is_custom or other.is_custom or one.data != other.data)


def _by_setting(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Group the runs that differ only in their seed, and have come equally far."""
    groups: dict[tuple[str, int], list[Entry]] = {}
    for entry in entries:
        outcome, copy = entry.outcome, 0
        key = key_of([entry.settings, 0 if outcome.is_finished or entry.fault else outcome.step])
        while any(_is_other_setting(e.outcome, outcome) for e in groups.get((key, copy), ())):
            copy += 1
        groups.setdefault((key, copy), []).append(entry)
    return list(groups.values())


def _remarks(outcome: Outcome, figure: str) -> Iterator[str]:
    steps = outcome.config.get("steps")
    if outcome.stopped_early:
        yield f"stopped early at step {outcome.last_step} of {steps}"
    if outcome.config.get("early_stopping_patience"):
        yield f"judged at its best step, {outcome.step}"
    elif not outcome.is_finished:
        yield f"unfinished, and judged at step {outcome.step} of {steps}"
    began, value = outcome.initial.get(figure), outcome.figures[figure]
    if began is not None and value is not None and FIGURES[figure].sign * (value - began) >= 0:
        yield f"no better than the {began:.4f} that it began at"
