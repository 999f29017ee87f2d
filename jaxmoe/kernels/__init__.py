"""The heavy arithmetic: grouped matmuls, attention and the language-model loss."""

from jaxmoe.kernels.attention import attention
from jaxmoe.kernels.choice import KERNELS, choose_grouped
from jaxmoe.kernels.cross_entropy import cross_entropy
from jaxmoe.kernels.grouped import grouped_matmul, grouped_network
from jaxmoe.kernels.network import MATMUL_OUTPUT, Affine, Routes

__all__ = [
    "KERNELS",
    "MATMUL_OUTPUT",
    "Affine",
    "Routes",
    "attention",
    "choose_grouped",
    "cross_entropy",
    "grouped_matmul",
    "grouped_network",
]
