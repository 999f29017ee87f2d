"""The compiled programs of generation. Each device has its own rows, and its own prompts.

`prefill` reads a few prompts, `admit` copies them into free rows, `draw` picks each row's next
token, and `decode` feeds it to the model. Their shapes depend on no prompt and no setting.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, UInt32

from jaxmoe.layers import Stack
from jaxmoe.mesh import Grid, varying
from jaxmoe.models.generation.caches import Cache, Stored, empty_cache
from jaxmoe.models.generation.experts import ChosenExperts
from jaxmoe.models.generation.sampling import SamplingOperands
from jaxmoe.models.inference import InferenceModel
from jaxmoe.models.layout import TokenLayout
from jaxmoe.models.ngrams import Recent, recent_tokens
from jaxmoe.models.residual import Stream
from jaxmoe.models.transformer import Transformer
from jaxmoe.workarounds.programs import computed_once

NOT_FINITE = -1  # in place of a token whose logits hold NaN or infinity

PerRow = Int[Array, " batch"]
_Carry = tuple[Stream, list]


class Rows(NamedTuple):
    """The state of some sequences: their cache, and the logits of each one's next token."""

    cache: Cache
    logits: Float[Array, "batch vocab"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Choices:
    """The tokens' chosen experts, for all MoE layers side by side. Layer `i` has `widths[i]`."""

    experts: Int[Array, "batch seq choices"]
    widths: tuple[int, ...] = field(metadata={"static": True})


def forward(
    model: Transformer,
    tokens: Int[Array, "batch seq"],
    lengths: Int[Array, " batch"],
    cache: Cache | None = None,
) -> tuple[Rows, Choices]:
    """Run the model on one device's rows.

    `tokens` holds prompts padded on the right or, given their `cache`, each row's newest token.
    `lengths` counts each row's tokens, including these. A row of length 0 goes to no expert.
    """
    (batch, width), decoding = tokens.shape, cache is not None
    positions = lengths[:, None] - 1 if decoding else jnp.arange(width)[None]
    mask = (positions >= 0) & (positions < lengths[:, None])
    cache = cache or empty_cache(model.config, batch, width, model.embed.embedding.dtype)
    recent, newest = _ngrams(model, cache, tokens, 0 * lengths if decoding else lengths - 1)
    x, layout = model.inputs(tokens, mask, None, positions, recent)
    updated, routes = [], []
    for stack, stored in zip(model.stacks, cache.stacks, strict=True):
        # The cache is the loop's carry, which is updated in place. As an output it would be copied.
        block = partial(_run_block, stack, layout, lengths, decoding)
        indices = jnp.arange(stack.depth, dtype=jnp.int32)
        (x, stored), chosen = lax.scan(block, varying((x, stored)), indices)
        updated.append(stored)
        routes.append(chosen)
    last = x if decoding else x[jnp.arange(batch), lengths - 1, None]
    # XLA:CPU would fuse the norm with one row's product, in a loop that is several times slower.
    features = computed_once(model.norm(last).astype(jnp.float32)).astype(x.dtype)
    rows = Rows(Cache(updated, newest), model.logits(features)[:, 0])
    return rows, _side_by_side(routes, batch, width)


def _ngrams(
    model: Transformer, cache: Cache, tokens: Int[Array, "batch seq"], last: PerRow
) -> tuple[Recent | None, Int[Array, "1 batch earlier"] | None]:
    """Return the n-grams of `tokens`, and the tokens up to `last` that the next one's will need."""
    if cache.tokens is None or (sizes := model.config.ngrams) is None:
        return None, None
    earlier = cache.tokens[0]
    recent = recent_tokens(sizes, jnp.concatenate([earlier, tokens], 1), None)[
        :, earlier.shape[1] :
    ]
    return recent, jnp.flip(recent[None, jnp.arange(len(tokens)), last, :-1], -1)


def _run_block(
    stack: Stack,
    layout: TokenLayout,
    lengths: Int[Array, " batch"],
    decoding: bool,
    carry: _Carry,
    index: Int[Array, ""],
) -> tuple[_Carry, list]:
    """Run the layers of the stack's block number `index`, and return their routes too."""
    x, stored = carry
    y, updated, routes = x, [], []
    with stack.block_at(index) as block:
        holder, at = (stack.block, (index,)) if stack.is_resident else (block, ())
        for layer, held, entry in zip(block.layers, holder.layers, stored, strict=True):
            dispatch = ChosenExperts(held.moe.experts, at) if layer.sparse and decoding else None
            cache = entry.open(index, lengths, decoding, dispatch)
            y, stats = layer(y, layout, cache=cache)
            updated.append(Stored.of(cache))
            routes += stats.routes
    return varying((y.astype(x.dtype), updated)), routes


def _side_by_side(routes: list[list[Array]], batch: int, width: int) -> Choices:
    """Join the stacks' routes, each `[depth, batch, seq, k]`, in the order of the layers."""
    parts, widths = [jnp.zeros((batch, width, 0), jnp.int32)], []
    for block in filter(None, routes):
        parts.append(jnp.moveaxis(jnp.concatenate(block, -1), 0, 2).reshape(batch, width, -1))
        widths += [layer.shape[-1] for layer in block] * len(block[0])
    return Choices(jnp.concatenate(parts, -1), tuple(widths))


@partial(jax.jit, static_argnames=("batch", "length"))
def allocate(sharded: InferenceModel, batch: int, length: int) -> Rows:
    """Return `batch` unused rows on each device, for sequences of up to `length` tokens."""

    def on_device(model: Transformer) -> Rows:
        cache = empty_cache(model.config, batch, length, model.embed.embedding.dtype)
        return Rows(cache, jnp.zeros((batch, model.config.vocab_size), jnp.float32))

    return sharded.on_devices(on_device, (), _specs(sharded.rows))()


@jax.jit
def prefill(
    sharded: InferenceModel, prompts: Int[Array, "batch width"], lengths: PerRow
) -> tuple[Rows, Choices]:
    """Run prompts, padded on the right, through the model into a cache of their own."""
    spec = sharded.rows
    return sharded.on_devices(_run, (spec, spec), (_specs(spec), P()))(prompts, lengths)


@partial(jax.jit, donate_argnames="rows")
def decode(
    sharded: InferenceModel, rows: Rows, tokens: PerRow, lengths: PerRow
) -> tuple[Rows, Choices]:
    """Feed each row its newest token, which makes its length `lengths`. An unused row has 0."""
    spec, specs = sharded.rows, _specs(sharded.rows)
    mapped = sharded.on_devices(_run, (spec, spec, specs[0]), (specs, P()))
    return mapped(tokens[:, None], lengths, rows.cache)


def _run(model: Transformer, *inputs: Any) -> tuple[Rows, Choices]:
    rows, choices = forward(model, *inputs)
    return rows, _on_every_device(choices)


@partial(jax.jit, static_argnames="spec", donate_argnames="rows")
def admit(spec: P, rows: Rows, prefilled: Rows, sources: PerRow) -> Rows:
    """Start each row from the prompt of its device that `sources` names. At -1 it is left alone."""

    def on_device(rows: Rows, prefilled: Rows, sources: Int[Array, " batch"]) -> Rows:
        targets = jnp.argsort(sources < 0)

        def copy(number: Int[Array, ""], rows: Rows) -> Rows:
            def along(axis: int, into: Array, prompts: Array) -> Array:
                prompt = lax.dynamic_slice_in_dim(prompts, sources[targets[number]], 1, axis)
                return lax.dynamic_update_slice_in_dim(into, prompt, targets[number], axis)

            cache = jax.tree.map(partial(along, 1), rows.cache, prefilled.cache)
            return Rows(cache, along(0, rows.logits, prefilled.logits))

        return lax.fori_loop(0, (sources >= 0).sum(), copy, rows)

    specs = _specs(spec)
    mapped = jax.shard_map(on_device, in_specs=(specs, specs, spec), out_specs=specs)
    return mapped(rows, prefilled, sources)


@partial(jax.jit, static_argnames="spec")
def draw(
    spec: P,
    logits: Float[Array, "batch vocab"],
    places: PerRow,
    written: PerRow,
    seed: UInt32[Array, ""],
    sampling: SamplingOperands,
) -> tuple[Int[Array, " batch"], Float[Array, " batch"]]:
    """Draw token number `written` of the samples at `places`, with its log-probability."""

    def on_device(logits: Array, places: Array, written: Array, settings: tuple) -> tuple:
        seed, sampling = varying(settings)

        def key(place: Array, written: Array) -> Array:
            return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), written), place)

        tokens, logprobs = sampling.draw(logits, jax.vmap(key)(places, written))
        tokens = jnp.where(jnp.isfinite(logits).all(-1), tokens, NOT_FINITE)
        return _on_every_device((tokens, logprobs))

    mapped = jax.shard_map(on_device, in_specs=(spec, spec, spec, P()), out_specs=P())
    return mapped(logits, places, written, (seed, sampling))


def _on_every_device(tree: Any) -> Any:
    """Gather all devices' rows, so that every process can read them."""
    axes = Grid.current().rows
    return lax.all_gather(varying(tree), axes, tiled=True, to="invarying") if axes else tree


def _specs(rows: P) -> Any:
    return Rows._make((P(None, *rows), rows))
