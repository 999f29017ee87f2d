"""Routers, which give each token its experts, and the statistics that they report."""

from jaxmoe.routing.balance import balance_loss, update_bias, z_loss
from jaxmoe.routing.capacity import Capacity
from jaxmoe.routing.context import ROUTER_CHOICES, Context, Routing
from jaxmoe.routing.noise import Gaussian, Jitter
from jaxmoe.routing.router import Router
from jaxmoe.routing.sinkhorn import Sinkhorn
from jaxmoe.routing.stats import LayerStats, Stats, imbalance
from jaxmoe.routing.topk import TopK

__all__ = [
    "ROUTER_CHOICES",
    "Capacity",
    "Context",
    "Gaussian",
    "Jitter",
    "LayerStats",
    "Router",
    "Routing",
    "Sinkhorn",
    "Stats",
    "TopK",
    "balance_loss",
    "imbalance",
    "update_bias",
    "z_loss",
]
