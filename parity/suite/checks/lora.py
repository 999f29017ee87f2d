"""LoRA's loss and gradients over a mesh, against PEFT's on one device. The base may be packed.

PEFT adapts an expert's gate and up matrices as one, so here the two start from one `A`, whose
gradient is the sum of theirs, and each has half of `B`.
"""

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxmoe.layers import add_lora
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.state import assign, variables
from jaxmoe.models import Transformer, from_hf, lm_loss
from jaxmoe.training import Trainer
from parity.compare.machine import CaseSetup, Machine, device_names
from parity.compare.results import Arrays, Comparison
from parity.reference.specs import LORA_ALPHA, LORA_RANK, VOCAB

_LAYER = ("stacks", 0, "block", "layers", 0)
# Each of PEFT's modules, and the jaxmoe adapters that correspond to it.
_MODULES = {
    **{f"self_attn.{x}_proj": [("attention", x, "kernel_lora")] for x in "qkv"},
    "self_attn.o_proj": [("attention", "out", "kernel_lora")],
    **{
        f"mlp.shared_expert.{x}_proj": [("moe", "shared", f"w_{x}_lora")]
        for x in ("gate", "up", "down")
    },
    "mlp.experts.base_layer": [("moe", "experts", f"w_{x}_lora") for x in ("gate", "up")],
    "mlp.experts": [("moe", "experts", "w_down_lora")],
}
_FACTOR = "base_model.model.model.layers.{}.{}.lora_{}.default.weight"
# The arrays of codes: those of the routed experts, or of every projection.
_PACKED_ARRAYS = {"nf4": 3, "mxfp4": 3, "fp8": 10, "int4": 10}


def check_lora(
    setup: CaseSetup, packing: str | None = None, zero: int = 3, **loading: Any
) -> Comparison:
    """Compare every adapter's gradient, with different rows on each device.

    With `packing` the base stays in that format, and PEFT gets its widened values. `loading` holds
    more options for `from_hf`.
    """
    batch, reference = _reference(setup.machine, 2 * setup.world, packing)
    if packing:
        loading |= {"quantize": "nf4"} if packing == "nf4" else {"packed": True}
    result = Comparison()
    model = with_adapters(result, load(reference["base"], setup.mesh, **loading), reference)
    loss_fn = partial(lm_loss, balance_coef=0.0)
    trainer = Trainer(
        model, loss_fn, optax.sgd(1.0), mesh=setup.mesh, zero=zero, microbatches=setup.pipeline
    )
    state = trainer.init()
    if packing:
        codes = [x for n, x in state.base.items() if x.dtype == np.uint8 and "_scales" not in n]
        result.exact("packed arrays", len(codes), _PACKED_ARRAYS[packing])
    if loading.get("offload"):
        places = {x.sharding.memory_kind for name, x in state.base.items() if "/experts/" in name}
        result.exact("the experts' memory", sorted(map(str, places)), ["pinned_host"])
    loss, grads = trainer.gradients(state, batch)
    result.close("loss", loss, reference["loss"])
    compare_adapters(result, model, grads, reference)
    result.devices = {"jax": device_names(loss), "torch": {reference["device"]}}
    return result


def load(files: dict[str, bytes], mesh: Mesh | None, **options: Any) -> Transformer:
    """Load a checkpoint from the contents of its files."""
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return from_hf(folder, mesh, **options)


def with_adapters(result: Comparison, base: Transformer, reference: dict[str, Any]) -> Transformer:
    """Give `base` PEFT's adapters, and check that neither side has any others."""
    model = add_lora(base, LORA_RANK, alpha=LORA_ALPHA, rngs=nnx.Rngs(0))
    start: dict[tuple, Any] = {}
    modules = list(_by_module(model, reference["weights"]))
    for _, adapters, a, parts in modules:
        for adapter, b in zip(adapters, parts, strict=True):
            start |= {(*adapter, "a"): a, (*adapter, "b"): b}
    result.exact("adapters", len(variables(model, is_adapter)), len(start))
    expected = 2 * model.config.num_layers * len(modules)
    result.exact("PEFT's adapters", len(reference["weights"]), expected)
    assign(model, start)
    return model


def compare_adapters(
    result: Comparison, model: Transformer, tree: nnx.State, reference: dict[str, Any]
) -> None:
    """Check the gradient of each factor against PEFT's."""
    grads = {path: grad.get_value() for path, grad in nnx.to_flat_state(jax.device_get(tree))}
    for module, adapters, a, parts in _by_module(model, reference["gradients"]):
        result.close(f"gradient of {module} A", sum(grads[*path, "a"] for path in adapters), a)
        result.close(f"gradient of {module} B", [grads[*path, "b"] for path in adapters], parts)


@cache
def _reference(machine: Machine, rows: int, packing: str | None) -> tuple[Arrays, dict[str, Any]]:
    ids = np.random.default_rng(0).integers(VOCAB, size=(rows, 9), dtype=np.int32)
    batch = {"tokens": ids[:, :-1], "labels": ids[:, 1:]}
    if packing:
        return batch, machine.launch("packed:gradients", 1, batch, packing)[0]
    return batch, machine.launch("lora:gradients", 1, batch)[0]


def _by_module(model: Transformer, tensors: Arrays) -> Iterator[tuple]:
    """Yield each module, its adapters' paths, their stacked `A` and each one's part of `B`."""
    layers = range(model.config.num_layers)
    interleaved = model.config.sinks  # gpt-oss alternates the gate's and the up matrix's outputs
    for module, adapters in _MODULES.items():
        if _FACTOR.format(0, module, "A") not in tensors:
            continue
        a, b = (np.stack([tensors[_FACTOR.format(i, module, x)] for i in layers]) for x in "AB")
        if module.startswith("mlp.experts"):
            a = a.reshape(len(layers), -1, LORA_RANK, a.shape[-1])
            b = np.moveaxis(b.reshape(*b.shape[:2], LORA_RANK, -1), -1, 1)
        a, b, count = a.swapaxes(-1, -2), b.swapaxes(-1, -2), len(adapters)
        parts = [b[..., i::count] for i in range(count)] if interleaved else np.split(b, count, -1)
        yield module, [(*_LAYER, *adapter) for adapter in adapters], a, parts
