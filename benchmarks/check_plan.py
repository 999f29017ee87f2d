"""Compare `jaxmoe plan` with the compiler, and print the table in benchmarks/figures.md.

python -m benchmarks.check_plan cpu     # simulated devices
python -m benchmarks.check_plan h100    # compiled only; needs the CUDA plugin, no GPU
"""

import math
import os
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmoe.experiments.plan import plan
from jaxmoe.experiments.plan.request import read_request
from jaxmoe.experiments.workload import Workload
from jaxmoe.mesh import make_mesh
from jaxmoe.utils.collectives import collectives, peak_bytes
from jaxmoe.utils.units import format_bytes, parse_mesh

LIMITS = {"state": 0.02, "collectives": 0.05, "peak": 0.20}


def _model(precision: str, seq_len: int, k: int, **model: Any) -> dict[str, Any]:
    rest = {"precision": precision, "remat": "full", "data": {"seq_len": seq_len}}
    return {"model": model, "router": {"k": k}, **rest}


# fmt: off
MODELS = {
    "default": {"remat": "none"},
    "small": _model("fp32", 256, 2, d_model=256, d_hidden=512, num_layers=4, vocab_size=4096),
    "fine": _model(
        "fp32", 128, 4, d_model=192, d_hidden=96, num_layers=6, num_experts=[0, 32],
        dense_hidden=768, shared_hidden=192, vocab_size=1001,
    ),
    "Mixtral": _model(
        "bf16", 4096, 2, d_model=4096, d_hidden=14336, num_layers=32, num_heads=32,
        num_kv_heads=8, vocab_size=32000,
    ),
    "OLMoE": _model(
        "bf16", 2048, 8, d_model=2048, d_hidden=1024, num_layers=16, num_heads=16,
        num_experts=64, vocab_size=50304,
    ),
    "Qwen3-30B": _model(
        "bf16", 512, 8, d_model=2048, d_hidden=768, num_layers=48, num_heads=32,
        num_kv_heads=4, head_dim=128, num_experts=128, vocab_size=151936,
    ),
    "DeepSeek-V3": _model(
        "bf16", 4096, 8, d_model=7168, d_hidden=2048, num_layers=61, num_heads=128, head_dim=192,
        num_experts=[0] * 3 + [256] * 58, dense_hidden=18432, shared_hidden=2048, vocab_size=129280,
        latent={"kv_rank": 512, "q_rank": 1536, "rope_dim": 64, "v_dim": 128},
    ),
}
# fmt: on


class Case(NamedTuple):
    model: str
    mesh: str
    zero: int
    microbatches: int
    rows: int  # a device, over all microbatches
    settings: tuple[tuple[str, Any], ...] = ()


LAYOUTS = {
    "cpu": [
        Case("default", "2x4", 0, 1, 6),
        Case("default", "8x1", 1, 1, 6),
        Case("small", "8x1", 0, 1, 2),
        Case("small", "1x8", 0, 2, 8),
        Case("small", "4x2", 1, 1, 4),
        Case("small", "2x4", 2, 2, 4),
        Case("small", "2x4", 3, 1, 8),
        Case("small", "8x1", 3, 2, 2),
        Case("small", "3x2", 1, 2, 8, (("remat", "matmuls"),)),
        Case("fine", "1x8", 2, 1, 8),
        Case("fine", "2x4", 3, 2, 8),
        Case("default", "4x2", 2, 3, 6),
    ],
    "h100": [
        Case("Mixtral", "8x8", 3, 1, 2),
        Case("Mixtral", "8x8", 1, 4, 4),
        Case("Mixtral", "32x2", 3, 2, 2),
        Case("OLMoE", "1x8", 0, 1, 4),
        Case("OLMoE", "2x16", 2, 2, 8),
        Case("OLMoE", "1x64", 1, 1, 16, (("remat", "none"), ("data.seq_len", 256))),
        Case("Qwen3-30B", "4x16", 2, 1, 16, (("reduce_dtype", "half"),)),
        Case("Qwen3-30B", "8x8", 3, 2, 32),
        Case("DeepSeek-V3", "32x64", 3, 1, 2),
    ],
}


def workload_of(layout: Case) -> Workload:
    devices = math.prod(parse_mesh(layout.mesh))
    sizes = {"data.batch_size": layout.rows * devices, "microbatches": layout.microbatches}
    settings = MODELS[layout.model] | sizes | {"zero": layout.zero} | dict(layout.settings)
    return read_request(None, settings, devices).workload


def planned(workload: Workload, mesh: tuple[int, int], hardware: str) -> dict[str, float]:
    wanted = (*mesh, workload.zero.stage, workload.options["microbatches"])
    rows = plan(workload, devices=math.prod(mesh), hardware=hardware).rows
    (row,) = (r for r in rows if (r.data, r.expert, r.zero, r.microbatches) == wanted)
    sent = sum(row.collective_bytes.values())
    return {"state": row.state_bytes, "collectives": sent, "peak": row.peak_bytes}


def compiled(workload: Workload, mesh: tuple[int, int], hardware: str) -> dict[str, float]:
    """The step's own figures, with one exchange round."""
    if hardware == "h100":
        from tests.h100.topology import h100_mesh
    placed = h100_mesh(*mesh) if hardware == "h100" else make_mesh(*mesh)
    step = workload.trainer(placed).compile(workload.batch)
    leaves = jax.tree.leaves(workload.batch)
    batch = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in leaves) // placed.size
    return {
        "state": step.memory_analysis().argument_size_in_bytes - batch,  # type: ignore[union-attr]
        "collectives": sum(op.sent for op in collectives(step) if not op.dynamic),
        "peak": peak_bytes(step),
    }


def compare(workload: Workload, mesh: tuple[int, int], hardware: str) -> dict[str, tuple]:
    """For each figure, the compiler's value and the plan's relative error."""
    ours, actual = planned(workload, mesh, hardware), compiled(workload, mesh, hardware)
    return {name: (actual[name], ours[name] / actual[name] - 1) for name in LIMITS}


def main(hardware: str) -> int:
    # Machine code is made after buffers are assigned, and is never run here.
    quick = "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"
    os.environ.setdefault("XLA_FLAGS", quick)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print("| Model | Mesh | ZeRO | Microbatches x rows | State | Collectives | Peak |")
    print("|---" * 7 + "|")
    missed = 0
    for layout in LAYOUTS[hardware]:
        figures = compare(workload_of(layout), parse_mesh(layout.mesh), hardware)
        missed += any(abs(error) > LIMITS[name] for name, (_, error) in figures.items())
        name = ", ".join([layout.model, *(f"{key}={value}" for key, value in layout.settings)])
        batch = f"{layout.microbatches} x {layout.rows // layout.microbatches}"
        cells = [f"{format_bytes(size)} ({error:+.1%})" for size, error in figures.values()]
        print(
            f"| {name} | {layout.mesh} | {layout.zero} | {batch} | {' | '.join(cells)} |",
            flush=True,
        )
    print(f"\n{missed} of {len(LAYOUTS[hardware])} layouts are outside the limits {LIMITS}.")
    return int(missed > 0)


if __name__ == "__main__":
    if sys.argv[1:] not in (["cpu"], ["h100"]):
        sys.exit(__doc__)
    sys.exit(main(sys.argv[1]))
