"""Known ways for distributed training to go wrong, and users' own models and optimizers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmoe
from jaxmoe import Loss, Trainer, UsageError, Zero, make_mesh
from tests.reference import assert_close, make_trainer, pure
from tests.training.dense import Net, Weights, dense_trainer, points, squared_error

SGD = optax.sgd(1.0)
FROM_ZERO = optax.GradientTransformation(
    lambda _: {"t": 0}, lambda g, s, _: (g, {"t": s["t"] + 0.5})
)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def last_two_axes(params):
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    return jax.tree.map_with_path(lambda at, _: axes if "kernel" in str(at) else None, params)


# Each Newton-Schulz step triples the rounding error of a small singular value, so take two.
MUON = optax.contrib.muon(0.1, ns_steps=2, muon_weight_dimension_numbers=last_two_axes)


def one():
    return Weights(w=nnx.Param(jnp.float32(1)))


@pytest.mark.parametrize("zero", range(4))
def test_a_replicated_weight_gets_the_mean_gradient(zero):
    trainer = Trainer(one(), lambda m, x: (m.w * x).mean(), SGD, mesh=make_mesh(2, 2), zero=zero)
    assert trainer.gradients(trainer.init(), np.arange(1.0, 5))[1]["w"][...] == 2.5


@pytest.mark.parametrize(("mesh", "zero"), [((2, 2), 1), ((1, 4), 3)])
def test_expert_gradients_do_not_grow_with_the_expert_axis(mesh, zero):
    moe = jaxmoe.MoE(4, 2, 4, router=jaxmoe.TopK(1), bias=True, rngs=nnx.Rngs(0))
    moe.gate[...] = 100 * jnp.eye(4)
    trainer = Trainer(moe, lambda m, x: m(x)[0][:, 0].mean(), SGD, mesh=make_mesh(*mesh), zero=zero)
    grads = trainer.gradients(trainer.init(), np.tile(np.eye(4), (2, 1)))[1]
    assert_close(grads["experts"]["b_down"][...], np.tile([0.25, 0, 0, 0], (4, 1)))


@pytest.mark.parametrize("zero", [0, 2])
@pytest.mark.parametrize("own", [False, True])
def test_clipping_counts_each_element_once(zero, own):
    model = Weights(dense=nnx.Param(jnp.zeros(9)), experts=jaxmoe.ExpertParam(jnp.zeros((4, 4))))

    def loss_fn(m, x):  # each device holds half of the experts
        return m.dense[...].sum() + 2 * m.experts[...].sum()

    optimizer = optax.chain(optax.clip_by_global_norm(1), SGD) if own else SGD
    options = {"mesh": make_mesh(2, 2), "zero": zero, "clip_norm": None if own else 1}
    trainer = Trainer(model, loss_fn, optimizer, **options)
    state, metrics = trainer.step(trainer.init(), np.zeros(4))
    assert metrics["grad_norm"] == 5
    assert_close(pure(trainer.model(state)), [np.full(9, -0.2), np.full((4, 4), -0.2)])
    assert not model.dense[...].any()  # donation left the user's arrays alone


@pytest.mark.parametrize(("mesh", "microbatches"), [((2, 2), 1), ((1, 1), 4), ((2, 1), 2)])
def test_uneven_shards_are_weighed_by_their_targets(mesh, microbatches):
    def loss_fn(m, x):
        count = (x > 0).sum()
        return Loss(m.w * x.sum() / jnp.maximum(count, 1), count, metrics={"top": x.max()})

    trainer = Trainer(one(), loss_fn, SGD, mesh=make_mesh(*mesh), microbatches=microbatches)
    batch = np.array([[4, 0, 0], [0, 0, 0], [2, 2, 2], [0, 0, 0]], np.float32)
    state, metrics = trainer.step(trainer.init(), 0 * batch)
    assert (metrics["loss"], metrics["grad_norm"], metrics["skipped"]) == (0, 0, False)
    assert trainer.evaluate(state, batch) == {"loss": 2.5, "weight": 4, "top": 2.5}
    state, metrics = trainer.step(state, batch)
    assert (metrics["loss"], trainer.model(state).w[...]) == (2.5, -1.5)


@pytest.mark.parametrize(
    ("zero", "precision"),
    [(0, "fp32"), (2, "fp32"), (Zero(2, overlap_grad_reduce=False), "fp32"), (3, "fp16")],
)
def test_microbatches_of_any_weight_add_up_inside_a_stack(zero, precision):
    def loss_fn(m, batch):
        return Loss(squared_error(m, batch), batch["weight"].sum())

    # A factor of 2**20 on the loss would overflow fp16.
    weights = np.repeat([0, 1, 2**20, 2**19], 4)
    options = {"zero": zero, "precision": precision, "microbatches": 4, "loss_scale": 256}
    trainer = Trainer(Net, loss_fn, SGD, mesh=make_mesh(2, 2), **options)

    def whole(m, batch):
        return jnp.average(jnp.square(m(batch["x"]) - batch["y"]), weights=weights)

    expected = nnx.jit(nnx.value_and_grad(whole))(Net(nnx.Rngs(0)), points())
    found = trainer.gradients(trainer.init(0), points() | {"weight": weights})
    assert_close(found, expected, 16 * 2**-11 if precision == "fp16" else 2e-5)


def test_a_stack_may_run_inside_a_transformation_and_without_a_gradient():
    def loss_fn(m, batch):
        x = jax.checkpoint(lambda x: m.body(x)[0])(m.first(batch["x"]))
        return jnp.square(m.body(x)[0] - jax.lax.stop_gradient(m.body(2 * x)[0])).mean()

    trainer = Trainer(Net, loss_fn, SGD, mesh=make_mesh(4), zero=3, microbatches=2)
    expected = nnx.jit(nnx.value_and_grad(loss_fn))(Net(nnx.Rngs(0)), points())
    assert_close(trainer.gradients(trainer.init(0), points()), expected)


@pytest.mark.parametrize("mesh", [(4, 1), (1, 4), (2, 2), (1, 1)])
def test_a_loss_may_name_both_axes_whatever_their_sizes(mesh):
    def loss_fn(m, x):
        return jnp.square(jax.lax.all_gather(m.w * x, ("data", "expert")).sum())

    trainer = Trainer(one(), loss_fn, SGD, mesh=make_mesh(*mesh))
    loss, grads = trainer.gradients(trainer.init(), np.arange(4.0))
    assert (loss, grads["w"][...]) == (36, 72)


@jax.custom_vjp
def times(x, y):
    return x * y


times.defvjp(lambda x, y: (x * y, (x, y)), lambda saved, g: (g * saved[1], g * saved[0]))


@pytest.mark.parametrize(
    "use",
    [times, lambda x, constant: jax.lax.cond(x > 0, lambda: 3 * x, lambda: constant)],
    ids=["custom_vjp", "cond"],
)
def test_a_constant_works_with_the_fix_that_the_error_names(use):
    def trainer(mark):
        return Trainer(one(), lambda m, x: use(m.w * x[0], mark(jnp.float32(3))), SGD)

    with pytest.raises(UsageError, match=r"jaxmoe\.varying.* cond.* custom_vjp"):
        trainer(lambda x: x).lower(np.ones(8))
    fixed = trainer(jaxmoe.varying)
    assert fixed.gradients(fixed.init(), np.ones(8))[1]["w"][...] == 3


def test_an_optimizer_that_refuses_the_loss_goes_without_it():
    sam = optax.chain(optax.identity(), optax.contrib.sam(optax.sgd(0.25), optax.sgd(0.5)))
    trainer = Trainer(one(), lambda m, x: m.w**2 / 2, sam)
    state = trainer.init()
    for _ in range(2):
        state, _ = trainer.step(state, np.ones(8))
    assert trainer.model(state).w[...] == 1 - 0.25 * 1.5


def test_another_trainers_state_needs_the_conversion_that_the_error_names():
    options = [{"precision": "bf16", "zero": Zero(reuse_fp32_param=True)}, {"precision": "bf16"}]
    trainers = [
        Trainer(one(), lambda m, x: m.w / 8, SGD, **o)
        for o in [*options, {"precision": "fp16"}, {}]
    ]
    state = trainers[0].init()
    for old, new in itertools.pairwise(trainers):
        with pytest.raises(UsageError, match="from_logical"):
            new.step(state, np.ones(8))
        state, _ = new.step(new.from_logical(old.to_logical(state)), np.ones(8))
    assert new.model(state).w[...] == 5 / 8


def test_an_rnn_works_with_the_fix_that_the_error_names():
    rnn = nnx.RNN(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    x = points(40)["x"].reshape(8, 5, 3)
    with pytest.raises(UsageError, match=r"initial_carry=jaxmoe\.varying"):
        Trainer(rnn, lambda m, x: m(x).mean(), SGD).lower(x)

    def loss_fn(m, x):
        return m(x, initial_carry=jaxmoe.varying(jnp.zeros((len(x), 4)))).mean()

    trainer = Trainer(rnn, loss_fn, SGD)
    found = trainer.gradients(trainer.init(), x)
    assert_close(found, nnx.jit(nnx.value_and_grad(loss_fn))(rnn, x))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(0.1, min_dim_size_to_factor=4),
        optax.lars(1.0, trust_coefficient=0.1, trust_ratio_mask=matrices),
        pytest.param(MUON, marks=pytest.mark.slow),
        pytest.param(optax.MultiSteps(optax.noisy_sgd(0.1, key=0), 2), marks=pytest.mark.slow),
    ],
    ids=["adafactor", "masked lars", "muon", "noisy multi-step"],
)
def test_any_optax_transformation_means_what_it_does_on_one_device(optimizer):
    trainer = dense_trainer(optimizer=optimizer, zero=3)
    state = trainer.init(0)
    graph, params = nnx.split(Net(nnx.Rngs(0)))
    moments = optimizer.init(params)

    @jax.jit
    def step(params, moments):
        grads = jax.grad(lambda p: squared_error(nnx.merge(graph, p), points()))(params)
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments

    for _ in range(2):
        params, moments = step(params, moments)
        state = trainer.from_logical(trainer.to_logical(trainer.step(state, points())[0]))
    assert_close(pure(trainer.model(state)), params)


def test_frozen_parameters_have_no_gradient_no_decay_and_no_moments():
    adamw, frozen = optax.adamw(0.1, weight_decay=0.5), nnx.PathContains("up")
    trainer = dense_trainer(optimizer=adamw, zero=3, frozen=frozen)
    state = trainer.init(0)
    before = trainer.to_logical(state)["params"]
    grads = nnx.to_pure_dict(trainer.gradients(state, points())[1])
    expected = nnx.to_pure_dict(nnx.jit(nnx.grad(squared_error))(Net(nnx.Rngs(0)), points()))
    expected["body"]["block"]["up"] = jax.tree.map(np.zeros_like, expected["body"]["block"]["up"])
    assert_close(grads, expected)
    after = trainer.to_logical(trainer.step(state, points())[0])
    for name, value in after["params"].items():
        assert np.array_equal(value, before[name]) == ("/up/" in name)
    assert not any("/up/" in name for name in after["optimizer"])


def test_a_stack_called_twice_and_read_directly_at_stage_3():
    def loss_fn(m, batch):
        decay = sum(jnp.square(w).sum() for w in jax.tree.leaves(nnx.state(m, nnx.Param)))
        return m.body(m.body(m.first(batch["x"]))[0])[0].mean() + 0.1 * decay

    trainer = Trainer(Net, loss_fn, SGD, mesh=make_mesh(4), zero=3)
    expected = nnx.jit(nnx.value_and_grad(loss_fn))(Net(nnx.Rngs(0)), points())
    assert_close(trainer.gradients(trainer.init(0), points()), expected)


def test_a_stack_uses_the_weights_that_the_loss_gave_it():
    def loss_fn(m, batch):
        graph, state = nnx.split(m)
        return squared_error(nnx.merge(graph, jax.tree.map(lambda w: w / 2, state)), batch)

    trainer = Trainer(Net, loss_fn, SGD, mesh=make_mesh(4), zero=3)
    with pytest.warns(UserWarning, match="gathers all its blocks at once"):
        found = trainer.gradients(trainer.init(0), points())
    assert_close(found, nnx.jit(nnx.value_and_grad(loss_fn))(Net(nnx.Rngs(0)), points()))


def test_layers_stacked_by_the_users_own_vmap_and_scan():
    def build(rngs):
        keys = jax.random.split(rngs.params(), 3)
        return nnx.vmap(lambda key: jaxmoe.MoE(3, 4, 4, rngs=nnx.Rngs(key)))(keys)

    def loss_fn(layers, batch):
        run = nnx.scan(lambda x, moe: x + moe(x)[0], in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return jnp.square(run(batch["x"], layers)).mean()

    trainer = Trainer(build, loss_fn, SGD, mesh=make_mesh(2, 2), zero=1)
    expected = nnx.jit(nnx.value_and_grad(loss_fn))(build(nnx.Rngs(0)), points())
    assert_close(trainer.gradients(trainer.init(0), points()), expected)


def test_the_trained_model_runs_alone_and_under_the_mesh():
    trainer = make_trainer((2, 4), model={"experts": 2, "k": 1}, zero=1)
    model = trainer.model(trainer.init(0))
    tokens = np.arange(12).reshape(3, 4)
    alone = nnx.jit(lambda m: m(tokens, tokens > 1)[0])(model)
    with jax.set_mesh(trainer.mesh):
        assert_close(nnx.jit(lambda m: m(tokens, tokens > 1)[0])(model), alone)


def test_a_consumed_state_is_named():
    trainer = Trainer(one(), lambda m, x: (m.w * x).mean(), SGD)
    state = trainer.init()
    trainer.step(state, jnp.ones(8))
    with pytest.raises(UsageError, match="consumed this state"):
        trainer.step(state, jnp.ones(8))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: dense_trainer(microbatches=3).lower(points()), "multiple of 12, such as 24"),
        (lambda: dense_trainer().lower({"x": np.ones(4), "y": np.ones(8)}), "same number of rows"),
        (lambda: dense_trainer().lower(points() | {"id": ["a"]}), r"batch\['id'\]\[0\] has dtype"),
        (lambda: dense_trainer(zero=4), "0, 1, 2 or 3, not 4"),
        (lambda: dense_trainer(precision="fp8"), "'fp32', 'bf16' or 'fp16'"),
        (lambda: dense_trainer(clip_norm=float("nan")), "clip_norm must be a finite number"),
        (lambda: dense_trainer(reduce_dtype="half"), "needs precision"),
        (lambda: dense_trainer(zero=Zero(1, reuse_fp32_param=True)), 'needs precision "bf16"'),
        (lambda: dense_trainer(zero=Zero(3, prefetch=2)), "cache_bytes of at least 3440"),
        (lambda: dense_trainer(frozen=nnx.PathContains("typo")), "matches no parameter"),
        (lambda: dense_trainer(optimizer=optax.adam), r"like optax\.adamw"),
        (lambda: dense_trainer(optimizer=FROM_ZERO).lower(points()), "starts as int32.* float32"),
        (lambda: Trainer(one(), None, SGD, mesh=(2, 2)), "from jaxmoe.make_mesh"),
        (lambda: Trainer(Weights(w=nnx.Param(jnp.ones(2) * 1j)), None, SGD), "w is complex"),
        (lambda: Trainer(Weights(w=nnx.Param({"a": jnp.ones(2)})), None, SGD), "w holds a dict"),
        (lambda: Zero(2, cache_bytes=1), "apply to stage 3"),
        (lambda: Zero(3, overlap_param_gather=True), "stages 1 and 2"),
        (lambda: Zero(1, offload=2), "from 0 to 1"),
        (lambda: make_trainer((1, 3)), "8 experts cannot be split over expert=3"),
        (lambda: Trainer(one(), lambda m, x: m.w * x, SGD).lower(np.ones(8)), "must be a scalar"),
        (lambda: Trainer(one(), lambda m, x: (1, 2), SGD).lower(np.ones(8)), "returned a tuple"),
        (
            lambda: Trainer(one(), None, SGD, mesh=jax.make_mesh((2, 2), ("data", "stage"))),
            "no tensor parallelism",
        ),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(UsageError, match=message):
        attempt()
