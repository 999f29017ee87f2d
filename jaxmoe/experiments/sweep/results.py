"""A sweep's rows, and the JSON and CSV files that hold them."""

import csv
import hashlib
import io
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import pydantic

from jaxmoe.data.text import read_text
from jaxmoe.errors import UsageError
from jaxmoe.utils.files import write_atomically
from jaxmoe.utils.units import format_bytes

JSON_FILE, CSV_FILE = "sweep.json", "sweep.csv"
# Layout settings must not change the result. Any other setting may.
LAYOUT_KEYS = ("mesh", "zero", "transport", "remat", "kernel", "split", "rebalance_every")

MAX_ROWS, MAX_KEYS, MAX_CHARACTERS = 30_000, 256, 1 << 25
# With 4 steps each, one of two equal layouts wins them all by chance once in 35 sweeps. The 1%
# covers differences between processes, which the spread within a process does not show.
_LEAST_STEPS, _LEAST_LEAD = 4, 1.01

Stored = TypeVar("Stored")
Size = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
Sizes = Annotated[dict[str, Size], pydantic.Field(max_length=16)]
Seconds = Annotated[float, pydantic.Field(ge=0, le=1e9)]
Status = Literal["ok", "unchecked", "differs", "invalid", "failed", "out of memory", "timed out"]


class Row(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    """One point of a sweep. Bytes are for one device and one step; what was not measured is None.

    `docs/sweep.md` describes each field.

    Examples:
        >>> from jaxmoe.experiments.sweep import Row
        >>> Row(settings={"mesh": "2x4", "precision": "bf16"}, status="ok").work
        {'precision': 'bf16'}
    """

    settings: dict[str, Any]
    status: Status
    reason: str = ""
    step_seconds: Seconds | None = None
    step_seconds_min: Seconds | None = None
    step_seconds_max: Seconds | None = None
    compile_seconds: Seconds | None = None
    timed_steps: Size | None = None
    tokens_per_second: float | None = None
    peak_bytes: Size | None = None
    collective_bytes: Sizes = {}
    axis_bytes: Sizes = {}
    rounds: Size | None = None
    balance_loss: float | None = None
    imbalance: float | None = None
    drop_rate: float | None = None
    loss: float | None = None
    loss_error: float | None = None
    gradient_error: float | None = None
    tolerance: float | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _unchecked_is_not_ok(cls, row: Any) -> Any:
        """Correct the status of unchecked rows, which release 0.1 stored as "ok"."""
        if isinstance(row, dict) and str(row.get("reason")).startswith("not checked"):
            return row | {"status": "unchecked"}
        return row

    @property
    def work(self) -> dict[str, Any]:
        """Return the settings other than layout. Only rows that share them are compared."""
        return work_of(self.settings)


class Pick(NamedTuple):
    """The fastest correct layout among rows that differ only in layout.

    Attributes:
        row: The chosen layout's row.
        number: Its number in the table, from 1.
        clear: Whether its lead over every other layout is beyond the noise.
        text: The choice and its evidence, in a few sentences.
        command: The `jaxmoe train` command that uses it; None for a `Workload`.

    Examples:
        >>> from jaxmoe.experiments.sweep import Row, Sweep
        >>> def row(mesh, low, high):
        ...     times = {"step_seconds_min": low, "step_seconds_max": high}
        ...     return Row(settings={"mesh": mesh}, status="ok", step_seconds=low, **times)
        >>> rows = [row("2x1", 1.2, 1.3), row("1x2", 1.0, 1.1)]
        >>> (pick,) = Sweep(fingerprint="", hardware="cpu", rows=rows).picks
        >>> pick.row.settings, pick.clear
        ({'mesh': '1x2'}, True)
    """

    row: Row
    number: int
    clear: bool
    text: str
    command: str | None


class Sweep(pydantic.BaseModel, frozen=True):
    """The rows of a sweep, and the hardware that measured them.

    Examples:
        >>> from jaxmoe.experiments.sweep import Row, Sweep
        >>> rows = [Row(settings={"k": 1}, status="ok"), Row(settings={"k": 2}, status="differs")]
        >>> [row.settings for row in Sweep(fingerprint="", hardware="cpu", rows=rows).differing]
        [{'k': 2}]
    """

    KEY: ClassVar[str] = (
        "* is the layout to use. Step times are the median (min-max); memory and bytes sent are "
        "for one device; error is the largest relative difference from the one-device loss and "
        "gradients."
    )

    format: Literal[1] = 1
    fingerprint: str
    hardware: str
    inputs: dict[str, str] = {}  # digests of data and weights, by name
    rows: list[Row] = pydantic.Field(default=[], max_length=MAX_ROWS)
    commands: dict[str, str] = {}  # each pick's train command, by `key_of` its settings

    @pydantic.field_validator("rows")
    @classmethod
    def _few_keys(cls, rows: list[Row]) -> list[Row]:
        if len({key for row in rows for key in row.settings}) > MAX_KEYS:
            raise ValueError(f"more than {MAX_KEYS} settings")
        return rows

    @property
    def differing(self) -> list[Row]:
        """Return the rows whose loss or gradients differ from one device's and should not."""
        return [row for row in self.rows if row.status == "differs"]

    @property
    def picks(self) -> list[Pick]:
        """Return the best layout for each value of the other settings, such as each precision."""
        rivals: dict[str, list[int]] = {}
        for i, row in enumerate(self.rows):
            if row.status in ("ok", "unchecked") and row.step_seconds:
                # Microbatch counts compete, although they change the balance loss's grouping.
                work = {key: value for key, value in row.work.items() if key != "microbatches"}
                rivals.setdefault(key_of(work), []).append(i)
        varied = self._varied()
        return [self._pick(places, varied) for places in rivals.values()]

    def _pick(self, places: list[int], varied: list[str]) -> Pick:
        first, *others = sorted(places, key=lambda i: self.rows[i].step_seconds or 0)
        row = self.rows[first]

        def name(i: int) -> str:
            settings = self.rows[i].settings
            parts = (f"{key} {as_text(settings[key])}" for key in varied if key in settings)
            return f"row {i + 1} ({', '.join(parts)})"

        text = f"Use {name(first)}: {1000 * (row.step_seconds or 0):,.1f} ms a step"
        text += f", in {format_bytes(row.peak_bytes)} per device." if row.peak_bytes else "."
        tied = [i for i in others if not _clearly_faster(row, self.rows[i])]
        if not others:
            text += " No other layout gave a time to compare."
        else:
            slower = (self.rows[others[0]].step_seconds or 0) / (row.step_seconds or 1) - 1
            text += f" The next, {name(others[0])}, takes {slower:.0%} longer."
            if tied:
                text += " The lead is within the noise, so sweep again with more --steps"
                smallest = min([first, *tied], key=lambda i: self.rows[i].peak_bytes or math.inf)
                text += "." if smallest == first else f", or save memory with {name(smallest)}."
            else:
                text += " The lead is beyond the noise."
        if row.status == "unchecked":
            text += " Its result was not compared with one device's."
        command = self.commands.get(key_of(row.settings))
        return Pick(row, first + 1, bool(others) and not tied, text, command)

    def _varied(self) -> list[str]:
        return varied_keys([row.settings for row in self.rows], always="mesh")

    @property
    def verdict(self) -> str:
        """Say in one sentence whether the layouts gave the same result as one device."""
        checked = sum(row.tolerance is not None for row in self.rows)
        if self.differing:
            return f"{len(self.differing)} of {checked} checked points DIFFER from one device."
        return f"{checked} of {len(self.rows)} points were checked against one device" + (
            ", and give its loss and gradients." if checked else "."
        )

    @property
    def caveat(self) -> str:
        """Warn that the picks for several settings of a config do not rank those settings."""
        keys = varied_keys([pick.row.work for pick in self.picks]) if self.commands else []
        keys = [key for key in keys if key not in ("routing", "microbatches")]
        return (
            f"Each pick is only the fastest layout for its {' and '.join(keys)}. To find which "
            "value trains best, sweep again with one layout, --by loss and another --out."
        ) * bool(keys)

    def reasons(self) -> list[str]:
        """Return a line for each row that has a reason for its status."""
        numbered = enumerate(self.rows, 1)
        return [f"Row {i}, {row.status}: {row.reason}" for i, row in numbered if row.reason]

    def table(self) -> list[dict[str, str]]:
        """Format the rows. Settings that all rows share are left out, except the mesh."""
        varied, picked = self._varied(), {pick.number for pick in self.picks}
        return [
            {"#": f"{number}{'*' if number in picked else ''}"}
            | {key: as_text(row.settings.get(key, "")) for key in varied}
            | _cells(row)
            for number, row in enumerate(self.rows, 1)
        ]

    def save(self, folder: Path) -> None:
        """Write sweep.json and sweep.csv, each atomically."""
        write_sweep(folder, self, [_flatten(row) for row in self.rows])

    @staticmethod
    def load(folder: Path) -> "Sweep":
        return read_sweep(folder, pydantic.TypeAdapter(Sweep))


def write_sweep(folder: Path, sweep: pydantic.BaseModel, records: Sequence[dict[str, Any]]) -> None:
    """Write `sweep` to sweep.json, and its `records` to sweep.csv."""
    columns = list(dict.fromkeys(key for record in records for key in record))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_defuse, columns))
    writer.writerows([_defuse(record.get(key)) for key in columns] for record in records)
    write_atomically(folder / JSON_FILE, sweep.model_dump_json(indent=1))
    write_atomically(folder / CSV_FILE, text.getvalue())


def read_sweep(folder: Path, kind: pydantic.TypeAdapter[Stored]) -> Stored:
    path = folder / JSON_FILE
    try:
        return kind.validate_json(read_text(path, MAX_CHARACTERS, "Restore it."))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise UsageError(
            f"{path} is damaged or from a newer jaxmoe ({where:.100}: {first['msg']}). "
            "Upgrade jaxmoe, or run the sweep into another folder."
        ) from None


def _steps(row: Row) -> int:
    return row.timed_steps or 5  # release 0.1 did not store it, and this was its default


def _clearly_faster(row: Row, other: Row) -> bool:
    """Return whether every step of `row` beat every step of `other`, over enough steps."""
    if row.step_seconds_max is None or other.step_seconds_min is None:
        return False
    enough = min(_steps(row), _steps(other)) >= _LEAST_STEPS
    return enough and row.step_seconds_max * _LEAST_LEAD < other.step_seconds_min


def work_of(settings: dict[str, Any]) -> dict[str, Any]:
    return {k: value for k, value in settings.items() if k.partition(".")[0] not in LAYOUT_KEYS}


def varied_keys(settings: list[dict[str, Any]], always: str = "") -> list[str]:
    """Return the keys whose values are not the same in all `settings`, and the key `always`."""
    keys = dict.fromkeys(key for each in settings for key in each)  # a wider grid adds keys
    return [k for k in keys if k == always or len({as_text(s.get(k, "")) for s in settings}) > 1]


def key_of(value: Any) -> str:
    """Return a short hash that is equal for equal JSON values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _flatten(row: Row) -> dict[str, Any]:
    fields = row.model_dump()
    record = {}
    for key, value in fields.pop("settings").items():
        scalar = isinstance(value, int | float)
        record[f"settings.{key}" if key in fields else key] = value if scalar else as_text(value)
    for key, value in fields.items():
        nested = isinstance(value, dict)
        record |= {f"{key}.{part}": value[part] for part in value} if nested else {key: value}
    return record


def _defuse(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell


def _cells(row: Row) -> dict[str, str]:
    def show(value: float | None, spec: str, scale: float = 1) -> str:
        return "" if value is None else format(value * scale, spec)

    times = (row.step_seconds, row.step_seconds_min, row.step_seconds_max)
    median, low, high = (show(seconds, ",.1f", 1000) for seconds in times)
    errors = [error for error in (row.loss_error, row.gradient_error) if error is not None]
    return {
        "step ms": f"{median} ({low}-{high})" if median else "",
        "compile s": show(row.compile_seconds, ".1f"),
        "tokens/s": show(row.tokens_per_second, ",.0f"),
        "memory": format_bytes(row.peak_bytes) if row.peak_bytes else "",
        "sent": format_bytes(sum(row.axis_bytes.values())) if row.axis_bytes else "",
        "rounds": show(row.rounds, "d"),
        "max/mean load": show(row.imbalance, ".2f"),
        "drops": show(row.drop_rate, ".1%"),
        "error": show(max(errors, default=None), ".0e"),
        "result": row.status,
    }
