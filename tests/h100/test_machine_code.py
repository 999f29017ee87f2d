"""A sample of `make kernels`: loops that multiply spill nothing, and keep copies in flight."""

import json
import math
import re

import pytest
import typer

from benchmarks.kernels import __main__ as command
from benchmarks.kernels.cases import CASES
from benchmarks.kernels.report import faults, read
from jaxmoe.kernels.triton.attention import AttentionBlocks
from tests.h100.topology import h100_devices

pytestmark = pytest.mark.h100


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    h100_devices(1)  # skips without the CUDA plugin
    return tmp_path_factory.mktemp("code")


def with_blocks(**fields):
    return CASES["qwen-attention"]._replace(candidates=lambda: [AttentionBlocks(**fields)])


@pytest.mark.parametrize(
    ("card", "case", "only"),
    [
        ("h100", "qwen-experts", "products"),
        ("h100", "qwen-lora", "up|activation"),
        ("h100", "qwen-attention", ""),
        ("h100", "deepseek-attention", ""),
        ("h100", "fp32-experts", "up|activation"),
        ("a100", "deepseek-experts", "outer"),
        ("a100", "qwen-one-row", "key"),
        ("l40", "qwen-experts", "down|input"),
        ("l40", "qwen-attention", ""),
        ("l40", "fp32-attention", "key"),
        pytest.param("a100", "gpt-oss-experts", "up|activation", marks=pytest.mark.full),
        pytest.param("b200", "deepseek-experts", "up|outer", marks=pytest.mark.full),
        pytest.param("b200", "gpt-oss-attention", "", marks=pytest.mark.full),
    ],
)
def test_the_default_kernels_are_sound(card, case, only, code):
    rows = list(read(card, case, CASES[case], code, only=only))
    assert rows and all(row["multiplies"] for row in rows)
    assert {row["kernel"]: faults(row) for row in rows if faults(row)} == {}


@pytest.mark.parametrize(
    ("card", "case", "features"),
    [("h100", "qwen-attention", 256), ("h100", "deepseek-attention", 320)],
)
def test_no_two_warp_groups_compute_the_same_scores(card, case, features, code):
    (row,) = read(card, case, CASES[case], code, only="forward")
    blocks = row["blocks"]
    for loop in row["loops"]:
        shapes = {re.search(r"\d+x\d+x\d+", name)[0]: n for name, n in loop["products"].items()}
        done = sum(n * math.prod(map(int, shape.split("x"))) for shape, n in shapes.items())
        assert done * blocks["warps"] // 4 == blocks["held"] * blocks["met"] * features


def test_attention_s_scores_stay_in_registers_on_an_l40(code):
    rows = read("l40", "attention", CASES["qwen-attention"], code)
    assert {loop["barriers"] for row in rows for loop in row["loops"]} == {2}


@pytest.mark.parametrize(
    ("card", "product"), [("a100", "HMMA"), ("h100", "HGMMA"), ("b200", "UTCHMMA")]
)
def test_too_few_stages_are_caught_in_both_loops(card, product, code):
    (row,) = read(card, "planted", with_blocks(met=32, stages=1), code, only="forward")
    assert faults(row) == ["no prefetch"]
    found = [{name.split(".")[0] for name in loop["products"]} for loop in row["loops"]]
    assert found == [{product}] * 2


def test_the_command_fails_on_blocks_that_spill_and_wait(code, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(CASES, "planted", with_blocks(met_backward=128, stages=2))
    with pytest.raises(typer.Exit) as stop:
        command.main(["planted"], ["h100"], "key", out=tmp_path / "report.json", code=code)
    (row,) = json.loads((tmp_path / "report.json").read_text())
    assert stop.value.exit_code == 1
    assert row["card"] == "h100" and row["loop_spills"] > 0 and row["copies_in_flight"] == 0
    assert "spills in a loop, no prefetch" in capsys.readouterr().out
