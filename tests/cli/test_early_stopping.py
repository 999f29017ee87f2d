"""`early_stopping_patience`, on held-out losses that the tests dictate."""

import math
import os
import signal

import pytest

from jaxmoe import UsageError
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder.saved import Scores
from jaxmoe.experiments.run import train
from jaxmoe.experiments.tasks.language_model import LanguageModel
from jaxmoe.experiments.tasks.task import StopRun
from jaxmoe.experiments.trained.saved_run import saved_run
from tests.cli.reading import column, files, rows

LOSSES = [3.0, 3.1, 2.0, 2.5, 2.0, 2.2]  # steps 4 and 5 do not improve on step 3


@pytest.fixture
def patient(tiny, compiled, monkeypatch):
    def evaluate(self, trainer, state):
        return {"eval_loss": LOSSES[int(state.step) - 1]}

    monkeypatch.setattr(LanguageModel, "evaluate", evaluate)
    return load_config(tiny, {"eval_every": 1, "early_stopping_patience": 2, "save_every": 0})


@pytest.mark.parametrize(
    ("losses", "threshold", "stale", "best_step"),
    [
        ([3, 3, 2, 2.5], None, [0, 1, 0, 1], 3),
        ([3, 2.9, 2.8, 2], 0.15, [0, 1, 2, 0], 4),  # each is compared with the best so far
        ([math.nan, 3, math.nan], None, [1, 0, 1], 2),
    ],
)
def test_patience_counts_evaluations_since_an_improvement(losses, threshold, stale, best_step):
    keys = {"eval_every": 1, "early_stopping_patience": 9, "early_stopping_threshold": threshold}
    scores, config = [Scores()], load_config(None, keys)
    for step, loss in enumerate(losses, 1):
        scores.append(scores[-1].after(loss, step, config))
    assert [each.stale for each in scores[1:]] == stale and scores[-1].best_step == best_step


def test_a_run_that_stops_early_is_finished_and_stands_for_its_best_step(patient, tmp_path, capsys):
    result = train(patient.replace({"keep_checkpoints": 1}), tmp_path, cpu_devices=4)
    assert result.stopped_early and not result.signal
    assert [row.get("stopped_early") for row in rows(tmp_path)] == [None] * 4 + [True]
    assert "step 5 of 6: the held-out loss did not improve in 2 " in capsys.readouterr().err
    assert [saved_run(tmp_path, step, weights=False).step for step in (None, 5)] == [3, 5]

    before = files(tmp_path)
    assert train(patient, tmp_path, resume=True, cpu_devices=4).stopped_early
    assert files(tmp_path) == before
    assert "raise early_stopping_patience above 2" in capsys.readouterr().err

    more = patient.replace({"early_stopping_patience": 4})
    assert not train(more, tmp_path, resume=True, cpu_devices=4).stopped_early
    assert saved_run(tmp_path, weights=False).step == 6


@pytest.mark.parametrize("interruption", ["signal", "failed evaluation"])
def test_a_resumed_run_stops_at_the_same_step(patient, interruption, tmp_path, monkeypatch):
    evaluate = LanguageModel.evaluate

    def interrupting(self, trainer, state):
        if interruption == "signal" and state.step == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        elif state.step == 5:
            raise StopRun("The data is gone.")
        return evaluate(self, trainer, state)

    with monkeypatch.context() as patch:
        patch.setattr(LanguageModel, "evaluate", interrupting)
        if interruption == "signal":
            assert not train(patient, tmp_path, cpu_devices=4).stopped_early
        else:
            with pytest.raises(StopRun):
                train(patient, tmp_path, cpu_devices=4)
    assert train(patient, tmp_path, resume=True, cpu_devices=4).stopped_early
    assert column(tmp_path, "eval_loss") == LOSSES[:5] and rows(tmp_path)[-1]["stopped_early"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"data.holdout": 0, "data.holdout_rows": None}, "held-out data"), ({"eval_every": 0}, "= 0")],
)
def test_patience_without_evaluations_is_refused(tiny, keys, message, tmp_path):
    with pytest.raises(UsageError, match=f"early_stopping_patience .*{message}"):
        train(load_config(tiny, keys | {"early_stopping_patience": 1}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
