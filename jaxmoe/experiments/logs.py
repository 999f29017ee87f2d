"""Each step's numbers, and where they go: `metrics.jsonl` and TensorBoard."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmoe.errors import UsageError
from jaxmoe.experiments import events
from jaxmoe.experiments.folder import RunFolder, json_line

Row = dict[str, Any]
Callback = Callable[[Row], object]


def step_row(step: int, metrics: Any) -> Row:
    """A trainer's metrics as plain numbers. Reading them waits for the step to finish."""
    scalars, stats = jax.device_get((dict(metrics), metrics.stats))
    names = ("loss", "nll", "grad_norm", "loss_scale")
    row: Row = {"step": step, **{name: float(scalars[name]) for name in names if name in scalars}}
    row |= {"skipped": bool(scalars["skipped"]), "tokens": round(float(scalars["weight"]))}
    if layers := stats.layers:
        # In NumPy: the properties of `Stats` would each launch small programs, at every step.
        for name in ("balance_loss", "z_loss", "entropy"):
            row[name] = float(np.mean([getattr(layer, name) for layer in layers]))
        load = [layer.load.tolist() for layer in layers]
        dropped = sum(int(layer.dropped) for layer in layers)
        row |= {"dropped": dropped, "drop_rate": dropped / max(dropped + sum(map(sum, load)), 1)}
        row |= {"rounds": max(int(layer.rounds) for layer in layers), "load": load}
    return row


def imbalance(row: Row) -> float:
    """The busiest expert's load over the mean, in the worst layer; 1 is perfect."""
    return max(max(load) * len(load) / max(sum(load), 1) for load in row["load"])


def open_log(folder: RunFolder, step: int) -> Callable[[Row, bool], None]:
    """A function `write(row, sync)` for the rows after `step`. Any already there are dropped."""
    folder.rewind(step)
    folder.tensorboard.mkdir(exist_ok=True)
    number = len(os.listdir(folder.tensorboard))  # TensorBoard reads files in order of name
    board = folder.tensorboard / f"events.out.tfevents.{number:010}.jaxmoe"
    _append(board, events.opening(step + 1))

    def write(row: Row, sync: bool) -> None:
        scalars = {key: value for key, value in row.items() if key not in ("step", "load")}
        scalars |= {"imbalance": imbalance(row)} if "load" in row else {}
        _append(folder.metrics, json_line(row).encode(), sync)
        _append(board, events.scalars(row["step"], scalars))

    return write


def _append(path: Path, data: bytes, sync: bool = False) -> None:
    # Closing each time also shows the rows to readers on a network file system.
    try:
        with path.open("ab") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
    except OSError as error:
        raise UsageError(
            f"Could not write {path}: {error.strerror}. The checkpoints are untouched. Check the "
            "disk's free space, then go on with --resume."
        ) from None
