"""Reports on several runs."""

import pytest

from jaxmoe.cli import main
from jaxmoe.experiments.report import charts, report
from jaxmoe.experiments.report.write import gather
from tests.experiments.report.test_report import MARKUP, Page
from tests.experiments.sweep.logged import logged_run

RATE = "optimizer.learning_rate"


def ranked(comparison):
    return [[s.names for s in ranking.standings] for ranking, _ in comparison.rankings]


def test_the_ranking_and_the_settings_are_printed_and_on_the_page(tmp_path, capsys):
    logged_run(tmp_path / "a", [3, 2.5], {RATE: 0.1, "frozen": MARKUP})
    logged_run(tmp_path / MARKUP, [3.5, 2], {RATE: 0.2, "frozen": MARKUP, "mesh": "2x1"})
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(tmp_path)])
    page, printed = Page(tmp_path / "report.html"), capsys.readouterr().out
    page.assert_inert_and_self_contained()
    for text in (printed, page.text):
        assert f"Best: {RATE}=0.2, with a held-out loss of 2.0000. One seed cannot tell" in text
        assert "+0.5000" in text and "data=2,expert=1" in text
    assert "frozen" not in printed
    assert "200" in page.labels("Held-out loss by tokens")
    assert "10M" in page.labels("Held-out loss by FLOPs")
    assert {"Training loss by tokens", "Training loss by FLOPs"} <= page.charts.keys()


def test_seeds_are_pooled_across_meshes_but_a_repeated_or_unfinished_one_is_not(tmp_path):
    logged_run(tmp_path / "a", [3, 2.0])
    logged_run(tmp_path / "b", [3, 2.2], {"seed": 1, "mesh": "2x1"})
    logged_run(tmp_path / "c", [3, 2.0], {"mesh": "2x1"})
    logged_run(tmp_path / "d", [3], {"seed": 2, "steps": 2})
    comparison = gather([tmp_path]).runs
    assert ranked(comparison) == [["a, b", "d"]]
    assert comparison.rankings[0][0].best.mean == pytest.approx(2.1)
    assert list(map(comparison.colour, comparison.runs)) == list(map(charts.colour, (0, 0, 0, 1)))
    text = "\n".join(comparison.text())
    assert "d: unfinished, and judged at step 1 of 2." in text and "from 100 to 200" in text
    assert "c (held-out loss 2.0000) repeats the settings and seed of a, so only" in text


def amend(run, **info):
    run.describe(run.config.read_text(), run.read_info() | info)


def test_own_models_of_one_config_and_seed_are_no_repeats(tmp_path):
    for name, loss in {"a": 2, "b": 1}.items():
        amend(logged_run(tmp_path / name, [loss]), own=["model"])
    assert ranked(gather([tmp_path]).runs) == [["b", "a"]]


def test_other_names_for_the_same_data_or_a_default_split_no_setting(tmp_path):
    def keys(seed, name):
        paths = {"data.path": f"owner/{name}", "data.eval_path": f"owner/{name}:test"}
        return {"init": "owner/model", "lora.rank": 4, "seed": seed} | paths

    logged_run(tmp_path / "a", [2], keys(0, "set@one"))
    logged_run(tmp_path / "b", [1], keys(1, "set@two") | {"router": "top_k", "lora.alpha": 8})
    other = logged_run(tmp_path / "c", [3], keys(2, "other"))
    amend(other, data=other.read_info()["data"] | {"fingerprint": "other"})
    comparison = gather([tmp_path]).runs
    assert ranked(comparison) == [["a, b", "c"]]
    assert comparison.rankings[0][0].keys == ["data.path"]


def test_a_comparison_replaces_no_runs_own_page(tmp_path):
    first, second = (logged_run(tmp_path / name, [2]) for name in "ab")
    first.report.write_text(own := "<title>jaxmoe: a</title>")
    assert report(first.path, second.path) == first.path / "comparison.html"
    assert first.report.read_text() == own


def test_runs_that_are_scored_differently_are_not_ranked_together(tmp_path):
    for name, loss in {"a": 2, "b": 1}.items():
        logged_run(tmp_path / name, [loss], {RATE: loss})
    logged_run(tmp_path / "other", [0.1], held_out="other")
    logged_run(tmp_path / "pairs", [0.1], {"objective": "dpo"})
    own = logged_run(tmp_path / "own", [0.1])
    own.describe(own.config.read_text(), own.read_info() | {"own": ["batches"]})
    comparison = gather([tmp_path]).runs
    assert ranked(comparison) == [["b", "a"]]
    unscored, tokens, figures = comparison.caveats
    assert unscored.endswith(": own.")
    assert tokens.startswith("(a, b, pairs) and other are not ranked together, as their held-out")
    assert figures.startswith("(a, b) and pairs are not ranked together")


def test_a_run_that_diverged_ranks_last_and_flattens_no_chart(tmp_path):
    logged_run(tmp_path / "a", [3, 900], {RATE: 9}, loss=900.5)
    logged_run(tmp_path / "b", [3, 2], {RATE: 0.1})
    page = Page(report(tmp_path))
    assert f"Best: {RATE}=0.1" in page.text
    assert "a: diverged: its loss rose from 4 to 900" in page.text
    for chart in ("Held-out loss by tokens", "Loss"):
        assert {2, 3} <= {float(label) for label in page.labels(chart) if "." in label}


def test_a_run_that_stopped_early_says_so(tmp_path, capsys):
    keys = {"early_stopping_patience": 1, "steps": 9}
    run = logged_run(tmp_path / "run", [3, 1, 2], keys, stopped_early=True)
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(run.path)])
    for text in (capsys.readouterr().out, Page(run.report).text):
        assert "run stopped early at step 3 of 9; the best is step 2." in text
