"""A step's modelled speed and traffic, and the breakdown of its time."""

import dataclasses
import statistics
from collections.abc import Iterable, Sequence

from benchmarks.roofline.job import ReferenceJob
from benchmarks.roofline.timeline import ASSUMED, PEAK, Event, Rates, Timeline
from jaxmoe.utils.hlo import Program
from jaxmoe.utils.units import format_table

_EXCHANGE = ("dispatch", "combine")


def figures(program: Program, job: ReferenceJob, skews: Sequence[float] = (1,)) -> dict[str, float]:
    """Return the busiest device's figures. `skews` are its loads over the mean, layer by layer."""
    bound, assumed = (_events(program, job, rates, skews) for rates in (PEAK, ASSUMED))
    useful = job.useful_flops
    exchange = [e for e in bound if e.kind == "collective" and e.scope in _EXCHANGE]
    on_link = _total(exchange, "link_seconds")
    other_bytes = _total((e for e in bound if e.kind == "memory"), "bytes")
    waits = _total((e for e in bound if e.kind == "host wait"), "runs")
    return {
        "flops_ratio": _total(bound, "flops") / useful,
        "hbm_bytes_per_token_layer": other_bytes / job.tokens / job.model.num_layers,
        "exchange_hidden": 1 - _total(exchange, "seconds") / on_link if on_link else 1,
        "host_waits_per_microbatch": waits / job.config.microbatches,
        "mfu_bound": useful / PEAK.kernels["dense"] / _total(bound, "seconds"),
        "mfu_modelled": useful / PEAK.kernels["dense"] / _total(assumed, "seconds"),
        "tokens_per_second_modelled": job.tokens / _total(assumed, "seconds"),
        "move_seconds_modelled": _total((e for e in assumed if e.scope == "move"), "seconds"),
        "mean_skew": statistics.mean(skews),
    }


def step_seconds(program: Program, job: ReferenceJob, rates: Rates) -> float:
    """Model the time of a balanced step at these rates."""
    return _total(_events(program, job, rates, [1]), "seconds")


def square_arrays(program: Program, job: ReferenceJob) -> int:
    """Count the arrays in memory that are shaped like a dense attention mask."""
    length = job.config.data.seq_len
    return sum(
        array.shape[-2:] == (length, length) and (array.dtype == "pred" or len(array.shape) == 4)
        for op in _kernels(program, job)
        for array in op.arrays
    )


def transposed_rows(program: Program, job: ReferenceJob) -> int:
    """Count the arrays in memory that hold the routed rows transposed."""
    room = job.exchange.room
    return sum(
        array.shape[1:] == (room,) and array.shape[0] >= job.model.d_hidden
        for op in _kernels(program, job)
        for array in op.arrays
    )


def breakdown(program: Program, job: ReferenceJob, top: int = 0) -> str:
    """Tabulate a balanced microbatch by kind and scope, then its `top` slowest non-matmuls."""
    bound, assumed = (_events(program, job, rates, [1]) for rates in (PEAK, ASSUMED))

    def row(name: str, chosen: list[int]) -> dict[str, str]:
        def per_microbatch(events: list[Event], key: str, unit: float) -> str:
            total = _total((events[i] for i in chosen), key)
            return f"{total / job.config.microbatches / unit:,.1f}"

        return {
            "": name,
            "calls": per_microbatch(bound, "runs", 1),
            "TFLOP": per_microbatch(bound, "flops", 1e12),
            "GB": per_microbatch(bound, "bytes", 1e9),
            "bound, ms": per_microbatch(bound, "seconds", 1e-3),
            "modelled, ms": per_microbatch(assumed, "seconds", 1e-3),
        }

    names = [f"{event.kind}: {event.scope}" for event in bound]
    rows = [row(n, [i for i, name in enumerate(names) if name == n]) for n in sorted(set(names))]
    rows.append(row("all", list(range(len(bound)))))
    others = [i for i, event in enumerate(bound) if event.kind in ("memory", "collective")]
    for i in sorted(others, key=lambda i: -bound[i].seconds)[:top]:
        result = bound[i].op.arrays[0]
        rows.append(row(f"{bound[i].op.name} {result.dtype}{list(result.shape)}", [i]))
    return format_table(rows)


def _events(
    program: Program, job: ReferenceJob, rates: Rates, skews: Sequence[float]
) -> list[Event]:
    """Return a step's events at each skew, weighted so that their sum is the mean."""
    amounts = ("runs", "seconds", "flops", "bytes", "link_seconds")
    return [
        dataclasses.replace(event, **{key: getattr(event, key) / len(skews) for key in amounts})
        for skew in skews
        for event in Timeline(program, job, rates, skew).run()
    ]


def _kernels(program: Program, job: ReferenceJob) -> list:
    events = Timeline(program, job, PEAK).run()
    return [event.op for event in events if event.kind in ("matmul", "memory", "collective")]


def _total(events: Iterable[Event], key: str) -> float:
    return sum(getattr(event, key) for event in events)
