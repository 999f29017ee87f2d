"""Families that users add: registered, from an entry point, and inside a multimodal release."""

import dataclasses
import json
import shutil

import pytest

from jaxmoe.errors import UsageError
from jaxmoe.models import Names, from_hf, read_config, register_family, to_hf
from jaxmoe.models.hf.families import ENTRY_POINTS, FAMILIES
from jaxmoe.models.hf.families.family import Multimodal, Tensor
from tests.models.checkpoints import bits, edit_settings, edit_tensors, settings, tensors
from tests.models.tiny import random_model

NORM = Tensor("ln.weight", lambda shape: (1, *shape), lambda tensor: tensor[0])
ACME = dataclasses.replace(
    FAMILIES["mixtral"],
    model_type="acme",
    names=Names(
        block="ffn",
        each=("w1", "w3", "w2"),
        others={"attention/out/kernel": "dense.weight", "mlp_norm/scale": NORM},
    ),
    multimodal=Multimodal("acme_vl", "model.language_model.", {"the eyes": "model.visual."}),
)
RENAMES = {"block_sparse_moe": "ffn", "self_attn.o_proj": "dense", "post_attention_layernorm": "ln"}


@pytest.fixture(autouse=True)
def forget_acme():
    yield
    FAMILIES.pop("acme", None)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    to_hf(random_model(), folder := tmp_path_factory.mktemp("mixtral"))
    return folder


@pytest.fixture
def acme(mixtral, tmp_path):
    folder, changes = shutil.copytree(mixtral, tmp_path / "acme"), {}
    for name, tensor in tensors(mixtral).items():
        for old, new in RENAMES.items():
            if old in name:
                renamed = name.replace(old, new)
                changes |= {name: None, renamed: tensor[None] if new == "ln" else tensor}
    edit_tensors(folder, changes)
    edit_settings(folder, model_type="acme")
    return folder


def test_a_registered_family_is_read_and_written_under_its_own_names(mixtral, acme, tmp_path):
    with pytest.raises(UsageError, match=r"model_type='acme' is not supported.*extending\.md"):
        from_hf(acme)
    register_family(ACME)
    to_hf(model := from_hf(acme), tmp_path / "same")
    assert bits(tmp_path / "same") == bits(acme)
    model.source = None
    to_hf(model, tmp_path / "plain")
    assert bits(tmp_path / "plain") == bits(mixtral)


def test_a_multimodal_release_is_read_as_its_text_model_and_exported_whole(acme, tmp_path):
    register_family(ACME)
    release, stored = shutil.copytree(acme, tmp_path / "release"), tensors(acme)
    inner = {name.replace("model.", "model.language_model."): t for name, t in stored.items()}
    eyes = {"model.visual.weight": stored["model.norm.weight"]}
    edit_tensors(release, dict.fromkeys(stored) | inner | eyes)
    outer = {"model_type": "acme_vl", "text_config": settings(acme), "vision_config": {}}
    (release / "config.json").write_text(json.dumps(outer))
    assert read_config(release) == read_config(acme)
    with pytest.warns(UserWarning, match=r"copied to an export: the eyes, model\.visual\.weight"):
        model = from_hf(release)
    to_hf(model, tmp_path / "out")
    assert bits(tmp_path / "out") == bits(release)
    assert read_config(tmp_path / "out") == read_config(release)
    model.source = dataclasses.replace(model.source, carried=())
    to_hf(model, tmp_path / "text")
    assert (bits(tmp_path / "text"), settings(tmp_path / "text")) == (bits(acme), settings(acme))
    edit_settings(release, "text_config")
    with pytest.raises(UsageError, match=r"text_config.* is missing"):
        read_config(release)


def test_an_installed_package_brings_its_family(mixtral, acme, tmp_path, monkeypatch):
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{ENTRY_POINTS}]\nacme = {__name__}:ACME\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert read_config(acme) == read_config(mixtral)


def test_only_a_family_with_a_new_name_is_registered():
    with pytest.raises(UsageError, match="'mixtral' is built in"):
        register_family(dataclasses.replace(ACME, model_type="mixtral"))
    with pytest.raises(UsageError, match="takes a Family, not a dict"):
        register_family({})
