"""Removing experts from checkpoints and models, against transformers with the experts masked."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors import deserialize

from jaxmoe import TopK, UsageError, add_lora, from_hf, make_mesh, prune, to_hf
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.host_arrays import is_on_host
from jaxmoe.layers.state import variables
from jaxmoe.models import read_config, read_source
from jaxmoe.models.hf.families import FAMILIES
from jaxmoe.models.hf.pruning import check_tensors, pruned_checkpoint, pruned_settings
from jaxmoe.models.hf.save import write_rewritten
from jaxmoe.models.hf.settings import to_settings
from jaxmoe.models.inference import shard_for_inference
from jaxmoe.models.pruning import choose_experts, mask_experts, pruned_config
from jaxmoe.models.storage import formats_by_key
from jaxmoe.testing import relative_error
from tests.models.checkpoints import CASES, batch, bits, save, settings
from tests.models.hf.test_multimodal import release  # noqa: F401
from tests.models.hf.test_quantised import GPT_OSS
from tests.models.quantising import int4_scheme, to_fp8, to_int4, to_mxfp4
from tests.models.test_prediction import DEEPSEEK
from tests.models.tiny import TINY, random_model, run

slow = pytest.mark.slow
SPARSE = [case for case, (kind, _) in CASES.items() if FAMILIES[kind].sparse]
GROUPED = TopK(3, "sigmoid", groups=3, top_groups=2, group_top=2, bias_rate=0.0)
TOKENS = batch()["tokens"]


def random_scores(config):
    counts = [kind.num_experts for kind in config.layers + config.prediction_layers]
    return np.random.default_rng(3).random((np.count_nonzero(counts), max(counts)))


def write(folder, out, experts, **changes):
    """Prune a checkpoint at random, and return what it kept."""
    config = dataclasses.replace(read_config(folder), **changes)
    kept = choose_experts(config, random_scores(config), experts)
    write_rewritten(
        folder, read_source(folder), out, functools.partial(pruned_checkpoint, kept=kept)
    )
    return kept


def stored(folder):
    found = deserialize((folder / "model.safetensors").read_bytes())
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in found}


def assert_keeps_bits(folder, out, kept, count):
    """Check each pruned tensor against the original's bytes, by its name and shape alone."""
    before, after = stored(folder), stored(out)
    for name, (dtype, shape, data) in after.items():
        place = re.search(r"layers\.(\d+)\.", name)
        rows = place and kept.get(max(kept) if name.startswith("mtp.") else int(place[1]))
        if single := re.search(r"(?<=experts\.)\d+", name):
            old = f"{name[: single.start()]}{rows[int(single[0])]}{name[single.end() :]}"
            assert before[old] == after[name], name
        elif re.search(r"\.(gate|router|experts)\.(?!scale)|moe\.\w+put_linear|e_score", name):
            assert (dtype, [count, *shape[1:]]) == before[name][:2], name
            assert data == np.frombuffer(before[name][2], "u1").reshape(count, -1)[rows].tobytes()
        else:
            assert before[name] == after[name], name
    gone = {int(re.search(r"experts\.(\d+)", name)[1]) for name in before.keys() - after.keys()}
    assert gone in (set(), set(range(len(kept[max(kept)]), count)))


def masked_logits(model, kept):
    """Run a model of transformers, whose routers give the other experts a logit of -inf."""
    import torch

    masks = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if found := re.search(r"layers\.(\d+).*\.((gate|router(\.proj)?)\.weight|e_score.*)", name):
            mask = torch.full((len(tensor),), -torch.inf)
            mask[kept[int(found[1])].tolist()] = 0
            if tensor.ndim == 1:
                tensor += mask
            else:
                masks[tensor.data_ptr()] = mask

    class Masking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            is_linear = function is torch.nn.functional.linear
            return result + masks.get(args[1].data_ptr(), 0) if is_linear else result

    assert len(masks) == len(kept)
    with Masking():
        return model(torch.tensor(TOKENS).long()).logits.detach().numpy()


@slow
@pytest.mark.parametrize("case", SPARSE)
def test_transformers_runs_each_pruned_family_as_the_masked_original(case, tmp_path):
    grouped = CASES[case][1].get("n_group", 1) > 1
    changes = {"n_routed_experts": 12} if grouped else {}
    folder, out = save(tmp_path / "in", case, **changes), tmp_path / "out"
    import torch

    from parity.reference.pretrained import load

    count = max(kind.num_experts for kind in read_config(folder).layers)
    kept = write(folder, out, 8 if grouped else count * 3 // 4)
    assert_keeps_bits(folder, out, kept, count)
    changed = [key for key, value in settings(out).items() if value != settings(folder).get(key)]
    assert len(changed) == 1 and "experts" in changed[0]
    found, whole = (load(f)(torch.tensor(TOKENS).long()).logits.detach() for f in (out, folder))
    expected = masked_logits(load(folder), kept)
    assert relative_error(found.numpy(), expected) < 1e-5 < 1e-3 < relative_error(whole, expected)
    if case in ("deepseek_v2", "deepseek_v3", "gpt_oss"):  # each kind of router, and its biases
        masked = mask_experts(from_hf(folder), kept)
        assert relative_error(run(masked, TOKENS)[0], expected) < 1e-4


@pytest.mark.parametrize(
    ("options", "quantise"),
    [
        (GPT_OSS, to_mxfp4),
        (DEEPSEEK | {"mtp_layers": 1}, lambda folder: to_fp8(folder, [5, 6])),
        ({}, lambda folder: to_fp8(folder, [5, 6], np.uint8)),
        ({}, lambda folder: to_int4(folder, 4)),
    ],
    ids=["mxfp4", "fp8", "fp8_e8m0", "int4"],
)
def test_a_quantised_release_stays_as_it_was_stored(options, quantise, tmp_path):
    model = random_model(**options | {"num_layers": 1})
    to_hf(model, folder := tmp_path / "in", dtype="bf16")
    quantise(folder)
    kept = write(folder, out := tmp_path / "out", 3, mtp_layers=model.config.mtp_layers)
    assert_keeps_bits(folder, out, kept, 4)
    assert settings(out)["quantization_config"] == settings(folder)["quantization_config"]
    assert read_source(out).storage == read_source(folder).storage
    assert read_config(out).layers[0].num_experts == 3


@slow
@pytest.mark.filterwarnings("ignore:Only the text model")
def test_a_multimodal_release_keeps_its_other_parts(release, tmp_path):  # noqa: F811
    import transformers

    kept = write(release, out := tmp_path / "out", 3, mtp_layers=1)
    assert_keeps_bits(release, out, kept, 4)
    _, info = transformers.Qwen3_5MoeForConditionalGeneration.from_pretrained(
        out, output_loading_info=True
    )
    assert not any(info.values())
    expected = settings(release)
    expected["text_config"]["num_experts"] = 3
    assert settings(out)["text_config"].items() >= expected.pop("text_config").items()
    assert settings(out).items() >= expected.items()


def test_a_pruned_model_exports_as_its_checkpoint_is_pruned(tmp_path):
    """One prediction layer is loaded, and the other only carried."""
    options = DEEPSEEK | {"router": GROUPED, "num_experts": 9, "mtp_layers": 2}
    to_hf(random_model(**options), folder := tmp_path / "in", dtype="bf16")
    kept = write(folder, out := tmp_path / "out", 6, mtp_layers=1)
    assert_keeps_bits(folder, out, kept | {2: np.array([0, 1, 3, 4, 6, 7])}, 9)
    model = from_hf(folder, mtp_layers=1)
    to_hf(prune(model, random_scores(model.config), 6), again := tmp_path / "again")
    assert (bits(again), settings(again)) == (bits(out), settings(out))
    assert model.config.layers[0].num_experts == 9


def test_a_model_that_came_from_a_dense_one_is_pruned_too(tmp_path):
    to_hf(random_model(num_layers=1, num_experts=0), tmp_path / "dense")
    model = random_model(num_layers=1)
    model.source = read_source(tmp_path / "dense")
    to_hf(prune(model, [[4, 1, 2, 3]], 2), tmp_path / "out")
    assert read_config(tmp_path / "out").layers[0].num_experts == 2


@slow
def test_adapters_and_packed_offloaded_weights_follow_their_experts_on_a_mesh(tmp_path):
    to_hf(random_model(**GPT_OSS, num_experts=6), tmp_path)
    mesh, rng = make_mesh(2, 2), np.random.default_rng(0)
    model = add_lora(from_hf(tmp_path, mesh, quantize="nf4", offload=True), 2, rngs=nnx.Rngs(0))
    for factor in variables(model, is_adapter).values():
        factor.set_value(0.1 * rng.standard_normal(factor.shape, np.float32))
    scores = random_scores(model.config)
    pruned = prune(model, scores, 4, mesh=mesh)
    assert formats_by_key(pruned) == formats_by_key(model) != {}
    codes = pruned.stacks[0].block.layers[0].moe.experts.w_up.get_value()
    assert is_on_host(codes) and codes.addressable_shards[0].data.size == codes.size // 4
    masked = mask_experts(model, choose_experts(model.config, scores, 4))
    found, expected = (placed_logits(each, mesh) for each in (pruned, masked))
    assert relative_error(found, expected) < 1e-5


def placed_logits(model, mesh):
    placed = shard_for_inference(model, mesh)

    def logits(placed):
        return placed.on_devices(lambda m, x: m(x)[0], (placed.rows,), placed.rows)(TOKENS)

    with jax.set_mesh(placed.mesh):
        return np.asarray(jax.jit(logits)(placed))


def test_the_best_of_each_group_are_kept_in_order_and_ties_go_to_the_first():
    config = dataclasses.replace(TINY, num_experts=(0, 9), router=GROUPED)
    scores = [[7, 9, 8, 0, 0, 0, 2, 1, 3]]
    np.testing.assert_equal(choose_experts(config, scores, 6), {1: [1, 2, 3, 4, 6, 8]})
    plain = dataclasses.replace(config, router=TopK(2))
    np.testing.assert_equal(choose_experts(plain, scores, 4), {1: [0, 1, 2, 8]})
    for wrong in (scores * 2, [[np.nan] * 9], [[1], [2, 3]], "abc"):
        with pytest.raises(UsageError, match=r"of shape \(1, 9\)"):
            choose_experts(config, wrong, 6)


@pytest.mark.parametrize(
    ("options", "experts", "message"),
    [
        ({"num_experts": 0}, 2, "is dense"),
        ({}, 4, "has 4 experts, and a token uses 2. Keep 2 or 3"),
        ({"num_experts": 8}, 1, "Keep from 2 to 7"),
        ({"num_experts": 2}, 1, "none can go"),
        ({"num_experts": 18, "router": GROUPED}, 7, "3 equal groups.*6 to 15, in steps of 3"),
        ({"num_experts": 9, "router": GROUPED}, 3, "its best 2. Keep 6"),
        ({"num_experts": (4, 8)}, 2, "4 or 8 experts"),
        ({"make_experts": print}, 2, "make_experts"),
    ],
)
def test_a_number_that_cannot_be_is_refused_with_those_that_can(options, experts, message):
    with pytest.raises(UsageError, match=message):
        pruned_config(dataclasses.replace(TINY, **options), experts)


def test_what_cannot_be_renumbered_or_sliced_is_refused_by_name():
    plain = to_settings(TINY, {})
    listed = int4_scheme(4) | {"ignore": ["model.layers.1.block_sparse_moe.experts.3.w1"]}
    with pytest.raises(UsageError, match=r"single experts, such as .*experts\.3"):
        pruned_settings(plain | {"quantization_config": listed}, 3)
    with pytest.raises(UsageError, match=r"router .* is quantised"):
        check_tensors(plain, ["model.layers.0.block_sparse_moe.gate.weight_scale_inv"])
    with pytest.raises(UsageError, match=r"layers\.2.* in no layer"):
        check_tensors(plain, ["model.layers.2.block_sparse_moe.experts.0.w1.weight"])
