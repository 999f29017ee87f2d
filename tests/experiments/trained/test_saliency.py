"""Experts' loads and saliencies, against transformers and across ways of running a model."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmoe
from jaxmoe.data.batches import Rows
from jaxmoe.data.config import DataConfig
from jaxmoe.data.corpus import Corpus
from jaxmoe.data.documents import id_tokens
from jaxmoe.experiments.trained.saliency import PARTS, ExpertUsage, equal_saliency, measure_experts
from jaxmoe.experiments.trained.sources import read_sources
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.params import ExpertParam, ExpertSlots
from jaxmoe.layers.state import variables
from jaxmoe.mesh import make_mesh
from jaxmoe.models.inference import shard_for_inference
from tests.data.corpora import json_lines
from tests.models import checkpoints
from tests.models.checkpoints import VOCAB
from tests.models.tiny import random_model

EXAMPLES = [
    np.random.default_rng(n).integers(4, VOCAB, n).tolist() for n in (9, 14, 5, 11, 8, 13, 7)
]


def in_transformers(folder):
    """Return each MoE layer's loads and saliencies, from one unpadded example at a time."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager"
    )
    terms = {}

    def record(experts, inputs):
        found = terms.setdefault(experts, [[] for _ in range(experts.num_experts)])
        for x, chosen, weights in zip(*inputs, strict=True):
            for expert, weight in zip(chosen, weights, strict=True):
                output = experts.forward(x[None], expert.view(1, 1), torch.ones(1, 1))
                found[expert].append(float(weight * output.norm()))

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(record)
    with torch.no_grad():
        for example in EXAMPLES:
            model(torch.tensor([example[:-1]]))
    loads = [[len(each) for each in layer] for layer in terms.values()]
    return loads, [[np.mean(each or 0) for each in layer] for layer in terms.values()]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "layers"), [("deepseek_v3", (1, 2)), ("gpt_oss", (0, 1))])
def test_scores_are_those_of_transformers(tmp_path, case, layers):
    """DeepSeek has a selection bias, routed scaling and shared experts; gpt-oss has biases."""
    folder, path = checkpoints.save(tmp_path / "model", case), tmp_path / "examples.jsonl"
    # The first tokens are a prompt, which is routed but not scored.
    path.write_text(json_lines({"input_ids": e, "labels": [-100] * 3 + e[3:]} for e in EXAMPLES))
    sizes = {"data.seq_len": 14, "data.batch_size": 4}
    sources = read_sources(folder, path, mesh=make_mesh(2, 2), overrides=sizes)
    usage = measure_experts(sources.place(), sources.rows["examples.jsonl"])
    loads, saliencies = in_transformers(folder)
    assert (usage.layers, usage.tokens) == (layers, sum(len(e) - 1 for e in EXAMPLES))
    np.testing.assert_array_equal(usage.load, loads)
    np.testing.assert_allclose(usage.saliency, saliencies, rtol=2e-5)


def measured(model, mesh=None, batch_size=3):
    tokens = id_tokens(map(np.array, EXAMPLES), VOCAB, [], None)
    corpus = Corpus("ids", tokens, 1, 2, DataConfig(seq_len=10, batch_size=batch_size))
    placed = shard_for_inference(model, mesh or make_mesh(1, 1), splits_rows=True)
    return measure_experts(placed, Rows(corpus, 0, corpus.rows))


def uneven_model(**options):
    return random_model(num_layers=2, num_experts=(2, 4), mtp_layers=1, **options)


@pytest.fixture(scope="module")
def on_one_device():
    return measured(uneven_model())


def test_every_choice_of_every_layer_is_counted_in_equal_parts(on_one_device):
    usage = on_one_device
    assert (usage.layers, [*map(len, usage.load)]) == ((0, 1, 2), [2, 4, 4])
    assert usage.tokens == sum(len(example) + 1 for example in EXAMPLES)
    assert len(usage.sizes) == PARTS and np.ptp(usage.sizes) <= 1
    np.testing.assert_array_equal(usage.counts[1].sum(1), 2 * usage.sizes)
    assert 0 < usage.load[2].sum() < 2 * usage.tokens  # a document's last token predicts no further


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({"expert": 4, "context": 2}, {"router": jaxmoe.TopK(2, capacity=jaxmoe.Capacity(0.5))}),
        ({"expert": 2}, {"split": "hidden"}),
    ],
    ids=["capacity", "slices"],
)
def test_neither_mesh_nor_batch_nor_capacity_changes_them(on_one_device, mesh, options):
    usage = measured(uneven_model(**options), make_mesh(data=2, **mesh), batch_size=4)
    np.testing.assert_equal(usage.counts, on_one_device.counts)
    for found, expected in zip(usage.norms, on_one_device.norms, strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-5)


@pytest.mark.slow
def test_adapters_on_a_packed_and_offloaded_base_score_as_the_merged_model(tmp_path):
    jaxmoe.to_hf(random_model(num_layers=2), tmp_path)
    mesh, rng = make_mesh(2, 2), np.random.default_rng(0)
    base = jaxmoe.from_hf(tmp_path, mesh, quantize="nf4", offload=True)
    model = jaxmoe.add_lora(base, rank=2, rngs=nnx.Rngs(0))
    for factor in variables(model, is_adapter).values():
        factor.set_value(0.2 * rng.standard_normal(factor.shape, np.float32))
    found, expected = measured(model, mesh, batch_size=4), measured(jaxmoe.merge_lora(model))
    np.testing.assert_array_equal(found.load, expected.load)
    np.testing.assert_allclose(found.saliency, expected.saliency, rtol=2e-5)


@pytest.mark.slow
def test_moved_experts_in_the_fused_kernel_give_each_choice_its_norm():
    layer = nnx.eval_shape(
        lambda: jaxmoe.MoE(16, 16, 4, activation="relu", kernel="triton", rngs=nnx.Rngs(0))
    )
    rng, slots = np.random.default_rng(0), np.array([2, 0, 3, 1])
    for weight in variables(layer, nnx.Param).values():
        weight.set_value(0.3 * rng.standard_normal(weight.shape, np.float32))
    x, mask = rng.standard_normal((3, 5, 16), np.float32), rng.random((3, 5)) < 0.8
    gate, up, down = (w.get_value() for w in (layer.gate, layer.experts.w_up, layer.experts.w_down))
    routes = np.argsort(-x @ gate)[..., :2]
    weights = jax.nn.softmax(np.take_along_axis(x @ gate, routes, -1)) * mask[..., None]
    hidden = np.maximum(np.einsum("bsd,bskdh->bskh", x, up[routes]), 0)
    terms = np.einsum("bsk,bskh,bskhd->bskd", weights, hidden, down[routes])

    for weight in variables(layer, ExpertParam).values():
        weight.set_value(weight.get_value()[np.argsort(slots)])
    layer.expert_slots = nnx.data(ExpertSlots(slots))
    with jax.set_mesh(make_mesh(2, 2)):
        y, stats = jax.jit(lambda layer: layer(x, mask, measure=True))(layer)
    norms = np.where(mask[..., None], np.linalg.norm(terms, axis=-1), -1)
    np.testing.assert_allclose(stats.layers[0].norms, norms, rtol=2e-5)
    np.testing.assert_allclose(y, terms.sum(2), atol=1e-5)


def test_sources_count_equally_whatever_their_size():
    def usage(counts, saliency):
        counts = np.array([counts])
        return ExpertUsage((0,), counts.sum(1), [counts], [counts * saliency])

    small, large = usage([1, 1, 0], [1, 5, 0]), usage([250, 750, 0], [4, 10, 0])
    expected = [(1 / 2 + 4 / 4) / (1 / 2 + 1 / 4), (5 / 2 + 30 / 4) / (1 / 2 + 3 / 4), 0]
    np.testing.assert_allclose(equal_saliency([small, large]), [expected])
