"""The parts, their order and their time limits."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from benchmarks.gpu_check.findings import Finding, Session

MINUTES = 8


class Part(NamedTuple):
    """A check that runs in its own process: a `function(report)`, named as "module:function"."""

    name: str
    function: str

    @property
    def group(self) -> str:
        return self.name.partition("-")[0]


class Stage(NamedTuple):
    """Parts that run in parallel. They get `seconds`, plus the time that earlier stages left."""

    seconds: float
    parts: tuple[Part, ...]


def _stage(seconds: float, parts: dict[str, str]) -> Stage:
    return Stage(seconds, tuple(Part(n, f"{__package__}.{where}") for n, where in parts.items()))


DEVICES = _stage(35, {"devices": "devices:check"})
# A part that is timed has the card to itself, so JAX and PyTorch never compete for its memory.
ONE_GPU = (
    _stage(95, {"kernels": "kernels:check"}),
    _stage(35, {"layer-transformers": "baseline:layer"}),
    _stage(30, {"layer": "speed:layer"}),
    _stage(70, {"step-transformers": "baseline:step"}),
    _stage(55, {"step": "speed:step"}),
    # These are small, and spend their time compiling and importing. They start in this order, as
    # many at once as there are cores. A new check is a `function(report)` and a line here.
    _stage(
        159,
        {
            "train": "train:check",
            "parity-fp16": "parity_cases:fp16",
            "parity-bf16": "parity_cases:bf16",
            "parity-fp32": "parity_cases:fp32",
            "lora": "features:lora",
            "kernels-edges": "kernels:edges",
            "generation": "features:generation",
            "linear-attention": "features:linear_attention",
            "memory": "memory:check",
            "muon": "features:muon",
            "packed-values": "packed:values",
            # These end with a few seconds of timing, for which they wait until they are alone.
            "packed-step": "packed:step",
            "sampler": "sampler:check",
        },
    ),
)
SEVERAL_GPUS = _stage(330, {"collectives": "collectives:check"})
GROUPS = list(dict.fromkeys(p.group for stage in (*ONE_GPU, SEVERAL_GPUS) for p in stage.parts))


def stages(session: Session, only: Collection[str]) -> Iterator[Stage]:
    """Yield the stages to run. Those after the first depend on the devices that it has found."""
    yield DEVICES
    if (machine := session.machine) is None:
        return
    for seconds, parts in ONE_GPU:
        yield Stage(seconds, tuple(part for part in parts if not only or part.group in only))
    if only and "collectives" not in only:
        return
    if machine.devices > 1:
        yield SEVERAL_GPUS
    else:
        name, reason = "dispatchers and ZeRO over NCCL", "They need two GPUs."
        session.add(Finding("collectives", name, "FAILED" if only else "not run", reason))
