"""The settings that a fine-tune chooses if the config omits them (docs/fine-tuning.md)."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxmoe.data.batches import Dataset
from jaxmoe.data.corpus import Corpus
from jaxmoe.data.packing import PackedCorpus
from jaxmoe.distributed.devices import has_bf16
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, build, format_override, load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.saved import with_old_defaults
from jaxmoe.mesh import parse_mesh_shape
from jaxmoe.models import TransformerConfig
from jaxmoe.routing import TopK

MAX_STEP_TOKENS = 2**19
TRIAL_STEPS = 10  # a shorter run is taken to be a trial, and need not learn
_WARMUP_SHARE, _MAX_WARMUP = 0.05, 100
_EVALUATIONS, _MAX_EVAL_EVERY = 5, 250
LAYOUT_KEYS = ("microbatches", "remat", "zero.stage", "zero.reuse_fp32_param", "zero.offload")
CHOSEN_KEYS = (
    *("data.seq_len", "data.batch_size", "steps", "eval_every", "precision"),
    *("optimizer.learning_rate", "schedule.kind", "schedule.warmup_steps"),
    *("router.balance", "loss.row_tokens", *LAYOUT_KEYS),
)


@dataclass
class Choices:
    """A config whose unset keys are being chosen.

    Attributes:
        config: The keys that were given, or chosen so far.
        imported: The `init` model's architecture.
        imported_coef: Its balance coefficient.
        automatic: Whether this is a new fine-tune, which chooses its batch, schedule and precision.
        lines: Each choice and its reason, for the user.
    """

    config: Config
    imported: TransformerConfig | None = None
    imported_coef: float | None = None
    automatic: bool = False
    lines: list[str] = field(default_factory=list)

    @property
    def resolved(self) -> Config:
        """Return the config with every default filled in."""
        return build.resolve(self.config, self.imported_coef)

    @property
    def transformer(self) -> TransformerConfig:
        """Return the built-in model that the config describes."""
        return build.model_config(self.resolved, self.imported)

    def is_open(self, *keys: str) -> bool:
        return self.config.given_keys().isdisjoint(keys)

    def set(self, values: Mapping[str, Any]) -> None:
        self.config = self.config.replace(values)

    def choose(self, values: Mapping[str, Any], reason: str) -> None:
        """Set those of the keys that were not given, and record the reason."""
        if chosen := {key: value for key, value in values.items() if self.is_open(key)}:
            self.set(chosen)
            settings = ", ".join(format_override(key, value) for key, value in chosen.items())
            self.lines.append(f"  {settings}: {reason}")

    def report(self) -> Iterator[str]:
        if (lora := self.config.lora) and self.is_open("lora.rank"):
            yield f"The lora settings make this run LoRA of rank {lora.rank}; lora.rank changes it."
        if self.lines:
            yield "Chosen for this run (--set changes any):"
            yield from self.lines

    def precision(self, device: jax.Device) -> None:
        if has_bf16(device) and not self.config.tf32:
            self.choose({"precision": "bf16"}, "the devices have it")

    def batch(self, dataset: Dataset) -> None:
        """Choose the batch size. It and the steps per epoch grow as the square root of the rows."""
        length = dataset.train.config.seq_len
        whole = any(isinstance(corpus, PackedCorpus) for corpus in dataset.corpora)
        longest = "pair, with both answers" if _is_paired(dataset.train) else "example"
        why = f"a row holds the longest {longest}" if whole else "documents run on across rows"
        if whole and any(corpus.tokens.notes.get("too_long") for corpus in dataset.corpora):
            why = "the most that the model takes"
        self.choose({"data.seq_len": length}, why)
        rows = max(min(math.isqrt(dataset.train_rows) // 4, MAX_STEP_TOKENS // length), 1)
        size = 1 << rows.bit_length() - 1
        self.choose({"data.batch_size": size}, f"to suit {dataset.train_rows:,} rows of data")
        if self.is_open("epochs"):
            steps = math.ceil(dataset.train_rows / self.config.data.batch_size)
            few = ". That is few steps to learn in: raise epochs, or make the batch smaller"
            self.choose({"steps": steps}, "one epoch" + few * (steps < TRIAL_STEPS))

    def epochs(self, epoch_steps: float, resumed: bool) -> None:
        """Replace `epochs` with the number of steps that they take."""
        config = self.config
        if config.epochs is None:
            return
        steps = math.ceil(round(config.epochs * epoch_steps, 6))
        if "steps" in config.model_fields_set and config.steps != steps and not resumed:
            made = f"epochs = {config.epochs:g} makes {steps:,} steps"
            warnings.warn(f"{made}, in place of {config.steps:,}.", stacklevel=2)
        self.set({"steps": max(steps, 1), "epochs": None})

    def schedule(self, evaluates: bool) -> None:
        config = self.config
        values = {
            "optimizer.learning_rate": self.resolved.optimizer.learning_rate,
            "schedule.kind": "linear",
            "schedule.warmup_steps": min(math.ceil(_WARMUP_SHARE * config.steps), _MAX_WARMUP),
        }
        if evaluates:
            evaluations = _EVALUATIONS * (config.early_stopping_patience or 1)
            values["eval_every"] = min(math.ceil(config.steps / evaluations), _MAX_EVAL_EVERY)
        trained = "LoRA" if config.lora else "a full fine-tune"
        self.choose(values, f"for {config.steps:,} steps of {trained}")

    def balance(self, dataset: Dataset) -> None:
        """Make the balance loss a sum over rows, so that microbatching does not change it."""
        model = self.transformer
        balanced = (
            self.resolved.loss.balance_coef and _is_moe(model) and isinstance(model.router, TopK)
        )
        if balanced and self.is_open("router.balance", "loss.pooled"):
            corpora = (source.train.corpus for source in dataset.sources)
            mean = sum(s * _row_weight(c) for s, c in zip(dataset.shares, corpora, strict=True))
            rounded = round(float(mean), 2) if _is_paired(dataset.train) else math.ceil(mean)
            values = {"router.balance": "sequence", "loss.row_tokens": rounded}
            self.choose(values, "microbatches then leave the loss as it is")


def sums_over_rows(config: Config, model: TransformerConfig) -> bool:
    """Tell whether the built-in loss is the same for any number of microbatches."""
    router, loss = model.router, config.loss
    if not _is_moe(model):
        return True
    if not isinstance(router, TopK) or router.random or loss.z_coef:
        return False
    if router.capacity and router.capacity.scope != "sequence":
        return False
    by_row = router.balance == "sequence" and loss.row_tokens and not loss.pooled
    return bool(by_row or loss.balance_coef == 0)


def _is_moe(model: TransformerConfig) -> bool:
    return any(layer.num_experts for layer in model.layers + model.prediction_layers)


def _is_paired(corpus: Corpus) -> bool:
    return isinstance(corpus, PackedCorpus) and corpus.paired


def _row_weight(corpus: Corpus) -> float:
    """Return a row's mean weight in the loss: its scored tokens, or its preference pairs."""
    if isinstance(corpus, PackedCorpus):
        return corpus.tokens.notes["documents" if corpus.paired else "scored"] / corpus.rows
    return corpus.config.seq_len


def with_stored_choices(config: Config, earlier: RunFolder, also: Collection[str] = ()) -> Config:
    """Fill the keys that a resuming `config` omits with the values that the run began with.

    `also` has the keys that the run's objective chooses.
    """
    is_pipeline = config.mesh and parse_mesh_shape(config.mesh).pipeline > 1
    applies = dict.fromkeys(CHOSEN_KEYS, config.init) | {
        "steps": config.init and not config.epochs,
        "microbatches": config.init or is_pipeline,
        "tf32": config.precision == "fp32",
        "optimizer.whole_stacks": config.optimizer.kind == "adafactor",
        "lora.tokens": config.lora,
        **dict.fromkeys(also, True),
    }
    with suppress(UsageError):  # the config that resumes it may be another file
        stored = with_old_defaults(load_config(earlier.config), earlier).flat()
        kept = (applies.keys() & stored.keys()) - config.given_keys()
        if config.init_adapters == "continue":  # it may have added to the tokens that it inherited
            kept |= {"lora.tokens"} & stored.keys()
        return config.replace({key: stored[key] for key in kept if applies[key]})
    return config
