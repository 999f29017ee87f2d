"""Which experts specialise and which could go, claimed only beyond sampling noise.

docs/experts.md states each rule.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmoe.experiments.report.history import DEAD_SHARE
from jaxmoe.experiments.report.verdicts import Verdict
from jaxmoe.experiments.trained.saliency import PARTS, ExpertUsage, equal_saliency
from jaxmoe.utils.statistics import t_threshold

FEWEST_TOKENS = 100  # of each source, for an expert with an even share
_FALSE_CLAIM = 0.05  # the chance that noise alone puts any expert on a list
_SPECIALIST_RATIO = 2
_MAX_LISTED = 3

ByExpert = Float[np.ndarray, "layers E"]
Chosen = Bool[np.ndarray, "layers E"]


class Estimate(NamedTuple):
    """Values with their standard errors. They are NaN past a layer's last expert."""

    value: ByExpert
    error: ByExpert


class Specialist(NamedTuple):
    """An expert, with the shares of one source's tokens and of the others' that it serves."""

    layer: int
    expert: int
    share: float
    elsewhere: float


@dataclass(frozen=True)
class Profile:
    """One source's measurements, as tables by layer and expert.

    Attributes:
        share: The share of the tokens that each expert serves.
        saliency: Its error is infinite for an expert that served too little of the data to tell.
    """

    tokens: int
    share: Estimate
    saliency: Estimate

    @staticmethod
    def of(usage: ExpertUsage) -> "Profile":
        counts, norms = (table(each).swapaxes(0, 1) for each in (usage.counts, usage.norms))
        share, saliency = _ratio(counts, usage.sizes[:, None, None]), _ratio(norms, counts)
        # The stretches can agree by chance, but are never more exact than independent tokens.
        least = np.sqrt((counts.sum(0) + 1) * (1 - share.value)) / usage.tokens
        is_rare = np.count_nonzero(counts, axis=0) < PARTS // 2
        return Profile(
            usage.tokens,
            Estimate(share.value, np.maximum(share.error, least)),
            Estimate(saliency.value, np.where(is_rare, np.inf, saliency.error)),
        )

    @property
    def even_share(self) -> Float[np.ndarray, "layers 1"]:
        return np.nanmean(self.share.value, axis=1, keepdims=True)

    @property
    def load(self) -> ByExpert:
        """Return the loads as multiples of an even share."""
        return self.share.value / np.where(self.even_share, self.even_share, 1)

    @property
    def median_saliency(self) -> Float[np.ndarray, "layers 1"]:
        """Return each layer's median over the experts that add anything, or 1 if none does."""
        used = [row[row > 0] for row in self.saliency.value]
        return np.array([[np.median(row) if len(row) else 1] for row in used])

    @property
    def tokens_needed(self) -> int:
        return math.ceil(round(FEWEST_TOKENS / self.even_share[self.even_share > 0].min(), 3))


@dataclass(frozen=True)
class Findings:
    """What a model's experts do on some sources.

    Attributes:
        judged: The sources that have enough tokens to support a claim.
        specialists: Each judged source's specialists, the clearest first.
        spare: The experts that could go.
        disputed: Those that one source could spare, and to which another gives high saliency.
        pruning: The command that prunes the model for these sources, if there is one.
    """

    layers: tuple[int, ...]
    profiles: dict[str, Profile]
    judged: list[str]
    specialists: dict[str, list[Specialist]]
    spare: Chosen
    disputed: Chosen
    pruning: str = ""

    @property
    def exists(self) -> Chosen:
        """Mark the cells that are experts, since layers may differ in their number."""
        return np.isfinite(next(iter(self.profiles.values())).share.value)

    @property
    def sizes_to_try(self) -> range:
        """Return how many experts a layer might keep: three quarters, or else more."""
        size = int(self.exists.sum(1).max())
        return range(size - _quarter(next(iter(self.profiles.values()))).min(), size)

    def verdicts(self) -> list[Verdict]:
        """Put the findings in plain words."""
        found = list(self._too_little())
        return [*found, self._specialising(), *self._sparing()] if self.judged else found

    def _too_little(self) -> Iterator[Verdict]:
        for name, profile in self.profiles.items():
            if name not in self.judged:
                yield Verdict(
                    f"{name} is too little data to judge the experts by.",
                    f"It has {profile.tokens:,} tokens, so its maps are mostly noise, and no "
                    "finding uses it.",
                    f"Measure at least {profile.tokens_needed:,} tokens of it.",
                )

    def _specialising(self) -> Verdict:
        if len(self.judged) < 2:
            return Verdict(
                "One source cannot show which experts specialise.",
                "That takes a comparison.",
                "Repeat --data with another kind of text.",
            )
        rule = "one source's tokens at least twice as often as the others'"
        least = min(self.profiles[name].tokens for name in self.judged)
        more = f"The smallest source gave {least:,} tokens, and more data may show"
        if not (found := {name: each for name, each in self.specialists.items() if each}):
            evidence = f"Beyond sampling noise, none serves {rule}. {more} some."
            return Verdict("No expert clearly specialises.", evidence, "")
        counts = [f"{len(each):,} in {name}" for name, each in found.items()]
        name = max(found, key=lambda name: _lead(found[name][0]))
        best, total = found[name][0], sum(map(len, found.values()))
        where = f": {_listed(counts)}" if len(found) > 1 else f" in {name}"
        return Verdict(
            f"{self._of_all(total)} specialise{'s' * (total == 1)}{where}.",
            f"Each serves {rule}. The clearest is expert {best.expert} of layer {best.layer}, "
            f"which serves {best.share:.0%} of {name} and {best.elsewhere:.0%} of the rest. "
            f"{more} more.",
            "",
        )

    def _sparing(self) -> Iterator[Verdict]:
        where = self.judged[0] if len(self.judged) == 1 else "every source"
        rule = f"the least salient quarter of its layer, and on {where} is"
        if count := int(self.spare.sum()):
            loads = np.array([self.profiles[name].load for name in self.judged])
            unused = np.count_nonzero(self.spare & (loads < DEAD_SHARE).all(0))
            yield Verdict(
                f"{self._of_all(count)} could go, for data like this.",
                f"Each is in {rule} clearly below the layer's median or unused"
                f"{f' ({unused:,} unused throughout)' * bool(unused)}. Other data may need them.",
                self.pruning,
            )
        else:
            yield Verdict(
                "No expert can clearly be spared.",
                f"None is in {rule} below the layer's median by more than sampling noise.",
                "More data would show smaller differences.",
            )
        if count := int(self.disputed.sum()):
            yield Verdict(
                f"The sources disagree on {count:,} expert{'s' * (count > 1)}.",
                "One source could spare each, but on another it is clearly above its layer's "
                "median saliency.",
                "Prune with every kind of data that the model must keep.",
            )

    def _of_all(self, count: int) -> str:
        return f"{count:,} of the {self.exists.sum():,} experts"


def find(usages: Mapping[str, ExpertUsage]) -> Findings:
    """Compare the experts within each layer, and across the sources that have enough tokens."""
    profiles = {name: Profile.of(usage) for name, usage in usages.items()}
    judged = {name: each for name, each in profiles.items() if each.tokens >= each.tokens_needed}
    layers, cells = next(iter(usages.values())).layers, next(iter(profiles.values())).share.value
    if not judged:
        nothing = np.zeros(cells.shape, bool)
        return Findings(layers, profiles, [], {}, nothing, nothing)
    # Bonferroni's correction: among thousands of experts, some would pass a single test by chance.
    tests = np.isfinite(cells).sum() * len(judged)
    margin = t_threshold(_FALSE_CLAIM / tests, PARTS - 1)

    low, high, lowest = [], [], []
    for each in judged.values():
        lead, noise = each.saliency.value - each.median_saliency, margin * each.saliency.error
        low.append((lead < -noise) | (each.load < DEAD_SHARE))
        high.append(lead > noise)
        lowest.append(low[-1] & _lowest_quarter(each.saliency.value, each))
    overall = table(equal_saliency([usages[name] for name in judged]))
    spare = np.all(low, axis=0) & _lowest_quarter(overall, next(iter(judged.values())))
    disputed = np.any(lowest, axis=0) & np.any(high, axis=0)
    specialists = _specialists(judged, layers, margin) if len(judged) > 1 else {}
    return Findings(layers, profiles, list(judged), specialists, spare, disputed)


def table(layers: list[np.ndarray]) -> Float[np.ndarray, "layers ... E"]:
    """Stack the layers' arrays, with NaN past the last expert of a layer that has fewer."""
    stacked = np.full((len(layers), *max(layer.shape for layer in layers)), np.nan)
    for row, layer in zip(stacked, layers, strict=True):
        row[..., : layer.shape[-1]] = layer
    return stacked


def _ratio(sums: Float[np.ndarray, "parts layers E"], sizes: np.ndarray) -> Estimate:
    """Divide the totals, and estimate the error from how the stretches differ (batch means)."""
    size = np.maximum(sizes.sum(0), 1)
    value = sums.sum(0) / size
    return Estimate(value, np.sqrt(PARTS * np.var(sums - value * sizes, axis=0, ddof=1)) / size)


def _quarter(profile: Profile) -> Int[np.ndarray, " layers"]:
    """Count a quarter of each layer's experts, or fewer if a token would be left too few."""
    experts = np.isfinite(profile.share.value).sum(1)
    chosen = np.nansum(profile.share.value, axis=1).round().astype(int)
    return np.minimum(experts // 4, experts - chosen)


def _lowest_quarter(saliency: ByExpert, profile: Profile) -> Chosen:
    """Mark each layer's least salient quarter, and any further experts that add nothing."""
    ranked = np.pad(np.sort(saliency, axis=1), ((0, 0), (1, 0)))
    return saliency <= np.take_along_axis(ranked, _quarter(profile)[:, None], axis=1)


def _specialists(
    profiles: Mapping[str, Profile], layers: tuple[int, ...], margin: float
) -> dict[str, list[Specialist]]:
    """Compare each expert's largest share of a source with its mean share of the others."""
    shares, errors = np.stack([each.share for each in profiles.values()], axis=1)
    found = {}
    for i, name in enumerate(profiles):
        others = np.delete(shares, i, axis=0).mean(0)
        error = np.linalg.norm(np.delete(errors, i, axis=0), axis=0) / (len(shares) - 1)
        is_clear = shares[i] - others > margin * np.hypot(errors[i], error)
        chosen = is_clear & (shares[i] >= _SPECIALIST_RATIO * others) & (shares.argmax(0) == i)
        each = (
            Specialist(layers[row], expert, shares[i, row, expert], others[row, expert])
            for row, expert in np.argwhere(chosen).tolist()
        )
        found[name] = sorted(each, key=_lead, reverse=True)
    return found


def _lead(specialist: Specialist) -> float:
    return specialist.share - specialist.elsewhere


def _listed(items: list[str]) -> str:
    more = ["more in other sources"] * (len(items) > _MAX_LISTED)
    *first, last = items[:_MAX_LISTED] + more
    return f"{', '.join(first)} and {last}"
