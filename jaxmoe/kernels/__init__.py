"""The heavy arithmetic: grouped matmuls, attention and the language-model loss."""

from jaxmoe.kernels.attention import attention
from jaxmoe.kernels.cross_entropy import cross_entropy
from jaxmoe.kernels.grouped import KERNELS, grouped_matmul, grouped_network
from jaxmoe.kernels.network import MATMUL_OUTPUT, Affine

__all__ = [
    "KERNELS",
    "MATMUL_OUTPUT",
    "Affine",
    "attention",
    "cross_entropy",
    "grouped_matmul",
    "grouped_network",
]
