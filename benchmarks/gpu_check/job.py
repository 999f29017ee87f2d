"""The small run that `jaxmoe train` is checked on: bytes of Python's own documentation."""

from typing import Any

from benchmarks.gpu_check.sizes import Sizes


def settings(sizes: Sizes) -> dict[str, Any]:
    """A config. With half the width and 16 experts, a checkpoint takes about a gigabyte."""
    return {
        "mesh": "1x1",
        "precision": "bf16",
        "model": {
            "d_model": sizes.d_model // 2,
            "d_hidden": sizes.d_hidden,
            "num_layers": sizes.layers,
            "num_heads": sizes.heads // 2,
            "num_kv_heads": sizes.kv_heads,
            "head_dim": sizes.head_dim,
            "num_experts": min(sizes.experts, 16),
        },
        "router": {"k": min(sizes.k, 4)},
        "data": {"seq_len": sizes.length // 2, "batch_size": 8, "holdout_rows": 8},
        "schedule": {"warmup_steps": 5},
    }
