import importlib.util
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from jaxmoe.errors import UsageError
from jaxmoe.kernels import choice, choose_grouped

H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"


@pytest.fixture(autouse=True)
def nothing_said_yet():
    choice._say_once.cache_clear()


def compiling_for(kind):
    device = AbstractDevice(device_kind=kind, num_cores=None, platform="cuda")
    return jax.sharding.use_abstract_mesh(AbstractMesh((2,), ("data",), abstract_device=device))


@pytest.mark.parametrize(
    ("kind", "dtype", "kernel", "installed", "chosen", "notice"),
    [
        ("cpu", "bfloat16", "auto", True, "tiles", None),
        (H100, "bfloat16", "auto", True, "tokamax", None),
        ("NVIDIA GH200 480GB", "float16", "auto", True, "tokamax", None),
        (H100, "bfloat16", "portable", True, "batched", None),
        (H100, "bfloat16", "xla", True, "ragged_dot", None),
        (H100, "float32", "auto", True, "batched", "not float32"),
        (A100, "bfloat16", "auto", True, "batched", A100),
        (H100, "bfloat16", "auto", False, "batched", "jaxmoe[cuda12]"),
    ],
)
def test_the_target_and_dtype_choose_and_a_fallback_is_said_once(
    kind, dtype, kernel, installed, chosen, notice, caplog, monkeypatch
):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: installed or None)
    with compiling_for(kind):
        assert [choose_grouped(kernel, dtype) for _ in range(2)] == [chosen] * 2
    assert [notice in message for message in caplog.messages] == ([True] if notice else [])


@pytest.mark.parametrize(
    ("capability", "dtype", "widths", "sinks", "notice"),
    [
        ("9.0", "bfloat16", (256, 256), False, None),
        ("8.0", "float16", (64, 64), False, None),
        ("7.0", "float16", (64, 64), False, "Ampere"),
        ("8.0", "bfloat16", (256, 256), False, "up to 128"),
        ("9.0", "bfloat16", (192, 128), False, "one head size"),
        ("9.0", "float32", (64, 64), False, "not float32"),
        ("9.0", "bfloat16", (64, 64), True, "sinks"),
    ],
)
def test_where_cudnn_applies(capability, dtype, widths, sinks, notice, caplog, monkeypatch):
    device = SimpleNamespace(device_kind="NVIDIA card", compute_capability=capability)
    monkeypatch.setattr(choice, "backend", SimpleNamespace(get_default_device=lambda: device))
    q, v = (jax.ShapeDtypeStruct((1, 8, 2, width), jnp.dtype(dtype)) for width in widths)
    assert choice.cudnn_applies(q, v, False, sinks) == (notice is None)
    assert [notice in message for message in caplog.messages] == ([True] if notice else [])


def test_an_unknown_kernel_is_refused():
    with pytest.raises(UsageError, match="'auto', 'portable' or 'xla'"):
        choose_grouped("triton", "float32")
