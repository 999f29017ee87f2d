"""Each expert's load and saliency on some data.

Saliency is from REAP (arXiv:2510.13999): the mean, over the tokens that an expert serves, of the
routing weight times the norm of the expert's output.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxmoe.data.batches import Rows
from jaxmoe.errors import RunError, UsageError
from jaxmoe.mesh import split_sequence, total
from jaxmoe.models import Transformer, TransformerConfig
from jaxmoe.models.inference import InferenceModel
from jaxmoe.models.loss import predictions
from jaxmoe.routing import LayerStats
from jaxmoe.utils.progress import progress

# Neighbouring tokens route alike, so noise is estimated between this many stretches of the data.
PARTS = 16
_MANY_TOKENS = 2**14  # minutes, for a real model on a CPU

_Sums = tuple[Int[Array, "parts E"], Float[Array, "parts E"]]


@dataclass(frozen=True)
class ExpertUsage:
    """Sums over `PARTS` consecutive, equal stretches of some data.

    Each list has an entry for each MoE layer.

    Attributes:
        layers: The layers' numbers in the model. Prediction layers are numbered after the last.
        sizes: The tokens of each stretch.
        counts: The tokens that each expert served.
        norms: Those tokens' routing weights times the norms of the expert's outputs.
    """

    layers: tuple[int, ...]
    sizes: Int[np.ndarray, " parts"]
    counts: list[Int[np.ndarray, "parts _E"]]
    norms: list[Float[np.ndarray, "parts _E"]]

    @property
    def tokens(self) -> int:
        return int(self.sizes.sum())

    @property
    def load(self) -> list[Int[np.ndarray, " _E"]]:
        """Count the tokens that each expert served."""
        return [counts.sum(0) for counts in self.counts]

    @property
    def saliency(self) -> list[Float[np.ndarray, " _E"]]:
        """Return each expert's saliency, which is 0 if it served no token."""
        pairs = zip(self.norms, self.load, strict=True)
        return [norms.sum(0) / np.maximum(load, 1) for norms, load in pairs]


def equal_saliency(usages: Collection[ExpertUsage]) -> list[Float[np.ndarray, " _E"]]:
    """Return the saliencies on a mixture with equally many tokens of each source."""

    def of_layer(i: int) -> np.ndarray:
        norms = sum(usage.norms[i].sum(0) / usage.tokens for usage in usages)
        load = sum(usage.counts[i].sum(0) / usage.tokens for usage in usages)
        return norms / np.where(load, load, 1)

    return [of_layer(i) for i, _ in enumerate(next(iter(usages)).layers)]


def check_has_experts(config: TransformerConfig) -> None:
    """Refuse a dense model."""
    if not any(kind.num_experts for kind in config.layers):
        raise UsageError("This model is dense: it has no experts. `jaxmoe upcycle` would add some.")


def sample_rows(rows: Rows, tokens: float) -> Rows:
    """Return a random sample of `rows` that has room for `tokens`, or all of them."""
    return replace(rows, count=min(rows.count, math.ceil(tokens / rows.corpus.config.seq_len)))


def count_tokens(*parts: Rows) -> int:
    """Count the tokens that are not padding."""
    return sum(int(np.count_nonzero(batch["mask"])) for rows in parts for batch in rows.batches())


def describe_sample(name: str, rows: Rows) -> str:
    """Say how many tokens of a source are measured, and how to change that if it matters."""
    tokens = count_tokens(rows)
    if rows.start + rows.count < rows.corpus.rows:
        return (
            f"Measuring a random {tokens:,} of the {rows.corpus.size:,} tokens of {name}. "
            "--tokens sets how many."
        )
    faster = " A lower --tokens is faster." * (tokens > _MANY_TOKENS)
    return f"Measuring {tokens:,} tokens of {name}.{faster}"


def measure_experts(placed: InferenceModel, rows: Rows) -> ExpertUsage:
    """Run a model on `rows`, and sum what its experts do on every token that is not padding."""
    if not (tokens := count_tokens(rows)):
        raise UsageError(f"{rows.corpus.name} has no token to route. Give a file with some text.")
    sizes = np.zeros(PARTS, np.int64)
    sums: Any = None
    first = f"compiling and running batch 1 of {-(-rows.count // rows.corpus.config.batch_size):,}"
    shown = progress("measuring experts", tokens, "tokens", first)
    with jax.set_mesh(placed.mesh), shown as advance:
        for batch in rows.batches():
            arrays = {name: np.asarray(batch[name]) for name in batch}
            real = arrays["mask"]
            before = sizes.sum() + np.cumsum(real).reshape(real.shape) - real
            arrays["parts"] = (before * PARTS // tokens * real).astype(np.int32)
            sizes += np.bincount(arrays["parts"][real], minlength=PARTS)
            more = jax.tree.map(_widened, _sums(placed, placed.place_batch(arrays)))
            sums = jax.tree.map(np.add, sums, more) if sums else more
            advance(int(real.sum()))
            if not all(np.isfinite(norms).all() for _, norms in sums.values()):
                raise RunError(
                    "Some experts' outputs are not finite. In fp16, set precision to bf16 or "
                    "fp32; otherwise the model's weights have diverged."
                )
    counts, norms = zip(*sums.values(), strict=True)
    return ExpertUsage(tuple(sums), sizes, list(counts), list(norms))


def _widened(array: Array) -> np.ndarray:
    return np.asarray(array, np.int64 if jnp.issubdtype(array.dtype, jnp.integer) else np.float64)


@jax.jit
def _sums(placed: InferenceModel, batch: dict[str, Array]) -> dict[int, _Sums]:
    """Return a batch's counts and summed norms, by the number of the layer."""

    def on_device(model: Transformer, batch: dict[str, Array]) -> dict[int, _Sums]:
        config, parts = model.config, split_sequence(batch["parts"])
        inputs = model.inputs(batch["tokens"], batch["mask"], batch.get("segments"))
        x, stats = model.features(*inputs, measure=True)
        for *_, more in predictions(model, x, batch, measure=True) if config.mtp_layers else ():
            stats += more
        kinds = (*config.layers, *config.prediction_layers)
        numbers = [number for number, kind in enumerate(kinds) if kind.num_experts]
        layers = zip(numbers, stats.layers, strict=True)
        return total({number: _layer_sums(layer, parts) for number, layer in layers})

    return placed.on_devices(on_device, (placed.rows,), P())(batch)


def _layer_sums(layer: LayerStats, parts: Int[Array, "batch seq"]) -> _Sums:
    assert layer.norms is not None
    served = layer.norms != -1  # true of NaN, which must show
    shape, where = (PARTS, len(layer.load)), (parts[..., None], layer.routes)
    counts, norms = (
        jnp.zeros(shape, x.dtype).at[where].add(x, mode="drop")
        for x in (served.astype(jnp.int32), jnp.where(served, layer.norms, 0))
    )
    return counts, norms
