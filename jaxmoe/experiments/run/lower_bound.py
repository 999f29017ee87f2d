"""A floor on a transformer's training memory, by arithmetic alone. `plan` gives the real figure."""

import math

from jaxmoe.experiments.config import Config
from jaxmoe.models import TransformerConfig
from jaxmoe.models.flops import projection_weights


def least_bytes(
    config: Config,
    model: TransformerConfig,
    data: int,
    expert: int,
    context: int = 1,
    pipeline: int = 1,
) -> int:
    """Bytes that each device needs at the least: if this does not fit, the run does not."""
    devices, stage, d = data * expert, config.zero.stage, model.d_model
    matrices = 3 if "swiglu" in model.activation else 2
    dense = model.vocab_size * d * (1 if model.tie_embeddings else 2)
    experts = local_experts = 0.0
    for kind in model.layers + model.prediction_layers:
        count = kind.num_experts
        shared = (model.shared_hidden or 0) + model.d_hidden * model.residual
        dense += projection_weights(model, kind) + d * count
        dense += matrices * d * (shared if count else model.dense_size)
        size = count * matrices * d * model.d_hidden
        experts += size
        local_experts += size / (expert if config.split == "hidden" else min(expert, count or 1))
    replica, shard = dense + local_experts, (dense + experts) / devices

    def held(sharded_from: int) -> float:
        return shard if stage >= sharded_from else replica

    width = 4 if config.precision == "fp32" else 2
    need = width * held(1 if config.zero.overlap_param_gather else 3)
    if not (config.frozen or config.lora):
        masters = 0 if width == 4 else 2 if config.zero.reuse_fp32_param else 4
        moments = config.optimizer.state_bytes()
        need += (masters + moments) * held(1) * (1 - (config.zero.offload or 0))
        need += width * held(2)
    rows = math.ceil(config.data.batch_size * context * pipeline / devices / config.microbatches)
    tokens = rows * config.data.seq_len // context
    widest = max(model.d_hidden if kind.num_experts else model.dense_size for kind in model.layers)
    activations = tokens * width * (d * (model.num_layers + 4) + widest)
    return int(need + activations + tokens // 16 * model.vocab_size * 4)
