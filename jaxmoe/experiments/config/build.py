"""From a `Config` to the library's objects. Nothing here allocates a weight."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxmoe.dispatch import AllGather, AllToAll, RaggedAllToAll
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config.loading import Config
from jaxmoe.models import Latent, Rope, Transformer, TransformerConfig, lm_loss
from jaxmoe.models.loss import BALANCE_COEF
from jaxmoe.routing import Capacity, Gaussian, Jitter, Sinkhorn, TopK
from jaxmoe.training import Buckets, Chunks, LossScale, PerTensor, Trainer, Zero, whole_stacks
from jaxmoe.utils.schema import Section

# Rounding to bf16 undoes a change of up to 1/256, and an average decays by 1 - b in a step.
MAX_BF16_DECAY = 0.99


def resolve(config: Config, imported_coef: float | None = None) -> Config:
    """Fill in the defaults that depend on other keys. `imported_coef` is the `init` model's."""
    width = config.model.d_model
    small = not config.init and width <= 256 and config.zero.stage < 3
    defaults: dict[str, Any] = {
        "optimizer.learning_rate": 1e-4 if config.init else float(f"{0.6 / width:.2g}"),
        "loss.balance_coef": BALANCE_COEF if imported_coef is None else imported_coef,
        "remat": "none" if small else "full",
    }
    if config.optimizer.kind == "adamw":
        defaults |= {"optimizer.b1": 0.9, "optimizer.b2": 0.95, "optimizer.eps": 1e-8}
    if config.schedule.kind in ("cosine", "linear"):
        defaults |= {"schedule.decay_steps": config.steps, "schedule.final_share": 0.1}
    given = config.flat()
    return config.replace({key: value for key, value in defaults.items() if key not in given})


def model_config(config: Config, imported: TransformerConfig | None = None) -> TransformerConfig:
    """The model that `config` describes, or the `imported` one with `config`'s options."""
    if imported:
        return dataclasses.replace(imported, **model_options(config, imported))
    model = config.model
    options: dict[str, Any] = model.given() | {"rope": Rope(**model.rope.given())}
    if model.latent:
        options["latent"] = Latent(**model.latent.given())
    for name, values in (("num_experts", model.num_experts), ("window", model.window)):
        if values:
            pattern = values if name == "num_experts" else tuple(size or None for size in values)
            options[name] = pattern[0] if len(pattern) == 1 else pattern
    return TransformerConfig(**options, **model_options(config))


def model_options(config: Config, imported: TransformerConfig | None = None) -> dict[str, Any]:
    """The fields of `TransformerConfig` that `config` sets on any model, imported or not."""
    transports = {
        "auto": lambda: None,
        "all_to_all": AllToAll,
        "all_gather": AllGather,
        "ragged_all_to_all": RaggedAllToAll,
    }
    return {
        "router": _router(config, imported.router if imported else None),
        "remat": resolve(config).remat,
        "kernel": config.kernel,
        "split": config.split,
        "dispatch": _make("transport", config.transport, transports),
    }


def schedule(config: Config) -> optax.Schedule:
    """The learning rate, as a function of the number of updates made so far."""
    config = resolve(config)
    peak, warmup = config.optimizer.given()["learning_rate"], config.schedule.warmup_steps

    def decaying(shape: Callable[[Any], Any]) -> Callable[..., Any]:
        def make(decay_steps: int, final_share: float) -> Callable[[Any], Any]:
            def share(step: Any) -> Any:
                done = jnp.clip((step - warmup) / max(decay_steps - warmup, 1), 0, 1)
                return final_share + (1 - final_share) * shape(done)

            return share

        return make

    shapes = {
        "constant": lambda: lambda step: 1.0,
        "rsqrt": lambda: lambda step: jnp.minimum(1, jnp.sqrt(max(warmup, 1) / step)),
        "cosine": decaying(lambda done: (1 + jnp.cos(jnp.pi * done)) / 2),
        "linear": decaying(lambda done: 1 - done),
    }
    share = _make("schedule", config.schedule, shapes, skip=["warmup_steps"])
    return lambda count: peak * jnp.minimum((count + 1) / max(warmup, 1), 1) * share(count + 1)


def optimizer(config: Config) -> optax.GradientTransformation:
    """Weight decay is decoupled, scaled by the learning rate, and spares norms and biases."""
    config = resolve(config)
    directions = {
        "adamw": _adam,
        "sgd": lambda momentum=None: optax.trace(momentum) if momentum else optax.identity(),
        "adafactor": lambda: optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1)),
    }
    common = ["learning_rate", "weight_decay", "clip_norm"]
    chain = optax.chain(
        _make("optimizer", config.optimizer, directions, skip=common),
        optax.add_decayed_weights(config.optimizer.weight_decay, mask=_matrices),
        optax.scale_by_learning_rate(schedule(config)),
    )
    # Adafactor clips an update by its RMS over a stack's layers, as stored runs were trained.
    return whole_stacks(chain)


def loss_fn(config: Config) -> Callable[..., Any]:
    return functools.partial(lm_loss, **resolve(config).loss.given())


def loss_scale(config: Config) -> LossScale | None:
    options = config.loss_scale.given() if config.loss_scale else {}
    if "constant" not in options:
        return LossScale(**options) if options or config.precision == "fp16" else None
    if len(options) > 1:
        raise UsageError("loss_scale is either constant or dynamic. Remove one kind of key.")
    return LossScale.constant(options["constant"])


def trainer_options(config: Config) -> dict[str, Any]:
    """`Trainer`'s keyword arguments, but for the mesh."""
    packings = {"buckets": Buckets, "per_tensor": PerTensor, "chunks": Chunks}
    packing = _make("zero.packing", config.zero.packing, packings)
    return {
        "zero": Zero(**config.zero.given("packing"), packing=packing),
        "precision": config.precision,
        "microbatches": config.microbatches,
        "clip_norm": config.optimizer.clip_norm or None,
        "loss_scale": loss_scale(config),
        "reduce_dtype": config.reduce_dtype,
        "frozen": (lambda path, _: is_frozen(path, config.frozen)) if config.frozen else None,
        "on_nonfinite": config.on_nonfinite,
    }


def trainer(config: Config, model: TransformerConfig | nnx.Module, mesh: Any) -> Trainer:
    """A trainer for a model that is yet to be made, or for one already loaded."""
    made = model if isinstance(model, nnx.Module) else lambda rngs: Transformer(model, rngs=rngs)
    return Trainer(made, loss_fn(config), optimizer(config), mesh=mesh, **trainer_options(config))


def batch_shapes(config: Config) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of every batch, for compiling without data."""
    names = ["tokens", "labels", "mask"] + ["segments"] * config.data.isolate_documents
    shape = config.data.batch_size, config.data.seq_len
    return {n: jax.ShapeDtypeStruct(shape, bool if n == "mask" else jnp.int32) for n in names}


def is_frozen(path: Iterable[Any], patterns: Iterable[str]) -> bool:
    """Whether a pattern matches whole parts of the path: `moe/gate` matches `.../moe/gate`."""
    name = f"/{'/'.join(map(str, path))}/"
    return any(fnmatchcase(name, f"*/{pattern.strip('/')}/*") for pattern in patterns)


def _adam(b1: float, b2: float, eps: float, moments: str = "fp32") -> optax.GradientTransformation:
    """With bf16 moments, as in DeepSeek-V3 (arXiv 2412.19437), only what is stored is rounded."""
    adam = optax.scale_by_adam(b1, b2, eps)
    if moments == "fp32":
        return adam
    for name, decay in (("b1", b1), ("b2", b2)):
        if decay > MAX_BF16_DECAY:
            raise UsageError(
                f"optimizer.{name} = {decay} moves its average so little in a step that bf16 would "
                f'stall it. Use at most {MAX_BF16_DECAY}, or optimizer.moments = "fp32".'
            )

    def cast(state: Any, dtype: Any) -> optax.OptState:
        mu, nu = optax.tree.cast((state.mu, state.nu), dtype)
        return state._replace(mu=mu, nu=nu)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, optax.OptState]:
        updates, state = adam.update(grads, cast(state, jnp.float32), params)
        return updates, cast(state, jnp.bfloat16)

    return optax.GradientTransformation(lambda p: cast(adam.init(p), jnp.bfloat16), update)


def _router(config: Config, imported: Any) -> Any:
    section = config.router
    parts: dict[str, Any] = {}
    if section.capacity:
        parts["capacity"] = Capacity(**section.capacity.given())
    if section.noise:
        noises = {"jitter": Jitter, "gaussian": Gaussian}
        parts["noise"] = _make("router.noise", section.noise, noises)
    if imported is not None:
        given = section.model_fields_set
        if section.kind == "top_k":
            parts = vars(imported) | {k: v for k, v in section if k in given} | parts
        else:
            parts["k"] = section.k if "k" in given else imported.k
    return _make("router", section, {"top_k": TopK, "sinkhorn": Sinkhorn}, **parts)


def _make(
    name: str, section: Section, kinds: dict[str, Any], skip: Iterable[str] = (), **parts: Any
) -> Any:
    """Call the maker that the table's `kind` picks, refusing keys that it would ignore."""
    options = section.given(*skip) | parts
    kind = options.pop("kind")
    if unused := sorted(options.keys() - inspect.signature(kinds[kind]).parameters.keys()):
        raise UsageError(
            f'{name}.{unused[0]} does not apply to {name}.kind = "{kind}". Remove it, or change '
            "the kind."
        )
    return kinds[kind](**options)


def _matrices(params: Any) -> Any:
    # By name, as a stack's depth axis makes vectors look like matrices.
    def is_matrix(path: Any, _: Any) -> bool:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        name = name.removesuffix("/value").rpartition("/")[2]
        return not (name in ("scale", "sinks") or name.endswith("bias") or name.startswith("b_"))

    return jax.tree.map_with_path(is_matrix, params)
