"""The findings and the page of `jaxmoe experts`, on loads and saliencies with known causes."""

import numpy as np
import pytest

from jaxmoe.experiments.report.expert_findings import find
from jaxmoe.experiments.report.experts import expert_parts
from jaxmoe.experiments.trained.saliency import PARTS, ExpertUsage
from jaxmoe.utils.statistics import t_threshold


def usage(seed, popularity, saliency, tokens=16_000, drift=0.0):
    """Draw one choice for each token. With `drift`, each stretch has topics of its own."""
    rng, size = np.random.default_rng(seed), tokens // PARTS
    counts, norms = [], []
    for odds, mean in zip(popularity, saliency, strict=True):
        odds = odds * rng.lognormal(0, drift, (PARTS, len(odds)))
        counts.append(rng.multinomial(size, odds / odds.sum(1, keepdims=True)))
        norms.append(rng.gamma(4 * counts[-1], mean / 4) * rng.lognormal(0, drift / 4, odds.shape))
    layers = tuple(range(1, 2 * len(counts), 2))
    return ExpertUsage(layers, np.full(PARTS, size), counts, norms)


def cells(chosen):
    return np.argwhere(chosen).tolist()


@pytest.fixture
def planted():
    """Make two sources for a model with 8 and 4 experts."""

    def source(seed, popular, saliency, **options):
        popularity, means = [np.ones(8), np.ones(4)], [np.ones(8), np.ones(4)]
        popularity[0][popular], popularity[1][3] = 5, 0
        means[0][[6, 7]] = 0.3, saliency
        return usage(seed, popularity, means, **options)

    return lambda **options: {"<code>": source(0, 2, 0.2), "prose": source(1, 4, 3, **options)}


def test_planted_experts_are_found_and_no_others(planted):
    found = find(planted())
    named = {name: [each[:2] for each in found.specialists[name]] for name in found.specialists}
    assert named == {"<code>": [(1, 2)], "prose": [(1, 4)]}
    assert (cells(found.spare), cells(found.disputed)) == ([[0, 6], [1, 3]], [[0, 7]])
    assert [verdict.finding for verdict in found.verdicts()] == [
        "2 of the 12 experts specialise: 1 in <code> and 1 in prose.",
        "2 of the 12 experts could go, for data like this.",
        "The sources disagree on 1 expert.",
    ]
    assert "16,000 tokens, and more data may show more" in found.verdicts()[0].evidence


@pytest.mark.parametrize("drift", [0, 1])
def test_noise_alone_supports_no_claim(drift):
    """With drift, a test that took tokens as independent would find thousands of differences."""
    alike = np.ones((61, 256))
    found = find({name: usage(n, alike, alike, 32_000, drift) for n, name in enumerate("ab")})
    assert found.judged == ["a", "b"]
    assert not (any(found.specialists.values()) or found.spare.any() or found.disputed.any())


@pytest.mark.parametrize("tokens", [16, 784])
def test_too_little_data_is_said_first_and_not_used(planted, tokens):
    sources = planted(tokens=tokens)
    found = find(sources)
    first, second, *_ = found.verdicts()
    assert "prose is too little" in first.finding and "800 tokens" in first.advice
    assert "One source" in second.finding
    assert cells(found.spare) == cells(find({"a": sources["<code>"]}).spare)
    assert find({"prose": sources["prose"]}).verdicts() == [first]


def test_the_page_opens_with_the_findings_and_keeps_names_as_text(planted):
    parts = list(expert_parts(find(planted())))
    page = "".join(parts)
    assert "specialise: 1 in &lt;code&gt;" in parts[0] and "<code>" not in page
    assert page.count("<img") == 2 * 2 + 2
    assert "layer 1: 6\nlayer 3: 3" in page


@pytest.mark.slow
def test_the_page_of_a_large_model_is_small():
    rng = np.random.default_rng(0)
    sources = {n: usage(0, *rng.lognormal(0, 1, (2, 61, 256)), 320_000) for n in ("a", "b")}
    assert len("".join(expert_parts(find(sources)))) < 1_000_000


@pytest.mark.parametrize("chance", [0.025, 1e-8])
def test_the_threshold_is_students(chance):
    stats = pytest.importorskip("scipy.stats")
    assert 0 <= t_threshold(chance, PARTS - 1) - stats.t.isf(chance, PARTS - 1) < 0.01
