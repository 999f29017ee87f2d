"""A new objective is a `Task` and nothing else, and start-up does each thing once."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxmoe import Trainer
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.run import job, train
from jaxmoe.experiments.tasks.task import Task
from tests.experiments.run.test_lora_run import config as fine_tune


class Weight(nnx.Module):
    def __init__(self, rngs):
        self.w = nnx.Param(jnp.ones(4))


class OnPolicy(Task):
    """Each batch is the current weights, so the gradient is `w`, and SGD at 0.5 halves it."""

    reads_ahead = False

    @classmethod
    def read_data(cls, setup):
        return None

    def __init__(self, setup, data):
        self.loss_fn = lambda model, batch: (model.w[...] * batch).sum(-1).mean()
        self.info = dict.fromkeys(("tokenizer", "bos_id", "eos_id"))
        self.info |= {"name": "its weights", "fingerprint": "none"}
        self.batch_rows, self.evaluates = 4, False

    def batch(self, step, policy=None):
        return np.tile(policy.w[...], (4, 1))

    def batch_shapes(self, step):
        return np.zeros((4, 4), np.float32)

    def evaluate(self, trainer, state):
        raise AssertionError

    def summary(self):
        yield "Data: the model's own weights"


@pytest.mark.parametrize(("mesh", "zero"), [("1x1", 0), ("2x2", 3)])
def test_a_task_that_samples_sees_each_steps_weights_and_resumes(mesh, zero, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "task_class", lambda *_: OnPolicy)
    optimizer = {"kind": "sgd", "learning_rate": 0.5, "clip_norm": 0, "weight_decay": 0}
    settings = {"optimizer": optimizer, "schedule": {"kind": "constant", "warmup_steps": 0}}
    settings |= {"mesh": mesh, "zero": zero}
    for steps in (2, 4):
        config = load_config(None, settings | {"steps": steps})
        result = train(config, tmp_path, model=Weight, resume=steps > 2)
    assert [row["loss"] for row in RunFolder(tmp_path).read_metrics()] == [4, 1, 1 / 4, 1 / 16]
    np.testing.assert_array_equal(result.trainer.model(result.state).w[...], np.full(4, 1 / 16))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 2])
def test_a_fine_tune_builds_one_trainer(lora, tmp_path, monkeypatch):
    config, built = fine_tune(tmp_path, lora=lora, mesh="1x1", zero=0, steps=1), []
    make = Trainer.__init__
    monkeypatch.setattr(Trainer, "__init__", lambda *a, **k: built.append(make(*a, **k)))
    train(config, tmp_path / "run")
    assert len(built) == 1
