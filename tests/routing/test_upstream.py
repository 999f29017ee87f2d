"""Outputs recorded from ColossalAI and Megatron-LM; upstream.json names the versions."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxmoe.routing import Capacity, Sinkhorn, TopK, update_bias

UPSTREAM = json.loads(Path(__file__).with_name("upstream.json").read_text())


def make_router(k, sinkhorn=False, capacity_factor=None, min_capacity=0, **options):
    if sinkhorn:
        return Sinkhorn(k)
    if capacity_factor:
        rule, drop = options.pop("capacity_rule"), options.pop("drop")
        options["capacity"] = Capacity(capacity_factor, min_capacity, rule, drop)
    return TopK(k, **options)


@pytest.mark.parametrize("case", UPSTREAM["routing"], ids=lambda case: case["name"])
def test_routing(case):
    router = make_router(**case["options"])
    logits = np.float32(case["logits"])
    routing = jax.jit(router)(logits, np.float32(case["bias"]) if "bias" in case else None)

    gates = np.zeros_like(logits)
    np.put_along_axis(gates, np.asarray(routing.experts), np.asarray(routing.weights), axis=1)
    np.testing.assert_allclose(gates, case["gates"], rtol=2e-6, atol=0)
    np.testing.assert_array_equal(routing.kept, np.asarray(routing.weights) != 0)
    for name in ("balance_loss", "z_loss"):
        if name in case:
            np.testing.assert_allclose(getattr(routing, name), case[name], rtol=2e-6)
    if "capacity" in case:
        assert router.capacity.size(len(logits), router.k, logits.shape[1]) == case["capacity"]


@pytest.mark.parametrize("case", UPSTREAM["bias_update"])
def test_bias_update(case):
    new = jax.jit(update_bias)(np.float32(case["bias"]), np.int32(case["counts"]), case["rate"])
    np.testing.assert_allclose(new, case["new_bias"], atol=1e-7)
