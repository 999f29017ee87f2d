"""What can be swept, a config or one's own model, and what a setting does to each."""

import dataclasses
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxmoe.errors import UsageError, check_choice, either
from jaxmoe.experiments import build
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.job import prepare
from jaxmoe.experiments.sweep.steering import TRANSPORTS, steered
from jaxmoe.experiments.workload import TRAINER_OPTIONS, Workload, from_config
from jaxmoe.models import from_hf
from jaxmoe.training import Zero
from jaxmoe.training.precision import DTYPES

Settings = dict[str, Any]


@dataclass(frozen=True)
class ConfigSubject:
    config: Config

    def defaults(self) -> Settings:
        config = self.config
        kinds = {"precision": config.precision, "transport": config.transport.kind}
        return {"zero": config.zero.stage, **kinds}

    def check(self, key: str, value: Any) -> Any:
        """Refuse a value that the key cannot take, and spell it as the config does."""
        if key == "memory":
            raise UsageError("memory is a limit, not a setting to sweep. Give it with --memory.")
        changed = ConfigSubject(self.config.replace({key: value}))
        spelt = (changed.config.flat() | changed.defaults()).get(key, value)
        # A row must equal itself once read back from JSON, which has no tuples.
        if isinstance(spelt, tuple):
            return spelt[0] if len(spelt) == 1 else list(spelt)
        return spelt

    def describe(self) -> Any:
        """What must stay the same for a sweep to resume."""
        return self.config.replace({"mesh": None}).flat()

    def workload(self, settings: Settings, plain: bool) -> tuple[Workload, int]:
        """The point's workload and seed. `plain` leaves out the ZeRO and transport options."""
        config = self.config.replace({"zero": None, "transport": None} if plain else {})
        overrides = {key: value for key, value in settings.items() if key != "routing"}
        # The compiled step is held against the memory later, which says more than a floor does.
        job = prepare(config.replace({"mesh": "1x1"} | overrides | {"memory": "1000PB"}))
        model: Any = job.model
        if job.source and job.config.init:
            options = build.model_options(job.config, job.source.config)
            model = from_hf(job.config.init, job.mesh, **options) if "mesh" in settings else model
        workload = from_config(job.config, model, jax.tree.map(np.asarray, job.dataset.batch(0)))
        model = steered(workload.model, settings.get("routing", "real"), None)
        return workload.replace(model=model), job.config.seed


@dataclass(frozen=True)
class OwnSubject:
    own: Workload

    def __post_init__(self) -> None:
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(self.own.batch)):
            raise UsageError("A sweep runs the model, so its batch must hold arrays, not shapes.")

    def defaults(self) -> Settings:
        options = self.own.options
        return {"zero": self.own.zero.stage, "precision": options["precision"], "transport": "auto"}

    def check(self, key: str, value: Any) -> Any:
        choices: dict[str, Any] = {"zero": range(4), "precision": DTYPES, "transport": TRANSPORTS}
        if key in choices:
            check_choice(key, value, choices[key])
        elif key not in TRAINER_OPTIONS:
            try:
                if isinstance(self.own.model, nnx.Module):
                    raise TypeError
                inspect.signature(self.own.model).bind_partial(None, **{key: value})
            except TypeError:
                raise UsageError(
                    f"Neither Trainer nor the model's function takes {key!r}. Sweep mesh, routing, "
                    f"transport, {either(TRAINER_OPTIONS)}, or a keyword of model(rngs, ...)."
                ) from None
        return value

    def describe(self) -> Any:
        # A filter's text holds its address, which differs between processes.
        return {name: repr(value) for name, value in self.own.options.items() if name != "frozen"}

    def workload(self, settings: Settings, plain: bool) -> tuple[Workload, int]:
        settings = self.defaults() | settings
        stage, transport = settings.pop("zero"), settings.pop("transport")
        routing, _ = settings.pop("routing", "real"), settings.pop("mesh", None)
        options = {key: settings.pop(key) for key in settings.keys() & TRAINER_OPTIONS.keys()}
        zero = Zero() if plain else dataclasses.replace(self.own.zero, stage=stage)
        model = functools.partial(self.own.model, **settings) if settings else self.own.model
        model = steered(model, routing, None if transport == "auto" else transport)
        return self.own.replace(model=model, zero=zero, **options), 0


Subject = ConfigSubject | OwnSubject
