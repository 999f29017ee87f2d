"""A run's folder: what it holds, and who may write to it. docs/training.md describes the format."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jaxmoe.errors import UsageError
from jaxmoe.experiments.units import format_mesh

FORMAT = 1
RUNS = Path("runs")


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file() and (path / "config.toml").is_file()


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
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def source(self) -> Path:
        """The `init` model's config and tokenizer, so that the original may go."""
        return self.path / "source"

    @property
    def tokenizer(self) -> Path:
        """A copy of the files that `data.tokenizer` names."""
        return self.path / "tokenizer"

    def contents(self) -> list[Path]:
        """What is here under the names that a run writes, in an order that is safe to delete in."""
        made = (self.checkpoints, self.metrics, self.tensorboard, self.source, self.tokenizer)
        names = (*made, self.path / "report.html", self.config, self.info)
        return [path for path in names if os.path.lexists(path)]

    def read_info(self) -> dict[str, Any]:
        """`run.json`, if this release can read its format."""
        if not self.info.is_file():
            raise UsageError(f"{self.path} is not a run's folder: it has no run.json.")
        try:
            info = json.loads(self.info.read_bytes())
            newer = info["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self.info} is damaged ({error}). Restore it.") from None
        if newer:
            raise UsageError(
                f"{self.path} has format {info['format']}, and this release reads up to {FORMAT}. "
                "Upgrade jaxmoe."
            )
        return info

    def mesh(self) -> str:
        """The mesh that the run last had."""
        return format_mesh(**self.read_info()["mesh"])

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        """The rows, without a last one that is still being written."""
        with self.metrics.open("rb") as file:
            for number, line in enumerate(file, 1):
                if (row := self._row(line, number)) is not None:
                    yield row

    def rewind(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run will write again."""
        with self.metrics.open("a+b") as file:
            file.seek(0)
            size, ended = 0, True
            for number, line in enumerate(file if step else (), 1):
                row = self._row(line, number)
                if line.strip() and (row is None or row["step"] > step):
                    break
                size, ended = size + len(line), line.endswith(b"\n")
                if row and row["step"] == step:
                    break
            file.truncate(size)
            file.write(b"" if ended else b"\n")

    def describe(self, config: str, info: dict[str, Any]) -> None:
        """Write `run.json` and `config.toml`, each whole or not at all."""
        described = json.dumps({"format": FORMAT, **info}, indent=2) + "\n"
        write_whole(self.info, described)
        write_whole(self.config, config)

    def clear(self) -> None:
        """Delete the run, and nothing else that the folder holds."""
        for path in self.contents():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    @contextmanager
    def claimed(self, reuse: bool) -> Iterator[None]:
        """Be the folder's only writer. The system frees the lock however the process ends.

        Only with `reuse` may it hold a run already; files of others are never touched.
        """
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. Give --out a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(
                f"Another run is writing to {self.path}. Stop it, or choose another --out."
            ) from None
        try:
            if (found := self.contents()) and not self.info.is_file():
                raise UsageError(
                    f"{self.path} is not a run's folder, and a run would replace its "
                    f"{found[0].name}. Choose another --out."
                )
            if found and not reuse:
                raise UsageError(
                    f"{self.path} already holds a run. Continue it with --resume, replace it with "
                    "--overwrite, or choose another --out."
                )
            yield
        finally:
            lock.release()

    def _row(self, line: bytes, number: int) -> dict[str, Any] | None:
        try:
            row = json.loads(line)
            return row | {"step": int(row["step"])}
        except (ValueError, KeyError, TypeError):
            if line.strip() and line.endswith(b"\n"):
                raise UsageError(
                    f"{self.metrics}, line {number}: not a row of metrics. Delete that line."
                ) from None
            return None


def new_folder() -> RunFolder:
    """The next of `runs/001`, `runs/002`, ...; making it is what claims it."""
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(max(map(_number, RUNS.iterdir()), default=0) + 1):
        path = RUNS / f"{number:03}"
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return RunFolder(path)


def latest_folder() -> RunFolder:
    """The last run that `new_folder` named."""
    runs = [path for path in RUNS.glob("*") if _number(path) and is_run(path)]
    if not runs:
        raise UsageError(f"There is no run in {RUNS}/ to resume. Name its folder with --out.")
    return RunFolder(max(runs, key=_number))


def write_whole(path: Path, text: str) -> None:
    """Replace a file with all of `text`, or else leave it as it was."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(text.encode(errors="replace"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise UsageError(
            f"Could not write {path}: {error.strerror}. Check the disk's free space and the "
            "folder's permissions."
        ) from None


def json_line(row: dict[str, Any]) -> str:
    """Strict JSON, which has no NaN or infinity: those become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }
    return json.dumps(finite, allow_nan=False) + "\n"


def _number(path: Path) -> int:
    return int(path.name) if path.name.isdecimal() else 0
