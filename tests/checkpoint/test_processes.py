"""Two processes convert each other's shards on the host: padded, cast and split ones."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmoe
from jaxmoe import Zero
from tests.distributed.job import two_processes
from tests.reference import assert_identical
from tests.training.dense import dense_trainer, points

ZEROS = [Zero(3, reuse_fp32_param=True), Zero(1, reuse_fp32_param=True), Zero(1, offload=1.0)]


def pass_on(folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jaxmoe.start_distributed(heartbeat=60)
    for turn, zero in enumerate(ZEROS):
        trainer = dense_trainer(precision="bf16", zero=zero)
        trainer.save(folder / str(turn + 1), trainer.restore(folder / str(turn)), wait=True)


@pytest.mark.slow
def test_a_state_passes_unchanged_through_two_processes(tmp_path):
    trainer = dense_trainer()
    state, _ = trainer.step(trainer.init(0), points())
    trainer.save(tmp_path / "0", state, wait=True)
    with two_processes(tmp_path, "torchrun", "-m", __name__, tmp_path) as job:
        assert job.statuses() == [0, 0], job.output(0) + job.output(1)
    last = trainer.restore(tmp_path / str(len(ZEROS)))
    assert_identical(*jax.tree.map(np.array, (last, state)))


if __name__ == "__main__":
    pass_on(Path(sys.argv[1]))
