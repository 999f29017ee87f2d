"""The parts, their order and their time limits."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from benchmarks.gpu_check.findings import Finding, Session

MINUTES = 8


class Part(NamedTuple):
    """`function(report)`, named as "module:function"."""

    name: str
    function: str

    @property
    def group(self) -> str:
        return self.name.partition("-")[0]


class Stage(NamedTuple):
    """Parts that run side by side. They get `seconds`, and whatever earlier stages left over."""

    seconds: float
    parts: tuple[Part, ...]


DEVICES = Stage(45, (Part("devices", f"{__package__}.devices:check"),))
# A part that is timed has the card to itself, so JAX and PyTorch never compete for its memory.
ONE_GPU = (
    Stage(90, (Part("kernels", f"{__package__}.kernels:check"),)),
    Stage(40, (Part("layer-transformers", f"{__package__}.baseline:layer"),)),
    Stage(35, (Part("layer", f"{__package__}.speed:layer"),)),
    Stage(75, (Part("step-transformers", f"{__package__}.baseline:step"),)),
    Stage(60, (Part("step", f"{__package__}.speed:step"),)),
    # These are small, and spend their time compiling and importing.
    Stage(
        125,
        (
            Part("train", f"{__package__}.train:check"),
            Part("parity-fp16", f"{__package__}.agreement:fp16"),
            Part("parity-bf16", f"{__package__}.agreement:bf16"),
            Part("parity-fp32", f"{__package__}.agreement:fp32"),
            Part("memory", f"{__package__}.memory:check"),
        ),
    ),
)
SEVERAL_GPUS = Stage(330, (Part("collectives", f"{__package__}.collectives:check"),))
GROUPS = list(dict.fromkeys(p.group for stage in (*ONE_GPU, SEVERAL_GPUS) for p in stage.parts))


def stages(session: Session, only: Collection[str]) -> Iterator[Stage]:
    """What to run. The stages after the first depend on the devices that it has found."""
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
