"""Every candidate kernel, value and gradients, against the portable form, with its TFLOP/s."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.gpu_check.findings import Report
from benchmarks.gpu_check.programs import check_fast_kernels, largest_error
from benchmarks.gpu_check.sizes import Sizes
from benchmarks.gpu_check.timing import seconds
from jaxmoe.kernels import attention, grouped_matmul

# Of a tensor's largest value: a few roundings.
TOLERANCE = {"bfloat16": 2**-5, "float16": 2**-8}


class Candidate(NamedTuple):
    """`function(*inputs, *fixed)`. A fast one must call a GPU kernel."""

    name: str
    function: Callable[..., jax.Array]
    fast: bool = True


class Problem(NamedTuple):
    """Random inputs of `shapes` take gradients, and `fixed` ones follow them.

    `flops` is the useful work, forward and backward; without it nothing is timed.
    """

    name: str
    shapes: Sequence[tuple[int, ...]]
    fixed: Sequence[Any]
    portable: Callable[..., jax.Array]
    candidates: Sequence[Candidate]
    flops: float | None = None
    dtype: str = "bfloat16"


def check(report: Report) -> None:
    sizes = report.session.sizes
    for problem in (*_grouped_matmuls(sizes), *_attentions(sizes)):
        with report.attempt(problem.name):
            _solve(report, problem)


def _grouped_matmuls(sizes: Sizes) -> Iterator[Problem]:
    portable, auto = partial(grouped_matmul, kernel="portable"), Candidate("auto", grouped_matmul)
    rows, rng = sizes.tokens * sizes.k, np.random.default_rng(0)
    # About as uneven as a trained router's loads.
    loads = rng.multinomial(rows, rng.dirichlet([2.0] * sizes.experts))
    inner, outer = sizes.d_model, 2 * sizes.d_hidden
    shapes = (rows, inner), (sizes.experts, inner, outer)
    yield Problem("grouped matmul", shapes, [loads], portable, [auto], 6 * rows * inner * outer)

    # Sizes that fill no block, empty groups, and rows past the last group.
    dense = Candidate("ragged_dot", partial(grouped_matmul, kernel="xla"), fast=False)
    shapes, loads = ((1001, 200), (5, 200, 72)), np.array([0, 513, 1, 0, 390])
    yield Problem("odd grouped matmul", shapes, [loads], portable, [auto, dense], dtype="float16")


def _attentions(sizes: Sizes) -> Iterator[Problem]:
    def attend(kernel: str, window: int | None, q: Any, k: Any, v: Any, segments: Any) -> Any:
        scale = q.shape[-1] ** -0.5
        return attention(q, k, v, scale=scale, segments=segments, window=window, kernel=kernel)

    heads = sizes.heads, sizes.kv_heads, sizes.kv_heads
    shapes = [(sizes.rows, sizes.length, count, sizes.head_dim) for count in heads]
    position = np.arange(sizes.length)
    starts = np.random.default_rng(0).random((sizes.rows, sizes.length)) < 4 / sizes.length
    for name, segments, window in [
        ("causal attention", None, None),
        ("packed attention", starts.cumsum(1), None),
        ("windowed attention", None, sizes.length // 4),
    ]:
        first = np.maximum.accumulate(position * starts * (segments is not None), axis=1)
        pairs = np.minimum(position - first + 1, window or sizes.length).sum()
        flops = 12.0 * pairs * sizes.heads * sizes.head_dim
        portable, auto = (partial(attend, kernel, window) for kernel in ("portable", "auto"))
        yield Problem(name, shapes, [segments], portable, [Candidate("auto", auto)], flops)


def _solve(report: Report, problem: Problem) -> None:
    def normal(seed: int, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.normal(jax.random.key(seed), shape, problem.dtype)

    inputs = [normal(seed, shape) for seed, shape in enumerate(problem.shapes, 1)]
    fixed = jax.device_put(list(problem.fixed))
    output = jax.eval_shape(problem.portable, *inputs, *fixed)
    arguments = inputs, fixed, normal(0, output.shape).astype(output.dtype)

    def run(candidate: Candidate) -> Any:
        name = f"{problem.name}, {candidate.name}"
        lowered = jax.jit(partial(_value_and_gradients, candidate.function)).lower(*arguments)
        if candidate.fast:
            check_fast_kernels(report, name, lowered)
        once = partial(lowered.compile(), *arguments)
        results = jax.block_until_ready(once())
        if problem.flops:
            time = seconds(once, jax.block_until_ready)
            rate = problem.flops / time / 1e12
            report.figure(name, rate, f"{rate:.3g} TFLOP/s, {1000 * time:.3g} ms")
        return results

    expected = run(Candidate("portable", problem.portable, fast=False))
    for candidate in problem.candidates:
        name = f"{problem.name}, {candidate.name}, value and gradients"
        with report.attempt(name):
            report.within(name, largest_error(run(candidate), expected), TOLERANCE[problem.dtype])


def _value_and_gradients(
    function: Callable[..., jax.Array], inputs: list, fixed: list, cotangent: jax.Array
) -> tuple[jax.Array, ...]:
    value, pull = jax.vjp(lambda *x: function(*x, *fixed), *inputs)
    return value, *pull(cotangent)
