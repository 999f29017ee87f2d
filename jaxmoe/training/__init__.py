"""The trainer and its options: ZeRO, packing, precision and checkpoints."""

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.optim import per_block, whole_stacks
from jaxmoe.sharding.bucketing import Buckets, Chunks, PerTensor
from jaxmoe.sharding.layout import param_shardings
from jaxmoe.sharding.zero import Zero
from jaxmoe.training.loss import Loss, Metrics
from jaxmoe.training.loss_scale import LossScale
from jaxmoe.training.state.layout import TrainState
from jaxmoe.training.trainer import NonFiniteGradient, Trainer

__all__ = [
    "Buckets",
    "Checkpoints",
    "Chunks",
    "Loss",
    "LossScale",
    "Metrics",
    "NonFiniteGradient",
    "PerTensor",
    "TrainState",
    "Trainer",
    "Zero",
    "param_shardings",
    "per_block",
    "whole_stacks",
]
