"""`python -m benchmarks.decoding`: count the bytes and the host waits of a step of `sample`.

The step is compiled for an H100, for Qwen3-30B-A3B in bf16. It needs no GPU, and runs nothing.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import typer
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.roofline.job import ReferenceJob
from benchmarks.roofline.timeline import FREE
from benchmarks.roofline.work import Data, work
from jaxmoe.layers import ExpertParam, Fp32Param
from jaxmoe.layers.state import variables
from jaxmoe.models import Transformer
from jaxmoe.models.generation import caches, programs
from jaxmoe.models.generation.sampling import Sampling
from jaxmoe.models.inference import shard_for_inference
from jaxmoe.models.weights import abstract_model
from jaxmoe.utils import hlo
from jaxmoe.utils.units import format_table

ROWS, SLOTS, FILLED = 64, 2048, 1024


class Step(NamedTuple):
    """A step's bytes. `moved` has each kernel's reads and writes. The draw is one of the waits."""

    needed: float
    moved: Counter[str]
    waits: int

    @property
    def ratio(self) -> float:
        return self.moved.total() / self.needed


def account(top_p: float | None = None) -> Step:
    """Compile `decode` and `draw`, and count what they move."""
    job = ReferenceJob.of("4k", {"mesh": "1x1", "zero": None})
    model, k = abstract_model(job.model), job.config.router.k
    for weight in variables(model, lambda _, v: not isinstance(v, Fp32Param)).values():
        weight.set_value(jax.ShapeDtypeStruct(weight.shape, jnp.bfloat16))
    moved: Counter[str] = Counter()
    waits = 1
    for text in compiled_step(model, job.mesh, ROWS, Sampling(1, top_p=top_p)):
        program = hlo.parse(text)
        for op, runs in _kernels(program, program.entry, 1):
            if op.opcode in ("while", "conditional"):
                waits += runs
            else:
                name = op.attribute("name") or f"{op.name} {op.arrays[0].shape}"
                moved[name] += runs * round(_bytes(op, program, Data(ROWS * k, FILLED)))
    return Step(_needed(model, k), moved, waits)


def compiled_step(model: Transformer, mesh: Any, rows: int, sampling: Sampling) -> list[str]:
    """Return the text of a step's two programs, for an abstract model on one absent device."""
    sharded = jax.eval_shape(partial(shard_for_inference, mesh=mesh), model)
    there = NamedSharding(sharded.mesh, P())

    def placed(tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), tree)

    sharded = dataclasses.replace(sharded, arrays=placed(sharded.arrays))
    ids, seed = placed((jax.ShapeDtypeStruct((rows,), "int32"), jax.ShapeDtypeStruct((), "uint32")))
    with jax.set_mesh(sharded.mesh):
        state = placed(programs.allocate.eval_shape(sharded, rows, SLOTS))
        settings = placed(sampling.operands())
        decode = programs.decode.lower(sharded, state, ids, ids)
        draw = programs.draw.lower(sharded.rows, state.logits, ids, ids, seed, settings)
        return [lowered.compile().as_text() or "" for lowered in (decode, draw)]


def _kernels(program: hlo.Program, name: str, runs: int) -> Iterator[tuple[hlo.Instruction, int]]:
    """Yield the kernels with their numbers of runs, and the control flow that needs the host."""
    for op in program.computations[name]:
        if op.opcode in ("call", "async-start") or op.trips is not None:
            body = op.attribute("body") or op.callees[0]
            yield from _kernels(program, body, runs * (1 if op.trips is None else op.trips))
        elif op.opcode not in FREE and not op.opcode.endswith("-done"):
            yield op, runs


def _bytes(op: hlo.Instruction, program: hlo.Program, data: Data) -> float:
    if op.attribute("name") != "cached_attention":
        return work(op, program, data).bytes
    # Of the stack's cache, this kernel reads one layer's filled slots.
    arrays = [x.arrays[0] for x in op.operands]
    read = (x.bytes / x.shape[0] * FILLED / SLOTS if len(x.shape) == 5 else x.bytes for x in arrays)
    return sum(read) + op.bytes


def _needed(model: Transformer, k: int) -> float:
    """Count the dense weights, the experts that uniform routing chooses, and the filled cache."""

    def size(tree: Any) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    idle = (1 - k / model.config.layers[0].num_experts) ** ROWS
    unread = size(model.embed) + idle * size(list(variables(model, ExpertParam).values()))
    cache = jax.eval_shape(lambda: caches.empty_cache(model.config, ROWS, FILLED, jnp.bfloat16))
    return size(model) - unread + size(cache)


def main(
    top_p: Annotated[float | None, typer.Option(help="Sample with this filter.")] = None,
) -> None:
    """Print the step's figures, and its kernels that move the most."""
    jax.config.update("jax_platforms", "cpu")
    step = account(top_p)
    largest = step.moved.most_common(10)
    print(format_table([{"kernel": name, "GB": f"{size / 1e9:.2f}"} for name, size in largest]))
    print(
        f"{step.moved.total() / 1e9:.1f} GB moved, {step.ratio:.2f} times the "
        f"{step.needed / 1e9:.1f} GB needed. Waits for the host: {step.waits}."
    )


if __name__ == "__main__":
    typer.run(main)
