"""Compute kernels: grouped matmuls, attention, recurrences and the chunked losses."""

from jaxmoe.kernels.attention import attention
from jaxmoe.kernels.backends import BACKENDS
from jaxmoe.kernels.choice import KERNELS, check_kernel, choose_attention, choose_grouped
from jaxmoe.kernels.common import ATTENTION_OUTPUT
from jaxmoe.kernels.cross_entropy import LogitScale, cross_entropy, summed_cross_entropy
from jaxmoe.kernels.delta_rule import gated_delta_rule
from jaxmoe.kernels.divergence import summed_divergence
from jaxmoe.kernels.grouped.matmul import grouped_matmul, grouped_network, is_fused
from jaxmoe.kernels.interface import Kernel, KernelChoice
from jaxmoe.kernels.network import MATMUL_OUTPUT, Affine, LowRank, Routes, Stacked
from jaxmoe.kernels.recurrence import short_convolution
from jaxmoe.kernels.state_space import state_space

__all__ = [
    "ATTENTION_OUTPUT",
    "BACKENDS",
    "KERNELS",
    "MATMUL_OUTPUT",
    "Affine",
    "Kernel",
    "KernelChoice",
    "LogitScale",
    "LowRank",
    "Routes",
    "Stacked",
    "attention",
    "check_kernel",
    "choose_attention",
    "choose_grouped",
    "cross_entropy",
    "gated_delta_rule",
    "grouped_matmul",
    "grouped_network",
    "is_fused",
    "short_convolution",
    "state_space",
    "summed_cross_entropy",
    "summed_divergence",
]
