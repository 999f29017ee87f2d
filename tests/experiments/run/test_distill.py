"""Runs with `objective = "distill"`, from a teacher that differs from the student in every size."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tokenizers import Tokenizer, models, pre_tokenizers

from jaxmoe import Checkpoints, UsageError, from_hf, load, make_mesh, to_hf
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.run import train
from jaxmoe.experiments.run.job import prepare
from jaxmoe.experiments.tasks.distill import OnText
from jaxmoe.models import read_config, read_source
from jaxmoe.testing import relative_error
from tests.kernels.test_divergence import divergence
from tests.models.checkpoints import VOCAB, edit_settings, edit_tensors, tensors
from tests.models.quantising import to_fp8
from tests.models.tiny import jaxmoe, random_model, weights

slow = pytest.mark.slow
WORDS = [f"w{i}" for i in range(VOCAB - 3)]
# Wider, deeper, padded further, of another family, and with experts that `expert=4` cannot split.
TEACHER = {"d_model": 24, "num_layers": 3, "vocab_size": 64, "num_experts": 6, "logit_scale": 0.5}
SGD = {"kind": "sgd", "learning_rate": 0.5, "clip_norm": 0, "weight_decay": 0}


def save(folder, words=WORDS, **sizes):
    to_hf(random_model(**sizes), folder)
    edit_settings(folder, eos_token_id=0, bos_token_id=0)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("distill"), np.random.default_rng(0)
    save(folder / "student", num_layers=2)
    save(folder / "teacher", **TEACHER)

    def text():
        return " ".join(rng.choice(WORDS[1:], rng.integers(1, 5)))

    answered = [{"prompt": text(), "completion": f" {text()}"} for _ in range(40)]
    prompts = [{"prompt": record["prompt"]} for record in answered]
    for name, records in {"answered": answered, "prompts": prompts}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return folder


def config(files, data="answered", **options):
    settings = {"init": str(files / "student"), "steps": 2, "save_every": 1, "eval_every": 1}
    settings |= {"data.path": str(files / f"{data}.jsonl"), "data.holdout": 0.2, "mesh": "1x1"}
    settings |= {"objective": {"kind": "distill", "teacher": str(files / "teacher")}}
    settings |= {"optimizer": SGD, "schedule": {"kind": "constant", "warmup_steps": 0}}
    return load_config(None, settings | options)


def on_a_mesh(files, **options):
    layout = {"mesh": "data=2,expert=4,context=2", "zero": 3, "microbatches": 2}
    objective = {"objective.beta": 0.3, "objective.temperature": 2, "loss.balance_coef": 0}
    return config(files, **layout | objective | {"data.batch_size": 7, **options})


@pytest.fixture(scope="module")
def finished(files):
    return train(on_a_mesh(files), files / "run")


def rows(result):
    names = ("step", "loss", "grad_norm", "eval_loss", "tokens")
    return [[row[name] for name in names] for row in RunFolder(result.folder).read_metrics()]


def without_last_step(result, folder):
    copy = shutil.copytree(result.folder, folder / "copy")
    shutil.rmtree(copy / "checkpoints" / f"step-{int(result.state.step):08}")
    return copy


@jax.jit
def plain_loss(student, teacher, batch):
    inputs = batch["tokens"], batch["mask"], batch["segments"]
    logits = (model(*inputs)[0][..., :VOCAB] / 2 for model in (student, teacher))
    return jnp.mean(divergence(*logits, 0.3), where=batch["mask"] & (batch["labels"] >= 0))


@slow
def test_a_step_on_a_mesh_is_that_of_whole_logits_on_one_device(files, finished):
    dataset = prepare(on_a_mesh(files)).task.dataset
    student, teacher = from_hf(files / "student"), from_hf(files / "teacher")
    batch, held_out = (
        {name: np.asarray(x) for name, x in each.items()}
        for each in (dataset.batch(0), *dataset.eval_batches())
    )
    loss, grads = jax.jit(jax.value_and_grad(plain_loss))(student, teacher, batch)
    first = next(RunFolder(finished.folder).read_metrics())
    assert first["loss"] == first["divergence"] == pytest.approx(float(loss), rel=1e-4)
    assert first["tokens"] == (batch["mask"] & (batch["labels"] >= 0)).sum()
    expected = plain_loss(student, teacher, held_out)
    assert first["initial_eval_loss"] == pytest.approx(float(expected), rel=1e-4)
    before, after = weights(student), weights(load(finished.folder, step=1))
    for path, grad in weights(grads).items():
        assert relative_error((before[path] - after[path]) / 0.5, grad) < 1e-3, path


@slow
def test_the_teacher_is_in_no_checkpoint_export_or_program(files, finished, tmp_path):
    saved = Checkpoints(finished.folder / "checkpoints").read()
    student = nnx.state(from_hf(files / "student"), nnx.Param)
    assert sum(x.size for x in saved["params"].values()) == sum(
        x.size for x in jax.tree.leaves(student)
    )
    assert not jaxmoe("export", finished.folder, tmp_path / "out")
    assert tensors(tmp_path / "out").keys() == tensors(files / "student").keys()
    step = finished.trainer.lower(prepare(on_a_mesh(files)).task.batch_shapes(0)).as_text()
    assert "tensor<24x64xf32>" in step.partition("@main(")[2].partition("\n")[0]


@slow
def test_a_resume_takes_a_moved_teacher_and_refuses_a_changed_one(files, finished, tmp_path):
    copy = without_last_step(finished, tmp_path)
    moved = shutil.copytree(files / "teacher", tmp_path / "moved")
    again = on_a_mesh(files, **{"objective.teacher": str(moved)})
    assert rows(train(again, copy, resume=True)) == rows(finished)
    norm = tensors(moved)["model.norm.weight"]
    edit_tensors(moved, {"model.norm.weight": norm[::-1].copy()})
    with pytest.raises(UsageError, match="not those of the teacher that it was trained with"):
        train(again, copy, resume=True)
    edit_tensors(moved, {"model.norm.weight": norm})
    edit_settings(moved, logits_scaling=3)
    with pytest.raises(UsageError, match="not those of the teacher that it was trained with"):
        train(again, copy, resume=True)


@slow
@pytest.mark.full
def test_lora_learns_from_a_packed_run_on_its_own_samples_and_resumes(files, finished, tmp_path):
    objective = {"teacher": str(finished.folder), "teacher_quantize": "nf4"}
    objective |= {"kind": "distill", "max_completion_length": 4}
    settings = config(files, "prompts", objective=objective, lora=2, **{"data.batch_size": 4})
    result = train(settings, tmp_path / "run")
    assert load_config(result.folder / "config.toml").objective.teacher_step == 2
    for row in RunFolder(result.folder).read_metrics():
        assert row["tokens"] == 4 * row["completion_length"] and row["grad_norm"] > 0
    assert rows(train(settings, without_last_step(result, tmp_path), resume=True)) == rows(result)
    assert not jaxmoe("export", result.folder, tmp_path / "model")
    assert read_source(tmp_path / "model").balance_coef == read_source(settings.init).balance_coef


def test_the_teacher_s_memory_counts_and_falls_when_it_is_sharded_or_packed(files):
    def need(mesh=1, **options):
        sizes = {"data.batch_size": 1, "data.seq_len": 1}
        settings, student = config(files, **sizes | options), read_config(files / "student")
        return OnText.reserved_bytes(settings, student, make_mesh(data=mesh))

    stored = sum(x.nbytes for x in tensors(files / "teacher").values())
    assert need() == need(4) == stored + 24 * (64 + 1) * 4  # with a head and one token's features
    assert need(8, zero=3) == need(8, memory=3 * stored) < 0.6 * stored
    assert need(**{"objective.teacher_quantize": "nf4"}) < need()


def test_a_quantised_release_stays_packed(files, tmp_path):
    release = save(tmp_path / "release")
    to_fp8(tmp_path / "release", (4, 4))
    settings = config(files, **{"objective.teacher": release})
    teacher = prepare(settings).task.teacher
    held = jax.tree.leaves(nnx.state(teacher.files.load(teacher.mesh, settings), nnx.Param))
    widened = sum(x.nbytes for x in weights(from_hf(release)).values())
    assert sum(x.nbytes for x in held) == teacher.weight_bytes(sharded=False) < widened


@pytest.mark.parametrize(
    ("teacher", "options", "message"),
    [
        ({"words": [*WORDS, "more"]}, {}, "51 tokens to the student's 50, and 1 ids differ"),
        ({"words": WORDS[::-1]}, {}, "Id 0 is 'w0' for the student and 'w49' for the teacher"),
        ({"vocab_size": 40}, {}, "predicts only 40 of the student's 50 tokens"),
        ({"num_heads": 1}, {"mesh": "data=2,context=2"}, "objective.teacher: .* 1 attention heads"),
        ({}, {"objective.teacher_step": 3}, "objective.teacher: .* has no step 3"),
        ({}, {"objective.teacher_step": "last"}, 'a saved step or "best"'),
        ({}, {"objective.teacher": None}, "needs a teacher"),
        ({}, {"model.mtp_layers": 1}, "no targets for prediction layers"),
        ({}, {"init": None, "data.seq_len": 32, "data.batch_size": 2}, "the student's 256"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(files, tmp_path, teacher, options, message):
    given = {"objective.teacher": save(tmp_path / "teacher", **teacher)} if teacher else {}
    with pytest.raises(UsageError, match=message):
        prepare(config(files, **given | options))
