"""`make roofline`: the reference job meets its targets, and FLOPs and bytes are counted right."""

import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.roofline.__main__ import main
from benchmarks.roofline.job import ReferenceJob
from benchmarks.roofline.work import Data, work
from jaxmoe.experiments.plan.floor import least_bytes
from jaxmoe.kernels import attention, grouped_matmul
from jaxmoe.utils import hlo
from tests.h100.topology import h100_devices, h100_mesh

pytestmark = pytest.mark.h100


def account_of(variant, folder):
    h100_devices(8)
    main([variant], out=folder)
    assert "ENTRY" in (folder / f"{variant}.hlo").read_text()
    found = json.loads((folder / f"{variant}.json").read_text())
    assert found["square_masks"] == found["transposed_rows"] == 0
    return found


@pytest.mark.parametrize("variant", ["4k", pytest.param("32k", marks=pytest.mark.full)])
def test_the_reference_job_meets_its_targets(variant, tmp_path):
    found = account_of(variant, tmp_path)
    # Of this, 0.01 is the routers' split products, and up to 0.02 the recomputed starts of rows.
    assert 1 < found["flops_ratio"] <= 1.27
    assert found["hbm_bytes_per_token_layer"] <= 0.8e6
    assert found["exchange_hidden"] >= 0.5
    assert found["mfu_bound"] >= 0.48
    assert found["tokens_per_second_modelled"] >= 12_500
    assert found["peak_bytes"] <= 73e9
    assert found["real_skew"]["flops_ratio"] > found["flops_ratio"]


def test_lora_on_one_h100_meets_its_targets(tmp_path):
    found, job = account_of("lora", tmp_path), ReferenceJob.of("lora")
    assert found["hbm_bytes_per_token_layer"] <= 1.3e6
    assert "real_skew" not in found
    # `jaxmoe train` checks both figures before it starts.
    assert 61e9 < least_bytes(job.config, job.model, 1, 1) <= found["peak_bytes"] <= 73e9


def total_work(function, *shapes, data=None):
    mesh = h100_mesh(1, 1)
    inputs = [
        jax.ShapeDtypeStruct(s, jnp.bfloat16, sharding=NamedSharding(mesh, P())) for s in shapes
    ]
    with jax.set_mesh(mesh):
        program = hlo.parse(jax.jit(function).lower(*inputs).compile().as_text())
    kernels = [
        op for op in program.computations[program.entry] if op.opcode in ("fusion", "custom-call")
    ]
    done = [work(op, program, data) for op in kernels]
    return sum(w.flops for w in done), sum(w.bytes for w in done), sum(w.useful_flops for w in done)


def test_the_account_agrees_with_arithmetic():
    assert total_work(jnp.add, (512, 64), (512, 64)) == (0, 3 * 512 * 64 * 2, 0)
    assert total_work(jnp.matmul, (512, 256), (256, 1024))[0] == 2 * 512 * 256 * 1024

    def grouped(rows, weights):
        return grouped_matmul(rows, weights, rows[:4, 0].astype(int))

    flops, *_ = total_work(grouped, (8192, 256), (4, 256, 512), data=Data(5000, 0))
    assert flops == 2 * (5000 + 4 * 64) * 256 * 512

    def attend(x):
        return attention(x, x, x, scale=1.0, segments=x[..., 0, 0].astype(int))

    # Four documents, each of two blocks: three of its four pairs of blocks are visited.
    flops, _, useful = total_work(attend, (1, 1024, 2, 64), data=Data(0, 256))
    assert flops == 2 * 4 * 3 * 128 * 128 * 4 * 64
    assert useful == pytest.approx(2 * 4 * (256 * 257 / 2) * 4 * 64)
