"""Gemma 4, Nemotron 3, Granite 4 and Qwen4 as they are published, and as frozen bases."""

import dataclasses
import functools
import json
import re

import numpy as np
import optax
import pytest
from flax import nnx

pytest.importorskip("transformers")

import torch
import transformers

from benchmarks.random_model import MODELS
from jaxmoe import Trainer, UsageError, add_lora, lm_loss, make_mesh
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.config.freezing import count_parameters
from jaxmoe.experiments.config.layer_ranges import by_path
from jaxmoe.experiments.plan.floor import least_bytes
from jaxmoe.experiments.tasks.token_rows import _token_tables
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.host_arrays import is_on_host
from jaxmoe.layers.packed import widened
from jaxmoe.models import Mamba, Rope, from_hf, read_config, read_source, to_hf
from jaxmoe.models.flops import flops_per_token
from jaxmoe.models.hf.peft import to_peft
from jaxmoe.models.hf.pruning import pruned_checkpoint
from jaxmoe.models.hf.save import write_rewritten
from jaxmoe.models.hf.settings import release_settings, text_settings, to_config, to_settings
from jaxmoe.models.ngrams import recent_tokens, table_hash
from jaxmoe.models.transformer import stack_specs
from jaxmoe.testing import relative_error
from parity.pretrained.checkpoint import compare
from parity.reference.pretrained import load
from tests.models.checkpoints import (
    BASE,
    CASES,
    batch,
    bits,
    edit_settings,
    edit_tensors,
    save,
    settings,
    tensors,
)
from tests.models.hf.test_peft import adapted
from tests.models.tiny import random_model, run
from tests.reference import assert_close

TOKENS = batch()["tokens"]
RELEASES = ["gemma-4-26b-a4b", "nemotron-3-super", "granite-4-h-small", "qwen3.8-flash-next"]
pytestmark = pytest.mark.filterwarnings("ignore:Only the text model is loaded")


def settings_of(case, **changes):
    kind, own = CASES[case]
    return BASE | own | {"model_type": kind} | changes


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASES)
def test_parameters_and_flops_are_counted_as_transformers_has_them(name):
    file = MODELS / f"{name}.json"
    config = read_config(file)
    with torch.device("meta"):
        theirs = transformers.AutoConfig.for_model(**json.loads(file.read_text()))
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    weights = {name: p for name, p in model.state_dict().items() if p.is_floating_point()}
    head = weights["lm_head.weight"].numel()
    counted = sum(p.numel() for name, p in weights.items() if "e_score" not in name)
    assert count_parameters(config, ())[0] == counted - head * config.tie_embeddings

    used = sum(
        p[0].numel() * config.router.k if ".experts." in name else p.numel()
        for name, p in weights.items()
        if p.ndim > 1 and not re.search(r"embed_tokens|embedding|conv1d|indexer", name)
    )
    flops = flops_per_token(config, 64)
    assert flops.total - flops.attention == 6 * used


def test_the_hash_is_transformers_own_at_the_released_size():
    config = read_config(MODELS / "qwen3.8-flash-next.json")
    theirs = transformers.Qwen4MoeTextConfig(eos_token_id=config.ngrams.eos_id, ple_embed_dim=16)
    module = transformers.models.qwen4_moe.modeling_qwen4_moe
    with pytest.MonkeyPatch.context() as patch:  # in place of the table, return the rows' numbers
        patch.setattr(module.nn, "Embedding", lambda *_: torch.nn.Unflatten(-1, (-1, 1)))
        reference = module.Qwen4MoeTextNGramEmbedding(theirs, 16, 0, ple_layer_index=1)
    reference.ngram_embedding.weight = torch.zeros(())
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(2, 40))
    tokens[0, [3, 9, 10]], tokens[1, :3] = config.ngrams.eos_id, config.vocab_size - 1
    found = table_hash(config, 1)(recent_tokens(config.ngrams, tokens, None))
    np.testing.assert_array_equal(found, reference(torch.tensor(tokens), None))


@pytest.mark.slow
def test_a_table_that_is_stored_whole_is_exported_in_parts(tmp_path):
    whole = save(tmp_path / "whole", "qwen4_moe", saving={"save_original_format": False})
    to_hf(from_hf(whole), tmp_path / "out")
    found, expected = (bits(f) for f in (tmp_path / "out", save(tmp_path / "parts", "qwen4_moe")))
    table = [name for name in expected if "ple_embedding" in name]
    assert len(table) == 6 and all(found[name] == expected[name] for name in table)
    edit_settings(whole, seed=5)
    with pytest.raises(UsageError, match=r"layer_multipliers .* is not what config\.json's seed"):
        from_hf(whole)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "layer"), [("nemotron_h", 1), ("qwen4_moe", 0)])
def test_a_prediction_layer_is_copied_and_pruned_but_not_trained(case, layer, tmp_path):
    folder = save(tmp_path / "in", case, num_nextn_predict_layers=1, n_group=1, topk_group=1)
    block = re.compile(r"\w+\.(language_model\.)?layers\.1\.(?=mixer|mlp\.)")
    extra = {block.sub(f"mtp.layers.{layer}.", n): t for n, t in tensors(folder).items()}
    edit_tensors(folder, extra)
    with pytest.raises(UsageError, match=r"prediction layers .*cannot be trained"):
        from_hf(folder, mtp_layers=1)
    to_hf(from_hf(folder), tmp_path / "out")
    assert bits(tmp_path / "out") == bits(folder)

    kinds = enumerate(read_config(folder).layers)
    kept = {number: np.arange(3) for number, kind in kinds if kind.num_experts}
    rewrite = functools.partial(pruned_checkpoint, kept=kept)
    write_rewritten(folder, read_source(folder), tmp_path / "pruned", rewrite)
    names = " ".join(name for name in tensors(tmp_path / "pruned") if name.startswith("mtp."))
    assert set(re.findall(r"experts\.(\d+)", names)) == {"0", "1", "2"}


@pytest.fixture
def gemma(tmp_path):
    """Gemma 4 with a vision tower, which transformers loads even as a causal model."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4}
    text = save(tmp_path / "text", "gemma4")
    config = transformers.Gemma4Config(text_config=settings(text), vision_config=vision)
    model = transformers.Gemma4ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(load(text).model.state_dict())
    model.save_pretrained(tmp_path / "release")
    return tmp_path / "release"


@pytest.mark.slow
def test_gemma_s_release_passes_parity_and_takes_its_adapter_in_peft(gemma, tmp_path):
    peft = pytest.importorskip("peft")
    assert all(case["passed"] for case in compare(gemma, 9, None, gradients=False).cases(1e-4))
    to_hf(base := from_hf(gemma), tmp_path / "out")
    assert bits(tmp_path / "out") == bits(gemma)
    to_peft(model := adapted(base, tokens=(5, 7)), tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(load(gemma), tmp_path / "adapter")
    found = theirs(input_ids=torch.tensor(TOKENS).long()).logits.detach().numpy()
    assert relative_error(found, run(model, TOKENS)[0]) < 1e-5


@pytest.mark.slow
@pytest.mark.full
def test_a_packed_base_and_its_table_train_from_host_memory(tmp_path):
    def gradients(base, **mesh):
        model = add_lora(base, 2, rngs=nnx.Rngs(0))
        trainer = Trainer(model, lm_loss, optax.sgd(1.0), mesh=make_mesh(**mesh), zero=3)
        grads = trainer.gradients(state := trainer.init(0), batch())[1]
        return is_on_host(state.base["ngrams/0/table"]), nnx.filter_state(grads, is_adapter)

    save(tmp_path, "qwen4_moe")
    on_host, found = gradients(from_hf(tmp_path, quantize="nf4", offload=True), data=2, expert=2)
    plain, expected = gradients(widened(from_hf(tmp_path, quantize="nf4")), data=1)
    assert on_host and not plain
    assert_close(found, expected)


@pytest.mark.parametrize(
    "limit", [None, [0.0, float("inf")], [0.0, 1e308], [0.0, {"__float__": "Infinity"}]]
)
def test_every_spelling_of_a_nemotron_config_gives_one_model(limit):
    expected = to_config(settings_of("nemotron_h", time_step_limit=None))
    listed = settings_of("nemotron_h", layers_block_type=["mamba", "moe", "attention", "mlp"])
    del listed["hybrid_override_pattern"], listed["num_hidden_layers"]
    assert to_config(listed | {"time_step_limit": limit}) == expected


@pytest.mark.parametrize(
    ("name", "longest"), [("gemma-4-26b-a4b", 1), ("nemotron-3-super", 2), ("granite-4-h-small", 1)]
)
def test_a_block_is_small_enough_to_stream(name, longest):
    specs = stack_specs(read_config(MODELS / f"{name}.json"))
    assert max(len(spec.kinds) for spec in specs) == longest


def test_a_table_is_frozen_with_its_layer_and_counted_whole_on_every_device():
    model = read_config(MODELS / "qwen3.8-flash-next.json")
    assert "ngrams/0" in by_path(["layers:0-3"], model)
    assert "ngrams/0" not in by_path(["layers:0", "layers:0-3/attention"], model)
    run = load_config(None, {"precision": "bf16", "zero.stage": 3, "data.batch_size": 128})
    assert least_bytes(run, model, 16, 8) > 2 * 320e6 * 160


@pytest.mark.slow
def test_lora_looks_for_untrained_tokens_in_nemotron_s_own_embedding(tmp_path):
    stored = tensors(save(tmp_path, "nemotron_h"))
    found = _token_tables(load_config(None, {"init": str(tmp_path)}), None)
    np.testing.assert_equal(found, (stored["backbone.embeddings.weight"], stored["lm_head.weight"]))


def test_an_export_keeps_a_release_s_family_and_its_own_stop_tokens():
    text = settings_of("qwen4_moe", model_type="qwen4_exp_text")
    longer = dataclasses.replace(to_config(text), rope=Rope(1e5, fraction=0.5))
    assert to_settings(longer, text)["model_type"] == "qwen4_exp_text"
    release = {"model_type": "gemma4", "eos_token_id": [1, 9], "text_config": settings_of("gemma4")}
    assert release_settings(release, text_settings(release))["eos_token_id"] == [1, 9]
    tied = dataclasses.replace(to_config(settings_of("nemotron_h")), tie_embeddings=True)
    with pytest.raises(UsageError, match="tie_word_embeddings"):
        to_settings(tied, settings_of("nemotron_h"))


@pytest.mark.slow
def test_mamba_from_scratch_is_exported_as_granite(tmp_path):
    model = random_model(linear_attention=(True, False), mamba=Mamba(4, 8, 5, groups=2))
    to_hf(model, tmp_path)
    found = load(tmp_path)(torch.tensor(TOKENS).long()).logits.detach().numpy()
    assert relative_error(found, run(model, TOKENS)[0]) < 1e-4
    with pytest.raises(UsageError, match=r"granitemoehybrid, .* no multiple of d_model"):
        to_settings(dataclasses.replace(model.config, mamba=Mamba(3, 8, 5)), {})


def test_qwen4_s_preview_is_the_same_model():
    types = ["linear_attention", "qwen_sparse_attention"]
    text = settings_of("qwen4_moe", model_type="qwen4_exp_text", layer_types=types)
    found = to_config({"model_type": "qwen4_exp", "text_config": text})
    assert found == to_config(settings_of("qwen4_moe"))
    with pytest.raises(UsageError, match="prediction layers cannot be trained"):
        dataclasses.replace(found, mtp_layers=1)


@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        ("gemma4", "hidden_size_per_layer_input", 256),
        ("gemma4", "num_kv_shared_layers", 1),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"0": {"head_dim": 8}}),
        ("nemotron_h", "hybrid_override_pattern", "MX"),
        ("nemotron_h", "mlp_bias", True),
        ("granitemoehybrid", "layer_types", ["mamba"]),
        ("qwen4_moe", "indexer_kv_heads", 2),
        ("qwen4_moe", "eos_token_id", None),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(case, setting, value):
    with pytest.raises(UsageError, match=setting):
        to_config(settings_of(case, **{setting: value}))
