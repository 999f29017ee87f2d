"""A parameter's role is its type."""

from flax import nnx


class ExpertParam(nnx.Param):
    """A weight whose leading axis is the expert. Each device holds its own experts' slices."""


class Fp32Param(nnx.Param):
    """A weight that stays in float32 under half precision, as a router's does."""
