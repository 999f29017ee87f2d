"""compressed-tensors' int4, and Kimi K2.5, which is released in it."""

import json

import numpy as np
import pytest

from jaxmoe.errors import UsageError
from jaxmoe.models import from_hf, to_hf
from jaxmoe.models.hf.quantised import dequantiser
from jaxmoe.models.hf.source import open_checkpoint
from jaxmoe.models.storage import formats_by_key
from jaxmoe.testing import relative_error
from tests.models.checkpoints import BASE, CASES, batch, edit_tensors, settings, tensors
from tests.models.hf.test_quantised import EXPERT, plain
from tests.models.quantising import int4_scheme, to_int4
from tests.models.tiny import run

ONE_GROUP = int4_scheme(4)["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (int4_scheme(4, num_bits=8), "num_bits=8"),
        (int4_scheme(4, type="float"), "type='float'"),
        (int4_scheme(4, symmetric=False), "symmetric=False"),
        (int4_scheme(4, strategy="channel"), "strategy='channel'"),
        (int4_scheme(4, actorder="group"), "actorder='group'"),
        (int4_scheme(-1), r"group_size=\[-1\]"),
        (int4_scheme(4) | {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        (int4_scheme(4) | {"transform_config": {"config_groups": {}}}, "transform_config="),
        (int4_scheme(4) | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (int4_scheme(4) | {"config_groups": None}, r"group_size=\[\]"),
        (
            int4_scheme(4) | {"config_groups": {"a": ONE_GROUP | {"input_activations": {"a": 8}}}},
            "input_activations=",
        ),
    ],
)
def test_the_other_schemes_are_refused_by_name(scheme, message):
    with pytest.raises(UsageError, match=message):
        dequantiser({"quantization_config": scheme})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EXPERT}_scale": None}, "are missing"),
        ({f"{EXPERT}_scale": np.ones((12, 2), np.float32)}, r"needs scales of \[12, 4\]"),
        ({f"{EXPERT}_scale": np.full((12, 4), np.inf, np.float32)}, "a scale is inf"),
        ({f"{EXPERT}_zero_point": np.ones((2, 4), np.int32)}, "not part of a symmetric int4"),
    ],
)
def test_damaged_tensors_are_named(changes, message, tmp_path):
    to_int4(folder := plain(tmp_path / "in"), 4)
    edit_tensors(folder, changes)
    with pytest.raises(UsageError, match=message):
        open_checkpoint(folder)[1][EXPERT].read()


@pytest.mark.slow
def test_the_package_decompresses_to_the_same_values(tmp_path):
    package = pytest.importorskip("compressed_tensors")
    from safetensors.torch import load_file

    to_int4(folder := plain(tmp_path / "in"), 4)
    stored, ours = load_file(folder / "model.safetensors"), open_checkpoint(folder)[1]
    scheme = package.quantization.QuantizationScheme(**ONE_GROUP)
    for name in (name for name in ours if ".experts." in name):
        parts = {f"weight_{p}": stored[f"{name}_{p}"] for p in ("packed", "scale", "shape")}
        parts["weight_scale"] = parts["weight_scale"].float()
        theirs = package.compressors.PackedQuantizationCompressor.decompress(parts, scheme)
        np.testing.assert_array_equal(ours[name].read(), theirs["weight"].numpy())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Only the text model")
def test_kimi_k2_5_loads_packed_and_returns_to_transformers_whole(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    kind = getattr(transformers, "Kimi_K25ForConditionalGeneration", None)
    if kind is None:
        pytest.skip("this transformers has no Kimi K2.5")
    text = BASE | CASES["deepseek_v3"][1] | {"moe_intermediate_size": 12, "model_type": "kimi_k2"}
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
    config = transformers.Kimi_K25Config(
        text_config=json.loads(json.dumps(text)),
        vision_config=vision | {"num_attention_heads": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        projection_hidden_size=8,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    kind(config).save_pretrained(release := tmp_path / "release")
    # transformers saves some tensors under other names than the release's, which vLLM reads.
    renamed = {
        name.replace(".model.blocks.", ".model.layers.").replace("model.mm_", "mm_"): tensor
        for name, tensor in tensors(release).items()
    }
    edit_tensors(release, dict.fromkeys(tensors(release)) | renamed)
    expected = tensors(release) | to_int4(release, 4)
    assert "language_model.lm_head.weight" in expected

    model = from_hf(release, packed=True)
    assert {key.name.rpartition("/")[0] for key in formats_by_key(model)} == {"moe/experts"}
    to_hf(model, out := tmp_path / "out")
    np.testing.assert_equal(tensors(out), expected)
    assert settings(out)["model_type"] == "kimi_k25"
    assert "quantization_config" not in json.dumps(settings(out))
    theirs, info = kind.from_pretrained(
        out, experts_implementation="eager", output_loading_info=True
    )
    assert not any(info.values())
    tokens = batch()["tokens"]
    logits = theirs(torch.tensor(tokens).long()).logits.detach().numpy()
    assert relative_error(run(model, tokens)[0], logits) < 1e-4
