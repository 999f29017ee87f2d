"""Fine-tunes of released models on one card, and their speed beside the unpacked step's."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks.cards import ALL_TARGETS
from benchmarks.roofline import account
from benchmarks.roofline.job import ReferenceJob
from benchmarks.roofline.timeline import ASSUMED, Rates
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.hardware import PROFILES, hardware_of
from jaxmoe.models import read_config
from jaxmoe.models.config import Storage
from jaxmoe.utils import hlo

_SHARED = {
    "mesh": "1x1",
    "precision": "bf16",
    "data.seq_len": 2048,
    "data.batch_size": 1,
    "zero.reuse_fp32_param": True,
    "lora.offload": False,
}


class FineTune(NamedTuple):
    """LoRA on every projection of a model in `benchmarks/models`, and its limit in bytes."""

    model: str
    card: str
    settings: dict[str, Any]
    limit: float

    def job(self, overrides: dict[str, Any]) -> ReferenceJob:
        path = Path(__file__).with_name("models") / f"{self.model}.json"
        config = load_config(None, {"init": str(path)} | _SHARED | self.settings | overrides)
        return ReferenceJob(config, imported=read_config(path), card=self.card)


_NF4 = {"lora.rank": 4, "lora.quantize": "nf4"}
_LONG: dict[str, Any] = {"lora.rank": 8, "data.seq_len": 16384}
_LONG_NF4 = _LONG | {"lora.quantize": "nf4"}
FINE_TUNES = {
    "qwen3-24gb": FineTune(
        "qwen3-30b-a3b", "4090", _NF4 | {"remat": "everything", "optimizer.moments": "bf16"}, 23.5e9
    ),
    "qwen3-12gb": FineTune("qwen3-30b-a3b", "4070", _NF4 | {"lora.offload": True}, 11e9),
    "gpt-oss-20b-16gb": FineTune(
        "gpt-oss-20b", "4080", {"lora.rank": 8, "lora.offload": True}, 15.5e9
    ),
    "gpt-oss-120b-80gb": FineTune("gpt-oss-120b", "h100", {"lora.rank": 2}, 76e9),
    # One row of 16k tokens on an H100, with the least packing and offload that fits.
    **{
        name: FineTune(name, "h100", settings, 78e9)
        for name, settings in {
            "granite-4-h-tiny": _LONG,
            "granite-4-h-small": _LONG_NF4,
            "gemma-4-26b-a4b": _LONG,
            "gemma-4-31b": _LONG | {"lora.offload": True},
            "nemotron-3-nano": _LONG,
            "nemotron-3-super": _LONG_NF4 | {"lora.offload": True},
            "qwen3.8-flash-next": _LONG_NF4 | {"lora.offload": True},
        }.items()
    },
    # The cost of packing, on a card that holds the base either way.
    "qwen3-80gb": FineTune(
        "qwen3-30b-a3b", "h100", _NF4 | {"lora.rank": 8, "data.seq_len": 4096}, 32e9
    ),
}


def unpacked(job: ReferenceJob) -> ReferenceJob:
    """Return the job with its whole base in bf16 on the device, which gets room for it."""
    assert job.imported
    return dataclasses.replace(
        job,
        config=job.config.replace({"lora.quantize": None, "lora.offload": None}),
        imported=dataclasses.replace(job.imported, storage=Storage()),
        memory=10**12,
    )


def modelled_speed(job: ReferenceJob, compiled: jax.stages.Compiled) -> float:
    """Model the step's tokens per second on the job's card."""
    program = hlo.parse(compiled.as_text() or "")
    return job.tokens / account.step_seconds(program, job, _rates(job.card))


def _rates(card: str) -> Rates:
    """Assume that each kernel reaches the same share of this card's peak as of an H100's."""
    ours, h100 = hardware_of(ALL_TARGETS[card].device_kind), PROFILES["h100"]
    peaks = {"fp32": "fp32_flops", "memory": "memory_bandwidth", "link": "link", "host": "offload"}

    def scaled(kernel: str, rate: float) -> float:
        peak = peaks.get(kernel, "flops")
        return rate * getattr(ours, peak) / getattr(h100, peak)

    return ASSUMED._replace(kernels={k: scaled(k, rate) for k, rate in ASSUMED.kernels.items()})
