"""The reference job, and the step that `jaxmoe train` would run for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from benchmarks import real_loads
from benchmarks.cards import absent_devices
from jaxmoe.dispatch import AllGather, Auto, slot_rows
from jaxmoe.experiments.config import Config, build, load_config
from jaxmoe.experiments.config.freezing import trained_weights
from jaxmoe.kernels import Kernel, KernelChoice
from jaxmoe.mesh import make_mesh, mesh_sizes, parse_mesh_shape
from jaxmoe.models import TransformerConfig
from jaxmoe.models.flops import flops_per_token

CONFIG = Path(__file__).with_name("qwen3-30b-a3b.toml")
DOCUMENT = 4096  # every row packs documents of this length
VARIANTS: dict[str, dict[str, Any]] = {
    "4k": {},
    "4k-tokamax": {},
    # The step that follows a `rebalance`, which moves gradients and weights between devices.
    "4k-placed": {"rebalance_every": 50},
    # One row is twice the microbatch of 4k, and its activations fit only with bf16 moments.
    "32k": {
        "data.seq_len": 32768,
        "data.batch_size": 64,
        "microbatches": 8,
        "optimizer.moments": "bf16",
    },
    # A fine-tune on one card, with one row in a step.
    "lora": {"mesh": "1x1", "zero": None, "microbatches": 1, "data.batch_size": 1, "lora.rank": 8},
}
# What autotuning would choose at the assumed rates. The other variants use our own kernels.
_TUNED = {"4k-tokamax": KernelChoice(attention=Kernel("tokamax"))}


class PartRows(NamedTuple):
    """The sizes of one part of a dispatch: a device's rows if balanced, and a round's capacity."""

    rows: int
    room: int


@dataclass(frozen=True)
class ReferenceJob:
    """A config, and the sizes that follow from it. `imported` is its `init` model's config."""

    config: Config
    kernel: KernelChoice | None = None
    imported: TransformerConfig | None = None
    card: str = "h100"
    memory: int | None = None  # in place of the card's

    @classmethod
    def of(cls, variant: str, overrides: Mapping[str, Any] | None = None) -> "ReferenceJob":
        return cls(
            load_config(CONFIG, VARIANTS[variant] | dict(overrides or {})), _TUNED.get(variant)
        )

    @cached_property
    def model(self) -> TransformerConfig:
        model = build.model_config(self.config, self.imported)
        return replace(model, kernel=self.kernel) if self.kernel else model

    @cached_property
    def useful_flops(self) -> float:
        """Count one device's useful FLOPs in a step. Frozen weights' gradients are left out."""
        trained = trained_weights(self.config, self.model)
        return flops_per_token(self.model, self.document, trained).total * self.tokens

    @cached_property
    def mesh(self) -> Mesh:
        """Return the config's mesh, of cards that are only compiled for."""
        shape = parse_mesh_shape(self.config.mesh or "1x1")
        return make_mesh(
            **shape.named(), devices=absent_devices(self.card, shape.devices, self.memory)
        )

    @property
    def tokens(self) -> int:
        """Count one device's tokens in a step."""
        return self.config.data.batch_size * self.config.data.seq_len // self.mesh.size

    @property
    def document(self) -> int:
        return min(DOCUMENT, self.config.data.seq_len)

    @property
    def placed(self) -> bool:
        return bool(self.config.rebalance_every)

    @property
    def real_skew(self) -> list[float]:
        """Return the load of the busiest of 8 devices over the mean, for a real model's layers."""
        return real_loads.skews(8, self.placed).tolist()

    @cached_property
    def exchange(self) -> PartRows:
        router: Any = self.model.router
        k, peers = router.k, mesh_sizes(self.mesh)[1]
        tokens = self.tokens // self.config.microbatches
        local_experts = self.model.layers[0].num_experts // peers
        with jax.set_mesh(self.mesh):
            dispatcher: Any = self.model.dispatch or Auto()
            if isinstance(dispatcher, Auto):
                dispatcher = dispatcher.choose(k, peers, fused=True)
            parts = dispatcher.count_parts(tokens, k, local_experts, peers) if peers > 1 else 1
        rows = tokens * k // parts
        if isinstance(dispatcher, AllGather):
            return PartRows(rows, slot_rows(rows * peers, peers, dispatcher.margin))
        return PartRows(rows, peers * slot_rows(rows, peers, dispatcher.margin))

    def compile(self) -> jax.stages.Compiled:
        trainer = build.trainer(self.config, self.model, self.mesh)
        return trainer.compile(build.batch_shapes(self.config), placed=self.placed)
