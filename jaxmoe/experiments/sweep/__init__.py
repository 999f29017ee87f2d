"""Measure a grid of layouts, and check each against the result on one device."""

from jaxmoe.experiments.sweep.results import Pick, Row, Sweep
from jaxmoe.experiments.sweep.search import sweep

__all__ = ["Pick", "Row", "Sweep", "sweep"]
