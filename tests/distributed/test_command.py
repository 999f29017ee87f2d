"""`jaxmoe train` on 2 processes x 2 devices, through two deaths and a SIGTERM."""

import json
import signal

import numpy as np
import pytest

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.run import train
from tests.distributed.job import two_processes

CONFIG = """
steps = 100_000
mesh = "2x2"
zero = 2
save_every = 3
eval_every = 0
optimizer = {kind = "sgd", learning_rate = 0.1, momentum = 0.9}
schedule = {kind = "constant", warmup_steps = 0}
model = {d_model = 16, d_hidden = 16, num_layers = 1, num_heads = 2, num_experts = 4}
data = {path = "text.txt", seq_len = 16, batch_size = 8, holdout = 0}
"""
STATED_SECONDS = 60  # docs/multi-host.md


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_run_survives_its_processes_and_equals_one_on_a_single_process(tmp_path):
    config, out = tmp_path / "run.toml", tmp_path / "run"
    config.write_text(CONFIG)
    (tmp_path / "text.txt").write_text("".join(f"{n} + {n} = {2 * n}\n" for n in range(300)))
    command = ["-m", "jaxmoe", "train", config, "--cpu-devices", 2, "--resume", "--out", out]
    checkpoints = Checkpoints(out / "checkpoints")

    def saved():
        return max(checkpoints.steps(), default=0)

    def wait_for_a_save(job):
        before = saved()
        job.wait_until(lambda: saved() > before)
        assert not before or f"from step {before}," in job.output(0)

    for launcher, victim in (("flags", 1), ("slurm", 0)):
        with two_processes(tmp_path, launcher, *command) as job:
            wait_for_a_save(job)
            job.processes[victim].kill()
            assert all(job.statuses(STATED_SECONDS))

    with two_processes(tmp_path, "torchrun", *command) as job:
        wait_for_a_save(job)
        job.processes[1].terminate()
        assert job.statuses() == [128 + signal.SIGTERM] * 2
        assert "Run folder" in job.output(0) and "Run folder" not in job.output(1)
    assert saved() == rows(out)[-1]["step"]
    info = json.loads((out / "run.json").read_text())
    assert [device["process"] for device in info["devices"]] == [0, 0, 1, 1]  # `expert` is minor

    settings = load_config(config, {"steps": saved() + 3})
    train(settings, out, resume=True, cpu_devices=4)
    train(settings, tmp_path / "unbroken", cpu_devices=4)
    got, expected = rows(out), rows(tmp_path / "unbroken")
    assert [row["step"] for row in got] == list(range(1, settings.steps + 1))
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose([r[name] for r in got], [r[name] for r in expected], rtol=1e-5)
