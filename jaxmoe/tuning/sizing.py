"""The sizes of the trials: one device's share of a training step, within a memory limit."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Int

from jaxmoe.dispatch import AllGather
from jaxmoe.errors import UsageError, check_choice, check_count
from jaxmoe.kernels.interface import AttentionShape
from jaxmoe.layers import FeedForward, add_lora
from jaxmoe.layers.adapter import adapter_of
from jaxmoe.mesh import MeshShape, mesh_sizes, placement
from jaxmoe.models import Transformer, TransformerConfig
from jaxmoe.training.batch import check_batch_size
from jaxmoe.tuning.trials import PADDING, AttentionTrial, ExpertsTrial, Trial, visible_pairs
from jaxmoe.utils.dtypes import DTYPES

# A trial peaks at about 16 times its largest input, so it takes up to a quarter of the card.
_SHARE_OF_MEMORY, _MOST_BYTES = 1 / 64, 2**29
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Step:
    """The settings of a training step that decide the kernels' shapes. See `tune_kernels`."""

    model: TransformerConfig
    batch: Mapping[str, Any]
    mesh: Mesh
    precision: str
    microbatches: int = 1
    lora_rank: int | None = None
    lora_targets: str | Sequence[str] | None = None
    tf32: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.model, TransformerConfig):
            kind = type(self.model).__name__
            raise UsageError(f"Kernels are tuned for a TransformerConfig, not for a {kind}.")
        check_choice("precision", self.precision, DTYPES)
        check_count("microbatches", self.microbatches)
        if self.lora_rank is not None:
            check_count("lora_rank", self.lora_rank)
        elif self.lora_targets is not None:
            raise UsageError("lora_targets needs a lora_rank.")
        given = self.batch if isinstance(self.batch, Mapping) else {}
        shapes = {n: np.shape(given[n]) for n in ("tokens", "mask", "segments") if n in given}
        if len(shapes.get("tokens", ())) != 2 or len(set(shapes.values())) > 1:
            raise UsageError(
                'The batch must be a dict with "tokens" [rows, positions], and any "mask" and '
                f'"segments" of that shape. It has {shapes or "none of them"}.'
            )
        check_batch_size(shapes["tokens"][0], MeshShape.of(self.mesh), self.microbatches)

    @property
    def dtype(self) -> jnp.dtype:
        return DTYPES[self.precision]

    @property
    def microbatch(self) -> tuple[int, int]:
        """Return the number and the length of the rows that a device works on at a time."""
        rows, length = np.shape(self.batch["tokens"])
        return rows // self.microbatches // MeshShape.of(self.mesh).row_shards, length


def trials_for(step: Step, memory: int) -> list[Trial]:
    """List a trial for full attention, for windows and for the experts, if the model has them.

    Where layers differ, the most common kind is used. `memory` is the card's, in bytes.
    """
    limit = min(_MOST_BYTES, 2 ** int(math.log2(memory * _SHARE_OF_MEMORY)))
    layers = step.model.layers + step.model.prediction_layers
    windows = [layer.window for layer in layers if layer.mixer == "attention"]
    indexer = step.model.indexer  # past its reach, attention has only one kernel
    plain = None in windows and not (indexer and step.microbatch[1] > indexer.reach)
    trials: list[Trial] = [_attention(step, None, limit)] if plain else []
    for window, _ in Counter(filter(None, windows)).most_common(1):
        trials.append(_attention(step, window, limit))
    if step.model.make_experts is None:
        for count, _ in Counter(x.num_experts for x in layers if x.num_experts).most_common(1):
            trials.append(_experts(step, count, limit))
    return trials


def _attention(step: Step, window: int | None, limit: int) -> AttentionTrial:
    model, (rows, length) = step.model.for_attention(window), step.microbatch
    context = MeshShape.of(step.mesh).context
    # Devices that share a row trade positions for heads, and repeat the keys if those are too few.
    kv_heads = math.lcm(model.kv_heads, context) // context
    group = max(model.num_heads // context // kv_heads, 1)
    # Rows and groups of heads are independent, so a smaller trial has the same best block sizes.
    most_groups = limit // 2 // (length * group * model.head_size * step.dtype.itemsize)
    rows, kv_heads = _at_most(rows, most_groups // kv_heads), _at_most(kv_heads, most_groups)
    documents = _typical_documents(step.batch, rows)
    shape = AttentionShape(
        step.dtype,
        rows,
        length,
        heads=group * kv_heads,
        kv_heads=kv_heads,
        head=model.head_size,
        value_head=model.latent.v_dim if model.latent else model.head_size,
        window=window,
        segments=documents is not None,
        sinks=model.sinks,
    )
    return AttentionTrial(shape, documents, recomputed=model.remat in ("full", "matmuls"))


def _typical_documents(batch: Mapping[str, Any], rows: int) -> Int[np.ndarray, "B S"] | None:
    """Return the segments of `rows` rows, evenly spaced in the batch's order of attention cost."""
    if "mask" not in batch and "segments" not in batch:
        return None
    given = {n: np.asarray(batch[n][:_SAMPLED_ROWS]) for n in ("mask", "segments") if n in batch}
    segments = np.where(given.get("mask", True), np.int32(given.get("segments", 0)), PADDING)
    order = np.argsort(visible_pairs(segments, None), kind="stable")
    return segments[order[(2 * np.arange(rows) + 1) * len(order) // (2 * rows)]]


def _experts(step: Step, count: int, limit: int) -> ExpertsTrial:
    model, k = step.model, getattr(step.model.router, "k", 2)
    tokens = math.prod(step.microbatch) // MeshShape.of(step.mesh).context
    if model.split == "hidden":
        peers = mesh_sizes(step.mesh)[1]
        local, hidden = count, model.d_hidden // peers
    else:
        place = placement(count, step.mesh)
        peers, local, hidden = place.ep_size, place.local_experts, model.d_hidden
    dispatcher = AllGather(parts=getattr(model.dispatch, "parts", None))
    parts = dispatcher.count_parts(tokens, k, local, peers) if peers > 1 else 1
    each = max(tokens * k * peers // count // parts, 1)  # the rows of one expert in one call

    # Experts are independent, so fewer of them, with as many rows each, have the same best blocks.
    values, width = limit // step.dtype.itemsize, model.expert_width
    most_rows = values // 2 // max(width, hidden)
    local = _at_most(local, max(2, min(values // (3 * width * hidden), most_rows // each)))
    k = min(k, local)
    return ExpertsTrial(
        step.dtype,
        tokens=_at_most(math.ceil(local * each / k), most_rows // k),
        k=k,
        experts=local,
        d_model=width,
        d_hidden=hidden,
        activation=model.activation,
        bias=model.mlp_bias,
        rank=step.lora_rank,
        adapted=_adapted_matrices(step),
    )


def _adapted_matrices(step: Step) -> tuple[str, ...]:
    """Name the experts' matrices that LoRA adapts."""
    if (rank := step.lora_rank) is None:
        return ()

    def build() -> Transformer:
        rngs = nnx.Rngs(0)
        model = Transformer(step.model, rngs=rngs)
        return add_lora(model, rank, targets=step.lora_targets, rngs=rngs)

    experts = [m for _, m in nnx.iter_modules(nnx.eval_shape(build)) if isinstance(m, FeedForward)]
    names = ("gate", "up", "down")
    return tuple(name for name in names if any(adapter_of(m, f"w_{name}") for m in experts))


def _at_most(size: int, limit: int) -> int:
    return max(1, min(size, limit))
