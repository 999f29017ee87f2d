"""The trainer and its options: ZeRO, packing, precision and checkpoints."""

from jaxmoe.training.checkpoint import Checkpoints
from jaxmoe.training.layout import param_shardings
from jaxmoe.training.loss import Loss, Metrics
from jaxmoe.training.loss_scale import LossScale
from jaxmoe.training.optimizers import per_block, whole_stacks
from jaxmoe.training.packing import Buckets, Chunks, PerTensor
from jaxmoe.training.storage import TrainState
from jaxmoe.training.trainer import NonFiniteGradient, Trainer
from jaxmoe.training.zero import Zero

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
