"""A user's program on two processes: it restores, trains, saves, and reports what it saw."""

import json
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import optax

import jaxmoe


class Rows:
    """A batch that notes which of its rows are read."""

    def __init__(self):
        self.data = np.random.default_rng(0).normal(size=(8, 4, 6)).astype(np.float32)
        self.shape, self.dtype, self.read = self.data.shape, self.data.dtype, set()

    def __getitem__(self, rows):
        self.read.update(range(8)[rows])
        return self.data[rows]


class Layers(jaxmoe.Stack):
    splits_sequences = True


def make_trainer(mesh, zero):
    def layer(rngs):
        return jaxmoe.MoE(6, 7, 4, router=jaxmoe.Sinkhorn(2), activation="gelu", rngs=rngs)

    def model(rngs):
        return Layers(layer, 2, rngs=rngs)

    def loss_fn(layers, x):
        x = jaxmoe.split_sequence(x)
        return ((layers(x)[0] - x) ** 2).mean()

    sgd = optax.sgd(1.0, momentum=0.9)
    return jaxmoe.Trainer(model, loss_fn, sgd, mesh=mesh, zero=zero, microbatches=2)


def main(folder):
    jax.config.update("jax_num_cpu_devices", 2)
    launcher = jaxmoe.start_distributed(heartbeat=10)
    # Each process is a stage.
    trainer, batch = make_trainer(jaxmoe.make_mesh(2, 2, pipeline=2), zero=3), Rows()
    with warnings.catch_warnings(record=True) as heard:
        state = trainer.restore(folder / "checkpoints")
    first = int(state.step)
    state, _ = trainer.step(state, batch)
    trainer.save(folder / "checkpoints", state)
    # Both processes hold a part of every row, and half of the experts.
    trainer, shared = make_trainer(jaxmoe.make_mesh(1, 4, context=4), zero=3), Rows()
    state, metrics = trainer.step(trainer.restore(folder / "checkpoints"), shared)
    report = {
        "launcher": launcher,
        "restored": first,
        "warned": any("damaged" in str(warning.message) for warning in heard),
        "rows": sorted(batch.read),
        "shared rows": sorted(shared.read),
        "loss": float(metrics["loss"]),
    }
    (folder / f"{jax.process_index()}.json").write_text(json.dumps(report))
    trainer.save(folder / "checkpoints", state, wait=True)
    if jax.process_index() == 0:
        raise RuntimeError("A bug on one process.")
    trainer.step(state, batch)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
