"""A stage: a run that starts from another. Its folder keeps all that it needs of that run.

The earlier run may train on, drop the checkpoint or move. So beside the tokenizer and config files,
`source/` holds `stage.json`, and the starting weights or adapters if they are ever read again.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from jax.sharding import Mesh
from pydantic import BaseModel, Field

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config, build, load_config
from jaxmoe.experiments.config.syntax import parse_toml
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.trained.base import Adapters, holding, load_base, with_adapters
from jaxmoe.layers.offload import offload_base
from jaxmoe.models import Source, Transformer, TransformerConfig, read_source
from jaxmoe.models.config import Storage
from jaxmoe.models.hf.assets import read_assets
from jaxmoe.models.hf.files import CONFIG, StoredTensors, list_tensors, read_file
from jaxmoe.models.storage import filling_reader, with_packed_shapes
from jaxmoe.models.weights import Key, abstract_model, assemble
from jaxmoe.utils.dtypes import DTYPES

EMBEDDING = Key(None, "embed/embedding")
Weights = Callable[[Key], np.ndarray]


class Lineage(BaseModel, frozen=True, strict=True):
    """The content of `stage.json`.

    Attributes:
        step: The checkpoint of the run before this one.
        configs: Each earlier run's config, oldest first. Together they give the architecture.
        original: The text of the config files of the Hugging Face model that the first of them
            started from. It is empty if that run was from scratch.
        base: That model's name, if it is still the base of this run's adapters.
        revision: Its commit.
        balance_coef: The default of `loss.balance_coef`.
    """

    step: int
    configs: Annotated[list[str], Field(min_length=1)]
    original: dict[str, str]
    base: str | None
    revision: str | None
    balance_coef: float | None


class Stage:
    """The model that a stage starts from, as its own folder holds it.

    Attributes:
        source: The tokenizer and config files, as the earlier run's export would have them.
        original: The same, with the config files of `lineage.original`, if there are any.
        configs: The earlier runs' configs, oldest first.
    """

    def __init__(self, folder: RunFolder, lineage: Lineage, source: Source) -> None:
        self.folder, self.lineage, self.source = folder, lineage, source
        self.configs = [load_config(None, parse_toml(text)) for text in lineage.configs]
        files = dict(source.assets) | {n: text.encode() for n, text in lineage.original.items()}
        original = dataclasses.replace(source, assets=tuple(files.items()))
        self.original = original if lineage.original else None

    @staticmethod
    def of(folder: RunFolder) -> "Stage | None":
        """Read what a run keeps of the run that it started from, if there was one."""
        if not folder.lineage.is_file():
            return None
        source = Source(read_assets(folder.source))
        if "model_type" in source.settings:  # a model from scratch may fit no family
            source = read_source(folder.source)
        try:
            return Stage(folder, Lineage.model_validate_json(read_file(folder.lineage)), source)
        except (ValueError, UsageError):
            raise UsageError(f"{folder.lineage} is damaged. Restore it.") from None

    @property
    def model(self) -> TransformerConfig:
        """Return the architecture, without the settings that only shaped the earlier training."""
        model = self.original.config if self.original else None
        for config in self.configs:
            model = _without_training_settings(build.model_config(config, model))
        assert model
        return model if self.lineage.base else dataclasses.replace(model, storage=Storage())

    @property
    def dtype(self) -> str:
        """Return the dtype of the kept weights."""
        return self._kept(self.folder.first_weights)[tensor_name(EMBEDDING)].dtype

    def base_config(self, config: Config) -> Config:
        """Return `config` with `init` naming `lineage.base`, unless it names a copy of that."""
        if not self.lineage.base or Path(str(config.init), CONFIG).is_file():
            return config
        named = {"init": self.lineage.base, "revision": self.lineage.revision}
        return config.model_copy(update=named)

    def weights(self, config: Config) -> Weights:
        """Return a reader of the starting weights, for a stage that has no `lineage.base`."""
        tensors = self._kept(self.folder.first_weights)
        return lambda key: tensors[tensor_name(key)].read()

    def adapters(self, config: Config) -> Adapters:
        """Return the adapters that the run started with, if they are the earlier run's."""
        if config.init_adapters != "continue":
            return {}
        return {name: x.read() for name, x in self._kept(self.folder.first_adapters).items()}

    def load(self, config: Config, mesh: Mesh, fix: str, adapters: bool = True) -> Transformer:
        """Load the model that the run starts from. Without `adapters`, load only their base."""
        dtype = config.precision if config.lora else "fp32"
        base = self.load_base(config, mesh, dtype, build.model_options(config, self.model), fix)
        values = self.adapters(config) if adapters else {}
        return with_adapters(base, config, values, mesh) if values else base

    def load_base(
        self, config: Config, mesh: Mesh | None, dtype: str, options: dict[str, Any], fix: str
    ) -> Transformer:
        """Load the model without adapters. `options` are `from_hf`'s, and `fix` ends an error."""
        if self.original and self.lineage.base:
            return load_base(self.base_config(config), self.original, mesh, dtype, options, fix)
        options = holding(config) | options
        quantize, offload = options.pop("quantize"), options.pop("offload")
        model = abstract_model(dataclasses.replace(self.model, **options))
        model = with_packed_shapes(model, quantize)
        if offload:
            offload_base(model)
        model.source = self.source
        return assemble(model, filling_reader(self.weights(config), model), mesh, DTYPES[dtype])

    def _kept(self, folder: Path) -> StoredTensors:
        if not any(folder.glob("*.safetensors")):
            raise UsageError(
                f"{folder} is missing or empty. It held the {folder.name} that the run started "
                "from, which no checkpoint has. Restore it."
            )
        return list_tensors(folder)


def tensor_name(key: Key) -> str:
    """Name a kept weight. Stored runs depend on it."""
    return key.name if key.layer is None else f"layers/{key.layer}/{key.name}"


def _without_training_settings(model: TransformerConfig) -> TransformerConfig:
    """Keep what an export would: a selection bias stays, but stops moving."""
    router: Any = dataclasses.replace(model.router, capacity=None, noise=None)  # type: ignore[type-var]
    if getattr(router, "bias_rate", None):
        router = dataclasses.replace(router, bias_rate=0.0)
    return dataclasses.replace(model, router=router, stack_breaks=(), mtp_layers=0)
