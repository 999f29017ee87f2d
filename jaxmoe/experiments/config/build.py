"""Functions that build the library's objects from a `Config`. None allocates a weight."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxmoe.experiments.config.layer_ranges import by_path, stack_breaks
from jaxmoe.experiments.config.loading import Config, dotted_items
from jaxmoe.models import DeltaNet, Latent, Mamba, Rope, Transformer, TransformerConfig, lm_loss
from jaxmoe.models.config import Storage
from jaxmoe.models.loss import BALANCE_COEF
from jaxmoe.models.storage import with_packed_shapes
from jaxmoe.training import LossScale, Trainer
from jaxmoe.training.abstract_model import ModelSource
from jaxmoe.utils.dtypes import product_format


def resolve(config: Config, imported_coef: float | None = None) -> Config:
    """Fill in defaults that depend on other keys. `imported_coef` is the `init` model's."""
    width = config.model.d_model
    small = not config.init and width <= 256 and config.zero.stage < 3
    tuning_rate = 2e-4 if config.lora else 2e-5
    defaults: dict[str, Any] = {
        "optimizer.learning_rate": tuning_rate if config.init else float(f"{0.6 / width:.2g}"),
        "loss.balance_coef": BALANCE_COEF if imported_coef is None else imported_coef,
        "remat": "none" if small else "full",
        "tf32": False,
    }
    tables = {
        "optimizer": config.optimizer.defaults(),
        "schedule": config.schedule.defaults(config.steps),
    }
    defaults |= dotted_items(tables)
    given = config.flat()
    return config.replace({key: value for key, value in defaults.items() if key not in given})


def model_config(config: Config, imported: TransformerConfig | None = None) -> TransformerConfig:
    """Return the model that `config` describes, or `imported` with `config`'s options applied."""
    if imported:
        return dataclasses.replace(imported, **model_options(config, imported))
    model = config.model
    options: dict[str, Any] = model.given("mtp_layers") | {"rope": Rope(**model.rope.given())}
    if model.latent:
        options["latent"] = Latent(**model.latent.given())
    if model.delta_net:
        options["delta_net"] = DeltaNet(**model.delta_net.given())
    if model.mamba:
        options["mamba"] = Mamba(**model.mamba.given())
    for name, values in (("num_experts", model.num_experts), ("window", model.window)):
        if values:
            pattern = values if name == "num_experts" else tuple(size or None for size in values)
            options[name] = pattern[0] if len(pattern) == 1 else pattern
    return TransformerConfig(**options, **model_options(config))


def model_options(config: Config, imported: TransformerConfig | None = None) -> dict[str, Any]:
    """Return the `TransformerConfig` fields that `config` sets even on an imported model."""
    breaks = stack_breaks(config.frozen)
    return {
        **({"stack_breaks": breaks} if breaks else {}),
        **({"mtp_layers": config.model.mtp_layers} if config.model.mtp_layers else {}),
        "router": config.router.build(imported.router if imported else None),
        "remat": resolve(config).remat,
        "kernel": config.kernel,
        "split": config.split,
        "dispatch": config.transport.build(),
    }


def schedule(config: Config) -> optax.Schedule:
    """Return the learning rate as a function of the number of updates so far."""
    config = resolve(config)
    return config.schedule.build(config.optimizer.given()["learning_rate"])


def optimizer(config: Config) -> optax.GradientTransformation:
    return config.optimizer.build(schedule(config))


def loss_fn(config: Config) -> Callable[..., Any]:
    return functools.partial(lm_loss, **resolve(config).loss.given())


def loss_scale(config: Config) -> LossScale | None:
    if config.loss_scale:
        return config.loss_scale.build()
    return LossScale() if config.precision == "fp16" else None


def products(config: Config) -> str:
    """Return the format of a GPU's matmuls: the precision, or "tf32"."""
    return product_format(config.precision, bool(config.tf32))


def trainer_options(config: Config) -> dict[str, Any]:
    """Return `Trainer`'s keyword arguments, except the mesh."""
    return {
        "zero": config.zero.build(),
        "precision": config.precision,
        "tf32": bool(config.tf32),
        "microbatches": config.microbatches,
        "clip_norm": config.optimizer.clip_norm or None,
        "loss_scale": loss_scale(config),
        "reduce_dtype": config.reduce_dtype,
        "frozen": (lambda path, _: is_frozen(path, config.frozen)) if config.frozen else None,
        "on_nonfinite": config.on_nonfinite,
    }


def trainer_arguments(config: Config, model: TransformerConfig | ModelSource) -> dict[str, Any]:
    """Return all of `Trainer`'s arguments except the mesh."""
    source = _transformer(config, model) if isinstance(model, TransformerConfig) else model
    if config.lora:
        source = config.lora.adapt(source, config.seed)
    if config.frozen:
        config = config.replace({"frozen": by_path(config.frozen, model)})
    parts = {"model": source, "loss_fn": loss_fn(config), "optimizer": optimizer(config)}
    return parts | trainer_options(config)


def with_adapter_shapes(config: Config, abstract: Any) -> Any:
    """Give an abstract model the shapes that the config's LoRA, if any, adds and packs."""
    if not (lora := config.lora):
        return abstract
    return nnx.eval_shape(lambda m: lora.adapt(_as_base(config, m), config.seed), abstract)


def trainer(config: Config, model: TransformerConfig | ModelSource, mesh: Any) -> Trainer:
    return Trainer(**trainer_arguments(config, model), mesh=mesh)


def batch_shapes(config: Config) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shapes of a batch, for compiling without data."""
    names = ["tokens", "labels", "mask"] + ["segments"] * config.data.isolate_documents
    shape = config.data.batch_size, config.data.seq_len
    return {n: jax.ShapeDtypeStruct(shape, bool if n == "mask" else jnp.int32) for n in names}


def is_frozen(path: Iterable[Any], patterns: Iterable[str]) -> bool:
    """Return whether a pattern matches whole parts of `path`, as `moe/gate` in `a/moe/gate`."""
    name = f"/{'/'.join(map(str, path))}/"
    return any(fnmatchcase(name, f"*/{pattern.strip('/')}/*") for pattern in patterns)


def _transformer(config: Config, model: TransformerConfig) -> ModelSource:
    return lambda rngs: _as_base(config, Transformer(model, rngs=rngs))


def _as_base(config: Config, model: Any) -> Any:
    """Pack the shapes of a model whose weights LoRA will load from a checkpoint."""
    loaded = isinstance(model, Transformer) and model.config.storage != Storage()
    return with_packed_shapes(model, config.lora.quantize) if config.lora and loaded else model
