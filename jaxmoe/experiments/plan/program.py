"""A traced program as a flat list of operations, and the memory that XLA would need for it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from jax.extend import core

_LOOPS = {"scan", "while", "cond"}
# These read whole buffers. All other operations but reductions fuse into those that use them.
_UNFUSED = _LOOPS | {
    *("dot_general", "ragged_dot_general", "conv_general_dilated", "sort", "top_k", "fft"),
    *("cumsum", "scatter", "scatter-add", "optimization_barrier", "pallas_call", "ffi_call"),
}
_VIEWS = {"reshape", "squeeze", "name", "stop_gradient", "reduce_precision"}


@dataclass(eq=False)
class Value:
    aval: Any


@dataclass
class Operation:
    """`scope` is the outermost rematerialised region around it in its own loop body, if any."""

    equation: Any
    inputs: list[Value]
    outputs: list[Value]
    bodies: list["FlatProgram"]
    scope: int | None

    @property
    def name(self) -> str:
        return self.equation.primitive.name


@dataclass
class FlatProgram:
    operations: list[Operation] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def walk(self, trips: int = 1) -> Iterator[tuple[Operation, int]]:
        """Every operation, with how often it runs. A `while` loop counts once."""
        for operation in self.operations:
            yield operation, trips
            length = operation.equation.params["length"] if operation.name == "scan" else 1
            for body in operation.bodies:
                yield from body.walk(trips * length)

    def flops(self) -> int:
        """Of matmuls and convolutions."""
        return sum(trips * _flops(operation) for operation, trips in self.walk())

    def alive(self, size: Callable[[Any], int]) -> Iterator[tuple[Operation, int]]:
        """Every operation, with the bytes alive while it runs, the arguments aside."""
        buffers: dict[Value, set[Value]] = defaultdict(set)  # what must stay to make a value
        stored = set(self.results)
        for operation in reversed(self.operations):
            wanted = operation.name in _VIEWS and stored.intersection(operation.outputs)
            if operation.name in _UNFUSED or wanted:
                stored.update(operation.inputs)
        last_use: dict[Value, int] = {}
        for time, operation in enumerate(self.operations):
            read = set().union(*(buffers[value] for value in operation.inputs))
            last_use |= dict.fromkeys(read, time)
            writes = operation.name in _UNFUSED or operation.name.startswith("reduce_")
            for value in operation.outputs:
                own = operation.name not in _VIEWS and (writes or value in stored)
                buffers[value] = {value} if own else read
                last_use |= {value: time} if own else {}
        for value in self.results:
            last_use |= dict.fromkeys(buffers[value], len(self.operations))
        freed: dict[int, int] = defaultdict(int)
        for value, time in last_use.items():
            freed[time] += size(value.aval)
        alive = 0
        for time, operation in enumerate(self.operations):
            alive += sum(size(value.aval) for value in operation.outputs if value in last_use)
            yield operation, alive
            for body in operation.bodies:
                yield from ((inner, alive + more) for inner, more in body.alive(size))
            alive -= freed[time]


def flatten(jaxpr: Any) -> FlatProgram:
    """`jaxpr` with calls inlined, as XLA would, and without what its results do not need."""
    jaxpr, program = getattr(jaxpr, "jaxpr", jaxpr), FlatProgram()
    results = _inline(jaxpr, [Value(v.aval) for v in jaxpr.invars], program, None)
    needed, kept = set(results), []
    for operation in reversed(program.operations):
        if needed.intersection(operation.outputs):
            needed.update(operation.inputs)
            kept.append(operation)
    return FlatProgram(kept[::-1], results)


def _inline(
    jaxpr: Any, arguments: list[Value], program: FlatProgram, scope: int | None
) -> list[Value]:
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(variable: Any) -> Value:
        known = not isinstance(variable, core.Literal) and variable in values
        return values[variable] if known else Value(variable.aval)

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, list(map(read, equation.invars))
        inner = [getattr(j, "jaxpr", j) for j in core.jaxprs_in_params(equation.params)]
        if name not in _UNFUSED and len(inner) == 1 and len(inner[0].invars) == len(inputs):
            region = id(equation) if name in ("checkpoint", "remat2") else None
            outputs = _inline(inner[0], inputs, program, scope or region)
        else:
            outputs = [Value(variable.aval) for variable in equation.outvars]
            bodies = list(map(flatten, inner)) if name in _LOOPS else []
            program.operations.append(Operation(equation, inputs, outputs, bodies, scope))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _flops(operation: Operation) -> int:
    params = operation.equation.params
    if operation.name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = math.prod(operation.inputs[0].aval.shape[axis] for axis in contracted)
    elif operation.name == "conv_general_dilated":
        kernel = operation.inputs[1].aval
        depth = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
    else:
        return 0
    return 2 * depth * operation.outputs[0].aval.size
