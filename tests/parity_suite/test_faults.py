"""Plant real faults in jaxmoe. The suite must catch each, and point at the right tensor."""

import os
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxmoe.kernels.cross_entropy import LogitScale
from jaxmoe.layers import moe, packed, streaming
from jaxmoe.mesh import Grid, Placement, rank
from jaxmoe.models import Rope, distillation, grpo, preference
from jaxmoe.routing import Capacity, Gaussian, routers
from jaxmoe.sharding import reduction
from jaxmoe.training.state.layout import StateLayout
from parity.suite.cases import select

TRAINING = "router-bias-update-2x2-fp32"


def wrap(monkeypatch, owner, name, faulty):
    """Replace a function by `faulty(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: faulty(original, *args, **kwargs))


def expert_gradients_times_ep(reduce, self, grads):
    return {
        name: grad * lax.axis_size(self.layouts[name].owners)
        for name, grad in reduce(self, grads).items()
    }


def missing_psum(all_reduce, grads, layouts):
    # Only the first replica's own gradient survives; `check_vma` forbids simply leaving it out.
    first = rank(layouts[0].replicas) == 0
    return all_reduce([jnp.where(first, grad, 0) for grad in grads], layouts)


def doubled_psum(all_reduce, grads, layouts):
    return [lax.psum(grad, layouts[0].replicas) for grad in all_reduce(grads, layouts)]


def local_clipping_norm(norm, self, grads):
    return norm(self, {n: jnp.where(rank(Grid.current().all) == 0, g, 0) for n, g in grads.items()})


def local_overflow_decision(norm, self, grads):
    last = rank(Grid.current().all) == lax.axis_size(Grid.current().all) - 1
    return norm(self, {n: jnp.where(last | jnp.isfinite(g), g, 0) for n, g in grads.items()})


def bf16_router(project, x, weight, bias=None):
    return lax.reduce_precision(project(x, weight, bias), exponent_bits=8, mantissa_bits=7)


def local_balance_loss(balance_loss, probs, experts, context, scope):
    return balance_loss(probs, experts, context, scope="device")


def balance_loss_trains_nothing(balance_loss, *args, **kwargs):
    return lax.stop_gradient(balance_loss(*args, **kwargs))


def capacity_off_by_one(size, *args, **kwargs):
    return size(*args, **kwargs) + 1


def bias_moves_the_wrong_way(update_bias, bias, load, rate):
    return update_bias(bias, load, -rate)


def variance_taken_for_deviation(add_noise, self, x, context):
    return add_noise(replace(self, std=1 / x.shape[1]), x, context)


def contiguous_replica_groups(replica_group, self, rank):
    return range(rank - rank % self.dp_size, rank - rank % self.dp_size + self.dp_size)


def second_moment_lost(arrays, self, tree):
    return {name: x * 0 if "/nu/" in name else x for name, x in arrays(self, tree).items()}


def moments_kept_in_bf16(arrays, self, tree):
    return {
        name: lax.reduce_precision(x, 8, 7) if "/mu/" in name or "/nu/" in name else x
        for name, x in arrays(self, tree).items()
    }


def positions_restart_in_each_part(angles, self, positions, dim):
    return angles(self, positions - positions[:, :1], dim)


def gradients_left_in_their_slots(read_grads, self, grads, tables):
    return grads


def gradients_return_to_the_wrong_block(reduce, self, grads):
    return {name: blocks[::-1] for name, blocks in reduce(self, grads).items()}


def swapped_nibbles(widen, codes, *args):
    return widen(codes << 4 | codes >> 4, *args)


def scales_off_by_a_block(widen, codes, scales, *args):
    return widen(codes, jnp.roll(scales, 1, axis=-2), *args)


def the_next_block_is_never_fetched(fetch_block, stacks, index):
    return fetch_block(stacks, 0 * index)


def mean_of_means(with_router_losses, loss, *args, **kwargs):
    return with_router_losses(replace(loss, weight=jnp.minimum(loss.weight, 1)), *args, **kwargs)


def rejected_answers_get_no_gradient(difference, values):
    return difference(values.at[..., 1].set(lax.stop_gradient(values[..., 1])))


def temperature_on_one_side(divergence, *args, **kwargs):
    return divergence(*args, **kwargs | {"teacher_scale": LogitScale()})


def divergence_reversed(divergence, *args, beta, **kwargs):
    return divergence(*args, beta=1 - beta, **kwargs)


def ratios_not_clipped(clipped_loss, *args, **kwargs):
    return clipped_loss(*args, **kwargs | {"epsilon": 1.0, "epsilon_high": 1e9})


def penalty_trains_nothing(kl, log_ratio):
    return lax.stop_gradient(kl(log_ratio))


NF4, MXFP4 = "packed-nf4-2x2-fp32", "packed-mxfp4-offload"
DPO, DISTILL, GRPO = (
    f"{n}-2x2-fp32" for n in ("dpo-sft-lora", "distill-jsd", "grpo-reference-lora")
)
FAULTS = [
    (expert_gradients_times_ep, reduction.Reducer, "reduce", TRAINING, "gradient norm"),
    (missing_psum, reduction, "_all_reduce", TRAINING, "gradient norm"),
    (doubled_psum, reduction, "_all_reduce", TRAINING, "gradient norm"),
    (local_clipping_norm, reduction.Reducer, "norm", TRAINING, "gradient norm"),
    (local_overflow_decision, reduction.Reducer, "norm", "reduce-fp16-4x1", "skipping of step 4"),
    (bf16_router, moe, "project_in_fp32", "layer-2x2-bf16", ("routes", "balance loss")),
    (local_balance_loss, routers, "balance_loss", "layer-2x2-fp32", "balance loss"),
    (balance_loss_trains_nothing, routers, "balance_loss", "layer-1x1", "input gradient"),
    (capacity_off_by_one, Capacity, "size", "colossalai-top2", "output"),
    (bias_moves_the_wrong_way, moe, "update_bias", TRAINING, "weight stacks/0/block/moe/selection"),
    (variance_taken_for_deviation, Gaussian, "__call__", "router-gaussian", "tokens served"),
    (contiguous_replica_groups, Placement, "replica_group", "groups-1x4", "groups of 2 experts"),
    (
        gradients_left_in_their_slots,
        StateLayout,
        "read_grads",
        "rebalance",
        "gradient of stacks/0/block/moe/experts",
    ),
    (second_moment_lost, StateLayout, "optimizer_arrays", TRAINING, "Adam's nu"),
    (moments_kept_in_bf16, StateLayout, "optimizer_arrays", "reduce-fp16-4x1", "Adam's mu"),
    (positions_restart_in_each_part, Rope, "angles", "context-2x2", "loss"),
    (
        gradients_return_to_the_wrong_block,
        reduction.Reducer,
        "reduce_from_stages",
        "pipeline-2x2",
        "gradient of",
    ),
    (swapped_nibbles, packed, "widen", NF4, "loss"),
    (scales_off_by_a_block, packed, "widen", MXFP4, "loss"),
    (rejected_answers_get_no_gradient, preference, "_chosen_less_rejected", DPO, "gradient of"),
    (mean_of_means, grpo, "with_router_losses", GRPO, "loss"),
]
if os.environ.get("PARITY_FULL") == "1":
    FAULTS += [
        (swapped_nibbles, packed, "widen", MXFP4, "loss"),
        (scales_off_by_a_block, packed, "widen", NF4, "loss"),
        (the_next_block_is_never_fetched, streaming, "fetch_block", MXFP4, "loss"),
        (mean_of_means, preference, "with_router_losses", DPO, "loss"),
        (mean_of_means, distillation, "with_router_losses", DISTILL, "loss"),
        (temperature_on_one_side, distillation, "summed_divergence", DISTILL, "loss"),
        (divergence_reversed, distillation, "summed_divergence", DISTILL, "loss"),
        (ratios_not_clipped, grpo, "clipped_loss", GRPO, "loss"),
        (penalty_trains_nothing, grpo, "_kl", GRPO, "gradient of"),
    ]
FAST = (expert_gradients_times_ep, contiguous_replica_groups)


@pytest.fixture(autouse=True)
def fresh_traces():
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("fault", "owner", "name", "case", "first"),
    [
        pytest.param(*row, id=row[0].__name__, marks=() if row[0] in FAST else pytest.mark.slow)
        for row in FAULTS
    ],
)
def test_the_default_set_catches(fault, owner, name, case, first, run_case, monkeypatch):
    (case,) = select([case])
    wrap(monkeypatch, owner, name, fault)
    result = run_case(case)
    assert case.default and not result.passed
    assert result.failures[0].tensor.startswith(first), str(result)
