"""Loading a run's model from a checkpoint and, under LoRA, from its base model."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.errors import RunError, UsageError, check_choice, either, some
from jaxmoe.experiments.config import Config, build, load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.saved import Scores, saved_config, saved_scores
from jaxmoe.experiments.trained.base import load_base, with_adapters
from jaxmoe.experiments.trained.export_files import trained_source
from jaxmoe.experiments.trained.stage import Stage
from jaxmoe.layers import Fp32Param
from jaxmoe.layers.adapter import is_base
from jaxmoe.layers.offload import offload_base
from jaxmoe.layers.packed import widening_to
from jaxmoe.layers.state import path_name, variables
from jaxmoe.models import Source, Transformer, TransformerConfig, read_source
from jaxmoe.models.config import Storage
from jaxmoe.models.hf.load import check_options
from jaxmoe.models.storage import QUANTIZE, copying_reader, stored_like, with_packed_shapes
from jaxmoe.models.weights import WEIGHT, abstract_model, assemble, weight_shapes
from jaxmoe.training.precision import is_float
from jaxmoe.training.state.base import check_fingerprints, fingerprints
from jaxmoe.utils.dtypes import DTYPES

_MAX_READS = 50  # attempts, while a live run keeps replacing its checkpoint
# The endings of the tensors that a model of any dtype holds in fp32.
_ALWAYS_FP32 = ("e_score_correction_bias", ".gate.weight", "A_log", "dt_bias", ".D")

Step = int | Literal["best"]


@dataclass(frozen=True)
class SavedRun:
    """One checkpoint of a run.

    Attributes:
        config: The config that the run had at `step`.
        model: Its model's config.
        init: The `init` model's config and tokenizer files.
        arrays: The weights, and the fingerprints of LoRA's base, if they were asked for.
        scores: The first and the best held-out loss up to `step`.
    """

    folder: RunFolder
    step: int
    config: Config
    model: TransformerConfig
    init: Source | None
    arrays: dict[str, dict[str, np.ndarray]] = field(repr=False, compare=False)
    scores: Scores

    @functools.cached_property
    def source(self) -> Source:
        """Return the tokenizer and config files, updated for what the run changed."""
        return trained_source(self.init, self.model, self.folder, self.config)

    @functools.cached_property
    def stage(self) -> Stage | None:
        """Return what the run keeps of the run that it started from, if there was one."""
        return Stage.of(self.folder)

    @property
    def configs(self) -> list[Config]:
        """Return the config of each stage that made the model, oldest first."""
        return [*(self.stage.configs if self.stage else ()), self.config]

    def cautions(self) -> Iterator[str]:
        """Yield a line if the run had learned nothing by this step, for whoever uses the model."""
        if self.scores.never_fell:
            yield (
                f"Up to step {self.step}, the held-out score of {self.folder.path} never beat that "
                "of the model that it started from."
            )

    @property
    def original(self) -> Source | None:
        """Return `init`, but with the config files of the model that the first stage began with."""
        return self.stage.original if self.stage else self.init

    @property
    def keeps_base(self) -> bool:
        """Tell whether LoRA's base is in the run's folder, as it came from another run."""
        return bool(self.config.lora and self.stage and not self.stage.lineage.base)

    @property
    def base_fix(self) -> str:
        """Say what to do about a base that is missing, or is another."""
        if self.keeps_base:
            return f"Restore {self.folder.first_weights}."
        model = "the base's folder" if self.stage else "the model that the run started from"
        return f"Set init in {self.folder.config} to {model}."

    def exact_model(self) -> Transformer:
        """Return the model with no weight rounded, for merging. LoRA's base stays packed."""
        if not self.config.lora:
            return self.stored_model()
        # The narrowest dtype that holds the weights which are not packed.
        mixed = any(not name.endswith(_ALWAYS_FP32) for name, _ in self.source.other_dtypes)
        exact = "fp32" if mixed else self.source.dtype
        exact = self.stage.dtype if self.stage and self.keeps_base else exact
        return widening_to(self.load(dtype=exact, offload=False), DTYPES[self.config.precision])

    def stored_model(self) -> Transformer:
        """Return the model with the checkpoint's NumPy arrays. LoRA's base has only shapes."""
        model, saved = self.shapes(), self.arrays
        model.source = self.source
        values = saved["params"] | saved["state"]
        stored = variables(model, nnx.All(WEIGHT, nnx.Not(is_base)))
        weights = {path_name(path): weight for path, weight in stored.items()}
        for name in sorted(weights.keys() | saved["params"].keys()):
            if (
                name not in weights
                or name not in values
                or values[name].shape != weights[name].shape
            ):
                raise UsageError(
                    f"The checkpoint does not match its model at {name}. "
                    f"Undo any edit in {self.folder.path}."
                )
            weights[name].set_value(values[name])
        return model

    def shapes(self, quantize: str | None = None) -> Transformer:
        """Return the model that `load` gives, with shapes in place of arrays."""
        self._check_quantize(quantize)
        if self.config.lora:
            return build.with_adapter_shapes(self.config, abstract_model(self.model))
        return with_packed_shapes(abstract_model(self.model), quantize)

    def load(
        self,
        mesh: Mesh | None = None,
        *,
        dtype: str = "fp32",
        packed: bool = False,
        quantize: str | None = None,
        offload: bool | None = None,
        **options: Any,
    ) -> Transformer:
        """Return the model, with any adapters unmerged. The arguments are as in `jaxmoe.load`."""
        del packed  # LoRA's base always is, and a checkpoint's own weights never are
        check_choice("dtype", dtype, DTYPES)
        self._check_quantize(quantize)
        if self.config.lora and offload not in (None, bool(self.config.lora.offload)):
            other = dataclasses.replace(self, config=self.config.replace({"lora.offload": offload}))
            return other.load(mesh, dtype=dtype, **options)
        model = self._with_options(options)
        # The base's fingerprints hold only for the run's rounding and its stacks. For others, it is
        # loaded and checked in fp32 first, and then converted.
        if self.config.lora and self._rounds_alike(dtype) and "stack_breaks" not in options:
            return self._load_lora(mesh, dtype, options)
        if self.config.lora:
            exact = self._load_lora(mesh, "fp32", {})
            model = build.with_adapter_shapes(self.config, stored_like(exact, model.config))
        else:
            exact, model = self.stored_model(), with_packed_shapes(model, quantize)
        if offload or (self.config.lora and self.config.lora.offload):
            offload_base(model)
        model.source = exact.source
        return assemble(model, copying_reader(exact, model), mesh, DTYPES[dtype])

    def base_config(self) -> Config:
        """Return the config that names LoRA's base: the folder's, in case the base has moved."""
        latest = load_config(self.folder.config)
        config = (
            latest.model_copy(update={"lora": self.config.lora}) if latest.init else self.config
        )
        return self.stage.base_config(config) if self.stage else config

    def _check_quantize(self, quantize: str | None) -> None:
        check_choice("quantize", quantize, QUANTIZE)
        if quantize and self.config.lora and quantize != self.config.lora.quantize:
            raise UsageError(
                f"The adapters of {self.folder.path} were trained on a base that was not in "
                f"{quantize}. To quantise the model that they make, export the run first."
            )

    def _with_options(self, options: dict[str, Any]) -> Transformer:
        """Return the abstract model with `options`, which must not add or drop weights."""
        check_options(options)
        model = abstract_model(dataclasses.replace(self.model, **options))
        stored = model if model.config == self.model else abstract_model(self.model)
        if changed := weight_shapes(model).keys() ^ weight_shapes(stored).keys():
            raise UsageError(
                f"The options would add or drop weights of {self.folder.path}: "
                f"{some(sorted({key.name for key in changed}))}. Keep its mtp_layers, and its "
                "router's selection bias or lack of one."
            )
        return model

    def checked_base(self, mesh: Mesh | None, dtype: str, options: dict[str, Any]) -> Transformer:
        """Read LoRA's base, and check that it is the one on which the adapters were trained."""
        assert self.init
        own = build.model_options(self.config, self.model)
        stacking = {"stack_breaks": self.model.stack_breaks, "mtp_layers": self.model.mtp_layers}
        same_stacks = all(options.get(key, value) == value for key, value in stacking.items())
        if not (checkable := same_stacks and (dtype == "fp32" or self._rounds_alike(dtype))):
            self.checked_base(mesh, "fp32", {})
        read = mesh, dtype, own | options, self.base_fix
        if self.stage:
            base = self.stage.load_base(self.base_config(), *read)
        else:
            base = load_base(self.base_config(), self.init, *read)
        if checkable:
            self._check_base(base, self.base_fix)
        return base

    def _rounds_alike(self, dtype: str) -> bool:
        return "fp16" not in {dtype} ^ {self.config.precision}

    def _load_lora(self, mesh: Mesh | None, dtype: str, options: dict[str, Any]) -> Transformer:
        """Read LoRA's base, and add the checkpoint's adapters in float32."""
        self.stored_model()  # checks the adapters' names and shapes
        base = self.checked_base(mesh, dtype, options)
        model = with_adapters(base, self.config, self.arrays["params"], mesh)
        model.source = dataclasses.replace(self.source, carried=(base.source or Source()).carried)
        return model

    def _check_base(self, base: Transformer, fix: str) -> None:
        params = {path_name(path): param for path, param in variables(base, nnx.Param).items()}
        precision = DTYPES[self.config.precision]

        def as_held(name: str, x: jax.Array) -> jax.Array:
            # Only fp16 changes a fingerprint, and any other cast would only copy the array.
            cast = is_float(x) and not isinstance(params[name], Fp32Param)
            return x.astype(precision) if cast and precision == DTYPES["fp16"] else x

        found = jax.jit(lambda arrays: fingerprints(arrays, params, precision, as_held))
        arrays = {name: param.get_value() for name, param in params.items()}
        check_fingerprints(found(arrays), self.arrays["base"], fix)


def saved_run(
    run: str | os.PathLike[str], step: Step | None = None, *, weights: bool = True
) -> SavedRun:
    """Read the checkpoint of `step` in the run folder `run`, by default the newest intact one.

    The default of a run that has stopped early is its best step.

    A live run deletes old checkpoints. So all that is needed is read at once, and the reading
    starts again if the checkpoint goes meanwhile.
    """
    folder = RunFolder(Path(run).expanduser())
    folder.read_info()
    checkpoints = Checkpoints(folder.checkpoints)
    for _ in range(_MAX_READS):
        steps = checkpoints.steps()
        try:
            saved = _read_step(folder, checkpoints, step, weights)
        except Exception:  # Orbax raises nothing narrower for a file that is gone.
            if checkpoints.steps() == steps:
                raise
        else:
            if saved.step in checkpoints.steps():
                return saved
    raise RunError(
        f"{run} replaced its checkpoint {_MAX_READS} times while it was being read. Wait until "
        "the run ends, or resume it with a larger save_every or keep_checkpoints."
    )


def _read_step(
    folder: RunFolder, checkpoints: Checkpoints, step: Step | None, weights: bool
) -> SavedRun:
    run = folder.path
    if not (steps := checkpoints.steps()):
        raise UsageError(f"{run} has no checkpoint yet. Train it with --save-every above 0.")
    if step == "best" and not (step := saved_scores(checkpoints, checkpoints.newest()).best_step):
        raise UsageError(
            f"{run} has no best step: none was saved with a held-out loss. Use {either(steps)}."
        )
    if step is not None and step not in steps:
        raise UsageError(f"{run} has no checkpoint of step {step}, only of {either(steps)}.")
    if step is None:
        step = checkpoints.newest()
        scores = saved_scores(checkpoints, step)
        if scores.best_step in steps and scores.stops(saved_config(checkpoints, step)):
            step = scores.best_step
    config = saved_config(checkpoints, step)
    arrays = checkpoints.read(step, ("params", "state", "base")) if weights else {}
    return SavedRun(folder, step, *open_run(run, config), arrays, saved_scores(checkpoints, step))


def open_run(
    path: str | os.PathLike[str], config: Config | None = None
) -> tuple[Config, TransformerConfig, Source | None]:
    """Read a run's config, unless a checkpoint's is given, its model's, and the `init` files."""
    folder = RunFolder(Path(path))
    if "model" in folder.own_parts():
        raise UsageError(
            f"{path} was trained with its own model, which the folder does not hold. In Python, "
            "result.trainer.model(result.state) is the trained one, where result is from "
            "train(..., resume=True)."
        )
    config = config or load_config(folder.config)
    source = imported = None
    if config.init and (stage := Stage.of(folder)):
        source, imported = stage.source, stage.model
    elif config.init:
        source = read_source(folder.source)
        imported = source.config
    model = build.model_config(config, imported)
    # Without LoRA, the weights are the checkpoint's, however those of `init` were stored.
    return config, model if config.lora else dataclasses.replace(model, storage=Storage()), source
