"""Dequantise a checkpoint in PyTorch, for transformers to load.

transformers infers an FP8 block's size from the number of scales. So where blocks do not divide a
matrix, as in DeepSeek-V3, it rejects the checkpoint or scales the wrong values.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

_INT4_TENSORS = ("weight_packed", "weight_scale", "weight_shape")


@contextlib.contextmanager
def plain_folder(folder: Path) -> Iterator[Path]:
    """Yield `folder`, or a temporary dequantised copy if the model is quantised."""
    settings = json.loads((folder / "config.json").read_bytes())
    tables = (settings.get("text_config") or {}, settings)
    schemes = [scheme for table in tables if (scheme := table.pop("quantization_config", None))]
    if not schemes:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="dequantised-") as name:
        tensors = _dequantise(_read(folder), schemes[-1])
        save_file(tensors, Path(name, "model.safetensors"), {"format": "pt"})
        Path(name, "config.json").write_text(json.dumps(settings), encoding="utf-8")
        yield Path(name)


def _read(folder: Path) -> dict[str, torch.Tensor]:
    files = {"model.safetensors"}
    if not (folder / "model.safetensors").is_file():
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        files = set(index["weight_map"].values())
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def _dequantise(
    tensors: dict[str, torch.Tensor], scheme: dict[str, Any]
) -> dict[str, torch.Tensor]:
    block = scheme.get("weight_block_size", (128, 128))
    for name in list(tensors):
        if name.endswith("_blocks"):
            plain = name.removesuffix("_blocks")
            scales = tensors.pop(f"{plain}_scales").view(torch.uint8)
            tensors[plain] = convert_moe_packed_tensors(tensors.pop(name), scales)
        elif name.endswith("_scale_inv"):
            plain, scales = name.removesuffix("_scale_inv"), tensors.pop(name)
            if scales.dtype == torch.uint8:
                scales = scales.view(torch.float8_e8m0fnu)
            rows, columns = tensors[plain].shape[-2:]
            spread = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            tensors[plain] = tensors[plain].float() * spread[..., :rows, :columns]
        elif name.endswith(".weight_packed"):
            module = name.removesuffix("weight_packed")
            state = {key: tensors.pop(module + key) for key in _INT4_TENSORS}
            tensors[f"{module}weight"] = _from_int4(state, scheme)
    return tensors


def _from_int4(state: dict[str, torch.Tensor], scheme: dict[str, Any]) -> torch.Tensor:
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    group, *_ = scheme["config_groups"].values()
    state["weight_scale"] = state["weight_scale"].float()  # the products take its dtype
    return PackedQuantizationCompressor.decompress(state, QuantizationScheme(**group))["weight"]
