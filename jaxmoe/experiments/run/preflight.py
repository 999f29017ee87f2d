"""Before a run's first step: its fast kernels against the portable ones, on a small input."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmoe.errors import RunError
from jaxmoe.kernels import attention, choose_attention, choose_grouped
from jaxmoe.layers import MoE
from jaxmoe.mesh import make_mesh
from jaxmoe.models import TransformerConfig
from jaxmoe.routing import TopK
from jaxmoe.training.precision import cast_floats
from jaxmoe.utils.dtypes import DTYPES

# Of a tensor's largest value: a few roundings, which in fp32 are TF32's.
TOLERANCE = {"fp32": 2**-7, "bf16": 2**-5, "fp16": 2**-7}
_PORTABLE = ("tiles", "batched", "ragged_dot", "portable")
_LENGTH = 384  # several blocks
_FIX = "Train with --set kernel=portable, and report what `make gpu-check` prints."


def check_kernels(model: TransformerConfig, precision: str, device: jax.Device) -> str | None:
    """Which fast kernels `model` uses on `device`, if any. One that is wrong there is an error."""
    dtype, found = DTYPES[precision], []
    with jax.set_mesh(make_mesh(devices=[device])):
        q, k, v = _heads(model, dtype)
        chosen = choose_attention(model.kernel, q, v, segments=True, sinks=model.sinks)
        cases = {"attention": (chosen, partial(_attention, model, (q, k, v)))}
        if any(layer.num_experts for layer in model.layers):
            cases["experts"] = choose_grouped(model.kernel, dtype), partial(_experts, model, dtype)
        for part, (name, run) in cases.items():
            if name not in _PORTABLE:
                error = _error(f"The {name} kernel for the {part}", run, model.kernel, precision)
                found.append(f"{name} for the {part}, within {error:.0e} of the portable form")
    return f"Kernels: {'; '.join(found)}." if found else None


def _error(subject: str, run: Callable[[str], Any], kernel: str, precision: str) -> float:
    expected = jax.device_get(run("portable"))
    try:
        results = jax.device_get(run(kernel))
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"{subject} does not run on this device: {cause} {_FIX}") from error
    leaves = (jax.tree.leaves(cast_floats(tree, np.float32)) for tree in (results, expected))
    worst = np.max([abs(a - b).max() / abs(b).max() for a, b in zip(*leaves, strict=True)])
    if not worst <= TOLERANCE[precision]:
        raise RunError(
            f"{subject} differs from the portable form by {worst:.2g} of its largest value, where "
            f"{precision} explains {TOLERANCE[precision]:.2g}. {_FIX}"
        )
    return float(worst)


def _experts(model: TransformerConfig, dtype: Any, kernel: str) -> Any:
    # Narrower than the model, with the same remainders after whole blocks.
    width, hidden = (min(size, 512 + size % 256) for size in (model.d_model, model.d_hidden))
    # At ReLU's kink, a rounding would change a whole gradient.
    activation = "gelu" if model.activation == "relu" else model.activation
    options: dict[str, Any] = {"activation": activation, "bias": model.mlp_bias, "kernel": kernel}
    graph, shapes = nnx.split(
        nnx.eval_shape(lambda: MoE(width, hidden, 4, router=TopK(2), **options, rngs=nnx.Rngs(0)))
    )
    seeds = itertools.count()
    weights = jax.tree.map(lambda w: _normal(w.shape, dtype, width**-0.5, next(seeds)), shapes)
    routes = np.random.default_rng(0).choice([0, 0, 0, 1, 3], (_LENGTH, 2))  # uneven; one is idle

    def layer(weights: nnx.State, x: jax.Array) -> jax.Array:
        return nnx.merge(graph, weights)(x, routes=jnp.asarray(routes))[0]

    return _value_and_gradients(layer, weights, _normal((_LENGTH, width), dtype))


def _heads(model: TransformerConfig, dtype: Any) -> list[Any]:
    shared, size = min(model.kv_heads, 2), model.head_size
    heads = shared * model.num_heads // model.kv_heads
    shapes = (heads, size), (shared, size), (shared, model.latent.v_dim if model.latent else size)
    return [_normal((1, _LENGTH, *shape), dtype, seed=n) for n, shape in enumerate(shapes)]


def _attention(model: TransformerConfig, qkv: tuple, kernel: str) -> Any:
    segments = np.digitize(np.arange(_LENGTH), [5, 300])[None]
    window = next((min(layer.window, 200) for layer in model.layers if layer.window), None)
    options: dict[str, Any] = {"scale": model.head_size**-0.5, "window": window, "kernel": kernel}

    def attend(qkv: tuple, sinks: jax.Array | None) -> jax.Array:
        return attention(*qkv, segments=jnp.asarray(segments), sinks=sinks, **options)

    sinks = _normal(qkv[0].shape[2:3], np.float32) if model.sinks else None
    return _value_and_gradients(attend, qkv, sinks)


def _value_and_gradients(function: Callable[..., jax.Array], *inputs: Any) -> Any:
    def run(*inputs: Any) -> Any:
        value, pull = jax.vjp(function, *inputs)
        return value, pull(_normal(value.shape, value.dtype, seed=9))

    return jax.jit(run)(*inputs)


def _normal(shape: tuple[int, ...], dtype: Any, scale: float = 1, seed: int = 0) -> np.ndarray:
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)
