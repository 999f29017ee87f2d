"""Compare one's own NNX module with one's own torch module."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from jaxmoe.errors import UsageError, check_positive
from parity.machine import device_names
from parity.names import Arrays, flatten
from parity.results import Result, relative_error
from parity.tolerances import TOLERANCES

if TYPE_CHECKING:
    import torch

Source = str | Callable[[Arrays], np.ndarray]

# Below this share of the largest gradient, a tensor's is zero but for rounding, as a key bias's is.
_NOISE = 1e-6
# Flax's names for what torch's standard layers hold.
_STANDARD = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def compare_modules(
    ours: nnx.Module,
    theirs: "torch.nn.Module",
    *inputs: ArrayLike,
    weights: Mapping[str, Source] | None = None,
    tolerance: float = TOLERANCES["fp32"].value,
) -> Result:
    """Give `ours` the weights of `theirs`, and compare outputs and gradients in fp32.

    Both run on copies, in evaluation mode. Under `jax.set_mesh`, `ours` runs on that mesh.

    Args:
        ours: Returns an array, or a tuple whose first element is one.
        theirs: Likewise, with tensors.
        inputs: The arguments of both. Gradients of the floating ones are compared too.
        weights: For a path in `ours`, such as "moe/gate", the name of its tensor in `theirs`, or
            a function that cuts, joins or transposes it from all tensors by name. Not needed
            where names match, nor for Linear, Conv, Embed and normalisation layers.
        tolerance: The largest error allowed, as a share of each tensor's largest value.

    Returns:
        A result with `.passed`, `.failures` and `.checks`, which prints what differs.
    """
    check_positive("tolerance", tolerance)
    arrays = [np.asarray(value) for value in inputs]
    floats = {i: x.astype(np.float32) for i, x in enumerate(arrays) if x.dtype.kind == "f"}
    arrays = [floats.get(i, x) for i, x in enumerate(arrays)]
    output, cotangent, tensors, gradients, input_gradients, device = _run_torch(theirs, arrays)

    ours = nnx.clone(ours)
    ours.eval()
    sources = _load(ours, tensors, weights or {})
    graph, params, rest = nnx.split(ours, nnx.Param, ...)  # type: ignore[misc]

    def objective(params: nnx.State, floats: dict[int, Any]) -> tuple[Any, Any]:
        module: Any = nnx.merge(graph, params, rest, copy=True)
        y = _first(module(*(jnp.asarray(floats.get(i, x)) for i, x in enumerate(arrays))))
        if y.shape != output.shape:
            raise UsageError(f"The output has shape {y.shape} in JAX, but {output.shape} in torch.")
        return (y * cotangent).sum(), y

    with jax.default_matmul_precision("highest"):
        (grads, input_grads), y = jax.jit(jax.grad(objective, (0, 1), has_aux=True))(params, floats)
    pairs = {"output": (y, output)}
    pairs |= {f"gradient of input {i}": (g, input_gradients[i]) for i, g in input_grads.items()}
    for path, grad in flatten(grads).items():
        pairs[f"gradient of {path}"] = grad.get_value(), sources[path](gradients)
    result = Result(devices={"jax": device_names(y), "torch": {device}})
    largest = max(np.abs(g).max(initial=0) for g in [*gradients.values(), *input_gradients])
    for name, (found, expected) in pairs.items():
        if name != "output" and 0 < np.abs(expected).max(initial=0) < _NOISE * largest:
            error = np.abs(found - expected).max() / largest
            result.add(f"{name}, which is only rounding noise", "fp32", error, tolerance)
        else:
            result.add(name, "fp32", relative_error(found, expected), tolerance)
    return result


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def _run_torch(module: "torch.nn.Module", arrays: list[np.ndarray]) -> tuple:
    import torch

    from parity.reference.groups import device_name

    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"Pass the NNX module, then the torch one, not a {type(module).__name__}.")
    module = copy.deepcopy(module).float().eval().requires_grad_()
    module.zero_grad()
    state = module.state_dict(keep_vars=True)
    device = next((tensor.device for tensor in state.values()), None)
    inputs = [torch.tensor(x, device=device, requires_grad=x.dtype.kind == "f") for x in arrays]
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
        y = _first(module(*inputs))
        # A random cotangent, because the gradient of a plain sum is blind to many faults.
        cotangent = np.random.default_rng(0).normal(size=y.shape).astype(np.float32)
        y.backward(torch.tensor(cotangent, device=y.device))

    def gradient(tensor: torch.Tensor) -> np.ndarray:
        return (torch.zeros_like(tensor) if tensor.grad is None else tensor.grad).numpy(force=True)

    return (
        y.numpy(force=True),
        cotangent,
        {name: tensor.numpy(force=True) for name, tensor in state.items()},
        {name: gradient(tensor) for name, tensor in state.items()},
        [gradient(tensor) for tensor in inputs],
        device_name(y),
    )


def _load(
    module: nnx.Module, tensors: Arrays, given: Mapping[str, Source]
) -> dict[str, Callable[[Arrays], np.ndarray]]:
    """Fill the module's variables; return how each was made from torch's tensors."""
    variables = flatten(nnx.state(module))
    if unknown := sorted(given.keys() - variables.keys()):
        raise UsageError(f"weights= names {unknown}, but the NNX module has {list(variables)}.")
    sources = {}
    for path, variable in variables.items():
        source = given.get(path) or _guess(path, tensors)
        if source is None and not isinstance(variable, nnx.Param):
            continue
        if source is None or (isinstance(source, str) and source not in tensors):
            raise UsageError(
                f"Found no torch tensor for {path}. Name one of {list(tensors)} "
                f"with weights={{{path!r}: ...}}."
            )
        sources[path] = _by_name(path, source) if isinstance(source, str) else source
        value = sources[path](tensors)
        if value.shape != variable.shape:
            raise UsageError(
                f"{path} has shape {variable.shape}, but torch's tensor gives {value.shape}. "
                f"Convert it with weights={{{path!r}: lambda tensors: ...}}."
            )
        variable.set_value(jnp.asarray(value))
    return sources


def _guess(path: str, tensors: Arrays) -> str | None:
    *owner, leaf = path.split("/")
    # nnx.Sequential keeps its members in `layers`; torch's numbers them directly.
    owners = [owner, [part for part in owner if part != "layers"]]
    names = (".".join([*o, name]) for o in owners for name in (leaf, _STANDARD.get(leaf, leaf)))
    return next((name for name in names if name in tensors), None)


def _by_name(path: str, name: str) -> Callable[[Arrays], np.ndarray]:
    if path.split("/")[-1] == "kernel" and name.split(".")[-1] == "weight":
        return lambda tensors: np.moveaxis(tensors[name], (0, 1), (-1, -2))  # from [out, in, ...]
    return lambda tensors: tensors[name]
