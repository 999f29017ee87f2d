"""Plans and refusals for people's cards, with a base that is packed or offloaded."""

import functools
import math
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.one_card import FINE_TUNES
from jaxmoe import UsageError
from jaxmoe.experiments.config import load_config, parse_override
from jaxmoe.experiments.hardware import PROFILES, hardware_of, parse_hardware, peak_flops
from jaxmoe.experiments.plan import advice, plan
from jaxmoe.experiments.plan.floor import leanest_bytes
from jaxmoe.experiments.plan.request import without_offload
from jaxmoe.experiments.run import check
from jaxmoe.experiments.run.fitting import Fitter
from jaxmoe.experiments.tasks.choices import Choices
from jaxmoe.mesh import MeshShape
from jaxmoe.models import read_config, to_hf
from tests.models.hf.mock_hub import NAME, serving
from tests.models.tiny import random_model

MODELS = Path(__file__).parents[3] / "benchmarks" / "models"
QWEN, GPT_OSS = MODELS / "qwen3-30b-a3b.json", MODELS / "gpt-oss-20b.json"
ROW = {"precision": "bf16", "data.seq_len": 2048, "data.batch_size": 1}
NF4 = {"lora.quantize": "nf4"}


@pytest.mark.parametrize(
    ("profile", "reported", "typed"),
    [
        ("rtx-4090", "NVIDIA GeForce RTX 4090", ["4090", "rtx4090", "RTX_4090 24GB"]),
        ("rtx-3080", "NVIDIA GeForce RTX 3080", ["3080 12GB"]),
        ("rtx-4060", "NVIDIA GeForce RTX 4060", ["4060 8GB"]),
        ("rtx-4060-ti", "NVIDIA GeForce RTX 4060 Ti", ["4060ti", "4060 Ti 16 GB"]),
        ("rtx-4070-ti-super", "NVIDIA GeForce RTX 4070 Ti SUPER", ["4070tisuper"]),
        ("rtx-a6000", "NVIDIA RTX A6000", ["a6000", "rtxa6000"]),
        ("rtx-6000-ada", "NVIDIA RTX 6000 Ada Generation", ["6000ada"]),
        ("rtx-pro-6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", ["rtxpro6000"]),
        ("l40s", "NVIDIA L40S", ["L40s 48GB"]),
        ("a100-40gb", "NVIDIA A100-SXM4-40GB", ["a100 40gb"]),
        ("a100-pcie", "NVIDIA A100 80GB PCIe", []),
        ("h100", "NVIDIA H100 80GB HBM3", ["h100 sxm"]),
        ("t4", "Tesla T4", []),
    ],
)
def test_a_card_is_known_as_its_driver_and_as_people_name_it(profile, reported, typed):
    assert hardware_of(reported) == PROFILES[profile]
    assert {parse_hardware(name) for name in (reported, *typed)} == {PROFILES[profile]}


def test_every_profile_is_found_by_its_name_and_a_size_changes_its_memory():
    assert {name: parse_hardware(name) for name in PROFILES} == PROFILES
    assert parse_hardware("4060ti 8GB").memory == pytest.approx(
        parse_hardware("4060ti").memory / 2, rel=0.01
    )


@pytest.mark.parametrize("name", ["4090 laptop", "3060ti", "4090D", "Quadro RTX 6000", ""])
def test_a_variant_is_not_taken_for_its_namesake(name):
    with pytest.raises(UsageError, match="no profile for the hardware"):
        parse_hardware(name)
    unknown = hardware_of(f"NVIDIA {name}")
    assert unknown.link <= unknown.offload  # no NVLink


def test_a_card_without_bf16_runs_it_at_the_fp32_rate():
    t4 = PROFILES["t4"]
    assert t4.peak("bf16") == t4.peak("tf32") == t4.fp32_flops < t4.peak("fp16")
    assert peak_flops("Tesla T4", "bf16") == t4.fp32_flops


def suggested(model, fits, card="4090", waits=0.0, **settings):
    """List the changes that are suggested if those for which `fits` holds would fit."""

    def fit(changes):
        waiting = 0 if "lora.quantize" in changes else waits
        row = {"offload_base": waits > 0, "offload_share": waiting, "host_bytes": 0}
        return SimpleNamespace(**row, tokens_per_second=1 - waiting) if fits(changes) else None

    config = load_config(None, {"init": "base"} | ROW | settings)
    found = advice.alternatives(config, read_config(model), parse_hardware(card), fit)
    for each in found:
        assert any("accuracy" in cost for cost in each.gives_up) == (
            "lora.quantize" in each.changes
        )
    return [each.changes for each in found]


def test_exact_weights_come_first_and_nf4_only_where_it_gains():
    def any_lora(changes):
        return "lora.rank" in changes

    def small(changes):
        return changes.get("lora.rank") == 4 or "lora.quantize" in changes

    lora = {"lora.rank": 16}
    assert suggested(QWEN, any_lora) == suggested(QWEN, any_lora, waits=0.05) == [lora]
    assert suggested(QWEN, any_lora, waits=0.5) == [lora, lora | NF4]
    assert suggested(QWEN, small) == [{"lora.rank": 4}, lora | NF4]
    assert suggested(QWEN, lambda changes: "lora.quantize" in changes, lora=2) == [NF4]
    assert suggested(GPT_OSS, small, waits=0.5) == [{"lora.rank": 4}]  # it is in 4 bits already


def test_the_last_resorts_are_shorter_rows_and_adapters_on_attention_alone():
    shorter = {"data.seq_len": 1024, "data.too_long": "drop"}
    assert suggested(GPT_OSS, lambda c: "data.seq_len" in c, lora=4) == [shorter]
    attention = suggested(GPT_OSS, lambda c: "lora.targets" in c)
    assert attention == [{"lora.rank": 16, "lora.targets": "attention"}]
    assert suggested(GPT_OSS, bool, "t4", precision="fp32") == [{"precision": "fp16"}]
    assert suggested(GPT_OSS, lambda _: False) == []


@functools.cache
def planned(model, **settings):
    overrides = ROW | {"lora.rank": 4, "remat": "full", "zero.reuse_fp32_param": False} | settings
    return plan(model, memory="1TB", hardware="4090", overrides=overrides), overrides


@pytest.mark.parametrize(
    ("model", "settings", "bits", "billions"),
    [(QWEN, NF4, 4.25, 30.5), pytest.param(GPT_OSS, {}, 4.25, 20.9, marks=pytest.mark.slow)],
)
def test_a_packed_base_is_counted_by_its_bytes_and_by_its_values(model, settings, bits, billions):
    result, overrides = planned(model, **settings)
    config, imported = load_config(None, {"init": "base"} | overrides), read_config(model)
    sizes = imported.num_layers * imported.layers[0].num_experts * 3, imported.d_model
    experts = math.prod(sizes) * imported.d_hidden
    adapters = sizes[0] * config.lora.rank * (imported.d_model + imported.d_hidden)
    assert result.parameters - adapters == pytest.approx(billions * 1e9, rel=0.003)
    # An adapter has a bf16 weight, and a master and two moments in fp32.
    expected = experts * bits / 8 + (billions * 1e9 - experts) * 2 + adapters * 14
    row = result.recommended
    assert row.state_bytes == pytest.approx(expected, rel=0.01)
    resident = config.replace({"lora.offload": False, "zero.offload": 0})
    floor = leanest_bytes(resident, imported, MeshShape(), result.hardware)
    assert 0.99 * row.state_bytes < floor < row.peak_bytes


def test_offloading_moves_the_layers_and_costs_time_on_a_slow_bus():
    resident = planned(QWEN, **NF4)[0].recommended
    result, overrides = planned(QWEN, **NF4, **{"lora.offload": True})
    row, layers = result.recommended, read_config(QWEN).num_layers
    assert row.offload_base and row.state_bytes + row.host_bytes == resident.state_bytes
    saved = resident.peak_bytes - row.peak_bytes
    assert saved == pytest.approx(row.host_bytes * (1 - 2 / layers), rel=0.01)
    assert row.estimated_seconds > 2 * row.host_bytes / result.hardware.offload
    assert row.estimated_seconds > resident.estimated_seconds
    config = load_config(None, {"init": "base"} | overrides)
    assert leanest_bytes(config, read_config(QWEN), MeshShape(), result.hardware) < row.peak_bytes


def fitter(host, model=QWEN, **options):
    card = parse_hardware(f"4090,memory=23.2GB,host_memory={host},devices_per_host=1")
    return Fitter(read_config(model), 0, MeshShape(), card, **options)


def flags_in(words):
    return dict(parse_override(word) for word in shlex.split(words) if "=" in word)


@pytest.mark.slow
@pytest.mark.parametrize(("host", "exact"), [("128GB", True), ("32GB", False)])
def test_plan_and_train_give_the_same_advice_and_train_takes_it(host, exact):
    given = ROW | {"remat": "full"}
    result = plan(QWEN, hardware="4090", host_memory=host, overrides=given)
    assert result.recommended is None and len(result.alternatives) == 1 + exact
    first = result.alternatives[0]
    assert ("nf4" not in first.command) == exact and first.command in str(result)
    assert all(result.fits(each.row) for each in result.alternatives)
    assert result.to_dict()["alternatives"][0]["row"]["offload_base"]

    config = load_config(None, {"init": "base"} | given)
    with pytest.raises(UsageError, match="It gives up capacity") as refusal:
        fitter(host).check_floor(config)
    flags = flags_in(str(refusal.value).splitlines()[0].partition("This should fit: ")[2])
    assert first.changes.items() <= flags.items()
    assert flags_in(first.command)["lora.offload"] is flags["lora.offload"] is True

    choices = Choices(config.replace(first.changes))
    fitter(host).choose(choices)
    assert choices.config.lora.offload and bool(choices.config.lora.quantize) != exact
    assert any("lora.offload=true" in line and "host's memory" in line for line in choices.lines)


@pytest.mark.slow
def test_a_base_stays_on_the_card_unless_something_else_takes_the_room():
    config = load_config(None, {"init": "base", "lora": 4, "remat": "full"} | ROW)
    for reserved, offloaded in ((0, None), (8 * 10**9, True)):
        choices = Choices(config)
        fitter("64GB", GPT_OSS, reserved=lambda _, size=reserved: size).choose(choices)
        assert choices.config.lora.offload is offloaded


@pytest.mark.slow
def test_a_24_gb_card_offloads_only_the_optimizers_state_and_with_bf16_moments_nothing():
    benchmark = ROW | FINE_TUNES["qwen3-24gb"].settings | {"zero.reuse_fp32_param": True}
    exact = {key: value for key, value in benchmark.items() if key != "optimizer.moments"}
    result = plan(QWEN, hardware="4090", host_memory="32GB", overrides=exact)
    assert result.recommended.offload and not result.recommended.offload_base
    (other,) = result.alternatives
    assert flags_in(other.command)["optimizer.moments"] == "bf16" and not other.row.host_bytes
    assert "moments" in other.gives_up[0] and "per host" not in str(result)

    choices = Choices(load_config(None, {"init": "base"} | benchmark))
    fitter("32GB").choose(choices)
    assert not (choices.config.lora.offload or choices.config.zero.offload)


@pytest.mark.slow
def test_plan_and_train_say_how_much_host_memory_is_enough(monkeypatch):
    monkeypatch.setattr("jaxmoe.experiments.plan.request._REMATS", ("full",))  # fewer traces
    result = plan(GPT_OSS, hardware="3060", host_memory="16GB", overrides=ROW | {"lora": 8})
    assert result.remedies[0].startswith("18 GB of host memory.")

    card = parse_hardware("3060,memory=11.4GB,host_memory=16GB,devices_per_host=1")
    config = load_config(None, {"init": "base", "lora": 8} | ROW)
    with pytest.raises(UsageError, match=r"18 GB of host memory and --set lora\.offload=true"):
        Fitter(read_config(GPT_OSS), 0, MeshShape(), card).check_floor(config)


def test_the_host_that_is_named_holds_what_is_offloaded_and_no_wait_is_called_a_cost():
    card = PROFILES["rtx-3060"]
    for size, enough in ((11.4e9, 18), (60e9, 77)):
        row = SimpleNamespace(host_bytes=size, mesh=MeshShape(), offload_base=True, offload_share=0)
        assert advice.larger_host(advice.Alternative({}, [], row), card).startswith(f"{enough} GB")
        hosts = (parse_hardware(f"3060,host_memory={n}GB") for n in (enough - 1, enough))
        assert [host.host_holds(size, 1) for host in hosts] == [False, True]
        assert "0%" not in advice.offload_cost(row, card)


@pytest.mark.parametrize("settings", [NF4, {"lora.offload": True}])
def test_any_lora_key_makes_a_run_lora_and_the_run_says_so(settings):
    config = load_config(None, {"init": "base"} | settings)
    assert "LoRA of rank 16" in next(Choices(config).report())
    assert not list(Choices(config.replace({"lora.rank": 16})).report())
    assert without_offload(config).lora.rank == 16


def test_a_run_that_cannot_fit_downloads_no_weights(tmp_path):
    to_hf(random_model(num_layers=1), tmp_path / "model")
    with serving(tmp_path / "cache") as hub:
        hub.push(tmp_path / "model")
        with pytest.raises(UsageError, match=r"cannot fit\. The estimate is for the CPU"):
            check(load_config(None, {"init": NAME, "memory": "1kB", "data.path": "absent.txt"}))
        assert hub.sent == ["config.json"]
