"""LoRA, generation, linear attention and Muon on the card, each against a simple reference."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxmoe
from benchmarks.gpu_check.findings import Report
from benchmarks.gpu_check.programs import (
    KERNEL_TOLERANCE,
    MODEL_TOLERANCE,
    check_fast_kernels,
    largest_error,
)
from benchmarks.gpu_check.random_base import with_adapters
from benchmarks.gpu_check.sizes import Sizes
from jaxmoe.kernels import gated_delta_rule
from jaxmoe.models import DeltaNet

_NEW_TOKENS = 24


def lora(report: Report) -> None:
    """Take a LoRA step on the fused kernels, and compare its gradients with the portable ones."""
    sizes = report.session.sizes
    text = np.random.default_rng(0).integers(256, size=(2, min(sizes.length, 512) + 1))
    segments = np.broadcast_to(3 * np.arange(text.shape[1] - 1) // text.shape[1], text[:, 1:].shape)
    batch = {"tokens": text[:, :-1], "labels": text[:, 1:], "segments": segments}

    def gradients(kernel: str) -> Any:
        # Every token takes every expert, so rounding cannot change the routing.
        config = _config(sizes, num_experts=4, router=jaxmoe.TopK(4), kernel=kernel)

        def model(rngs: nnx.Rngs) -> jaxmoe.Transformer:
            return with_adapters(jaxmoe.Transformer(config, rngs=rngs), rngs)

        optimizer = optax.sgd(0.1, momentum=0.0)  # this momentum is the last gradient
        options: dict[str, Any] = {"mesh": jaxmoe.make_mesh(), "precision": "bf16"}
        trainer = jaxmoe.Trainer(model, jaxmoe.lm_loss, optimizer, **options)
        if kernel != "portable":
            check_fast_kernels(report, "the step", trainer.lower(batch), jnp.bfloat16)
        state, _ = trainer.step(trainer.init(0), batch)
        return jax.tree.map(np.array, trainer.to_logical(state)["optimizer"])

    fused = "triton" if report.session.rehearsal else "auto"  # a CPU must be asked to interpret
    found, expected = gradients(fused), gradients("portable")
    report.check("every adapter has a gradient", all(x.any() for x in jax.tree.leaves(found)))
    report.within("the adapters' gradients", largest_error(found, expected), MODEL_TOLERANCE)


def generation(report: Report) -> None:
    """Generate through the cache, in a layer with a window and one without."""
    _check_generation(report, _config(report.session.sizes, window=(8, None)))


def linear_attention(report: Report) -> None:
    """Check the chunked delta rule against its recurrence, and generate with such a layer."""
    sizes, rng = report.session.sizes, np.random.default_rng(0)
    rows, length, width = 2, min(5 * sizes.length // 2, 1200), sizes.head_dim
    shapes = [(rows, length, heads, width) for heads in (2, 2, 4, 4)]
    q, k, v, cotangent = (rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes)
    decay, beta = rng.random((2, rows, length, 4), np.float32)
    segments = (rng.random((rows, length)) < 3 / length).cumsum(1)

    def chunked(*inputs: jax.Array) -> jax.Array:
        return gated_delta_rule(*inputs, segments=jnp.asarray(segments))[0]

    @partial(jax.jit, static_argnums=0)
    def both_passes(rule: Any, inputs: tuple) -> tuple:
        value, pull = jax.vjp(lambda *x: rule(*x).astype(jnp.bfloat16), *inputs)
        return value, pull(cotangent)

    inputs = q, k, v, -0.1 * decay, beta
    found = both_passes(chunked, inputs)
    with jax.default_matmul_precision("highest"):
        expected = both_passes(partial(_recurrence, segments), inputs)
    error = largest_error(found, expected)
    report.within("the delta rule, value and gradients", error, KERNEL_TOLERANCE)

    delta_net = DeltaNet(key_heads=2, value_heads=4, key_dim=width, value_dim=width)
    options = {"num_layers": 1, "num_experts": 0, "linear_attention": True, "delta_net": delta_net}
    _check_generation(report, _config(sizes, **options))


def muon(report: Report) -> None:
    """Compare Muon's update of each expert's matrices with Newton-Schulz in float64."""
    sizes, rng = report.session.sizes, np.random.default_rng(0)
    widths = sizes.d_model // 2, sizes.d_hidden
    experts = nnx.eval_shape(lambda: jaxmoe.FeedForward(*widths, 3, rngs=nnx.Rngs(0)))
    grads = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), nnx.state(experts))
    optimizer = jaxmoe.muon(1.0, weight_decay=0)
    updates = jax.jit(lambda grads: optimizer.update(grads, optimizer.init(grads), grads)[0])(grads)
    expected = jax.tree.map(lambda x: -np.stack([_newton_schulz(matrix) for matrix in x]), grads)
    # Its products are TF32 on a card, and bf16 in PyTorch.
    report.within("the experts' updates", largest_error(updates, expected), KERNEL_TOLERANCE)


def _config(sizes: Sizes, **options: Any) -> jaxmoe.TransformerConfig:
    """Describe a small model with the full-size model's head size."""
    widths = {"d_model": min(sizes.d_model, 512), "d_hidden": min(sizes.d_hidden, 256)}
    heads = {"num_heads": 4, "num_kv_heads": 2, "head_dim": sizes.head_dim}
    fields: dict[str, Any] = widths | heads | options
    return jaxmoe.TransformerConfig(**fields)


def _check_generation(report: Report, config: jaxmoe.TransformerConfig) -> None:
    """Score greedy tokens with a whole forward pass. Rounding may only choose among near ties."""

    @jax.jit
    def build() -> jaxmoe.Transformer:
        model = jaxmoe.Transformer(config, rngs=nnx.Rngs(0))
        weights = nnx.state(model, nnx.All(nnx.Param, nnx.Not(jaxmoe.Fp32Param)))
        nnx.update(model, jax.tree.map(lambda x: x.astype(jnp.bfloat16), weights))
        return model

    model, prompts = build(), np.random.default_rng(0).integers(256, size=(3, 20))
    real = np.arange(20) >= np.array([[0], [7], [19]])  # padded on the left
    new = jaxmoe.generate(model, prompts, mask=real, max_new_tokens=_NEW_TOKENS)

    tokens, real = np.hstack([prompts, new]), np.hstack([real, np.ones(new.shape, bool)])
    positions = np.maximum(real.cumsum(1) - 1, 0)
    forward = jax.jit(lambda model, *inputs: model(*inputs[:2], positions=inputs[2])[0])
    logits = np.asarray(forward(model, tokens, real, positions))[:, -_NEW_TOKENS - 1 : -1]
    chosen = np.take_along_axis(logits, new[..., None], -1)[..., 0]
    # A random token falls short by nearly 3 deviations, and one that sees padding by about 0.1.
    shortfall = float(((logits.max(-1) - chosen) / logits.std(-1)).mean())
    measure = "Mean shortfall from the largest logit, in deviations,"
    report.within("greedy tokens are the likeliest", shortfall, 0.02, measure)


def _recurrence(segments: np.ndarray, *inputs: jax.Array) -> jax.Array:
    """Run the gated delta rule one token at a time, in float32."""
    q, k, v, log_decay, beta = (x.astype(jnp.float32).swapaxes(0, 1) for x in inputs)
    q, k = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    continues = (segments == np.roll(segments, 1, axis=1)).T[..., None]

    def step(state: jax.Array, token: tuple) -> tuple[jax.Array, jax.Array]:
        q, k, v, decay, beta = token
        state *= decay[..., None, None]
        miss = v - jnp.einsum("bhk,bhkv->bhv", k, state)
        state += jnp.einsum("bh,bhk,bhv->bhkv", beta, k, miss)
        return state, jnp.einsum("bhk,bhkv->bhv", q, state) / q.shape[-1] ** 0.5

    empty = jnp.zeros((*k.shape[1:], v.shape[-1]))
    tokens = q, k, v, jnp.exp(log_decay) * continues, beta
    return jax.lax.scan(jax.checkpoint(step), empty, tokens)[1].swapaxes(0, 1)


def _newton_schulz(gradient: np.ndarray) -> np.ndarray:
    """Orthogonalise an `[inputs, outputs]` matrix, and scale it, as `torch.optim.Muon` does."""
    inputs, outputs = gradient.shape
    x = gradient.astype(np.float64) / np.linalg.norm(gradient)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x * max(1, outputs / inputs) ** 0.5
