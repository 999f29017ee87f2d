"""`sample`, `generate` and `stream`, which check their arguments and run the one decoder."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Int, Integer, Shaped

from jaxmoe.errors import UsageError, check_count
from jaxmoe.kernels.common import ceil_div
from jaxmoe.models.generation.decoder import Decoder, Request, Sample
from jaxmoe.models.generation.sampling import Sampling
from jaxmoe.models.transformer import Transformer

MAX_NEW_TOKENS = 2**24
# Prompts are padded so that similar ones share a program: by `generate` to a multiple of the first,
# and by `sample` to a power of two that is at least the second.
_WIDTH_STEP, _MIN_WIDTH = 16, 64

EndIds = int | Sequence[int] | None


def sample(
    model: Transformer,
    prompts: Sequence[Sequence[int] | Integer[ArrayLike, " _"]],
    *,
    n: int = 1,
    max_new_tokens: int | Sequence[int],
    temperature: float = 1,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_id: EndIds = None,
    seed: int = 0,
    mesh: Mesh | None = None,
    max_prompt_length: int | None = None,
    rows: int | None = None,
    sharded: bool = False,
) -> list[Sample]:
    """Sample `n` answers to each prompt, and return them in order, each prompt's together.

    A sample depends only on its prompt, the seed and its place in the result. Every process must
    pass the same arguments, and gets all the samples. Calls with the same `max_prompt_length`,
    `rows` and largest `max_new_tokens` share their compiled programs.

    Args:
        model: The transformer, which may be a `Trainer.view`.
        prompts: Lists of token ids, of any lengths.
        n: The number of samples for each prompt.
        max_new_tokens: The most tokens in an answer: one number, or one for each prompt.
        temperature: Divides the logits before a draw. 0 takes the likeliest token.
        top_k: Draw only among this many of the likeliest tokens.
        top_p: Draw only among the fewest likeliest tokens that have this much probability.
        eos_id: One token or several that end an answer.
        seed: Decides the draws.
        mesh: By default the one that is set, or else the one that holds the weights.
        max_prompt_length: By default the longest prompt's, rounded up to a power of two.
        rows: How many answers are decoded at once, over all devices. By default 8 to 64 on each
            (32 on a CPU), as the samples need, and fewer if memory is short.
        sharded: Keep the weights sharded as by ZeRO-3, and gather a block at a time at every step.
            It is slower, but needs no room for a gathered copy.

    Examples:
        >>> from flax import nnx
        >>> import jaxmoe
        >>> config = jaxmoe.TransformerConfig(d_model=8, num_layers=1, d_hidden=8, num_experts=0)
        >>> model = jaxmoe.Transformer(config, rngs=nnx.Rngs(0))
        >>> samples = jaxmoe.sample(model, [[7], [5, 6]], n=2, max_new_tokens=3)
        >>> len(samples), samples[0].tokens.shape, samples[0].finished
        (4, (3,), False)
    """
    check_count("n", n)
    if rows is not None:
        check_count("rows", rows)
    sampling = Sampling(temperature, top_k, top_p)
    request = _request(model, prompts, n, max_new_tokens, sampling, eos_id, seed)
    if not request.prompts:
        return []
    longest = max(map(len, request.prompts))
    if max_prompt_length is None:
        max_prompt_length = max(_MIN_WIDTH, 1 << (longest - 1).bit_length())
    check_count("max_prompt_length", max_prompt_length)
    if longest > max_prompt_length:
        raise UsageError(
            f"A prompt has {longest:,} tokens, but max_prompt_length is {max_prompt_length:,}. "
            "Raise it, or shorten the prompt."
        )
    return Decoder(model, mesh, request, int(max_prompt_length), rows, sharded).samples()


def generate(
    model: Transformer,
    tokens: Integer[ArrayLike, "batch seq"],
    *,
    mask: Shaped[ArrayLike, "batch seq"] | None = None,
    max_new_tokens: int,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_id: EndIds = None,
    seed: int = 0,
    mesh: Mesh | None = None,
) -> Int[np.ndarray, "batch new"]:
    """Generate `max_new_tokens` tokens after each prompt. They do not depend on the mesh.

    The model runs in evaluation mode and drops no token, whatever its router's capacity.

    Args:
        model: The transformer.
        tokens: The prompts, padded on the left. There may be any number of them.
        mask: True for real tokens, False for padding.
        max_new_tokens: The width of the result.
        temperature: 0 takes the likeliest token. Otherwise it divides the logits before a draw.
        top_k: Draw only among this many of the likeliest tokens.
        top_p: Draw only among the fewest likeliest tokens that have this much probability.
        eos_id: One token or several that end a row, which then repeats that token.
        seed: Decides the draws, together with a row's place in the batch.
        mesh: By default the one that is set, or else the one that holds the weights.

    Examples:
        >>> from flax import nnx
        >>> import jaxmoe
        >>> config = jaxmoe.TransformerConfig(d_model=8, num_layers=1, d_hidden=8, num_experts=0)
        >>> model = jaxmoe.Transformer(config, rngs=nnx.Rngs(0))
        >>> prompts, mask = [[0, 7], [5, 6]], [[False, True], [True, True]]
        >>> jaxmoe.models.generate(model, prompts, mask=mask, max_new_tokens=3).shape
        (2, 3)
    """
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    columns = stream(
        model,
        tokens,
        mask=mask,
        max_new_tokens=max_new_tokens,
        eos_id=eos_id,
        seed=seed,
        mesh=mesh,
        **options,
    )
    new = np.stack(list(columns), axis=1)
    return np.pad(new, ((0, 0), (0, max_new_tokens - new.shape[1])), mode="edge")


def stream(
    model: Transformer,
    tokens: Integer[ArrayLike, "batch seq"],
    *,
    mask: Shaped[ArrayLike, "batch seq"] | None = None,
    max_new_tokens: int,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_id: EndIds = None,
    seed: int = 0,
    mesh: Mesh | None = None,
) -> Iterator[Int[np.ndarray, " batch"]]:
    """Yield the columns of `generate`'s result as they are decoded, until all rows have ended."""
    sampling, prompts = Sampling(temperature, top_k, top_p), _without_padding(tokens, mask)
    check_limits(max_new_tokens, seed)
    request = _request(model, prompts, 1, max_new_tokens, sampling, eos_id, seed)
    width = _WIDTH_STEP * ceil_div(max(map(len, prompts)), _WIDTH_STEP)
    decoder = Decoder(model, mesh, request, width, rows=len(prompts))

    def columns() -> Iterator[Int[np.ndarray, " batch"]]:
        column = np.zeros(len(prompts), np.int32)
        for places, drawn in decoder.steps():
            column[places] = drawn
            yield column.copy()

    return columns()


def check_limits(max_new_tokens: int, seed: int) -> None:
    """Refuse a length or a seed that is out of range."""
    check_count("max_new_tokens", max_new_tokens)
    check_count("seed", seed, minimum=0)
    if max_new_tokens > MAX_NEW_TOKENS:
        raise UsageError(f"max_new_tokens={max_new_tokens} is above the limit of {MAX_NEW_TOKENS}.")
    if seed >= 2**32:
        raise UsageError(f"seed must be below 2**32, not {seed}.")


def _request(
    model: Transformer,
    prompts: Sequence[Any],
    n: int,
    max_new_tokens: int | Sequence[int],
    sampling: Sampling,
    eos_id: EndIds,
    seed: int,
) -> Request:
    """Check the arguments, and bundle them."""
    vocab = model.config.vocab_size
    limits: Any = max_new_tokens if np.ndim(max_new_tokens) else [max_new_tokens] * len(prompts)
    if len(limits) != len(prompts):
        raise UsageError(f"max_new_tokens has {len(limits)} numbers, for {len(prompts)} prompts.")
    for limit in limits:
        check_limits(limit, seed)
    checked = [_checked_prompt(number, prompt, vocab) for number, prompt in enumerate(prompts)]
    end_ids = _checked_end_ids(eos_id, vocab)
    return Request(checked, int(n), np.array(limits, np.int32), sampling, end_ids, seed)


def _checked_prompt(number: int, prompt: Any, vocab: int) -> Int[np.ndarray, " seq"]:
    try:
        ids = np.asarray(prompt)
    except ValueError:  # nested lists of uneven lengths
        ids = np.asarray(None)
    if ids.ndim != 1 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise UsageError(
            f"Prompt {number} must be a list of token ids and not empty, not {prompt!r:.40}."
        )
    if (unknown := ids[(ids < 0) | (ids >= vocab)]).size:
        raise UsageError(f"The token {unknown[0]} is outside the model's vocabulary of {vocab}.")
    return ids.astype(np.int32)


def _without_padding(
    tokens: Integer[ArrayLike, "batch seq"], mask: Shaped[ArrayLike, "batch seq"] | None
) -> list[Int[np.ndarray, " _"]]:
    """Check prompts that are padded on the left, and return their real tokens."""
    try:
        ids = np.asarray(tokens)
    except ValueError:
        raise UsageError(
            "The prompts differ in length. Pad them on the left, with a mask."
        ) from None
    if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise UsageError(
            f"tokens must be integers [batch, seq] and not empty, not {ids.dtype}{ids.shape}."
        )
    real = np.ones(ids.shape, bool) if mask is None else np.asarray(mask, bool)
    if real.shape != ids.shape:
        raise UsageError(f"mask has shape {real.shape}, but tokens has {ids.shape}.")
    starts = (~real).sum(1)
    wrong = (real != (np.arange(ids.shape[1]) >= starts[:, None])).any(1) | ~real[:, -1]
    if wrong.any():
        raise UsageError(
            f"Row {wrong.argmax()} of the mask is empty, or has padding after a real token. "
            "Pad the prompts on the left."
        )
    return [row[start:] for row, start in zip(ids, starts, strict=True)]


def _checked_end_ids(eos_id: EndIds, vocab: int) -> Int[np.ndarray, " ends"]:
    ids = np.ravel([] if eos_id is None else eos_id)
    if ids.size and not (
        np.issubdtype(ids.dtype, np.integer) and 0 <= min(ids) <= max(ids) < vocab
    ):
        raise UsageError(f"eos_id must be a token below {vocab} or a list of them, not {eos_id}.")
    return ids.astype(np.int32)
