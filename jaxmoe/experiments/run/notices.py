"""What a run tells its user before it starts: what it took from a model's files, and surprises."""

import math
import warnings
from collections.abc import Iterator

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config
from jaxmoe.models import Source, TransformerConfig
from jaxmoe.models.hf.files import CONFIG
from jaxmoe.models.hf.settings import to_settings, with_defaults
from jaxmoe.models.hf.side_files import TOKENIZER, TOKENIZER_CONFIG


def balance_notice(config: Config, source: Source | None) -> str:
    """The balance coefficient in use, and why it is not the `init` model's if it is not."""
    used = config.loss.balance_coef or 0
    text = f"Balance loss: loss.balance_coef = {used:g}"
    if source is None or (theirs := source.balance_coef) is None:
        return text
    stated = with_defaults(source.settings).get("router_aux_loss_coef") or 0
    if math.isclose(used, theirs):
        return f"{text}, the model's router_aux_loss_coef of {stated:g} times its k"
    text += f". The model's router_aux_loss_coef of {stated:g} would be {theirs:g} here"
    if used == source.training_balance_coef:
        text += f"; transformers would not apply it, so it counts only up to {used:g}"
    return f"{text}."


def token_notices(
    config: Config, origin: Source | None, bos_id: int | None, eos_id: int | None, text: bool
) -> Iterator[str]:
    """The special tokens in use, and which of the files that disagree on them we follow.

    `origin` has the tokenizer's files, and `text` says whether the data went through it.
    """
    if eos_id is None:
        yield "Special tokens: none, so the data is one document. data.eos_id would cut it up."
        return
    tokenizer = origin.tokenizer() if origin and TOKENIZER in dict(origin.side_files) else None

    def spell(token: int | None) -> str:
        name = tokenizer.id_to_token(token) if tokenizer and token is not None else None
        return f"{token}" if name is None else f"{name!r:.40} ({token})"

    yield f"Special tokens: a document opens with {spell(bos_id)} and ends with {spell(eos_id)}"
    if origin is None:
        return
    ends = dict(origin.end_tokens())
    if others := [f"{name} has {spell(ids[0])}" for name, ids in ends.items() if ids[0] != eos_id]:
        chosen = config.data.eos_id is not None
        followed = "data.eos_id" if chosen else f"{next(iter(ends))} (data.eos_id overrides it)"
        yield f"  the end token follows {followed}; {', '.join(others)}"
    stated, adds = origin.settings.get("bos_token_id"), bos_id != eos_id
    asked = origin.json(TOKENIZER_CONFIG).get("add_bos_token")
    if text and asked is (not adds) and stated != eos_id:
        yield f"  the opening token follows {TOKENIZER}, not add_bos_token in {TOKENIZER_CONFIG}"
    elif text and stated not in (None, bos_id):
        yield f"  the opening token follows {TOKENIZER}; {CONFIG} has {stated!r:.40}"


def warn_about_export(config: Config, model: TransformerConfig, source: Source) -> None:
    """Say now, and not after the training, how a fine-tune will differ from what it came as."""
    limit, length = with_defaults(source.settings)["max_position_embeddings"], config.data.seq_len
    if limit and length > limit:
        warnings.warn(
            f"data.seq_len = {length} is above the model's max_position_embeddings of {limit}. "
            f"It learns the new positions with its RoPE unchanged, and its export says {length}.",
            stacklevel=2,
        )
    try:
        to_settings(model, source.settings)
    except UsageError as error:
        warnings.warn(f"This run cannot be exported. {error}", stacklevel=2)
