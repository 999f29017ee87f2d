"""Packed weights: their values against the formats' definitions, and training on them."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmoe
from jaxmoe.layers import packed
from jaxmoe.layers.nf4 import nf4_format, to_nf4
from jaxmoe.layers.packed import Format, is_packed, widen, widened
from jaxmoe.layers.state import variables
from tests.reference import assert_close

CONFIG = {"vocab_size": 32, "d_model": 24, "num_heads": 2, "d_hidden": 20, "num_experts": 4}


def round_trip(weight, dtype="fp32"):
    held = nf4_format(weight.shape[-2], dtype)
    return np.asarray(widen(*to_nf4(weight, held), held, jnp.float32))


def test_codes_and_scales_widen_to_their_definitions():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 127, (2, 5, 3), np.uint8) + rng.choice(np.uint8([0, 128]), (2, 5, 3))
    halves = np.stack([codes % 16, codes // 16], axis=2).reshape(2, 10, 3)
    powers = rng.integers(120, 130, (2, 3, 3), np.uint8)
    factors = rng.normal(size=(2, 3, 3)).astype(ml_dtypes.bfloat16)
    by_4, by_2 = np.arange(10) // 4, np.arange(5) // 2
    cases = [
        (
            Format("e2m1", 4, "e8m0"),
            powers,
            halves.view(ml_dtypes.float4_e2m1fn).astype(float) * 2.0 ** (powers - 127.0)[:, by_4],
        ),
        (
            Format("int4", 4, "bf16"),
            factors.view(np.uint16),
            (halves - 8.0) * factors.astype(float)[:, by_4],
        ),
        (
            Format("e4m3", 2, "fp32", per_byte=1),
            factors.astype(np.float32).view(np.uint32),
            codes.view(ml_dtypes.float8_e4m3fn).astype(float) * factors.astype(float)[:, by_2],
        ),
    ]
    for held, scales, expected in cases:
        np.testing.assert_array_equal(widen(codes, scales, held, jnp.float32), expected)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(128, 5), (96, 3), (24, 20), (7, 11)])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_nf4_has_the_values_of_bitsandbytes(shape, dtype):
    torch = pytest.importorskip("torch")
    from bitsandbytes import functional

    weight = np.random.default_rng(0).normal(size=(2, *shape)) * [[[1]], [[0.01]]]
    weight[1, :, 0] = 0
    weight = jnp.asarray(weight, packed.SCALE_DTYPES[dtype])
    for ours, matrix in zip(round_trip(weight, dtype), np.asarray(weight, np.float32), strict=True):
        theirs = functional.quantize_4bit(
            torch.tensor(matrix.T.copy()), blocksize=64, quant_type="nf4"
        )
        with torch.compiler.set_stance("force_eager"):
            np.testing.assert_array_equal(ours, functional.dequantize_4bit(*theirs).numpy().T)


def test_no_block_spans_two_experts():
    weight = np.float32([0.01, 1])[:, None, None] * np.ones((2, 12, 8), np.float32)
    np.testing.assert_array_equal(round_trip(weight), weight)


def test_an_adapter_is_merged_into_the_values_that_were_trained_on():
    experts = jaxmoe.FeedForward(2, 1, 1, activation="relu", rngs=nnx.Rngs(0))
    experts.w_up.set_value(jnp.array([[[0.3], [1.0]]]))
    model = jaxmoe.add_lora(experts, 1, alpha=1, targets="up", quantize="nf4", rngs=nnx.Rngs(0))
    model.w_up_lora.a.set_value(jnp.ones((1, 2, 1)))
    model.w_up_lora.b.set_value(jnp.full((1, 1, 1), 0.01))
    merged = jaxmoe.merge_lora(model)
    np.testing.assert_allclose(merged.w_up[...].ravel(), [0.3479, 1.01], atol=2e-5)
    assert list(nnx.state(merged)) == ["w_down", "w_up"]


def adapted(**options):
    config = jaxmoe.TransformerConfig(**CONFIG, mlp_bias=True, **options)

    def build():
        base = jaxmoe.Transformer(config, rngs=nnx.Rngs(0))
        model = jaxmoe.add_lora(base, 2, quantize="nf4", rngs=nnx.Rngs(1))
        for n, (path, factor) in enumerate(variables(model, nnx.Param).items()):
            if path[-1] == "b":
                factor.set_value(0.1 * jax.random.normal(jax.random.key(n), factor.shape))
        return model

    return nnx.jit(build)()


def batch():
    tokens = np.random.default_rng(0).integers(0, 32, (6, 9))
    return {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}


def trainer(model, data=1, expert=1, pipeline=1, **options):
    mesh = jaxmoe.make_mesh(data=data, expert=expert, pipeline=pipeline)
    return jaxmoe.Trainer(model, jaxmoe.lm_loss, optax.sgd(1.0), mesh=mesh, **options)


@pytest.fixture(scope="module")
def reference():
    """Return the state after one step of SGD on one device, with the experts widened beforehand."""
    plain = trainer(widened(adapted()))
    return jax.device_get(plain.to_logical(plain.step(plain.init(), batch())[0]))


@pytest.mark.parametrize(
    ("model_options", "options"),
    [
        ({"remat": "none"}, {}),
        pytest.param({}, {"data": 3, "expert": 2, "zero": 3}, marks=pytest.mark.slow),
        pytest.param(
            {"split": "hidden"}, {"data": 3, "expert": 2, "zero": 1}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_step_on_packed_experts_equals_one_on_their_values(reference, model_options, options):
    ours = trainer(adapted(**model_options), **options)
    state = ours.init()
    assert state.base["stacks/0/block/layers/0/moe/experts/w_down"].dtype == jnp.uint8
    found = ours.to_logical(ours.step(state, batch())[0])
    assert_close(found["params"], reference["params"])
    assert jax.device_get(found["base"]) == reference["base"]


@pytest.mark.slow
def test_moved_experts_take_their_scales_along_and_resume(reference, tmp_path):
    ours = trainer(adapted(), expert=2)
    placement = ours.placement()
    slots = {path: [[2, 0, 3, 1], [1, 3, 0, 2]] for path in placement.movable}
    state = ours.rebalance(ours.init(), placement.from_json(slots))
    ours.save(tmp_path, state, wait=True)
    found = ours.to_logical(ours.step(ours.restore(tmp_path), batch())[0])
    assert_close(found["params"], reference["params"])
    assert jax.device_get(found["base"]) == reference["base"]


@pytest.mark.parametrize("remat", ["none", "matmuls"])
def test_the_backward_pass_keeps_no_widened_stack(remat):
    text = trainer(nnx.eval_shape(lambda: adapted(remat=remat))).lower(batch()).as_text()
    assert "2x4x12x20xui8" in text
    assert "2x4x24x20x" not in text


def test_what_cannot_be_packed_or_trained_is_refused():
    dense = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    with pytest.raises(jaxmoe.UsageError, match="NF4 packs routed experts"):
        jaxmoe.add_lora(dense, 1, quantize="nf4", rngs=nnx.Rngs(0))
    model = nnx.eval_shape(lambda: adapted(split="hidden"))
    with pytest.raises(jaxmoe.UsageError, match="slices of 5, but packed experts hold two"):
        trainer(model, expert=4)
    for param in variables(model, is_packed).values():
        param.del_metadata("lora")
    with pytest.raises(jaxmoe.UsageError, match="is packed, so it cannot be trained"):
        trainer(model)
