"""Apex O2's cast: working weights in half precision, routers in fp32."""

import torch
from torch import Tensor, nn

from parity.reference.moe import Mixer
from parity.reference.router import Router

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


def router_weights(model: nn.Module) -> set[nn.Parameter]:
    routers = [module for module in model.modules() if isinstance(module, Router | Mixer)]
    return {weight for module in routers for weight in module.parameters()}


def cast(model: nn.Module, dtype: str) -> None:
    if dtype == "fp64":
        model.double()
        return
    for weight in set(model.parameters()) - router_weights(model):
        weight.data = weight.data.to(DTYPES[dtype])


def widen(tensor: Tensor) -> Tensor:
    """To fp32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
