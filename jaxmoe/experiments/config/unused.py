"""Warnings for config keys that have no effect, given the other keys."""

from collections.abc import Iterator, Sequence

from jaxmoe.experiments.config.build import resolve
from jaxmoe.experiments.config.loading import KEYS, Config, load_config
from jaxmoe.models import TransformerConfig
from jaxmoe.models.loss import BALANCE_COEF
from jaxmoe.routing import Sinkhorn, TopK

_MOE_KEYS = ["router", "loss.z_coef", "loss.balance_coef", "loss.pooled", "split", "transport"]
_MOE_KEYS += ["rebalance_every", "loss.row_tokens"]
_MOE_KEYS += ["model.router_bias", "model.shared_hidden", "model.shared_gate", "model.residual"]
# These keys matter even with a custom model or batches: the data is checked against the
# vocabulary, the tokenizer is exported, and a run sets the batch's shape from the batches.
_STILL_USED = (
    "model.vocab_size",
    "data.tokenizer",
    "data.eos_id",
    "data.batch_size",
    "data.seq_len",
)
_MODEL_KEYS, _DATA_KEYS = (
    [key for key in KEYS if key.startswith(table) and key not in _STILL_USED]
    for table in ("model.", "data.")
)
_REPLACED_BY = {
    "loss_fn": ["loss"],
    "model": [*_MODEL_KEYS, "router", "transport", "split", "kernel", "remat"],
    "batches": _DATA_KEYS,
}
# These values turn a feature off, so they never get a warning.
_OFF = {"loss.balance_coef": 0, "loss.pooled": False, "data.holdout": 0, "eval_every": 0}
_OFF |= {"rebalance_every": 0}


def unused_keys(
    config: Config, model: TransformerConfig, balance_coef: float | None, own: Sequence[str] = ()
) -> Iterator[str]:
    """Yield a warning for each group of keys that have no effect.

    `balance_coef` is the one in use, and `own` names the custom parts that were given to `train`. A
    stored config lists every default, so only keys with other values count.
    """
    defaults = load_config().flat() | load_config(None, {"init": config.init}).flat()
    defaults["loss.balance_coef"] = BALANCE_COEF
    defaults["remat"] = resolve(config.replace({"remat": None})).remat
    changed = [
        key
        for key, value in config.flat().items()
        if value not in (defaults.get(key), _OFF.get(key))
    ]
    replaced = [(True, _REPLACED_BY[part], f"train was given {part}") for part in own]
    for holds, names, reason in [*replaced, *_rules(config, model, balance_coef)]:
        keys = [key for key in changed if any(f"{key}.".startswith(f"{name}.") for name in names)]
        if holds and keys:
            verb, them = ("changes", "it") if len(keys) == 1 else ("change", "them")
            yield f"{', '.join(keys)} {verb} nothing: {reason}. Remove {them}."
            changed = [key for key in changed if key not in keys]


def _rules(
    config: Config, model: TransformerConfig, balance_coef: float | None
) -> Iterator[tuple[object, list[str], str]]:
    """Yield rules: a condition, the keys or tables that it makes unused, and the reason."""
    counts = [layer.num_experts for layer in model.layers]
    data, loss, rope, router = config.data, config.loss, model.rope, model.router
    dense = not any(counts)
    yield dense, _MOE_KEYS, "the model has no MoE layer"
    yield dense and model.dense_hidden, ["model.d_hidden"], "every layer has model.dense_hidden"
    yield all(counts), ["model.dense_hidden"], "the model has no dense layer"
    yield not model.mtp_layers, ["loss.mtp_coef"], "model.mtp_layers is 0"

    blends = rope.scaling in ("llama3", "yarn")
    yield not blends, ["model.rope.original_length"], "only llama3 and yarn scaling use it"
    stretch = ["model.rope.scaling", "model.rope.original_length"]
    yield rope.factor == 1, stretch, "model.rope.factor is 1"

    balancing = ["loss.pooled", "loss.row_tokens", "router.balance"]
    yield balance_coef == 0, balancing, "loss.balance_coef is 0"
    yield loss.pooled, ["router.balance"], "loss.pooled computes its own balance loss"
    lossless = isinstance(router, Sinkhorn) and not loss.pooled
    yield lossless and not config.init, ["loss.balance_coef"], "Sinkhorn has no balance loss"
    all_kept = isinstance(router, TopK) and router.groups == router.top_groups
    groups = ["router.groups", "router.top_groups", "router.group_top"]
    yield all_kept and not config.init, groups, "router.top_groups keeps every group"
    yield config.lora, ["router.bias_rate"], "LoRA leaves the selection biases as they are"

    impatient = not config.early_stopping_patience
    yield impatient, ["early_stopping_threshold"], "early_stopping_patience is not set"

    share = ["data.holdout", "data.holdout_rows"]
    yield data.eval_path, share, "data.eval_path is the held-out data"
    evaluation = ["eval_every", "data.holdout_rows", "router.capacity.eval_factor"]
    yield not (data.eval_path or data.holdout), evaluation, "nothing is held out"
