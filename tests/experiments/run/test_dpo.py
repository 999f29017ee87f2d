"""Runs with `objective = "dpo"`."""

import math
import shutil

import numpy as np
import pytest

from jaxmoe import TopK, UsageError, make_mesh
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.run import load, train
from jaxmoe.experiments.run.driver import check
from jaxmoe.experiments.run.job import prepare
from jaxmoe.experiments.trained.evaluation import evaluate_model as evaluate
from jaxmoe.models import to_hf
from tests.data.conversations import SIMPLE, bot, files, user, words
from tests.data.corpora import json_lines
from tests.models.tiny import random_model, run, weights

slow = pytest.mark.slow
FIGURES = ("loss", "reward_margin", "grad_norm")


def save_base(folder, **options):
    router = TopK(2, score="sigmoid", renormalize=True, bias_rate=0.0)
    model = random_model(num_layers=1, router=router, qk_norm="projection", **options)
    model.source = files(words(), SIMPLE)
    to_hf(model, folder)


def pairs(numbers):
    for n in numbers:
        prompt = " ".join("abcd"[int(digit)] for digit in np.base_repr(n, 4))
        yield {
            "prompt": [user(prompt)],
            "chosen": [bot("r " * (1 + n % 2))],
            "rejected": [bot("s")],
        }


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    save_base(folder / "base")
    (folder / "pairs.jsonl").write_text(json_lines(pairs(range(40))))
    (folder / "held.jsonl").write_text(json_lines(pairs(range(40, 47))))
    return folder


def config(inputs, **more):
    data = {"path": inputs / "pairs.jsonl", "eval_path": inputs / "held.jsonl"}
    settings = {"init": inputs / "base", "objective": "dpo", "steps": 4, "save_every": 2}
    settings |= {"data": data | {"seq_len": 31, "batch_size": 3}, "eval_every": 2}
    settings |= {"optimizer": {"kind": "sgd", "learning_rate": 0.3}, "loss.balance_coef": 0}
    settings |= {"schedule": {"kind": "constant", "warmup_steps": 0}, "mesh": "1x1"}
    moving = {} if more.get("lora") else {"router.bias_rate": 0.1}
    return load_config(None, settings | moving | more)


def column(folder, name):
    return [row[name] for row in RunFolder(folder).read_metrics() if name in row]


@pytest.fixture(scope="module")
def unbroken(inputs):
    return train(config(inputs), inputs / "run")


@slow
def test_the_reference_is_the_init_model_though_the_selection_bias_moves(inputs, unbroken):
    first = next(RunFolder(unbroken.folder).read_metrics())
    assert [first["loss"], first["initial_eval_loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert first["reward_accuracy"] == first["initial_eval_reward_accuracy"] == 0.5

    ids = words().get_vocab()
    models = load(inputs / "base"), load(unbroken.folder)
    bias = [next(x for path, x in weights(m).items() if "selection_bias" in path) for m in models]
    assert np.abs(bias[0] - bias[1]).max() > 0.05

    def logprob(model, prompt, answer):
        asked = f"<user> {prompt[0]['content']} <end> <bot>".split()
        tokens = [ids[word] for word in asked + answer[0]["content"].split() + ["<end>"]]
        logits = np.asarray(run(model, np.array([tokens + [0] * (10 - len(tokens))]))[0][0], float)
        logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
        return sum(logits[at - 1, tokens[at]] for at in range(len(asked), len(tokens)))

    before, after = (
        np.array(
            [
                logprob(model, p["prompt"], p["chosen"])
                - logprob(model, p["prompt"], p["rejected"])
                for p in pairs(range(40, 47))
            ]
        )
        for model in models
    )
    margins = 0.1 * (after - before)
    expected = {"loss": np.log1p(np.exp(-margins)), "reward_margin": margins}
    for name, values in (expected | {"reward_accuracy": margins > 0}).items():
        assert column(unbroken.folder, f"eval_{name}")[-1] == pytest.approx(values.mean(), abs=1e-5)
    assert margins.mean() > 0.01

    mesh = make_mesh(2, 2)
    for name, leads in ((inputs / "base", before), (unbroken.folder, after)):
        result = evaluate(name, inputs / "held.jsonl", mesh=mesh)
        assert result[3:] == (pytest.approx((leads > 0).mean()), 7)
    chosen = {"data.prompt_key": "prompt", "data.answer_key": "chosen"}
    assert result[:3] == pytest.approx(
        evaluate(name, inputs / "held.jsonl", overrides=chosen), 1e-5
    )


@slow
@pytest.mark.full
def test_a_run_resumes_without_init_and_scores_new_pairs_only_with_it(inputs, unbroken, tmp_path):
    base, out = shutil.copytree(inputs / "base", tmp_path / "base"), tmp_path / "run"
    train(config(inputs, init=base, steps=2), out)
    settings = config(inputs, init=base)
    with pytest.raises(UsageError, match=r"changes objective\.beta from 0\.1 to 0\.2"):
        train(settings.replace({"objective.beta": 0.2}), out, resume=True)
    shutil.rmtree(base)
    with pytest.raises(UsageError, match="needs the model that it started from"):
        train(settings, out, resume=True)
    other = unbroken.trainer.model(unbroken.state)
    other.source = files(words(), SIMPLE)
    to_hf(other, base)
    with pytest.raises(UsageError, match="init is not the model that the run started from"):
        train(settings, out, resume=True)
    shutil.copytree(inputs / "base", base, dirs_exist_ok=True)

    def resumes_exactly():
        resumed = train(settings, out, resume=True)
        np.testing.assert_equal(*(weights(r.trainer.model(r.state)) for r in (resumed, unbroken)))
        for name in (*FIGURES, "eval_loss"):
            assert column(out, name) == column(unbroken.folder, name)
        shutil.rmtree(out / "checkpoints" / "step-00000004")

    resumes_exactly()
    (out / "reference.npz").write_bytes((out / "reference.npz").read_bytes()[:99])
    resumes_exactly()
    shutil.rmtree(base)
    resumes_exactly()


@slow
def test_a_mesh_changes_nothing(inputs, unbroken, tmp_path):
    train(config(inputs, mesh="2x2", zero=3, microbatches=2), tmp_path)
    for name in (*FIGURES, "eval_loss", "eval_reward_margin", "tokens"):
        expected = column(unbroken.folder, name)
        np.testing.assert_allclose(column(tmp_path, name), expected, rtol=1e-4, atol=1e-6)


@slow
@pytest.mark.full
def test_lora_in_bf16_starts_at_its_reference_and_resumes(inputs, tmp_path):
    settings = config(inputs, lora=2, precision="bf16")
    train(settings, tmp_path / "whole")
    train(settings.replace({"steps": 2}), tmp_path / "parts")
    train(settings, tmp_path / "parts", resume=True)
    margins = column(tmp_path / "whole", "reward_margin")
    assert abs(margins[0]) < 1e-5 and margins[-1] > 1e-3
    assert column(tmp_path / "parts", "reward_margin") == margins


def test_check_shows_both_answers_and_chooses_the_defaults(inputs, capsys):
    given = {"init": inputs / "base", "objective": "dpo", "data": inputs / "pairs.jsonl"}
    for lora, rate in ((None, 1e-6), (2, 1e-5)):
        assert check(load_config(None, given | {"lora": lora})).optimizer.learning_rate == rate
    shown = capsys.readouterr().err
    assert "<bot>[[r" in shown and "<bot>[[s <end>]]" in shown


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init": None}, "--init"),
        ({"data.too_long": "cut"}, "compared whole"),
        ({"data.train_on": "all"}, "only the answers"),
        ({"data.isolate_documents": False}, "share a row"),
        ({"data.answer_key": "chosen"}, "answer_key does not apply"),
        ({"model.mtp_layers": 1}, "prediction layers"),
        ({"objective.loss_type": "sft"}, "count for nothing"),
        ({"objective.loss_weights": [1, 2]}, "one weight for each"),
        ({"objective": "sft"}, "objective=dpo"),
        ({"objective": "sft", "objective.beta": 0.2}, "beta does not apply"),
    ],
)
def test_what_cannot_be_combined_is_refused_at_once(inputs, settings, message):
    with pytest.raises(UsageError, match=message):
        prepare(config(inputs).replace(settings))


def test_a_users_file_is_not_replaced(inputs, tmp_path):
    (tmp_path / "samples.jsonl").write_text("mine")
    with pytest.raises(UsageError, match=r"could replace .*samples\.jsonl"):
        train(config(inputs), tmp_path)
