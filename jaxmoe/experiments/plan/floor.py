"""Lower bounds on a device's memory, by arithmetic. They need no trace, and so take no time."""

import math
from typing import Any

from jaxmoe.experiments.config import Config
from jaxmoe.experiments.hardware import Hardware
from jaxmoe.layers.nf4 import nf4_format
from jaxmoe.layers.packed import SCALE_DTYPES, Format
from jaxmoe.mesh import MeshShape
from jaxmoe.models import TransformerConfig
from jaxmoe.models.flops import layer_weights
from jaxmoe.models.ngrams import table_shape
from jaxmoe.models.transformer import stack_specs


def leanest_bytes(
    config: Config, model: TransformerConfig, mesh: MeshShape, hardware: Hardware
) -> int:
    """Bound the memory of any layout on `mesh` that the keys which `config` leaves open allow."""

    def least(settings: dict[str, Any]) -> int:
        open_keys = {k: v for k, v in settings.items() if k not in config.given_keys()}
        return least_bytes(config.replace(open_keys), model, *mesh)

    lean = {"zero.stage": 3, "microbatches": config.data.batch_size}
    lean |= {"zero.reuse_fp32_param": config.precision == "bf16"}
    resident = least(lean)
    if hardware.name == "cpu":
        return resident
    sizes = [resident, least(lean | {"zero.offload": 1})]
    if config.lora:
        sizes.append(least(lean | {"lora.offload": True}))
    return min(size for size in sizes if hardware.host_holds(resident - size, mesh.devices))


def least_bytes(
    config: Config,
    model: TransformerConfig,
    data: int,
    expert: int,
    context: int = 1,
    pipeline: int = 1,
) -> int:
    """Return a lower bound on a device's memory. `plan` gives a closer figure."""
    devices, stage, d, lora = data * expert, config.zero.stage, model.expert_width, config.lora
    tables, dense, experts, local_experts = _count_weights(config, model, expert)

    def per_device(sharded_from: int, others: float, per_expert_weight: float) -> float:
        if stage >= sharded_from:
            return (others + experts * per_expert_weight) / devices
        return others + local_experts * per_expert_weight

    width = 4 if config.precision == "fp32" else 2
    # What trains: a number of dense weights, and a share of the experts'.
    trained: tuple[float, float] = (0, 0) if config.frozen or lora else (tables + dense, 1)
    if lora and not (config.frozen or lora.targets):
        trained = 0, lora.rank * (d + model.d_hidden) / (d * model.d_hidden)
    dense_width, expert_width = _stored_widths(config, model, width)
    sharded_from = 1 if config.zero.overlap_param_gather else 3
    need = per_device(sharded_from, tables * width + dense * dense_width, expert_width)
    need += _ngram_bytes(config, model)
    if lora:
        need += width * per_device(sharded_from, *trained)
    masters = 0 if width == 4 else 2 if config.zero.reuse_fp32_param else 4
    state = (masters + config.optimizer.state_bytes()) * (1 - (config.zero.offload or 0))
    need += state * per_device(1, *trained) + width * per_device(2, *trained)

    rows = math.ceil(config.data.batch_size * context * pipeline / devices / config.microbatches)
    tokens = rows * config.data.seq_len // context
    # A block of layers may keep only its input for the backward pass.
    blocks = sum(spec.depth for spec in stack_specs(model))
    activations = tokens * width * (model.stream_width * (blocks + 4) + model.widest_hidden)
    return int(need + activations + tokens // 16 * model.vocab_size * 4)


def weight_bytes(config: Config, model: TransformerConfig) -> int:
    """Count the bytes of the model's matrices as a run holds them, without any that it offloads."""
    tables, dense, experts, _ = _count_weights(config, model, 1)
    width = 4 if config.precision == "fp32" else 2
    dense_width, expert_width = _stored_widths(config, model, width)
    layers = dense * dense_width + experts * expert_width
    return int(tables * width + layers + _ngram_bytes(config, model))


def _ngram_bytes(config: Config, model: TransformerConfig) -> int:
    """Count the tables of n-grams, which a device needs whole unless they are offloaded."""
    if not model.ngrams or (config.lora and config.lora.offload):
        return 0
    values = sum(math.prod(table_shape(model, i)) for i in range(len(model.ngrams.layers)))
    return values * (4 if config.precision == "fp32" else 2)


def _count_weights(
    config: Config, model: TransformerConfig, expert: int
) -> tuple[float, float, float, float]:
    """Count the weights of the tables, the dense layers, the experts, and one device's experts."""
    tables = model.vocab_size * model.d_model * (1 if model.tie_embeddings else 2)
    dense = experts = local_experts = 0.0
    for kind in model.layers + model.prediction_layers:
        count, weights = kind.num_experts, layer_weights(model, kind)
        dense += weights.total - weights.experts
        size = count * weights.experts
        experts += size
        local_experts += size / (expert if config.split == "hidden" else min(expert, count or 1))
    return tables, dense, experts, local_experts


def expert_formats(model: TransformerConfig) -> set[Format]:
    """Return the formats in which the model's release packs its routed experts."""
    return {held for _, name, held in model.storage.formats if "experts" in name.split("/")}


def _stored_widths(config: Config, model: TransformerConfig, width: int) -> tuple[float, float]:
    """Return the least bytes on a device of a layer's dense weight, and of an expert's."""
    if not config.lora:
        return width, width
    if config.lora.offload:
        return 0, 0
    dense = {held for _, name, held in model.storage.formats if "experts" not in name.split("/")}
    experts = expert_formats(model)
    if config.lora.quantize:
        experts = {nf4_format(model.expert_width, model.storage.expert_dtype)}
    return min(map(_width, dense), default=width), min(map(_width, experts), default=width)


def _width(held: Format) -> float:
    return 1 / held.per_byte + SCALE_DTYPES[held.scales].itemsize / held.block
