"""Starting a stage: reading the earlier run's checkpoint, and keeping what the new run needs."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from safetensors import SafetensorError

from jaxmoe.errors import RunError
from jaxmoe.experiments.config import Config, build
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.trained.base import Adapters, base_model, find_base, holding
from jaxmoe.experiments.trained.saved_run import SavedRun
from jaxmoe.experiments.trained.stage import Lineage, Stage, Weights, tensor_name
from jaxmoe.layers import Fp32Param, RouterBias
from jaxmoe.layers.adapter import SUFFIX, is_adapter
from jaxmoe.layers.state import path_name, variables
from jaxmoe.models import Transformer
from jaxmoe.models.hf.assets import GENERATION
from jaxmoe.models.hf.files import CONFIG, write_tensors
from jaxmoe.models.hf.save import cast_tensor
from jaxmoe.models.merging import merged_reader
from jaxmoe.models.weights import (
    Key,
    abstract_model,
    weight_locations,
    weight_reader,
    weight_shapes,
)
from jaxmoe.utils.dtypes import DTYPES


class NewStage(Stage):
    """A stage whose own folder is not written yet, so it reads the earlier run's.

    Attributes:
        earlier: That run's checkpoint.
    """

    def __init__(self, earlier: SavedRun, continues: bool) -> None:
        """Start from `earlier`. If it `continues`, that run's adapters train on, unmerged."""
        self.earlier, self._continues = earlier, continues
        base = revision = None
        if continues and not earlier.keeps_base:
            base, revision = base_model(earlier.base_config())
        files = dict(earlier.original.assets) if earlier.original else {}
        before = earlier.stage.lineage.configs if earlier.stage else []
        lineage = Lineage(
            step=earlier.step,
            configs=[*before, earlier.config.to_toml()],
            original={n: files[n].decode("utf-8-sig") for n in (CONFIG, GENERATION) if n in files},
            base=base,
            revision=revision,
            balance_coef=_balance_coef(earlier),
        )
        with warnings.catch_warnings(action="ignore"):  # of what that run's export would lack
            source = earlier.source
        source = dataclasses.replace(source, commit=revision)
        super().__init__(earlier.folder, lineage, source)

    def find_base(self) -> None:
        """Check that the base of the earlier run's adapters is there, and see how it is stored."""
        earlier = self.earlier
        if self.original and earlier.config.lora and not earlier.keeps_base:
            found = find_base(earlier.base_config(), self.original, earlier.base_fix)
            self.original = dataclasses.replace(self.original, storage=found.storage)
            self.source = dataclasses.replace(self.source, carried=found.carried)

    def weights(self, config: Config) -> Weights:
        """Return a reader of the earlier run's model, with its adapters merged.

        Half precision rounds to nearest, which would erase updates of under half a step. So unless
        the earlier run computed with just those values, they are first rounded stochastically.
        """
        if self._continues and self.earlier.stage:
            return self.earlier.stage.weights(self.earlier.config)
        read, model, dtype = self._merged, self._shapes(config), config.precision
        shapes, in_fp32 = weight_shapes(model), variables(model, nnx.Any(Fp32Param, RouterBias))
        exact = {key for key, path, _ in weight_locations(model) if path in in_fp32}
        added = shapes.keys() - weight_shapes(abstract_model(self.earlier.model)).keys()
        as_computed = not self.earlier.config.lora and self.earlier.config.precision == dtype

        def rounded(key: Key) -> np.ndarray:
            if key in added:  # a selection bias that the new router has
                return np.zeros(shapes[key], np.float32)
            weight = read(key).astype(DTYPES["fp32"], copy=False)
            if key in exact or (as_computed and not config.lora):
                return weight
            return cast_tensor(tensor_name(key), weight, dtype, stochastic=not as_computed)

        return rounded

    def adapters(self, config: Config) -> Adapters:
        """Return the earlier run's adapters, in this run's stacks. New tokens' rows are zero."""
        old, new = self.earlier.config.lora, config.lora
        if not (self._continues and old and new):
            return {}
        read = weight_reader(self.earlier.stored_model())
        model = build.with_adapter_shapes(config, self._shapes(config))
        arrays = {p: np.zeros(x.shape, np.float32) for p, x in variables(model, is_adapter).items()}
        rows = np.isin(sorted({*(new.tokens or ())}), old.tokens or ())
        for key, path, at in weight_locations(model):
            if key.name.endswith(f"{SUFFIX}/rows"):
                arrays[path][rows] = read(key) if old.tokens else 0
            elif path in arrays:
                arrays[path][at] = read(key)
        return {path_name(path): x for path, x in arrays.items()}

    def load_base(
        self, config: Config, mesh: Mesh | None, dtype: str, options: dict[str, Any], fix: str
    ) -> Transformer:
        if not self._continues:
            return super().load_base(config, mesh, dtype, options, fix)
        unset = {"stack_breaks": (), "mtp_layers": 0}  # or they would be the earlier run's
        return self.earlier.checked_base(mesh, dtype, unset | holding(config) | options)

    def save(self, folder: RunFolder, config: Config, reread: bool) -> None:
        """Fill the run's `source/`. `reread` says that its objective reads `init` again.

        Merged weights are kept, and not merged again, as another machine could round them
        differently.
        """
        try:
            # LoRA's export rereads its base, so the tensors that are not trained need no copy.
            carried = () if self.lineage.base else self.source.carried
            dataclasses.replace(self.source, carried=carried).save(folder.source)
            folder.lineage.write_text(self.lineage.model_dump_json(indent=2), "utf-8")
            if reread and (adapters := self.adapters(config)):
                _write(folder.first_adapters, adapters.items())
            if (reread or config.lora) and not self.lineage.base:
                read, keys = self.weights(config), weight_shapes(self._shapes(config))
                _write(folder.first_weights, ((tensor_name(key), read(key)) for key in keys))
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"Could not write {folder.source} ({error}). Check its free space, then start "
                "again with --resume."
            ) from None

    def close(self) -> None:
        """Free the host's copy of the earlier run's weights."""
        self.earlier.arrays.clear()
        self.__dict__.pop("_merged", None)

    @functools.cached_property
    def _merged(self) -> Weights:
        with jax.default_device("cpu"):  # the host's memory is larger than a device's
            read = merged_reader(self.earlier.exact_model())
        return jax.default_device("cpu")(read)

    def _shapes(self, config: Config) -> Transformer:
        return abstract_model(build.model_config(config, self.model))


def _balance_coef(run: SavedRun) -> float | None:
    """Return the run's coefficient. On its own samples it has none, so return the one before."""
    if run.config.loss.balance_coef or not run.folder.read_info()["data"].get("on_policy"):
        return run.config.loss.balance_coef
    if run.stage:
        return run.stage.lineage.balance_coef
    return run.init.training_balance_coef if run.init else None


def _write(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    folder.mkdir()
    write_tensors(folder, ((name, np.ascontiguousarray(x)) for name, x in tensors))
    for file in folder.glob("*.safetensors"):  # safetensors makes them owner-only
        file.chmod(folder.stat().st_mode & 0o666)
