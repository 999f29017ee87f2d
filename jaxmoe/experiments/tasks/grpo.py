"""GRPO: sample a group of answers to each prompt, and reinforce those that score best."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int32

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.config.objectives import GrpoConfig
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Record
from jaxmoe.experiments.plan.floor import weight_bytes
from jaxmoe.experiments.tasks.choices import Choices
from jaxmoe.experiments.tasks.reference import kept_on_host, rewound, weights_fingerprint
from jaxmoe.experiments.tasks.rewards import Rewards, Scored, TrainerState
from jaxmoe.experiments.tasks.rollouts import (
    PromptData,
    Rollouts,
    SamplingTask,
    length_metrics,
    refuse_unread_keys,
)
from jaxmoe.experiments.tasks.task import AnyBatch, Setup
from jaxmoe.experiments.trained.base import Adapters
from jaxmoe.models import Transformer, TransformerConfig
from jaxmoe.models.generation.sampling import Sampling
from jaxmoe.models.grpo import group_advantages, grpo_loss, policy_logprobs
from jaxmoe.models.inference import InferenceModel, shard_for_inference
from jaxmoe.training import Trainer, TrainState
from jaxmoe.training.batch import microbatches_per_stage

_CLIP_KEYS = ("epsilon", "epsilon_high", "importance_sampling_level")
_LOSS_KEYS = (*_CLIP_KEYS, "beta", "loss_type", "max_completion_length")
_SHOWN_HELD_OUT = 4  # prompts, with one answer each


class Grpo(SamplingTask):
    """Trains on rewards. The trainer replays the routes that the sampler took."""

    replays = higher_is_better = True
    ranked_by, shown = "reward", ("reward",)

    @classmethod
    def defaults(cls, choices: Choices) -> dict[str, Any]:
        config = choices.config
        _check(choices)
        updates = _objective(config).num_iterations
        return {
            "optimizer.learning_rate": 1e-5 if config.lora else 1e-6,
            # Where a group's rewards are equal, these would be all that moves the weights.
            "optimizer.weight_decay": 0.0,
            "loss.balance_coef": 0.0,
            **({"save_every": 250 + -250 % updates} if updates > 1 else {}),
        }

    @classmethod
    def reserved_bytes(cls, config: Config, model: TransformerConfig, devices: Mesh) -> int:
        """Add the reference's shards, which visit the devices between steps."""
        reference = weight_bytes(config, model) if _keeps_reference(config) else 0
        return super().reserved_bytes(config, model, devices) + reference // devices.size

    @classmethod
    def read_data(cls, setup: Setup) -> Any:
        data, config = super().read_data(setup), setup.choices.config
        keys, columns = _objective(config), data.prompts.column_names
        answer_key = config.data.answer_key
        return data, Rewards(keys.rewards, keys.reward_weights, columns, answer_key, setup.say)

    def __init__(self, setup: Setup, data: tuple[PromptData, Rewards]) -> None:
        super().__init__(setup, data[0])
        self._rewards, self._keys = data[1], _objective(self.config)
        self.stop_every = self._keys.num_iterations
        self.loss_fn = functools.partial(
            grpo_loss,
            **self.sampling,
            **self.config.loss.given("mtp_coef"),
            **{key: getattr(self._keys, key) for key in _LOSS_KEYS},
            importance_cap=self._keys.importance_sampling_clip_max,
        )
        self._turns = microbatches_per_stage(setup.mesh, self.config.microbatches)
        self._initial: Callable[[], Transformer] | None = None
        self._reference_mark, self.rereads_init = "", bool(self._keys.beta)
        self._stage = setup.stage
        self._first_adapters: Adapters = {}
        self._drawn: tuple[int, AnyBatch, Record] = -1, None, {}

    def start(
        self, trainer: Trainer, state: TrainState, load_init: Callable[[], Transformer | None]
    ) -> None:
        if self._stage and self._keys.beta:
            self._first_adapters = self._stage.adapters(self.config)
        if not _keeps_reference(self.config):
            return
        model = load_init()
        assert model
        if self._reference_mark not in ("", mark := str(weights_fingerprint(model))):
            raise UsageError(
                f"Cannot resume: the weights of {self.config.init} are not those that the run "
                "started from, which are its reference. Pass that model with --init, or start a "
                "new run with another --out."
            )
        self._initial, self._reference_mark = kept_on_host(model, trainer.view(state)), mark

    def fingerprint(self, step: int) -> str:
        return f"{super().fingerprint(step)} {self._reference_mark}".strip()

    def check_resume(self, folder: RunFolder, step: int, saved: str) -> None:
        self._reference_mark = saved.partition(" ")[2]  # `start` reads the model, and compares
        super().check_resume(folder, step, saved)

    def batch(self, step: int, policy: Any = None) -> AnyBatch:
        number = step // self._keys.num_iterations
        if number != self._drawn[0]:
            rollouts = self.draw(policy, number)
            scored = self._score(rollouts, step)
            rewards = scored.total.reshape(-1, self.group)
            batch = self._pack(rollouts, group_advantages(rewards, self._keys.scale_rewards))
            if self._keys.num_iterations > 1:
                batch["old_logprobs"] = self._logprobs(policy, batch, self.sharded)
            if self._keys.beta:  # The reference routes by itself.
                first = self._first_adapters
                reference = self._initial() if self._initial else rewound(policy, first)
                unrouted, sharded = batch | {"routes": None}, self.sharded or bool(self._initial)
                batch["reference_logprobs"] = self._logprobs(reference, unrouted, sharded)
            self._drawn = number, batch, self._describe(rollouts, scored)
        return self._drawn[1]

    def batch_metrics(self, step: int) -> Record:
        is_new = step % self._keys.num_iterations == 0
        return {key: value for key, value in self._drawn[2].items() if is_new or key != "samples"}

    def batch_shapes(self, step: int) -> AnyBatch:
        batch = self._pack(Rollouts([], []), np.zeros(0, np.float32))
        more = {
            "old_logprobs": self._keys.num_iterations > 1,
            "reference_logprobs": self._keys.beta,
        }
        return batch | {name: batch["sampler_logprobs"] for name in more if more[name]}

    def evaluate(self, trainer: Trainer, state: TrainState) -> Record:
        """Measure `eval_reward`: the mean reward of answers sampled as they are in training."""
        step, drawn = int(state.step), self.held_out(trainer.view(state))
        parts = [(rollouts, self._score(rollouts, step)) for rollouts in drawn]
        rollouts, scored = parts[0]
        n = self._keys.num_generations_eval or self.group
        shown = range(0, len(rollouts.samples), n)[:_SHOWN_HELD_OUT]
        return {
            **{f"eval_{key}": value for key, value in _means(parts).items()},
            "samples": [self._show(rollouts, scored, i) | {"held_out": True} for i in shown],
        }

    def summary(self) -> Iterator[str]:
        yield from super().summary()
        if self._keys.beta:
            kept = "without its adapters" if self.config.lora else "as loaded, kept in host memory"
            if self.config.init_adapters == "continue":
                kept = "with the adapters that the run starts from"
            yield f"Reference: the model {kept}"

    def _score(self, rollouts: Rollouts, step: int) -> Scored:
        ids = [sample.tokens.tolist() for sample in rollouts.samples]
        read = step // self._keys.num_iterations * self.config.data.batch_size // self.group
        state = TrainerState(step, self.config.steps, read / len(self.prompts.train))
        return self._rewards(rollouts.prompts, list(map(self.tokenizer.decode, ids)), ids, state)

    def _pack(self, rollouts: Rollouts, advantages: Float[np.ndarray, "..."]) -> AnyBatch:
        batch = self.pack(rollouts, advantages=advantages.ravel())
        if self._keys.mask_truncated_completions:
            cut = [i for i, sample in enumerate(rollouts.samples) if not sample.finished]
            batch["labels"][self.rows_of(rollouts)[cut]] = -100
        # As bits, since the trainer rounds a batch's floats to its precision.
        return batch | {
            key: batch[key].view(np.int32) for key in ("advantages", "sampler_logprobs")
        }

    def _logprobs(
        self, model: Transformer, batch: AnyBatch, sharded: bool
    ) -> Int32[np.ndarray, "rows seq"]:
        """Score the labels, one microbatch at a time. Return the float32 bits."""
        placed = shard_for_inference(model, splits_rows=True, sharded=sharded)
        sampling = Sampling(**self.sampling)
        inputs = {key: batch.get(key) for key in ("tokens", "labels", "mask", "routes")}
        parts = []
        for rows in np.split(np.arange(self.batch_rows), self._turns):
            part = placed.place_batch(jax.tree.map(lambda x, rows=rows: x[rows], inputs))
            parts.append(np.asarray(_forward(placed, part, sampling)))
        return np.concatenate(parts).view(np.int32)

    def _describe(self, rollouts: Rollouts, scored: Scored) -> Record:
        """Return a batch's metrics, and the best and the worst answer to one of its prompts."""
        groups = np.ma.masked_invalid(scored.total.reshape(-1, self.group))
        spread = (groups.max(1) - groups.min(1)).filled(0)
        at = int((spread > 0).argmax())
        shown = dict.fromkeys(
            at * self.group + int(i) for i in (groups[at].argmax(), groups[at].argmin())
        )
        return {
            **_means([(rollouts, scored)]),
            "frac_reward_zero_std": float((spread == 0).mean()),
            "tokens": sum(len(sample.tokens) for sample in rollouts.samples),
            **{f"logged/{name}": _mean(values) for name, values in scored.metrics.items()},
            "samples": [self._show(rollouts, scored, i) for i in shown],
        }

    def _show(self, rollouts: Rollouts, scored: Scored, i: int) -> Record:
        """Describe answer `i` for `samples.jsonl`."""
        count = len(rollouts.samples)
        return {
            **self.show(rollouts, i),
            "reward": float(scored.total[i]),
            **{f"reward/{name}": float(values[i]) for name, values in scored.by_name.items()},
            **{f"logged/{k}": str(v[i]) for k, v in scored.columns.items() if len(v) == count},
        }


def _objective(config: Config) -> GrpoConfig:
    assert isinstance(config.objective, GrpoConfig)
    return config.objective


def _keeps_reference(config: Config) -> bool:
    """Tell whether the reference is a second model. LoRA's shares the policy's base."""
    return bool(_objective(config).beta and not config.lora)


def _check(choices: Choices) -> None:
    """Refuse what GRPO cannot be combined with, and warn of keys that change nothing."""
    config, model, keys = choices.config, choices.transformer, _objective(choices.config)
    if not config.init:
        raise UsageError("GRPO improves a trained model. Give one with --init.")
    refuse_unread_keys(config)
    if config.data.answer_key and "exact_match" not in keys.rewards:
        raise UsageError(
            'data.answer_key names the column for "exact_match", which is not in '
            "objective.rewards. Remove the key: a reward function gets every column by its name."
        )
    if keys.reward_weights is not None and len(keys.reward_weights) != len(keys.rewards):
        raise UsageError(
            f"objective.reward_weights has {len(keys.reward_weights)} entries for "
            f"{len(keys.rewards)} rewards. Give one for each."
        )
    for name in ("capacity", "noise"):
        if getattr(model.router, name, None):
            raise UsageError(
                f"The sampler runs without router.{name}, so with it GRPO would train another "
                "policy than the one that answered. Remove it."
            )
    if model.mtp_layers:
        raise UsageError("GRPO does not train prediction layers. Remove model.mtp_layers.")
    changed = (k for k in _CLIP_KEYS if getattr(keys, k) != GrpoConfig.model_fields[k].default)
    for key in changed if keys.num_iterations == 1 else ():
        warnings.warn(
            f"objective.{key} changes nothing: with one update for each batch, every ratio is 1. "
            "Set objective.num_iterations to 2 or more.",
            stacklevel=2,
        )


def _means(parts: Sequence[tuple[Rollouts, Scored]]) -> Record:
    samples = [sample for rollouts, _ in parts for sample in rollouts.samples]
    scores = [scored for _, scored in parts]
    return {
        "reward": _mean(np.concatenate([scored.total for scored in scores])),
        **{
            f"reward/{name}": _mean(np.concatenate([scored.by_name[name] for scored in scores]))
            for name in scores[0].by_name
        },
        **length_metrics(samples),
    }


def _mean(values: Any) -> float:
    """Average the values that are not NaN. With none, return NaN."""
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


@functools.partial(jax.jit, static_argnums=2)
def _forward(placed: InferenceModel, batch: Any, sampling: Sampling) -> Float[Array, "rows seq"]:
    def on_device(model: Transformer, rows: Any) -> Array:
        return policy_logprobs(model, rows, sampling)[0]

    logprobs = placed.on_devices(on_device, (placed.rows,), placed.rows)(batch)
    return jax.lax.with_sharding_constraint(logprobs, NamedSharding(placed.mesh, P()))
