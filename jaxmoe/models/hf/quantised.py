"""Block FP8 and MXFP4 checkpoints, whose tensors can be read dequantised or packed."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt, UInt8, UInt32

from jaxmoe.errors import UsageError
from jaxmoe.layers.packed import TABLES, Format
from jaxmoe.models.hf.files import CONFIG, Packed, StoredTensor, StoredTensors
from jaxmoe.utils.dtypes import DTYPES

QUANTISATION = "quantization_config"

_DEQUANTISE = "Use an unquantised release, or dequantise it with transformers and save it again."
_REFETCH = "Fetch the model again."
_SCALE_INV, _BLOCKS, _SCALES = "_scale_inv", "_blocks", "_scales"
# A tensor with such a name belongs to a quantisation scheme, whatever its dtype.
_SCHEME_SUFFIXES = (_SCALE_INV, _BLOCKS, _SCALES, "weight_scale", ".qweight", ".absmax")
_EXPONENTS = ("U8", "F8_E8M0")  # a byte b stands for 2 ** (b - 127)

_E4M3 = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
_MX_BLOCK = 32  # values that share a scale, two to a byte
_MXFP4 = Format("e2m1", _MX_BLOCK, "e8m0")
_MX_MAX_SCALE = 252  # above it, E2M1's largest value overflows


def dequantised_notice(settings: Mapping[str, Any]) -> str | None:
    """Return a line saying that the export is not quantised, if this config.json was."""
    if not (config := _quantisation_config(settings)):
        return None
    return (
        f"The model came quantised ({config.get('quant_method')}). The export is not: its weights "
        f"are dequantised, and it has no {QUANTISATION}."
    )


def dequantiser(settings: Mapping[str, Any]) -> Callable[[StoredTensors], StoredTensors]:
    """Return a function that wraps a checkpoint's tensors to dequantise them when read."""
    config = _quantisation_config(settings)
    if not config:
        return lambda tensors: _check_unquantised(tensors, f"{CONFIG} has no {QUANTISATION}")
    method = config.get("quant_method")
    if method == "fp8":
        return functools.partial(_from_fp8, block=_block_size(config))
    if method == "mxfp4":
        return _from_mxfp4
    named = f"quant_method={method!r:.60}" if method else f"{QUANTISATION}={config!r:.100}"
    raise UsageError(f"{named} is not supported, only 'fp8' in blocks or 'mxfp4'. {_DEQUANTISE}")


def declared_format(settings: Mapping[str, Any]) -> Callable[[str, bool], Format | None]:
    """Return a function from a module's name, and whether it is an expert, to its likely format.

    A scheme that cannot be loaded counts as none.
    """
    try:
        config = _quantisation_config(settings)
        method = config.get("quant_method")
        if method == "mxfp4":
            held = _MXFP4
        elif method == "fp8":
            held = Format("e4m3", _block_size(config)[1], "fp32", per_byte=1)
        else:
            return lambda *_: None
    except UsageError:
        return lambda *_: None
    listed = (config.get(key) for key in ("modules_to_not_convert", "ignored_layers"))
    kept = [str(name) for names in listed if isinstance(names, list) for name in names]
    return lambda module, expert: (
        held if (expert or method != "mxfp4") and not _is_listed(module, kept) else None
    )


def _is_listed(module: str, patterns: list[str]) -> bool:
    """Match a module against names, parents' names, and regular expressions with a `*`."""
    return any(
        _matches(pattern, module) if "*" in pattern else f".{pattern}." in f".{module}."
        for pattern in patterns
    )


def _matches(pattern: str, module: str) -> bool:
    # Matching could take forever with any other pattern. It is taken to leave the module plain.
    if re.search(r"\)[*+{]", pattern) or sum(map(pattern.count, "*+?{(")) > 4:
        return True
    try:
        return re.match(pattern, module) is not None
    except re.error:
        return True


def _quantisation_config(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    config = settings.get(QUANTISATION)
    if config and not isinstance(config, dict):
        raise UsageError(f"{QUANTISATION} must be a JSON object, not {config!r:.60}.")
    return config or {}


def _check_unquantised(tensors: StoredTensors, reason: str) -> StoredTensors:
    for name, tensor in tensors.items():
        if tensor.dtype not in DTYPES or name.endswith(_SCHEME_SUFFIXES):
            raise UsageError(
                f"{name} in {tensor.file} ({tensor.dtype}) is not a plain fp32, bf16 or fp16 "
                f"weight, and {reason}. Quantised weights must be block FP8 or MXFP4. "
                f"{_DEQUANTISE}"
            )
    return tensors


def _take_scales(
    tensors: StoredTensors,
    name: str,
    weight: StoredTensor,
    shape: tuple[int, ...],
    dtypes: tuple[str, ...],
) -> StoredTensor:
    """Pop a weight's scales from `tensors`, and check their shape and dtype."""
    if (scales := tensors.pop(name, None)) is None:
        raise UsageError(
            f"{weight.name} in {weight.file} is quantised, but its scales, {name}, are missing. "
            f"{_REFETCH}"
        )
    if scales.shape != shape or scales.dtype not in dtypes:
        raise UsageError(
            f"{name} in {scales.file} is {list(scales.shape)} in {scales.dtype}, but "
            f"{weight.name}, which is {list(weight.shape)}, needs scales of {list(shape)} in "
            f"{' or '.join(dtypes)}. Check that {CONFIG} and the weights come from one model."
        )
    return scales


def _damaged(scales: StoredTensor, value: object) -> UsageError:
    return UsageError(f"{scales.name} in {scales.file} is damaged: a scale is {value}. {_REFETCH}")


# Block FP8 (arXiv:2412.19437): E4M3 values, and one factor for each block of a matrix.


def _block_size(config: Mapping[str, Any]) -> tuple[int, int]:
    for key, only in (("activation_scheme", "dynamic"), ("expert_dtype", "fp8")):
        if config.get(key, only) != only:
            raise UsageError(
                f"fp8 with {key}={config[key]!r:.60} is not supported, only {only!r}. {_DEQUANTISE}"
            )
    match size := config.get("weight_block_size", [128, 128]):
        case [int(rows), int(columns)] if 0 < rows < 2**31 and 0 < columns < 2**31:
            return rows, columns
    raise UsageError(
        f"fp8 with weight_block_size={size!r:.60} is not supported, only in blocks such as "
        f"[128, 128]. {_DEQUANTISE}"
    )


def _from_fp8(stored: StoredTensors, block: tuple[int, int]) -> StoredTensors:
    tensors = dict(stored)
    for name, weight in stored.items():
        if weight.dtype == "F8_E4M3" and len(weight.shape) >= 2:
            *experts, rows, columns = weight.shape
            grid = (*experts, -(-rows // block[0]), -(-columns // block[1]))
            scales = _take_scales(tensors, name + _SCALE_INV, weight, grid, (*DTYPES, *_EXPONENTS))
            read = functools.partial(_read_fp8, weight, scales, block)
            kind = "e8m0" if scales.dtype in _EXPONENTS else scales.dtype
            held = Format("e4m3", block[1], kind, per_byte=1)
            packed = Packed(held, -1, functools.partial(_packed_fp8, weight, scales, block))
            tensors[name] = dataclasses.replace(weight, dtype="fp32", read=read, packed=packed)
    return _check_unquantised(tensors, "is not part of an FP8 matrix in E4M3")


def _read_fp8(
    weight: StoredTensor, scales: StoredTensor, block: tuple[int, int], expert: int | None = None
) -> Float[np.ndarray, "*experts rows columns"]:
    by_row = _fp8_factors(weight, scales, block, expert).astype(np.float32)
    values = _E4M3[weight.read(expert)]
    for i in range(by_row.shape[-1]):
        values[..., i * block[1] : (i + 1) * block[1]] *= by_row[..., i, None]
    return values


def _packed_fp8(
    weight: StoredTensor, scales: StoredTensor, block: tuple[int, int], expert: int | None
) -> tuple[UInt8[np.ndarray, "*experts rows columns"], UInt[np.ndarray, "*experts rows blocks"]]:
    by_row = _fp8_factors(weight, scales, block, expert)
    return weight.read(expert), by_row.view(f"u{by_row.itemsize}")


def _fp8_factors(
    weight: StoredTensor, scales: StoredTensor, block: tuple[int, int], expert: int | None
) -> np.ndarray:
    """Read and check the factors, and repeat them for each of the matrix's rows."""
    factors = scales.read(expert)
    if scales.dtype in _EXPONENTS:
        factors = factors.view(jnp.float8_e8m0fnu)
    wide = factors.astype(np.float32)
    if (wrong := wide[~np.isfinite(wide) | (wide < 0)]).size:
        raise _damaged(scales, wrong[0])
    # Blocks have the config's size, and those on the last row and column are cut short.
    return np.take(factors, np.arange(weight.shape[-2]) // block[0], axis=-2)


# MXFP4 (arXiv:2310.10537): E2M1 values, and a power of two for each 32 of an output's inputs.


def _from_mxfp4(stored: StoredTensors) -> StoredTensors:
    tensors = dict(stored)
    for name, blocks in stored.items():
        if not name.endswith(_BLOCKS):
            continue
        if blocks.dtype != "U8" or blocks.shape[3:] != (_MX_BLOCK // 2,):
            raise UsageError(
                f"{name} in {blocks.file} is {list(blocks.shape)} in {blocks.dtype}, but MXFP4 "
                f"is [experts, outputs, inputs / 32, 16] in U8. {_DEQUANTISE}"
            )
        if (plain := name.removesuffix(_BLOCKS)) in stored:
            raise UsageError(f"{blocks.file.parent} has both {plain} and {name}. Remove one.")
        experts, outputs, groups, _ = tensors.pop(name).shape
        scales = _take_scales(tensors, plain + _SCALES, blocks, blocks.shape[:3], _EXPONENTS)
        shape = (experts, groups * _MX_BLOCK, outputs)
        read = functools.partial(_read_mxfp4, blocks, scales)
        packed = Packed(_MXFP4, -2, functools.partial(_packed_mxfp4, blocks, scales))
        tensors[plain] = StoredTensor(blocks.file, plain, shape, "bf16", read, packed)
    return _check_unquantised(tensors, "is not part of an MXFP4 matrix")


def _read_mxfp4(
    blocks: StoredTensor, scales: StoredTensor, expert: int | None = None
) -> Float[np.ndarray, "*experts inputs outputs"]:
    exponents = _read_exponents(scales, expert)
    pairs = _mxfp4_pairs()[exponents[..., None].astype(np.uint16) << 8 | blocks.read(expert)]
    values = pairs.view(jnp.bfloat16).reshape(*exponents.shape[:-1], -1)
    return values.swapaxes(-1, -2)  # packed experts are (out, in), but plain ones (in, out)


def _packed_mxfp4(
    blocks: StoredTensor, scales: StoredTensor, expert: int | None
) -> tuple[UInt8[np.ndarray, "*experts rows outputs"], UInt8[np.ndarray, "*experts n outputs"]]:
    exponents = _read_exponents(scales, expert)
    codes = blocks.read(expert).reshape(*exponents.shape[:-1], -1)
    return codes.swapaxes(-1, -2), exponents.swapaxes(-1, -2)


def _read_exponents(scales: StoredTensor, expert: int | None) -> UInt8[np.ndarray, "*shape"]:
    exponents = scales.read(expert)
    if (largest := int(exponents.max(initial=0))) > _MX_MAX_SCALE:
        raise _damaged(scales, "nan" if largest == 255 else f"2 ** {largest - 127}")
    return exponents


@functools.cache
def _mxfp4_pairs() -> UInt32[np.ndarray, " scale_and_byte"]:
    """Tabulate each byte's two values at every scale, low nibble first. They are exact in bf16."""
    byte = np.arange(256)
    pairs = TABLES["e2m1"][np.stack([byte & 15, byte >> 4], axis=-1)]
    scaled = np.multiply.outer(2.0 ** (np.arange(_MX_MAX_SCALE + 1) - 127), pairs)
    return scaled.astype(jnp.bfloat16).view(np.uint32).ravel()
