"""Logging each step's metrics to `metrics.jsonl`, TensorBoard and any other tracker.

TensorBoard's events, TFRecords of `Event` protos, are a frozen format. They are encoded here, as
tensorboardX imports any installed PyTorch, which costs seconds and hundreds of megabytes.
"""

import os
import struct
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
import jax
import numpy as np

from jaxmoe.errors import RunError
from jaxmoe.experiments.folder.files import EVENT_FILES, RunFolder, json_line
from jaxmoe.experiments.folder.trackers import TRACKED_RUN, Tracker, scalars_of
from jaxmoe.training import ExpertPlacement

Record = dict[str, Any]
Callback = Callable[[Record], object]
Say = Callable[[str], None]  # shows the user a line

# If the loss reports a metric under one of these names, it is logged as `loss/NAME`.
_RUN_KEYS = {"step", "tokens", "load", "imbalance", "learning_rate", "eval_loss"}
_RUN_KEYS |= {"initial_eval_loss", "tokens_per_second", "steps_per_second", "tflops", "mfu"}
_RUN_KEYS |= {"busiest_share", "busiest_share_in_order", "placement", "stopped_early", "flops"}


def step_record(
    step: int, metrics: Any, placement: ExpertPlacement | None = None, counts_tokens: bool = False
) -> Record:
    """Convert a trainer's metrics to plain numbers. This waits for the step to finish."""
    scalars, stats = jax.device_get((dict(metrics), metrics.stats))
    row: Record = {"step": step, "loss": float(scalars.pop("loss"))}
    if counts_tokens or "nll" in scalars:  # the loss's weight counts the scored tokens
        row["tokens"] = round(float(scalars.pop("weight")))
    row |= {f"loss/{name}" if name in _RUN_KEYS else name: x.item() for name, x in scalars.items()}
    if stats.layers:
        row["load"] = [layer.load.tolist() for layer in stats.layers]
        if placement and placement.recognises(stats):
            row["busiest_share"] = float(placement.busiest(stats).mean())
            if placement.slots:
                row["busiest_share_in_order"] = float(placement.in_order().busiest(stats).mean())
    return row


def open_log(
    folder: RunFolder, step: int, tracker: Tracker | None = None, resume: bool = True
) -> Callable[[Record, bool], None]:
    """Drop any rows after `step`, and return a function `write(row, sync)` that appends one.

    TensorBoard and `tracker` get the row's scalars. Without `resume`, the tracked run is a new one.
    """
    folder.rewind(step)
    if not resume:
        (folder.path / TRACKED_RUN).unlink(missing_ok=True)
    trackers: list[Tracker] = [TensorBoard(), *filter(None, [tracker])]
    for each in trackers:
        each.open(folder, step)

    def write(row: Record, sync: bool) -> None:
        row = dict(row)
        if samples := row.pop("samples", None):
            lines = (json_line({"step": row["step"], **sample}) for sample in samples)
            _append(folder.samples, "".join(lines).encode(), sync)
        _append(folder.metrics, json_line(row).encode(), sync)
        scalars = scalars_of(row)
        for each in trackers:
            each.log(row["step"], scalars)

    return write


class TensorBoard:
    """The tracker that every run has. Each start of a run writes one file of events."""

    def open(self, folder: RunFolder, step: int) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        number = len(os.listdir(folder.tensorboard))  # TensorBoard reads files in order of name
        self._file = folder.tensorboard / EVENT_FILES.replace("*", f"{number:010}")
        _append(self._file, _event_header(step + 1))

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        _append(self._file, _scalar_event(step, scalars))


def _append(path: Path, data: bytes, sync: bool = False) -> None:
    # Closing the file each time also makes the rows visible on a network file system.
    try:
        with path.open("ab") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror}. The checkpoints are untouched. Check the "
            "disk's free space, then continue with --resume."
        ) from None


def _event_header(step: int) -> bytes:
    """Return a file's first records, which make TensorBoard discard its data from `step` on."""
    version, session_start = _nested(3, b"brain.Event:2"), _nested(7, b"\x08\x01")
    return _event(0, version) + _event(step, session_start)


def _scalar_event(step: int, values: Mapping[str, float]) -> bytes:
    with np.errstate(over="ignore"):
        floats = {tag: np.array(value, "<f4").tobytes() for tag, value in values.items()}
    summary = (_nested(1, _nested(1, tag.encode()) + b"\x15" + raw) for tag, raw in floats.items())
    return _event(step, _nested(5, b"".join(summary)))


def _event(step: int, body: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + body
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _nested(field: int, data: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(data)) + data


def _varint(n: int) -> bytes:
    return bytes([n]) if n < 0x80 else bytes([n & 0x7F | 0x80]) + _varint(n >> 7)
