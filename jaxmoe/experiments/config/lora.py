"""The `[lora]` table. docs/lora.md describes each key."""

from typing import Any

from jaxmoe.utils.schema import Count, Patterns, Positive, Section


class LoraConfig(Section):
    main = "rank"
    rank: Count = 16
    alpha: Positive | None = None
    targets: Patterns | None = None

    def adapt(self, model: Any, seed: int) -> Any:
        """`model` with adapters: a built one, or a function of `nnx.Rngs`, as `Trainer` takes."""
        from flax import nnx

        from jaxmoe.layers.lora import add_lora

        def adapted(base: nnx.Module) -> nnx.Module:
            rngs = nnx.Rngs(seed)
            return add_lora(base, self.rank, alpha=self.alpha, targets=self.targets, rngs=rngs)

        if isinstance(model, nnx.Module):
            return adapted(model)
        return lambda rngs: adapted(model(rngs))
