"""Running cases, in worker processes if there are many, and reporting them as a table and JSON."""

import json
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import jax

import jaxmoe
from jaxmoe.errors import UsageError
from parity.compare.machine import Machine, configure
from parity.compare.results import INFINITE_ERROR, Comparison
from parity.compare.tolerances import TOLERANCES
from parity.reference.launch import RankError
from parity.suite.case import Case, MixedDevices

_ROW = "{:<{width}} {:>8} {:>8} {:>9}  {:<10} {:<6} {}"
_VERDICTS = {True: "pass", False: "FAIL", None: "-"}
_TIES_SHOWN = 20
_MAX_WORKERS = 4  # Each takes about 1 GB, and so do its ranks.
_CASES_PER_WORKER = 10  # With fewer, a worker's imports cost more time than it saves.

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_suite(cases: list[Case], machine: Machine, json_path: Path | None) -> bool:
    """Run the cases that fit the machine, print the report, and return whether all passed."""
    fitting: list[Case] = []
    left_out: dict[str, list[str]] = {}
    for case in cases:
        if need := _unmet_need(case, machine):
            left_out.setdefault(need, []).append(case.name)
        else:
            fitting.append(case)
    if not fitting:
        raise UsageError(f"The chosen cases need {', or '.join(left_out)}.")
    titles = "case", "scenario", "error", "tolerance", "ColossalAI", "result", "first to diverge"
    width = max(len(case.name) for case in fitting)
    print(_ROW.format(*titles, width=width), flush=True)
    start = time.monotonic()
    rows = []
    workers = count_workers(len(fitting), machine)
    for row in map_in_workers(partial(_run, machine=machine), fitting, workers):
        rows.append(row)
        print(_format(row, width), flush=True)

    devices = {
        side: sorted({name for row in rows for name in row["devices"][side]})
        for side in ("jax", "torch")
    }
    versions = {"jaxmoe": jaxmoe.__version__}
    versions |= {name: version(name) for name in ("jax", "torch", "transformers")}
    backend = "NCCL" if machine.gpu else "gloo"
    passed = sum(row["passed"] for row in rows)
    _print_details(rows)
    for need, names in left_out.items():
        print(f"\nNot run, as they need {need}: {', '.join(names)}")
    print(
        f"\nJAX {versions['jax']} ran on {', '.join(devices['jax']) or 'nothing'}; PyTorch "
        f"{versions['torch']} ran on {', '.join(devices['torch']) or 'nothing'}, over {backend}."
        f"\n{passed} of {len(rows)} cases passed in {time.monotonic() - start:.0f} s."
    )
    if json_path:
        report = {
            "passed": passed == len(rows),
            "devices": devices,
            "backend": backend.lower(),
            "versions": versions,
            "tolerances": {name: entry._asdict() for name, entry in TOLERANCES.items()},
            "not_run": [name for names in left_out.values() for name in names],
            "cases": rows,
        }
        json_path.write_text(json.dumps(report, indent=1, allow_nan=False) + "\n")
    return passed == len(rows)


def _unmet_need(case: Case, machine: Machine) -> str | None:
    if case.world > machine.devices:
        return f"more devices than this machine's {machine.devices} (--cpu simulates them)"
    if case.missing:
        return f"{' and '.join(case.missing)} (pip install 'jaxmoe[parity,peers]')"
    return None


def _run(case: Case, machine: Machine) -> dict[str, Any]:
    start = time.monotonic()
    try:
        result = case.run(machine)
    except RankError as error:
        result = Comparison(crash=str(error))
    except MixedDevices:
        raise
    except Exception:  # One broken case must not hide the others.
        result = Comparison(crash=traceback.format_exc())
    jax.clear_caches()
    fields = {key: getattr(case, key) for key in ("name", "scenario", "mesh", "dtype")}
    return {**fields, "seconds": round(time.monotonic() - start, 2), **result.as_json()}


def _format(row: dict[str, Any], width: int) -> str:
    return _ROW.format(
        row["name"],
        row["scenario"] or "-",
        _number(row["error"]),
        _number(row["tolerance"]),
        _VERDICTS[row["colossalai_passed"]].lower(),
        _VERDICTS[row["passed"]],
        "(did not finish)" if row["crash"] else row["first_divergence"] or "-",
        width=width,
    )


def _number(value: float) -> str:
    return "inf" if value == INFINITE_ERROR else f"{value:.1e}" if value else "0"


def _print_details(rows: list[dict[str, Any]]) -> None:
    ties = [(row["name"], tie) for row in rows for tie in row["near_ties"]]
    print(f"\nNear-ties in routing, which are not errors: {len(ties) or 'none'}")
    for name, tie in ties[:_TIES_SHOWN]:
        print(f"  {name}: {tie['where']}, token {tie['token']}, margin {tie['margin']:.1e}")
    if len(ties) > _TIES_SHOWN:
        print("  The rest are in the JSON report.")
    for row in rows:
        if row["crash"]:
            print(f"\n{row['name']} did not finish. {row['crash']}")


def count_workers(cases: int, machine: Machine) -> int:
    """Choose the number of worker processes.

    On CPUs a case mostly compiles, which uses one core. On GPUs a case may use every device.
    """
    if machine.gpu:
        return 1
    return max(1, min(_MAX_WORKERS, os.cpu_count() or 1, cases // _CASES_PER_WORKER))


def map_in_workers(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order. With one worker, run in this process."""
    if workers == 1:
        yield from map(function, items)
        return
    # JAX does not survive a fork.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    try:
        # After Ctrl-C, `pool.map` prints a traceback of its own on Python 3.11.
        for future in [pool.submit(function, item) for item in items]:
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Or Ctrl-C would only skip to the next case.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    configure(cpu=True)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
