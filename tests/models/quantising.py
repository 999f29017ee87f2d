"""Turn a plain checkpoint into a quantised one, and work out its values one by one."""

import itertools
import math

import ml_dtypes
import numpy as np

from tests.models.checkpoints import edit_settings, edit_tensors, tensors


def to_fp8(folder, block, scale_dtype=np.float32):
    """Give all matrices but routers and tables random codes and scales. Returns their values."""
    rng, changes, values = np.random.default_rng(2), {}, {}
    for name, tensor in tensors(folder).items():
        if tensor.ndim < 2 or name.endswith((".gate.weight", "embed_tokens.weight", "head.weight")):
            continue
        codes = rng.integers(127, size=tensor.shape) + 128 * rng.integers(2, size=tensor.shape)
        grid = (
            *tensor.shape[:-2],
            *(math.ceil(n / b) for n, b in zip(tensor.shape[-2:], block, strict=True)),
        )
        if scale_dtype == np.uint8:
            scales = rng.integers(115, 119, size=grid, dtype=np.uint8)
            factors = 2.0 ** (scales - 127.0)
        else:
            scales = rng.uniform(5e-4, 3e-3, size=grid).astype(scale_dtype)
            factors = scales.astype(np.float64)
        values[name] = np.empty(tensor.shape, np.float32)
        for *expert, i, j in np.ndindex(tensor.shape):
            factor = factors[*expert, i // block[0], j // block[1]]
            values[name][*expert, i, j] = _minifloat(int(codes[*expert, i, j]), 4, 3) * factor
        changes[name] = codes.astype(np.uint8).view(ml_dtypes.float8_e4m3fn)
        changes[f"{name}_scale_inv"] = scales
    edit_tensors(folder, changes)
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    edit_settings(folder, quantization_config=scheme | {"weight_block_size": block})
    return values


def to_mxfp4(folder):
    """Give gpt-oss's experts random codes and scales. Returns their values, as (in, out)."""
    rng, changes, values = np.random.default_rng(2), {}, {}
    for name, tensor in tensors(folder).items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            continue
        experts, inputs, outputs = tensor.shape
        blocks = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = rng.integers(121, 126, size=blocks.shape[:-1], dtype=np.uint8)
        values[name] = np.empty(tensor.shape, ml_dtypes.bfloat16)
        for e, i, o in itertools.product(*map(range, tensor.shape)):
            code = int(blocks[e, o, i // 32, i % 32 // 2]) >> 4 * (i % 2) & 15
            values[name][e, i, o] = _minifloat(code, 2, 1) * 2.0 ** (scales[e, o, i // 32] - 127.0)
        changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(folder, changes)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    edit_settings(folder, quantization_config=scheme)
    return values


def int4_scheme(group, **changes):
    """Return Kimi K2.5's `quantization_config`, with these changes to its `weights`."""
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    only = {"targets": ["Linear"], "weights": weights | {"group_size": group} | changes}
    kept = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    scheme = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return scheme | {
        "format": "pack-quantized",
        "config_groups": {"group_0": only},
        "ignore": ["lm_head", *kept],
    }


def to_int4(folder, group):
    """Give each expert's matrices random codes and scales. Returns their values."""
    rng, changes, values = np.random.default_rng(2), {}, {}
    for name, tensor in tensors(folder).items():
        if ".experts." not in name:
            continue
        outputs, inputs = tensor.shape
        words = rng.integers(-(2**31), 2**31, (outputs, math.ceil(inputs / 8)), np.int32)
        scales = rng.uniform(0.01, 0.1, (outputs, inputs // group)).astype(ml_dtypes.bfloat16)
        values[name] = np.empty(tensor.shape, np.float32)
        for o, i in np.ndindex(tensor.shape):
            code = int(words[o, i // 8]) >> 4 * (i % 8) & 15
            values[name][o, i] = (code - 8) * float(scales[o, i // group])
        changes |= {name: None, f"{name}_packed": words, f"{name}_scale": scales}
        changes[f"{name}_shape"] = np.array(tensor.shape, np.int32)
    edit_tensors(folder, changes)
    edit_settings(folder, quantization_config=int4_scheme(group))
    return values


def _minifloat(code, exponent_bits, mantissa_bits):
    rest, mantissa = divmod(code, 2**mantissa_bits)
    negative, exponent = divmod(rest, 2**exponent_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    size = (bool(exponent) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias)
    return -size if negative else size
