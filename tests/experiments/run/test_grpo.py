"""Runs with `objective = "grpo"`, on a model with a vocabulary of 13 words."""

import json
import shutil

import jax
import numpy as np
import pytest

from jaxmoe import UsageError, make_mesh
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.run import evaluate_model, train
from jaxmoe.experiments.run.job import prepare
from jaxmoe.experiments.run.resuming import find_position
from jaxmoe.experiments.tasks.grpo import Grpo
from jaxmoe.experiments.tasks.rollouts import Rollouts
from jaxmoe.experiments.trained.saved_run import saved_run
from jaxmoe.models import Sample, read_config, read_source, to_hf
from jaxmoe.models.generation import decoder
from jaxmoe.models.hf.assets import write_files
from tests.data.conversations import SIMPLE, files, user, words
from tests.distributed.job import two_processes
from tests.models.checkpoints import tensors
from tests.models.tiny import jaxmoe, random_model, run

slow = pytest.mark.slow

REWARDS = """
import os, pathlib

pathlib.Path(__file__).with_name("imported").touch()

def count(completions, wanted, trainer_state, **kwargs):
    if str(trainer_state.global_step) == os.environ.get("FAIL_AT"):
        raise KeyError("planted")
    texts = [completion[0]["content"] for completion in completions]
    return [text.count(word) + len(text) / 9 for text, word in zip(texts, wanted)]
"""
CONFIG = """
init = "base"
steps = 4
save_every = 4
eval_every = 4
optimizer = {kind = "sgd", learning_rate = 0.05}
schedule = {kind = "constant", warmup_steps = 0}
data = {path = "prompts.jsonl", batch_size = 6, holdout = 0.25}

[objective]
kind = "grpo"
rewards = ["rewards.py:count"]
num_generations = 3
max_completion_length = 3
temperature = 0.5
top_k = 6
beta = 0.1
num_iterations = 2
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    to_hf(random_model(vocab_size=13, num_layers=2), folder / "base")
    write_files(folder / "base", dict(files(words(), SIMPLE).assets))
    texts = [" ".join(word) for word in "a b c d ab cd rs sr abc dcb rsa bbb".split()]  # noqa: SIM905
    records = [{"prompt": [user(text)], "wanted": text[0]} for text in texts]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "run.toml").write_text(CONFIG)
    return folder


def config(inputs, **overrides):
    return load_config(inputs / "run.toml", overrides)


def rows(folder):
    return list(RunFolder(folder).read_metrics())


@pytest.fixture(scope="module")
def unbroken(inputs):
    return train(config(inputs), inputs / "unbroken")


@slow
def test_the_trainer_scores_what_was_sampled_and_moves_from_its_reference(unbroken):
    first, second, third, last = rows(unbroken.folder)
    assert max(row["sampler_kl"] for row in (first, second, third, last)) < 1e-9
    assert first["kl"] < 1e-9 < min(second["kl"], third["kl"])
    assert first["clip_ratio"] == third["clip_ratio"] == 0
    assert second["loss"] < first["loss"] and second["reward"] == first["reward"] != third["reward"]
    assert first["reward"] == first["reward/count"] and 1 <= first["completion_length"] <= 3
    assert first["initial_eval_reward"] > 0 and last["eval_reward"] > 0
    samples = list(RunFolder(unbroken.folder).read_samples())
    assert [(s["step"], "held_out" in s) for s in samples[1:5:3]] == [(1, False), (4, True)]
    assert samples[0]["reward"] > samples[1]["reward"] and samples[0]["prompt"].endswith("<bot>")


@slow
def test_each_input_has_its_own_route_and_other_routes_change_the_loss(inputs, unbroken):
    task, trainer, state = prepare(config(inputs)).task, unbroken.trainer, unbroken.state
    task.start(trainer, state, lambda: trainer.model(state))
    batch = task.batch(0, trainer.view(state))
    mask = batch["mask"]
    _, stats = run(trainer.model(state), batch["tokens"], mask=mask)
    for replayed, taken in zip(batch["routes"], stats.routes, strict=True):
        np.testing.assert_array_equal(replayed[mask], np.asarray(taken)[mask])
    others = batch | {"routes": [(routes + 1) % 4 for routes in batch["routes"]]}
    same, changed = (
        trainer.step(jax.tree.map(lambda x: x.copy(), state), b)[1] for b in (batch, others)
    )
    assert same["kl"] < 1e-9 and changed["kl"] > 1e-4


@slow
@pytest.mark.full
def test_two_processes_save_when_a_reward_fails_and_resume_as_if_unbroken(
    inputs, unbroken, tmp_path, monkeypatch
):
    out, layout = tmp_path / "run", ["--mesh", "2x2", "--zero", 3, "--set", "microbatches=2"]
    command = ["-m", "jaxmoe", "train", inputs / "run.toml", *layout, "--cpu-devices", 2]
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_AT", "2")
        with two_processes(tmp_path, "flags", *command, "--out", out) as job:
            assert all(job.statuses())
            assert "function count raised KeyError: 'planted'" in job.output(0), job.output(0)
    assert len(rows(out)) == 2
    train(config(inputs, mesh="1x1"), out, resume=True)
    names = "loss", "grad_norm", "kl", "reward", "completion_length", "eval_reward"
    got, expected = (
        [[r.get(n, 0) for n in names] for r in rows(f)] for f in (out, unbroken.folder)
    )
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)
    assert (out / "samples.jsonl").read_text() == (unbroken.folder / "samples.jsonl").read_text()


@slow
def test_a_resume_makes_up_for_an_evaluation_that_failed(inputs, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_AT", "4")
        with pytest.raises(UsageError, match="Step 4 is saved"):
            train(config(inputs), tmp_path)
    assert "eval_reward" not in rows(tmp_path)[3]
    train(config(inputs), tmp_path, resume=True)
    untimed = dict.fromkeys(("tokens_per_second", "tflops", "mfu"))
    assert [r | untimed for r in rows(tmp_path)] == [r | untimed for r in rows(unbroken.folder)]
    assert [*RunFolder(tmp_path).read_samples()] == [*RunFolder(unbroken.folder).read_samples()]
    assert saved_run(tmp_path, "best").scores == saved_run(unbroken.folder, "best").scores


@slow
def test_an_export_keeps_the_bases_balance_coefficient(inputs, unbroken, tmp_path):
    assert not jaxmoe("export", unbroken.folder, tmp_path / "model")
    assert read_source(tmp_path / "model").balance_coef == read_source(inputs / "base").balance_coef
    assert read_source(inputs / "base").balance_coef > 0


def test_eval_on_prompts_names_the_command_that_each_advice_is_for(inputs, tmp_path):
    (path := tmp_path / "sums.jsonl").write_text('{"question": "a", "answer": "b"}')
    advice = 'answer_key = "answer".* generate with --prompts.* train with --set objective=grpo'
    with pytest.raises(UsageError, match=advice):
        evaluate_model(inputs / "base", path)


@slow
def test_lora_takes_its_base_as_the_reference_and_adds_the_balance_loss(inputs, tmp_path):
    keys = {"top_k": 0, "num_iterations": 1, "loss_type": "grpo"}
    options = {"lora": 2, "steps": 2, "objective": keys, "loss.balance_coef": 0.5}
    train(config(inputs, **options, data={"holdout": 0}, eval_every=0), tmp_path)
    first, second = rows(tmp_path)
    assert max(first["sampler_kl"], second["sampler_kl"], first["kl"]) < 1e-9 < second["kl"]
    # Each group's advantages add up to 0, so only the balance loss is left.
    assert first["loss"] == pytest.approx(0.5 * first["balance_loss"], abs=1e-5)


@slow
def test_only_train_imports_a_reward(inputs, unbroken, tmp_path):
    (inputs / "imported").unlink()
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    assert not jaxmoe("export", folder, tmp_path / "model", "--step", "best")
    assert not jaxmoe("report", folder)
    assert jaxmoe("sweep", folder / "config.toml", "--out", tmp_path / "sweep")
    assert not (inputs / "imported").exists()
    said = []
    prepare(config(inputs), say=said.append)
    assert (inputs / "imported").exists() and "importing count from" in " ".join(said)


@slow
def test_a_resume_refuses_another_reference(inputs, unbroken):
    job, folder = prepare(config(inputs)), RunFolder(unbroken.folder)
    find_position(job, folder, print)
    other = job.load_weights()
    other.embed.embedding[...] *= 3
    with pytest.raises(UsageError, match="not those that the run started from"):
        job.task.start(unbroken.trainer, unbroken.state, lambda: other)
    job.task.start(unbroken.trainer, unbroken.state, job.load_weights)


def test_the_cache_the_reference_and_a_pipelines_copy_are_reserved(inputs):
    model = read_config(inputs / "base")
    stored = sum(x.nbytes for x in tensors(inputs / "base").values())

    def need(pipeline=1, **options):
        settings = config(inputs, **{"objective.beta": 0, "data.seq_len": 1023} | options)
        return Grpo.reserved_bytes(settings, model, make_mesh(data=4, pipeline=pipeline))

    row = 4 * (2 * 1024 * model.kv_heads * 2 * model.head_size + 13)  # 2 layers, and the logits
    assert need() == need(zero=3) == need(lora=2, **{"objective.beta": 1}) == (8 + 2) * row
    assert need(memory=8 * 4 * row) == (4 + 2) * row
    for more in (need(pipeline=2), need(**{"objective.beta": 1})):
        assert more - need() == pytest.approx(stored / 4, rel=0.05)  # norms are not counted


@pytest.mark.parametrize(
    ("layout", "sharded"),
    [({"zero": 2}, False), ({"zero": 3}, True), ({"mesh": "data=4,pipeline=2"}, True)],
)
def test_the_sampler_gathers_no_copy_of_sharded_weights(inputs, monkeypatch, layout, sharded):
    def stop(model, mesh, **options):
        raise KeyError(options)

    monkeypatch.setattr(decoder, "shard_for_inference", stop)
    job = prepare(config(inputs, **{"mesh": "2x2", "microbatches": 2} | layout))
    with pytest.raises(KeyError, match=f"'sharded': {sharded}"):
        job.task.draw(job.load_weights(), 0)


def test_a_run_chooses_its_settings_and_can_mask_answers_that_were_cut_off(inputs):
    given = {"init": str(inputs / "base"), "data": str(inputs / "prompts.jsonl"), "lora": 2}
    given |= {"data.answer_key": "wanted", "objective": "grpo"}
    job = prepare(load_config(None, given | {"objective.mask_truncated_completions": True}))
    chosen = job.config.flat()
    assert (chosen["optimizer.learning_rate"], chosen["loss.balance_coef"]) == (1e-5, 0)
    assert (chosen["data.batch_size"], chosen["data.seq_len"], chosen["steps"]) == (64, 576, 2)
    prompt = job.task.prompts.train[0]
    routes = [np.zeros((len(prompt.tokens), 2))] * 2
    samples = [Sample(np.array([3]), np.zeros(1), routes, ended) for ended in (False, True)]
    labels = job.task._pack(Rollouts([prompt] * 2, samples), np.ones(2, np.float32))["labels"]
    assert np.argwhere(labels >= 0).tolist() == [[1, len(prompt.tokens) - 1]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"init": None}, "Give one with --init"),
        ({"router.capacity": 1.0}, "without router.capacity"),
        ({"objective.reward_weights": [1, 2]}, "2 entries for 1 rewards"),
        ({"data.batch_size": 8}, "multiple of objective.num_generations = 3, such as 9"),
        ({"save_every": 3}, "multiple of objective.num_iterations = 2"),
        ({"objective.max_completion_length": 10**6}, "no room for a prompt"),
        ({"objective.rewards": "exact_match"}, r"has \['wanted'\]. Name the answers' column"),
        ({"objective.rewards": "rewards.py"}, "FILE.py:NAME"),
        ({"data.train_on": "last"}, "data.train_on does not apply"),
        ({"data.text_key": "wanted"}, "data.text_key does not apply"),
        ({"data.too_long": "cut"}, "a prompt is never cut"),
        ({"data.answer_key": "wanted"}, '"exact_match", which is not in objective.rewards'),
    ],
)
def test_what_cannot_work_is_refused_before_compiling(inputs, overrides, message):
    with pytest.raises(UsageError, match=message):
        prepare(config(inputs, **overrides))
