import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxmoe.errors import UsageError
from jaxmoe.kernels import grouped_matmul
from jaxmoe.mesh import make_mesh
from tests.kernels import reference
from tests.kernels.reference import assert_close, normal


def compiled(kernel="auto"):
    @jax.jit
    def run(rows, weights, sizes, cotangent):
        value, pull = jax.vjp(lambda *x: grouped_matmul(*x, sizes, kernel=kernel), rows, weights)
        return value, *pull(cotangent)

    return run


@pytest.mark.parametrize("count", [5, 701])
def test_any_sizes_match_numpy_whatever_the_unused_rows_hold(form, count):
    run, rng = compiled(), np.random.default_rng(0)
    rows, weights, cotangent = normal(1, (count, 7), (4, 7, 9), (count, 9))
    cases = [[0, 0, 0, 0], [count, 0, 0, 0], [0, 0, 0, count], [1, 0, count - 2, 1]]
    cases += [rng.multinomial(count, rng.dirichlet([0.7] * 5))[:4] for _ in range(25)]
    for sizes in map(np.array, cases):
        unused = np.arange(count)[:, None] >= sizes.sum()
        ours = run(
            np.where(unused, np.nan, rows), weights, sizes, np.where(unused, np.nan, cotangent)
        )
        value, d_rows, d_weights = map(np.asarray, ours)
        assert_close(ours, reference.grouped_matmul(rows, weights, sizes, cotangent))
        assert not value[sizes.sum() :].any() and not d_rows[sizes.sum() :].any()
        assert not d_weights[sizes == 0].any()


def test_infinite_weights_stay_within_their_group(form):
    rows, weights, cotangent = normal(2, (20, 7), (4, 7, 9), (20, 9))
    sizes = np.array([6, 5, 0, 7])
    expected = reference.grouped_matmul(rows, weights, sizes, cotangent)
    weights[1:3] = np.inf
    ours = [np.asarray(x) for x in compiled()(rows, weights, sizes, cotangent)]
    others = np.r_[0:6, 11:20]
    assert not np.isfinite(ours[0][6:11]).any()
    assert_close([x[others] for x in ours[:2]], [x[others] for x in expected[:2]])
    assert_close(ours[2], expected[2])


def test_half_precision_sums_in_float32(form):
    # In bf16, 256 + 1 is 256.
    rows, weights = jnp.ones((1536, 2), jnp.bfloat16), jnp.ones((64, 2, 2), jnp.bfloat16)
    sizes = np.array([1536] + [0] * 63)
    value, _, d_weights = compiled()(rows, weights, sizes, rows * 1.0078125)
    assert value.dtype == d_weights.dtype == jnp.bfloat16
    assert d_weights[0, 0, 0] == jnp.bfloat16(1536 * 1.0078125)


def test_replicated_weights_in_a_checked_shard_map_under_scan_and_remat(form):
    rows, weights, cotangent = normal(3, (6, 10, 5), (3, 5, 5), (6, 10, 5))
    sizes = np.random.default_rng(0).multinomial(10, [0.5, 0.1, 0.3, 0.1], 6)[:, :3]
    split = P(("data", "expert"))

    @jax.shard_map(mesh=make_mesh(2, 3), in_specs=(split, P(), split), out_specs=split)
    def sharded(rows, weights, sizes):
        return jax.lax.map(jax.checkpoint(lambda x: grouped_matmul(x, weights, sizes[0])), rows)

    ours = reference.value_and_gradients(lambda *x: sharded(*x, sizes), cotangent, rows, weights)
    parts = map(reference.grouped_matmul, rows, [weights] * 6, sizes, cotangent)
    value, d_rows, d_weights = map(np.stack, zip(*parts, strict=True))
    assert_close(ours, (value, d_rows, d_weights.sum(0)))


def test_the_comparison_kernel_agrees():
    rows, weights, cotangent = normal(4, (20, 7), (3, 7, 9), (20, 9))
    inputs = rows, weights, np.array([6, 0, 11]), cotangent
    assert_close(compiled("xla")(*inputs), reference.grouped_matmul(*inputs))


@pytest.mark.parametrize("form", ["tiles", "batched"], indirect=True)
def test_no_matmul_grows_with_the_number_of_groups(form):
    def flops(groups):
        shapes = [jax.ShapeDtypeStruct(s, "float32") for s in [(2**16, 256), (groups, 256, 256)]]
        call = jax.jit(lambda *x: grouped_matmul(*x, jnp.full(groups, 2**16 // groups)))
        return call.lower(*shapes).compile().cost_analysis()["flops"]

    assert flops(32) < 1.5 * flops(4)


@pytest.mark.parametrize(
    ("rows", "weights", "sizes"),
    [((4, 3), (2, 5, 3), [2, 2]), ((4, 3), (2, 3, 3), [4]), ((4, 3), (2, 3, 3), [2.0, 2.0])],
)
def test_shapes_that_do_not_fit_are_refused(rows, weights, sizes):
    with pytest.raises(UsageError, match=r"rows \[N, K\]"):
        grouped_matmul(np.ones(rows), np.ones(weights), np.array(sizes))


def test_no_rows_give_no_rows():
    assert grouped_matmul(np.ones((0, 3)), np.ones((2, 3, 5)), np.array([0, 0])).shape == (0, 5)
