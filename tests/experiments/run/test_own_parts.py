"""`train` with a user's own loss, model and batches."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxmoe import Loss, MoE, TopK, Transformer, TransformerConfig, lm_loss
from jaxmoe.cli import main
from jaxmoe.data.custom import CustomBatches
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.report import report
from jaxmoe.experiments.run import train
from jaxmoe.experiments.run.job import prepare
from jaxmoe.experiments.tasks.language_model import batch_flops_per_token
from jaxmoe.experiments.trained.export import export_run

SIZES = {"d_model": 16, "num_heads": 2, "d_hidden": 16, "num_layers": 1, "num_experts": 4}
SGD = {"kind": "sgd", "learning_rate": 0.1, "weight_decay": 0, "clip_norm": 0}
CONSTANT = {"kind": "constant", "warmup_steps": 0}


def config(**more):
    base = {"steps": 5, "mesh": "2x2", "optimizer": SGD, "schedule": CONSTANT}
    return load_config(None, base).replace(more)


def column(folder, key):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line).get(key) for line in lines]


def points(step):
    x = np.random.default_rng(step).standard_normal((8, 4), np.float32)
    return {"x": x, "y": x.sum(1, keepdims=True)}


def squared_error(model, batch):
    error = model(batch["x"]) - batch["y"]
    return Loss((error**2).mean(), len(error), metrics={"mae": abs(error).mean()})


def linear(rngs):
    return nnx.Linear(4, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs)


def regress(out, batches, steps=5, **options):
    parts = {"loss_fn": squared_error, "model": linear, "batches": batches}
    return train(config(steps=steps), out, cpu_devices=4, **parts, **options)


def by_hand(batches):
    """SGD's losses and last weights."""
    w, losses = np.zeros((4, 1)), []
    for batch in batches:
        error = batch["x"] @ w - batch["y"]
        losses.append((error**2).mean())
        w = w - 0.1 * 2 * batch["x"].T @ error / len(error)
    return losses, w


class Loader:
    """Can be read again and has a length, but no index. Each epoch has other batches."""

    def __init__(self):
        self.numbers = itertools.count()

    def __len__(self):
        return 2

    def __iter__(self):
        return (points(next(self.numbers)) for _ in range(2))


FORMS = {
    "function": (lambda: points, range(5)),
    "list": (lambda: [points(0), points(1)], [0, 1, 0, 1, 0]),
    "generator": (lambda: map(points, range(5)), range(5)),
    "loader": (Loader, range(5)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_resumed_run_is_sgd_on_the_batches_in_order(tmp_path, form):
    make, order = FORMS[form]
    regress(tmp_path, make(), steps=3)
    result = regress(tmp_path, make(), resume=True, eval_batches=map(points, [8, 9]))
    losses, w = by_hand(map(points, order))
    np.testing.assert_allclose(column(tmp_path, "loss"), losses, rtol=1e-5)
    np.testing.assert_allclose(result.trainer.model(result.state).kernel[...], w, rtol=1e-5)
    held_out = np.mean([(b["x"] @ w - b["y"]) ** 2 for b in map(points, [8, 9])])
    assert column(tmp_path, "eval_loss")[-1] == pytest.approx(held_out, rel=1e-5)


def test_a_run_of_own_parts_reports_what_it_knows_and_needs_them_again(tmp_path, capsys):
    stream = map(points, itertools.count())
    regress(tmp_path, stream, steps=2)
    assert column(tmp_path, "weight") == [8, 8] and all(column(tmp_path, "steps_per_second"))
    assert not any(column(tmp_path, "tflops") + column(tmp_path, "tokens"))
    report(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "mae" in page and "its own loss_fn and model and batches" in page

    with pytest.raises(UsageError, match="batch 1 is not the one that step 2"):
        regress(tmp_path, stream, resume=True)
    with pytest.raises(UsageError, match="its own model"):
        export_run(tmp_path, tmp_path / "export")
    for flags in ([], ["--check"]):
        with pytest.raises(SystemExit):
            main(["train", "--resume", "--out", str(tmp_path), "--cpu-devices", "4", *flags])
        assert "trained with its own loss_fn and model and batches" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="will differ from an unbroken one"):
        regress(tmp_path, lambda step: points(step + 1), steps=2, resume=True)


def test_batches_that_end_early_leave_a_checkpoint(tmp_path):
    with pytest.raises(UsageError, match="ended after 2 batches"):
        regress(tmp_path, map(points, range(2)))
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-00000002"]


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (points(0), "Put a single batch in a list"),
        ("text.txt", "a path in the config"),
        (3, "not a int"),
        ([], "ended after 0"),
        (lambda step: None, "Batch 0 has no array"),
    ],
)
def test_what_is_not_batches_is_refused(batches, message):
    with pytest.raises(UsageError, match=message):
        CustomBatches(batches)


def test_keys_that_own_parts_replace_get_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmoe.experiments.run.preflight.device_memory", lambda _: 1)
    idle = config(router={"k": 1}, loss={"z_coef": 1}, data={"holdout": 0.5})
    parts = {"loss_fn": squared_error, "model": linear, "batches": points}
    with pytest.warns(UserWarning) as heard, pytest.raises(UsageError, match="cannot fit"):
        train(idle, tmp_path, cpu_devices=4, **parts)
    assert {str(w.message).split()[0] for w in heard} == {"router.k", "loss.z_coef", "data.holdout"}


def test_unscored_tokens_still_count_as_work():
    model, tokens = TransformerConfig(**SIZES), jnp.zeros((2, 8), int)
    every = batch_flops_per_token(model, {"labels": tokens})
    assert batch_flops_per_token(model, {"labels": tokens.at[:, :4].set(-1)}) == 2 * every


@pytest.mark.slow
@pytest.mark.parametrize("part", ["loss_fn", "model", "batches"])
def test_each_part_alone_gives_the_built_in_run_if_it_is_the_same(tmp_path, part):
    data = {"seq_len": 16, "batch_size": 8, "holdout_rows": 8}
    built_in = config(steps=2, model=SIZES, data=data)
    job = prepare(built_in, cpu_devices=4)
    train(built_in, tmp_path / "a", cpu_devices=4)
    settings, parts = {
        "loss_fn": (built_in, {"loss_fn": lm_loss}),
        "model": (config(steps=2, data=data), {"model": lambda r: Transformer(job.model, rngs=r)}),
        "batches": (
            config(steps=2, model=SIZES, data={"tokenizer": "bytes"}),
            {"batches": job.task.dataset.batch, "eval_batches": job.task.dataset.eval_batches()},
        ),
    }[part]
    train(settings, tmp_path / "b", cpu_devices=4, **parts)
    for key in ("loss", "eval_loss", "tokens", "load"):
        assert column(tmp_path / "b", key) == column(tmp_path / "a", key)
    assert all(column(tmp_path / "b", "tflops")) == (part == "batches")
    with pytest.raises(UsageError, match=f"without your {part}"):
        train(settings, tmp_path / "a", resume=True, cpu_devices=4, **parts)
    if part != "model":
        said = []
        export_run(tmp_path / "b", tmp_path / "export", say=said.append)
        assert f"its own {part}" in said[0] and (tmp_path / "export/tokenizer.json").is_file()


class Bigram(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(256, 8, rngs=rngs)
        self.moe = MoE(8, 8, 4, router=TopK(2), rngs=rngs)

    def __call__(self, tokens):
        x, stats = self.moe(self.embed(tokens))
        return self.embed.attend(x), stats


@pytest.mark.slow
def test_any_model_of_logits_needs_no_loss(tmp_path):
    tokens = np.random.default_rng(0).integers(256, size=(8, 5))
    batch = {"tokens": tokens[:, :-1], "labels": np.where(tokens < 64, -1, tokens)[:, 1:]}
    model = Bigram(nnx.Rngs(0))
    logits, stats = model(batch["tokens"])
    picked = np.take_along_axis(jax.nn.log_softmax(logits), batch["labels"][..., None], -1)
    nll = float(-picked[batch["labels"] >= 0].mean())
    settings = config(steps=1, mesh=None, frozen="embed")
    result = train(settings, tmp_path, model=model, batches=[batch], cpu_devices=4)
    assert column(tmp_path, "nll") == [pytest.approx(nll, rel=1e-5)]
    assert column(tmp_path, "loss") == [pytest.approx(nll + 0.01 * float(stats.balance_loss))]
    assert result.trainer.mesh.shape["expert"] == 2
    trained = result.trainer.model(result.state)
    np.testing.assert_array_equal(trained.embed.embedding[...], model.embed.embedding[...])
    assert report(tmp_path).is_file()
