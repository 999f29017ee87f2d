"""Mixture-of-Experts training in JAX: the mesh changes speed and memory, never the result."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxmoe.workarounds.huge_pages import use_huge_pages

__version__ = "0.2.0"

if TYPE_CHECKING:
    from jaxmoe.checkpoint import Checkpoints
    from jaxmoe.dispatch import AllGather, AllToAll, Dispatcher, RaggedAllToAll
    from jaxmoe.distributed import start_distributed
    from jaxmoe.errors import RunError, UsageError
    from jaxmoe.experiments.trained.loading import load as load
    from jaxmoe.kernels import KernelChoice, attention, grouped_matmul
    from jaxmoe.layers import (
        MLP,
        Dropout,
        ExpertParam,
        FeedForward,
        Fp32Param,
        Linear,
        MoE,
        PerBlock,
        Role,
        Stack,
        add_lora,
        has_role,
        merge_lora,
        roles,
    )
    from jaxmoe.mesh import (
        Placement,
        join_sequence,
        make_mesh,
        placement,
        split_sequence,
        total,
        varying,
    )
    from jaxmoe.models import (
        Transformer,
        TransformerConfig,
        from_hf,
        generate,
        lm_loss,
        prune,
        sample,
        to_hf,
        token_logprobs,
        upcycle,
    )
    from jaxmoe.optim import muon, per_block, whole_stacks
    from jaxmoe.routing import (
        Capacity,
        Context,
        Gaussian,
        Jitter,
        LayerStats,
        Router,
        Routing,
        Sinkhorn,
        Stats,
        TopK,
    )
    from jaxmoe.sharding import Buckets, Chunks, PerTensor, Zero
    from jaxmoe.training import (
        ExpertPlacement,
        Loss,
        LossScale,
        NonFiniteGradient,
        Trainer,
        TrainState,
    )
    from jaxmoe.tuning import tune_kernels

__all__ = [
    "MLP",
    "AllGather",
    "AllToAll",
    "Buckets",
    "Capacity",
    "Checkpoints",
    "Chunks",
    "Context",
    "Dispatcher",
    "Dropout",
    "ExpertParam",
    "ExpertPlacement",
    "FeedForward",
    "Fp32Param",
    "Gaussian",
    "Jitter",
    "KernelChoice",
    "LayerStats",
    "Linear",
    "Loss",
    "LossScale",
    "MoE",
    "NonFiniteGradient",
    "PerBlock",
    "PerTensor",
    "Placement",
    "RaggedAllToAll",
    "Role",
    "Router",
    "Routing",
    "RunError",
    "Sinkhorn",
    "Stack",
    "Stats",
    "TopK",
    "TrainState",
    "Trainer",
    "Transformer",
    "TransformerConfig",
    "UsageError",
    "Zero",
    "add_lora",
    "attention",
    "from_hf",
    "generate",
    "grouped_matmul",
    "has_role",
    "join_sequence",
    "lm_loss",
    "make_mesh",
    "merge_lora",
    "muon",
    "per_block",
    "placement",
    "prune",
    "roles",
    "sample",
    "split_sequence",
    "start_distributed",
    "to_hf",
    "token_logprobs",
    "total",
    "tune_kernels",
    "upcycle",
    "use_huge_pages",
    "varying",
    "whole_stacks",
]

# Imported at first use, so that the command line can handle Ctrl-C before JAX loads.
_PACKAGES = (
    "errors",
    "mesh",
    "distributed",
    "kernels",
    "routing",
    "dispatch",
    "layers",
    "sharding",
    "checkpoint",
    "training",
    "models",
    "optim",
    "tuning",
)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name == "load":  # not in `__all__`, as it imports the config and data modules too
        return importlib.import_module(f"{__name__}.experiments.trained.loading").load
    if name in __all__:
        for package in map(__getattr__, _PACKAGES):
            if name in getattr(package, "__all__", vars(package)):
                return globals().setdefault(name, getattr(package, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_PACKAGES, "load"})
