"""An export's tokenizer and config files: the base's, updated where training changed them."""

import contextlib
import dataclasses
import warnings
from typing import Any

import tokenizers

from jaxmoe.data.tokenizer import BYTES
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.models import Source, TransformerConfig
from jaxmoe.models.hf.assets import (
    GENERATION,
    SETTINGS,
    SPECIAL_TOKENS,
    TEMPLATES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    matches,
    read_assets,
)
from jaxmoe.models.hf.files import CONFIG, MAX_FILE_BYTES, dump_json, parse_json
from jaxmoe.models.hf.save import PLAIN_TOKENIZER, exported_config, tied_tables
from jaxmoe.models.hf.settings import as_family, to_settings, with_length
from jaxmoe.models.hf.source import token_ids, token_text
from jaxmoe.routing import TopK

_END = "<|endoftext|>"
# Settings that list tokens, and mean nothing in another vocabulary.
_TOKEN_LISTS = {"added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"}
_TOKEN_LISTS |= {"suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"}


class _Files:
    """A model's tokenizer and config files, being edited. Unchanged files keep their bytes."""

    def __init__(self, source: Source) -> None:
        self.source, self.raw = source, dict(source.assets)
        self.json = {name: self._parse(name) for name in (CONFIG, *SETTINGS)}
        self._before = {name: dict(settings) for name, settings in self.json.items()}

    def tokenizer(self) -> tokenizers.Tokenizer:
        return Source(tuple(self.raw.items())).tokenizer()

    def rules(self) -> dict[str, Any]:
        """Return the content of tokenizer.json in a canonical form, for comparing."""
        return parse_json(self.tokenizer().to_str().encode(), TOKENIZER, MAX_FILE_BYTES)

    def edited(self) -> Source:
        changed = {n: dump_json(new) for n, new in self.json.items() if new != self._before[n]}
        return dataclasses.replace(self.source, assets=tuple((self.raw | changed).items()))

    def _parse(self, name: str) -> dict[str, Any]:
        try:
            return self.source.json(name)
        except UsageError as error:  # Old runs copied such a file unread.
            warnings.warn(f"{error} Its settings are not used.", stacklevel=2)
            return {}


def trained_source(
    source: Source | None, model: TransformerConfig, folder: RunFolder, config: Config
) -> Source:
    """Return the files that `to_hf` should write beside the weights trained from `source`."""
    data = folder.read_info()["data"]
    length = data.get("positions") or config.data.seq_len  # a DPO row holds both answers
    files, custom = _Files(source or Source()), _custom_tokenizer(folder, config, data)
    # A model that fits no family still has its tokenizer. Only its export is refused.
    with contextlib.suppress(UsageError):
        original = files.json[CONFIG] or {"max_position_embeddings": length}
        settings = to_settings(exported_config(model, original), original)
        files.json[CONFIG] = with_length(settings, length)
    # run.json describes the latest step, and a resume may have changed the end token.
    eos = config.data.eos_id
    if eos is None:
        origin = custom or source
        eos = data["eos_id"] if data["tokenizer"] == "bytes" or not origin else origin.eos_id
    bos = eos if data["bos_id"] == data["eos_id"] else data["bos_id"]

    replaced = custom is not None and _adopt_tokenizer(files, _Files(custom), data["tokenizer"])
    if replaced or source is None:
        files.json[CONFIG]["bos_token_id"] = bos
        if "bos_token_id" in files.json[GENERATION]:
            files.json[GENERATION]["bos_token_id"] = bos
    if eos is not None:
        _stop_at(files, eos)
        unnamed = custom is not None and not files.json[TOKENIZER_CONFIG].get("eos_token")
        if TOKENIZER in files.raw and (config.data.eos_id is not None or unnamed):
            _name_end_token(files, eos)
    for key in ("answer_end_id", "call_end_id"):
        if data.get(key) is not None:
            _also_stop_at(files, data[key])
    limit = files.json[TOKENIZER_CONFIG].get("model_max_length")
    if isinstance(limit, int | float) and limit < length:
        files.json[TOKENIZER_CONFIG]["model_max_length"] = length
    if replaced and "model_type" in files.json[CONFIG]:
        _avoid_forced_tokenizer(files, model)
    if not (custom or source):
        warnings.warn("The run was given token ids, so the export has no tokenizer.", stacklevel=3)
    edited = files.edited()
    if not model.tie_embeddings:
        return edited
    family = edited.settings.get("model_type", "")
    return dataclasses.replace(edited, tables=tied_tables(edited, family))


def _custom_tokenizer(folder: RunFolder, config: Config, data: dict[str, Any]) -> Source | None:
    """Return the tokenizer that read the run's data, or None if it is the `init` model's."""
    if config.data.tokenizer not in (None, "bytes"):
        custom = Source(read_assets(folder.tokenizer))
        if TOKENIZER not in dict(custom.assets):
            raise UsageError(
                f"{folder.tokenizer / TOKENIZER} is missing. Copy it there from "
                f"{config.data.tokenizer}."
            )
        return custom
    if data["tokenizer"] == "bytes":
        return byte_source()
    return None


def _adopt_tokenizer(files: _Files, custom: _Files, kind: str) -> bool:
    """Replace the model's tokenizer files with the run's. Tell whether the tokenizers differ."""
    old, new = files.rules() if TOKENIZER in files.raw else {}, custom.rules()
    # A tokenizer.json for a model that has none is taken to be its own, converted.
    converted = not old and kind != "bytes"
    if converted:
        files.json[TOKENIZER_CONFIG] = PLAIN_TOKENIZER | files.json[TOKENIZER_CONFIG]
    elif old != new:
        _forget_vocabulary(files, custom.tokenizer())
        if any(old.get(key) != new.get(key) for key in ("normalizer", "pre_tokenizer", "decoder")):
            files.json[TOKENIZER_CONFIG] |= PLAIN_TOKENIZER
    # transformers would prefer the model's template file to one inside the run's settings.
    if "chat_template" in custom.json[TOKENIZER_CONFIG] or any(
        matches(n, TEMPLATES) for n in custom.raw
    ):
        files.raw = {name: data for name, data in files.raw.items() if not matches(name, TEMPLATES)}
        files.json[TOKENIZER_CONFIG].pop("chat_template", None)
    files.raw |= {name: data for name, data in custom.raw.items() if name not in files.json}
    special, named = files.json[SPECIAL_TOKENS], custom.json[TOKENIZER_CONFIG]
    for key in special.keys() & named.keys():  # where transformers would prefer this file too
        if token_text(special[key]) != token_text(named[key]):
            special[key] = named[key]
    for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS):
        files.json[name] |= custom.json[name]
    # How to sample belongs to the model, so its own settings come first.
    files.json[GENERATION] = custom.json[GENERATION] | files.json[GENERATION]
    return old != new


def _forget_vocabulary(files: _Files, new: tokenizers.Tokenizer) -> None:
    """Renumber the special tokens that `new` has too, and drop the other token settings."""
    old = files.tokenizer() if TOKENIZER in files.raw else None

    def renumbered(value: object, key: str) -> int | list[int] | None:
        texts = [old.id_to_token(token) for token in token_ids(value, key)] if old else []
        ids = [token for text in texts if text and (token := new.token_to_id(text)) is not None]
        return ids[0] if len(ids) == 1 else ids or None

    files.raw = {name: data for name, data in files.raw.items() if not matches(name, VOCABULARIES)}
    for name, settings in files.json.items():
        for key, value in list(settings.items()):
            text = token_text(value) if key.endswith("_token") else None
            if key.endswith("_token_id") and (name, key) != (CONFIG, "pad_token_id"):
                settings[key] = renumbered(value, key)
            elif key in _TOKEN_LISTS or (text and new.token_to_id(text) is None):
                del settings[key]
    for key in ("add_bos_token", "add_eos_token", "add_prefix_space"):  # tokenizer.json decides
        files.json[TOKENIZER_CONFIG].pop(key, None)


def _stop_at(files: _Files, eos: int) -> None:
    """Make `eos` the model's EOS token. Generation also still stops at the earlier ones."""
    settings, generation = files.json[CONFIG], files.json[GENERATION]
    ends = token_ids(settings.get("eos_token_id"), f"eos_token_id in {CONFIG}")
    stops = token_ids(generation.get("eos_token_id"), f"eos_token_id in {GENERATION}")
    if settings.get("ple_layer_ids"):  # Qwen4's n-grams start anew at the first, so it must stay
        settings |= {} if eos in ends else {"eos_token_id": [*ends, eos]}
    elif ends[:1] != [eos]:
        settings["eos_token_id"] = list(dict.fromkeys([eos, *ends])) if len(ends) > 1 else eos
    if generation and eos not in stops:
        generation["eos_token_id"] = [eos, *stops] if stops else eos


def _also_stop_at(files: _Files, token: int) -> None:
    """End generation at `token` too. A base model's end token is often not its chat template's."""
    name = GENERATION if files.json[GENERATION] else CONFIG
    stops = token_ids(files.json[name].get("eos_token_id"), f"eos_token_id in {name}")
    if token not in stops:
        files.json[name]["eos_token_id"] = [*stops, token]


def _name_end_token(files: _Files, eos: int) -> None:
    if (text := files.tokenizer().id_to_token(eos)) is None:
        return
    settings, special = files.json[TOKENIZER_CONFIG], files.json[SPECIAL_TOKENS]
    if not settings:
        settings |= PLAIN_TOKENIZER
    if token_text(settings.get("eos_token")) != text:
        settings["eos_token"] = text
    if token_text(special.get("eos_token", text)) != text:
        special["eos_token"] = text


def _avoid_forced_tokenizer(files: _Files, model: TransformerConfig) -> None:
    """Avoid the `qwen2` type, for which transformers ignores the files' pre-tokenizer."""
    named = str(files.json[TOKENIZER_CONFIG].get("tokenizer_class", "Qwen2"))
    if files.json[CONFIG]["model_type"] == "qwen2" and not named.startswith("Qwen2"):
        model = dataclasses.replace(model, router=TopK(1))
        files.json[CONFIG] = as_family("qwen2_moe", model, files.json[CONFIG])
        warnings.warn(
            "transformers would give a qwen2 model Qwen's tokenizer rules in place of this run's, "
            "so it is written as qwen2_moe with only dense layers, which computes the same.",
            stacklevel=4,
        )


def byte_source() -> Source:
    """Return the files of a tokenizer whose ids are bytes."""
    return Source(((TOKENIZER, _byte_tokenizer().to_str().encode()),))


def _byte_tokenizer() -> tokenizers.Tokenizer:
    """Build a tokenizer whose ids are bytes. Unprintable ones are spelt from U+0100 upwards."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(sorted(char for char in alphabet if ord(char) > 255))
    names = [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]
    names[BYTES.eos_id] = _END
    vocabulary = {name: byte for byte, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return tokenizer
