"""Block FP8 and MXFP4 checkpoints: their values, their plain export, and what is refused."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file

from jaxmoe.errors import UsageError
from jaxmoe.mesh import make_mesh
from jaxmoe.models import Latent, from_hf, read_config, read_source, to_hf
from jaxmoe.models.hf.source import open_checkpoint
from jaxmoe.models.weights import Key, weight_reader
from jaxmoe.routing import TopK
from tests.models.checkpoints import bits, edit_settings, save, settings, tensors
from tests.models.quantising import to_fp8, to_mxfp4
from tests.models.tiny import jaxmoe, random_model

EXPERT = "model.layers.0.block_sparse_moe.experts.2.w1.weight"
DOWN = "model.layers.0.mlp.experts.down_proj"
FP8 = ml_dtypes.float8_e4m3fn
GPT_OSS = {"activation": "clamped_swiglu", "sinks": True, "d_model": 64, "d_hidden": 32}
GPT_OSS |= dict.fromkeys(("mlp_bias", "router_bias", "qkv_bias", "out_bias"), True)
TYPES = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "U8": np.uint8, "F8_E4M3": FP8}
TYPES |= {"I32": np.int32}


def plain(folder, **options):
    to_hf(random_model(num_layers=1, **options), folder, dtype="bf16")
    return folder


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    fp8, mxfp4 = (tmp_path_factory.mktemp(name) for name in ("fp8", "mxfp4"))
    to_fp8(plain(fp8), [5, 6])
    to_mxfp4(plain(mxfp4, **GPT_OSS))
    return {"fp8": fp8, "mxfp4": mxfp4}


def edited(original, folder, changes):
    """Copy a checkpoint with some tensors replaced. safetensors cannot read FP8 into NumPy."""
    file = shutil.copytree(original, folder) / "model.safetensors"
    found = {
        name: np.frombuffer(t["data"], TYPES[t["dtype"]]).reshape(t["shape"])
        for name, t in deserialize(file.read_bytes())
    }
    save_file({name: t for name, t in (found | changes).items() if t is not None}, file)
    return folder


def assert_exports(folder, expected, out, mesh=None):
    to_hf(from_hf(folder, mesh), out)
    assert bits(out) == {name: (t.dtype, t.shape, t.tobytes()) for name, t in expected.items()}
    assert "quantization_config" not in settings(out)
    assert read_config(out) == read_config(folder)


# The matrices have 8, 12 or 16 rows. Two blocks of 10 must not be taken for two of 8.
@pytest.mark.parametrize(
    ("block", "scale_dtype", "options"),
    [
        ([10, 5], np.float32, {}),
        ([128, 128], ml_dtypes.bfloat16, {}),
        ([7, 10], np.uint8, {"logit_scale": 0.5}),  # Granite, whose experts share their tensors
    ],
)
def test_fp8_is_each_value_times_its_block_s_scale(block, scale_dtype, options, tmp_path):
    before = tensors(folder := plain(tmp_path / "in", **options))
    values = to_fp8(folder, block, scale_dtype)
    assert_exports(folder, before | values, tmp_path / "out", make_mesh(2, 2))
    assert settings(tmp_path / "out")["dtype"] == "float32"


def test_prediction_layers_reach_the_export_dequantised(tmp_path):
    deepseek = {"router": TopK(2, "sigmoid", bias_rate=0.0), "latent": Latent(6, 4, 4)}
    before = tensors(folder := plain(tmp_path / "in", **deepseek, num_kv_heads=None, mtp_layers=1))
    expected = before | to_fp8(folder, [5, 6])
    assert_exports(folder, expected, tmp_path / "out")
    source = read_source(folder)
    assert source == read_source(folder)
    source.save(tmp_path / "source")  # as a run keeps them
    shutil.rmtree(folder)
    (kept,) = read_source(tmp_path / "source").prediction_layers
    layer = {name: tensor for name, tensor in expected.items() if ".layers.1." in name}
    np.testing.assert_equal({name: tensor.read() for name, tensor in kept.items()}, layer)


def test_mxfp4_is_exact_in_bf16(tmp_path):
    before = tensors(folder := plain(tmp_path / "in", **GPT_OSS))
    assert_exports(folder, before | to_mxfp4(folder), tmp_path / "out", make_mesh(2, 2))


def test_a_square_mxfp4_matrix_is_not_transposed(tmp_path):
    to_mxfp4(folder := plain(tmp_path / "in", **GPT_OSS | {"d_model": 32}))
    blocks, scales = np.zeros((4, 32, 1, 16), np.uint8), np.zeros((4, 32, 1), np.uint8)
    blocks[1, 0, 0, :2], scales[1, 0, 0] = (0x21, 0xF7), 128
    folder = edited(folder, tmp_path / "one", {f"{DOWN}_blocks": blocks, f"{DOWN}_scales": scales})
    expected = np.zeros((4, 32, 32), np.float32)
    expected[1, :4, 0] = 1, 2, 12, -12  # inputs 0 to 3 reach output 0
    model = from_hf(folder)
    np.testing.assert_array_equal(weight_reader(model)(Key(0, "moe/experts/w_down")), expected)
    to_hf(model, tmp_path / "out")
    np.testing.assert_array_equal(tensors(tmp_path / "out")[DOWN].astype(np.float32), expected)


def test_a_converted_release_may_keep_its_quantization_config(tmp_path):
    edit_settings(folder := plain(tmp_path / "in"), quantization_config={"quant_method": "fp8"})
    assert_exports(folder, tensors(folder), tmp_path / "out")


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method='gptq' is not supported"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors with format=None"),
        ({"load_in_4bit": True}, "'load_in_4bit': True} is not supported"),
        ("fp8", "must be a JSON object"),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_block_size=None"),
        ({"quant_method": "fp8", "weight_block_size": [0, 4]}, r"weight_block_size=\[0, 4\]"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "activation_scheme='static'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"quant_method": "fp8"}, r"needs scales of \[1, 1\]"),
        ({"quant_method": "mxfp4"}, "is not part of an MXFP4 matrix"),
        (None, "config.json has no quantization_config"),
    ],
)
def test_another_scheme_is_refused_by_name(scheme, message, originals, tmp_path):
    folder = shutil.copytree(originals["fp8"], tmp_path / "in")
    edit_settings(folder, quantization_config=scheme)
    with pytest.raises(UsageError, match=message):
        from_hf(folder)
    assert read_config(folder) == read_config(originals["fp8"])  # a plan needs no weights


SCALE, SCALES, BLOCKS = f"{EXPERT}_scale_inv", f"{DOWN}_scales", f"{DOWN}_blocks"


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("fp8", {SCALE: None}, f"its scales, {SCALE}, are missing"),
        ("fp8", {SCALE: np.ones((3, 2), np.float32)}, r"is \[3, 2\] .* needs scales of \[3, 3\]"),
        ("fp8", {SCALE: np.ones((3, 3), np.int32)}, "in I32"),
        ("fp8", {SCALE: np.full((3, 3), np.nan, np.float32)}, f"{SCALE} .* a scale is nan"),
        ("fp8", {SCALE: np.full((3, 3), -1, np.float32)}, "a scale is -1"),
        ("fp8", {SCALE: np.full((3, 3), 255, np.uint8)}, "a scale is nan"),
        ("fp8", {EXPERT: np.ones((12, 16), np.float32)}, f"{SCALE} .* not part of an FP8 matrix"),
        ("fp8", {EXPERT: np.ones((12, 16), ml_dtypes.float8_e5m2)}, "F8_E5M2|not part of an FP8"),
        ("mxfp4", {SCALES: None}, f"its scales, {SCALES}, are missing"),
        ("mxfp4", {BLOCKS: None}, f"{SCALES} .* not part of an MXFP4 matrix"),
        ("mxfp4", {SCALES: np.full((4, 64, 1), 255, np.uint8)}, f"{SCALES} .* a scale is nan"),
        ("mxfp4", {SCALES: np.ones((4, 1, 64), np.uint8)}, r"needs scales of \[4, 64, 1\]"),
        ("mxfp4", {BLOCKS: np.ones((4, 64, 16), np.uint8)}, "but MXFP4 is"),
        ("mxfp4", {DOWN: np.ones((4, 32, 64), np.float32)}, f"has both {DOWN} and"),
    ],
)
def test_damaged_scales_are_named(scheme, changes, message, originals, tmp_path):
    with pytest.raises(UsageError, match=message):
        from_hf(edited(originals[scheme], tmp_path / "in", changes))


def test_upcycling_says_that_its_export_is_plain(tmp_path, capsys):
    values = to_fp8(plain(tmp_path / "in", num_experts=0), [5, 6])
    assert jaxmoe("upcycle", tmp_path / "in", tmp_path / "out", "--experts", 4) == 0
    assert "came quantised (fp8). The export is not" in capsys.readouterr().out
    assert "quantization_config" not in settings(tmp_path / "out")
    gate = values["model.layers.0.mlp.gate_proj.weight"]
    np.testing.assert_array_equal(tensors(tmp_path / "out")[EXPERT], gate)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "mxfp4"])
def test_transformers_dequantises_to_the_same_values(scheme, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("accelerate", reason="transformers' quantisers need it")
    from parity.reference.pretrained import load

    if scheme == "fp8":  # in blocks that divide every matrix, as transformers needs
        to_fp8(folder := save(tmp_path / "in", "mixtral"), [4, 2])
        asked = transformers.FineGrainedFP8Config(dequantize=True)
    else:
        to_mxfp4(folder := save(tmp_path / "in", "gpt_oss", hidden_size=32, intermediate_size=32))
        asked = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=asked
    )
    to_hf(from_hf(folder), tmp_path / "out")
    expected = {name: tensor.float() for name, tensor in theirs.state_dict().items()}
    torch.testing.assert_close(dict(load(tmp_path / "out").state_dict()), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_the_parity_command_reads_blocks_that_transformers_cannot(originals, capsys):
    pytest.importorskip("transformers")
    from parity.pretrained.command import command
    from parity.reference.quantised import plain_folder

    command(str(originals["fp8"]), length=8, gradients=False)
    assert "Passed all" in capsys.readouterr().out
    with plain_folder(originals["mxfp4"]) as folder:
        ours = {name: t.read() for name, t in open_checkpoint(originals["mxfp4"])[1].items()}
        np.testing.assert_equal(tensors(folder), ours)
