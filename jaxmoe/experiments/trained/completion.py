"""Generation from text to text, with the tokenizer and the chat template of a model."""

import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from jaxmoe.data.chat import Chat
from jaxmoe.data.chat.preferences import Turns
from jaxmoe.data.chat.prompting import conversation_for, is_answered, prompt_of
from jaxmoe.data.config import DataConfig
from jaxmoe.data.formats import named_format
from jaxmoe.data.prompts import Found, find_prompts, has_chats, naming
from jaxmoe.data.readers import read_records
from jaxmoe.data.text import read_lines
from jaxmoe.errors import UsageError
from jaxmoe.models import Source, Transformer, sample
from jaxmoe.models.hf.source import token_ids

_AT_ONCE = 1024  # prompts of a file; their answers are held in memory until the last has ended


class Prompt(NamedTuple):
    """A prompt's tokens, and the tokens at which generation stops."""

    tokens: list[int]
    end_ids: list[int]


class PromptReader:
    """Tokenizes prompts as transformers does: as plain text, or by the model's chat template.

    With `chat` or a `system` message, a text is a user's message.
    """

    def __init__(self, source: Source, chat: bool, system: str | None = None) -> None:
        self._source, self._chat, self._system = source, chat or bool(system), system
        self.tokenizer, self._settings = source.tokenizer(), source.settings
        self._end_ids = [token for _, ids in source.end_tokens() for token in ids]

    def text(self, text: str) -> Prompt:
        """Tokenize a prompt from the command line."""
        if any(x and x.encode(errors="replace").decode() != x for x in (text, self._system)):
            raise UsageError("The prompt is not valid UTF-8. Check the terminal's encoding.")
        return self._prompt(text, {}, self._chat)

    def file(self, path: Path) -> list[tuple[Any, Prompt]]:
        """Return each prompt of a file, as written and tokenized. A text file has one to a line."""
        if not path.is_file():
            raise UsageError(f"There is no file {path}. Give --prompts a file of prompts.")
        if named_format(path):
            found = find_prompts(read_records(path, DataConfig()), prompt_of)
        else:
            found = [Found(f"{path}, line {n}", {}, x) for n, x in read_lines(path) if x.strip()]
        prompts, chat = [], self._chat or has_chats(found)
        for where, record, value in found:
            with naming(where):
                if not value:
                    raise UsageError(
                        'no text or messages under "prompt", "messages" or "question".'
                    )
                prompts.append((record.get("prompt") or value, self._prompt(value, record, chat)))
        if not prompts:
            raise UsageError(f"There is no prompt in {path}. Give a file that has some.")
        return prompts

    @functools.cached_property
    def _template(self) -> Chat:
        return Chat(self._source)

    def _prompt(self, value: Turns, record: Mapping[str, Any], chat: bool) -> Prompt:
        settings, end_ids = self._settings, list(self._end_ids)
        if chat or not isinstance(value, str):
            if is_answered(value):
                raise UsageError("the conversation already ends with an answer. Leave that out.")
            conversation = conversation_for(value, record)
            messages = conversation.messages
            if self._system and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": self._system}, *messages]
            tokens = self._template.prompt(messages, **conversation.variables)
            end_ids += [] if self._template.end_id is None else [self._template.end_id]
        else:
            bos = token_ids(settings.get("bos_token_id"), "bos_token_id") or end_ids
            tokens = _encode(self.tokenizer, value) or bos[:1]
        if not tokens:
            raise UsageError("The prompt is empty, and the model has no BOS token. Give some text.")
        vocab = settings.get("vocab_size", math.inf)  # missing if a run fits no model family
        return Prompt(tokens, sorted({token for token in end_ids if token < vocab}))


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        return tokenizer.encode(text).ids
    except Exception as error:  # The library raises nothing narrower.
        raise UsageError(f"The tokenizer cannot encode the prompt ({error}).") from None


def warn_past_limit(source: Source, prompt: Prompt, max_new_tokens: int) -> None:
    """Warn if the text may grow past the model's context length."""
    limit = source.settings.get("max_position_embeddings")
    if limit and len(prompt.tokens) + max_new_tokens > limit:
        warnings.warn(
            f"The prompt's {len(prompt.tokens):,} tokens and {max_new_tokens:,} new ones are more "
            f"than the {limit:,} that the model was made for. Its text may get worse past that.",
            stacklevel=2,
        )


def text_pieces(tokenizer: Tokenizer, prompt: Prompt, tokens: Iterable[int]) -> Iterator[str]:
    """Decode `tokens` as they come, in whole characters, until an EOS token."""
    # The prompt is decoded too, as a word's leading space is dropped at the start of a text.
    decoder, seen = DecodeStream(skip_special_tokens=False), list(prompt.tokens)
    given = sum(len(decoder.step(tokenizer, token) or "") for token in seen)
    for token in tokens:
        if token in prompt.end_ids:
            break
        seen.append(token)
        if piece := decoder.step(tokenizer, token):
            given += len(piece)
            yield piece
    if unfinished := tokenizer.decode(seen, skip_special_tokens=False)[given:]:
        yield unfinished


def completions(
    model: Transformer, tokenizer: Tokenizer, prompts: Sequence[Prompt], seed: int, **options: Any
) -> Iterator[tuple[str, bool]]:
    """Yield each prompt's answer, and whether it ended by itself. `options` are `sample`'s."""
    end_ids = sorted({token for prompt in prompts for token in prompt.end_ids})
    options |= {"eos_id": end_ids, "max_prompt_length": max(len(p.tokens) for p in prompts)}
    for start in range(0, len(prompts), _AT_ONCE):
        part = [Prompt(prompt.tokens, end_ids) for prompt in prompts[start : start + _AT_ONCE]]
        samples = sample(model, [p.tokens for p in part], seed=(seed + start) % 2**32, **options)
        for prompt, answer in zip(part, samples, strict=True):
            yield "".join(text_pieces(tokenizer, prompt, answer.tokens.tolist())), answer.finished
