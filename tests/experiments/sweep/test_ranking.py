"""Reading what runs reached, ranking them, and judging a lead against the seeds' noise."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from jaxmoe import UsageError
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.sweep import RunSweep
from jaxmoe.experiments.sweep.noise import LEVEL, lead_p_value
from jaxmoe.experiments.sweep.outcome import common_figure, figure_mismatch, read_outcome
from jaxmoe.experiments.sweep.runs import load_sweep
from tests.experiments.damage import damaged
from tests.experiments.sweep.logged import logged_run

RATE = "optimizer.learning_rate"


def swept(losses, figure="loss", key=RATE):
    """Make a sweep from each value's figures by seed. None is a run that ran out of memory."""
    points = [
        {
            "run": f"{i}{seed}",
            "settings": {key: value, "seed": seed},
            "status": "out of memory" if loss is None else "ok",
            "reason": "too large" * (loss is None),
            "outcome": {"config": {key: value, "seed": seed}, "figures": {figure: loss}},
        }
        for i, (value, by_seed) in enumerate(losses.items())
        for seed, loss in enumerate(by_seed)
    ]
    return RunSweep(fingerprint="", points=points)


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 8, 31])
def test_the_p_value_is_scipys_paired_test_times_the_settings(seeds):
    rng = np.random.default_rng(seeds)
    for gap in (-0.5, 0.5, 1, 20 / seeds):
        leader, other = rng.normal([[0], [gap]], size=(2, seeds)) + 9 * rng.normal(size=seeds)
        one_sided = stats.ttest_rel(leader, other, alternative="less").pvalue
        unshared = dict(enumerate(other)) | {99: -50.0}
        for count in (2, 7):
            found = lead_p_value(dict(enumerate(leader)), unshared, count)
            assert found == pytest.approx(min(count * one_sided, 1), abs=1e-12)


@pytest.mark.parametrize(("count", "seeds"), [(2, 2), (2, 5), (6, 3)])
def test_equal_settings_seldom_get_a_clear_winner(count, seeds):
    rng, trials = np.random.default_rng(0), 500
    spreads = rng.uniform(0.01, 0.1, (count, 1))
    draws = rng.normal(3, spreads, (trials, count, seeds)) + rng.normal(size=(trials, 1, seeds))
    clear = sum(swept(dict(enumerate(draw.tolist()))).ranking.is_clear for draw in draws)
    # With two settings the test is exact, and with more it errs on the safe side.
    alternative = "two-sided" if count == 2 else "greater"
    assert stats.binomtest(clear, trials, LEVEL, alternative).pvalue > 0.01


def test_pairing_finds_a_lead_that_is_smaller_than_the_spread_of_the_seeds():
    sweep = swept({0.1: [2.101, 2.6, 3.099], 0.2: [2.0, 2.5, 3.0], 0.4: [2.3, 2.8, 3.31]})
    assert [standing.settings[RATE] for standing in sweep.ranking.standings] == [0.2, 0.1, 0.4]
    (verdict,) = sweep.conclusions()
    assert "2.5000 over 3 seeds. Its lead over every other setting is beyond the noise" in verdict
    assert sweep.best.run == "10"


@pytest.mark.parametrize(
    ("losses", "said"),
    [
        ({0.1: [2], 0.2: [9]}, "One seed cannot tell whether a lead is beyond the noise"),
        ({0.1: [2], 0.2: [2]}, "It ties with #2"),
        ({0.1: [2, 3], 0.2: [2.9, 2.8]}, "Its lead over #2 is within the noise"),
        ({0.1: [2, 3], 0.2: [2.9, 2.8]}, "--set seed=0,1,2,3"),
        ({0.1: [2, 3], 0.2: [9]}, "cannot tell it from #2"),
        ({0.1: [0.2, 0.3], 0.2: [0.3, 0.4]}, "cannot tell it from #2"),
        ({0.1: [2], 0.2: [None]}, "No other setting has a result"),
        ({0.1: [None], 0.2: [None]}, "No setting has a held-out loss"),
        ({0.1: [2], 0.2: [3], 0.4: [4]}, f"{RATE}=0.1 is the lowest value tried"),
        ({0.1: [3], 0.2: [2]}, f"{RATE}=0.2 is the highest value tried"),
    ],
)
def test_what_is_concluded(losses, said):
    sweep = swept(losses)
    assert said in " ".join(sweep.conclusions()) and not sweep.ranking.is_clear


@pytest.mark.parametrize(
    "losses",
    [
        {0.1: [3], 0.2: [2], 0.4: [None]},
        {0.0: [2], 0.1: [3]},
        {1: [2], 2: [3]},
        {0.1: [2], 0.2: [2]},
    ],
)
def test_no_edge_is_named_in_a_tie_or_with_nothing_untried_beyond(losses):
    assert len(list(swept(losses).conclusions())) == 1


def test_a_setting_with_a_failed_seed_ranks_last_with_the_cause():
    ranking = swept({0.1: [1.0, None], 0.2: [3.0, 4.0]}).ranking
    assert [row["held-out loss"] for row in ranking.table()] == ["3.5000", "out of memory"]
    assert list(ranking.notes()) == ["01: out of memory: too large."]


def test_a_reward_ranks_upwards():
    ranking = swept({0.1: [0.1, 0.21, 0.3], 0.2: [0.6, 0.7, 0.8]}, "reward").ranking
    assert ranking.best.settings == {RATE: 0.2} and ranking.is_clear


def test_a_run_is_judged_at_its_last_step_unless_it_stops_early(tmp_path):
    plain = read_outcome(logged_run(tmp_path / "a", [3, 1, 2]))
    assert (plain.figures, plain.step, plain.tokens, plain.flops) == ({"loss": 2}, 3, 300, 15e6)
    keys = {"early_stopping_patience": 1, "steps": 9}
    early = read_outcome(logged_run(tmp_path / "b", [3, 1, 2], keys, stopped_early=True))
    assert (early.figures, early.step, early.tokens, early.last_step) == ({"loss": 1}, 2, 200, 3)
    assert early.is_finished
    assert not read_outcome(logged_run(tmp_path / "c", [3], {"steps": 9})).is_finished


@pytest.mark.parametrize(
    ("losses", "rows", "cause"),
    [
        ([3, None], {}, "not finite"),
        ([3, 40], {"loss": 50}, "rose from 4 to 40"),
        ([3], {"skipped": True}, "from step 1 on"),
        ([3], {"skipped": True, "loss_scale": 1024}, None),
        ([3, 40], {"loss": 0.1}, None),  # it overfits
    ],
)
def test_what_counts_as_diverging(tmp_path, losses, rows, cause):
    found = read_outcome(logged_run(tmp_path / "run", losses, **rows)).divergence
    assert cause in found if cause else not found


@pytest.mark.parametrize(
    ("objective", "key", "values", "figure"),
    [
        ("sft", "loss.balance_coef", (0, 1), "loss"),
        ("dpo", RATE, (1, 2), "DPO loss"),
        ("dpo", "objective.beta", (1, 2), "accuracy"),
        ("dpo", "init", ("a/one", "a/two"), None),
        ("grpo", "objective.beta", (0, 1), "reward"),
        ("grpo", "objective.temperature", (1, 2), None),
        ("distill", RATE, (1, 2), "divergence"),
        ("distill", "objective.beta", (0, 1), None),
    ],
)
def test_runs_share_a_figure_only_if_it_means_the_same(tmp_path, objective, key, values, figure):
    runs = [
        read_outcome(logged_run(tmp_path / str(i), [1], {"objective": objective, key: value}))
        for i, value in enumerate(values)
    ]
    assert common_figure(runs) == figure
    assert figure or key in figure_mismatch(runs)


def test_a_stored_run_has_flops_and_is_compared_by_its_data(tmp_path):
    origin = Path(__file__).parents[2] / "cli/stored_8f63599/placed"
    folder = RunFolder(shutil.copytree(origin / "run", tmp_path / "run"))
    shutil.copy(origin / "resumed.jsonl", folder.metrics)
    stored, devices = read_outcome(folder), len(folder.read_info()["devices"])
    rows = [row for row in folder.read_metrics() if row["step"] <= stored.step]
    seconds = [row["tokens"] / row["tokens_per_second"] for row in rows]
    expected = np.dot(seconds, [row["tflops"] for row in rows]) * 1e12 * devices
    assert stored.held_out is None and stored.flops == pytest.approx(expected) and expected
    assert stored.has_tokens_of(stored.model_copy(update={"held_out": "new"}))
    for other in ({"data": "other"}, {"config": stored.config | {"data.holdout_rows": 1}}):
        assert not stored.has_tokens_of(stored.model_copy(update=other))


@settings(max_examples=100)
@given(st.data())
def test_a_damaged_sweep_is_shown_or_refused(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp()
    stored = swept({0.1: [2, 3], 0.2: [4, 6]}).model_dump()
    (folder / "sweep.json").write_text(json.dumps(data.draw(damaged(stored))))
    with contextlib.suppress(UsageError):
        if isinstance(sweep := load_sweep(folder), RunSweep):
            assert len(sweep.ranking.table()) == len(sweep.ranking.standings)
            assert [*sweep.conclusions(), *sweep.ranking.notes()]
