"""The decoder's loop on the host, which starts a waiting sample in each row that falls free.

Each device has an equal share of the samples, in order. Every process reads every row's tokens, so
all take the same decisions.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxmoe.distributed.devices import device_memory
from jaxmoe.errors import RunError, UsageError
from jaxmoe.kernels.common import ceil_div
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.generation import programs
from jaxmoe.models.generation.caches import empty_cache
from jaxmoe.models.generation.sampling import Sampling
from jaxmoe.models.inference import InferenceModel, shard_for_inference
from jaxmoe.models.transformer import Transformer
from jaxmoe.utils.units import format_bytes
from jaxmoe.workarounds.programs import wait_on_cpus

_FREE = -1
_MIN_ROWS = 8
_CACHE_PARTS = 8  # The cache may take one such part of a device. A trainer needs the rest.


class _Batches(NamedTuple):
    """A device's most rows by default, and about how many prompt tokens it reads at once."""

    rows: int
    prompt_tokens: int


# Enough to pay for reading the weights. A CPU pays for unused rows and padding too.
_ON_CPU, _ON_ACCELERATOR = _Batches(32, 512), _Batches(64, 2048)


class Sample(NamedTuple):
    """One answer from `sample`.

    Attributes:
        tokens: The new tokens, including the EOS token if there is one.
        logprobs: Their log-probabilities after temperature, top-k and top-p. At temperature 0, 0.
        routes: For each MoE layer, the experts that each input chose. The inputs are the prompt and
            every new token but the last.
        finished: Whether it ended at an EOS token, and not at `max_new_tokens`.

    Examples:
        >>> import numpy as np
        >>> from jaxmoe.models import Sample
        >>> answer = Sample(np.array([4, 2]), np.log([0.5, 0.25]), routes=[], finished=True)
        >>> float(np.exp(answer.logprobs.sum()).round(3))
        0.125
    """

    tokens: Int[np.ndarray, " new"]
    logprobs: Float[np.ndarray, " new"]
    routes: list[Int[np.ndarray, "inputs _k"]]
    finished: bool


class Request(NamedTuple):
    """The checked arguments of a call. The sample at place `i` answers prompt `i // n`."""

    prompts: list[Int[np.ndarray, " _"]]
    n: int
    limits: Int[np.ndarray, " prompts"]
    sampling: Sampling
    end_ids: Int[np.ndarray, " ends"]
    seed: int


class _Answer(NamedTuple):
    """A sample in progress. `routes` holds pieces of `Choices.experts`, the prompt's first."""

    tokens: list[int]
    logprobs: list[float]
    routes: list[np.ndarray]


class Decoder:
    """Decodes a request, `rows` samples at a time, for prompts of up to `width` tokens."""

    def __init__(
        self,
        model: Transformer,
        mesh: Mesh | None,
        request: Request,
        width: int,
        rows: int | None,
        keep_sharded: bool = False,
    ) -> None:
        self._request, self._width = request, width
        self._sharded = sharded = shard_for_inference(model, mesh, sharded=keep_sharded)
        devices, count = sharded.mesh.size, len(request.prompts) * request.n
        length = width + int(request.limits.max())
        self._batch = _rows_per_device(model, sharded, length, count, rows)
        self._prompt_batch = _prompts_per_device(sharded.mesh, self._batch, width)
        with jax.set_mesh(sharded.mesh):
            self._sampling = request.sampling.operands()
        self._rows: programs.Rows = self._launch(programs.allocate, sharded, self._batch, length)

        self._waiting = [deque(share.tolist()) for share in np.array_split(range(count), devices)]
        self._ready: list[list[int]] = [[] for _ in range(devices)]  # the prompts in `_prefilled`
        self._prefilled: Any = None
        self._prompt_routes: Any = None
        self._answers: dict[int, _Answer] = {}
        self._samples: dict[int, Sample] = {}
        # For each row: its sample's place, its prompt's length, and the tokens drawn so far.
        self._places = np.full(devices * self._batch, _FREE, np.int32)
        self._starts, self._written = np.zeros_like(self._places), np.zeros_like(self._places)

    def samples(self) -> list[Sample]:
        """Decode to the end, and return the samples in order."""
        for _ in self.steps():
            pass
        return [self._samples[place] for place in range(len(self._samples))]

    def steps(self) -> Iterator[tuple[Int[np.ndarray, " live"], Int[np.ndarray, " live"]]]:
        """Yield the places of the samples in progress and their new tokens, step by step."""
        seed, routes = np.uint32(self._request.seed), None
        while self._refill():
            # Copies, since a program on a CPU may read a NumPy array after its launch returns.
            places, written = self._places.copy(), self._written.copy()
            arguments = self._sharded.rows, self._rows.logits, places, written, seed, self._sampling
            drawn = self._launch(programs.draw, *arguments)
            (tokens, logprobs), routes = jax.device_get((drawn, routes))  # the step's one wait
            live = np.flatnonzero(places != _FREE)
            self._record(live, tokens, logprobs, routes)
            yield places[live], tokens[live]
            if (running := self._places != _FREE).any():
                lengths = np.where(running, self._starts + self._written, 0)
                inputs = self._sharded, self._rows, tokens, lengths
                self._rows, routes = self._launch(programs.decode, *inputs)

    def _record(self, live: np.ndarray, tokens: Any, logprobs: Any, routes: Any) -> None:
        """Append the live rows' tokens to their answers, and free the rows that have ended."""
        if (tokens[live] == programs.NOT_FINITE).any():
            raise RunError(
                "The model's logits are not finite. In fp16, use bf16 or fp32 instead; otherwise "
                "its weights have diverged."
            )
        ended = np.isin(tokens, self._request.end_ids)
        self._written[live] += 1
        for row, place in zip(live.tolist(), self._places[live].tolist(), strict=True):
            answer = self._answers[place]
            if answer.tokens:  # the last step's routes are those of the token before this one
                answer.routes.append(routes.experts[row])
            answer.tokens.append(tokens[row])
            answer.logprobs.append(logprobs[row])
            if ended[row] or len(answer.tokens) == self._request.limits[place // self._request.n]:
                self._samples[place] = self._finish(self._answers.pop(place), bool(ended[row]))
                self._places[row] = _FREE

    def _finish(self, answer: _Answer, finished: bool) -> Sample:
        edges = itertools.pairwise([0, *itertools.accumulate(self._prompt_routes.widths)])
        routes = np.concatenate(answer.routes)
        by_layer = [routes[:, start:stop] for start, stop in edges]
        return Sample(np.array(answer.tokens), np.array(answer.logprobs), by_layer, finished)

    def _refill(self) -> bool:
        """Start waiting samples in all free rows, and tell whether any row is in use."""
        while free := [
            row
            for row in np.flatnonzero(self._places == _FREE).tolist()
            if self._waiting[row // self._batch]
        ]:
            sources = np.full_like(self._places, -1)
            for row in free:
                sources[row] = self._start(row)
            if (sources >= 0).any():
                arguments = self._sharded.rows, self._rows, self._prefilled, sources
                self._rows = self._launch(programs.admit, *arguments)
            else:
                self._prefill()
        return bool(self._answers)

    def _start(self, row: int) -> int:
        """Give the row its device's next sample. Return its prompt's index, or -1 if not ready."""
        device, request = row // self._batch, self._request
        waiting, ready = self._waiting[device], self._ready[device]
        if not waiting or (prompt := waiting[0] // request.n) not in ready:
            return -1
        place, source, length = waiting.popleft(), ready.index(prompt), len(request.prompts[prompt])
        self._places[row], self._starts[row], self._written[row] = place, length, 0
        routes = self._prompt_routes.experts[device * self._prompt_batch + source, :length]
        self._answers[place] = _Answer([], [], [routes])
        return source

    def _prefill(self) -> None:
        """Read each device's next prompts. They stay ready until their samples have all begun."""
        n, size = self._request.n, self._prompt_batch
        prompts = np.zeros((len(self._waiting) * size, self._width), np.int32)
        lengths = np.zeros(len(prompts), np.int32)
        for device, waiting in enumerate(self._waiting):
            left = range(waiting[0] // n, waiting[-1] // n + 1) if waiting else range(0)
            self._ready[device] = list(left[:size])
            for row, number in enumerate(self._ready[device], device * size):
                lengths[row] = len(self._request.prompts[number])
                prompts[row, : lengths[row]] = self._request.prompts[number]
        self._prefilled = None  # frees its cache first
        self._prefilled, routes = self._launch(programs.prefill, self._sharded, prompts, lengths)
        self._prompt_routes = jax.device_get(routes)

    def _launch(self, program: Callable, *arguments: Any) -> Any:
        with jax.set_mesh(self._sharded.mesh):
            return wait_on_cpus(program(*arguments), self._sharded.mesh)


class Footprint(NamedTuple):
    """A decoder's rows on all devices, and the bytes of its caches and logits on each."""

    rows: int
    bytes: int


def footprint(
    config: TransformerConfig, dtype: DTypeLike, mesh: Mesh, count: int, length: int, memory: int
) -> Footprint:
    """Estimate the most that `count` samples of `length` tokens take, on devices of `memory`."""
    row_bytes, logits = _cache_bytes(config, length, dtype), 4 * config.vocab_size
    rows = _default_rows(mesh, count, row_bytes, memory // _CACHE_PARTS)
    # Waiting prompts have a cache of their own: one long prompt, or several short ones.
    waiting = _prompts_per_device(mesh, rows, length) + 1
    return Footprint(rows * mesh.size, (rows + waiting) * (row_bytes + logits))


def _cache_bytes(config: TransformerConfig, length: int, dtype: DTypeLike) -> int:
    """Count the bytes of one row's cache."""
    cache = jax.eval_shape(lambda: empty_cache(config, 1, length, dtype))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache))


def _batches_on(mesh: Mesh) -> _Batches:
    return _ON_CPU if mesh.devices.flat[0].platform == "cpu" else _ON_ACCELERATOR


def _prompts_per_device(mesh: Mesh, rows: int, width: int) -> int:
    return min(max(_batches_on(mesh).prompt_tokens // width, 1), rows)


def _default_rows(mesh: Mesh, count: int, row_bytes: int, room: int) -> int:
    """Return a device's rows for `count` samples. Powers of two keep the choice steady."""
    wanted = max(1 << (ceil_div(count, mesh.size) - 1).bit_length(), _MIN_ROWS)
    fitting = max(room // row_bytes, 1)
    return min(wanted, _batches_on(mesh).rows, 1 << (fitting.bit_length() - 1))


def _rows_per_device(
    model: Transformer, sharded: InferenceModel, length: int, count: int, rows: int | None
) -> int:
    """Return a device's share of `rows`, or else as many as `count` samples should have."""
    dtype, devices = model.embed.embedding.dtype, sharded.mesh.size
    row_bytes = _cache_bytes(model.config, length, dtype)
    have = device_memory(sharded.mesh)
    if rows is None:
        weights = sum(
            math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
            for x in sharded.arrays
            if x.sharding.memory_kind != "pinned_host"
        )
        batch = _default_rows(
            sharded.mesh, count, row_bytes, min((have - weights) // 2, have // _CACHE_PARTS)
        )
        if jax.process_count() > 1:  # their memories may differ
            batch = int(multihost_utils.process_allgather(batch).min())
    else:
        batch = ceil_div(int(rows), devices)
    if (need := batch * row_bytes) > have:
        raise UsageError(
            f"The key-value cache for {length:,} tokens in each row takes {format_bytes(need)} per "
            f"device, but each has {format_bytes(have)}. Use fewer new tokens or fewer rows."
        )
    return batch
