"""Write a checkpoint of a released model's size and format, with random weights and a tokenizer.

python -m benchmarks.random_model qwen3-30b-a3b FOLDER [num_hidden_layers=4 ...]
"""

import functools
import json
import math
import multiprocessing
import os
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import ml_dtypes
import numpy as np
import typer
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer

MODELS = Path(__file__).with_name("models")
_POOL = 1_000_003  # a prime, so that a tensor's rows begin at different places in it
_END, _START = "<|im_end|>", "<|im_start|>"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MOST_WRITERS = 8  # each holds a layer twice

Shapes = dict[str, tuple[int, ...]]


def write_model(name: str, folder: Path, changes: dict[str, Any]) -> None:
    """Write one of `MODELS`, with `changes` to its config, as one file for each layer."""
    # Imported here, so that the processes which write need no JAX.
    from jaxmoe.models.hf.destination import check_destination
    from jaxmoe.models.hf.files import CONFIG, INDEX, dump_json
    from jaxmoe.models.hf.naming import model_links
    from jaxmoe.models.hf.settings import to_config
    from jaxmoe.models.weights import abstract_model, weight_shapes

    check_destination(folder).mkdir(parents=True, exist_ok=True)
    settings = json.loads((MODELS / f"{name}.json").read_text()) | changes
    settings["eos_token_id"] = _write_tokenizer(folder, settings["vocab_size"])
    mxfp4 = "quantization_config" in settings
    config, files = to_config(settings), dict[Path, Shapes]()
    shapes = weight_shapes(abstract_model(config))
    for link in model_links(shapes, config, settings["model_type"], mxfp4, mxfp4):
        part = link.key.name.replace("/", "-") if link.key.layer is None else link.key.layer
        files.setdefault(folder / f"layer-{part}.safetensors", {})[link.tensor] = link.shape
    write = functools.partial(_write_tensors, mxfp4=mxfp4)
    writers = min(os.cpu_count() or 1, _MOST_WRITERS)
    with ProcessPoolExecutor(writers, multiprocessing.get_context("spawn")) as pool:
        written = zip(files, pool.map(write, files, files.values()), strict=True)
        places = {tensor: file.name for file, tensors in written for tensor in tensors}
    (folder / INDEX).write_bytes(dump_json({"metadata": {}, "weight_map": places}))
    (folder / CONFIG).write_bytes(dump_json(settings))


def _write_tensors(file: Path, shapes: Shapes, mxfp4: bool) -> list[str]:
    """Write random tensors and return their names. `mxfp4` packs those with three axes."""
    rng = np.random.default_rng(zlib.crc32(file.name.encode()))
    normal = rng.standard_normal(_POOL, np.float32)
    # Embeddings outweigh what the layers add, so a token's experts depend on the token.
    embeddings, weights = (x.astype(ml_dtypes.bfloat16) for x in (normal, normal / 100))
    codes, scales = (rng.integers(*ends, _POOL, np.uint8) for ends in ((0, 256), (117, 120)))

    def tiled(pool: np.ndarray, *shape: int) -> np.ndarray:
        """Repeat a pool, which is much faster than drawing billions of numbers."""
        return np.resize(np.roll(pool, rng.integers(_POOL)), math.prod(shape)).reshape(shape)

    tensors = {}
    for name, shape in shapes.items():
        if mxfp4 and len(shape) == 3:
            grid = shape[0], shape[2], shape[1] // 32
            tensors[f"{name}_blocks"] = tiled(codes, *grid, 16)
            tensors[f"{name}_scales"] = tiled(scales, *grid)
        elif "norm" in name or name.endswith(("scale", "scalar")):
            tensors[name] = np.ones(shape, ml_dtypes.bfloat16)
        else:
            tensors[name] = tiled(embeddings if "embed" in name else weights, *shape)
    save_file(tensors, file)
    return list(tensors)


def _write_tokenizer(folder: Path, vocab_size: int) -> int:
    """Train a tokenizer on Python's documentation, and return its end token."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        topics.values(), vocab_size, special_tokens=[_END, _START], show_progress=False
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": _END, "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer.token_to_id(_END)


def main(
    name: Annotated[str, typer.Argument(help=", ".join(path.stem for path in MODELS.iterdir()))],
    folder: Path,
    changes: Annotated[list[str] | None, typer.Argument(help="KEY=JSON, for config.json.")] = None,
) -> None:
    """Write the checkpoint."""
    pairs = (change.split("=", 1) for change in changes or ())
    write_model(name, folder, {key: json.loads(value) for key, value in pairs})


if __name__ == "__main__":
    typer.run(main)
