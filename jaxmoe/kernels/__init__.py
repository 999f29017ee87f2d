"""Compute kernels: grouped matmuls, attention, the delta rule and the chunked losses."""

from jaxmoe.kernels.attention import attention
from jaxmoe.kernels.backends import BACKENDS
from jaxmoe.kernels.choice import KERNELS, check_kernel, choose_attention, choose_grouped
from jaxmoe.kernels.common import ATTENTION_OUTPUT
from jaxmoe.kernels.cross_entropy import cross_entropy, summed_cross_entropy
from jaxmoe.kernels.delta_rule import gated_delta_rule, short_convolution
from jaxmoe.kernels.divergence import summed_divergence
from jaxmoe.kernels.grouped.matmul import grouped_matmul, grouped_network, is_fused
from jaxmoe.kernels.interface import Kernel, KernelChoice
from jaxmoe.kernels.network import MATMUL_OUTPUT, Affine, LowRank, Routes, Stacked

__all__ = [
    "ATTENTION_OUTPUT",
    "BACKENDS",
    "KERNELS",
    "MATMUL_OUTPUT",
    "Affine",
    "Kernel",
    "KernelChoice",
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
    "summed_cross_entropy",
    "summed_divergence",
]
