"""Write tiny quantised checkpoints, and run PEFT's LoRA on their widened values."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import torch as safetensors

from parity.reference import pretrained
from parity.reference.launch import Rank
from parity.reference.lora import adapter_gradients, files_of, random_model
from parity.reference.quantised import plain_folder

Tensors = dict[str, torch.Tensor]

# An expert's matrix has several blocks of each format. NF4's blocks of 64 straddle rows of 96.
_SIZES = {"hidden_size": 64, "intermediate_size": 96}
_QWEN_SIZES = _SIZES | {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 64}
_FP8_BLOCK = (24, 40)  # which divides no matrix
_GROUP = 32
_INT4 = {
    "targets": ["Linear"],
    "weights": {
        "num_bits": 4,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": _GROUP,
    },
}
_SCHEMES = {
    "mxfp4": {"quant_method": "mxfp4"},
    "fp8": {"quant_method": "fp8", "weight_block_size": _FP8_BLOCK},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": _INT4},
        "ignore": ["lm_head", "re:.*gate$"],
    },
}


def gradients(rank: Rank, batch: dict[str, np.ndarray], packing: str) -> dict[str, Any]:
    """Return a quantised base's files, and the adapters' gradients on its widened values.

    For "nf4" the files are in bf16, and each side quantises the experts by itself.
    """
    torch.manual_seed(0)
    family, sizes = ("gpt_oss", _SIZES) if packing == "mxfp4" else ("qwen2_moe", _QWEN_SIZES)
    model = random_model(family, **sizes)
    files = files_of(model.bfloat16())
    if packing != "nf4":
        files |= _quantise(files, packing)
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        with plain_folder(Path(folder)) as plain:
            base = pretrained.load(plain)
    if packing == "nf4":
        _round_experts_to_nf4(base)
    return {"base": files} | adapter_gradients(rank, base, batch)


def _quantise(files: dict[str, bytes], packing: str) -> dict[str, bytes]:
    """Quantise gpt-oss's experts, or every projection of another model."""
    encode = {"mxfp4": _mxfp4, "fp8": _fp8, "int4": _int4}[packing]
    tensors = safetensors.load(files["model.safetensors"])
    for name in sorted(tensors):
        if name.endswith("_proj" if packing == "mxfp4" else "_proj.weight"):
            tensors |= {name + suffix: x for suffix, x in encode(tensors.pop(name)).items()}
    settings = json.loads(files["config.json"]) | {"quantization_config": _SCHEMES[packing]}
    return {
        "model.safetensors": safetensors.save(tensors, {"format": "pt"}),
        "config.json": json.dumps(settings).encode(),
    }


def _mxfp4(weight: torch.Tensor) -> Tensors:
    """Draw random codes and exponents, for values of about the weight's size."""
    experts, inputs, outputs = weight.shape
    shape = experts, outputs, inputs // _GROUP
    return {
        "_blocks": torch.randint(256, (*shape, _GROUP // 2), dtype=torch.uint8),
        "_scales": torch.randint(120, 124, shape, dtype=torch.uint8),
    }


def _fp8(weight: torch.Tensor) -> Tensors:
    grid = [-(-size // block) for size, block in zip(weight.shape, _FP8_BLOCK, strict=True)]
    return {
        "": (256 * weight).to(torch.float8_e4m3fn),
        "_scale_inv": (0.5 + torch.rand(grid)) / 256,
    }


def _int4(weight: torch.Tensor) -> Tensors:
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scale = weight.unflatten(-1, (-1, _GROUP)).abs().amax(-1) / 7.5
    state = {"weight": weight, "weight_scale": scale}
    packed = PackedQuantizationCompressor.compress(state, QuantizationScheme(**_INT4))
    return {name.removeprefix("weight"): x for name, x in packed.items()}


def _round_experts_to_nf4(model: Any) -> None:
    """Quantise and widen each of an expert's three matrices, as in a `Linear4bit` of its own."""
    from bitsandbytes import functional

    for layer in model.model.layers:
        experts = layer.mlp.experts
        for stack in (*experts.gate_up_proj.data.chunk(2, dim=1), experts.down_proj.data):
            for matrix in stack:
                with torch.compiler.set_stance("force_eager"):
                    packed = functional.quantize_4bit(matrix, blocksize=64, quant_type="nf4")
                    matrix.copy_(functional.dequantize_4bit(*packed))
