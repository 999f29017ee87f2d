"""Parameters' roles, declared and inferred."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxmoe
from jaxmoe import Role, UsageError, has_role, roles


class Plain(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(5, 4, rngs=rngs)
        self.conv = nnx.Conv(4, 4, (3,), rngs=rngs)
        self.norms = jaxmoe.Stack(lambda rngs: nnx.LayerNorm(4, rngs=rngs), 2, rngs=rngs)
        self.head = nnx.Linear(4, 5, rngs=rngs)
        self.gain = nnx.Param(jnp.ones(4))
        self.table = nnx.Param(jnp.ones((3, 4)), role="embedding")


def by_name(tree):
    return {"/".join(map(str, path)): leaf for path, leaf in nnx.to_flat_state(tree)}


def test_plain_nnx_layers_get_sensible_roles():
    assert by_name(roles(nnx.state(nnx.eval_shape(lambda: Plain(nnx.Rngs(0)))))) == {
        "embed/embedding": Role("embedding", (), None, (0,), (1,)),
        "conv/kernel": Role("projection", (), None, (0, 1), (2,)),
        "conv/bias": Role("bias"),
        "norms/block/scale": Role("norm", (0,)),
        "norms/block/bias": Role("bias", (0,)),
        "head/kernel": Role("head", (), None, (0,), (1,)),
        "head/bias": Role("bias"),
        "gain": Role("other"),
        "table": Role("embedding", (), None, (0,), (1,)),
    }


def test_the_transformers_parameters_by_role():
    on = ("sinks", "mlp_bias", "router_bias", "shared_gate", "residual")
    config = jaxmoe.TransformerConfig(shared_hidden=8, **dict.fromkeys(on, True))
    model = nnx.eval_shape(lambda: jaxmoe.Transformer(config, rngs=nnx.Rngs(0)))
    for kind, names in {
        "projection": {"kernel", "w_gate", "w_up", "w_down"},
        "embedding": {"embedding"},
        "head": {"kernel"},
        "router": {"gate", "shared_gate", "mixer"},
        "norm": {"scale"},
        "bias": {"b_gate", "b_up", "b_down", "gate_bias", "mixer_bias"},
        "other": {"sinks"},
    }.items():
        found = by_name(nnx.state(model, has_role(kind)))
        assert {name.rpartition("/")[2] for name in found} == names


def test_a_trainer_freezes_by_role_and_decays_by_role():
    def matrices(params):
        return jax.tree.map(lambda role: role.is_matrix, roles(params))

    def loss_fn(model, batch):
        return jaxmoe.Loss(0 * model.gain[...].sum() * batch.sum())

    decay = optax.chain(optax.add_decayed_weights(0.5, mask=matrices), optax.sgd(1))
    trainer = jaxmoe.Trainer(
        Plain, loss_fn, decay, mesh=jaxmoe.make_mesh(), frozen=has_role("embedding")
    )
    state = trainer.init(0)
    before = jax.device_get(trainer.to_logical(state)["params"])
    after = trainer.to_logical(trainer.step(state, jnp.ones((1, 1)))[0])["params"]
    changed = {name for name in before if (before[name] != jax.device_get(after[name])).any()}
    assert changed == {"conv/kernel", "head/kernel"}


@pytest.mark.parametrize(("role", "message"), [("nrom", "must be"), ("head", "only 1 of its axes")])
def test_a_wrong_role_is_refused(role, message):
    with pytest.raises(UsageError, match=message):
        roles({"w": nnx.Param(jnp.ones(3), role=role)})
