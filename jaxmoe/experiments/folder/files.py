"""A run's folder: its files, and its lock. docs/training.md describes the format."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated, Any, NoReturn

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from jaxmoe.errors import UsageError
from jaxmoe.utils.files import is_run, near_folder, refuse_sweep, write_atomically
from jaxmoe.utils.units import format_mesh

FORMAT = 1
RUNS = Path("runs")
EVENT_FILES = "events.out.tfevents.*.jaxmoe"
MAX_JSON_BYTES = 16 * 2**20  # of run.json, and of a row of metrics.jsonl
_MAX_STEP = 2**63 - 1


class _Mesh(BaseModel, strict=True):
    data: Annotated[int, Field(ge=1, lt=2**31)]
    expert: Annotated[int, Field(ge=1, lt=2**31)]
    context: Annotated[int, Field(ge=1, lt=2**31)] = 1
    pipeline: Annotated[int, Field(ge=1, lt=2**31)] = 1


class _Data(BaseModel, strict=True):
    tokenizer: str | None
    bos_id: int | None
    eos_id: int | None
    answer_end_id: int | None = None
    call_end_id: int | None = None
    positions: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    date: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d$")] | None = None


class _Info(BaseModel, strict=True):
    """The keys of `run.json` that resuming and export read."""

    mesh: _Mesh
    devices: list[Any]
    devices_found: int
    data: _Data
    copies: list[Any] | None = None
    own: list[str] = []


class _CheckedInfo(dict[str, Any]):
    """The content of `run.json`. A missing key is an error only for a command that reads it."""

    def __init__(self, path: Path, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self._path = path
        try:
            _Info.model_validate(fields)
        except ValidationError as error:
            for fault in error.errors():
                if fault["type"] != "missing" or len(fault["loc"]) > 1:
                    self.__missing__(".".join(map(str, fault["loc"])))

    def __missing__(self, key: str) -> NoReturn:
        raise UsageError(f"{self._path} is damaged ({key} is missing or wrong). Restore it.")


@dataclass(frozen=True)
class RunFolder:
    """The files of one run."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def info(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        """Return the file of texts that the model wrote in training, if its objective samples."""
        return self.path / "samples.jsonl"

    @property
    def reference(self) -> Path:
        """Return the file of the scores that DPO's reference gave."""
        return self.path / "reference.npz"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def source(self) -> Path:
        """Return the folder with a copy of the `init` model's config and tokenizer."""
        return self.path / "source"

    @property
    def lineage(self) -> Path:
        """Return the file that describes the earlier runs, if `init` is a run."""
        return self.source / "stage.json"

    @property
    def first_weights(self) -> Path:
        """Return the folder with the weights that came from that run."""
        return self.source / "weights"

    @property
    def first_adapters(self) -> Path:
        return self.source / "adapters"

    @property
    def tokenizer(self) -> Path:
        """Return the folder with a copy of the files that `data.tokenizer` names."""
        return self.path / "tokenizer"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def profile(self) -> Path:
        return self.path / "profile"

    @property
    def history(self) -> Path:
        """Return the folder for earlier attempts at this run that left no checkpoint."""
        return self.path / "history"

    def contents(self) -> list[Path]:
        """List the existing files and folders whose names a run would use."""
        made = (self.checkpoints, self.metrics, self.tensorboard, self.source, self.tokenizer)
        names = (*made, self.report, self.config, self.info)
        return [path for path in names if os.path.lexists(path)]

    def objective_files(self) -> list[Path]:
        """List the files that only post-training writes. Beside any other run they are a user's."""
        with suppress(UsageError):
            return [self.samples, self.reference] if self.read_info().get("objective") else []
        return []

    def read_info(self) -> dict[str, Any]:
        """Read `run.json`. Refuse one that is damaged, or from a newer release."""
        if not self.info.is_file():
            refuse_sweep(self.path)
            raise UsageError(
                f"{self.path} is not a run's folder: it has no run.json.{near_folder(self.path)}"
            )
        damaged = f"{self.info} is damaged"
        if self.info.stat().st_size > MAX_JSON_BYTES:
            raise UsageError(f"{damaged} (over {MAX_JSON_BYTES >> 20} MiB). Restore it.")
        try:
            info = json.loads(self.info.read_bytes())
            newer = info["format"] > FORMAT
        except (KeyError, TypeError):
            raise UsageError(f"{damaged} (it has no format number). Restore it.") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{damaged} ({error}). Restore it.") from None
        if newer:
            raise UsageError(
                f"{self.path} has format {info['format']}, and this release reads up to {FORMAT}. "
                "Upgrade jaxmoe."
            )
        return _CheckedInfo(self.info, info)

    def mesh(self) -> str:
        """Return the mesh that the run last used, as `--mesh` takes it."""
        sizes = self.read_info()["mesh"]
        return format_mesh(
            sizes["data"], sizes["expert"], sizes.get("context", 1), sizes.get("pipeline", 1)
        )

    def own_parts(self) -> list[str]:
        """List which of `loss_fn`, `model` and `batches` the run was given from Python."""
        return self.read_info().get("own", [])

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        """Yield the rows of `metrics.jsonl`, skipping a last one that is still being written."""
        return _read_rows(self.metrics)

    def read_samples(self) -> Iterator[dict[str, Any]]:
        """Yield the rows of `samples.jsonl`, if the run has one."""
        return _read_rows(self.samples) if self._has_samples() else iter(())

    def rewind(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run will write again."""
        _rewind(self.metrics, step, one_per_step=True)
        if self._has_samples():
            _rewind(self.samples, step, one_per_step=False)

    def _has_samples(self) -> bool:
        is_users = self.info.is_file() and not self.objective_files()
        return self.samples.exists() and not is_users

    def describe(self, config: str, info: dict[str, Any]) -> None:
        """Write `run.json` and `config.toml`, each atomically."""
        described = json.dumps({"format": FORMAT, **info}, indent=2) + "\n"
        write_atomically(self.info, described)
        write_atomically(self.config, config)

    @contextmanager
    def claimed(self, reuse: bool) -> Iterator[None]:
        """Lock the folder against other runs. The system frees the lock however the process ends.

        Refuses a folder that holds a run, unless `reuse`, and always one with another tool's files.
        """
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. Give --out a folder.")
        if (found := self.contents()) and not self.is_ours():
            raise UsageError(
                f"{self.path} is not a run's folder, and a run would replace its "
                f"{found[0].name}. Choose another --out."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(
                f"Another run is writing to {self.path}. Stop it, or choose another --out."
            ) from None
        try:
            if self.contents() and not reuse:
                raise UsageError(
                    f"{self.path} already holds a run. Continue it with --resume, replace it with "
                    "--overwrite, or choose another --out."
                )
            yield
        finally:
            lock.release()

    def is_ours(self) -> bool:
        """Tell whether jaxmoe wrote `run.json`. A damaged one is recognised by our event files."""
        if self.info.is_file() and any(self.tensorboard.glob(EVENT_FILES)):
            return True
        try:
            self.mesh()
        except UsageError:
            return False
        return True


def _read_rows(path: Path) -> Iterator[dict[str, Any]]:
    with _open(path, "rb") as file:
        for number, line in _lines(path, file):
            if (row := _row(path, line, number)) is not None:
                yield row


def _rewind(path: Path, step: int, one_per_step: bool) -> None:
    with _open(path, "a+b") as file:
        file.seek(0)
        size, ended = 0, True
        for number, line in _lines(path, file) if step else ():
            row = _row(path, line, number)
            if line.strip() and (row is None or row["step"] > step):
                break
            size, ended = size + len(line), line.endswith(b"\n")
            if one_per_step and row and row["step"] == step:
                break
        file.truncate(size)
        file.write(b"" if ended else b"\n")


def _open(path: Path, mode: str) -> IO[bytes]:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a file. Move it away.")
    return path.open(mode)


def _lines(path: Path, file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_JSON_BYTES + 1), b""), 1):
        if len(line) > MAX_JSON_BYTES:
            raise UsageError(
                f"{path}, line {number}: over {MAX_JSON_BYTES >> 20} MiB, so not a row of "
                f"{path.stem}. Delete that line."
            )
        yield number, line


def _row(path: Path, line: bytes, number: int) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
        if not 0 <= (step := int(row["step"])) <= _MAX_STEP:
            raise ValueError(step)
        return row | {"step": step}
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        if line.strip() and line.endswith(b"\n"):
            raise UsageError(
                f"{path}, line {number}: not a row of {path.stem}. Delete that line."
            ) from None
        return None


def names_run(init: str | None) -> bool:
    """Tell whether `init` is a run. A model's folder stays a model if a run is written into it."""
    return init is not None and is_run(Path(init)) and not Path(init, "config.json").is_file()


def new_folder() -> RunFolder:
    """Create the next of `runs/001`, `runs/002`, ..."""
    return RunFolder(numbered_folder(RUNS))


def numbered_folder(parent: Path) -> Path:
    """Create the next of `001`, `002`, ... in `parent`. Two processes never get the same one."""
    parent.mkdir(exist_ok=True)
    for number in itertools.count(max(map(_number, parent.iterdir()), default=0) + 1):
        path = parent / f"{number:03}"
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def latest_folder() -> RunFolder:
    """Return the highest-numbered run in `runs/`."""
    runs = [path for path in RUNS.glob("*") if _number(path) and is_run(path)]
    if not runs:
        raise UsageError(f"There is no run in {RUNS}/ to resume. Name its folder with --out.")
    return RunFolder(max(runs, key=_number))


def json_line(row: dict[str, Any]) -> str:
    """Format a row as strict JSON, in which NaN and infinity become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }
    return json.dumps(finite, allow_nan=False) + "\n"


def _number(path: Path) -> int:
    return int(path.name) if path.name.isdecimal() else 0
