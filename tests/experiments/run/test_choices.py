"""What a fine-tune chooses when its config is silent, and what it keeps."""

import dataclasses
import re
import shlex
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

from jaxmoe import Checkpoints, Trainer, UsageError, make_mesh
from jaxmoe.experiments.config import build, load_config, parse_override
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.saved import Scores
from jaxmoe.experiments.run import check, train
from jaxmoe.experiments.run.ending import conclude
from jaxmoe.experiments.run.job import prepare
from jaxmoe.experiments.run.resuming import Position
from jaxmoe.experiments.tasks.choices import Choices
from jaxmoe.models import to_hf
from tests.data.corpora import json_lines, write
from tests.models.checkpoints import VOCAB
from tests.models.tiny import jaxmoe, random_model, weights

EXAMPLES = 300


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A base, and examples of mixed lengths whose first two tokens spell their number."""
    folder, rng = tmp_path_factory.mktemp("choices"), np.random.default_rng(0)
    to_hf(random_model(), folder / "base")
    records = []
    for number, length in enumerate([150, *rng.integers(4, 100, EXAMPLES - 1)]):
        ids = [*divmod(number, VOCAB), *rng.integers(8, size=length).tolist()]
        prompt = int(rng.integers(2, length))
        records.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    write(folder, "data.jsonl", json_lines(records))
    return folder


def config(folder, **options):
    given = {"init": str(folder / "base"), "data.path": str(folder / "data.jsonl")}
    return load_config(None, given | options)


def numbers(batch):
    tokens, segments, mask = (np.asarray(batch[name]) for name in ("tokens", "segments", "mask"))
    rows, starts = np.nonzero(np.diff(segments, prepend=0) * mask)
    return (tokens[rows, starts] * VOCAB + tokens[rows, starts + 1]).tolist()


def test_with_no_flags_each_example_is_trained_on_or_held_out_once(folder):
    said = []
    job = prepare(config(folder, lora=4), say=said.append)
    chosen, data = job.config, job.task.dataset
    batches = [*map(data.batch, range(chosen.steps)), *data.eval_batches()]
    assert sorted(n for batch in batches for n in numbers(batch)) == list(range(EXAMPLES))
    assert (chosen.data.seq_len, chosen.data.batch_size) == (192, 2)
    rates = np.array([build.schedule(chosen)(step) for step in range(chosen.steps)])
    assert rates.argmax() < chosen.steps / 10
    np.testing.assert_allclose([rates.max(), rates[-1]], [2e-4, 2e-5], rtol=1e-5)
    assert 4 <= chosen.steps / chosen.eval_every <= 5
    assert f"  steps={chosen.steps}: one epoch" in said


@pytest.mark.parametrize("mesh", ["3x2", "4x1,context=2", "2x2,pipeline=2"])
def test_the_mesh_only_adds_empty_rows(folder, mesh):
    one, many = (prepare(config(folder, mesh=sizes)) for sizes in ("1x1", mesh))
    layout = dict.fromkeys(["mesh", "zero", "microbatches"])
    assert one.config.replace(layout) == many.config.replace(layout)
    for step in (0, one.config.steps - 1):
        assert numbers(one.task.dataset.batch(step)) == numbers(many.task.dataset.batch(step))
    many.trainer().place(many.task.dataset.batch(0))


def test_a_fine_tunes_gradients_depend_on_neither_microbatches_nor_the_mesh(folder):
    options = {"data.batch_size": 5, "loss.balance_coef": 1, "data.seq_len": 160}
    job = prepare(config(folder, **options))

    def step(mesh, microbatches, multiple):
        arguments = build.trainer_arguments(job.config, job.model)
        model = arguments["model"]
        trainer = Trainer(
            model, job.task.loss_fn, optax.sgd(1), mesh=mesh, microbatches=microbatches
        )
        state = trainer.init(0)
        before = weights(trainer.model(state))
        state, metrics = trainer.step(
            state, job.task.dataset.padded(microbatches, multiple).batch(0)
        )
        return metrics["loss"], jax.tree.map(np.subtract, before, weights(trainer.model(state)))

    found, expected = step(make_mesh(data=2, expert=2, context=2), 3, 2), step(make_mesh(1), 1, 1)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * max(np.abs(b).max(), 0.1))


def test_a_fine_tune_does_not_fall_back_on_the_built_in_text(folder):
    with pytest.raises(UsageError, match="needs data"):
        prepare(config(folder).replace({"data.path": None}))


def test_a_pipeline_does_not_raise_microbatches_that_change_the_loss():
    with pytest.raises(UsageError, match="Use microbatches=2"):
        prepare(load_config(None, {"mesh": "2x1,pipeline=2"}))
    unbalanced = load_config(None, {"mesh": "2x1,pipeline=2", "loss.balance_coef": 0})
    assert prepare(unbalanced).config.microbatches == 2


@pytest.mark.parametrize(
    ("kind", "capability", "given", "expected"),
    [
        ("NVIDIA L4", "8.9", {}, "bf16"),
        ("NVIDIA L4", "8.9", {"precision": "fp32"}, "fp32"),
        ("Tesla T4", "7.5", {}, "fp32"),
    ],
)
def test_a_card_that_has_bf16_uses_it(folder, kind, capability, given, expected):
    choices = Choices(config(folder, **given))
    card = SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    choices.precision(card)
    assert choices.config.precision == expected


@pytest.mark.slow
def test_what_fits_is_chosen_where_it_keeps_the_result_and_is_asked_for_elsewhere(folder):
    large = {"data.batch_size": 64, "memory": "4MB"}
    job = prepare(config(folder, **large))
    step = job.trainer().compile(job.task.batch_shapes(0))
    assert job.config.microbatches > 1 and step.memory_analysis().temp_size_in_bytes < 4e6

    with pytest.raises(UsageError, match=r"needs at least 5(\.0*)? MB.*This should fit: --set"):
        job.fitter.check_compiled(job.config, 5_000_000)

    large["router.balance"] = "global"
    with pytest.raises(UsageError, match="This should fit: --set microbatches=") as refusal:
        prepare(config(folder, **large))
    flags = shlex.split(str(refusal.value).partition("This should fit: ")[2])[1::2]
    prepare(config(folder, **large | dict(map(parse_override, flags))))


@pytest.fixture(scope="module")
def overfitted(folder):
    """Eight examples of noise, over and over, with adapters."""
    lines = (folder / "data.jsonl").read_text().splitlines(keepends=True)
    data = write(folder, "few.jsonl", "".join(lines[1:9]))
    shutil.copytree(folder / "base", folder / "own-base")
    options = {"data.path": str(data), "data.holdout": 0.25, "init": str(folder / "own-base")}
    options |= {"lora": 8, "steps": 120, "eval_every": 10, "keep_checkpoints": 1}
    given = config(folder, **options, **{"optimizer.learning_rate": 0.03})
    return train(given, folder / "run").folder, given


@pytest.mark.slow
def test_the_best_checkpoint_is_kept_beside_the_newest_also_across_a_resume(
    overfitted, tmp_path, capsys
):
    run = RunFolder(shutil.copytree(overfitted[0], tmp_path / "run"))
    train(overfitted[1].replace({"steps": 130}), run.path, resume=True)
    rows = list(run.read_metrics())
    losses = {row["step"]: row["eval_loss"] for row in rows if "eval_loss" in row}
    best = min(losses, key=losses.get)
    assert losses[best] < min(rows[0]["initial_eval_loss"], losses[120])
    assert Checkpoints(run.checkpoints).steps() == [best, 130]
    assert f"Step {best} is kept" in capsys.readouterr().err.splitlines()[-1]
    assert jaxmoe("export", run.path, tmp_path / "out", "--adapter", "--step", "best") == 0
    assert f"step {best} of" in capsys.readouterr().out


@pytest.mark.slow
def test_a_check_fails_as_the_resume_would_and_a_base_may_move(overfitted, folder, tmp_path):
    run, given = overfitted
    moved = shutil.move(folder / "own-base", tmp_path / "base-v1")
    try:
        with pytest.raises(UsageError, match="needs its base model"):
            check(given, resume=run)
        check(given.replace({"init": str(moved)}), resume=run)
        other = random_model()
        other.embed.embedding.set_value(other.embed.embedding.get_value() + 1)
        to_hf(other, tmp_path / "other")
        with pytest.raises(UsageError, match="base"):
            check(given.replace({"init": str(tmp_path / "other")}), resume=run)
    finally:
        shutil.move(moved, folder / "own-base")


@pytest.mark.parametrize("best", [2.0, 2.5, None])
def test_a_fine_tune_that_never_beats_its_base_fails(folder, best):
    job, run = prepare(config(folder)), RunFolder(folder / "none")
    end = Position(40, 40, Scores(initial=2.0, best=best, best_step=best and 8))
    with pytest.raises(UsageError, match=re.escape("never fell below the 2.000")):
        conclude(job, run, end, 0, print)
    conclude(job, run, dataclasses.replace(end, step=2, updates=2), 0, print)
