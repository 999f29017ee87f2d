"""Checks on JAX programs: which kernels they call, and how far their results differ."""

import re
from typing import Any

import jax
from jax.typing import DTypeLike

from benchmarks.gpu_check.findings import Report
from jaxmoe.kernels import BACKENDS, choose_grouped
from jaxmoe.testing import relative_error

# Relative to a tensor's largest value: the bf16 rounding error of a whole model, and of one kernel.
MODEL_TOLERANCE, KERNEL_TOLERANCE = 2**-4, 2**-5
_KERNEL_CALL = re.compile(r'custom_call @"?([\w$.]*(?:mosaic_gpu|triton|cudnn)[\w$.]*)')


def kernel_calls(lowered: jax.stages.Lowered) -> list[str]:
    """List the kinds of GPU kernel that a program calls."""
    return sorted(set(_KERNEL_CALL.findall(lowered.as_text())))


def check_fast_kernels(
    report: Report, name: str, lowered: jax.stages.Lowered, experts: DTypeLike | None = None
) -> None:
    """Check that a program calls GPU kernels, and has not fallen back to the portable ones.

    If it has experts, `experts` is their dtype.
    """
    name = f"{name} reaches the fast kernels"
    if report.needs_a_gpu(name):
        return
    calls = kernel_calls(lowered)
    grouped = None if experts is None else choose_grouped("auto", experts)
    detail = f"It calls {', '.join(calls) or 'none'}" + (f"; experts: {grouped}" if grouped else "")
    report.check(name, bool(calls) and not (grouped and BACKENDS[grouped].portable), detail)


def largest_error(ours: Any, expected: Any) -> float:
    """Return the largest relative error of any leaf."""
    return max(jax.tree.leaves(jax.tree.map(relative_error, ours, expected)))
