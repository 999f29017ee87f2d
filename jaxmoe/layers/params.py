"""A layer's variable types, each parameter's role, and its split under expert parallelism."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import jax
from flax import nnx

from jaxmoe.errors import UsageError, check_choice, either
from jaxmoe.layers.packed import shape_of
from jaxmoe.layers.state import Path, path_name
from jaxmoe.mesh import AnyMesh, divisors, mesh_sizes, placement

Kind = Literal["projection", "embedding", "head", "router", "norm", "bias", "other"]
KINDS = get_args(Kind)
_MATRICES = ("projection", "embedding", "head", "router")


class ExpertParam(nnx.Param):
    """A weight whose leading axis is the expert. Each device holds its own experts' slices.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxmoe
        >>> jaxmoe.ExpertParam(jnp.zeros((4, 8, 16))).shape  # a matrix for each of 4 experts
        (4, 8, 16)
    """


class Fp32Param(nnx.Param):
    """A weight that stays in float32 under half precision, as a router's does.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxmoe
        >>> jaxmoe.Fp32Param(jnp.zeros((8, 4)), role="router").dtype.name
        'float32'
    """


class LookupTable(nnx.Param):
    """A table of `[parts, rows, width]`. Offloaded, only the rows that are read reach a device."""


class RouterBias(nnx.Variable):
    """A bias on the choice of experts, not their weights. The trainer updates it, not Optax."""


class RouterLoad(nnx.Variable):
    """The number of tokens that each expert has served in the current training step."""


class ExpertSlots(nnx.Variable):
    """Each expert's index in the layer's weights. The trainer adds it when it rebalances them."""


class Split(NamedTuple):
    """A weight's expert-parallel split: axis `dim` is cut into `ways` parts, 1 if it is dense."""

    dim: int
    ways: int


def stacked_axes(variable: nnx.Variable) -> int:
    """Return how many leading depth axes the enclosing stacks have added to `variable`."""
    return variable.get_metadata().get("stacked_axes", 0)


def expert_split(variable: object, mesh: AnyMesh, depth_axes: int) -> Split:
    """Return how `variable`, after its `depth_axes` leading axes, is split over `expert`."""
    if not isinstance(variable, ExpertParam):
        return Split(0, 1)
    metadata = variable.get_metadata()
    if not metadata.get("split_hidden"):
        return Split(depth_axes, placement(variable.shape[depth_axes], mesh).ep_size)
    if metadata["hidden_axis"] is None:
        return Split(0, 1)
    dim = len(variable.shape) + metadata["hidden_axis"]  # which counts from the end
    ways = _hidden_ways(width := shape_of(variable)[dim], mesh)
    if variable.shape[dim] % ways:
        raise UsageError(
            f"Over expert={ways}, a hidden width of {width} gives slices of {width // ways}, but "
            'packed experts hold two values in a byte. Use split="experts", or a smaller axis.'
        )
    return Split(dim, ways)


def _hidden_ways(width: int, mesh: AnyMesh) -> int:
    """Return into how many parts `split="hidden"` cuts a hidden `width`, if it divides."""
    data, expert = mesh_sizes(mesh)
    if width % expert:
        options = [size for size in divisors(data * expert) if width % size == 0]
        raise UsageError(
            f"A hidden width of {width} cannot be split over expert={expert}. "
            f"With {data * expert} devices use expert={either(options)}."
        )
    return expert


@dataclass(frozen=True)
class Role:
    """A parameter's kind, and the meaning of each of its axes.

    Declare a kind as metadata: `nnx.Param(value, role="router")`. `roles` reads it.

    Attributes:
        kind: "projection", "embedding", "head" and "router" are matrices. The others are "norm",
            "bias" and "other".
        depth_axes: The axes that enclosing stacks have added.
        expert_axis: The axis that counts an `ExpertParam`'s experts.
        input_axes: The axes that a matrix sums over. Empty for any other parameter.
        output_axes: The axes that a matrix produces. Empty for any other parameter.

    Examples:
        >>> from flax import nnx
        >>> import jaxmoe
        >>> stack = jaxmoe.Stack(lambda rngs: jaxmoe.MoE(8, 16, 4, rngs=rngs), 3, rngs=nnx.Rngs(0))
        >>> role = jaxmoe.roles(nnx.state(stack, nnx.Param))["block"]["experts"]["w_up"]
        >>> role.kind, role.depth_axes, role.expert_axis, role.input_axes, role.output_axes
        ('projection', (0,), 1, (2,), (3,))
    """

    kind: Kind
    depth_axes: tuple[int, ...] = ()
    expert_axis: int | None = None
    input_axes: tuple[int, ...] = ()
    output_axes: tuple[int, ...] = ()

    @property
    def is_matrix(self) -> bool:
        """Return whether each block and expert has a matrix here. Weight decay applies to those."""
        return self.kind in _MATRICES


def role_of(path: Path, param: Any) -> Role:
    """Return the role of `param`, a variable or a bare array at `path` in a model."""
    is_variable = isinstance(param, nnx.Variable)
    depth = stacked_axes(param) if is_variable else 0
    is_expert = isinstance(param, ExpertParam)
    own_axes = tuple(range(depth + is_expert, len(param.shape)))
    declared = param.get_metadata().get("role") if is_variable else None
    kind = _infer_kind(path, len(own_axes)) if declared is None else declared
    check_choice(f"The role of {path_name(path)}", kind, KINDS)
    if kind not in _MATRICES:
        own_axes = ()
    elif len(own_axes) < 2:
        raise UsageError(
            f"{path_name(path)} has the role {kind!r}, which is a matrix's, but each block and "
            f"expert has only {len(own_axes)} of its axes {param.shape}. Use the role 'other'."
        )
    expert_axis = depth if is_expert else None
    return Role(kind, tuple(range(depth)), expert_axis, own_axes[:-1], own_axes[-1:])


def roles(params: Any) -> Any:
    """Replace each parameter with its `Role`, from which to build Optax's masks and labels.

    A parameter that declares no role, as those of Flax's layers do not, is known by its name and
    shape: "embedding", "scale" (a norm), a name that ends in "bias" or starts with "b_", a matrix
    in a module named "head" or "lm_head", and otherwise a projection if it has two axes or more.

    Examples:
        >>> import jax, optax
        >>> from flax import nnx
        >>> import jaxmoe
        >>> def matrices(params):
        ...     return jax.tree.map(lambda role: role.is_matrix, jaxmoe.roles(params))
        >>> optimizer = optax.adamw(1e-3, mask=matrices)
        >>> mask = matrices(nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0))))
        >>> mask["kernel"], mask["bias"]
        (True, False)
    """

    def read(keys: tuple, param: Any) -> Role | None:
        if not jax.tree.leaves(param):  # Optax has masked it
            return param
        return role_of(tuple(jax.tree_util.keystr((key,), simple=True) for key in keys), param)

    return jax.tree.map_with_path(read, params, is_leaf=lambda x: isinstance(x, nnx.Variable))


def has_role(*kinds: Kind) -> Callable[[Path, Any], bool]:
    """Make an NNX filter for these kinds of parameter: `Trainer(frozen=has_role("router"))`.

    Examples:
        >>> from flax import nnx
        >>> import jaxmoe
        >>> moe = jaxmoe.MoE(8, 16, 4, rngs=nnx.Rngs(0))
        >>> list(nnx.state(moe, jaxmoe.has_role("router")))
        ['gate']
    """
    for kind in kinds:
        check_choice("A role", kind, KINDS)
    return lambda path, value: isinstance(value, nnx.Param) and role_of(path, value).kind in kinds


def _infer_kind(path: Path, axes: int) -> Kind:
    module, name = map(str, ("", "", *path)[-2:])
    if name == "scale":
        return "norm"
    if name.endswith("bias") or name.startswith("b_"):
        return "bias"
    if axes < 2:
        return "other"
    if name == "embedding":
        return "embedding"
    return "head" if module in ("head", "lm_head") else "projection"
