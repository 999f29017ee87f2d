"""Finding and loading LoRA's base, which no checkpoint holds, and putting saved adapters on it."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.config import Config
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.state import path_name, variables
from jaxmoe.models import Source, Transformer, from_hf, read_source
from jaxmoe.models.hf.hub import is_hub_name
from jaxmoe.sharding.layout import param_shardings
from jaxmoe.training.batch import put

Adapters = Mapping[str, np.ndarray]  # by their names in a checkpoint


def base_model(config: Config) -> tuple[str, str | None]:
    """Return the name and revision of LoRA's base. A local copy may replace a hub model."""
    assert config.init
    return config.init, config.revision if is_hub_name(config.init) else None


def with_base_storage(saved: Source, config: Config) -> Source:
    """Add to a run's own copy of its `init` files how the weights of LoRA's base are stored."""
    if config.lora:
        name, revision = base_model(config)
        revision = (saved.commit or revision) if is_hub_name(name) else None
        with suppress(UsageError, RunError):  # `load_base` says what is wrong, and the fix
            return dataclasses.replace(saved, storage=read_source(name, revision=revision).storage)
    return saved


def find_base(config: Config, saved: Source, fix: str) -> Source:
    """Read the files of LoRA's base, which must have the `saved` architecture."""
    name, revision = base_model(config)
    try:
        source = read_source(name, revision=revision)
        if source.config != saved.config:
            raise UsageError(f"The config.json of {name} has changed since the run began.")
    except (UsageError, RunError) as error:
        raise type(error)(f"A LoRA run needs its base model. {error} {fix}") from None
    return source


def load_base(
    config: Config, saved: Source, mesh: Mesh | None, dtype: str, options: dict[str, Any], fix: str
) -> Transformer:
    """Load LoRA's base packed. `options` are `from_hf`'s, and `fix` ends an error."""
    commit, options = find_base(config, saved, fix).commit, holding(config) | options
    return from_hf(str(config.init), mesh, dtype=dtype, revision=commit, packed=True, **options)


def holding(config: Config) -> dict[str, Any]:
    """Return the arguments of `from_hf` that say how a run holds its `init` model."""
    lora = config.lora
    return {"quantize": lora and lora.quantize, "offload": bool(lora and lora.offload)}


def with_adapters(
    base: Transformer, config: Config, adapters: Adapters, mesh: Mesh | None
) -> Transformer:
    """Give `base` the config's adapters, with these values in float32."""
    assert config.lora
    model = config.lora.adapt(base, config.seed)
    shardings = {} if mesh is None else param_shardings(model, mesh)
    for path, factor in variables(model, is_adapter).items():
        value = adapters[path_name(path)]
        factor.set_value(put(value, shardings[path]) if shardings else jax.device_put(value))
    return model
