"""Generation against the uncached forward pass and against transformers, on any mesh."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxmoe.errors import RunError, UsageError
from jaxmoe.layers import ExpertParam, add_lora
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.state import variables
from jaxmoe.mesh import make_mesh
from jaxmoe.models import from_hf, generate, stream
from jaxmoe.models.generation import programs
from jaxmoe.models.generation.sampling import Sampling, SamplingOperands
from jaxmoe.models.inference import shard_for_inference
from jaxmoe.routing import Capacity, TopK
from tests.models.checkpoints import VOCAB, distinct_cases, save
from tests.models.tiny import random_model, run

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PROMPTS = np.random.default_rng(2).integers(4, VOCAB, (3, 5), dtype=np.int32)
STARTS = np.array([3, 0, 1], np.int32)
MASK = np.arange(5) >= STARTS[:, None]
SAMPLED = {"mask": MASK, "max_new_tokens": 6, "temperature": 1.5, "top_k": 20, "top_p": 0.9}


@pytest.fixture(scope="module")
def model():
    return random_model(window=4)


@pytest.fixture(scope="module")
def sampled(model):
    return generate(model, PROMPTS, **SAMPLED)


@pytest.mark.parametrize("case", list(map(slow, distinct_cases("glm4_moe"))))
def test_greedy_tokens_equal_those_of_transformers(case, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    # transformers lets padding in through Mamba's biases, and has no step limit while decoding.
    plain = {
        "granitemoehybrid": {"mamba_proj_bias": False},
        "nemotron_h": {"time_step_limit": [0.0, 99.0]},
    }
    save(tmp_path, case, **plain.get(case, {}))
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    inputs = {
        "input_ids": torch.tensor(PROMPTS).long(),
        "attention_mask": torch.tensor(MASK).long(),
    }
    expected = reference.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=None)
    found = generate(from_hf(tmp_path), PROMPTS, mask=MASK, max_new_tokens=12)
    assert found.tolist() == expected[:, 5:].tolist()


@pytest.mark.parametrize("sizes", [(2, 2), slow((1, 8)), slow((2, 1))])
def test_the_mesh_changes_no_token(model, sampled, sizes):
    assert generate(model, PROMPTS, **SAMPLED, mesh=make_mesh(*sizes)).tolist() == sampled.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"split": "hidden", "mlp_bias": True}, {"num_experts": (2, 8)}], ids=str
)
def test_nor_with_sliced_experts_or_layers_that_differ(options):
    model, prompts = random_model(**options), np.random.default_rng(0).integers(VOCAB, size=(21, 3))
    with jax.set_mesh(make_mesh(2, 4)):
        found = generate(model, prompts, max_new_tokens=4)
    logits = run(model, np.concatenate([prompts, found], axis=1))[0]
    assert found.tolist() == logits[:, 2:-1].argmax(-1).tolist()


@pytest.mark.parametrize(
    "options", [{"mlp_bias": True}, slow({"activation": "gelu"}), slow({"lora": True})], ids=str
)
def test_one_row_alone_takes_the_likeliest_tokens_too(options):
    model = random_model(d_hidden=24, **{k: v for k, v in options.items() if k != "lora"})
    if "lora" in options:
        model, rng = add_lora(model, 2, rngs=nnx.Rngs(0)), np.random.default_rng(0)
        for factor in variables(model, is_adapter).values():
            factor.set_value(0.3 * rng.standard_normal(factor.shape, np.float32))
    found = generate(model, PROMPTS[:1], max_new_tokens=12)
    logits = run(model, np.concatenate([PROMPTS[:1], found], axis=1))[0]
    assert found.tolist() == logits[:, 4:-1].argmax(-1).tolist()


def test_a_stream_has_the_same_tokens_and_a_seed_others(model, sampled):
    assert np.stack(list(stream(model, PROMPTS, **SAMPLED)), axis=1).tolist() == sampled.tolist()
    assert generate(model, PROMPTS, **SAMPLED, seed=1).tolist() != sampled.tolist()
    twins = generate(model, PROMPTS[[1, 1, 1]], **SAMPLED | {"mask": None})
    assert len({tuple(row) for row in twins}) == 3


@pytest.mark.slow
def test_a_row_repeats_its_end_token_and_the_loop_stops_with_the_last(model, sampled):
    ends = [sampled[0, 0], sampled[1, 3], sampled[2, 1]]
    lasts = np.isin(sampled, ends).argmax(1)
    expected = np.take_along_axis(sampled, np.minimum(np.arange(6), lasts[:, None]), axis=1)
    assert generate(model, PROMPTS, **SAMPLED, eos_id=ends).tolist() == expected.tolist()
    assert len(list(stream(model, PROMPTS, **SAMPLED, eos_id=ends))) == lasts.max() + 1 < 6


@pytest.mark.slow
def test_a_capacity_drops_nothing_and_stays_on_the_model(sampled):
    router = TopK(2, capacity=Capacity(0.1))
    model = random_model(window=4, router=router)
    assert generate(model, PROMPTS, **SAMPLED).tolist() == sampled.tolist()
    moe = model.stacks[0].block.layers[0].moe
    assert (moe.router.capacity, moe.deterministic) == (Capacity(0.1), False)


def test_only_real_tokens_run_and_only_their_own_experts():
    calls = []

    class Counted(nnx.Module):
        def __init__(self, d_model, d_hidden, num_experts, rngs):
            self.gain = ExpertParam(jnp.ones(num_experts))

        def __call__(self, rows, sizes):
            jax.debug.callback(lambda sizes: calls.append(sizes.tolist()), sizes)
            return rows * self.gain[...].mean()

    model = random_model(num_layers=1, num_experts=8, make_experts=Counted)
    generate(model, PROMPTS[:1], mask=MASK[:1], max_new_tokens=4)
    jax.effects_barrier()
    assert (len(calls[0]), sum(calls[0])) == (8, 2 * 2)  # the prompt's two real tokens
    assert calls[1:] == [[1]] * (3 * 2)  # then one expert at a time, k for each step


@pytest.mark.parametrize("rows", [1, slow(2)])
def test_a_step_copies_neither_a_layer_of_experts_nor_of_the_cache(rows):
    placed = shard_for_inference(
        random_model(num_layers=3, num_experts=32, d_hidden=256, head_dim=32)
    )
    with jax.set_mesh(placed.mesh):
        state, ones = programs.allocate(placed, rows, 4096), np.ones(rows, np.int32)
        compiled = programs.decode.lower(placed, state, ones, ones).compile()
    one_matrix_of_all_experts, keys_of_one_layer = 4 * 32 * 16 * 256, 4 * 4096 * 32
    temporary = compiled.memory_analysis().temp_size_in_bytes
    assert temporary < min(one_matrix_of_all_experts, keys_of_one_layer) / 2
    copied = re.findall(r"= f32\[([\d,]+)\]\S* copy\(", compiled.as_text())
    assert all(math.prod(map(int, shape.split(","))) < 4096 * 32 for shape in copied)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-45}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75, "top_k": 99}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_p": 0.75, "top_k": 3}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_warped_distribution(options, expected):
    logits = np.log(np.tile(np.float32([0.1, 0.4, 0.2, 0.3]), (4000, 1)))
    keys = jax.random.split(jax.random.key(0), 4000)
    drawn, logprobs = jax.jit(SamplingOperands.draw)(Sampling(**options).operands(), logits, keys)
    np.testing.assert_allclose(np.exp(logprobs), np.array(expected)[drawn], rtol=1e-5)
    shares = np.bincount(drawn, minlength=4) / 4000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert ((shares == 0) == (np.array(expected) == 0)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": [[1, 2], [3]]}, "differ in length"),
        ({"tokens": [1, 2]}, r"\[batch, seq\]"),
        ({"tokens": [[1, VOCAB]]}, "outside the model's vocabulary"),
        ({"mask": MASK[:, ::-1]}, "Row 0 .* on the left"),
        ({"mask": MASK & [[True], [False], [True]]}, "Row 1 .* empty"),
        ({"mask": MASK[:1]}, "mask has shape"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 10**30}, "above the limit"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": 0.9}, "do nothing at temperature 0"),
        ({"temperature": 1, "top_p": 90}, "at most 1"),
        ({"eos_id": VOCAB}, "eos_id"),
        ({"seed": 2**32}, "seed"),
        ({"tokens": np.ones((10**5, 1), int), "max_new_tokens": 2**24}, "key-value cache"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        generate(random_model(), **{"tokens": PROMPTS, "max_new_tokens": 2} | changes)


def test_logits_that_are_not_finite_give_no_token():
    model = random_model(window=4)
    model.norm.scale.set_value(np.full(16, np.nan, np.float32))
    with pytest.raises(RunError, match="not finite"):
        generate(model, PROMPTS, **SAMPLED)
