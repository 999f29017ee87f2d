"""The chunked delta rule and the short convolution, against one token at a time in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmoe.kernels import gated_delta_rule, short_convolution
from jaxmoe.utils import hlo
from tests.kernels.reference import assert_close, normal, value_and_gradients


def recurrence(q, k, v, log_decay, beta, state, opens):
    q, k = (x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))

    def step(state, token):
        q, k, v, log_decay, beta, opens = token
        state = (
            jnp.where(opens[:, None, None, None], 0, state) * jnp.exp(log_decay)[..., None, None]
        )
        error = v - jnp.einsum("bhk,bhkv->bhv", k, state)
        state += jnp.einsum("bh,bhk,bhv->bhkv", beta, k, error)
        return state, jnp.einsum("bhk,bhkv->bhv", q, state) / np.sqrt(q.shape[-1])

    tokens = [x.swapaxes(0, 1) for x in (q, k, v, log_decay, beta, opens)]
    state, outputs = jax.lax.scan(step, state, tokens)
    return outputs.swapaxes(0, 1), state


@pytest.mark.parametrize(
    ("length", "dtype", "tolerance"),
    [
        (277, jnp.float32, 1e-5),
        pytest.param(
            277, jnp.bfloat16, 2**-8, marks=pytest.mark.slow
        ),  # one rounding of each result
    ],
)
def test_values_and_gradients_are_those_of_the_recurrence(length, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("jaxmoe.kernels.recurrence._SPAN", 2)  # three, the last not full
    rng, heads = np.random.default_rng(0), (2, length, 4)
    q, k, v, d_out = normal(1, *[(2, length, 2, 5)] * 2, *[(*heads, 3)] * 2, dtype=dtype)
    k[0, 130:200] = k[0, 0]  # a repeated token, on which a series for the inverse would overflow
    state, d_state = normal(2, *[(2, 4, 5, 3)] * 2)
    # From heads that never forget to one that keeps nothing, and a few extreme tokens in each.
    log_decay = -rng.random(heads, np.float32) * np.float32([1e-4, 0.1, 3, 300])
    log_decay[:, 7::40], log_decay[:, 100::90] = -900, -np.inf
    beta = rng.random(heads, np.float32) ** 0.2
    opens = np.zeros(heads[:2], bool)
    opens[1] = np.isin(np.arange(length), [1, 30, 64, 65, 128, 276])

    def chunked(*inputs):
        return gated_delta_rule(*inputs[:5], state=inputs[5], segments=opens.cumsum(1))

    inputs = (d_out, d_state), q, k, v, log_decay, beta, state
    found = value_and_gradients(chunked, *inputs)
    with jax.enable_x64():
        exact = jax.tree.map(lambda x: x.astype(np.float64), inputs)
        expected = jax.device_get(value_and_gradients(lambda *x: recurrence(*x, opens), *exact))
    assert [x.dtype for x in found[0]] == [dtype, jnp.float32]
    assert_close(found, expected, tolerance)
    for head in range(3):  # each by its own size, as a strong decay has a small gradient
        assert_close(found[4][..., head], expected[4][..., head], tolerance)


def compiled_gradients(length):
    keys, values = (jax.ShapeDtypeStruct((1, length, n, 128), jnp.float32) for n in (1, 2))
    gates = jax.ShapeDtypeStruct((1, length, 2), jnp.float32)
    gradients = jax.grad(lambda inputs: jnp.square(gated_delta_rule(*inputs)[0]).sum())
    return jax.jit(gradients).lower((keys, keys, values, gates, gates)).compile()


def matmul_flops(program, name):
    """Count matmul FLOPs. XLA's own count takes each loop only once."""
    flops = 0
    for op in program.computations[name]:
        flops += (op.trips or 1) * sum(matmul_flops(program, callee) for callee in op.callees)
        if op.opcode == "dot":
            axes = [int(n) for n in op.attribute("lhs_contracting_dims").split(",")]
            flops += 2 * op.arrays[0].size * np.take(op.operands[0].arrays[0].shape, axes).prod()
    return flops


@pytest.mark.slow
def test_work_is_linear_in_length_and_the_backward_pass_keeps_little():
    short, long = compiled_gradients(4096), compiled_gradients(32768)
    few, many = (matmul_flops(p, p.entry) for p in (hlo.parse(c.as_text()) for c in (short, long)))
    assert many == 8 * few > 0
    assert "lapack" not in long.as_text()  # whose batched calls can deadlock
    # One state for each chunk would alone be as large as the inputs.
    small, large = short.memory_analysis(), long.memory_analysis()
    growth = large.temp_size_in_bytes - small.temp_size_in_bytes
    assert growth < large.argument_size_in_bytes - small.argument_size_in_bytes


def test_the_convolution_sees_only_its_document_and_continues_from_its_history():
    x, taps = normal(3, (2, 9, 2, 3), (4, 2, 3))
    segments = np.array([[0, 0, 0, 0, 0, 0, 0, 0, 0], [5, 2, 2, 2, 3, 3, 3, 3, 4]])
    sums = np.zeros(x.shape)
    for row, token, back in np.ndindex(2, 9, 4):
        if back <= token and segments[row, token - back] == segments[row, token]:
            sums[row, token] += x[row, token - back] * taps[3 - back]

    @jax.jit
    def in_two_calls(x, taps):
        first, history = short_convolution(x[:, :5], taps, segments=segments[:, :5])
        second, _ = short_convolution(x[:, 5:], taps, segments=segments[:, 5:], history=history)
        return jnp.concatenate([first, second], axis=1)

    assert_close(in_two_calls(x, taps), sums / (1 + np.exp(-sums)))
