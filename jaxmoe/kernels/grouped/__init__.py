"""Grouped matmuls: rows sorted by group, each multiplied by its own group's weights."""

from jaxmoe.kernels.grouped.matmul import grouped_matmul, grouped_network

__all__ = ["grouped_matmul", "grouped_network"]
