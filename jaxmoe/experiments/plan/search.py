"""The `plan` function: it lists the layouts, recommends one, and adds notes and remedies."""

import bisect
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from jaxmoe.distributed.devices import GPU_MEMORY_FRACTION, MAX_CPU_DEVICES
from jaxmoe.errors import UsageError, check_count
from jaxmoe.experiments.hardware import Hardware, parse_hardware
from jaxmoe.experiments.plan import advice
from jaxmoe.experiments.plan.advice import Alternative, offload_cost
from jaxmoe.experiments.plan.estimate import Estimate
from jaxmoe.experiments.plan.floor import leanest_bytes
from jaxmoe.experiments.plan.planner import Choices, Planner
from jaxmoe.experiments.plan.request import PLANNED_KEYS, Request, What, read_request
from jaxmoe.experiments.plan.result import Plan, describe
from jaxmoe.experiments.plan.trace import Trace
from jaxmoe.experiments.workload import Workload
from jaxmoe.kernels import BACKENDS
from jaxmoe.layers.packed import is_scales, shape_of
from jaxmoe.mesh import MeshShape
from jaxmoe.sharding import Zero
from jaxmoe.training.batch import check_batch_size
from jaxmoe.utils.units import format_bytes, parse_count, parse_memory

MAX_DEVICES = 2**17
MAX_TOKENS = 2**24  # per device and step
_JAX_FRACTION = 0.75
# With one of these set, `jaxmoe train` leaves the fraction to JAX.
_ALLOCATOR_SETTINGS = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR")
_ROUTING = {
    "even": "Routing is assumed to be even.",
    "skewed": "Routing is assumed as skewed as a released model's, with no rebalancing.",
    "placed": "Routing is assumed as skewed as a released model's, with rebalancing if it helps.",
}


def plan(
    what: What | Workload = None,
    *,
    devices: int = 1,
    memory: int | str | None = None,
    devices_per_host: int | None = None,
    hardware: str | Hardware = "h100",
    overrides: Mapping[str, Any] | None = None,
    tokens: int | str | None = None,
    host_memory: int | str | None = None,
) -> Plan:
    """Estimate every valid layout, and recommend one. No weight is allocated.

    Args:
        what: A config, its path, the path of a Hugging Face `config.json` or of its folder, a
            hub name, None for the default config, or your own model as a `Workload`.
        devices: The number of devices on all hosts.
        memory: Memory per device, such as "80GB". By default the config's, or else the hardware's.
        devices_per_host: By default the hardware's.
        hardware: A `Hardware`, or a card's name with any changes: "4090", "h100,network=25GB".
        overrides: Config keys to change, such as `{"data.batch_size": 512}`.
        tokens: Estimate the time to train on this many tokens, such as "1T".
        host_memory: Memory per host, which limits offloading. By default there is no limit.
    """
    check_count("devices", devices)
    if devices > MAX_DEVICES:
        raise UsageError(f"A plan takes at most {MAX_DEVICES:,} devices, not {devices:,}.")
    budget = None if tokens is None else parse_count(tokens)
    hardware = parse_hardware(hardware) if isinstance(hardware, str) else hardware
    cpu = hardware.name == "cpu"
    if isinstance(what, Workload):
        if overrides:
            raise UsageError("overrides are for configs. Give the Workload its options instead.")
        request, workload, notes = None, what, []
    else:
        if cpu and devices > MAX_CPU_DEVICES:
            raise UsageError(
                f"`jaxmoe train` simulates at most {MAX_CPU_DEVICES} CPU devices, not {devices:,}. "
                "Plan for fewer, or for other hardware."
            )
        request = read_request(what, overrides or {}, devices, cpu, bf16=not hardware.lacks_bf16)
        workload, notes = request.workload, list(request.notes)
        memory = request.config.memory if memory is None else memory
    if memory is not None:
        hardware = dataclasses.replace(hardware, memory=parse_memory(memory))
    if host_memory is not None:
        host_memory = parse_memory(host_memory, "host memory")
        hardware = dataclasses.replace(hardware, host_memory=host_memory)
    if devices_per_host is not None:
        hardware = dataclasses.replace(hardware, devices_per_host=devices_per_host)

    if workload.tokens > MAX_TOKENS * devices:
        raise UsageError(
            f"A plan takes at most {MAX_TOKENS:,} tokens per device in a step, not "
            f"{workload.tokens // devices:,}. Use a smaller batch."
        )

    fraction = 1.0
    if not cpu and (request or memory is None):  # a Workload may use all of a given `memory`
        fraction, note = _memory_fraction(by_command=request is not None)
        notes.append(note)
    usable = hardware.memory * fraction
    planner = (
        request.planner(hardware, devices)
        if request
        else _workload_planner(workload, hardware, devices)
    )
    rows = sorted(
        planner.rows(usable, devices), key=lambda row: (row.estimated_seconds, row.peak_bytes)
    )
    if not rows:
        check_batch_size(workload.rows, devices, advice=_on_batch_size)
    smallest = min(rows, key=lambda row: row.peak_bytes)
    is_tight = smallest.peak_bytes <= usable and planner.host_holds(smallest)
    best = planner.best(rows, usable) or (smallest if is_tight else None)
    others: list[Alternative] = []
    is_fine_tune = request and request.config.init and devices <= hardware.devices_per_host
    larger_hosts: list[str] = []
    if request and is_fine_tune and (best is None or (request.config.lora and best.host_bytes)):
        others = _alternatives(request, hardware, devices, best, usable)
        if best is None and hardware.host_memory and not cpu:
            larger_hosts = _larger_hosts(request, hardware, devices, usable, as_it_is=bool(others))

    notes += _notes_on_routing(planner)
    if hardware.lacks_bf16 and workload.products != "fp16":
        notes.append("This card has no bf16 or TF32. Only precision=fp16 uses its tensor cores.")
    if not cpu:
        notes += _notes_on_slow_kernels(planner.trace, request.config.kernel if request else "auto")
    command, remedies = None, tuple[str, ...]()
    if best is None:
        suggest_lora = not (others or larger_hosts)
        remedies = (*larger_hosts, *_what_would_fit(planner, smallest, fraction, suggest_lora))
    else:
        notes += _notes_on_recommendation(best, rows, planner, usable)
        if request and not cpu and devices > hardware.devices_per_host:
            notes.append("Start the command on every host, with a launcher and one --out.")
        command = request.command(best, cpu, usable) if request else _arguments(best, workload.zero)
    offloads = any(row and row.host_bytes for row in (best, *(other.row for other in others)))
    if offloads and hardware.host_memory is None:
        notes.append(
            "The host is assumed to have room to offload. Give its size with --host-memory."
        )
    params = planner.abstract_model.params.values()
    count = sum(math.prod(shape_of(p)) for p in params if not is_scales((), p))
    ways = remedies, tuple(others)
    return Plan(devices, hardware, count, rows, best, command, notes, fraction, budget, *ways)


def _fit(
    request: Request, hardware: Hardware, devices: int, usable: float, changes: advice.Changes
) -> Estimate | None:
    """Return the best layout of the changed request, or None if none fits."""
    any_mesh = MeshShape(devices, context=devices)  # no mesh leaves a device less
    changed = request.changed(changes, hardware.name == "cpu")
    config = changed.config.replace({key: None for key in PLANNED_KEYS if key != "zero"})
    if leanest_bytes(config, request.model, any_mesh, hardware) > usable:
        return None
    planner = changed.planner(hardware, devices)
    return planner.best(planner.rows(usable, devices), usable)


def _alternatives(
    request: Request, hardware: Hardware, devices: int, best: Estimate | None, usable: float
) -> list[Alternative]:
    """Find other fine-tunes that fit, with their commands. `best` is the request's own row."""
    cpu = hardware.name == "cpu"

    def fit(changes: advice.Changes) -> Estimate | None:
        return _fit(request, hardware, devices, usable, changes) if changes else best

    others = advice.resident(request.config, best, hardware, fit) if best else []
    others += advice.alternatives(request.config, request.model, hardware, fit)
    return [
        found._replace(command=request.changed(found.changes, cpu).command(found.row, cpu, usable))
        for found in others
        if found.changes
    ]


def _larger_hosts(
    request: Request, hardware: Hardware, devices: int, usable: float, as_it_is: bool
) -> list[str]:
    """Say how much host memory the request needs, or, unless `as_it_is`, a smaller fine-tune."""
    roomy = dataclasses.replace(hardware, host_memory=None)

    def fit(changes: advice.Changes) -> Estimate | None:
        return None if changes and as_it_is else _fit(request, roomy, devices, usable, changes)

    found = advice.alternatives(request.config, request.model, roomy, fit)
    return [advice.larger_host(each, hardware) for each in found]


def _workload_planner(workload: Workload, hardware: Hardware, devices: int) -> Planner:
    """Make a `Workload`'s planner. It may change ZeRO's options, but not the model's remat."""
    zero, bf16 = workload.zero, workload.options["precision"] == "bf16"
    choices = Choices(
        reuse_fp32_param=bf16 and not zero.reuse_fp32_param,
        offload=hardware.name != "cpu" and not zero.offload,
    )
    return Planner(workload, hardware, devices, choices)


def _on_batch_size(multiple: int, nearest: list[int]) -> str:
    return f"Use a multiple of {multiple}, such as {nearest[-1]} (data.batch_size in a config)."


def _memory_fraction(by_command: bool) -> tuple[float, str]:
    """Return the fraction of a GPU's memory that the run will get here, and a note on it."""
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(name):
            try:
                fraction = float(text)
            except ValueError:
                fraction = math.nan
            if not 0 < fraction < math.inf:
                raise UsageError(f"{name} must be a number above 0, such as 0.9, not {text!r}.")
            return min(fraction, 1), f"A layout must fit in {fraction:.0%} of a device: see {name}."
    if by_command and not any(map(os.environ.get, _ALLOCATOR_SETTINGS)):
        return GPU_MEMORY_FRACTION, f"A run uses {GPU_MEMORY_FRACTION:.0%} of a GPU's memory."
    return _JAX_FRACTION, (
        f"JAX takes {_JAX_FRACTION:.0%} of a GPU's memory. For more, plan and train with "
        f"XLA_CLIENT_MEM_FRACTION={GPU_MEMORY_FRACTION}."
    )


def _arguments(row: Estimate, zero: Zero) -> str:
    """Format the `Trainer` call that uses this layout."""
    chosen = dataclasses.replace(
        zero, stage=row.zero, offload=row.offload, reuse_fp32_param=row.reuse_fp32_param
    )
    plain = vars(Zero(row.zero))
    options = [f"{key}={value!r}" for key, value in vars(chosen).items() if value != plain[key]]
    stage = f"jaxmoe.Zero({row.zero}, {', '.join(options)})" if options else row.zero
    mesh = f"jaxmoe.make_mesh({row.mesh})"
    return f"jaxmoe.Trainer(..., mesh={mesh}, zero={stage}, microbatches={row.microbatches})"


def _notes_on_routing(planner: Planner) -> Iterator[str]:
    if planner.trace.calls and planner.devices > 1:
        yield _ROUTING[planner.routing]


def _notes_on_slow_kernels(traced: Trace, kernel: str) -> Iterator[str]:
    """Yield a note for each slow kernel on a GPU. `kernel` is the config's setting."""
    slower = "Expect less than these speeds."
    attention = {call.kernel for call in traced.attention}
    if "portable" in attention:
        why = f'kernel is "{kernel}"' if kernel == "portable" else "no fused one supports its shape"
        yield f"Slow kernel: attention uses the portable form, because {why}. {slower}"
    if "linear" in attention:
        yield f"Slow kernel: linear attention has no fused kernel, and runs in float32. {slower}"
    for grouped in {call.kernel for call in traced.calls if not call.fused}:
        if grouped is None or getattr(BACKENDS[grouped].experts, "fused", None):
            yield (
                "Slow kernel: the fused kernel needs the built-in experts. Custom ones copy each "
                "token for each of its experts."
            )
        else:
            name = grouped if kernel == "auto" else kernel
            yield f'Slow kernel: the experts use "{name}", not the fused Triton kernel. {slower}'


def _notes_on_recommendation(
    best: Estimate, rows: list[Estimate], planner: Planner, usable: float
) -> Iterator[str]:
    if planner.with_margin(best) > usable:
        yield "The fit is tight: no layout leaves a safety margin for errors in its estimate."
    elif any(r.peak_bytes <= usable and r.estimated_seconds < best.estimated_seconds for r in rows):
        yield "Faster layouts fit, but with no safety margin, or by offloading for little gain."
    if best.host_bytes:
        yield f"This gives up {offload_cost(best, planner.hardware)}."


def _what_would_fit(
    planner: Planner, smallest: Estimate, fraction: float, suggest_lora: bool
) -> Iterator[str]:
    """Suggest other hardware, then other settings. `smallest` is the row with the least memory."""
    memory, devices = planner.hardware.memory * fraction, planner.devices
    most = MAX_CPU_DEVICES if planner.cpu else MAX_DEVICES
    doublings = [devices << i for i in range(1, (most // devices).bit_length())]
    first = bisect.bisect_left(doublings, True, key=lambda n: planner.least_memory(n) <= memory)
    for count in doublings[first : first + 1]:
        if best := planner.best(planner.rows(memory, count), memory):
            rows = planner.workload.rows * count // devices
            yield f"{count:,} devices and a batch of {rows:,} rows, for {describe(best)}."
    enough = format_bytes(planner.with_margin(smallest) / fraction)
    host = "" if planner.host_holds(smallest) else " and more host memory"
    yield f"{enough} per device{host}, for {describe(smallest)}."
    training = smallest.memory["gradients"] + smallest.memory["optimizer"]
    if (
        suggest_lora
        and smallest.peak_bytes - training <= memory
        and not planner.abstract_model.base
    ):
        yield "For a fine-tune, LoRA, which needs no gradients or optimizer state for the base."
    if first == len(doublings):
        half = ", bf16" if planner.workload.options["precision"] == "fp32" else ""
        yield f"More devices would not help: try shorter rows{half}, more remat or smaller layers."
