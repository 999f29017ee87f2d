import json
from pathlib import Path

import numpy as np
import pytest

from parity.compare.results import Comparison
from parity.compare.tolerances import TOLERANCES


def test_an_error_is_a_share_of_the_largest_value_and_the_first_failure_is_named():
    result = Comparison()
    result.close("fine", [100.0005, 0.0005], [100, 0])
    result.close("first", [100, 0.002], [100, 0])
    result.close("worst", [50, 0], [100, 0])
    report = result.as_json()
    assert [check.error for check in result.checks] == pytest.approx([5e-6, 2e-5, 0.5])
    assert (report["first_divergence"], report["worst_tensor"]) == ("first", "worst")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [([np.nan], [1]), ([1], [np.nan]), ([1], [np.inf]), ([1], [1, 1]), ([1e-30], [0])],
)
def test_what_has_no_finite_error_fails_and_is_still_valid_json(ours, theirs):
    for compare in (
        lambda result: result.close("x", ours, theirs),
        lambda result: result.exact("x", ours, theirs),
        lambda result: result.half("x", [ours], [theirs], [theirs], "fp16"),
    ):
        result = Comparison()
        with np.errstate(invalid="ignore"):
            compare(result)
        assert json.loads(json.dumps(result.as_json(), allow_nan=False))["passed"] is False


def test_comparing_nothing_or_missing_a_tensor_is_a_failure():
    result = Comparison()
    assert not result.passed
    result.same_names("gradients", {"a": 0}, {"a": 0, "b": 0})
    assert "(b)" in result.failures[0].tensor


@pytest.mark.parametrize(("factor", "passes"), [(1.9, True), (2.1, False)])
def test_half_precision_may_be_twice_as_wrong_as_pytorch(factor, passes):
    exact, noise = np.random.default_rng(0).normal(size=(2, 3, 50))
    result = Comparison()
    result.half("x", exact - 1e-5 * factor * noise, exact + 1e-5 * noise, exact, "fp16")
    assert result.passed == passes


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_zeroed_gradients_pass_colossalais_test_but_not_ours(dtype):
    exact = np.random.default_rng(0).uniform(-4e-4, 4e-4, (1, 50))
    result = Comparison()
    result.half("gradient", 0 * exact, exact * 1.001, exact, dtype)
    assert result.colossalai_passed and not result.passed


def test_the_manual_gives_every_tolerance_with_its_reason():
    manual = (Path(__file__).parents[2] / "docs" / "parity.md").read_text()
    for name, (value, measure, reason) in TOLERANCES.items():
        assert f"| {name} | {value:g} | {measure} | {reason} |" in manual
