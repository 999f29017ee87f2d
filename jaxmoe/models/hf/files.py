"""Reading and writing a checkpoint's JSON and safetensors files."""

import functools
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from jaxmoe.errors import UsageError
from jaxmoe.layers.packed import Format
from jaxmoe.utils.dtypes import DTYPES
from jaxmoe.utils.files import refuse_url

PathOrName = str | os.PathLike[str]

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 2 * 10**9
# Size limits for all but the weights. JSON settings take far more memory once they are parsed.
MAX_FILE_BYTES, MAX_SETTINGS_BYTES = 256 << 20, 16 << 20
MAX_JSON_DEPTH = 64
_SAFETENSORS_DTYPES = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}
# The other dtypes that we read take one byte.
_ELEMENTS: dict[str, np.dtype] = {**DTYPES, "I32": np.dtype("<i4"), "I64": np.dtype("<i8")}
_FP8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu}


class TensorReader(Protocol):
    """A function that reads a tensor, or one expert's slice of its leading axis."""

    def __call__(self, expert: int | None = None) -> np.ndarray: ...


class Packed(NamedTuple):
    """The stored form of a quantised tensor.

    Attributes:
        format: The format in which it can be held with no loss.
        inputs: The axis, -1 or -2, along which values share a byte or a scale.
        read: Reads the codes and the scales' bits, whole or one expert's, on the tensor's own axes.
    """

    format: Format
    inputs: int
    read: Callable[[int | None], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk. A dtype outside `DTYPES` keeps its safetensors name."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    read: TensorReader = field(repr=False, compare=False)
    packed: Packed | None = field(default=None, repr=False, compare=False)


StoredTensors = dict[str, StoredTensor]


def check_writable(folder: Path) -> None:
    """Raise if `folder` cannot be created or written to. Call this before any long work."""
    refuse_url(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        cause = "is read-only" if nearest.is_dir() else "is not a folder"
        raise UsageError(f"Cannot write to {folder}: {nearest} {cause}. Choose another folder.")


def read_file(file: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Read a file of at most `limit` bytes."""
    _check_size(file, file.stat().st_size, limit)
    return file.read_bytes()


def _check_size(name: object, size: int, limit: int) -> None:
    """Refuse a file that is far larger than any real one of its kind."""
    if size > limit:
        raise UsageError(
            f"{name} is too large: the limit is {limit >> 20} MiB. Check that it is the right file."
        )


def read_json(file: Path, limit: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    """Read a file that holds a JSON object."""
    return parse_json(read_file(file, limit), file, limit)


def parse_json(data: bytes, name: object, limit: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    """Parse a JSON object of limited size and depth. `name` is the file's name in errors."""
    _check_size(name, len(data), limit)
    too_deep = f"{name} is nested too deeply: the limit is {MAX_JSON_DEPTH} levels. Fetch it again."
    try:
        value = json.loads(data)
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON ({error}). Fetch it again.") from None
    except RecursionError:
        raise UsageError(too_deep) from None
    if not isinstance(value, dict):
        raise UsageError(f"{name} must hold a JSON object, not a {type(value).__name__}.")
    # Deep JSON that still parses would overflow the stack later, when it is compared or written.
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for nodes in children for child in nodes if isinstance(child, dict | list)]
    if level:
        raise UsageError(too_deep)
    return value


def dump_json(value: object) -> bytes:
    """Serialise `value`, which may contain NumPy scalars, as the bytes of a JSON file."""
    return (json.dumps(value, indent=2, sort_keys=True, default=np.generic.item) + "\n").encode()


def list_tensors(folder: Path) -> StoredTensors:
    """List a checkpoint's tensors by name, reading only the files' headers."""
    names = weight_files(folder, folder)
    if (folder / WEIGHTS).is_file() and (folder / INDEX).is_file():
        message = f"{folder} has both {WEIGHTS} and {INDEX}. Like transformers, we read the first."
        warnings.warn(message, stacklevel=2)
    tensors: StoredTensors = {}
    for file in (folder / name for name in names):
        if not os.path.isfile(file):
            raise UsageError(f"{file} is missing, though {INDEX} lists it. Fetch it again.")
        for stored in _read_header(file):
            if (first := tensors.setdefault(stored.name, stored)) is not stored:
                raise UsageError(f"{stored.name} is in both {first.file} and {file}.")
    return tensors


def read_stored(tensor: StoredTensor) -> np.ndarray:
    """Read one of `list_tensors` in the dtype under which `write_tensors` stores it unchanged."""
    values = tensor.read()
    return values.view(_FP8.get(tensor.dtype, values.dtype))


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Write one safetensors file, or shards and their index, holding one shard at a time."""
    from safetensors.numpy import save_file

    shard: dict[str, np.ndarray] = {}
    places: dict[str, int] = {}
    count = size = total = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            save_file(shard, folder / str(count), {"format": "pt"})
            shard, size, count = {}, 0, count + 1
        shard[name], places[name] = tensor, count
        size, total = size + tensor.nbytes, total + tensor.nbytes
    save_file(shard, folder / str(count), {"format": "pt"})
    names = [f"model-{i + 1:05}-of-{count + 1:05}.safetensors" for i in range(count + 1)]
    for i, name in enumerate(names):
        (folder / str(i)).rename(folder / (name if count else WEIGHTS))
    if count:
        weight_map = {tensor: names[i] for tensor, i in places.items()}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_bytes(dump_json(index))


def weight_files(folder: Path, source: PathOrName) -> list[str]:
    """List the names of the weight files. `source` is the model's name in errors."""
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    if not (folder / INDEX).is_file():
        pickles = sorted(p.name for p in folder.iterdir() if p.suffix in (".bin", ".pt", ".pth"))
        only = f", only {pickles[0]}" if pickles else ""
        raise UsageError(
            f"{source} has no {WEIGHTS} or {INDEX}{only}. Pickled weights such as "
            "pytorch_model.bin are never read, because loading them can run code: "
            "convert them to safetensors with transformers' save_pretrained."
        )
    places = read_json(folder / INDEX, MAX_FILE_BYTES).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise UsageError(f"{folder / INDEX} has no weight_map.")
    for name in places.values():
        if not isinstance(name, str) or len(name) > 255 or Path(name).name != name:
            raise UsageError(f"{folder / INDEX} lists {name!r:.80}, which is not a file beside it.")
    return sorted(set(places.values()))


def _read_header(file: Path) -> list[StoredTensor]:
    from safetensors import SafetensorError, safe_open

    try:
        # The library bounds a header's size and depth, and checks it against the file's length.
        with safe_open(file, "numpy") as checked, file.open("rb") as stream:
            names, length = checked.keys(), int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
    except (SafetensorError, OSError) as error:
        raise _damaged(file, error) from None
    tensors, size = [], file.stat().st_size
    for name in names:
        entry = header[name]
        shape, dtype = (
            tuple(entry["shape"]),
            _SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"]),
        )
        offset, element = (
            8 + length + entry["data_offsets"][0],
            _ELEMENTS.get(dtype, np.dtype("u1")),
        )
        read = functools.partial(_read_tensor, file, size, offset, shape, element)
        tensors.append(StoredTensor(file, name, shape, dtype, read))
    return tensors


def _read_tensor(
    file: Path,
    size: int,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype,
    expert: int | None = None,
    rows: range | None = None,
) -> np.ndarray:
    """Read a tensor directly, since safetensors maps the whole file and gives NumPy no FP8."""
    # Some tensors are not read until export, and the file may have been replaced by then.
    if file.is_file() and file.stat().st_size != size:
        raise UsageError(f"{file} has changed since the model was loaded from it. Put it back.")
    if expert is not None:
        shape = shape[1:]
        offset += expert * math.prod(shape) * dtype.itemsize
    if rows is not None:
        shape = (len(rows), *shape[1:])
        offset += rows.start * math.prod(shape[1:]) * dtype.itemsize
    try:
        data = np.fromfile(file, np.uint8, math.prod(shape) * dtype.itemsize, offset=offset)
        return data.view(dtype).reshape(shape)
    except (OSError, ValueError) as error:
        raise _damaged(file, error) from None


def _damaged(file: Path, error: Exception) -> UsageError:
    return UsageError(f"{file} is cut off or damaged ({error}). Fetch it again.")
