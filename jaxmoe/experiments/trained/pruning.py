"""Pruning a finished model to the experts that are most salient on some data (REAP)."""

import dataclasses
import functools
import gc
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxmoe.data.batches import Rows
from jaxmoe.data.hub import hub_data, public_name
from jaxmoe.errors import UsageError, check_choice, check_count
from jaxmoe.experiments.command import shell_command, train_command
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.config.loading import dotted_items
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.trained.calibration import are_pairs, calibration_rows, equal_mixture
from jaxmoe.experiments.trained.evaluation import Evaluation, score
from jaxmoe.experiments.trained.export import check_exportable, export_model
from jaxmoe.experiments.trained.loading import as_run, default_precision
from jaxmoe.experiments.trained.preferences import PairEvaluation
from jaxmoe.experiments.trained.saliency import (
    ExpertUsage,
    count_tokens,
    describe_sample,
    equal_saliency,
    measure_experts,
)
from jaxmoe.experiments.trained.saved_run import Step, saved_run
from jaxmoe.experiments.trained.sources import READING_KEYS
from jaxmoe.models import TransformerConfig, from_hf, read_config, read_source
from jaxmoe.models.hf.assets import copied_notice
from jaxmoe.models.hf.card import CARD, card_notice, with_card
from jaxmoe.models.hf.destination import check_destination
from jaxmoe.models.hf.families import Settings
from jaxmoe.models.hf.files import CONFIG, PathOrName, list_tensors, read_json
from jaxmoe.models.hf.hub import locate
from jaxmoe.models.hf.pruning import Kept, check_tensors, pruned_checkpoint, pruned_settings
from jaxmoe.models.hf.save import Tensors, write_rewritten
from jaxmoe.models.hf.serving import serving_notices
from jaxmoe.models.inference import InferenceModel, default_mesh, shard_for_inference
from jaxmoe.models.pruning import choose_experts, mask_experts, pruned_config
from jaxmoe.models.weights import abstract_model, weight_shapes

TOKENS = 2**18  # of each source, for the scores. The loss takes up to a quarter as many.
LEAST_CHANGE = 1e-4  # in a loss, for it to count. It is the last digit that is printed.
_SETTINGS = ("precision", "kernel", "lora.quantize", "lora.offload")
# The forward KL, since the pruned model should again predict all that the original does.
_HEALING = {"objective": "distill", "objective.beta": 0, "lora.rank": 16}


def _equal_load(usages: Sequence[ExpertUsage]) -> list[np.ndarray]:
    """Return the share of the tokens that each expert serves, averaged over the sources."""
    return [*np.mean([np.divide(usage.load, usage.tokens) for usage in usages], axis=0)]


SCORES: dict[str, Callable[[Sequence[ExpertUsage]], list[np.ndarray]]] = {
    "saliency": equal_saliency,
    "load": _equal_load,
}


class Pruned(NamedTuple):
    """The result of `jaxmoe prune`. Each pair is before and after.

    Attributes:
        kept: The original numbers of the experts that each layer keeps.
        losses: The cross-entropy on the held-out part of each source.
        tokens: How many tokens each of those losses is over.
        better: The losses with another of `SCORES`, by its name, if their mean is lower.
        parameters: The model's, without prediction layers.
        sizes: The bytes of all the tensors in the files.
        healing: The shell commands that distil the original into the pruned model and export the
            result. There are none if all the data is preference pairs.
    """

    kept: Kept
    losses: dict[str, tuple[float, float]]
    tokens: dict[str, int]
    better: dict[str, dict[str, float]]
    parameters: tuple[int, int]
    sizes: tuple[int, int]
    healing: list[str]


def prune_model(
    run_or_model: PathOrName,
    out: PathOrName,
    data: Sequence[PathOrName],
    experts: int,
    *,
    by: str = "saliency",
    **options: Any,
) -> Pruned:
    """Write a model with each layer's best `experts`, `by` their saliency (REAP) or their load.

    `options` are those of `Pruner`.
    """
    check_choice("--by", by, SCORES)
    check_destination(out)
    pruner = Pruner(run_or_model, data, experts, **options)
    usages = pruner.measure()
    kept = choose_experts(pruner.model, SCORES[by](usages), experts)
    for line in _unused_notices(usages, kept):
        pruner.say(line)
    before, after = pruner.evaluate({}), pruner.losses(kept)
    losses = {name: (each.loss, after[name]) for name, each in before.items()}
    tokens = {name: each.tokens for name, each in before.items()}
    better = {}
    for other in SCORES.keys() - {by}:
        found = pruner.losses(choose_experts(pruner.model, SCORES[other](usages), experts))
        if sum(after.values()) - sum(found.values()) >= LEAST_CHANGE:
            better[other] = found
    parameters = _parameters(pruner.model), _parameters(pruned_config(pruner.model, experts))
    sizes = pruner.write(out, kept, by)
    return Pruned(kept, losses, tokens, better, parameters, sizes, pruner.healing_commands(out))


class Pruner:
    """A model with the data to prune it for. Its weights are read at their first use.

    Args:
        run_or_model: As in `load`.
        data: Each path is a source. They are read and split as `jaxmoe train` would.
        experts: How many a layer is to keep. It is checked before any weight is downloaded.
        tokens: The most tokens of each source that are measured.
        mesh: By default the one that is set, or else one device.
        step: A run's checkpoint, or "best". By default the newest.
        revision: A hub model's branch, tag or commit.
        overrides: `precision`, `kernel`, `lora.quantize`, `lora.offload` and keys of `[data]`.
        say: Gets lines on what is read, measured and written.

    Attributes:
        model: The architecture, with the prediction layers that can be measured.
        measured: A random sample of each source's training rows.
        held_out: A sample of each source's held-out rows, which are from other documents.
    """

    def __init__(
        self,
        run_or_model: PathOrName,
        data: Sequence[PathOrName],
        experts: int,
        *,
        tokens: int = TOKENS,
        mesh: Mesh | None = None,
        step: Step | None = None,
        revision: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        say: Say = lambda _: None,
    ) -> None:
        check_count("tokens", tokens)
        self.name, self.mesh, self.say = os.fspath(run_or_model), mesh or default_mesh(), say
        self._paths = [*{os.path.realpath(path): _pinned(path) for path in data}.values()]
        self._given, self._mixes = _checked(overrides or {}), False
        if run := as_run(run_or_model, step, revision):
            self._open_run(run, step, experts)
        else:
            self._open_model(revision, experts)
        precision = default_precision(run_or_model, self._run and self._run.step, self.mesh)
        usual = {"init": self.name, "precision": precision}
        usual |= equal_mixture(self._paths, self._mixes)
        self._config = load_config(None, usual | self._given)
        self.measured, self.held_out = calibration_rows(
            self._config, self._paths, self.model, self._source, self._run, self.mesh, tokens, say
        )

    def measure(self) -> list[ExpertUsage]:
        """Measure the experts on each source."""
        for name, rows in self.measured.items():
            self.say(describe_sample(name, rows))
        return [measure_experts(self._placed, rows) for rows in self.measured.values()]

    def losses(self, kept: Kept, rows: Mapping[str, Rows] | None = None) -> dict[str, float]:
        """Return the loss on each source's held-out rows, or on `rows`, with the `kept` experts."""
        return {name: each.loss for name, each in self.evaluate(kept, rows).items()}

    def evaluate(
        self, kept: Kept, rows: Mapping[str, Rows] | None = None
    ) -> dict[str, Evaluation | PairEvaluation]:
        """Do as `losses` does, and count the tokens too."""
        placed = self._placed
        model = nnx.merge(placed.graph, jax.tree.unflatten(placed.structure, placed.arrays))
        arrays = jax.tree.leaves(nnx.state(mask_experts(model, kept)))
        arrays = jax.device_put(arrays, [array.sharding for array in placed.arrays])
        masked = dataclasses.replace(placed, arrays=arrays)
        return {name: score(masked, part) for name, part in (rows or self.held_out).items()}

    def write(self, out: PathOrName, kept: Kept, by: str) -> tuple[int, int]:
        """Free the weights, and write the pruned model. Return its bytes before and after."""
        vars(self).pop("_placed", None)
        gc.collect()  # Flax's filters leave cycles, which would keep the weights
        sizes: Counter[str] = Counter()

        def counted(tensors: Tensors, when: str) -> Tensors:
            for name, tensor in tensors:
                sizes[when] += tensor.nbytes
                yield name, tensor

        def rewrite(settings: Settings, tensors: Tensors) -> tuple[Settings, Tensors]:
            settings, tensors = pruned_checkpoint(settings, counted(tensors, "before"), kept)
            return settings, counted(tensors, "after")

        facts = {
            "chosen by": by,
            "data": ", ".join(map(public_name, self._paths)),
            "tokens": count_tokens(*self.measured.values()),
            **{f"experts kept in layer {layer}": rows.tolist() for layer, rows in kept.items()},
        }
        carded = functools.partial(with_card, base=self.name, made="Pruned", facts=facts)
        if self._run:
            export_model(self._run, Path(out), None, self.say, rewrite, carded)
            if len(read_source(out).prediction_layers) > self.model.mtp_layers:
                self.say(
                    "The run only carries its base's prediction layers, so they kept their first "
                    "experts. To have those measured too, export the run and prune the export."
                )
        else:
            write_rewritten(self._folder, carded(self._source), out, rewrite)
            copied = copied_notice(name for name, _ in self._source.assets if name != CARD)
            notices = copied, card_notice(self._source), *serving_notices(read_source(out))
            for line in filter(None, notices):
                self.say(line)
        return sizes["before"], sizes["after"]

    def healing_commands(self, out: PathOrName) -> list[str]:
        """Return the commands that train `out` to predict as the original does, and export that.

        They write beside `out`. Distillation reads no preference pairs, so those are left out.
        """
        if not (paths := [path for path, rows in self.measured.items() if not are_pairs(rows)]):
            return []
        if len(paths) < len(self.measured):
            self.say("Healing would leave out the preference pairs, as distillation reads none.")
        given = equal_mixture(paths, self._mixes) | self._given
        if any(map(are_pairs, self.held_out.values())):
            given.pop("data.eval_path", None)
        teacher = {"objective.teacher": self.name, **self._version}
        if quantize := self._given.get("lora.quantize"):
            teacher["objective.teacher_quantize"] = quantize
        lora = self._run and self._run.config.lora
        held = {"lora.quantize": lora.quantize} if lora and lora.quantize else {}
        keys = {"init": os.fspath(out), **given, **_HEALING, **held, **teacher}
        stem = Path(out) if Path(out).name else Path(out).resolve()
        run, healed = Path(f"{stem}-healing"), Path(f"{stem}-healed")
        return [train_command(None, keys, None, run), shell_command("export", run, healed)]

    def _open_run(self, run: Path, step: Step | None, experts: int) -> None:
        unread = saved_run(run, step, weights=False)
        pruned_config(unread.model, experts)
        check_exportable(unread)
        self._run: Any = saved_run(run, unread.step)
        self.model, self._source, self._load = self._run.model, self._run.source, self._run.load
        self._version: dict[str, Any] = {"objective.teacher_step": self._run.step}
        read = self._run.config.data.model_dump(include={*READING_KEYS}, exclude_defaults=True)
        # The run's keys may be meant for other data, and a mixture's records may lack them.
        self._mixes = "answer_key" in read and "data.answer_key" not in self._given
        self._given = {f"data.{key}": value for key, value in read.items()} | self._given

    def _open_model(self, revision: str | None, experts: int) -> None:
        _, self._folder, commit = locate(self.name, revision)
        pruned_config(read_config(self.name, revision=commit), experts)
        settings = read_json(self._folder / CONFIG)
        pruned_settings(settings, experts)
        self._run, self._source = None, read_source(self.name, revision=commit)
        check_tensors(settings, list_tensors(self._folder))
        predicting: dict[str, Any] = {"mtp_layers": len(self._source.prediction_layers)}
        self.model = dataclasses.replace(self._source.config, **predicting)
        self._load = functools.partial(from_hf, self.name, revision=commit, **predicting)
        self._version = {"objective.teacher_revision": commit} if commit else {}

    @functools.cached_property
    def _placed(self) -> InferenceModel:
        config = self._config
        options = config.lora.given("rank") if config.lora else {}
        router: Any = self.model.router
        if getattr(router, "capacity", None):  # the pruned model, like any export, has none
            options["router"] = dataclasses.replace(router, capacity=None)
        options |= {"dtype": config.precision, "kernel": config.kernel, "packed": True}
        model = mask_experts(self._load(self.mesh, **options), {})
        return shard_for_inference(model, self.mesh, splits_rows=True)


def _pinned(path: PathOrName) -> str:
    """Name a hub data set's commit, so that healing reads the same files."""
    data = hub_data(os.fspath(path))
    return str(data.pinned()) if data else os.fspath(path)


def _checked(overrides: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(dotted_items(overrides))
    for key in given:
        reads_data = key.startswith("data.") and key not in ("data.path", "data.sources")
        if not (reads_data or key in _SETTINGS):
            raise UsageError(
                f"{key} cannot be set in pruning. It takes {', '.join(_SETTINGS)} and the keys "
                "that say how --data is read, such as data.seq_len."
            )
    return given


def _unused_notices(usages: Sequence[ExpertUsage], kept: Kept) -> Iterator[str]:
    unused = np.sum([usage.load for usage in usages], axis=0) == 0
    if unused.any():
        yield f"No token chose {unused.sum():,} of the {unused.size:,} experts, so those go first."
    if staying := np.take_along_axis(unused, np.stack([*kept.values()]), axis=1).sum():
        yield f"{staying:,} of them stay, with no evidence. Give more varied data, or keep fewer."


def _parameters(config: TransformerConfig) -> int:
    shapes = weight_shapes(abstract_model(dataclasses.replace(config, mtp_layers=0)))
    return sum(map(math.prod, shapes.values()))
