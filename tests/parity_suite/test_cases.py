"""The cases of `python -m parity`. PARITY_FULL=1 adds those of `--full` to the slow tests."""

import os
from dataclasses import replace

import pytest

from jaxmoe import UsageError
from parity.compare.machine import CaseSetup
from parity.reference.specs import LayerSpec
from parity.suite.cases import CASES, select
from parity.suite.checks import layer

FAST = {
    "layer-2x4-fp32",
    "mixtral-block-2x2-fp32",
    "groups-1x4-fp32",
    "router-bias-update-2x2-fp32",
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=() if case.name in FAST else pytest.mark.slow)
        for case in select(full=os.environ.get("PARITY_FULL") == "1")
    ],
)
def test_case(case, run_case):
    result = run_case(case)
    assert result.passed, str(result)


def test_the_default_set_holds_every_scenario_and_names_are_unique():
    assert {case.scenario for case in select()} == {None, 1, 2, 3, 4, 5}
    assert {case.name for case in select()} >= FAST
    assert len({case.name for case in CASES}) == len(CASES) > len(select())


def test_filters_combine_and_search_all_cases():
    chosen = select(
        names=["zero3", "gpt2*fp32"], meshes=["data=1,expert=2", "1x1"], dtypes=["fp16"]
    )
    assert [case.name for case in chosen] == ["zero3-1x2-fp16", "gpt2-chunks-reduce-fp32-1x1-fp16"]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"names": ["curve", "zeor3"]}, "Did you mean 'zero3'"),
        ({"meshes": ["3x3"]}, "Use 1x1, 1x2"),
        ({"meshes": ["big"]}, "Cannot read the mesh"),
        ({"dtypes": ["fp8"]}, "bf16, fp16 or fp32"),
        ({"scenarios": [6]}, "1, 2, 3, 4 or 5"),
        ({"names": ["curve"], "dtypes": ["bf16"]}, "all of these filters"),
    ],
)
def test_a_filter_that_matches_nothing_is_refused(filters, message):
    with pytest.raises(UsageError, match=message):
        select(**filters)


@pytest.mark.slow
def test_a_near_tie_is_listed_and_replayed_rather_than_failed(machine, monkeypatch):
    """Experts 0 and 1 tie exactly in PyTorch; a nudge as small as rounding favours 1 in JAX."""
    setup, spec = CaseSetup(machine, 1, 1, "fp32"), LayerSpec()
    gate = layer._reference(setup, spec, False, True)["weights"]["router.gate"].copy()
    gate[:, 1] = gate[:, 0]
    arguments = spec, 1, layer._batch(spec, False), "fp32", True, gate
    reference = machine.launch("blocks:expert_parallel", 1, *arguments)[0]
    reference["weights"]["router.gate"][:, 1] *= 1 + 5e-7
    monkeypatch.setattr(layer, "_reference", lambda *_: reference)
    result = layer.check_layer(setup, spec)
    assert result.passed and result.near_ties

    reference["margins"] += 1
    assert layer.check_layer(setup, spec).failures[0].tensor == "routes"


def test_a_case_whose_sides_ran_on_different_devices_is_refused(machine):
    (case,) = select(["groups-1x1"])

    def mixed(setup):
        return replace(case.check(setup), devices={"jax": {"gpu (H100)"}, "torch": {"cpu"}})

    with pytest.raises(UsageError, match=r"JAX ran on gpu \(H100\) but PyTorch on cpu"):
        replace(case, check=mixed).run(machine)
