"""An exported adapter gives the same results in PEFT as in jaxmoe."""

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jaxmoe import UsageError
from jaxmoe.layers import add_lora, merge_lora
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.state import variables
from jaxmoe.models import Source, from_hf, read_source, to_hf
from jaxmoe.models.hf.files import dump_json
from jaxmoe.models.hf.peft import peft_adapter, to_peft
from jaxmoe.models.hf.serving import adapter_notices
from jaxmoe.models.hf.settings import to_settings
from tests.models.checkpoints import ALIKE, OWN_PARTS, batch, distinct_cases, save
from tests.models.tiny import random_model, run


def adapted(base, targets=None, tokens=()):
    model = nnx.eval_shape(
        lambda m: add_lora(m, 3, alpha=2, targets=targets, tokens=tokens, rngs=nnx.Rngs(0)), base
    )
    own, rng = variables(base), np.random.default_rng(0)
    for path, v in variables(model).items():
        new = is_adapter(path, v)
        v.set_value(
            0.3 * rng.standard_normal(v.shape, np.float32) if new else own[path].get_value()
        )
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("llama", None),
        ("mixtral", ["experts/up"]),
        ("qwen2_moe", None),
        ("qwen3_moe", None),
        ("olmoe", ["attention", "down"]),
        ("granitemoe", None),
        ("gpt_oss", None),
        ("qwen3_next", None),
        ("deepseek_v3", None),
        *((case, None) for case in OWN_PARTS),
        *((case, None) for case in distinct_cases() if case in ALIKE),
    ],
)
def test_peft_gives_the_same_logits(case, targets, tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    from parity.reference.pretrained import load

    base, tokens = save(tmp_path / "base", case), batch()["tokens"]
    model = adapted(from_hf(base), targets)
    to_peft(model, tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter")
    logits, expected = theirs(torch.tensor(tokens).long()).logits.detach(), run(model, tokens)[0]
    np.testing.assert_allclose(logits, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("tied", [False, True])
def test_peft_applies_the_rows_of_more_tokens_than_the_rank(tied, tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    from parity.reference.pretrained import load

    to_hf(base := random_model(num_layers=1, num_experts=0, tie_embeddings=tied), tmp_path / "base")
    model, tokens = adapted(base, "out", tokens=(9, 2, 7, 5)), np.arange(12)[None]
    to_peft(model, tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    expected = run(model, tokens)[0]
    np.testing.assert_allclose(theirs(torch.tensor(tokens)).logits.detach(), expected, atol=1e-4)
    said = adapter_notices(read_source(tmp_path / "base"), peft_adapter(model)[0])
    assert said[-1] == "Start vLLM with --enable-lora --enable-lora-embedding-modules."
    merged = theirs.merge_and_unload()(torch.tensor(tokens)).logits.detach()
    assert np.allclose(merged, expected, atol=1e-4) != any("twice" in line for line in said)


def test_each_expert_s_matrix_has_an_adapter_of_the_plain_rank():
    model = adapted(random_model(num_layers=1, qk_norm="head"), ["q", "experts/up"])
    config, tensors = peft_adapter(model)
    assert (config["r"], config["rank_pattern"], config["target_parameters"]) == (3, {}, None)
    assert peft_adapter(model, "servers")[0] == config
    # Servers need all of q, k and v, and all of an expert's three matrices.
    modules = [f"self_attn.{name}_proj" for name in "qkv"]
    modules += [f"mlp.experts.{e}.{name}_proj" for e in range(4) for name in ("gate", "up", "down")]
    assert len(tensors) == 2 * len(modules)
    for module in modules:
        a, b = (tensors[f"base_model.model.model.layers.0.{module}.lora_{x}.weight"] for x in "AB")
        assert len(a) == len(b.T) == 3 and (b @ a).any() == module.endswith(("q_proj", "up_proj"))
    adapter = model.stacks[0].block.layers[0].moe.experts.w_up_lora
    a, b = (tensors[f"base_model.model.model.layers.0.{modules[-2]}.lora_{x}.weight"] for x in "AB")
    np.testing.assert_array_equal(a.T, adapter.a.get_value()[0, 3])
    np.testing.assert_array_equal(b.T, adapter.b.get_value()[0, 3])


GRANITE = {"logit_scale": 0.5}


@pytest.mark.parametrize(
    ("options", "layout", "expert", "refusing"),
    [
        ({"qk_norm": "head"}, "peft", "mlp.experts.0.up_proj", []),
        ({}, "peft", "block_sparse_moe.experts.0.w3", ["SGLang"]),
        ({}, "servers", "block_sparse_moe.experts.0.w3", ["PEFT"]),
        (GRANITE, "peft", "block_sparse_moe.experts.base_layer", ["vLLM", "SGLang"]),
        (GRANITE, "servers", "block_sparse_moe.experts.0.up_proj", ["PEFT"]),
    ],
)
def test_a_layout_says_what_cannot_load_it(options, layout, expert, refusing):
    model = adapted(random_model(num_layers=1, **options))
    config, tensors = peft_adapter(model, layout)
    assert f"base_model.model.model.layers.0.{expert}.lora_A.weight" in tensors
    base = Source((("config.json", dump_json(to_settings(model.config, {}))),))
    assert [line.split()[0] for line in adapter_notices(base, config)] == refusing
    if "vLLM" not in refusing:
        assert "--max-lora-rank 32" in adapter_notices(base, config | {"r": 24})[-1]


def test_no_other_layout_is_advised_where_only_a_merged_model_would_run(tmp_path):
    model = adapted(from_hf(save(tmp_path, "granitemoehybrid")))
    notices = adapter_notices(read_source(tmp_path), peft_adapter(model)[0])
    assert [line.split()[0] for line in notices] == ["vLLM", "SGLang"]
    assert all("merged model" in line and "--layout" not in line for line in notices)


def test_the_layouts_of_ungated_experts_are_told_apart(tmp_path):
    model = adapted(from_hf(save(tmp_path, "nemotron_h")))
    for layout, refusing in {"peft": ["vLLM", "SGLang"], "servers": ["PEFT"]}.items():
        notices = adapter_notices(read_source(tmp_path), peft_adapter(model, layout)[0])
        assert [line.split()[0] for line in notices] == refusing


def test_each_export_refuses_the_other_s_model(tmp_path):
    with pytest.raises(UsageError, match=r"Export merge_lora\(model\)"):
        to_hf(adapted(random_model()), tmp_path)
    with pytest.raises(UsageError, match="with the adapters of add_lora"):
        to_peft(random_model(), tmp_path)


def test_a_square_expert_s_update_is_exported_in_its_orientation(tmp_path):
    base = random_model(d_model=2, d_hidden=2, num_heads=1, num_layers=1, num_experts=2)
    model = add_lora(jax.tree.map(np.zeros_like, base), 1, targets="down", rngs=nnx.Rngs(0))
    adapter = model.stacks[0].block.layers[0].moe.experts.w_down_lora
    adapter.a.set_value(np.float32([[[[0], [0]], [[1], [0]]]]))
    adapter.b.set_value(np.float32([[[[0, 0]], [[0, 3]]]]))
    to_hf(merge_lora(model), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    experts = "model.layers.0.block_sparse_moe.experts"
    first, second = (tensors[f"{experts}.{number}.w2.weight"] for number in (0, 1))
    assert not first.any() and [(second @ x).tolist() for x in np.eye(2)] == [[0, 6], [0, 0]]
