"""The cases for LoRA, for a packed or offloaded base, and for the post-training objectives."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from parity.reference.specs import ObjectiveSpec
from parity.suite.case import Case
from parity.suite.checks.lora import check_lora
from parity.suite.checks.objectives import check_objective

_PACKERS = {"nf4": ("bitsandbytes",), "int4": ("compressed_tensors",)}


def _lora() -> Iterator[Case]:
    yield Case("lora", "2x2", check_lora, needs=("peft",))
    # The same model, which PyTorch runs on whole rows.
    yield Case("context", "2x2,context=4", check_lora, needs=("peft",))
    # And again, with one of its two layers on each stage.
    yield Case("pipeline", "2x2,pipeline=2", check_lora, needs=("peft",))
    offloaded = partial(check_lora, offload=True)
    yield Case("lora-offload", "2x2", offloaded, default=False, needs=("peft",))


def _packed() -> Iterator[Case]:
    def case(packing: str, name: str, mesh: str, default: bool = False, **options: Any) -> Case:
        check, needs = partial(check_lora, packing=packing, **options), _PACKERS.get(packing, ())
        return Case(f"packed-{packing}{name}", mesh, check, default=default, needs=("peft", *needs))

    for packing in ("nf4", "mxfp4", "fp8", "int4"):
        yield case(packing, "", "2x2", packing == "nf4")
        yield case(packing, "-offload", "2x2", packing == "mxfp4", offload=True)
    yield case("nf4", "-offload-zero0", "2x4", zero=0, offload=True)
    yield case("nf4", "", "2x2,context=2,pipeline=2")
    yield case("fp8", "", "3x2")  # ZeRO pads the codes and the scales
    yield case("mxfp4", "-hidden-split", "2x2", split="hidden")  # a slice ends inside a block


_SUPERVISED = {"loss_weights": (1.0, 0.3)}
# A name's first word is its objective. Each runs with LoRA and without.
_VARIANTS: dict[str, dict[str, Any]] = {
    "dpo": {},
    "dpo-sft": {"loss_type": ("sigmoid", "sft"), "beta": 0.3} | _SUPERVISED,
    "dpo-ipo-sft": {"loss_type": ("ipo", "sft")} | _SUPERVISED,
    "distill": {},
    "distill-forward": {"beta": 0.0},
    "distill-jsd": {"beta": 0.3, "temperature": 1.5},
    "grpo": {},
    "grpo-reference": {"beta": 0.2, "temperature": 0.8, "epsilon_high": 0.28},
    "grpo-sequence": {"importance_sampling_level": "sequence", "epsilon": 0.1},
    "grpo-sequence-reference": {
        "importance_sampling_level": "sequence",
        "epsilon": 0.1,
        "beta": 0.2,
        "loss_type": "grpo",
    },
    "grpo-dr": {"loss_type": "dr_grpo", "max_completion_length": 9},
}
_DEFAULT = ("dpo-sft-lora", "distill-jsd", "grpo-reference-lora")


def _objectives() -> Iterator[Case]:
    specs = {
        name + "-lora" * lora: ObjectiveSpec(name.split("-")[0], lora, tuple(options.items()))
        for name, options in _VARIANTS.items()
        for lora in (False, True)
    }
    for name, spec in specs.items():
        default = name in _DEFAULT
        together = tuple(specs[other] for other in specs if (other in _DEFAULT) == default)
        check = partial(check_objective, spec=spec, together=together)
        yield Case(name, "2x2", check, default=default, needs=("peft", "trl"))
        if default:
            yield Case(
                name, "2x2,context=2,pipeline=2", check, default=False, needs=("peft", "trl")
            )


FINE_TUNING = [*_lora(), *_packed(), *_objectives()]
