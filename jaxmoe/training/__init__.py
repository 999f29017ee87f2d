"""The trainer. To follow a step, read `trainer`, then `step`, then `forward_backward`.

`assembly` checks the options and builds the parts, and `jitted` compiles them. `state` lays the
training state out on the devices. The collectives of ZeRO are in `jaxmoe.sharding`.
"""

from jaxmoe.training.batch import Shared
from jaxmoe.training.expert_placement import ExpertPlacement
from jaxmoe.training.loss import Loss, Metrics
from jaxmoe.training.precision import LossScale
from jaxmoe.training.state.train_state import TrainState
from jaxmoe.training.trainer import NonFiniteGradient, Trainer

__all__ = [
    "ExpertPlacement",
    "Loss",
    "LossScale",
    "Metrics",
    "NonFiniteGradient",
    "Shared",
    "TrainState",
    "Trainer",
]
