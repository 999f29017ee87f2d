"""The reference of DPO and GRPO: the model that a run started from.

DPO's is the log-probabilities that it gave each pair's answers. They are computed once, from the
run's first state, and kept in the run's folder. So the devices never hold a second model, and a
resumed run compares with the same numbers. GRPO's must score new samples, so it is a model.
"""

import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxmoe.data.corpus import Arrays
from jaxmoe.data.holdout import digest_of
from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.trained.base import Adapters
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.params import ExpertParam, ExpertSlots
from jaxmoe.layers.state import path_name, variables
from jaxmoe.models import Transformer
from jaxmoe.models.inference import default_mesh
from jaxmoe.models.preference import answer_logprobs
from jaxmoe.models.weights import WEIGHT
from jaxmoe.training import Trainer, TrainState
from jaxmoe.training.batch import put
from jaxmoe.training.state.base import fingerprint
from jaxmoe.utils.files import atomic_file

_PROGRESS_SECONDS = 30


@dataclass
class Reference:
    """Scores by each pair's digest, and the fingerprint of the weights that gave them, or 0."""

    scores: dict[int, list[float]] = field(default_factory=dict)
    weights: int = 0

    @classmethod
    def read(cls, folder: RunFolder, say: Say) -> "Reference":
        """Read a run's scores. If they are lost there are none, and the run scores again."""
        try:
            with folder.reference.open("rb") as file, np.load(file, allow_pickle=False) as saved:
                digests, logprobs = saved["digests"], saved["logprobs"].reshape(-1, 2)
                scores = dict(zip(digests.tolist(), logprobs.tolist(), strict=True))
                return cls(scores, int(saved["weights"]))
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
            say(f"{folder.reference} is missing or damaged, so init must score the pairs again.")
            return cls()

    def write(self, folder: RunFolder) -> None:
        digests = np.array([*self.scores], np.int64)
        logprobs = np.array([*self.scores.values()], np.float32)
        try:
            with atomic_file(folder.reference) as file:
                np.savez(file, digests=digests, logprobs=logprobs, weights=self.weights)
        except OSError as error:
            raise RunError(
                f"Could not write {folder.reference}: {error.strerror}. Check the free space."
            ) from None

    def check_weights(self, found: int) -> None:
        """Record the fingerprint of the model that is about to score. Refuse a second model."""
        if self.weights not in (0, found):
            raise UsageError(
                "The reference has yet to score some pairs, but init is not the model that the run "
                "started from. Pass that model with --init. A change to or from fp16 also changes "
                "the model."
            )
        self.weights = found

    def lacks(self, batch: Arrays) -> bool:
        return any(digest not in self.scores for _, digest in _pairs(batch))

    def of(self, batch: Arrays) -> Float[np.ndarray, "batch pairs 2"]:
        """Return the batch's scores, in the layout of `answer_logprobs`."""
        rows, length = batch["tokens"].shape
        logprobs = np.zeros((rows, length // 2, 2), np.float32)
        for place, digest in _pairs(batch):
            logprobs[place] = self.scores[digest]
        return logprobs

    def score(
        self, trainer: Trainer, state: TrainState, batches: Callable[[], Iterable[Arrays]], say: Say
    ) -> None:
        """Add the pairs of `batches()` that have no score yet, with the weights of `state`."""
        wanted = len(self.scores.keys() | {d for batch in batches() for _, d in _pairs(batch)})
        say(f"Scoring {wanted - len(self.scores):,} pairs with the reference...")
        last_line = time.monotonic()
        for batch in filter(self.lacks, batches()):
            logprobs = np.asarray(trainer.predict(state, batch, answer_logprobs))
            if not np.isfinite(logprobs).all():
                raise RunError(
                    "The reference's log-probabilities are not finite. Check the model's weights "
                    "for NaN. In fp16, use bf16."
                )
            for place, digest in _pairs(batch):
                self.scores.setdefault(digest, logprobs[place].tolist())
            if time.monotonic() - last_line > _PROGRESS_SECONDS:
                say(f"  {wanted - len(self.scores):,} are left")
                last_line = time.monotonic()


def _pairs(batch: Arrays) -> Iterator[tuple[tuple[int, int], int]]:
    """Yield each pair's row and place in it, and the digest of its tokens and labels."""
    for row, (mask, segments) in enumerate(zip(batch["mask"], batch["segments"], strict=True)):
        content = np.stack([batch["tokens"][row], batch["labels"][row], segments % 2], -1)[mask]
        starts = np.flatnonzero(np.diff((segments[mask] - 1) // 2)) + 1
        for place, pair in enumerate(np.split(content, starts) if mask.any() else ()):
            yield (row, place), digest_of(pair.ravel())


def weights_fingerprint(model: nnx.Module) -> int:
    """Compute one checksum of a model's weights, which no mesh changes."""
    weights = jax.tree.leaves(nnx.state(model, WEIGHT))
    with jax.set_mesh(default_mesh(weights[0])):
        marks = jax.jit(lambda weights: [fingerprint(x) for x in weights])(weights)
    return digest_of(np.array(jax.device_get(marks)))


def rewound(policy: Transformer, first: Adapters) -> Transformer:
    """Return a LoRA `policy` with its `first` adapters, or with none. It shares the base."""
    model = nnx.clone(policy)
    slots = {path[:-1]: x.get_value() for path, x in variables(model, ExpertSlots).items()}
    for path, adapter in variables(model, is_adapter).items():
        live = adapter.get_value()
        if not first:
            adapter.set_value(jnp.zeros_like(live))
            continue
        value = first[path_name(path)]
        if isinstance(adapter, ExpertParam) and path[:-3] in slots:  # moe/experts/w_lora/a
            order = np.argsort(np.asarray(slots[path[:-3]]))
            value = np.take_along_axis(value, order[..., None, None], -3)
        adapter.set_value(put(value.astype(live.dtype), live.sharding))
    return model


def kept_on_host(model: Any, like: Transformer) -> Callable[[], Transformer]:
    """Move `model` to host memory, in the dtypes of `like`. Return a function that fetches it.

    It visits the devices only between steps, when they hold no gradients.
    """
    dtypes = {path: variable.dtype for path, variable in variables(like).items()}
    graph, state = nnx.split(model)

    def stow(path: tuple, variable: nnx.Variable) -> nnx.Variable:
        x = variable.get_value()
        host = x.sharding.with_memory_kind("pinned_host")
        return variable.replace(jax.device_put(x.astype(dtypes[path]), host))

    def fetch(x: Array) -> Array:
        return jax.device_put(x, x.sharding.with_memory_kind("device"))

    stowed = nnx.map_state(stow, state)
    return lambda: nnx.merge(graph, jax.tree.map(fetch, stowed))
