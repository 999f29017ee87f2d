"""The GPU kernels one by one: compiled for H100, or interpreted on the CPU."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmoe.dispatch import RaggedAllToAll
from jaxmoe.experiments.collectives import collectives
from jaxmoe.kernels import attention, batched, choice, grouped_matmul, mosaic
from jaxmoe.layers import MoE
from tests.h100.topology import h100_devices, h100_mesh
from tests.kernels import reference

pytestmark = pytest.mark.h100
SPLIT = P(("data", "expert"))


def lower_gradients(function, dtype, *shapes):
    """Of `function` on each of 2x2 devices' own arrays."""
    mesh = h100_mesh(2, 2)
    sharded = jax.shard_map(function, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT)
    placed = NamedSharding(mesh, SPLIT)
    inputs = [jax.ShapeDtypeStruct((4 * n, *rest), dtype, sharding=placed) for n, *rest in shapes]
    return jax.jit(jax.value_and_grad(lambda x: jnp.square(sharded(*x)).sum())).lower(inputs)


@pytest.mark.parametrize(
    ("dtype", "kernel", "calls"),
    [("float16", "auto", 3), ("bfloat16", "portable", 0), ("float32", "auto", 0)],
)
def test_sizes_that_fit_no_tile_compile_with_work_that_follows_the_rows(dtype, kernel, calls):
    rows, groups, inner, outer = 16001, 16, 200, 1000

    def matmul(x, weights):
        return grouped_matmul(x, weights, x[:groups, 0].astype(int), kernel=kernel)

    compiled = lower_gradients(matmul, dtype, (rows, inner), (groups, inner, outer)).compile()
    text = compiled.as_text()
    assert text.count('custom_call_target="mosaic_gpu') == calls
    # A loop of unknown length would make the GPU wait for the host.
    assert text.count(" while(") == text.count("known_trip_count")
    dense = groups * rows * outer * jnp.dtype(dtype).itemsize
    assert compiled.memory_analysis().temp_size_in_bytes < dense / 2


def test_tokamax_s_numbers_in_interpret_mode(monkeypatch):
    kind = h100_devices(1)[0].device_kind
    params = pytest.importorskip("jax._src.pallas.mosaic_gpu.interpret.params")
    # The interpreter lacks this hint about registers, which leaves the values as they are.
    hints = pytest.importorskip("jax._src.pallas.mosaic_gpu.core")
    mlir.register_lowering(hints.layout_cast_p, lambda _, x, **__: [x], platform="cpu")
    if jax.__version_info__ < (0, 12):  # its interpreter cannot run the weight gradient's kernel
        monkeypatch.setattr(mosaic, "rows_by_rows", batched.rows_by_rows)
    for module in (choice, mosaic):
        monkeypatch.setattr(module, "device_kind", lambda: kind)
    shapes = (100, 130), (3, 130, 20), (100, 20)
    rows, weights, cotangent = reference.normal(0, *shapes, dtype=jnp.bfloat16)
    sizes = np.array([70, 0, 21])
    expected = reference.grouped_matmul(rows, weights, sizes, cotangent)
    rows[91:] = cotangent[91:] = np.nan
    with params.force_gpu_interpret_mode():
        ours = reference.value_and_gradients(
            lambda *x: grouped_matmul(*x, sizes), cotangent, rows, weights
        )
    reference.assert_close(ours, expected, 2**-8)


@pytest.mark.parametrize("packed", [False, True])
def test_cudnn_attention_lowers_inside_a_checked_shard_map(packed, monkeypatch):
    """Lowered only: cuDNN builds its graphs on a real device."""
    fused = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    for name in ("check_compute_capability", "is_cuda_compute_capability_equal"):
        monkeypatch.setattr(fused, name, lambda capability: capability in ("8.0", "9.0"))
    module = importlib.import_module("jaxmoe.kernels.attention")
    monkeypatch.setattr(module, "cudnn_applies", lambda *_: True)

    def attend(q, k, v):
        segments = q[..., 0, 0].astype(int) if packed else None
        return attention(q, k, v, scale=0.1, segments=segments, window=100)

    shapes = (2, 256, 8, 64), (2, 256, 2, 64), (2, 256, 2, 64)
    lowered = lower_gradients(attend, "bfloat16", *shapes)
    text = lowered.as_text()
    assert "dot_general" not in text
    assert "__cudnn$fmha" in text and "SoftmaxBackward" in text


def test_the_ragged_transport_compiles_over_the_expert_groups():
    mesh = h100_mesh(2, 4)
    moe = nnx.eval_shape(lambda: MoE(128, 128, 8, dispatch=RaggedAllToAll(), rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((8, 256, 128), "float32", sharding=NamedSharding(mesh, SPLIT))
    with jax.set_mesh(mesh):
        gradients = jax.jit(jax.grad(lambda moe, x: moe(x)[0].sum(), 1))
        found = collectives(gradients.lower(moe, x).compile())
    ragged = [c for c in found if c.kind == "ragged-all-to-all"]
    assert ragged and {c.groups for c in ragged} == {((0, 1, 2, 3), (4, 5, 6, 7))}
