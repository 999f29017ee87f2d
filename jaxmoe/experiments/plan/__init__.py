"""The planner: it estimates each layout's memory, traffic and speed without running it."""

from jaxmoe.experiments.hardware import PROFILES, Hardware
from jaxmoe.experiments.plan.advice import Alternative
from jaxmoe.experiments.plan.estimate import Estimate
from jaxmoe.experiments.plan.result import Plan
from jaxmoe.experiments.plan.search import plan

__all__ = ["PROFILES", "Alternative", "Estimate", "Hardware", "Plan", "plan"]
