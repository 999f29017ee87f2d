"""`jaxmoe train`, as a user runs it."""

import errno
import gc
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
from flax import nnx

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.errors import RunError
from jaxmoe.experiments import run
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import open_log
from jaxmoe.experiments.run.job import prepare
from jaxmoe.models import Transformer, TransformerConfig, from_hf, to_hf
from tests.cli.reading import arrays, column, files, rows

ROOT = Path(__file__).parents[2]


def test_the_folder_describes_the_run(unbroken):
    result, heard = unbroken
    folder = RunFolder(result.folder)
    assert rows(folder.path) == heard
    assert column(folder.path, "step") == [1, 2, 3, 4, 5, 6]
    assert ["eval_loss" in row for row in heard] == [False] * 5 + [True]
    assert heard[-1]["loss"] < heard[0]["loss"] - 0.5
    for row in heard:
        assert row["loss"] == pytest.approx(row["nll"] + 0.01 * row["balance_loss"], rel=1e-6)
        assert sum(row["load"][0]) == 2 * row["tokens"]
    assert Checkpoints(folder.checkpoints).steps() == [2, 4, 6]
    assert load_config(folder.config).mesh == "data=2,expert=2"
    (layer,) = folder.read_info()["layers"]
    assert (layer["ep_size"], layer["dp_size"], layer["local_experts"]) == (2, 2, 2)


def test_held_out_loss_is_the_mean_over_tokens(unbroken, tiny):
    result, heard = unbroken
    graph, state = nnx.split(result.trainer.model(result.state))
    state = jax.device_put(jax.device_get(state))
    batches = list(prepare(load_config(tiny), cpu_devices=4).task.dataset.eval_batches())
    held = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    forward = jax.jit(lambda: nnx.merge(graph, state)(held["tokens"], segments=held["segments"])[0])
    logs = np.take_along_axis(jax.nn.log_softmax(forward()), held["labels"][..., None], -1)
    assert held["mask"].any(1).sum() == 12
    assert heard[-1]["eval_loss"] == pytest.approx(float(-logs[held["mask"]].mean()), rel=1e-5)


def test_tensorboard_gets_the_same_numbers(unbroken):
    protos = pytest.importorskip("tensorboardX.proto.event_pb2")
    records = pytest.importorskip("tensorboardX.record_writer")
    (file,) = (unbroken[0].folder / "tensorboard").iterdir()
    data, events = file.read_bytes(), []
    while data:
        size, mark = struct.unpack("<QI", data[:12])
        body, (body_mark,) = data[12 : 12 + size], struct.unpack_from("<I", data, 12 + size)
        assert (mark, body_mark) == (records.masked_crc32c(data[:8]), records.masked_crc32c(body))
        events.append(protos.Event.FromString(body))
        data = data[16 + size :]
    assert events[0].file_version == "brain.Event:2"
    assert (events[1].step, events[1].session_log.status) == (1, protos.SessionLog.START)
    for event, row in zip(events[2:], unbroken[1], strict=True):
        scalars = {value.tag: value.simple_value for value in event.summary.value}
        assert (event.step, scalars["loss"]) == (row["step"], row["loss"])
    assert scalars["eval_loss"] == pytest.approx(row["eval_loss"])


def test_a_signal_saves_and_resuming_is_exact(unbroken, tiny, tmp_path, command):
    def interrupt(row):
        if row["step"] == 2:
            signal.raise_signal(signal.SIGTERM)

    out, before = tmp_path / "out", signal.getsignal(signal.SIGTERM)
    result = run.train(load_config(tiny, {"steps": 5}), out, cpu_devices=4, callback=interrupt)
    assert (result.signal, int(result.state.step)) == (signal.SIGTERM, 3)
    assert signal.getsignal(signal.SIGTERM) == before
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 9}\n{"step": 5, "lo')  # as after a kill
    status, said = command("--resume", "--out", out, "--steps", 6)
    assert status == 0
    assert "from step 3" in said
    assert "experts 2-3 on devices 1, 3" in said
    for name in ("step", "loss", "learning_rate"):
        assert column(out, name) == column(unbroken[0].folder, name)
    np.testing.assert_equal(arrays(out), arrays(unbroken[0].folder))


@pytest.mark.usefixtures("compiled")
def test_ctrl_c_saves_though_it_also_ends_the_reader_of_the_output(tiny, tmp_path, monkeypatch):
    reader, writer = os.pipe()

    def interrupt(row):
        if row["step"] == 1:
            os.close(reader)
            signal.raise_signal(signal.SIGINT)

    config = load_config(tiny, {"eval_every": 1, "save_every": 0})
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        result = run.train(config, tmp_path, cpu_devices=4, callback=interrupt)
    assert (result.signal, Checkpoints(tmp_path / "checkpoints").steps()) == (signal.SIGINT, [2])


def test_ctrl_c_during_a_garbage_collection_is_not_lost(tiny, command, monkeypatch):
    def interrupt(*_):
        gc.callbacks.remove(interrupt)
        raise KeyboardInterrupt

    def start(*_, **__):
        gc.callbacks.append(interrupt)
        gc.collect()
        time.sleep(10)

    monkeypatch.setattr(run, "train", start)
    assert command(tiny)[0] == 130


def test_a_run_is_never_replaced_or_changed_unasked(copy, tiny, command, tmp_path):
    before = files(copy)
    (tmp_path / "other.txt").write_text("Some other text. " * 999)
    refusals = {
        "already holds a run": [tiny],
        "changes model.d_model from 16 to 32": ["--resume", "--set", "model.d_model=32"],
        "changes seed from 0 to 1": ["--resume", "--set", "seed=1"],
        "not the data that it was trained on": ["--resume", "--data", "other.txt"],
        "is at step 6, past --steps 3": ["--resume", "--steps", 3],
        "changes seed from 0 to 2": ["--resume", "--check", "--set", "seed=2"],
        "does not exist": [tiny, "--overwrite", "--data", "absent.txt"],
    }
    for message, args in refusals.items():
        status, said = command(*args, "--out", copy)
        assert status == 2
        assert message in said
    with RunFolder(copy).claimed(reuse=True):
        assert "Another run is writing" in command("--resume", "--out", copy)[1]
    status, said = command("--resume", "--out", copy, "--set", "router.score=sigmoid")
    assert (status, said.splitlines()[-1]) == (
        0,
        "The run is finished. To continue, raise --steps.",
    )
    assert files(copy) == before
    (copy / "run.json").write_text('{"format": 2}')
    assert "Upgrade jaxmoe" in command("--resume", "--out", copy)[1]
    assert "not a run's folder" in command(tiny, "--overwrite", "--out", foreign(tmp_path))[1]


def test_resuming_finds_the_folder_that_was_meant(copy, command, tmp_path, monkeypatch):
    shutil.copytree(copy, tmp_path / "runs" / "001")
    monkeypatch.setenv("HOME", str(tmp_path))
    for args in ([copy / "config.toml"], [f"--out=~/{copy.name}"]):
        assert f"Resuming {copy} from step 6" in command("--resume", "--check", *args)[1]
    assert "Resuming runs/001" in command("--resume", "--check")[1]


@pytest.mark.slow
@pytest.mark.full
def test_a_resumed_run_enters_and_leaves_fp16(unbroken, copy, command):
    for steps, precision in ((7, "fp16"), (8, "bf16")):
        assert (
            command("--resume", "--out", copy, "--steps", steps, "--precision", precision)[0] == 0
        )
    assert [row.get("loss_scale") for row in rows(copy)[5:]] == [None, 2**16, None]
    assert rows(copy)[-1]["eval_loss"] < unbroken[1][-1]["eval_loss"]


def foreign(parent):
    (parent / "mine" / "source").mkdir(parents=True)
    return parent / "mine"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--mesh 4x4", "needs 16 devices, but there are 4"),
        ("--mesh 999x999", "Use a smaller mesh"),
        ("--mesh data=2,tensor=2", "no tensor"),
        ("--mesh 1x4 --set model.num_experts=6", "6 experts cannot be split over expert=4"),
        ("--set data.batch_size=6", "data.batch_size=4 or 8"),
        ("--set microbatches=3", "4 devices x 3 microbatches"),
        ("--set router.k=5", "k=5"),
        ("--set modle.d_model=8", "Did you mean model.d_model?"),
        ("--steps -1", "steps should be greater than or equal to 1"),
        ("--cpu-devices 0", "--cpu-devices must be from 1"),
        ("--set model.d_model=1048576", "TB of memory a device"),
        ("--set model.num_experts=2000000000", "of memory a device"),
        ("--set data.batch_size=2000000000", "of memory a device"),
        ("--set memory=1kB", "each has 1 kB"),
        ("--set memory=2kB", "The estimate is for the CPU"),
        ("--quantize nf4", "Use --set lora.quantize=nf4"),
        ("--offload", "Use --set lora.offload=true"),
        ("--set data.seq_len=9000", "is too short"),
        ("--set frozen=atention", "matches no parameter"),
        ("--set frozen=*", "nothing to train"),
        ("--set transport=ragged_all_to_all", "no ragged all-to-all for CPUs"),
        ("--set zero.reuse_fp32_param=true", "bf16"),
        ("--init ./absent", "absent"),
        ("--resume", "no run in runs/"),
        ("--resume --overwrite", "Choose one"),
        ("--check --profile", "Choose one"),
        ("--set data.path=a --data b", "data.path is given as a and as b"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(tiny, command, tmp_path, args, message):
    status, said = command(*[tiny] * ("--init" not in args), *args.split())
    assert status == 2
    assert message in said.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_checkpoints_on_an_absent_disk_do_not_restart_the_run(copy, command, tmp_path):
    shutil.rmtree(copy / "checkpoints")
    (copy / "checkpoints").symlink_to(tmp_path / "unmounted")
    before = files(copy)
    status, said = command("--resume", "--out", copy)
    assert (status, files(copy)) == (2, before)
    assert "unmounted, which is not there" in said


def test_a_full_disk_is_named_and_keeps_the_rows(copy, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write = open_log(RunFolder(copy), 4)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match=r"metrics\.jsonl: No space left"):
        write({"step": 5, "loss": 1.0}, True)
    assert column(copy, "step")[:4] == [1, 2, 3, 4]


def test_a_folder_that_cannot_be_made(tiny, command):
    status, said = command(tiny, "--out", tiny)
    assert (status, said) == (2, f"Error: {tiny} is a file. Give --out a folder.\n")
    status, said = command(tiny, "--out", tiny / "run")
    assert status == 2 and f"{tiny} is not a folder" in said and "Compiling" not in said


def test_a_run_of_format_1_goes_on_as_it_did(command, tmp_path):
    """Never regenerate these files: they stand for the runs that users keep."""
    shutil.copytree(ROOT / "tests" / "cli" / "format1", tmp_path, dirs_exist_ok=True)
    assert command("--resume", "--out", "run", "--steps", 4)[0] == 0
    expected = [json.loads(line) for line in Path("unbroken.jsonl").read_text().splitlines()]
    for name in ("step", "loss", "learning_rate"):
        np.testing.assert_allclose(column("run", name), [row[name] for row in expected], rtol=1e-5)
    assert rows("run")[-1]["eval_loss"] == pytest.approx(expected[-1]["eval_loss"], rel=1e-5)


@pytest.mark.slow
def test_a_run_that_only_the_compiler_finds_too_large_is_refused(tiny, command, tmp_path):
    status, said = command(tiny, "--set", "memory=200kB")
    assert status == 2
    assert said.index("Compiling") < said.index("each has 200 kB")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_resuming_past_damage_on_another_layout(unbroken, copy, command):
    data = (path for path in (copy / "checkpoints").glob("step-*6/**/*") if path.is_file())
    max(data, key=lambda path: path.stat().st_size).write_bytes(b"cut")
    status, said = command("--resume", "--out", copy, "--mesh", "-1x4", "--zero", 3)
    assert status == 0
    assert "Using step 4" in said
    np.testing.assert_allclose(column(copy, "loss"), column(unbroken[0].folder, "loss"), rtol=1e-5)
    status, said = command("--resume", "--out", copy)
    assert status == 0
    assert "data=1 x expert=4" in said
    assert "The run is finished" in said


@pytest.mark.slow
def test_skipped_steps_are_logged_as_strict_json_and_can_stop_the_run(tiny, copy, command):
    (copy / "notes.txt").write_text("mine")
    options = ["--precision", "fp16", "--set", "loss_scale=1e30", "--set", "on_nonfinite=raise"]
    status, said = command(tiny, "--out", copy, "--overwrite", *options)
    assert status == 3
    assert "Step 1 has a gradient norm" in said
    row = json.loads((copy / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert (row["skipped"], row["grad_norm"]) == (True, None)
    assert Checkpoints(copy / "checkpoints").steps() == [1]
    assert (copy / "notes.txt").exists()


@pytest.mark.slow
def test_fast_kernels_are_checked_and_named_and_train_alike(unbroken, tiny, command):
    status, said = command(tiny, "--set", "kernel=triton")
    assert status == 0
    assert said.index("Kernel for the experts: triton") < said.index("Compiling")
    expected = column(unbroken[0].folder, "loss")
    np.testing.assert_allclose(column("runs/001", "loss"), expected, rtol=1e-4)


@pytest.mark.slow
def test_fine_tuning(tmp_path, command):
    words = [f"w{i}" for i in range(30)]
    config = TransformerConfig(vocab_size=32, d_model=16, num_heads=2, d_hidden=16, num_experts=4)
    to_hf(nnx.jit(lambda: Transformer(config, rngs=nnx.Rngs(0)))(), model := tmp_path / "model")
    settings = json.loads((model / "config.json").read_text())
    settings |= {"eos_token_id": 30, "router_aux_loss_coef": 0.02, "output_router_logits": True}
    (model / "config.json").write_text(json.dumps(settings))
    vocabulary = {word: i for i, word in enumerate([*words, "</s>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(model / "tokenizer.json"))
    starts = np.random.default_rng(0).integers(0, 27, 300)
    texts = [json.dumps({"text": " ".join(words[start : start + 3])}) for start in starts]
    # A word longer, since an exact copy of a held-out document would not be trained on.
    longer = [json.dumps({"text": " ".join(words[start : start + 4])}) for start in starts]
    (tmp_path / "train.jsonl").write_text("\n".join(longer))
    (tmp_path / "held.jsonl").write_text("\n".join(texts[:6]))
    original = from_hf(model)
    options = {"init": model, "data.path": "train.jsonl", "data.eval_path": "held.jsonl"}
    options |= {"data.seq_len": 12, "frozen": ["embed", "moe/gate"], "steps": 4, "eval_every": 1}
    options |= {"optimizer.learning_rate": 0.01, "schedule.warmup_steps": 0, "zero": 1}
    options |= {"schedule.kind": "constant", "data.batch_size": 8}  # as it will be extended
    result = run.train(load_config(None, options), "out", cpu_devices=4)

    saved = load_config("out/config.toml")
    assert saved.loss.balance_coef == pytest.approx(0.04)  # theirs is k at perfect balance
    tuned = result.trainer.model(result.state)
    before, after = (nnx.to_flat_state(nnx.state(m, nnx.Param)) for m in (original, tuned))
    for (path, old), (_, new) in zip(before, after, strict=True):
        assert np.array_equal(old[...], new[...]) == (path[0] == "embed" or path[-1] == "gate")
    # Packed three to a row, the held-out documents score as they do alone.
    ids = np.array([[30, start, start + 1, start + 2, 30] for start in starts[:6]])
    graph, state = nnx.split(tuned)
    state = jax.device_put(jax.device_get(state))
    logs = jax.nn.log_softmax(jax.jit(lambda: nnx.merge(graph, state)(ids[:, :-1])[0])())
    alone = -np.take_along_axis(logs, ids[:, 1:, None], -1).mean()
    assert rows("out")[-1]["eval_loss"] == pytest.approx(float(alone), rel=1e-5)

    again = shutil.copytree("out", tmp_path / "again")
    (again / "source" / "notes.md").write_text("mine")
    with pytest.warns(UserWarning, match="is kept as source.kept"):
        assert command(again / "config.toml", "--overwrite", "--out", again, "--steps", 1)[0] == 0
    assert os.listdir(again / "source.kept") == ["notes.md"]
    assert sorted(os.listdir(again / "source")) == sorted(os.listdir("out/source"))

    shutil.rmtree(model)
    assert "changes init" in command("--resume", "--out", "out", "--init", "other")[1]
    assert command("--resume", "--out", "out", "--init", "model", "--check")[0] == 0
    assert command("--resume", "--out", "out", "--steps", 12)[0] == 0
    assert rows("out")[-1]["eval_loss"] < rows("out")[0]["eval_loss"] - 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek", "switch"])
def test_an_example_config_trains(name, command):
    small = [
        "data.seq_len=16",
        "data.batch_size=16",
        "data.holdout_rows=16",
        "schedule.warmup_steps=1",
    ]
    args = [f"--set={setting}" for setting in small]
    assert command(ROOT / "examples" / f"{name}.toml", "--steps", 4, *args)[0] == 0
    assert rows("runs/001")[-1]["eval_loss"] < rows("runs/001")[0]["nll"] - 0.2


@pytest.mark.slow
def test_the_default_run_learns_with_its_experts(tmp_path):
    ours = ("XLA_FLAGS", "JAX_COMPILATION_CACHE_DIR")
    env = {key: value for key, value in os.environ.items() if key not in ours}
    env |= {
        "JAXMOE_CACHE": str(tmp_path / "cache"),
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
    }
    bare = [sys.executable, "-m", "jaxmoe", "train"]
    done = subprocess.run(bare, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=3000)
    assert done.returncode == 0, done.stderr
    assert "data=2 x expert=2, on 4 simulated CPU devices" in done.stderr
    first = tmp_path / "runs" / "001"
    loss = rows(first)[-1]["eval_loss"]
    assert loss < 2.0

    # A second run gets a folder of its own, and Ctrl-C saves it. It compiles nothing new.
    before, programs = files(first), set((tmp_path / "cache" / "programs").glob("jit_step*"))
    with subprocess.Popen(bare, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as second:
        next(line for line in second.stderr if line.startswith("step 1/"))
        second.send_signal(signal.SIGINT)
        assert "Stopped and saved" in second.communicate(timeout=600)[1]
    assert second.returncode == 130
    assert Checkpoints(first.with_name("002") / "checkpoints").steps() == [
        len(rows(first.with_name("002")))
    ]
    assert files(first) == before
    assert programs == set((tmp_path / "cache" / "programs").glob("jit_step*")) != set()

    job = prepare(load_config(first / "config.toml"), cpu_devices=4)
    trainer = job.trainer()
    tree = Checkpoints(first / "checkpoints").restore(trainer.logical_shapes())
    tree["params"] = {k: v * 0 if "experts" in k else v for k, v in tree["params"].items()}
    assert job.task.evaluate(trainer, trainer.from_logical(tree))["eval_loss"] > loss + 0.5
