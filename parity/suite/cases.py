"""The list of cases, and the filters that select from it."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from jaxmoe.errors import UsageError, either
from jaxmoe.mesh import parse_mesh_shape
from jaxmoe.sharding import Buckets, Chunks, PerTensor, Zero
from parity.reference.specs import (
    CapacitySpec,
    ClassifierSpec,
    LanguageSpec,
    LayerSpec,
    Recipe,
    RouterSpec,
)
from parity.suite.case import Case
from parity.suite.checks.layer import check_layer, check_random, check_transformers
from parity.suite.checks.mtp import check_prediction
from parity.suite.checks.placement import (
    RebalancingHarness,
    check_against_local,
    check_groups,
    check_mixed,
)
from parity.suite.checks.training import check_training
from parity.suite.fine_tuning import FINE_TUNING

_TOP1 = RouterSpec(k=1, renormalize=False)
_SLOTS = CapacitySpec(1.25, "colossalai", minimum=4, eval_factor=2.0)
_COLOSSALAI = RouterSpec(renormalize=False, balance="device", capacity=_SLOTS)
_DEEPSEEK = RouterSpec(4, "sigmoid", scale=2.5, groups=4, top_groups=2, bias_rate=0.0)
_GELU = LayerSpec(activation="gelu", bias=True)


def _layers() -> Iterator[Case]:
    mixtral = partial(check_transformers, family="mixtral", spec=LayerSpec())
    for mesh in ("1x1", "1x4", "2x2", "4x1", "2x4"):
        yield Case("layer", mesh, partial(check_layer, spec=LayerSpec()))
        yield Case("mixtral-block", mesh, mixtral)
    families = {
        "qwen2-moe": LayerSpec(
            router=RouterSpec(3, renormalize=False), shared_hidden=28, shared_gate=True
        ),
        "deepseek-v3": LayerSpec(
            experts=16, router=replace(_DEEPSEEK, group_top=2), shared_hidden=20
        ),
        "gpt-oss": LayerSpec(activation="clamped_swiglu", bias=True, router_bias=True),
    }
    for family, spec in families.items():
        check = partial(check_transformers, family=family, spec=spec)
        yield Case(f"{family}-block", "2x2", check, default=family != "gpt-oss")
    yield Case("layer", "2x2", partial(check_layer, spec=LayerSpec()), "bf16")
    residual = partial(check_layer, spec=replace(_GELU, residual=True))
    yield Case("layer-residual", "2x2", residual)
    yield Case("layer-residual", "2x2", residual, "fp16", default=False)
    yield Case(
        "layer-masked", "2x3", partial(check_layer, spec=replace(_GELU, experts=6), masked=True)
    )
    yield Case(
        "layer-few-experts",
        "2x4",
        partial(check_layer, spec=LayerSpec(experts=2, router=_TOP1)),
        default=False,
    )
    hidden = replace(_GELU, experts=3, split="hidden")
    yield Case("layer-hidden-split", "2x2", partial(check_layer, spec=hidden))


def _routers() -> Iterator[Case]:
    def case(name: str, router: RouterSpec, default: bool = True, **options: Any) -> Case:
        spec = LayerSpec(experts=16, router=router)
        check = partial(check_layer, spec=spec, **options)
        return Case(f"router-{name}", "2x2", check, default=default)

    sinkhorn = RouterSpec(2, "sinkhorn", renormalize=False)
    noisy = replace(_COLOSSALAI, noise="gaussian")
    by_sequence = CapacitySpec(1.0, scope="sequence")
    yield case("colossalai-top1", replace(_COLOSSALAI, k=1))
    yield case("colossalai-top2", _COLOSSALAI)
    yield case("colossalai-evaluation", noisy, training=False)
    yield case(
        "colossalai-minimum", replace(_COLOSSALAI, capacity=replace(_SLOTS, minimum=15)), False
    )
    yield case("sigmoid-groups-bias", _DEEPSEEK)
    yield case("softmax-groups", RouterSpec(4, groups=4, top_groups=2), False)
    yield case(
        "pre-softmax-groups", RouterSpec(4, renormalize=False, groups=4, top_groups=2), False
    )
    yield case("drop-by-probs", RouterSpec(capacity=CapacitySpec(1.1, drop="probs")))
    yield case("per-sequence", RouterSpec(balance="sequence", capacity=by_sequence))
    yield case("sinkhorn-top2", sinkhorn)
    yield case("sinkhorn-top1", replace(sinkhorn, k=1, capacity=CapacitySpec(1.0)), False)
    yield case("sinkhorn-evaluation", sinkhorn, False, training=False)

    # Each spread is near the noise's own size, so that the loads depend on its strength.
    for name, router, spread in [
        ("jitter", replace(_TOP1, noise="jitter"), 0.02),
        ("input-jitter", replace(_TOP1, noise="input-jitter"), 0.02),
        ("gaussian", replace(_TOP1, noise="gaussian"), 0.15),
        ("random-drop", replace(_TOP1, capacity=replace(_SLOTS, drop="random")), 1.0),
    ]:
        check = partial(check_random, spec=LayerSpec(4, 4, 4, router), spread=spread)
        yield Case(f"router-{name}", "2x2", check, default=name != "input-jitter")

    balanced = LayerSpec(router=RouterSpec(score="sigmoid", bias_rate=0.01))
    recipe = Recipe(ClassifierSpec((balanced,)), steps=4, clip=0.5)
    check = partial(check_training, recipe=recipe)
    yield Case("router-bias-update", "2x2", check)
    # This reuses the PyTorch run of the case above.
    placed = partial(check, variants={"": {"zero": 3}}, harness_type=RebalancingHarness)
    yield Case("rebalance", "2x2", placed)


def _expert_parallel() -> Iterator[Case]:
    check = partial(check_against_local, recipe=Recipe(ClassifierSpec((_GELU,))))
    for mesh in ("2x2", "1x4", "4x2"):
        yield Case("ep-vs-local", mesh, check, scenario=1, default=mesh == "2x2")


def _zero3() -> Iterator[Case]:
    # A capacity of 0.75 drops tokens whatever the routing.
    router = replace(_COLOSSALAI, capacity=replace(_SLOTS, factor=0.75))
    layer = replace(_GELU, experts=4, router=router, residual=True)
    recipe = Recipe(
        ClassifierSpec((layer,), depth=2, unused_weights=True), "fsdp", steps=6, rows=16, clip=0.5
    )
    gathers = {
        "per-tensor": {"zero": Zero(3, packing=PerTensor())},
        "bucketed": {"zero": Zero(3, packing=Buckets())},
    }
    overflowing = partial(check_training, recipe=replace(recipe, overflow_step=3), variants=gathers)
    yield Case("zero3", "2x2", overflowing, "fp16", 2)
    yield Case("zero3", "1x2", overflowing, "fp16", 2)
    yield Case(
        "zero3", "2x2", partial(check_training, recipe=recipe, variants=gathers), "fp32", 2, False
    )


def _placement() -> Iterator[Case]:
    for world in range(1, 9):
        yield Case("groups", f"1x{world}", check_groups, scenario=3)
    for mesh, counts in {
        "2x4": (1, 2, 8),
        "1x2": (1, 4),
        "1x3": (3, 6),
        "2x2": (2, 4),
        "1x5": (1, 5),
        "1x6": (3, 12),
        "1x7": (1, 7),
        "1x8": (2, 4, 16),
    }.items():
        layers = tuple(LayerSpec(experts=count, router=_TOP1) for count in counts)
        check = partial(check_mixed, recipe=Recipe(ClassifierSpec(layers), clip=0.1))
        yield Case("mixed-experts", mesh, check, scenario=3, default=mesh == "2x4")


def _distributed_optimizer() -> Iterator[Case]:
    # The head is upstream's Linear(8, 2), and 64 bytes make several buckets.
    model = ClassifierSpec(features=251, width=8, classes=2)
    recipe = Recipe(model, "ddp", 500, 2, clip=1.0, learning_rate=1e-3, growth_interval=150)
    zero = partial(Zero, 2, packing=Buckets(64))
    overlaps = {
        "overlap off": {"zero": zero(overlap_grad_reduce=False)},
        "overlap on": {"zero": zero(overlap_grad_reduce=True, overlap_param_gather=True)},
    }
    check = partial(check_training, variants=overlaps)
    overflowing = replace(recipe, overflow_step=200)
    yield Case("dist-optimizer", "8x1", partial(check, recipe=overflowing), "fp16", 4)
    yield Case("dist-optimizer", "8x1", partial(check, recipe=recipe), "bf16", 4, False)
    reuse = {"": {"zero": zero(reuse_fp32_param=True)}}
    moe = Recipe(ClassifierSpec((_GELU,)), steps=6, clip=0.2)
    check = partial(check_training, recipe=moe, variants=reuse)
    yield Case("dist-optimizer-moe", "2x4", check, "bf16", 4, False)


def _chunks() -> Iterator[Case]:
    model = LanguageSpec(vocab=127, length=16, width=16, heads=2)
    recipe = Recipe(model, "ddp", steps=6, rows=4, clip=0.5, overflow_step=3)
    plans = {
        "1x1": Zero(3, packing=Chunks(split_number=5), offload=1.0),
        "2x1": Zero(3, packing=Chunks("optimal", min_bytes=2048), cache_bytes=1 << 20),
        # This cache holds one of the two blocks.
        "4x1": Zero(
            3, packing=Chunks("minimum_waste", min_bytes=2048), cache_bytes=8192, offload=0.5
        ),
    }
    for mesh, zero in plans.items():
        check = partial(check_training, variants={"": {"zero": zero}})
        for reduce in ("fp32", "fp16"):
            variant = partial(check, recipe=replace(recipe, half_reduce=reduce == "fp16"))
            default = (mesh, reduce) in [("2x1", "fp32"), ("4x1", "fp16")]
            yield Case(f"gpt2-chunks-reduce-{reduce}", mesh, variant, "fp16", 5, default)
    # In fp32, a block is twice as large.
    wider = {"": {"zero": replace(plans["4x1"], cache_bytes=16384)}}
    check = partial(check_training, recipe=replace(recipe, overflow_step=None), variants=wider)
    yield Case("gpt2-chunks", "4x1", check, "fp32", 5, default=False)


# Wide enough that a GPU takes its fast kernels for both the experts and attention.
TRANSFORMER = Recipe(
    LanguageSpec(vocab=256, length=128, width=128, heads=2, depth=1, experts=4), steps=8, rows=2
)


def _one_device() -> Iterator[Case]:
    """Yield the training cases that a machine with one GPU can run."""
    yield Case("transformer", "1x1", partial(check_training, recipe=TRANSFORMER), "bf16")
    model = ClassifierSpec((LayerSpec(d_model=128, d_hidden=128),), width=128)
    recipe = Recipe(model, steps=4, rows=256, clip=0.5, overflow_step=2)
    offloaded = {"": {"zero": Zero(offload=1.0)}}
    check = partial(check_training, recipe=recipe, variants=offloaded)
    yield Case("overflow-offload", "1x1", check, "fp16")


def _curve() -> Iterator[Case]:
    model = LanguageSpec(vocab=256, length=32, width=32, heads=4, experts=4)
    recipe = Recipe(model, "ddp", steps=200, rows=4, clip=1.0, learning_rate=3e-3, eps=1e-3)
    yield Case("curve", "2x2", partial(check_training, recipe=recipe, variants={"": {"zero": 1}}))


CASES = [
    *_layers(),
    *_routers(),
    *_expert_parallel(),
    *_zero3(),
    *_placement(),
    *_distributed_optimizer(),
    *_chunks(),
    *_one_device(),
    *_curve(),
    *FINE_TUNING,
    Case("mtp", "2x2,context=2,pipeline=2", check_prediction),
    Case("mtp", "2x2", check_prediction, default=False),
]


def select(
    names: Sequence[str] = (),
    meshes: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    scenarios: Sequence[int] = (),
    full: bool = False,
) -> list[Case]:
    """Return the default cases or, given `full` or any filter, all cases that pass the filters."""
    if not (names or meshes or dtypes or scenarios or full):
        return [case for case in CASES if case.default]
    filters: list[tuple[str, Sequence[Any], Callable[[Case, Any], bool]]] = [
        ("name", names, lambda case, name: fnmatchcase(case.name, f"*{name}*")),
        ("mesh", meshes, lambda case, mesh: parse_mesh_shape(case.mesh) == parse_mesh_shape(mesh)),
        ("dtype", dtypes, lambda case, dtype: case.dtype == dtype),
        ("scenario", scenarios, lambda case, scenario: case.scenario == scenario),
    ]
    chosen = CASES
    for field, values, accepts in filters:
        for value in values:
            if not any(accepts(case, value) for case in CASES):
                raise UsageError(f"No case has the {field} {value!r}. {_suggest(field, value)}")
        if values:
            chosen = [case for case in chosen if any(accepts(case, value) for value in values)]
    if not chosen:
        raise UsageError("No case fits all of these filters. See them with --list --full.")
    return chosen


def _suggest(field: str, value: Any) -> str:
    if field != "name":
        return f"Use {either(sorted({getattr(case, field) for case in CASES} - {None}))}."
    close = difflib.get_close_matches(value, {case.subject for case in CASES}, n=1)
    return f"Did you mean {close[0]!r}?" if close else "See the names with --list --full."
