"""Checkpoints that are held packed: as they were released, or with their experts in NF4."""

from collections import Counter

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxmoe.errors import UsageError
from jaxmoe.layers.nf4 import pack_experts
from jaxmoe.mesh import make_mesh
from jaxmoe.models import Latent, from_hf, read_config, read_source, to_hf
from jaxmoe.models.hf import files
from jaxmoe.models.storage import formats_by_key, with_packed_shapes
from jaxmoe.models.weights import Key, abstract_model
from jaxmoe.routing import TopK
from tests.models.checkpoints import bits, tensors
from tests.models.hf.test_quantised import GPT_OSS, edited, plain
from tests.models.quantising import to_fp8, to_int4, to_mxfp4
from tests.models.tiny import random_model, weights

slow = pytest.mark.slow
GRANITE = {"logit_scale": 0.5}  # whose experts are fused
DEEPSEEK = {"router": TopK(2, "sigmoid", bias_rate=0.0), "latent": Latent(6, 4, 4, 6)}
DEEPSEEK |= {"num_kv_heads": None, "mtp_layers": 1, "shared_hidden": 12}


@pytest.fixture
def reads(monkeypatch):
    """Count the reads of each part of a file."""
    counts, read = Counter(), files._read_tensor

    def counting(file, size, offset, shape, dtype, expert=None):
        counts[file, offset, expert] += 1
        return read(file, size, offset, shape, dtype, expert)

    monkeypatch.setattr(files, "_read_tensor", counting)
    return counts


@pytest.mark.parametrize(
    ("options", "quantise", "count"),
    [
        (GPT_OSS, to_mxfp4, 3),
        pytest.param({}, lambda folder: to_int4(folder, 4), 3, marks=slow),
        pytest.param({}, lambda folder: to_fp8(folder, [5, 6], ml_dtypes.bfloat16), 7, marks=slow),
        pytest.param(GRANITE, lambda folder: to_fp8(folder, [7, 10], np.uint8), 7, marks=slow),
        pytest.param(DEEPSEEK, lambda folder: to_fp8(folder, [5, 6]), 2 * 11 + 1, marks=slow),
    ],
)
def test_a_release_is_held_packed_with_no_loss(options, quantise, count, tmp_path, reads):
    before = tensors(folder := plain(tmp_path / "in", **options))
    expected = before | quantise(folder)
    model = from_hf(folder, make_mesh(2, 2), packed=True, mtp_layers=options.get("mtp_layers", 0))
    assert len(formats_by_key(model)) == count
    assert set(reads.values()) == {1}
    assert read_config(folder).storage == read_source(folder).config.storage == model.config.storage
    to_hf(model, tmp_path / "out")
    assert bits(tmp_path / "out") == {
        n: (t.dtype, t.shape, t.tobytes()) for n, t in expected.items()
    }


@pytest.mark.parametrize("options", [GRANITE, pytest.param({}, marks=slow)])
def test_nf4_is_of_the_stored_values_whatever_the_dtype(options, tmp_path, reads):
    to_hf(expected := random_model(num_layers=1, **options), tmp_path)
    pack_experts(expected)
    mesh = make_mesh(2, 2)
    with jax.set_mesh(mesh):
        found = weights(from_hf(tmp_path, mesh, dtype="bf16", quantize="nf4"))
    assert set(reads.values()) == {1}
    experts = {path: x for path, x in weights(expected).items() if "experts" in path}
    assert len(experts) == 6
    np.testing.assert_equal({path: found[path] for path in experts}, experts)


@slow
def test_an_fp8_release_takes_nf4_for_its_experts_alone(tmp_path):
    to_fp8(folder := plain(tmp_path / "in"), [5, 6])
    model, expected = from_hf(folder, quantize="nf4", offload=True), from_hf(folder)
    assert Counter(held.codes for held in formats_by_key(model).values()) == {"nf4": 3, "e4m3": 4}
    pack_experts(expected)
    for path, array in weights(expected).items():
        if "experts" in path:
            np.testing.assert_array_equal(weights(model)[path], array)


def test_a_process_reads_only_its_own_experts(tmp_path, reads, monkeypatch):
    to_mxfp4(folder := plain(tmp_path / "in", **GPT_OSS))
    monkeypatch.setattr("jaxmoe.models.hf.load.assemble", lambda model, read, *_: read)
    read = from_hf(folder, packed=True)
    for name in ("w_gate", "w_gate_scales", "w_up", "w_up_scales"):
        assert len(read(Key(0, f"moe/experts/{name}"), slice(1, 3))) == 2
    assert sorted(expert for *_, expert in reads.elements()) == [1, 1, 2, 2]  # codes and scales


def test_what_nf4_cannot_improve_is_refused_before_a_weight_is_read(tmp_path, reads):
    to_mxfp4(folder := plain(tmp_path / "in", **GPT_OSS))
    with pytest.raises(UsageError, match="released in 4 bits"):
        from_hf(folder, quantize="nf4")
    with pytest.raises(UsageError, match="quantize must be"):
        from_hf(folder, quantize="int8")
    assert not reads


@slow
def test_a_stack_with_an_unquantised_layer_is_widened_with_a_warning(tmp_path):
    to_hf(random_model(num_layers=2), folder := tmp_path / "in")
    values, name = to_fp8(folder, [5, 6]), "model.layers.1.self_attn.o_proj.weight"
    folder = edited(folder, tmp_path / "mixed", {name: values[name], f"{name}_scale_inv": None})
    with pytest.warns(UserWarning, match=r"held widened: model\.layers\.0\.self_attn\.o_proj"):
        model = from_hf(folder, packed=True)
    assert len(formats_by_key(model)) == 12
    to_hf(model, tmp_path / "out")
    np.testing.assert_equal({name: tensors(tmp_path / "out")[name] for name in values}, values)


@pytest.mark.parametrize(
    ("options", "quantise"),
    [
        (GPT_OSS, to_mxfp4),
        ({}, lambda folder: to_int4(folder, 4)),
        ({}, lambda folder: to_fp8(folder, [5, 6])),
        ({}, lambda _: None),
    ],
)
def test_without_weights_the_config_declares_the_storage(options, quantise, tmp_path):
    quantise(folder := plain(tmp_path / "in", **options))
    found = read_config(folder).storage
    read_source(folder).save(tmp_path / "source")
    (folder / "model.safetensors").unlink()
    for config in (read_config(folder), read_source(tmp_path / "source").config):
        assert set(found.formats) <= set(config.storage.formats)
        held = formats_by_key(with_packed_shapes(abstract_model(config)))
        assert len(held) == len(found.formats)
        assert found.formats or config.storage.expert_dtype == found.expert_dtype == "bf16"
