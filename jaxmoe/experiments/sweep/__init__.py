"""Sweeps: `sweep` times a grid of layouts, and `sweep_runs` trains a grid of runs to rank them."""

from jaxmoe.experiments.sweep.results import Pick, Row, Sweep
from jaxmoe.experiments.sweep.runs import RunSweep
from jaxmoe.experiments.sweep.search import sweep
from jaxmoe.experiments.sweep.training import sweep_runs

__all__ = ["Pick", "Row", "RunSweep", "Sweep", "sweep", "sweep_runs"]
