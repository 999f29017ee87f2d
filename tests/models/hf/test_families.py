"""Every family against transformers: logits, every gradient, and export."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

pytest.importorskip("transformers")

import torch

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.run.job import prepare
from jaxmoe.mesh import make_mesh
from jaxmoe.models import from_hf, lm_loss, read_config, to_hf
from jaxmoe.models.hf.settings import to_config, to_settings
from jaxmoe.testing import relative_error
from jaxmoe.training import Trainer
from parity.pretrained.checkpoint import gradient_errors, logits_and_gradients
from parity.reference.pretrained import load, trace
from tests.models.checkpoints import (
    BASE,
    CASES,
    OWN_PARTS,
    batch,
    bits,
    distinct_cases,
    edit_settings,
    edit_tensors,
    save,
    settings,
)
from tests.models.tiny import random_model, run

TOLERANCE = 1e-4
BATCH = batch()
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
QUICK = ("qwen2_moe", "olmoe", "granitemoe", "gpt_oss", "deepseek_v3")  # the least alike


def assert_gradients_match(model, grads, theirs):
    errors = gradient_errors(model, grads, theirs.gradients)
    assert {name: e for name, e in errors.items() if e > TOLERANCE} == {}


@pytest.mark.parametrize("case", [case if case in QUICK else slow(case) for case in CASES])
def test_logits_and_gradients_on_one_device(case, tmp_path):
    theirs = trace(save(tmp_path, case), **BATCH)
    model = from_hf(tmp_path, remat="none")
    logits, grads = logits_and_gradients(model, **BATCH, routes=None)
    assert relative_error(logits, theirs.logits) < TOLERANCE
    assert_gradients_match(model, grads, theirs)


@pytest.mark.slow
def test_the_gradients_of_strong_decays_match(tmp_path):
    save(tmp_path, "qwen3_next", num_hidden_layers=1, layer_types=["linear_attention"])
    rates = np.log(np.linspace(4, 16, 6, dtype=np.float32))  # as transformers initialises them
    edit_tensors(tmp_path, {"model.layers.0.linear_attn.A_log": rates})
    rows, model = batch(2, 48), from_hf(tmp_path, remat="none")
    _, grads = logits_and_gradients(model, **rows, routes=None)
    assert max(gradient_errors(model, grads, trace(tmp_path, **rows).gradients).values()) < 1e-5


@pytest.mark.parametrize(
    "case", [case if case == "mixtral" else slow(case) for case in distinct_cases(but=OWN_PARTS)]
)
def test_logits_and_gradients_on_a_mesh(case, tmp_path):
    theirs, mesh = trace(save(tmp_path, case), **BATCH), make_mesh(2, 2)
    model = from_hf(tmp_path, mesh)
    with jax.set_mesh(mesh):
        logits = jax.jit(lambda model: model(BATCH["tokens"])[0])(model)
    assert relative_error(logits, theirs.logits) < TOLERANCE
    loss = functools.partial(lm_loss, balance_coef=0.0)
    trainer = Trainer(model, loss, optax.sgd(1.0), mesh=mesh, zero=list(CASES).index(case) % 4)
    assert_gradients_match(model, trainer.gradients(trainer.init(0), BATCH)[1], theirs)


SHARDED, FUSED = {"max_shard_size": "8KB"}, {"save_original_format": False}
LAYOUTS = [
    *(slow(case, "bfloat16", SHARDED) for case in CASES),
    *(slow(case, "float32", FUSED) for case in ("qwen2_moe", "olmoe", "gpt_oss", "deepseek_v3")),
    slow("minimax_m2", "float32", FUSED),
    ("mixtral", "float16", FUSED | SHARDED),
    ("granitemoe", "bfloat16", FUSED),
]


@pytest.mark.parametrize(("case", "dtype", "saving"), LAYOUTS)
def test_import_then_export_gives_the_same_bits(case, dtype, saving, tmp_path):
    source, out = save(tmp_path / "in", case, dtype=dtype, saving=saving), tmp_path / "out"
    to_hf(from_hf(source), out)
    assert bits(out) == bits(source)
    assert read_config(out) == read_config(source)
    load(out)  # refuses missing and unexpected keys


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_model_with_no_source_finds_its_family(case, tmp_path):
    changes = {"rope_parameters": None} if case in ("deepseek_v2", "deepseek_v3") else {}
    source, out = save(tmp_path / "in", case, **changes), tmp_path / "out"
    model = from_hf(source)
    model.source = None
    to_hf(model, out)
    assert settings(out)["model_type"] == CASES[case][0]
    before, after = (trace(path, **BATCH, gradients=False).logits for path in (source, out))
    assert relative_error(after, before) < 1e-6


@pytest.mark.parametrize(
    ("options", "family"),
    [
        ({"num_experts": 0, "num_heads": 3, "head_dim": 4}, "mistral"),
        ({"qk_norm": "projection", "clip_qkv": 1}, "olmoe"),
    ],
)
def test_an_export_passes_transformers_own_checks(options, family, tmp_path):
    to_hf(model := random_model(**options), tmp_path)
    assert settings(tmp_path)["model_type"] == family
    theirs = trace(tmp_path, **BATCH, gradients=False)
    assert relative_error(run(model, BATCH["tokens"])[0], theirs.logits) < TOLERANCE


@pytest.mark.parametrize("kind", sorted({kind for kind, _ in CASES.values()}))
def test_keys_left_out_mean_what_they_do_in_transformers(kind, tmp_path):
    import transformers

    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}.")
    sizes = ("intermediate_size", "_experts", "_rank", "_head_dim", "vocab_size", "hidden_size")
    # transformers' own defaults for these two do not give a working model.
    own = {"deepseek_v2": {"num_experts_per_tok": 2}, "glm4_moe": {"head_dim": 8}}.get(kind, {})
    own |= {"hidden_size_per_layer_input": 0} if kind == "gemma4_text" else {}
    transformers.AutoConfig.for_model(kind, **own).save_pretrained(tmp_path)
    full = read_config(tmp_path)
    needed = (*sizes, *own, "num_hidden_layers", "num_attention_heads", "model_type")
    edit_settings(tmp_path, *(key for key in settings(tmp_path) if not key.endswith(needed)))
    assert to_settings(read_config(tmp_path), {}) == to_settings(full, {})


@pytest.mark.slow
def test_kimi_is_deepseek_with_a_tokenizer_that_needs_converting(tmp_path):
    source, out = save(tmp_path / "in", "deepseek_v3_plain"), tmp_path / "out"
    edit_settings(source, model_type="kimi_k2", auto_map={"AutoConfig": "own.Config"})
    (source / "tiktoken.model").write_text("YQ== 0\n")
    model, theirs = from_hf(source), trace(source, **BATCH, gradients=False)
    assert relative_error(run(model, BATCH["tokens"])[0], theirs.logits) < TOLERANCE
    text = tmp_path / "text.txt"
    text.write_text("Some text.\n")
    with pytest.raises(UsageError, match=r"has tiktoken\.model and no .*convert_tiktoken_to_fast"):
        prepare(load_config(None, {"init": str(source), "data.path": str(text)}))
    to_hf(model, out)
    assert (settings(out)["model_type"], bits(out)) == ("deepseek_v3", bits(source))
    assert (out / "tiktoken.model").is_file()


@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        ("deepseek_v2", "norm_topk_prob", True),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("glm4_moe_lite", "mlp_layer_types", ["dense"]),
        ("minimax_m2", "shared_intermediate_size", 8),
    ],
)
def test_a_setting_that_transformers_would_pass_over_is_refused(case, setting, value):
    kind, own = CASES[case]
    with pytest.raises(UsageError, match=setting):
        to_config(BASE | own | {"model_type": kind, setting: value})


def test_minimax_s_rotary_dim_is_a_share_of_the_head():
    kind, own = CASES["minimax_m2"]
    assert to_config(BASE | own | {"model_type": kind}).rope_dim == own["rotary_dim"]


def test_old_and_new_spellings_agree(tmp_path):
    new = read_config(
        save(tmp_path, "qwen3_moe", rope_parameters=CASES["qwen3"][1]["rope_parameters"])
    )
    old = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    edit_settings(
        tmp_path,
        *("rope_parameters", "num_local_experts", "dtype"),
        **{"rope_scaling": old, "rope_theta": 30, "num_experts": 6, "torch_dtype": "float32"},
    )
    assert read_config(tmp_path) == new
    assert new.rope != dataclasses.replace(new.rope, theta=1e4)


@pytest.mark.slow
def test_padding_and_the_balance_coefficient_mean_what_they_did(tmp_path):
    save(tmp_path, "mixtral", router_aux_loss_coef=0.2)
    tokens = BATCH["tokens"]
    mask = np.arange(tokens.shape[1]) >= np.array([0, 3, 0, 5])[:, None]
    # transformers shifts the labels itself, so it cannot score the last position.
    labels = np.where(mask & np.roll(mask, 1, 1), tokens, -100)
    labels[:, 0] = -100
    theirs = load(tmp_path)
    result = theirs(
        torch.tensor(tokens).long(),
        attention_mask=torch.tensor(mask).long(),
        labels=torch.tensor(labels).long(),
        output_router_logits=True,
    )
    result.loss.backward()

    model = from_hf(tmp_path, remat="none")
    coef = model.source.balance_coef
    assert coef == pytest.approx(0.2 * 3)
    ours = {"tokens": tokens, "labels": np.roll(labels, -1, 1), "mask": mask}
    value, grads = jax.jit(
        jax.value_and_grad(lambda m: lm_loss(m, ours, balance_coef=coef, pooled=True).value)
    )(model)
    assert value == pytest.approx(result.loss.item(), rel=1e-5)
    expected = {name: p.grad.numpy() for name, p in theirs.named_parameters()}
    assert max(gradient_errors(model, nnx.state(grads), expected).values()) < TOLERANCE
