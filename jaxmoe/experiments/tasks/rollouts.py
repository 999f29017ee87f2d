"""Training on the model's own answers: reading the prompts, sampling, and packing a batch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int, Shaped

from jaxmoe.data.batches import padded_rows
from jaxmoe.data.config import DATA_VERSION, DataConfig
from jaxmoe.data.prompts import Prompt, Prompts, PromptTokenizer, load_prompts
from jaxmoe.distributed.devices import device_memory
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.dataset import template_date
from jaxmoe.experiments.folder.logs import Record
from jaxmoe.experiments.plan.floor import weight_bytes
from jaxmoe.experiments.tasks.held_out import held_out_digest
from jaxmoe.experiments.tasks.task import AnyBatch, Setup, Task
from jaxmoe.mesh import MeshShape
from jaxmoe.models import Sample, TransformerConfig, sample
from jaxmoe.models.generation.decoder import Footprint, footprint
from jaxmoe.models.hf.settings import with_defaults
from jaxmoe.utils.dtypes import DTYPES

_PROMPTS_PER_STEP = 8
_TRAINING, _HELD_OUT = 0, 1  # streams of seeds


class Rollouts(NamedTuple):
    """Sampled answers, each prompt's together. `prompts` has an entry for every answer."""

    prompts: list[Prompt]
    samples: list[Sample]


class PromptData(NamedTuple):
    prompts: Prompts
    tokenizer: PromptTokenizer
    date: str


class SamplingTask(Task):
    """An objective whose batches are sampled from the live model. A row holds one answer.

    It reads these keys of `[objective]`: `max_completion_length` and `temperature`, and if the
    kind has them, `top_k`, `top_p`, `num_generations`, `num_generations_eval` and `num_iterations`.

    Attributes:
        replays: Whether batches hold the sampler's routes.
        sharded: Whether the sampler keeps the weights sharded, and gathers a block at a time.
    """

    reads_ahead = False
    replays: ClassVar[bool] = False

    @classmethod
    def reserved_bytes(cls, config: Config, model: TransformerConfig, devices: Mesh) -> int:
        """Count the sampler's cache, and its shards of the weights if it needs its own."""
        copied = weight_bytes(config, model) if _is_laid_out_anew(devices) else 0
        return _footprint(config, model, devices).bytes + copied // devices.size

    @classmethod
    def read_data(cls, setup: Setup) -> PromptData:
        choices, files = setup.choices, setup.tokenizer_files
        config, keys = choices.config, choices.config.objective.given()
        if files is None:
            raise UsageError("Sampling answers needs the model's tokenizer. Remove data.tokenizer.")
        group, answer = keys.get("num_generations", 1), keys["max_completion_length"]
        rows = {"data.batch_size": _PROMPTS_PER_STEP * group}
        choices.choose(rows, f"the answers to {_PROMPTS_PER_STEP} prompts")
        if (size := choices.config.data.batch_size) % group:
            raise UsageError(
                f"data.batch_size = {size} counts a step's answers, so it must be a multiple of "
                f"objective.num_generations = {group}, such as {size + -size % group}."
            )
        limit, named = config.data.seq_len, "data.seq_len"
        if choices.is_open("data.seq_len") and setup.source:
            limit = with_defaults(setup.source.settings)["max_position_embeddings"]
            named = "the model's context"
        if limit and answer > limit:
            raise UsageError(
                f"objective.max_completion_length = {answer:,} leaves no room for a prompt in "
                f"{named} of {limit:,} tokens. Lower it."
            )
        date = template_date(setup.earlier)
        tokenizer = PromptTokenizer(files, config.data.eos_id, date)
        # An answer's last token is only a label, so it takes no place in the row.
        prompts = load_prompts(config.data, tokenizer, limit and limit - answer + 1, setup.say)
        vocab_size = choices.transformer.vocab_size
        if (largest := max(max(prompt.tokens) for prompt in prompts)) >= vocab_size:
            raise UsageError(
                f"{prompts.name} uses token {largest}, which is outside the vocabulary of "
                f"{vocab_size:,}. Use the model's own tokenizer."
            )
        length = max(len(prompt.tokens) for prompt in prompts) + answer - 1
        length += -length % math.lcm(setup.mesh.context, 64 if length > 256 else 8)
        seq_len = {"data.seq_len": min(length, limit or length)}
        choices.choose(seq_len, "a row holds the longest prompt and answer")
        _choose_steps(setup, prompts, size // group, keys.get("num_iterations", 1))
        return PromptData(prompts, tokenizer, date)

    def __init__(self, setup: Setup, data: PromptData) -> None:
        config, model = setup.choices.resolved, setup.choices.transformer
        keys = config.objective.given()
        self.config, self.prompts, self.tokenizer = config, data.prompts, data.tokenizer
        self.group = keys.get("num_generations", 1)
        self._eval_group = keys.get("num_generations_eval", self.group)
        self.batch_rows = padded_rows(
            config.data.batch_size, config.microbatches, setup.mesh.row_shards
        )
        self.evaluates, chats = bool(self.prompts.held_out), self.prompts.has_chats
        self.sampling = {
            "temperature": keys["temperature"],
            "top_k": keys.get("top_k") or None,
            "top_p": keys["top_p"] if keys.get("top_p", 1) < 1 else None,
        }
        # The devices may have no room for gathered weights.
        self.sharded = config.zero.stage == 3 or _is_laid_out_anew(setup.devices)
        self._rows = _footprint(config, model, setup.devices).rows if config.memory else None
        self._answer_length = keys["max_completion_length"]
        self._prompt_length = max(len(prompt.tokens) for prompt in self.prompts)
        self._end_ids = [i for i in self.tokenizer.end_ids(chats) if i < model.vocab_size]
        sparse = sum(layer.num_experts > 0 for layer in model.layers)
        self._route_widths = [getattr(model.router, "k", 0)] * sparse
        self.info = {
            "held_out": held_out_digest(self.prompts),
            "name": self.prompts.name,
            "fingerprint": self.prompts.fingerprint,
            "tokenizer": "tokenizer.json",
            "bos_id": self.tokenizer.plain.bos_id,
            "eos_id": self.tokenizer.plain.eos_id,
            "reading": DATA_VERSION,
            "date": data.date,
            "on_policy": True,
        }
        if chats:
            with suppress(UsageError):  # a template need not know tools
                self.info["answer_end_id"] = self.tokenizer.chat.end_id
                self.info["call_end_id"] = self.tokenizer.chat.call_end_id

    def draw(self, policy: Any, number: int) -> Rollouts:
        """Sample the answers of the run's `number`-th batch, counted from 0."""
        count = self.config.data.batch_size // self.group
        prompts = self.prompts.take(number * count, count, self.config.seed)
        return self._sample(policy, prompts, self.group, _TRAINING, number)

    def held_out(self, policy: Any) -> Iterator[Rollouts]:
        """Sample the held-out prompts' answers a batch at a time, with the same seeds each time."""
        prompts, n = self.prompts.held_out, self._eval_group
        count = max(self.config.data.batch_size // n, 1)
        for start in range(0, len(prompts), count):
            yield self._sample(policy, prompts[start : start + count], n, _HELD_OUT, start, count)

    def pack(self, rollouts: Rollouts, **values: Shaped[np.ndarray, " answers"]) -> AnyBatch:
        """Lay out a row for each answer, from position 0. `values` have one entry per answer."""
        shape, places = (self.batch_rows, self.config.data.seq_len), self.rows_of(rollouts)
        tokens, labels = np.zeros(shape, np.int32), np.full(shape, -100, np.int32)
        mask, logprobs = np.zeros(shape, bool), np.zeros(shape, np.float32)
        routes = [np.zeros((*shape, k), np.int16) for k in self._route_widths if self.replays]
        for row, prompt, answer in zip(places, *rollouts, strict=True):
            inputs = [*prompt.tokens, *answer.tokens[:-1]]
            real, scored = slice(len(inputs)), slice(len(prompt.tokens) - 1, len(inputs))
            tokens[row, real], mask[row, real] = inputs, True
            labels[row, scored], logprobs[row, scored] = answer.tokens, answer.logprobs
            for layer, chosen in zip(routes, answer.routes, strict=False):
                layer[row, real] = chosen
        batch = {"tokens": tokens, "labels": labels, "mask": mask, "sampler_logprobs": logprobs}
        for name, given in values.items():
            batch[name] = np.zeros(self.batch_rows, given.dtype)
            batch[name][places] = given
        return batch | ({"routes": routes} if routes else {})

    def rows_of(self, rollouts: Rollouts) -> Int[np.ndarray, " answers"]:
        """Return each answer's row. Its microbatch does not depend on the mesh's padding."""
        microbatches = self.config.microbatches
        share = math.ceil(self.config.data.batch_size / microbatches)
        blocks, places = np.divmod(np.arange(len(rollouts.samples)), share)
        return blocks * (self.batch_rows // microbatches) + places

    def show(self, rollouts: Rollouts, i: int) -> Record:
        """Describe answer `i` as text, for `samples.jsonl`."""
        return {
            "prompt": self.tokenizer.decode(rollouts.prompts[i].tokens, special=True),
            "completion": self.tokenizer.decode(rollouts.samples[i].tokens.tolist()),
            "finished": bool(rollouts.samples[i].finished),
        }

    def batch_shapes(self, step: int) -> AnyBatch:
        return self.pack(Rollouts([], []))

    def summary(self) -> Iterator[str]:
        prompts = self.prompts
        yield (
            f"Data: {prompts.name} (fingerprint {self.info['fingerprint'][:8]}); "
            f"{len(prompts.train):,} prompts to train on, {len(prompts.held_out):,} held out"
        )
        yield (
            f"  a batch has {self.config.data.batch_size:,} answers, {self.group:,} to each "
            f"prompt, of up to {self._answer_length:,} tokens"
        )
        if any(isinstance(prompt.value, str) for prompt in prompts):
            yield (
                '  a "prompt" that is a string is continued as it is; data.prompt_key = "prompt" '
                "puts it in the chat template"
            )
        if "completion" in prompts.column_names:
            yield '  the column "completion" is not trained on; objective=sft would do that'

    def examples(self) -> Iterator[str]:
        yield f"A prompt of {self.prompts.name}, as the model reads it:"
        yield self.tokenizer.decode(self.prompts.train[0].tokens, special=True)

    def _sample(
        self, policy: Any, prompts: Sequence[Prompt], n: int, stream: int, at: int, count: int = 0
    ) -> Rollouts:
        """Sample `n` answers each. Filling up to `count` prompts spares a second compile."""
        fillers = max(count - len(prompts), 0)
        samples = sample(
            policy,
            [prompt.tokens for prompt in prompts] + [prompts[0].tokens[:1]] * fillers,
            n=n,
            max_new_tokens=[self._answer_length] * len(prompts) + [1] * fillers,
            max_prompt_length=self._prompt_length,
            eos_id=self._end_ids,
            seed=int(np.random.SeedSequence([self.config.seed, stream, at]).generate_state(1)[0]),
            rows=self._rows,
            sharded=self.sharded,
            **self.sampling,
        )
        return Rollouts([p for p in prompts for _ in range(n)], samples[: len(prompts) * n])


def refuse_unread_keys(config: Config) -> None:
    """Refuse the keys of `[data]` that only supervised data uses."""
    data = config.data
    refused = {
        "data.train_on": (data.train_on, "only the sampled answer is scored"),
        "data.text_key": (data.text_key != DataConfig().text_key, "data.prompt_key names a prompt"),
        'data.too_long = "cut"': (data.too_long == "cut", "a prompt is never cut"),
    }
    for setting, (given, reason) in refused.items():
        if given:
            raise UsageError(f"{setting} does not apply to sampled answers: {reason}. Remove it.")


def _is_laid_out_anew(devices: Mesh) -> bool:
    """Tell whether the sampler's mesh, which has no pipeline, moves weights to other devices."""
    return MeshShape.of(devices).pipeline > 1


def _footprint(config: Config, model: TransformerConfig, devices: Mesh) -> Footprint:
    count = max(config.data.batch_size, config.objective.given().get("num_generations_eval", 1))
    memory, length = config.memory or device_memory(devices), config.data.seq_len + 1
    return footprint(model, DTYPES[config.precision], devices, count, length, memory)


def length_metrics(samples: Sequence[Sample]) -> Record:
    """Return the answers' mean length, and the share of them that hit the limit."""
    return {
        "completion_length": sum(len(each.tokens) for each in samples) / len(samples),
        "frac_truncated": sum(not each.finished for each in samples) / len(samples),
    }


def _choose_steps(setup: Setup, prompts: Prompts, per_batch: int, updates: int) -> None:
    """Choose the steps and the schedule, for batches that are each used for `updates` steps."""
    choices, batches = setup.choices, len(prompts.train) / per_batch
    if choices.automatic and choices.is_open("epochs"):
        choices.choose({"steps": math.ceil(batches) * updates}, "one epoch")
    if epochs := choices.config.epochs:
        whole = math.ceil(round(epochs * batches, 6)) * updates
        choices.epochs(whole / epochs, resumed=bool(setup.earlier))
    if choices.automatic:
        if updates > 1 and prompts.held_out:
            every = min(math.ceil(choices.config.steps / updates / 5), 250) * updates
            choices.choose({"eval_every": every}, "a whole number of batches")
        choices.schedule(evaluates=bool(prompts.held_out))
    for key in ("steps", "save_every", *["eval_every"] * bool(prompts.held_out)):
        if (value := getattr(choices.config, key)) % updates:
            raise UsageError(
                f"{key} = {value} must be a multiple of objective.num_iterations = {updates}, as a "
                f"run is saved only between batches. Use {value + -value % updates}."
            )
