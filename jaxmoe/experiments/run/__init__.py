"""A training run: its checks, its loop, its folder, resuming it and exporting it."""

from jaxmoe.experiments.run.driver import Result, check, train
from jaxmoe.experiments.run.loop import evaluate

__all__ = ["Result", "check", "evaluate", "train"]
