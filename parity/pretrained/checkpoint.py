"""Measure how a Hugging Face checkpoint differs between jaxmoe and transformers."""

import contextlib
import math
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxmoe.errors import UsageError
from jaxmoe.layers.state import assign, variables
from jaxmoe.models import Source, Transformer, from_hf
from jaxmoe.models.hf.hub import locate
from jaxmoe.models.hf.save import hf_tensors
from jaxmoe.models.transformer import stack_specs
from jaxmoe.routing import Context
from jaxmoe.testing import relative_error
from parity.reference.pretrained import Trace, trace
from parity.reference.quantised import plain_folder

# A different route is a near-tie if shifting the logits by this fraction of the largest undoes it.
TIE = 1e-5
# A gradient this far below the model's largest is rounding error, as an upcycled router's is.
NOISE = 1e-6


class RouteAgreement(NamedTuple):
    """The number of tokens routed the same way, differently by a near-tie, and differently."""

    same: int
    near_ties: int
    different: int

    def __str__(self) -> str:
        ties = f", {self.near_ties} near-ties" if self.near_ties else ""
        wrong = f", {self.different} DIFFERENT" if self.different else ""
        return f"{self.same} of {sum(self)} agree{ties}{wrong}"


@dataclass(frozen=True)
class CheckpointErrors:
    """Relative errors. Each layer gets transformers' input, so an error shows where it arises."""

    input: str
    layers: list[float]
    routes: dict[int, RouteAgreement]
    logits: float
    gradients: dict[str, float]

    def cases(self, tolerance: float) -> list[dict[str, Any]]:
        """Return the rows of the JSON report."""
        rows = [(f"layer {i}", error, tolerance) for i, error in enumerate(self.layers)]
        rows += [(f"routes {i}", r.different / sum(r), 0.0) for i, r in self.routes.items()]
        rows += [("logits", self.logits, tolerance)]
        rows += [(f"gradient {name}", e, tolerance) for name, e in self.gradients.items()]
        return [
            {
                "name": name,
                "scenario": None,
                "error": error if math.isfinite(error) else None,
                "tolerance": limit,
                "passed": error <= limit,
            }
            for name, error, limit in rows
        ]


def compare(
    path_or_name: str,
    length: int,
    mesh: Mesh | None,
    *,
    gradients: bool,
    revision: str | None = None,
) -> CheckpointErrors:
    """Run jaxmoe and transformers on one batch, and measure their differences.

    After the routes are compared, jaxmoe replays transformers', so that a near-tie does not make
    everything after it differ.
    """
    location = locate(path_or_name, revision)
    model = from_hf(path_or_name, mesh, revision=location.commit)
    assert model.source is not None
    rows, what = _sample(model.source, max(mesh.size if mesh else 1, 2), length + 1)
    tokens, labels = rows[:, :-1], rows[:, 1:]
    try:
        with plain_folder(location.folder) as folder:
            reference = trace(folder, tokens, labels, gradients=gradients)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"PyTorch's side needs {error.name} for {path_or_name}. Install the peers extra: "
            "pip install 'jaxmoe[peers]'"
        ) from None
    scope = jax.set_mesh(mesh) if mesh else contextlib.nullcontext()
    with scope, jax.default_matmul_precision("highest"):
        layers, routes = _compare_layers(model, tokens, reference)
        replay = [routed.experts for routed in reference.routed.values()]
        logits, grads = logits_and_gradients(model, tokens, labels, replay, gradients)
    return CheckpointErrors(
        f"{len(tokens)} x {length} {what}",
        layers,
        routes,
        relative_error(logits, reference.logits),
        gradient_errors(model, grads, reference.gradients, NOISE) if gradients else {},
    )


def logits_and_gradients(
    model: Transformer, tokens: np.ndarray, labels: np.ndarray, routes: Any, gradients: bool = True
) -> tuple[jax.Array, Any]:
    """Return the logits and the gradients of the mean cross-entropy."""

    def loss(model: Transformer, routes: Any) -> tuple[jax.Array, jax.Array]:
        logits, _ = model(tokens, routes=routes)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    run = nnx.grad(loss, has_aux=True) if gradients else loss
    grads, logits = jax.block_until_ready(jax.jit(run)(model, routes))
    return logits, grads


def gradient_errors(
    model: Transformer, grads: Any, reference: dict[str, np.ndarray], noise: float = 0.0
) -> dict[str, float]:
    """Return each gradient's relative error, by its name in transformers.

    A gradient below `noise` times the largest is measured against the largest.
    """
    assert model.source is not None
    holder = nnx.clone(model)
    flat = {path: np.asarray(v.get_value()) for path, v in nnx.to_flat_state(grads)}
    assert flat.keys() == variables(model, nnx.Param).keys()
    assign(holder, flat)  # type: ignore[arg-type]
    sizes = {name: float(np.abs(grad).max(initial=0)) for name, grad in reference.items()}
    largest, errors = max(sizes.values()), dict.fromkeys(reference, math.inf)
    for name, grad in hf_tensors(holder, model.source.settings["model_type"], fused=True):
        if name in reference:
            floor = largest if sizes[name] < noise * largest else 0
            errors[name] = relative_error(grad, reference[name], floor=floor)
        elif grad.any() and not name.endswith("e_score_correction_bias"):
            errors[name] = math.inf  # transformers does not train it
    return errors


def _sample(source: Source, count: int, length: int) -> tuple[np.ndarray, str]:
    vocab = source.config.vocab_size
    if "tokenizer.json" in dict(source.assets):
        text = "".join(topics[name] for name in sorted(topics))[: 16 * count * length]
        ids = np.array(source.tokenizer().encode(text).ids, np.int32)
        if ids.size and ids.max() < vocab:
            return np.resize(ids, (count, length)), "tokens of Python's documentation"
    return np.random.default_rng(0).integers(vocab, size=(count, length)), "random tokens"


def _compare_layers(
    model: Transformer, tokens: np.ndarray, reference: Trace
) -> tuple[list[float], dict[int, RouteAgreement]]:
    layout = jax.jit(lambda model: model.inputs(tokens)[1])(model)

    @jax.jit
    def run(stacked: Any, at: int, x: jax.Array, routed: Any) -> tuple[jax.Array, Any]:
        layer = jax.tree.map(lambda weight: weight[at], stacked)
        if routed is None:
            return layer(x, layout)[0], None
        return layer(x, layout, routed.experts)[0], _count_routes(layer.moe, *routed)

    errors, routes = [], {}
    for stack, plan in zip(model.stacks, stack_specs(model.config), strict=True):
        for offset in range(plan.depth * len(plan.kinds)):
            (at, member), i = divmod(offset, len(plan.kinds)), plan.start + offset
            y, counts = run(
                stack.block.layers[member], at, reference.hidden[i], reference.routed.get(i)
            )
            # Normalise each token, as a trained model has a few huge values that hide the rest.
            sizes = np.abs(reference.hidden[i + 1]).max(-1, keepdims=True).clip(1e-30)
            errors.append(relative_error(np.asarray(y) / sizes, reference.hidden[i + 1] / sizes))
            if counts is not None:
                routes[i] = RouteAgreement(*map(int, counts))
    return errors, routes


def _count_routes(moe: Any, x: jax.Array, experts: jax.Array) -> tuple[jax.Array, ...]:
    logits = x.reshape(-1, x.shape[-1]) @ moe.gate[...]
    logits += 0 if moe.gate_bias is None else moe.gate_bias[...]
    bias = None if moe.selection_bias is None else moe.selection_bias[...]
    wanted = jnp.sort(experts.reshape(len(logits), -1))

    def agrees(logits: jax.Array) -> jax.Array:
        chosen = moe.router(logits, bias, context=Context(training=False)).experts
        return (jnp.sort(chosen) == wanted).all(-1)

    nudge = TIE * jnp.maximum(jnp.abs(logits).max(), 1)
    same = agrees(logits)
    near = ~same & agrees(logits + nudge * jax.nn.one_hot(wanted, logits.shape[1]).sum(1))
    return same.sum(), near.sum(), (~same & ~near).sum()
