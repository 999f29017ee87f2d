"""Block FP8, MXFP4 and int4 checkpoints, whose tensors can be read dequantised or packed."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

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


class Scheme(NamedTuple):
    """A `format`, for the modules in `targets` (all if None) that are not `kept` plain."""

    format: Format
    targets: list[str] | None
    kept: list[str]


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
    if method == "compressed-tensors":
        return functools.partial(_from_int4, group=_group_size(config))
    named = f"quant_method={method!r:.60}" if method else f"{QUANTISATION}={config!r:.100}"
    raise UsageError(
        f"{named} is not supported, only 'fp8' in blocks, 'mxfp4', or 'compressed-tensors' in "
        f"int4. {_DEQUANTISE}"
    )


def declared_scheme(settings: Mapping[str, Any]) -> Scheme | None:
    """Return the scheme that config.json declares. One that cannot be loaded counts as none."""

    def listed(table: Mapping[str, Any], *keys: str) -> list[str]:
        return [
            str(name) for key in keys if isinstance(table.get(key), list) for name in table[key]
        ]

    with suppress(UsageError):
        config = _quantisation_config(settings)
        kept = listed(config, "modules_to_not_convert", "ignored_layers", "ignore")
        match config.get("quant_method"):
            case "fp8":
                return Scheme(Format("e4m3", _block_size(config)[1], "fp32", 1), None, kept)
            case "mxfp4":
                return Scheme(_MXFP4, ["experts"], kept)
            case "compressed-tensors":
                held = Format("int4", _group_size(config), stated_dtype(settings) or "fp32")
                names = [n for g in config["config_groups"].values() for n in listed(g, "targets")]
                return Scheme(held, None if "Linear" in names else names, kept)
    return None


def stated_dtype(settings: Mapping[str, Any]) -> str | None:
    """Return the dtype that config.json says the model computes in, if it is one of ours."""
    stated = settings.get("dtype") or settings.get("torch_dtype")
    return next((name for name, dtype in DTYPES.items() if dtype.name == stated), None)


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
                f"weight, and {reason}. Quantised weights must be block FP8, MXFP4 or int4. "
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


# compressed-tensors' int4: eight values to an int32, lowest bits first and offset by 8, and a scale
# for each group of an output's inputs.


def _group_size(config: Mapping[str, Any]) -> int:
    """Return the size of int4's groups, and refuse every other scheme of compressed-tensors."""

    def check(table: Any, **allowed: tuple[Any, ...]) -> None:
        for key, values in allowed.items():
            if (value := table.get(key) if isinstance(table, dict) else None) not in values:
                raise UsageError(
                    f"compressed-tensors with {key}={value!r:.60} is not supported, only "
                    f"{values[0]!r}. {_DEQUANTISE}"
                )

    unset: tuple[Any, ...] = (None, {})
    check(config, format=("pack-quantized",), kv_cache_scheme=unset, transform_config=unset)
    check(config.get("sparsity_config"), format=("dense", None))
    groups, sizes = config.get("config_groups"), []
    for group in groups.values() if isinstance(groups, dict) else ():
        check(group, input_activations=unset, output_activations=unset)
        check(group, format=("pack-quantized", None))
        weights = group.get("weights") if isinstance(group, dict) else None
        check(weights, num_bits=(4,), type=("int", None), symmetric=(True, None))
        check(weights, strategy=("group", None), actorder=(None, False, "weight", "static"))
        sizes.append(weights and weights.get("group_size"))
    match sizes:
        case [int(size), *others] if 0 < size < 2**31 and size % 2 == 0:
            if all(other == size for other in others):
                return size
    raise UsageError(
        f"compressed-tensors with group_size={sizes!r:.60} is not supported, only one even size. "
        f"{_DEQUANTISE}"
    )


def _from_int4(stored: StoredTensors, group: int) -> StoredTensors:
    tensors = dict(stored)
    for name, words in stored.items():
        if not name.endswith(".weight_packed") or words.dtype != "I32" or len(words.shape) < 2:
            continue
        if (plain := name.removesuffix("_packed")) in stored:
            raise UsageError(f"{words.file.parent} has both {plain} and {name}. Remove one.")
        *outputs, count = tensors.pop(name).shape
        tensors.pop(f"{plain}_shape", None)  # the config's shapes are checked instead
        # Groups divide the inputs, but the last int32 may be padded.
        found = stored.get(f"{plain}_scale")
        groups = found.shape[-1] if found and found.shape else 0
        groups = groups if -(-groups * group // 8) == count else -(-8 * count // group)
        scales = _take_scales(tensors, f"{plain}_scale", words, (*outputs, groups), (*DTYPES,))
        read = functools.partial(_read_int4, words, scales, group)
        held = Format("int4", group, scales.dtype)
        packed = Packed(held, -1, functools.partial(_packed_int4, words, scales, group))
        shape = (*outputs, min(groups * group, 8 * count))
        tensors[plain] = StoredTensor(words.file, plain, shape, "fp32", read, packed)
    return _check_unquantised(tensors, "is not part of a symmetric int4 matrix")


def _packed_int4(
    words: StoredTensor, scales: StoredTensor, group: int, expert: int | None
) -> tuple[UInt8[np.ndarray, "*outputs bytes"], UInt[np.ndarray, "*outputs groups"]]:
    factors = scales.read(expert)
    if (wrong := factors[~np.isfinite(factors)]).size:
        raise _damaged(scales, wrong[0])
    codes = words.read(expert).view(np.uint8)[..., : factors.shape[-1] * group // 2]
    return codes, factors.view(f"u{factors.itemsize}")


def _read_int4(
    words: StoredTensor, scales: StoredTensor, group: int, expert: int | None = None
) -> Float[np.ndarray, "*outputs inputs"]:
    codes, bits = _packed_int4(words, scales, group, expert)
    values = TABLES["int4"][np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)]
    factors = bits.view(DTYPES[scales.dtype]).astype(np.float32)
    return values * np.repeat(factors, group, axis=-1)[..., : values.shape[-1]]
