"""The sizes that are measured: Qwen3-30B-A3B's widths, with as many experts as the card holds."""

from dataclasses import dataclass, replace
from typing import Any

from benchmarks.flops import expert_flops

LEAST_MEMORY = 13e9


@dataclass(frozen=True)
class Sizes:
    """A model, and one microbatch of `rows` sequences."""

    d_model: int = 2048
    d_hidden: int = 768
    heads: int = 32
    kv_heads: int = 4
    head_dim: int = 128
    experts: int = 128
    k: int = 8
    # Two of 48 layers, and that share of the vocabulary: the head keeps its share of the work.
    layers: int = 2
    vocab: int = 6400
    length: int = 4096
    rows: int = 4
    microbatches: int = 4
    learning_rate: float = 2e-5
    base_layers: int = 8  # under LoRA: several times the two that offloading keeps on the card

    def __str__(self) -> str:
        return (
            f"width {self.d_model}, {self.experts} experts of width {self.d_hidden}, k={self.k}, "
            f"{self.rows} x {self.length} tokens; the step has {self.layers} layers, a vocabulary "
            f"of {self.vocab} and {self.microbatches} microbatches"
        )

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    @property
    def layer_flops(self) -> float:
        """Count the experts' three products, forward and backward."""
        return expert_flops(self.tokens * self.k, 3 * self.d_model * self.d_hidden)


TOY = Sizes(
    d_model=32,
    d_hidden=16,
    heads=2,
    kv_heads=1,
    head_dim=16,
    experts=8,
    k=2,
    vocab=256,
    length=32,
    rows=2,
    microbatches=2,
    learning_rate=3e-3,
    base_layers=4,
)


def sizes_for(memory: int) -> Sizes:
    """Return the sizes for a card with `memory` bytes.

    A step takes about 40 GB. A smaller card gets fewer experts, each with as many tokens.
    """
    full, divisor = Sizes(), 1 if memory >= 55e9 else 2 if memory >= 27e9 else 4
    return replace(full, experts=full.experts // divisor, rows=full.rows // divisor)


def run_settings(sizes: Sizes) -> dict[str, Any]:
    """Return the config of the small run, on Python's documentation, that checks `jaxmoe train`.

    With half the width and 16 experts, a checkpoint takes about a gigabyte.
    """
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
