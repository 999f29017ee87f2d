"""Each form of attention over a cache, against a softmax over the filled slots alone."""

import jax
import numpy as np
import pytest

from jaxmoe.kernels import cached_attention
from jaxmoe.kernels.online_softmax import CachedOperands

FILLED = np.array([0, 1, 129, 150], np.int32)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("form", ["blocks", "all slots", "triton"])
def test_only_filled_slots_count(form, latent, monkeypatch):
    monkeypatch.setattr(cached_attention, "on_cpu", lambda: form != "all slots")
    rng, group = np.random.default_rng(0), 18 if latent else 3
    q, latent_q = (rng.standard_normal((4, 2, group, n), np.float32) for n in (5, 7))
    keys, values = (rng.standard_normal((2, 4, 2, 150, n), np.float32) for n in (5, 7))
    sinks = None if latent else rng.standard_normal(2 * group, np.float32)
    operands = CachedOperands(q, latent_q if latent else None, keys, values, np.int32(1), FILLED)
    kernel = "triton" if form == "triton" else "portable"
    found = jax.jit(lambda x: cached_attention.cached_attention(x, 0.3, sinks, kernel))(operands)
    assert not found[0].any()
    for row in (1, 2, 3):
        k, v = keys[1, row, :, : FILLED[row]], values[1, row, :, : FILLED[row]]
        scores = q[row] @ k.swapaxes(1, 2) + latent * latent_q[row] @ v.swapaxes(1, 2)
        weights = np.exp(0.3 * scores)
        total = weights.sum(-1) + (0 if latent else np.exp(sinks).reshape(2, group))
        np.testing.assert_allclose(found[row], weights @ v / total[..., None], atol=1e-5)
