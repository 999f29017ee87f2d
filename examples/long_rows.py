"""Context parallelism in a model of your own: 2 rows on 8 devices, with 4 devices to a row."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxmoe

VOCAB, WIDTH, HEADS = 32, 32, 4


class Model(nnx.Module):
    splits_sequences = True

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), rngs=rngs)
        self.conv = nnx.Conv(WIDTH, WIDTH, 3, padding="CAUSAL", rngs=rngs)
        self.dropout = jaxmoe.Dropout(0.1, rngs=rngs)
        router = jaxmoe.TopK(2, balance="sequence")
        self.moe = jaxmoe.MoE(WIDTH, 64, num_experts=4, router=router, rngs=rngs)

    def __call__(self, tokens):
        """From whole rows of tokens to the logits of this device's part."""
        x = self.embed(jaxmoe.split_sequence(tokens))
        x += jaxmoe.attention(*jnp.unstack(self.qkv(x), axis=2)).reshape(x.shape)
        # Whatever else mixes positions needs whole rows.
        x += jaxmoe.split_sequence(self.conv(jaxmoe.join_sequence(x)))
        y, stats = self.moe(self.dropout(x))
        return self.embed.attend(x + y), stats


def loss_fn(model, rows):
    logits, stats = model(rows[:, :-1])
    labels = jaxmoe.split_sequence(rows[:, 1:])  # shift first, so no target is lost at a border
    nll = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jaxmoe.Loss(nll.mean() + 0.01 * stats.balance_loss, weight=nll.size, stats=stats)


def counting(rng):
    """Two rows that count upwards, each from a start of its own."""
    return (rng.integers(VOCAB, size=(2, 1)) + np.arange(257)) % VOCAB


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)  # without GPUs, simulate 8 devices
    mesh = jaxmoe.make_mesh(data=2, expert=4, context=4)
    trainer = jaxmoe.Trainer(Model, loss_fn, optax.adamw(1e-2), mesh=mesh, zero=3)
    state, rng = trainer.init(seed=0), np.random.default_rng(0)
    for step in range(1, 31):
        state, metrics = trainer.step(state, counting(rng))
        if step % 10 == 0:
            print(f"step {step}  loss {metrics['loss']:.3f}")
