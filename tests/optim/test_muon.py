"""Muon orthogonalises each block's and expert's matrix by itself, as PyTorch's does one matrix."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmoe
from jaxmoe.experiments.config import build, load_config
from jaxmoe.training.depth_check import check_depth_axes
from tests.models.tiny import TINY, random_model


def newton_schulz(matrix, steps=5):
    """Apply the Newton-Schulz iteration to the singular values, in float64."""
    left, values, right = np.linalg.svd(np.asarray(matrix, np.float64), full_matrices=False)
    values = values / np.linalg.norm(values)
    for _ in range(steps):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def random_like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), tree)


def trained(optimizer, params, gradients):
    update, state = jax.jit(optimizer.update), optimizer.init(params)
    for grads in gradients:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params


def by_name(tree):
    return {"/".join(map(str, p)): np.asarray(v.get_value()) for p, v in nnx.to_flat_state(tree)}


def test_experts_are_not_mixed_and_an_idle_one_stays():
    grads = jnp.stack([jnp.diag(jnp.array(d)) for d in ([3.0, 4.0], [4.0, 3.0], [0.0, 0.0])])
    grads = {"w": jaxmoe.ExpertParam(grads)}
    optimizer = jaxmoe.muon(1.0, weight_decay=0)
    updates = -optimizer.update(grads, optimizer.init(grads), grads)[0]["w"][...]
    expected = [newton_schulz(np.diag([3, 4])), newton_schulz(np.diag([4, 3])), np.zeros((2, 2))]
    np.testing.assert_allclose(updates, expected, atol=1e-5)


def test_projections_take_muon_and_all_else_adamw():
    model = random_model(mlp_bias=True, router_bias=True, sinks=True, shared_hidden=6)
    params = nnx.state(model, nnx.Param)
    grads = random_like(params, 1)
    after = by_name(trained(jaxmoe.muon(0.5, consistent_rms=0.2), params, [grads]))
    kinds = set()
    for (name, before), grad in zip(by_name(params).items(), by_name(grads).values(), strict=True):
        is_projection = re.search(r"^stacks.*/(kernel|w_\w+)$", name)
        if is_projection:
            matrices = grad.reshape(-1, *grad.shape[-2:])
            direction = np.reshape([newton_schulz(m) for m in matrices], grad.shape)
            direction *= 0.2 * max(grad.shape[-2:]) ** 0.5
        else:
            direction = grad / (abs(grad) + 1e-8)
        decays = is_projection or name.endswith(("embedding", "head/kernel", "/gate"))
        expected = before - 0.5 * (direction + 0.1 * before * bool(decays))
        np.testing.assert_allclose(after[name], expected, atol=2e-5, err_msg=name)
        kinds.add((bool(is_projection), grad.ndim))
    assert kinds == {(True, 3), (True, 4), (False, 1), (False, 2), (False, 3)}


@pytest.mark.parametrize(("rms", "rule"), [(None, "original"), (0.2, "match_rms_adamw")])
def test_four_steps_equal_pytorchs(monkeypatch, rms, rule):
    torch = pytest.importorskip("torch")
    # PyTorch iterates in bf16, whose rounding would hide a wrong momentum.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    stack = jaxmoe.Stack(lambda rngs: jaxmoe.MoE(8, 12, 3, rngs=rngs), 2, rngs=nnx.Rngs(0))
    params = nnx.state(stack, jaxmoe.has_role("projection"))
    gradients = [random_like(params, seed) for seed in range(4)]
    ours = by_name(trained(jaxmoe.muon(0.05, consistent_rms=rms), params, gradients))
    assert len(ours) == 3
    for name, start in by_name(params).items():
        for index in np.ndindex(2, 3):
            weight = torch.nn.Parameter(torch.tensor(start[index].T))
            reference = torch.optim.Muon([weight], lr=0.05, adjust_lr_fn=rule)
            for grads in gradients:
                weight.grad = torch.tensor(by_name(grads)[name][index].T)
                reference.step()
            np.testing.assert_allclose(ours[name][index], weight.detach().numpy().T, atol=1e-5)


def test_flaxs_optimizer_and_a_chain_give_the_same_step():
    stack = jaxmoe.Stack(lambda rngs: jaxmoe.MoE(8, 12, 3, rngs=rngs), 2, rngs=nnx.Rngs(0))
    params = nnx.state(stack, nnx.Param)
    grads = random_like(params, 0)
    expected = by_name(trained(jaxmoe.muon(0.1), params, [grads]))
    chain = optax.chain(optax.clip(100), jaxmoe.muon(0.1))
    with warnings.catch_warnings(action="error"):
        check_depth_axes(chain, params)
    optimizer = nnx.Optimizer(stack, chain, wrt=nnx.Param)
    nnx.jit(nnx.Optimizer.update)(optimizer, stack, grads)
    for name, weight in by_name(nnx.state(stack, nnx.Param)).items():
        np.testing.assert_allclose(weight, expected[name], atol=1e-6)


def test_a_bare_array_of_three_axes_is_not_flattened():
    with pytest.raises(jaxmoe.UsageError, match="which axes"):
        jaxmoe.muon(0.1).init({"w": jnp.ones((2, 3, 3))})


def test_the_config_reaches_every_option():
    options = {"momentum": 0.5, "ns_steps": 3, "b1": 0.3, "b2": 0.6, "eps": 0.1, "weight_decay": 1}
    table = {"kind": "muon", "learning_rate": 0.1, **options}
    schedule = {"kind": "constant", "warmup_steps": 0}
    params = random_like({"kernel": np.ones((3, 5)), "bias": np.ones(5)}, 0)
    gradients = [random_like(params, seed) for seed in (1, 2)]
    for given, rms in (({}, 0.2), ({"consistent_rms": 0}, None)):
        config = load_config(None, {"optimizer": table | given, "schedule": schedule})
        found = trained(build.optimizer(config), params, gradients)
        expected = trained(jaxmoe.muon(0.1, consistent_rms=rms, **options), params, gradients)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


@pytest.mark.parametrize("bad", [{"momentum": 1}, {"ns_steps": 0}, {"consistent_rms": -1}])
def test_bad_options_are_refused(bad):
    with pytest.raises(jaxmoe.UsageError, match=next(iter(bad))):
        jaxmoe.muon(0.1, **bad)


def test_warmup_stable_decay():
    schedule = {"kind": "wsd", "warmup_steps": 2, "decay_share": 0.4, "final_share": 0.2}
    config = load_config(None, {"steps": 10, "optimizer.learning_rate": 1, "schedule": schedule})
    rates = build.schedule(config)(np.arange(11))
    np.testing.assert_allclose(rates, [0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2], rtol=1e-6)
    stored = build.resolve(load_config(None, {"schedule": "wsd"})).schedule
    assert (stored.decay_steps, stored.decay_share, stored.final_share) == (500, 0.2, 0.1)


def make_trainer(data, expert, zero):
    mesh = jaxmoe.make_mesh(data=data, expert=expert, devices=jax.devices()[: data * expert])

    def model(rngs):
        return jaxmoe.Transformer(TINY, rngs=rngs)

    # A large eps, or Adam would make a full step of the rounding in a gradient near zero.
    optimizer = jaxmoe.muon(0.02, eps=1e-3)
    return jaxmoe.Trainer(model, jaxmoe.lm_loss, optimizer, mesh=mesh, zero=zero)


@pytest.mark.slow
@pytest.mark.full
def test_a_run_that_resumes_on_other_meshes_and_stages_equals_one_device(tmp_path):
    tokens = np.random.default_rng(0).integers(TINY.vocab_size, size=(3, 24, 9))
    batches = [{"tokens": rows[:, :-1], "labels": rows[:, 1:]} for rows in tokens]
    one = make_trainer(1, 1, 0)
    expected = one.init(0)
    for step, layout in enumerate([(2, 4, 1), (3, 2, 3), (4, 2, 2)]):  # three copies need padding
        trainer = make_trainer(*layout)
        state = trainer.restore(tmp_path) if step else trainer.init(0)
        state, _ = trainer.step(state, batches[step])
        trainer.save(tmp_path, state)
        trainer.wait()
        expected, _ = one.step(expected, batches[step])
        weights = by_name(nnx.state(trainer.model(state), nnx.Param))
        for name, weight in by_name(nnx.state(one.model(expected), nnx.Param)).items():
            np.testing.assert_allclose(weights[name], weight, atol=2e-5, err_msg=name)
