"""Every config key reaches the object that it sets."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxmoe.dispatch import AllGather, AllToAll, Auto, RaggedAllToAll
from jaxmoe.distributed.devices import choose_mesh
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import build, load_config
from jaxmoe.experiments.config.optimizer import MAX_BF16_DECAY
from jaxmoe.experiments.plan.floor import least_bytes
from jaxmoe.layers import ExpertParam
from jaxmoe.models import Transformer, TransformerConfig
from jaxmoe.routing import Capacity, Gaussian, Jitter, Sinkhorn, TopK
from jaxmoe.sharding import Buckets, Chunks, PerTensor, Zero
from jaxmoe.training import LossScale

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").glob("*.toml"))


def config(**tables):
    return load_config(None, tables)


GROUPED = {"score": "sigmoid", "scale": 2.5, "groups": 4, "top_groups": 2, "bias_rate": 0.001}
LIMITED = {"eval_factor": float("inf"), "minimum": 4, "rule": "colossalai", "drop": "random"}


@pytest.mark.parametrize(
    ("table", "router"),
    [
        ({}, TopK(2)),
        ({"k": 1, "noise": "gaussian"}, TopK(1, noise=Gaussian())),
        (GROUPED | {"balance": "sequence"}, TopK(2, **GROUPED, balance="sequence")),
        ({"capacity": {"factor": 2} | LIMITED}, TopK(2, capacity=Capacity(2, **LIMITED))),
        ({"noise": {"kind": "jitter", "eps": 0.1}}, TopK(2, noise=Jitter(0.1))),
        ({"kind": "Sinkhorn", "k": 1, "scope": "device"}, Sinkhorn(1, scope="device")),
    ],
)
def test_routers(table, router):
    assert build.model_config(config(router=table)).router == router


def test_an_imported_model_keeps_what_the_config_does_not_name():
    imported = TransformerConfig(d_model=24, router=TopK(3, score="sigmoid"))
    tuned = config(init="a/b", router={"bias_rate": 0.1}, kernel="portable")
    model = build.model_config(tuned, imported)
    assert (model.d_model, model.kernel) == (24, "portable")
    assert model.router == TopK(3, score="sigmoid", bias_rate=0.1)
    assert build.model_config(config(init="a/b", router="sinkhorn"), imported).router == Sinkhorn(3)
    assert build.resolve(tuned, 0.0).loss.balance_coef == 0
    assert build.resolve(tuned.replace({"loss.balance_coef": 0.5}), 0.02).loss.balance_coef == 0.5


@pytest.mark.parametrize(
    ("table", "transport"),
    [
        ("auto", None),
        ({"parts": 2}, Auto(parts=2)),
        ("all-gather", AllGather()),
        ("ragged_all_to_all", RaggedAllToAll()),
        ({"kind": "all_to_all", "margin": 0.5}, AllToAll(0.5)),
    ],
)
def test_transports(table, transport):
    assert build.model_config(config(transport=table)).dispatch == transport


OVERLAPS = {"overlap_grad_reduce": True, "overlap_param_gather": True, "reuse_fp32_param": True}


@pytest.mark.parametrize(
    ("table", "zero"),
    [
        ({"stage": 1, "packing": "per_tensor"}, Zero(1, packing=PerTensor())),
        ({"stage": 2, "packing": {"max_bytes": "1MiB"}}, Zero(2, packing=Buckets(2**20))),
        ({"stage": 2} | OVERLAPS, Zero(2, **OVERLAPS)),
        (
            {"stage": 3, "cache_bytes": "1GB", "prefetch": 2, "offload": 0.5},
            Zero(3, cache_bytes=10**9, prefetch=2, offload=0.5),
        ),
        (
            {"stage": 3, "packing": {"kind": "chunks", "search": "optimal", "min_bytes": 64}},
            Zero(3, packing=Chunks("optimal", min_bytes=64)),
        ),
    ],
)
def test_zero(table, zero):
    assert build.trainer_options(config(zero=table))["zero"] == zero


def test_loss_scales():
    assert build.trainer_options(config(loss_scale=128))["loss_scale"] == LossScale.constant(128)
    options = build.trainer_options(config(loss_scale={"initial": 8, "hysteresis": 1}))
    assert options["loss_scale"] == LossScale(8, hysteresis=1)


@pytest.mark.parametrize(
    ("make", "tables"),
    [
        (build.model_config, {"router": {"kind": "sinkhorn", "groups": 2}}),
        (build.model_config, {"router": {"noise": {"kind": "jitter", "std": 1}}}),
        (build.model_config, {"transport": {"margin": 1}}),
        (build.trainer_options, {"zero": {"packing": {"search": "optimal"}}}),
        (build.optimizer, {"optimizer": {"momentum": 0.9}}),
        (build.optimizer, {"optimizer": {"kind": "sgd", "moments": "bf16"}}),
        (build.optimizer, {"schedule": {"decay_steps": 9}}),
    ],
)
def test_a_key_that_would_change_nothing_is_refused(make, tables):
    with pytest.raises(UsageError, match="does not apply"):
        make(config(**tables))


def test_a_key_waits_for_an_override_to_choose_its_kind():
    early = config(optimizer={"momentum": "0.5"}, transport={"margin": 1})
    assert early.optimizer.momentum == 0.5 and early.optimizer.b1 is None
    assert not hasattr(early.router, "scope")
    late = early.replace({"optimizer": "SGD", "transport": "all-gather"})
    assert late.optimizer.momentum == 0.5 and not hasattr(late.optimizer, "b1")
    assert build.model_config(late).dispatch == AllGather(1)
    with pytest.raises(UsageError, match=r"optimizer\.momentum should be less than 1, not 2"):
        config(optimizer={"momentum": 2})


@pytest.mark.parametrize(
    ("kind", "shares"),
    [
        ("constant", [0.25, 1, 1, 1, 1]),
        ("rsqrt", [0.25, 1, (4 / 7) ** 0.5, 0.5, 0.2]),
        ("linear", [0.25, 1, 0.775, 0.1, 0.1]),
        ("cosine", [0.25, 1, 0.1 + 0.45 * (1 + 0.5**0.5), 0.1, 0.1]),
    ],
)
def test_schedules(kind, shares):
    table = {"kind": kind, "warmup_steps": 4}
    rate = build.schedule(config(steps=16, schedule=table, optimizer={"learning_rate": 2}))
    np.testing.assert_allclose(rate(np.array([1, 4, 7, 16, 100]) - 1) / 2, shares, rtol=1e-5)


@pytest.mark.parametrize(
    ("table", "reference"),
    [
        ({"b2": 0.5}, optax.adamw(0.1, b2=0.5, weight_decay=0.1)),
        ({"kind": "sgd", "momentum": 0.5, "weight_decay": 0}, optax.sgd(0.1, 0.5)),
        (
            {"kind": "adafactor", "weight_decay": 0},
            optax.adafactor(0.1, multiply_by_parameter_scale=False),
        ),
    ],
)
def test_optimizers_are_optaxs(table, reference):
    constant = {"kind": "constant", "warmup_steps": 0}
    ours = build.optimizer(config(optimizer=table | {"learning_rate": 0.1}, schedule=constant))

    def run(optimizer):
        params = {"kernel": jnp.arange(1.0, 7).reshape(2, 3)}
        state = optimizer.init(params)
        for _ in range(3):
            updates, state = optimizer.update(jax.tree.map(jnp.sin, params), state, params)
            params = optax.apply_updates(params, updates)
        return params["kernel"]

    np.testing.assert_allclose(*jax.jit(lambda: (run(ours), run(reference)))(), rtol=1e-6)


def test_adafactor_takes_each_layer_and_expert_by_itself():
    table = {"kind": "adafactor", "learning_rate": 1, "weight_decay": 0}
    ours = build.optimizer(
        config(optimizer=table, schedule={"kind": "constant", "warmup_steps": 0})
    )
    grads = np.random.default_rng(0).standard_normal((2, 2, 2, 3, 4), np.float32)
    grads[1, 0, 1] *= 50  # in the second step, only this layer's expert is far over the limit

    @functools.partial(jax.jit, static_argnums=0)
    def second_update(optimizer, first, second):
        _, state = optimizer.update(first, optimizer.init(first), first)
        return optimizer.update(second, state, first)[0]

    found = second_update(ours, *({"w": ExpertParam(x, stacked_axes=1)} for x in grads))["w"]
    plain = optax.adafactor(1.0, multiply_by_parameter_scale=False)
    for layer, expert in np.ndindex(2, 2):
        expected = second_update(plain, *grads[:, layer, expert])
        np.testing.assert_allclose(found[layer, expert], expected, rtol=1e-5)


def test_bf16_moments_are_rounded_only_where_they_are_stored():
    table = {"moments": "bf16", "learning_rate": 1, "weight_decay": 0}
    ours = build.optimizer(
        config(optimizer=table, schedule={"kind": "constant", "warmup_steps": 0})
    )
    params = {"kernel": jnp.zeros(64)}
    state, update = ours.init(params), jax.jit(ours.update)
    assert jax.tree.structure(state) == jax.tree.structure(build.optimizer(config()).init(params))
    for step, grad in enumerate(np.random.default_rng(0).standard_normal((4, 64), np.float32), 1):
        mu = 0.9 * np.float32(state[0].mu["kernel"]) + 0.1 * grad
        nu = 0.95 * np.float32(state[0].nu["kernel"]) + 0.05 * grad**2
        updates, state = update({"kernel": grad}, state, params)
        expected = -mu / (1 - 0.9**step) / (np.sqrt(nu / (1 - 0.95**step)) + 1e-8)
        np.testing.assert_allclose(updates["kernel"], expected, atol=1e-5)
        for stored, exact in ((state[0].mu["kernel"], mu), (state[0].nu["kernel"], nu)):
            assert stored.dtype == jnp.bfloat16
            np.testing.assert_allclose(np.float32(stored), exact, rtol=2**-8)


@pytest.mark.parametrize("name", ["b1", "b2"])
def test_a_decay_that_bf16_would_undo_is_refused(name):
    build.optimizer(config(optimizer={name: 0.999, "moments": "fp32"}))
    with pytest.raises(UsageError, match=f"{name} = 0.999 .* at most 0.99"):
        build.optimizer(config(optimizer={name: 0.999, "moments": "bf16"}))
    every = jnp.bfloat16(1 + np.arange(128) / 128)
    assert (jnp.bfloat16(np.float32(every) * MAX_BF16_DECAY) < every).all()


def test_bf16_moments_take_four_bytes_less_a_parameter():
    full, half = config(), config(optimizer={"moments": "bf16"})
    model = build.model_config(full)
    params = nnx.state(nnx.eval_shape(lambda: Transformer(model, rngs=nnx.Rngs(0))), nnx.Param)
    saved = least_bytes(full, model, 1, 1) - least_bytes(half, model, 1, 1)
    assert saved == pytest.approx(4 * sum(x.size for x in jax.tree.leaves(params)), rel=0.01)


def test_weight_decay_takes_exactly_the_matrices():
    flags = ["qkv_bias", "out_bias", "sinks", "mlp_bias", "router_bias", "residual", "shared_gate"]
    table = dict.fromkeys(flags, True) | {"num_experts": [0, 4], "shared_hidden": 8}
    model = build.model_config(config(model=table | {"qk_norm": "head"}))
    params = nnx.state(nnx.eval_shape(lambda: Transformer(model, rngs=nnx.Rngs(0))), nnx.Param)
    optimizer = build.optimizer(config(optimizer="sgd"))

    @jax.jit
    def decay():
        ones = jax.tree.map(jnp.ones_like, params)
        return optimizer.update(jax.tree.map(jnp.zeros_like, ones), optimizer.init(ones), ones)[0]

    for path, update in nnx.to_flat_state(decay()):
        axes = update.ndim - ("stacks" in path) - ("experts" in path)
        assert np.asarray(update).any() == (axes >= 2), path


def test_frozen_patterns_match_whole_parts_of_a_name():
    gate, expert = ("stacks", 0, "moe", "gate"), ("stacks", 0, "moe", "experts", "w_gate")
    assert [build.is_frozen(path, ["gate"]) for path in (gate, expert)] == [True, False]
    assert [build.is_frozen(path, ["experts/w_*"]) for path in (gate, expert)] == [False, True]
    assert not build.is_frozen(gate, ["stack", "1/moe"])


@pytest.mark.parametrize(
    ("count", "experts", "shape"),
    [
        (4, [8], (2, 2)),
        (8, [8], (2, 4)),
        (6, [8], (3, 2)),
        (8, [0, 2, 8], (4, 2)),
        (3, [0], (3, 1)),
    ],
)
def test_the_default_mesh_suits_the_experts(count, experts, shape):
    assert choose_mesh(None, jax.devices("cpu")[:count], experts).devices.shape == shape


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_example_configs_build(path):
    example = load_config(path)
    trainer = build.trainer(example, build.model_config(example), None)
    assert trainer.zero.stage == example.zero.stage
