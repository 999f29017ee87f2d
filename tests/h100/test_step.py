"""Whole training steps of real size, compiled for H100s without a GPU."""

import math
import re

import jax
import optax
import pytest

from jaxmoe.models import Transformer, TransformerConfig, lm_loss
from jaxmoe.routing import TopK
from jaxmoe.training import Trainer
from jaxmoe.utils import hlo
from jaxmoe.utils.collectives import collectives, peak_bytes
from tests.h100.topology import MEMORY, h100_mesh

pytestmark = pytest.mark.h100

LENGTH = 4096
MIXTRAL = TransformerConfig(
    vocab_size=32000, d_model=4096, num_layers=32, num_heads=32, num_kv_heads=8, d_hidden=14336
)
# DeepSeek-V3's experts, depth and vocabulary, with plain attention.
FINE_GRAINED = TransformerConfig(
    vocab_size=129280,
    d_model=7168,
    num_layers=61,
    num_heads=56,
    num_kv_heads=8,
    d_hidden=2048,
    num_experts=256,
    router=TopK(8),
)


@pytest.fixture(
    scope="module",
    params=[(MIXTRAL, 16, 4), pytest.param((FINE_GRAINED, 16, 64), marks=pytest.mark.full)],
    ids=["mixtral", "256-experts"],
)
def step(request):
    config, data, expert = request.param
    trainer = Trainer(
        lambda rngs: Transformer(config, rngs=rngs),
        lm_loss,
        optax.adamw(1e-4),
        mesh=h100_mesh(data, expert),
        zero=3,
        precision="bf16",
        clip_norm=1.0,
    )
    tokens = jax.ShapeDtypeStruct((data * expert, LENGTH), "int32")
    lowered = trainer.lower({"tokens": tokens, "labels": tokens})
    return config, data, expert, lowered.as_text(), lowered.compile()


def test_the_fused_kernels_give_the_value_and_both_gradients(step):
    config, _, expert, _, compiled = step
    program = hlo.parse(compiled.as_text())
    ops = [op for ops in program.computations.values() for op in ops]
    kernels = [op for op in ops if "triton" in op.attribute("custom_call_target")]
    results = {
        array.shape for op in kernels if "grouped" in op.attribute("name") for array in op.arrays
    }
    local, d, f = config.num_experts // expert, config.d_model, config.d_hidden
    assert {shape for shape in results if len(shape) == 3} == {(local, d, f), (local, f, d)}
    assert {shape[1] for shape in results if len(shape) == 2} >= {d, f}
    forward = [op for op in kernels if "attention_forward" in op.attribute("name")]
    recomputed, whole = sorted(op.arrays[0].shape[1] for op in forward)
    assert whole == LENGTH and recomputed <= LENGTH / 3  # a ninth of the scores


def test_no_expert_matmul_is_left_to_xla(step):
    config, _, _, text, _ = step
    assert "ragged_dot(" not in text and "hlo.ragged_dot" not in text
    # A matmul with an expert's weights has both of their widths among its dimensions.
    matmuls = re.findall(r"stablehlo\.dot_general .* : (.*)", text)
    widths = [set(map(int, re.findall(r"(\d+)x", types))) for types in matmuls]
    assert widths and not any({config.d_model, config.d_hidden} <= found for found in widths)


def test_collectives_use_the_right_groups(step):
    config, data, expert, _, compiled = step
    found = collectives(compiled)
    ranks = range(data * expert)
    peers = {tuple(ranks[row * expert : (row + 1) * expert]) for row in range(data)}
    replicas = {tuple(ranks[column::expert]) for column in range(expert)}

    def moved(kind, groups):
        """Return the input bytes of these collectives, if the token exchange takes one round."""
        usual = [c for c in found if c.kind == kind and not c.dynamic]
        return sum(
            c.bytes * c.trips for c in usual if {tuple(sorted(g)) for g in c.groups} == groups
        )

    exchanges = [c for c in found if c.kind == "all-to-all"]
    assert exchanges and all(set(c.groups) == peers for c in exchanges)
    # Dispatch and combine, dispatch again to recompute, and both again for the gradients.
    rows = LENGTH * config.router.k * config.d_model * 2 * config.num_layers
    assert 5 * rows <= moved("all-to-all", peers) <= 5 * 1.3 * rows
    # Expert weights move only among replicas: in bf16 for each pass, their gradients in fp32.
    shape = config.num_layers, 3, config.num_experts // expert, config.d_model, config.d_hidden
    assert moved("all-gather", replicas) == 2 * 2 * math.prod(shape) // data
    assert moved("reduce-scatter", replicas) == 4 * math.prod(shape)
    assert moved("all-gather", {tuple(ranks)}) and moved("reduce-scatter", {tuple(ranks)})
    assert all(c.bytes < 2**20 for c in found if c.kind == "all-reduce")


def test_the_step_fits_the_card(step):
    compiled = step[-1]
    print(f"{peak_bytes(compiled) / 1e9:.1f} GB")
    assert peak_bytes(compiled) < MEMORY
