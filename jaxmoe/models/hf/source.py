"""`Source`: a Hugging Face checkpoint's config, tokenizer and storage format, without weights."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxmoe.errors import UsageError
from jaxmoe.models.config import Storage, TransformerConfig
from jaxmoe.models.hf import files, naming
from jaxmoe.models.hf.assets import (
    GENERATION,
    STORAGE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    fetch_assets,
    read_assets,
    write_files,
)
from jaxmoe.models.hf.families import FAMILIES, Settings
from jaxmoe.models.hf.families.common import has_experts
from jaxmoe.models.hf.files import CONFIG, PathOrName, StoredTensor, StoredTensors
from jaxmoe.models.hf.formats import declared_storage, found_storage
from jaxmoe.models.hf.hub import locate, refuse_revision
from jaxmoe.models.hf.naming import EMBED, HEAD
from jaxmoe.models.hf.ngram_tables import weights_only
from jaxmoe.models.hf.quantised import dequantiser
from jaxmoe.models.hf.settings import text_settings, to_config, with_defaults
from jaxmoe.models.loss import BALANCE_COEF
from jaxmoe.utils.dtypes import DTYPES

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer

_VERSION = 1
CARRIED = "carried"  # the subfolder in which `Source.save` keeps `Source.carried`


@dataclass(frozen=True)
class Source:
    """The files and storage details that export needs to write a model in its original format.

    It stays valid after the checkpoint is deleted, except for the `carried` tensors. Those are read
    from the checkpoint's files, unless `save` has copied them.

    Attributes:
        assets: The name and content of config.json, the tokenizer's files and the like.
        dtype: The dtype of most tensors.
        other_dtypes: The name and dtype of each other tensor.
        fused: Whether the experts were stored fused, as transformers 5 holds them in memory.
        tables: The names under which a tied embedding was stored.
        commit: The commit that the files are from, if they came from the hub.
        carried: Extra tensors that export copies, such as prediction layers or a vision tower.
        release: The config.json of a multimodal release. `assets` has its text model's.
        storage: How the weights are stored, if the tensors' headers were read. It is not saved.
    """

    assets: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)
    dtype: str = "fp32"
    other_dtypes: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    fused: bool = False
    tables: tuple[str, ...] = (EMBED,)
    commit: str | None = None
    carried: tuple[tuple[str, StoredTensor], ...] = field(default=(), repr=False, hash=False)
    release: bytes = field(default=b"{}", repr=False)
    storage: Storage | None = field(default=None, repr=False, compare=False)

    @property
    def settings(self) -> Settings:
        """The content of config.json."""
        return self.json(CONFIG)

    @property
    def config(self) -> TransformerConfig:
        """The model that config.json describes."""
        return replace(to_config(self.settings), storage=self.storage or self._declared)

    @cached_property
    def _declared(self) -> Storage:
        return declared_storage(text_settings(self.settings), to_config(self.settings))

    @property
    def prediction_layers(self) -> list[StoredTensors]:
        """The tensors of each multi-token prediction layer that the checkpoint has."""
        return naming.prediction_layers(dict(self.carried), self.settings) if self.carried else []

    @property
    def other_parts(self) -> StoredTensors:
        """The tensors of a multimodal release that are not part of its text model."""
        release = self.carried and FAMILIES[self.settings["model_type"]].multimodal
        return naming.other_tensors(dict(self.carried), release) if release else {}

    @property
    def balance_coef(self) -> float | None:
        """The checkpoint's `router_aux_loss_coef` as a `balance_coef`. None for a dense model.

        transformers' loss is k at perfect balance and ours is 1, so this is k times larger.
        """
        if not has_experts(self.config):
            return None
        settings = with_defaults(self.settings)
        return float(settings.get("router_aux_loss_coef") or 0) * settings["num_experts_per_tok"]

    @property
    def training_balance_coef(self) -> float | None:
        """The `balance_coef` to fine-tune with.

        transformers applies a model's coefficient only with `output_router_logits`. Without that
        it may be anything (gpt-oss has 0.9), so it is capped at our default.
        """
        settings, coef = self.settings, self.balance_coef
        has_loss = "router_aux_loss_coef" in FAMILIES[settings["model_type"]].defaults
        applied = has_loss and settings.get("output_router_logits")
        return coef if coef is None or applied else min(coef, BALANCE_COEF)

    @property
    def eos_id(self) -> int | None:
        """The token that ends a document: the first of `end_tokens`."""
        return next((ids[0] for _, ids in self.end_tokens()), None)

    def end_tokens(self) -> Iterator[tuple[str, list[int]]]:
        """Yield the name of each file that sets EOS tokens, and their ids, in order of priority."""
        for name in (CONFIG, GENERATION):
            if ids := token_ids(self.json(name).get("eos_token_id"), f"eos_token_id in {name}"):
                yield name, ids
        token = token_text(self.json(TOKENIZER_CONFIG).get("eos_token"))
        if token and TOKENIZER in dict(self.assets):
            found = self.tokenizer().token_to_id(token)
            if found is not None:
                yield TOKENIZER_CONFIG, [found]

    def tokenizer(self) -> "Tokenizer":
        """Load the model's tokenizer, with padding, truncation and BPE dropout turned off."""
        from tokenizers import Tokenizer

        if (data := dict(self.assets).get(TOKENIZER)) is None:
            if ranks := next((name for name, _ in self.assets if "tiktoken" in name), None):
                raise UsageError(
                    f"The model has {ranks} and no tokenizer.json. Its rules for splitting text "
                    "are in the model's Python code, which jaxmoe never runs. Load that tokenizer "
                    "yourself, and write a tokenizer.json into the model's folder with "
                    "transformers.integrations.tiktoken.convert_tiktoken_to_fast(ENCODING, FOLDER)."
                    " Or give the data as token ids."
                )
            raise UsageError(
                "The model has no tokenizer.json. Write one into its folder with transformers: "
                "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
            )
        try:
            tokenizer = Tokenizer.from_str(data.decode("utf-8-sig"))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The library's panics are not even an Exception.
            raise UsageError(
                f"The model's tokenizer.json is damaged ({error!s:.200}). Fetch it again."
            ) from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        tokenizer.add_tokens(self._tokens_only_in_settings(tokenizer))
        return tokenizer

    def _tokens_only_in_settings(self, tokenizer: "Tokenizer") -> list["AddedToken"]:
        """Return the added tokens that only tokenizer_config.json has, in transformers' order."""
        from tokenizers import AddedToken

        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        flags = "single_word", "lstrip", "rstrip", "normalized", "special"
        listed = self.json(TOKENIZER_CONFIG).get("added_tokens_decoder") or {}
        try:
            return [
                AddedToken(
                    token["content"], **{flag: token[flag] for flag in flags if flag in token}
                )
                for _, token in sorted(listed.items(), key=lambda item: int(item[0]))
                if token["content"] not in known
            ]
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UsageError(
                f"added_tokens_decoder in {TOKENIZER_CONFIG} is damaged. Fetch it again."
            ) from None

    def save(self, folder: PathOrName) -> None:
        """Write this to `folder`, from where `read_source` can read it back."""
        storage = {
            "version": _VERSION,
            "dtype": self.dtype,
            "other_dtypes": dict(self.other_dtypes),
            "fused": self.fused,
            "tables": self.tables,
            "commit": self.commit,
        }
        if release := files.parse_json(self.release, CONFIG):
            storage["release"] = release
        if self.carried:
            (target := Path(folder, CARRIED)).mkdir(parents=True, exist_ok=True)
            files.write_tensors(target, ((name, tensor.read()) for name, tensor in self.carried))
            storage[CARRIED] = True
        write_files(Path(folder), {**dict(self.assets), STORAGE: files.dump_json(storage)})

    def json(self, name: str) -> dict[str, Any]:
        """Parse one of the model's JSON files. Return {} if the model does not have it."""
        return files.parse_json(dict(self.assets).get(name, b"{}"), name)


def token_ids(value: object, name: str) -> list[int]:
    """Parse a setting that holds one token id or a list. Drop -1, which can stand for none."""
    ids: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int and token < 2**31 for token in ids):
        raise UsageError(f"{name} must be a token's id or a list of them, not {value!r:.60}.")
    return [token for token in ids if token >= 0]


def token_text(value: object) -> str | None:
    """Return the text of a token in tokenizer_config.json, where it is a string or an object."""
    text = value.get("content") if isinstance(value, dict) else value
    return text.encode(errors="replace").decode() if isinstance(text, str) else None


def read_config(path_or_name: PathOrName, *, revision: str | None = None) -> TransformerConfig:
    """Read a model's config from a folder, a JSON file or the hub. No weights are downloaded."""
    path = Path(path_or_name).expanduser()
    if path.is_file():
        refuse_revision(path, revision)
    else:
        path = locate(path_or_name, revision).folder / CONFIG
    settings, config = _read_settings(path)
    if path.name == CONFIG:
        # The weights may be absent. What is wrong with them is for their loader to say.
        with suppress(UsageError), warnings.catch_warnings(action="ignore"):
            tensors = dequantiser(settings)(weights_only(files.list_tensors(path.parent), config))
            if release := FAMILIES[settings["model_type"]].multimodal:
                tensors = naming.text_tensors(tensors, release)
            return replace(config, storage=found_storage(settings, config, tensors))
    return replace(config, storage=declared_storage(settings, config))


def read_source(path_or_name: PathOrName, *, revision: str | None = None) -> Source:
    """Read the `Source` of a checkpoint, or one that `Source.save` wrote. No weights are loaded."""
    folder = Path(path_or_name).expanduser()
    if not (folder / STORAGE).is_file():
        return open_checkpoint(path_or_name, revision)[0]
    refuse_revision(folder, revision)
    _read_settings(folder / CONFIG)
    saved = files.read_json(folder / STORAGE, files.MAX_FILE_BYTES)
    if saved.get("version") != _VERSION:
        raise UsageError(f"{folder / STORAGE} is not of version {_VERSION}. Upgrade jaxmoe.")
    carried = _read_carried(folder / CARRIED) if saved.get(CARRIED) else ()
    try:
        others, tables = tuple(sorted(saved["other_dtypes"].items())), tuple(saved["tables"])
        known = {saved["dtype"], *dict(others).values()} <= DTYPES.keys()
        if known and tables and set(tables) <= {EMBED, HEAD} and isinstance(saved["fused"], bool):
            stored = saved["dtype"], others, saved["fused"], tables
            release = files.dump_json(saved["release"]) if "release" in saved else Source.release
            return Source(read_assets(folder), *stored, saved.get("commit"), carried, release)
    except (KeyError, TypeError, AttributeError):
        pass
    raise UsageError(f"{folder / STORAGE} is damaged.")


def _read_carried(folder: Path) -> tuple[tuple[str, StoredTensor], ...]:
    if not folder.is_dir():
        warnings.warn(f"{folder} is gone, so an export will lack its tensors.", stacklevel=3)
        return ()
    return tuple(files.list_tensors(folder).items())


def open_checkpoint(
    path_or_name: PathOrName, revision: str | None = None
) -> tuple[Source, StoredTensors]:
    """Return a checkpoint's `Source` and unread tensors. Check its config before downloading."""
    location = locate(path_or_name, revision)
    folder = location.folder
    settings, config = _read_settings(folder / CONFIG)
    try:
        dequantise = dequantiser(settings)
    except UsageError as error:
        raise UsageError(f"{folder / CONFIG}: {error}") from None
    # Fetch the weights first: an index fetched with other files would hide model.safetensors.
    tensors = dequantise(weights_only(files.list_tensors(location.fetch_weights()), config))
    fetch_assets(location)
    assets = dict(read_assets(folder))
    carried: StoredTensors = {}
    outer = Source.release
    if release := FAMILIES[settings["model_type"]].multimodal:
        carried = naming.other_tensors(tensors, release)
        tensors = naming.text_tensors(tensors, release)
        if files.parse_json(assets[CONFIG], CONFIG) != settings:
            outer, assets[CONFIG] = assets[CONFIG], files.dump_json(settings)
    storage = found_storage(settings, config, tensors)
    dtype = max(DTYPES, key=Counter(t.dtype for t in tensors.values()).__getitem__)
    others = tuple(sorted((name, t.dtype) for name, t in tensors.items() if t.dtype != dtype))
    for layer in naming.prediction_layers(tensors, settings):
        carried |= {name: tensors.pop(name) for name in layer}
    tables = tuple(name for name in (EMBED, HEAD) if name in tensors and config.tie_embeddings)
    stored = dtype, others, naming.is_fused(tensors), tables or (EMBED,)
    return Source(
        tuple(assets.items()), *stored, location.commit, tuple(carried.items()), outer, storage
    ), tensors


def _read_settings(file: Path) -> tuple[Settings, TransformerConfig]:
    if not file.is_file() and file.with_name("adapter_config.json").is_file():
        raise UsageError(
            f"{file.parent} holds a LoRA adapter, not a whole model. Give the run that trained it, "
            "or a merged model, which `jaxmoe export RUN FOLDER` writes without --adapter."
        )
    if not file.is_file():
        raise UsageError(f"{file.parent} has no {file.name}, so it is not a Hugging Face model.")
    settings = files.read_json(file)
    try:
        return text_settings(settings), to_config(settings)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
