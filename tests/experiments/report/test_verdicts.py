import json
import re

import numpy as np
import pytest

from jaxmoe.cli import main
from jaxmoe.experiments.report import report
from jaxmoe.experiments.report.history import from_folder, from_metrics
from jaxmoe.experiments.report.verdicts import verdicts
from tests.experiments.report.test_report import MARKUP, Page


def healthy(steps=200, noise=0.02, seed=0):
    """Noisy steps with uneven loads, two overfilled slots and a held-out loss that wobbles."""
    rng = np.random.default_rng(seed)
    rows = []
    for step in range(1, steps + 1):
        trend = 1.5 + 4 / step**0.5
        load = rng.multinomial(512, np.arange(2, 10) / 44, size=2).tolist()
        row = {"step": step, "loss": trend * rng.lognormal(0, noise), "load": load}
        row |= {"skipped": False, "drop_rate": 0.001, "rounds": 1 + (step % 90 == 5)}
        rows.append(
            row | ({"eval_loss": trend + 0.01 * (step % 20 == 0)} if step % 10 == 0 else {})
        )
    return rows


def changed(steps, **values):
    return [row | values if row["step"] in steps else row for row in healthy()]


def found(rows):
    return verdicts(from_metrics(rows, "run", None))


@pytest.mark.parametrize(("steps", "noise"), [(1, 0.02), (7, 0.02), (40, 0.15), (2000, 0.15)])
def test_a_healthy_run_has_none(steps, noise):
    assert not any(found(healthy(steps, noise, seed)) for seed in range(3))


def test_idle_experts_among_few_tokens_are_chance():
    assert not found([{"loss": 1.0, "load": [[1, 1] + [0] * 62]}])


@pytest.mark.parametrize(
    ("steps", "values", "finding", "evidence"),
    [
        (
            range(150, 201),
            {"load": [[64] * 8, [5, 5, 240, 5, 5, 242, 5, 5]]},
            "The router of layer 1 has collapsed.",
            "Over steps 181 to 200, layer 1 sends 94% of its tokens to 2 of its 8 experts.",
        ),
        (
            range(150, 201),
            {"load": [[73] * 7 + [0], [64] * 8]},
            "1 expert is dead.",
            "layer 0 expert 7.",
        ),
        (range(191, 201), {"drop_rate": 0.201}, "Tokens are dropped.", "10.1% of the routers'"),
        (range(191, 201), {"rounds": 3}, "Skew costs extra dispatch rounds.", "up to 3."),
        ([120, 121, 160], {"loss": 4.0}, "The loss spikes.", "Spikes start at steps 120, 160."),
        (range(170, 201), {"loss": 9.0}, "The loss spikes.", "to 9. It has not come back."),
        ([200], {"eval_loss": 2.0}, "The held-out loss rises.", "at step 190 to 2 at step 200"),
        ([7, 9], {"skipped": True}, "Steps are skipped.", "2 of 200 steps had a non-finite"),
    ],
)
def test_each_fault_gets_its_verdict_alone(steps, values, finding, evidence):
    (verdict,) = found(changed(steps, **values))
    assert verdict.finding == finding and evidence in verdict.evidence


def test_a_fault_that_has_passed_is_no_verdict():
    assert not found(changed(range(50), load=[[512] + [0] * 7] * 2, rounds=4, drop_rate=0.5))


def test_one_source_may_rise_while_the_mean_falls():
    rows = [
        {"loss": 1.0, "eval_loss": 3 - i, "eval_loss/web": 2 - i, "eval_loss/code": 1 + i}
        for i in range(2)
    ]
    (verdict,) = found(rows)
    assert "on code, from 1 at step 1 to 2" in verdict.evidence and "web" not in verdict.evidence


def test_a_loss_scale_may_settle_but_not_keep_overflowing():
    def fp16(skipped):
        rows = changed(skipped, skipped=True)
        return [row | {"loss_scale": 2.0 ** max(4, 16 - row["step"])} for row in rows]

    assert not found(fp16([*range(13), 150]))
    for skipped in (range(0, 201, 10), range(201)):
        (verdict,) = found(fp16(skipped))
        assert verdict.finding == "Steps are skipped." and "ended at 16" in verdict.advice


def test_ones_own_loop_may_only_have_a_loss():
    (verdict,) = found([{"loss": 1.0}, {"loss": np.nan}])
    assert verdict.finding == "The loss is not finite." and "step 2." in verdict.evidence


def test_the_page_and_the_command_open_with_one_count_of_dead_experts(tmp_path, capsys):
    # Three experts are idle in the last step, but only one of them for long.
    rows = changed(range(100, 201), load=[[73] * 7 + [0], [64] * 8])
    rows[-1]["load"] = [[102] * 5 + [0] * 3, [64] * 8]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(tmp_path)])
    assert "1 expert is dead." in capsys.readouterr().out.splitlines()[0]
    text = Page(tmp_path / "report.html").text
    assert text.index("1 expert is dead.") < text.index("Summary")
    assert re.search(r" 1 0\.1% ", text)  # the summary's last two cells


def test_the_schedule_the_z_loss_and_each_source_are_charted(tmp_path):
    values = {"loss": 1.0, "learning_rate": 0.1, "z_loss": 2.0, f"eval_loss/{MARKUP}": 1.0}
    page = Page(report([values] * 2, out=tmp_path))
    page.assert_inert_and_self_contained()
    assert page.charts.keys() == {
        "Loss",
        "Learning rate",
        "Router z-loss",
        "Held-out loss by source",
    }
    assert MARKUP in page.text and "Nothing looks wrong." in page.text


def test_a_fine_tune_is_not_advised_to_add_a_bias_that_its_family_lacks(tmp_path):
    rows = changed(range(150, 201), load=[[73] * 7 + [0], [5, 5, 240, 5, 5, 242, 5, 5]])
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def advises_a_bias():
        return ["bias_rate" in each.advice for each in verdicts(from_folder(tmp_path, "run"))]

    assert advises_a_bias() == [True, True]
    (tmp_path / "source").mkdir()
    assert advises_a_bias() == [False, False]


def rewarded(seed=0, gain=0.5, **last_tenth):
    """A GRPO run, whose loss is noise with one outlier, and whose layer 1 was never even."""
    rng = np.random.default_rng(seed)
    rows = []
    for step in range(1, 61):
        mean = 0.3 + gain * step / 60
        row = {"step": step, "loss": rng.normal(0, 0.01) + (step == 40), "sampler_kl": 5e-4}
        row |= {
            "reward": rng.normal(mean, 0.05),
            "frac_reward_zero_std": 0.4,
            "frac_truncated": 0.1,
        }
        row |= {"load": [[64] * 8, [256, 256] + [0] * 6]}
        row |= {"eval_reward": mean} if step % 20 == 0 else {}
        rows.append(row | (last_tenth if step > 54 else {}))
    return [rows[0] | {"initial_eval_reward": 0.3}, *rows[1:]]


@pytest.mark.parametrize(
    ("changes", "findings"),
    [
        ({}, []),
        ({"gain": 0}, ["The reward is flat."]),
        ({"gain": -0.3}, ["The reward falls.", "The held-out reward falls."]),
        ({"eval_reward": 0.4}, ["The held-out reward falls."]),
        ({"frac_reward_zero_std": 0.9}, ["Most groups have no variance."]),
        ({"load": [[256, 256] + [0] * 6] * 2}, ["The router of layer 0 has collapsed."]),
        ({"frac_truncated": 0.5}, ["Answers hit the length limit."]),
        ({"sampler_kl": 0.05}, ["The sampler and the trainer drift apart."]),
    ],
)
def test_a_run_on_rewards_is_judged_by_them_and_not_by_its_loss(changes, findings):
    assert [verdict.finding for verdict in found(rewarded(**changes))] == findings


def test_a_constant_reward_is_flat():
    (verdict,) = found([{"loss": 0.0, "reward": 0.1, "sampler_kl": 0.0}] * 20)
    assert verdict.finding == "The reward is flat."


@pytest.mark.parametrize(("accuracy", "count"), [(0.7, 0), (0.48, 1)])
def test_dpo_may_meet_a_hard_pair_but_must_beat_chance(accuracy, count):
    rows = [{"loss": 0.693 * 0.9**i + 0.4 * (i == 50), "reward_accuracy": 1.0} for i in range(60)]
    rows[0]["initial_eval_reward_accuracy"], rows[-1]["eval_reward_accuracy"] = 0.0, accuracy
    expected = ["The held-out preferences are not learnt."] * count
    assert [verdict.finding for verdict in found(rows)] == expected


def test_the_page_draws_rewards_with_their_held_out_values_and_shows_samples_as_text(tmp_path):
    samples = [{"step": i, "prompt": f"Q{i}?", "completion": MARKUP, MARKUP: 1} for i in range(40)]
    rows = [{k: row[k] for k in row if not k.startswith(("frac", "load"))} for row in rewarded()]
    for name, lines in (("metrics", rows), ("samples", samples)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in lines))
    assert from_folder(tmp_path, "run").curves["eval_reward"][0].tolist() == [0, 20, 40, 60]
    page = Page(report(tmp_path))
    page.assert_inert_and_self_contained()
    assert list(page.charts) == ["Reward", "Sampler KL", "Loss"] and MARKUP in page.text
    assert "Q0?" in page.text and "Q39?" in page.text and "Q20?" not in page.text
