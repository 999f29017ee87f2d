"""A packed and an offloaded base: their values, and LoRA's gradients, memory and speed on them."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxmoe
from benchmarks.gpu_check.findings import Report
from benchmarks.gpu_check.programs import MODEL_TOLERANCE, check_fast_kernels, largest_error
from benchmarks.gpu_check.random_base import base_config, load_base, lora_trainer
from benchmarks.gpu_check.sizes import Sizes
from jaxmoe.layers.nf4 import expert_matrices, nf4_format, to_nf4
from jaxmoe.layers.packed import SCALE_DTYPES, SCALES, TABLES, Format, widen, widened
from jaxmoe.training import TrainState

_FORMATS = {
    "NF4": Format("nf4", 64, "bf16"),
    "MXFP4": Format("e2m1", 32, "e8m0"),
    "int4": Format("int4", 32, "bf16"),
    "block FP8": Format("e4m3", 128, "fp32", per_byte=1),
}
# A device's peak cannot be reset, so the smaller ones come first.
_BASES: dict[str, dict[str, Any]] = {
    "offloaded": {"quantize": "nf4", "offload": True},
    "packed": {"quantize": "nf4"},
    "widened": {},
}
_COST = 1.2  # of packing, at most
_ROUNDS = 9


def values(report: Report) -> None:
    """Compare widening and quantising on the card with the host's, bit for bit."""
    for name, held in _FORMATS.items():
        with report.attempt(name):
            _check_widening(report, name, held)
    _check_quantising(report)


def step(report: Report) -> None:
    """Take LoRA steps on one base, held in NF4 on the host, in NF4 on the card, and widened."""
    sizes = report.session.sizes
    config, batch = base_config(sizes, sizes.base_layers), _batch(sizes)
    trainers = {name: lora_trainer(config, **holding) for name, holding in _BASES.items()}
    for name, trainer in trainers.items():
        check_fast_kernels(report, f"{name}: the step", trainer.lower(batch), jnp.bfloat16)
    with ThreadPoolExecutor() as pool:  # they are traced by now, and XLA releases the GIL
        list(pool.map(lambda trainer: trainer.compile(batch), trainers.values()))

    states: dict[str, TrainState] = {}
    peaks: dict[str, int] = {}
    base: Any = None  # the packed one, when the last is widened from it
    for name, trainer in trainers.items():
        before = _memory("bytes_in_use")
        base = load_base(config, **_BASES[name]) if _BASES[name] else widened(base)
        state = trainer.init(weights=base)
        states[name] = jax.block_until_ready(trainer.step(state, batch)[0])
        peaks[name] = _memory("peak_bytes_in_use") - before
    _check_memory(report, states, peaks)

    trees = {name: jax.device_get(trainers[name].to_logical(x)) for name, x in states.items()}
    expected = trees.pop("widened")
    leaves = jax.tree.leaves(expected["optimizer"])
    report.check("every adapter has a gradient", all(x.any() for x in leaves))
    for name, tree in trees.items():
        report.check(f"{name}: the base's fingerprints", tree["base"] == expected["base"])
        error = largest_error(tree["optimizer"], expected["optimizer"])
        report.within(f"{name}: gradients, against the widened base's", error, MODEL_TOLERANCE)
    _time(report, trainers, states, batch)


def _check_widening(report: Report, name: str, held: Format) -> None:
    sizes, rng = report.session.sizes, np.random.default_rng(0)
    shapes = held.arrays((2, sizes.d_model, sizes.d_hidden))
    codes = rng.integers(256, size=shapes[0].shape, dtype=np.uint8)
    factors = np.exp2(rng.uniform(-20, 4, shapes[1].shape)).astype(SCALE_DTYPES[held.scales])
    if held.codes == "e4m3":
        codes[codes % 128 == 127] = 0  # NaN
        exact = codes.view(jnp.float8_e4m3fn).astype(np.float32)
    else:
        halves = np.stack([codes % 16, codes // 16], axis=2)
        exact = TABLES[held.codes][halves].reshape(len(codes), -1, sizes.d_hidden)
    exact *= factors.astype(np.float32)[:, np.arange(sizes.d_model) // held.block]
    on_card = jax.jit(widen, static_argnums=(2, 3))
    for dtype in ("bf16", "fp32"):
        found = on_card(codes, factors.view(shapes[1].dtype), held, SCALE_DTYPES[dtype])
        _check_bits(report, f"{name} widened to {dtype}", found, exact.astype(found.dtype))


def _check_quantising(report: Report) -> None:
    """Load a checkpoint into NF4 in host memory. The card quantises it as it is read."""
    sizes, folder = report.session.sizes, report.session.scratch / "bf16-base"
    model = load_base(base_config(replace(sizes, experts=2, k=1), layers=2))
    jaxmoe.to_hf(model, folder, dtype="bf16")
    loaded = jaxmoe.from_hf(folder, jaxmoe.make_mesh(), dtype="bf16", quantize="nf4", offload=True)
    for plain, packed in zip(expert_matrices(model), expert_matrices(loaded), strict=True):
        weight = jax.device_put(np.asarray(plain.param.get_value()), jax.devices("cpu")[0])
        codes, scales = to_nf4(weight, nf4_format(weight.shape[-2], "bf16"))
        found: dict[str, tuple[nnx.Param, jax.Array]] = {
            "codes": (packed.param, codes),
            "scales": (getattr(packed.layer, packed.name + SCALES), scales),
        }
        for part, (param, expected) in found.items():
            name = f"NF4's {part} of {packed.name}, against the CPU's"
            _check_bits(report, name, param.get_value(), expected)


def _check_bits(report: Report, name: str, found: Any, expected: Any) -> None:
    ours, theirs = (np.asarray(x).view(f"u{x.dtype.itemsize}") for x in (found, expected))
    differing = np.count_nonzero(ours != theirs)
    report.check(name, not differing, f"{differing:,} of {theirs.size:,} differ")


def _batch(sizes: Sizes) -> dict[str, Any]:
    """Return one row with uniformly random routes, so that rounding cannot change the routing."""
    rng = np.random.default_rng(0)
    text = rng.integers(sizes.vocab, size=(1, sizes.length + 1), dtype=np.int32)
    scores = rng.random((sizes.base_layers, 1, sizes.length, sizes.experts))
    routes = scores.argsort(-1)[..., : sizes.k].astype(np.int32)
    return {"tokens": text[:, :-1], "labels": text[:, 1:], "routes": list(routes)}


def _memory(figure: str) -> int:
    return (jax.devices()[0].memory_stats() or {}).get(figure, 0)


def _check_memory(report: Report, states: dict[str, TrainState], peaks: dict[str, int]) -> None:
    """Check that the experts leave the card, and that the peak falls by half of that or more."""
    experts = {
        name: sum(
            x.nbytes
            for path, x in state.base.items()
            if "/experts/" in path and x.sharding.memory_kind != "pinned_host"
        )
        for name, state in states.items()
    }
    for name, most in (("packed", 1 / 3), ("offloaded", 0)):
        share = experts[name] / experts["widened"]
        report.within(f"{name}: the experts", share, most, "Share of their bf16 bytes on the card")
    if report.needs_a_gpu("the peak of loading and of a step"):
        return
    for name, peak in peaks.items():
        detail = f"{peak / 1e9:.2f} GB, of which the experts are {experts[name] / 1e9:.2f}"
        report.figure(f"{name}: peak memory", peak, detail)
    for name, larger in (("packed", "widened"), ("offloaded", "packed")):
        limit = peaks[larger] - (experts[larger] - experts[name]) / 2
        report.within(f"{name}: loading and a step", peaks[name] / 1e9, limit / 1e9, "Peak GB")


def _time(
    report: Report, trainers: dict[str, jaxmoe.Trainer], states: dict[str, TrainState], batch: Any
) -> None:
    """Time the bases in turn, so that a change in the card's clock cancels in their ratios."""
    placed = {name: trainer.place(batch) for name, trainer in trainers.items()}

    def seconds(name: str) -> float:
        start = time.perf_counter()
        states[name] = jax.block_until_ready(trainers[name].step(states[name], placed[name])[0])
        return time.perf_counter() - start

    with report.session.alone_on_the_card():
        rounds = [{name: seconds(name) for name in trainers} for _ in range(_ROUNDS)]
    for name in trainers:
        median = statistics.median(times[name] for times in rounds)
        report.figure(f"{name}: a step", median, f"{1000 * median:.4g} ms")
    packed, offloaded = (
        statistics.median(times["widened"] / times[name] for times in rounds)
        for name in ("packed", "offloaded")
    )
    report.target("packed: speed beside the widened base's", packed, round(1 / _COST, 3), "x")
    report.figure("offloaded: speed beside the widened base's", offloaded, f"{offloaded:.3g}x")
