"""Which layouts fit, what they send and how fast they may be, found without running them."""

from jaxmoe.experiments.hardware import PROFILES, Hardware
from jaxmoe.experiments.plan.estimate import Estimate
from jaxmoe.experiments.plan.result import Plan
from jaxmoe.experiments.plan.search import plan

__all__ = ["PROFILES", "Estimate", "Hardware", "Plan", "plan"]
