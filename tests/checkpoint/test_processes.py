"""Two processes convert each other's shards on the host: padded, cast and split ones."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxmoe
from jaxmoe import Zero
from tests.distributed.job import two_processes
from tests.reference import assert_identical
from tests.training.dense import dense_trainer, points
from tests.training.test_rebalance import layer, layer_loss, stats_of

ZEROS = [Zero(3, reuse_fp32_param=True), Zero(1, reuse_fp32_param=True), Zero(1, offload=1.0)]


def experts_trainer():
    """Its float32 weights are their own masters, so a save must first put them in order."""
    return jaxmoe.Trainer(layer, layer_loss, optax.sgd(1), mesh=jaxmoe.make_mesh(1, 4))


def pass_on(folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jaxmoe.start_distributed(heartbeat=60)
    for turn, zero in enumerate(ZEROS):
        trainer = dense_trainer(precision="bf16", zero=zero)
        trainer.save(folder / str(turn + 1), trainer.restore(folder / str(turn)), wait=True)
    trainer = experts_trainer()
    state = trainer.rebalance(trainer.restore(folder / "experts"), stats_of(np.arange(8) ** 2))
    trainer.save(folder / "placed", state, wait=True)


@pytest.mark.slow
def test_a_state_passes_unchanged_through_two_processes(tmp_path):
    trainer = dense_trainer()
    state, _ = trainer.step(trainer.init(0), points())
    trainer.save(tmp_path / "0", state, wait=True)
    experts = experts_trainer()
    experts.save(tmp_path / "experts", experts.init(0), wait=True)
    with two_processes(tmp_path, "torchrun", "-m", __name__, tmp_path) as job:
        assert job.statuses() == [0, 0], job.output(0) + job.output(1)
    last = trainer.restore(tmp_path / str(len(ZEROS)))
    assert_identical(*jax.tree.map(np.array, (last, state)))
    in_order, placed = (jaxmoe.Checkpoints(tmp_path / name) for name in ("experts", "placed"))
    assert_identical(placed.read(), in_order.read())
    assert placed.placement(0) == {"": [1, 3, 5, 7, 6, 4, 2, 0]}


if __name__ == "__main__":
    pass_on(Path(sys.argv[1]))
