"""Kernels for NVIDIA GPUs from Ampere on, in Pallas's Triton dialect. CPUs interpret them.

JAX 0.12.2 removed that dialect, so import this package only once `choice` has picked it.
"""
