"""`sample` against the uncached forward pass, on any schedule and mesh, and on live weights."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from jaxmoe.errors import UsageError
from jaxmoe.kernels import cached_attention
from jaxmoe.layers import add_lora
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.offload import offload_base
from jaxmoe.layers.state import variables
from jaxmoe.mesh import make_mesh
from jaxmoe.models import DeltaNet, Latent, sample
from jaxmoe.models.generation import caches, experts, programs
from tests.models.checkpoints import VOCAB
from tests.models.tiny import random_model, run

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PROMPTS = [np.random.default_rng(n).integers(VOCAB, size=n).tolist() for n in (2, 7, 1, 5, 4)]
SHAPES = {"max_new_tokens": 6, "max_prompt_length": 7, "rows": 4}
OPTIONS = SHAPES | {"n": 3, "temperature": 0.7, "eos_id": list(range(VOCAB // 5))}


def with_adapters(model, **options):
    model, rng = add_lora(model, 2, **options, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    for factor in variables(model, is_adapter).values():
        factor.set_value(0.1 * rng.standard_normal(factor.shape, np.float32))
    return model


def check_against_forward_pass(model, samples, atol=1e-5):
    """Compare every log-probability and route with those of the whole sequence, uncached."""
    texts = [[*PROMPTS[place // 3], *found.tokens] for place, found in enumerate(samples)]
    logits, stats = run(model, np.array([text + [0] * (13 - len(text)) for text in texts]))
    logprobs = np.asarray(jax.nn.log_softmax(logits / OPTIONS["temperature"]))
    routes = [np.asarray(layer) for layer in stats.routes]
    for place, (found, text) in enumerate(zip(samples, texts, strict=True)):
        before = np.arange(len(text) - len(found.tokens), len(text)) - 1
        np.testing.assert_allclose(found.logprobs, logprobs[place, before, found.tokens], atol=atol)
        np.testing.assert_equal(found.routes, [layer[place, : len(text) - 1] for layer in routes])


def assert_same(found, expected):
    np.testing.assert_equal(*([s._replace(logprobs=0) for s in x] for x in (found, expected)))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a.logprobs, b.logprobs, atol=1e-5)


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cached_attention, "_CPU_BLOCK", 3)  # several, of which the last overlaps
        patch.setattr(experts, "_TILES", (1, 2))  # a busy expert takes several
        patch.setattr(experts, "_SMALL_EXPERT", 0)
        yield


@pytest.fixture(scope="module")
def model():
    return random_model(window=(4, None), num_experts=(4, 0), sinks=True, num_layers=4)


@pytest.fixture(scope="module")
def samples(model):
    return sample(model, PROMPTS, **OPTIONS)


def test_refilled_rows_have_the_logprobs_and_routes_of_the_sequence_alone(model, samples):
    check_against_forward_pass(model, samples)
    assert len(samples) == 15 and {found.finished for found in samples} == {False, True}
    for found in samples:
        *before, last = np.isin(found.tokens, OPTIONS["eos_id"])
        assert not any(before) and found.finished == last and (last or len(found.tokens) == 6)
    assert len({tuple(found.tokens) for found in samples[:3]}) == 3


@pytest.mark.slow
def test_latent_attention_keeps_its_low_rank_form_with_the_adapters_apart():
    model = with_adapters(random_model(latent=Latent(7, 4, 3), num_kv_heads=None, shared_hidden=6))
    check_against_forward_pass(model, sample(model, PROMPTS, **OPTIONS))
    cache = caches.empty_cache(model.config, 1, 1, np.float32)
    assert sum(x.size for x in jax.tree.leaves(cache)) == model.config.num_layers * (7 + 4)


@pytest.mark.slow
def test_linear_attention_starts_each_refilled_row_from_its_own_prompt():
    model = random_model(linear_attention=True, delta_net=DeltaNet(2, 4, 5, 3), num_experts=0)
    # In float32, rounding alone moves this model's uncached logits by more than 1e-5.
    with jax.enable_x64():
        model = jax.tree.map(lambda x: x.astype(np.float64), model)
        check_against_forward_pass(model, sample(model, PROMPTS, **OPTIONS))


@pytest.mark.slow
def test_the_mesh_and_the_number_of_rows_change_no_sample(model, samples):
    options = OPTIONS | {"mesh": make_mesh(2, 2), "rows": 7, "max_prompt_length": 9}
    assert_same(sample(model, PROMPTS, **options), samples)


@pytest.mark.slow
def test_nor_does_a_packed_base_in_host_memory():
    model = with_adapters(random_model(num_experts=8), quantize="nf4")
    held = nnx.clone(model)
    offload_base(held)
    check_against_forward_pass(model, sample(held, PROMPTS, **OPTIONS, mesh=make_mesh(2, 2)))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "options"), [(3, {"quantize": "nf4"}), (5, None)])
def test_nor_does_the_grouped_kernel_of_a_gpu(rows, options, monkeypatch):
    """With 3 rows only the chosen experts are widened. With 5 all are read in their stack."""
    monkeypatch.setattr(experts, "on_cpu", lambda: False)
    model = random_model(num_experts=7, window=1, mlp_bias=True, residual=True)
    model = with_adapters(model, **options) if options else model
    check_against_forward_pass(model, sample(model, PROMPTS, **OPTIONS | {"rows": rows}))


def test_nor_do_its_neighbours_or_their_limits(model, samples):
    limits = {"max_new_tokens": [1, 2, 6]}
    found = sample(model, [[9, 9, 9], [8], PROMPTS[2]], **OPTIONS | limits | {"eos_id": None})
    assert [len(x.tokens) for x in found] == [1] * 3 + [2] * 3 + [6] * 3
    assert_same(sample(model, [[9], [8], PROMPTS[2]], **OPTIONS | limits)[6:], samples[6:9])


def test_a_group_reads_its_prompt_once_and_no_row_waits_for_another(model, monkeypatch):
    lengths = {"prefill": [], "decode": []}
    for name, program in (("prefill", programs.prefill), ("decode", programs.decode)):

        def counted(*arguments, name=name, program=program):
            lengths[name].append(arguments[-1])
            return program(*arguments)

        monkeypatch.setattr(programs, name, counted)
    sample(model, PROMPTS, **SHAPES | {"n": 3, "max_new_tokens": [6, 2, 2, 2, 2]})
    assert np.sum(lengths["prefill"]) == sum(map(len, PROMPTS))
    assert np.count_nonzero(lengths["decode"]) == 3 * 5 + 12  # every new token but the last
    # A short answer starts beside the three long ones, as soon as the one before it has ended.
    assert [np.count_nonzero(step) for step in lengths["decode"][:5]] == [4, 3, 4, 3, 4]


def test_new_settings_and_prompts_compile_nothing(model, samples, caplog):
    with jax.log_compiles():
        sample(model, PROMPTS[:2], **SHAPES, temperature=1.3, top_p=0.8, top_k=5, seed=2**32 - 1)
        sample(model, [[3]], **SHAPES, n=9, temperature=0, eos_id=1)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: -x)(1)
    assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": [[1], []]}, "Prompt 1 must be a list of token ids"),
        ({"prompts": [1, 2]}, "Prompt 0 must be a list of token ids"),
        ({"prompts": ["text"]}, "Prompt 0 must be a list of token ids"),
        ({"max_prompt_length": 6}, "7 tokens, but max_prompt_length is 6"),
        ({"max_new_tokens": [1, 2]}, "2 numbers, for 5 prompts"),
        ({"n": 0}, "n must"),
        ({"rows": 0}, "rows must"),
    ],
)
def test_bad_input_is_refused(model, changes, message):
    with pytest.raises(UsageError, match=message):
        sample(model, **{"prompts": PROMPTS, "max_new_tokens": 2} | changes)
