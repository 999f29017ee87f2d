"""Everything about a Hugging Face checkpoint but the values of its weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxmoe.errors import UsageError
from jaxmoe.models import files
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.families import Settings
from jaxmoe.models.files import CONFIG, DTYPES, PathOrName, Stored
from jaxmoe.models.naming import EMBED, HEAD, is_fused
from jaxmoe.models.settings import to_config, with_defaults

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_STORAGE, _VERSION = "storage.json", 1


@dataclass(frozen=True)
class Source:
    """What export needs in order to write a model back as it came. It outlives the checkpoint.

    Attributes:
        side_files: The name and content of config.json, the tokenizer's files and the like.
        dtype: The dtype of most tensors.
        other_dtypes: The name and dtype of the rest.
        fused: Whether the tensors had the names that transformers 5 uses in memory.
        tables: The names under which a tied embedding was stored.
    """

    side_files: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)
    dtype: str = "fp32"
    other_dtypes: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    fused: bool = False
    tables: tuple[str, ...] = (EMBED,)

    @property
    def settings(self) -> Settings:
        """The content of config.json."""
        return self._json(CONFIG)

    @property
    def config(self) -> TransformerConfig:
        """The model that config.json describes."""
        return to_config(self.settings)

    @property
    def balance_coef(self) -> float | None:
        """The `balance_coef` that means what the checkpoint's own does. None for a dense model.

        transformers' loss is k at perfect balance and ours is 1, so this is k times larger.
        """
        if not any(kind.num_experts for kind in self.config.layers):
            return None
        settings = with_defaults(self.settings)
        return float(settings.get("router_aux_loss_coef") or 0) * settings["num_experts_per_tok"]

    @property
    def eos_id(self) -> int | None:
        """The token that ends a document; the first, if there are several."""
        for name in (CONFIG, "generation_config.json"):
            if (eos := self._json(name).get("eos_token_id")) not in (None, []):
                return eos[0] if isinstance(eos, list) else eos
        token = self._json("tokenizer_config.json").get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        return self.tokenizer().token_to_id(token) if token else None

    def tokenizer(self) -> "Tokenizer":
        """The model's own tokenizer, set not to pad, truncate or split words at random."""
        from tokenizers import Tokenizer

        if (data := dict(self.side_files).get("tokenizer.json")) is None:
            raise UsageError(
                "The model has no tokenizer.json. Write one into its folder with transformers: "
                "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
            )
        try:
            tokenizer = Tokenizer.from_buffer(data)
        except Exception as error:  # The library raises nothing narrower.
            raise UsageError(f"The model's tokenizer.json is damaged ({error}).") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        return tokenizer

    def save(self, folder: PathOrName) -> None:
        """Write it where `read_source` can read it back."""
        storage = {
            "version": _VERSION,
            "dtype": self.dtype,
            "other_dtypes": dict(self.other_dtypes),
            "fused": self.fused,
            "tables": self.tables,
        }
        write_files(Path(folder), {**dict(self.side_files), _STORAGE: files.dump_json(storage)})

    def _json(self, name: str) -> dict[str, Any]:
        return files.parse_json(dict(self.side_files).get(name, b"{}"), name)


def read_config(path_or_name: PathOrName) -> TransformerConfig:
    """The model in a folder, a JSON file or a hub repository, without fetching any weights."""
    path = Path(path_or_name).expanduser()
    return _read_settings(
        path if path.is_file() else files.locate(path_or_name, [CONFIG]) / CONFIG
    )[1]


def read_source(path_or_name: PathOrName) -> Source:
    """The `Source` of a checkpoint, or one written by `Source.save`. No weight is loaded."""
    folder = Path(path_or_name).expanduser()
    if not (folder / _STORAGE).is_file():
        return open_checkpoint(path_or_name)[0]
    _read_settings(folder / CONFIG)
    saved = files.parse_json((folder / _STORAGE).read_bytes(), folder / _STORAGE)
    if saved.get("version") != _VERSION:
        raise UsageError(f"{folder / _STORAGE} is not of version {_VERSION}. Upgrade jaxmoe.")
    try:
        others, tables = tuple(sorted(saved["other_dtypes"].items())), tuple(saved["tables"])
        if {saved["dtype"], *dict(others).values()} <= DTYPES.keys():
            return Source(read_side_files(folder), saved["dtype"], others, saved["fused"], tables)
    except (KeyError, TypeError, AttributeError):
        pass
    raise UsageError(f"{folder / _STORAGE} is damaged.")


def open_checkpoint(path_or_name: PathOrName) -> tuple[Source, dict[str, Stored]]:
    """A checkpoint's `Source` and tensors. Its config is checked before weights are fetched."""
    folder = files.locate(path_or_name, files.SIDE_FILES)
    settings, config = _read_settings(folder / CONFIG)
    if settings.get("quantization_config"):
        raise UsageError(
            f"{folder / CONFIG} has a quantization_config, and quantised weights are not "
            f"supported. {files.DEQUANTISE}"
        )
    tensors = files.list_tensors(path_or_name)
    dtype = max(DTYPES, key=Counter(t.dtype for t in tensors.values()).__getitem__)
    others = tuple(sorted((t.name, t.dtype) for t in tensors.values() if t.dtype != dtype))
    tables = tuple(name for name in (EMBED, HEAD) if name in tensors and config.tie_embeddings)
    return Source(
        read_side_files(folder), dtype, others, is_fused(tensors), tables or (EMBED,)
    ), tensors


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write small files below `folder`."""
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _read_settings(file: Path) -> tuple[Settings, TransformerConfig]:
    if not file.is_file():
        raise UsageError(f"{file.parent} has no {file.name}, so it is not a Hugging Face model.")
    settings = files.parse_json(file.read_bytes(), file)
    try:
        return settings, to_config(settings)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None


def read_side_files(folder: Path) -> tuple[tuple[str, bytes], ...]:
    """The name and content of each file in `folder` that travels with a model."""
    found = (p for pattern in files.SIDE_FILES for p in sorted(folder.glob(pattern)) if p.is_file())
    return tuple((path.relative_to(folder).as_posix(), path.read_bytes()) for path in found)
