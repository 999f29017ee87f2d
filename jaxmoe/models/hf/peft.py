"""Export of LoRA adapters in PEFT's format, which vLLM and SGLang also load.

Servers need an adapter for each matrix of each expert. transformers 5 fuses those matrices, and
PEFT fuses their adapters as it loads, but only in some families. docs/serving.md has the table.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Float

from jaxmoe.errors import UsageError, check_choice
from jaxmoe.layers.adapter import SUFFIX, Adapter, adapter_of
from jaxmoe.models.hf.destination import check_destination, wait_for_all, write_folder
from jaxmoe.models.hf.families import FAMILIES
from jaxmoe.models.hf.files import CONFIG, PathOrName, dump_json, parse_json
from jaxmoe.models.hf.naming import links, name_in_release
from jaxmoe.models.hf.save import cast_tensor, exported_config, interleave
from jaxmoe.models.hf.settings import to_settings
from jaxmoe.models.hf.source import Source
from jaxmoe.models.storage import plain_shapes
from jaxmoe.models.transformer import Transformer
from jaxmoe.models.weights import Key, weight_reader
from jaxmoe.utils.dtypes import DTYPES

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_EMBEDDINGS = (".embed_tokens", ".embeddings")
LAYOUTS = ("peft", "servers")
_PROJECTIONS, _NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_FUSED_BY_PEFT = {"mixtral", "minimax_m2", "qwen2_moe", "qwen3_moe", "qwen3_next", "olmoe"}
_FUSED_BY_PEFT |= {"deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite"}
_EXPERTS = ("moe/experts/w_gate", "moe/experts/w_up", "moe/experts/w_down")
# Servers stack each group's adapters, and fail on or skip an incomplete group.
_STACKED = (
    _EXPERTS,
    ("attention/q/kernel", "attention/k/kernel", "attention/v/kernel"),
    ("attention/q_down/kernel", "attention/kv_down/kernel"),
    ("ngrams/key/kernel", "ngrams/value/kernel"),
    ("mlp/w_gate", "mlp/w_up"),
    ("moe/shared/w_gate", "moe/shared/w_up"),
)
AdapterTensors = dict[str, np.ndarray]


class _Factors(NamedTuple):
    """The low-rank update `a @ b` of one weight, before scaling."""

    a: Float[np.ndarray, "*E inputs rank"]
    b: Float[np.ndarray, "*E rank outputs"]

    def padded(self, rank: int) -> "_Factors":
        """Return the same update at a higher rank, in float32."""
        leading, more = [(0, 0)] * (self.a.ndim - 2), (0, rank - self.a.shape[-1])
        a, b = (x.astype(np.float32) for x in self)
        return _Factors(np.pad(a, [*leading, (0, 0), more]), np.pad(b, [*leading, more, (0, 0)]))

    def named(self, module: str) -> AdapterTensors:
        """Return PEFT's `A`, `[experts x rank, inputs]`, and `B`, `[outputs, rank x experts]`."""
        a = self.a.swapaxes(-1, -2).reshape(-1, self.a.shape[-2])
        b = self.b.T.reshape(self.b.shape[-1], -1)
        name = "lora_embedding_{}" if module.endswith(_EMBEDDINGS) else "lora_{}.weight"
        return {
            f"{_PREFIX}{module}.{name.format(letter)}": np.ascontiguousarray(factor)
            for letter, factor in (("A", a), ("B", b))
        }


def to_peft(
    model: Transformer,
    path: PathOrName,
    *,
    base: str | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    layout: str = "peft",
) -> None:
    """Write the adapters, and the tokenizer that came with the model, to a new or empty folder.

    With several processes, all must call this, and the first writes.

    Args:
        model: From `add_lora`, or from `Trainer.model` after training that.
        path: The folder.
        base: The folder or hub name to record, from which `AutoPeftModel` loads the base.
        revision: The commit to record with a hub name, such as `model.source.commit`.
        dtype: "fp32", the default, "bf16" or "fp16".
        layout: PEFT loads "peft", and vLLM and SGLang load "servers". In most families the two
            are the same.
    """
    from safetensors.numpy import save

    check_choice("dtype", dtype, (None, *DTYPES))
    folder = check_destination(path)
    settings, tensors = peft_adapter(model, layout)
    cast = {name: cast_tensor(name, x, dtype or "fp32") for name, x in tensors.items()}
    files = {name: data for name, data in (model.source or Source()).assets if name != CONFIG}
    files[ADAPTER_CONFIG] = dump_json(
        settings | {"base_model_name_or_path": base, "revision": revision}
    )
    wait_for_all("to_peft checked")
    if jax.process_index() == 0:
        files[ADAPTER_WEIGHTS] = save(cast, metadata={"format": "pt"})
        write_folder(folder, files, last=ADAPTER_CONFIG)
    wait_for_all("to_peft written")


def peft_adapter(model: Transformer, layout: str = "peft") -> tuple[dict[str, Any], AdapterTensors]:
    """Return the content of `adapter_config.json`, and the tensors."""
    check_choice("The adapter's layout", layout, LAYOUTS)
    adapters = [module for _, module in nnx.iter_modules(model) if isinstance(module, Adapter)]
    if not (isinstance(model, Transformer) and adapters):
        raise UsageError("to_peft takes a jaxmoe.Transformer with the adapters of add_lora.")
    original = (model.source or Source()).settings
    config = exported_config(model.config, original)
    family = to_settings(config, original)["model_type"]
    updates = dict(_updates(model)) | dict(_token_updates(model))
    if config != model.config:  # the base's export reorders RoPE's features
        updates = {key: _Factors(a, interleave(key, b, config)) for key, (a, b) in updates.items()}
    rank, scale = max(update.a.shape[-1] for update in updates.values()), adapters[0].scale
    updates = {key: update.padded(rank) for key, update in updates.items()}
    experts = {key: updates.pop(key) for key in list(updates) if key.name in _EXPERTS}

    dense = _by_module(updates, family)
    # A module that fuses two matrices has an adapter of twice the rank. Servers take only one rank.
    if layout == "servers":
        rank = max((update.a.shape[-1] for update in dense.values()), default=rank)
        dense = {name: update.padded(rank) for name, update in dense.items()}
        experts = {key: update.padded(rank) for key, update in experts.items()}
    modules, parameters = list(dense), []
    ranks = {
        name.rpartition(".")[2]: 2 * rank for name, (a, _) in dense.items() if a.shape[1] > rank
    }
    own = FAMILIES[family].tensor_names(fused=True)
    fused = [own.gate_up, own.down]
    if experts and (layout == "servers" or family in _FUSED_BY_PEFT):
        # Use vLLM's names. SGLang reads either kind, but takes only `_PROJECTIONS` as targets.
        released = FAMILIES[family].names
        names = _NUMBERED if family == "gpt_oss" else released.each or _PROJECTIONS
        dense |= _per_expert(experts, released.in_block("experts"), names)
        targets = (names if layout == "peft" else _PROJECTIONS)[not own.gated :]
        modules += [f"experts.{name}" for name in targets]
        if layout == "servers" and not (family in _FUSED_BY_PEFT and names == _PROJECTIONS):
            # PEFT cannot read this layout. Without this it would silently skip the experts.
            parameters = fused
    elif experts:
        for parameter, update in _by_module(experts, family).items():
            # PEFT wraps the experts once for each parameter, the gate and up matrices first.
            module = parameter.rpartition(".")[0]
            dense[f"{module}.base_layer" if parameter.endswith(own.gate_up) else module] = update
        parameters = fused
        ranks |= {own.gate_up: 2 * rank} if own.gated else {}
    in_base = _namer(model.source or Source(), family)
    tensors: AdapterTensors = {}
    for module, update in dense.items():
        tensors |= update.named(in_base(module))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": rank,
        "lora_alpha": scale * rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": list(map(in_base, modules)),
        "target_parameters": parameters or None,
        "rank_pattern": ranks,
        "alpha_pattern": {name: scale * wider for name, wider in ranks.items()},
    }
    return settings, tensors


def _updates(model: Transformer) -> Iterator[tuple[Key, _Factors]]:
    """Yield each adapted projection's update, and empty ones to complete its `_STACKED` group."""
    shapes, read = plain_shapes(model), weight_reader(model)
    depth = model.config.num_layers
    if any(SUFFIX in key.name and (key.layer or 0) >= depth for key in shapes):
        message = "PEFT has no prediction layers, so their adapters are left out. No logit changes."
        warnings.warn(message, stacklevel=4)

    def factor(key: Key, letter: str) -> Key:
        return Key(key.layer, f"{key.name}{SUFFIX}/{letter}")

    for key, shape in shapes.items():
        if key.layer is None or key.layer >= depth:
            continue
        group = next((names for names in _STACKED if key.name in names), ())
        if factor(key, "a") in shapes:
            yield key, _Factors(read(factor(key, "a")), read(factor(key, "b")))
        elif any(factor(Key(key.layer, name), "a") in shapes for name in group):
            yield key, _Factors(np.zeros((*shape[:-1], 0)), np.zeros((*shape[:-2], 0, shape[-1])))


def _token_updates(model: Transformer) -> Iterator[tuple[Key, _Factors]]:
    """Yield the trained embedding and head rows as adapters with a one-hot factor.

    vLLM refuses PEFT's own form, `trainable_token_indices`, which also needs the base's rows.
    """
    embed, head = Key(None, "embed/embedding"), Key(None, "head/kernel")
    if not (adapter := adapter_of(model.embed, "embedding")):
        return
    read, ids = weight_reader(model), adapter.ids
    chosen = np.equal.outer(np.arange(model.config.vocab_size), ids)
    rows = adapter.boost * read(Key(None, f"{embed.name}{SUFFIX}/rows"))
    yield embed, _Factors(chosen, rows)
    if not model.config.tie_embeddings:
        rows = adapter.boost * read(Key(None, f"{head.name}{SUFFIX}/rows"))
    yield head, _Factors(rows.T, chosen.T)


def _per_expert(
    updates: dict[Key, _Factors], experts: str, names: tuple[str, ...]
) -> dict[str, _Factors]:
    """Return a separate adapter for each expert's gate, up and down matrix, called `names`."""
    name_of = dict(zip(_EXPERTS, names, strict=True))
    return {
        f"model.layers.{key.layer}.{experts}.{expert}.{name_of[key.name]}": _Factors(*factors)
        for key, update in updates.items()
        for expert, factors in enumerate(zip(*update, strict=True))
    }


def _by_module(updates: dict[Key, _Factors], family: str) -> dict[str, _Factors]:
    """Name the updates after transformers' modules, or its parameters that hold all experts.

    Where one of those fuses the gate and up matrices, their adapters combine exactly into one of
    twice the rank. Each half of its `B` is zero outside that matrix's columns.
    """
    parts: dict[str, list[_Factors]] = {}
    for key, (a, b) in updates.items():
        # Find this matrix's columns in the tensor by viewing a row of column numbers.
        (link,) = links({key: (*[1] * (b.ndim - 1), b.shape[-1])}, family, fused=True)
        width = math.prod(link.shape)
        wide = np.zeros((*b.shape[:-1], width), np.float32)
        wide[..., link.view(np.arange(width).reshape(link.shape)).ravel()] = b
        parts.setdefault(link.tensor.removesuffix(".weight"), []).append(_Factors(a, wide))
    return {
        name: _Factors(
            np.concatenate([a for a, _ in own], -1), np.concatenate([b for _, b in own], -2)
        )
        for name, own in parts.items()
    }


def _namer(source: Source, family: str) -> Callable[[str], str]:
    """Return the function that names a text model's module as the base that PEFT loads does."""
    release = FAMILIES[family].multimodal
    if release and release.loaded_whole and parse_json(source.release, CONFIG):
        return partial(name_in_release, release=release)
    return lambda module: module
