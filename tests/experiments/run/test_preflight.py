"""The check before a run's first step, with the GPU kernels interpreted."""

import dataclasses

import jax
import pytest

from jaxmoe import RunError, TransformerConfig
from jaxmoe.experiments.run.preflight import check_kernels
from jaxmoe.kernels.triton import attention, experts
from jaxmoe.models import Latent

MODEL = TransformerConfig(d_model=32, num_heads=2, num_kv_heads=1, d_hidden=24, kernel="triton")
DEVICE = jax.devices()[1]


def test_portable_kernels_need_no_check():
    assert check_kernels(dataclasses.replace(MODEL, kernel="auto"), "fp32", DEVICE) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("bf16", {"sinks": True, "window": 64, "mlp_bias": True, "activation": "relu"}),
        ("fp16", {"latent": Latent(8, 4, 8), "num_kv_heads": None}),
    ],
)
def test_right_kernels_are_named(precision, options):
    said = check_kernels(dataclasses.replace(MODEL, **options), precision, DEVICE)
    assert "triton for the attention" in said and "triton for the experts" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name", "part"),
    [(attention, "flash_attention", "attention"), (experts, "fused_experts", "experts")],
)
def test_a_kernel_with_a_wrong_gradient_stops_the_run(module, name, part, monkeypatch):
    right = getattr(module, name)

    def wrong(*args, **options):
        y = right(*args, **options)
        return y + 0.05 * (y - jax.lax.stop_gradient(y))

    monkeypatch.setattr(module, name, wrong)
    with pytest.raises(RunError, match=rf"for the {part} differs .* 0\.05 .*kernel=portable"):
        check_kernels(MODEL, "fp32", DEVICE)
