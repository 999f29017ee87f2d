"""The shape checker of `make test-shapes` is really on, and catches what it should."""

import numpy as np
import pytest
from jaxtyping import TypeCheckError

import jaxmoe
from jaxmoe.routing import balance_loss

PROBS = np.full((6, 4), 0.25, np.float32)
EXPERTS = np.arange(12).reshape(6, 2) % 4


@pytest.fixture(autouse=True)
def checker(request):
    if not request.config.pluginmanager.has_plugin("tests.shapes"):
        pytest.skip("runs in `make test-shapes`")


def test_right_shapes_pass():
    assert balance_loss(PROBS, EXPERTS) == pytest.approx(1)


@pytest.mark.parametrize(
    "experts", [EXPERTS[:1], EXPERTS[:, 0], EXPERTS * 1.0], ids=["length", "rank", "dtype"]
)
def test_a_wrong_argument_is_caught(experts):
    with pytest.raises(TypeCheckError, match="experts"):
        balance_loss(PROBS, experts)


def test_a_wrong_result_is_caught(monkeypatch):
    monkeypatch.setattr("jax.numpy.ones", lambda shape, dtype: np.ones((2, shape), dtype))
    with pytest.raises(TypeCheckError, match="return"):
        jaxmoe.Context().real(6)


def test_fields_that_disagree_are_caught():
    with pytest.raises(TypeCheckError, match="weights"):
        jaxmoe.Routing(EXPERTS, PROBS)
