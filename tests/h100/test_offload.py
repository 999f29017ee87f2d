"""Programs that stream an offloaded base, compiled for H100s without a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmoe
from jaxmoe.layers.host_arrays import with_block
from jaxmoe.utils import hlo
from jaxmoe.workarounds.host_memory import in_host_memory
from tests.h100.topology import h100_devices

pytestmark = pytest.mark.h100

WIDTH, MATRICES = 1024, 4
BLOCK = 2 * MATRICES * WIDTH**2  # in bytes


class Block(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List(
            nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs) for _ in range(MATRICES)
        )

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x, None


@functools.cache
def step(depth, devices=1, pipeline=1, zero=0):
    def build(rngs):
        return jaxmoe.add_lora(jaxmoe.Stack(Block, depth, rngs=rngs), 1, offload=True, rngs=rngs)

    def loss(model, x):
        return jnp.square(model(x)[0]).mean()

    mesh = jaxmoe.make_mesh(devices, pipeline=pipeline, devices=h100_devices(devices))
    options = {"mesh": mesh, "zero": zero, "precision": "bf16", "microbatches": 2}
    rows = jax.ShapeDtypeStruct((16 * devices, WIDTH), jnp.float32)
    return jaxmoe.Trainer(build, loss, optax.sgd(0.1), **options).compile(rows)


def is_fetch(op):
    return op.on_host and op.opcode.endswith("-start")


def assert_only_fetches(compiled, largest):
    """Check that nothing computes on host memory, and that no copy exceeds `largest` bytes."""
    text = compiled.as_text()
    program = hlo.parse(text)
    assert "_xla_compute_type" not in text
    assert compiled.memory_analysis().host_temp_size_in_bytes == 0
    passing = {"tuple", "get-tuple-element", "while", "conditional", "call", "opt-barrier"}
    for op in (op for ops in program.computations.values() for op in ops):
        if op.opcode == "dynamic-slice" and op.operands[0].on_host:
            assert op.bytes <= largest
        elif any(x.on_host for x in op.operands) and not op.opcode.endswith(("-start", "-done")):
            assert op.opcode in passing or (op.opcode == "fusion" and op.bytes <= largest), op.name


def test_the_device_holds_two_blocks_whatever_the_depth():
    memory = step(24).memory_analysis()
    assert memory.host_argument_size_in_bytes == 24 * BLOCK
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 2.7 * BLOCK
    assert_only_fetches(step(24), BLOCK // MATRICES)


def test_both_loops_fetch_the_next_block_while_all_their_products_run():
    program = hlo.parse(step(24).as_text())
    computations = program.computations
    loops = [op for ops in computations.values() for op in ops if op.trips == 24]
    assert len(loops) == 2
    for ops in (computations[loop.attribute("body")] for loop in loops):
        starts = [n for n, op in enumerate(ops) if is_fetch(op)]
        ends = [
            n for n, op in enumerate(ops) if op.opcode.endswith("-done") and op.operands[0].on_host
        ]
        products = [
            n
            for n, op in enumerate(ops)
            if re.search("gemm|cublas", op.name + op.attribute("custom_call_target"))
        ]
        assert len(starts) == len(ends) == MATRICES
        assert max(starts) < min(products)
        assert sum(n > min(ends) for n in products) <= len(products) // 4


def test_the_compiler_does_not_take_the_loop_s_counter_for_the_block_s_index():
    ops = [op for ops in hlo.parse(step(24).as_text()).computations.values() for op in ops]
    slices = [op for op in ops if op.opcode == "dynamic-slice" and op.operands[0].on_host]
    assert slices
    pattern = r'"byte_offset":"(-?\d+)","byte_stride":"(-?[1-9]\d*)"'
    found = re.findall(pattern, " ".join(op.attributes for op in slices))
    walks = {tuple(int(n) // (BLOCK // MATRICES) for n in pair) for pair in found}
    # The copy engine gets these offsets. Older versions would compute the wrong ones.
    assert walks == ({(1, 1), (22, -1)} if jax.__version_info__ >= (0, 12, 1) else set())


@pytest.mark.parametrize(("pipeline", "zero"), [(1, 1), (2, 3)])
def test_several_devices_fetch_only_their_shards(pipeline, zero):
    compiled = step(24, 4, pipeline, zero)
    memory = compiled.memory_analysis()
    assert memory.host_argument_size_in_bytes == 24 * BLOCK // 4
    assert memory.temp_size_in_bytes < 6 * BLOCK
    assert_only_fetches(compiled, BLOCK // MATRICES // 4)


def test_a_block_is_written_to_the_host_in_place():
    sharding = NamedSharding(jaxmoe.make_mesh(devices=h100_devices(1)), P())
    stack = jax.ShapeDtypeStruct((24, WIDTH, WIDTH), "bfloat16", sharding=in_host_memory(sharding))
    block = jax.ShapeDtypeStruct((WIDTH, WIDTH), "bfloat16", sharding=sharding)
    memory = (
        jax.jit(with_block, donate_argnums=0).lower(stack, block, 3).compile().memory_analysis()
    )
    assert memory.host_alias_size_in_bytes == 2 * stack.size
    assert memory.host_temp_size_in_bytes == 0
    assert memory.temp_size_in_bytes <= 2 * block.size
