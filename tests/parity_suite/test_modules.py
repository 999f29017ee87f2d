import jax
import numpy as np
import pytest
from flax import nnx

import jaxmoe
from parity import compare_modules

torch = pytest.importorskip("torch")
X = np.random.default_rng(0).normal(size=(4, 6))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pair(activation=nnx.relu):
    rngs, nn = nnx.Rngs(0), torch.nn
    ours = nnx.Sequential(
        nnx.Linear(6, 6, rngs=rngs), activation, nnx.LayerNorm(6, epsilon=1e-5, rngs=rngs)
    )
    return ours, nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.LayerNorm(6))


def test_standard_layers_need_no_mapping_and_neither_module_changes():
    ours, theirs = pair()
    before = np.array(ours.layers[0].kernel[...])
    result = compare_modules(ours, theirs, X)
    assert result.passed, str(result)
    assert len(result.checks) == 6  # the output, the input and four weights
    assert np.array_equal(ours.layers[0].kernel[...], before)
    assert theirs.training and theirs[0].weight.grad is None


def test_a_wrong_backward_pass_fails_although_the_output_agrees():
    def straight_through(x):
        return x + jax.lax.stop_gradient(nnx.relu(x) - x)

    result = compare_modules(*pair(straight_through), X)
    assert result.checks[0].passed and result.failures[0].tensor == "gradient of input 0"
    assert "layers/0/kernel" in str(result)


def test_a_gradient_that_is_zero_but_for_rounding_is_not_an_error():
    # A softmax over the rows ignores the bias, which all rows share.
    ours = nnx.Sequential(nnx.Linear(6, 6, rngs=nnx.Rngs(0)), lambda x: nnx.softmax(x, axis=0))
    theirs = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Softmax(dim=0))
    result = compare_modules(ours, theirs, X)
    assert result.passed and any("noise" in check.tensor for check in result.checks)


def test_integer_inputs():
    ours, theirs = nnx.Embed(5, 3, rngs=nnx.Rngs(0)), torch.nn.Embedding(5, 3)
    assert compare_modules(ours, theirs, [[1, 1, 4]]).passed


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"layer/0/bias": "0.bias"}, "the NNX module has"),
        ({"layers/0/bias": "zero.bias"}, "no torch tensor for layers/0/bias"),
        ({"layers/0/bias": "0.weight"}, r"shape \(6,\)"),
    ],
)
def test_a_wrong_mapping_is_explained(weights, message):
    with pytest.raises(jaxmoe.UsageError, match=message):
        compare_modules(*pair(), X, weights=weights)


@pytest.mark.slow
def test_an_moe_on_a_mesh_against_transformers():
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    theirs = mixtral.MixtralSparseMoeBlock(
        mixtral.MixtralConfig(hidden_size=16, intermediate_size=32, num_local_experts=4)
    )
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    weights = {
        "gate": lambda t: t["gate.weight"].T,
        "experts/w_gate": lambda t: t["experts.gate_up_proj"][:, :32].mT,
        "experts/w_up": lambda t: t["experts.gate_up_proj"][:, 32:].mT,
        "experts/w_down": lambda t: t["experts.down_proj"].mT,
    }
    x = np.random.default_rng(0).normal(size=(4, 5, 16))
    ours = jaxmoe.MoE(16, 32, 4, rngs=nnx.Rngs(0))
    with jax.set_mesh(jaxmoe.make_mesh(2, 2)):
        result = compare_modules(ours, theirs, x, weights=weights)
    assert result.passed, str(result)


def with_extra(ours_extra, their_extra):
    """Two linear layers that return something more, computed from their output."""

    class Ours(nnx.Linear):
        def __call__(self, x):
            return (y := super().__call__(x)), ours_extra(y)

    class Theirs(torch.nn.Linear):
        def forward(self, x):
            return (y := super().forward(x)), their_extra(y)

    return Ours(6, 3, rngs=nnx.Rngs(0)), Theirs(6, 3)


def penalty(y):
    return 1e-7 * (y**2).mean()


@pytest.mark.parametrize(
    ("ours", "theirs", "first_failure"),
    [
        (penalty, penalty, None),
        (lambda y: 100 * penalty(y), penalty, "output[1]"),
        (
            lambda y: penalty(jax.lax.stop_gradient(y)),
            penalty,
            "gradient of input 0, from output[1]",
        ),
        (penalty, lambda y: penalty(y.detach()), "gradient of input 0, from output[1]"),
        (lambda y: y.ravel(), lambda y: y, "output[1]"),
        (lambda y: {"to": y.argmax(1)}, lambda y: {"to": y.argmax(1)}, None),
        (lambda y: {"to": y.argmin(1)}, lambda y: {"to": y.argmax(1)}, "output[1]['to']"),
    ],
)
def test_every_output_is_compared_with_its_own_gradients(ours, theirs, first_failure):
    result = compare_modules(*with_extra(ours, theirs), X)
    assert next((check.tensor for check in result.failures), None) == first_failure


def test_an_output_that_only_one_side_has_is_named():
    with pytest.warns(UserWarning, match=r"only torch returns an array there: output\[1\]"):
        assert compare_modules(*with_extra(lambda y: jaxmoe.Stats(), penalty), X).passed


def test_a_weight_that_only_torch_has_fails_although_it_is_zero():
    ours, theirs = nnx.Linear(6, 3, use_bias=False, rngs=nnx.Rngs(0)), torch.nn.Linear(6, 3)
    torch.nn.init.zeros_(theirs.bias)
    (failure,) = compare_modules(ours, theirs, X).failures
    assert failure.tensor == "gradient of bias, which only torch has"


def test_a_tied_weight_counts_as_mapped_under_either_name():
    class Ours(nnx.Module):
        def __init__(self):
            self.first = nnx.Linear(6, 6, use_bias=False, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.first(self.first(x))

    shared = torch.nn.Linear(6, 6, bias=False)
    theirs = torch.nn.Sequential(shared, shared)
    assert compare_modules(Ours(), theirs, X, weights={"first/kernel": "1.weight"}).passed
