"""The files that travel with a model's weights: all that is not code, data or other weights."""

import os
import warnings
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from jaxmoe.errors import UsageError, some
from jaxmoe.models.hf.files import CONFIG, MAX_FILE_BYTES, read_file
from jaxmoe.models.hf.hub import Location

GENERATION, STORAGE = "generation_config.json", "storage.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
SETTINGS = (GENERATION, TOKENIZER_CONFIG, SPECIAL_TOKENS)
# Other spellings of what tokenizer.json holds.
VOCABULARIES = (
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "tokenizer.model*",
    "tiktoken.model",
    "*.tiktoken",
)
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
MAX_EXTRAS = 1000

_USED = (CONFIG, *SETTINGS, TOKENIZER, *TEMPLATES)
_NEEDED = (*_USED, *VOCABULARIES)
# The hub is asked by name, so that no second copy of the weights is fetched.
_HUB_EXTRAS = [".gitattributes", "LICEN[CS]E*", "Licen[cs]e*", "COPYING*", "NOTICE*", "Notice*"]
_HUB_EXTRAS += ["*POLICY*", "*.md", "*.txt", "*.json", "*.yaml", "*.jinja", "*.pdf", "*.cff"]
_HUB_EXTRAS += ["*.png", "*.jpg", "*.jpeg", "*.svg", "*.webp", "*.gif"]

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5"}
_WEIGHTS |= {".msgpack", ".npz", ".ot", ".tflite", ".keras", ".nemo", ".pb", ".distcp"}
_CODE = {".py", ".pyc", ".pyi", ".pyd", ".ipynb", ".pkl", ".pickle", ".joblib", ".dill", ".sh"}
_CODE |= {".bat", ".ps1", ".js", ".html", ".c", ".cc", ".cpp", ".cu", ".h", ".so", ".dll", ".exe"}
_DATA = {".jsonl", ".npy", ".parquet", ".arrow", ".csv", ".tsv", ".gz", ".zst", ".zip", ".tar"}
# These describe weights that an export does not have, and loaders would act on them.
_STALE = ("*.index.json", "adapter_config.json", "params.json", "*quant*config.json", "*.chk")


def fetch_side_files(location: Location) -> None:
    """Download a hub model's side files. Those that only an export needs may be out of reach."""
    location.fetch(_USED)
    try:
        location.fetch([*VOCABULARIES, *_HUB_EXTRAS])
    except UsageError as error:  # as when working offline from a cache that transformers filled
        message = f"An export may lack the model's card, licence and vocabulary files. {error}"
        warnings.warn(message, stacklevel=2)


def read_side_files(folder: Path) -> tuple[tuple[str, bytes], ...]:
    """The name and content of each file in `folder` that travels with a model."""
    needed = (path for pattern in _NEEDED for path in folder.glob(pattern))
    found = {path: read_file(path) for path in needed if path.is_file()}
    room = MAX_FILE_BYTES
    left_out: list[str] = []
    for count, path in enumerate(path for path in _extras(folder) if path not in found):
        if count == MAX_EXTRAS:
            left_out.insert(0, f"all after the first {MAX_EXTRAS:,}")
            break
        fits = path.stat().st_size <= room
        if path.suffix.lower() in _DATA or not (fits and os.access(path, os.R_OK)):
            left_out.append(path.name)
        else:
            found[path] = read_file(path)
            room -= len(found[path])
    if left_out:
        warnings.warn(
            f"Files of {folder} that an export will not have, as they are data, unreadable or "
            f"past {MAX_FILE_BYTES >> 20} MiB in all: {some(left_out)}.",
            stacklevel=2,
        )
    return tuple(sorted((p.relative_to(folder).as_posix(), data) for p, data in found.items()))


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write small files below `folder`."""
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a file's name fits one of these shell patterns."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _extras(folder: Path) -> Iterator[Path]:
    """The folder's own files first, then those of subfolders that hold no other model or run."""
    for root, folders, names in os.walk(folder):
        paths = [Path(root, name) for name in sorted(names)]
        foreign = (p.suffix.lower() in _WEIGHTS or p.name in (CONFIG, "run.json") for p in paths)
        if Path(root) != folder and any(foreign):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in paths:
            hidden = path.name.startswith(".") and path.name != ".gitattributes"
            unwanted = path.suffix.lower() in _WEIGHTS | _CODE or matches(path.name, _STALE)
            if not (hidden or unwanted or path.name == STORAGE) and path.is_file():
                yield path
