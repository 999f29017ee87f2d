"""LoRA runs on a packed base: they train, resume, open and export as one model."""

import json
import shutil
from types import SimpleNamespace

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxmoe import Checkpoints, UsageError
from jaxmoe.experiments.config import build, load_config
from jaxmoe.experiments.run import load, train
from jaxmoe.experiments.trained.export import export_run
from jaxmoe.experiments.trained.loading import default_precision
from jaxmoe.layers.adapter import is_base
from jaxmoe.layers.host_arrays import is_on_host
from jaxmoe.layers.nf4 import pack_experts
from jaxmoe.layers.packed import widened
from jaxmoe.layers.state import variables
from jaxmoe.models import from_hf, to_hf
from jaxmoe.models.storage import formats_by_key
from jaxmoe.testing import relative_error
from tests.models.checkpoints import VOCAB, batch, edit_tensors, tensors
from tests.models.quantising import to_fp8
from tests.models.tiny import jaxmoe, random_model, run, weights

pytestmark = pytest.mark.slow
EXPERT = "model.layers.0.block_sparse_moe.experts.{}.{}.weight"
NF4_OF_0_3 = 0.33791524  # in a block whose largest value is 1


def config(folder, **options):
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(VOCAB, size=400))
    data = {"path": str(folder / "ids.npy"), "seq_len": 8, "batch_size": 4, "holdout": 0}
    common = {"init": str(folder / "base"), "steps": 2, "save_every": 1, "data": data}
    return load_config(None, common | {"optimizer.learning_rate": 0.01} | options)


@pytest.fixture(scope="module")
def nf4(tmp_path_factory):
    """Train on experts of 96 values, which blocks of 64 do not divide."""
    folder = tmp_path_factory.mktemp("nf4")
    to_hf(random_model(num_layers=1, d_model=8), folder / "base")
    down = np.full((8, 12), 0.3, np.float32)
    down[:, 0] = 1
    changes = {EXPERT.format(e, "w2"): down for e in range(4)}
    for expert, value in enumerate((0.01, 1)):
        changes[EXPERT.format(expert, "w1")] = np.full((12, 8), value, np.float32)
    edit_tensors(folder / "base", changes)
    lora = {"rank": 2, "quantize": "nf4", "offload": True}
    return train(config(folder, lora=lora, mesh="data=2,expert=2", zero=3), folder / "run")


def test_the_adapters_are_merged_into_the_quantised_base(nf4, tmp_path):
    assert jaxmoe("export", nf4.folder, tmp_path) == 0
    saved = Checkpoints(nf4.folder / "checkpoints").read()["params"]
    a, b = (next(x[0] for n, x in saved.items() if n.endswith(f"w_down_lora/{f}")) for f in "ab")
    base = np.where(np.arange(12) == 0, 1, NF4_OF_0_3)
    assert abs(a @ b).max() > 1e-3
    for e in range(4):
        found = tensors(tmp_path)[EXPERT.format(e, "w2")]
        np.testing.assert_allclose(found, base + 2 * (a[e] @ b[e]).T, atol=1e-6)


def test_a_merged_export_says_that_its_experts_are_rounded(nf4, tmp_path):
    lines = []
    export_run(nf4.folder, tmp_path, say=lines.append)
    assert any("NF4's rounding" in line for line in lines)


def test_an_adapter_names_its_base_in_which_no_block_spans_two_experts(nf4, tmp_path):
    lines = []
    export_run(nf4.folder, tmp_path / "out", adapter=True, say=lines.append)
    named = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    base = tmp_path / "out-base"
    assert named["base_model_name_or_path"] == str(base)
    assert any(f"jaxmoe export {nf4.folder} {base} --base" in line for line in lines)
    assert "quantize='nf4'" in (tmp_path / "out" / "README.md").read_text()
    assert jaxmoe("export", nf4.folder, base, "--base") == 0
    found = tensors(base)
    assert (found[EXPERT.format(0, "w1")] == np.float32(0.01)).all()
    assert (found[EXPERT.format(1, "w1")] == 1).all()
    np.testing.assert_allclose(found[EXPERT.format(0, "w2")][:, 1:], NF4_OF_0_3, atol=1e-7)


def test_peft_computes_the_trained_model_from_the_two_exports(nf4, tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    export_run(nf4.folder, tmp_path / "out", adapter=True)
    export_run(nf4.folder, tmp_path / "out-base", base=True)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path / "out", experts_implementation="eager"
    )
    tokens = batch()["tokens"]
    logits = theirs(torch.tensor(tokens).long()).logits.detach().numpy()
    assert relative_error(run(load(nf4.folder), tokens)[0], logits) < 1e-4


def test_eval_in_nf4_scores_the_base_that_a_run_trains_on(nf4, tmp_path, capsys):
    def loss(model, *flags):
        data = "--data", nf4.folder.parent / "ids.npy", "--set", "data.seq_len=8"
        assert jaxmoe("eval", model, *data, "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)["loss"]

    export_run(nf4.folder, tmp_path, base=True)
    original, expected = nf4.folder.parent / "base", loss(tmp_path)
    assert loss(original, "--set", "lora.quantize=nf4") == pytest.approx(expected, abs=1e-5)
    assert loss(original) != pytest.approx(expected, abs=1e-4)


def test_a_run_says_how_its_base_is_held(nf4):
    base = json.loads((nf4.folder / "run.json").read_text())["base"]
    held = variables(load(nf4.folder), is_base).values()
    sizes = [(is_on_host(x := param.get_value()), x.nbytes) for param in held]
    assert base == {
        "formats": ["nf4"],
        "bytes": sum(size for _, size in sizes),
        "offloaded": sum(size for on_host, size in sizes if on_host),
    }


def test_a_gpu_generates_in_the_precision_that_a_fine_tune_has(nf4):
    card = SimpleNamespace(platform="gpu", device_kind="NVIDIA L4", compute_capability="8.9")
    gpu, base = SimpleNamespace(devices=np.array([card])), nf4.folder.parent / "base"
    assert default_precision(nf4.folder, None, gpu) == "fp32"
    assert default_precision(base, None, gpu) == "bf16"
    assert default_precision(base, None, nf4.trainer.mesh) == "fp32"


def test_a_run_opens_on_the_base_that_it_trained_on(nf4):
    trained = nf4.trainer.model(nf4.state)
    assert len(formats_by_key(trained)) == 3
    opened = load(nf4.folder)
    np.testing.assert_equal(weights(opened), weights(trained))
    half = load(nf4.folder, dtype="fp16", offload=False)
    assert any(map(is_on_host, jax.tree.leaves(opened)))
    assert not any(map(is_on_host, jax.tree.leaves(half)))
    assert formats_by_key(half) == formats_by_key(trained)
    assert half.embed.embedding.dtype == np.float16


def test_a_run_on_a_widened_release_resumes_packed(tmp_path, monkeypatch):
    to_hf(random_model(num_layers=1), tmp_path / "base", dtype="bf16")
    values = to_fp8(tmp_path / "base", [5, 6], ml_dtypes.bfloat16)  # config.json implies fp32
    settings = config(tmp_path, lora={"rank": 2, "targets": "down"}, precision="bf16")
    with monkeypatch.context() as released:
        released.setattr(build, "_as_base", lambda _, model: model)
        released.setattr(
            "jaxmoe.experiments.trained.base.from_hf",
            lambda *a, **k: from_hf(*a, **k | {"packed": False}),
        )
        old = train(settings, tmp_path / "run")
    expected = old.trainer.model(old.state)
    assert not formats_by_key(expected)
    assert len(formats_by_key(load(old.folder))) == 7
    with pytest.raises(UsageError, match="not in nf4"):
        load(old.folder, quantize="nf4")

    shutil.rmtree(old.folder / "checkpoints" / "step-00000002")
    new = train(settings, old.folder, resume=True)
    found = new.trainer.model(new.state)
    assert len(formats_by_key(found)) == 7
    np.testing.assert_equal(weights(widened(found)), weights(expected))

    assert jaxmoe("export", new.folder, tmp_path / "out", "--dtype", "fp32") == 0
    name = EXPERT.format(1, "w1")
    in_training = values[name].astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(tensors(tmp_path / "out")[name], in_training)


def test_a_run_without_lora_opens_in_nf4_if_asked(tmp_path):
    to_hf(random_model(num_layers=1), tmp_path / "base", dtype="bf16")
    to_fp8(tmp_path / "base", [5, 6])
    folder = train(config(tmp_path, steps=1), tmp_path / "run").folder
    expected = load(folder, packed=True)
    assert not formats_by_key(expected)
    pack_experts(expected)
    np.testing.assert_equal(weights(load(folder, quantize="nf4", offload=True)), weights(expected))
