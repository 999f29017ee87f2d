"""The checks' results, the files that the processes share them through, and their summary."""

import contextlib
import fcntl
import json
import traceback
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Literal, NamedTuple

from benchmarks.gpu_check.sizes import TOY, Sizes, sizes_for

Status = Literal["passed", "FAILED", "met", "missed", "measured", "not run"]


@dataclass(frozen=True)
class Finding:
    """A check that passed or failed, a target that was met or missed, or a plain figure."""

    part: str
    name: str
    status: Status
    detail: str
    value: float | None = None

    def __str__(self) -> str:
        return f"{self.status:<8}  {self.part}: {self.name}. {self.detail}".rstrip()


class Machine(NamedTuple):
    """The devices: their name, their number, and the bytes that JAX may use on each."""

    card: str
    devices: int
    memory: int
    versions: dict[str, str]


@dataclass(frozen=True)
class Session:
    """One run of the command. `folder` is kept, and `scratch` is removed at the end."""

    folder: Path
    scratch: Path
    rehearsal: bool
    torch_compile: bool

    @property
    def results(self) -> Path:
        return self.folder / "results.jsonl"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def summary(self) -> Path:
        return self.folder / "summary.txt"

    @property
    def machine(self) -> Machine | None:
        """Return the devices, or None unless the first part has found usable ones."""
        path = self.scratch / "machine.json"
        return Machine(*json.loads(path.read_text())) if path.exists() else None

    def describe(self, machine: Machine) -> None:
        (self.scratch / "machine.json").write_text(json.dumps(machine))

    @property
    def sizes(self) -> Sizes:
        assert self.machine is not None
        return TOY if self.rehearsal else sizes_for(self.machine.memory)

    def share_the_card(self) -> None:
        """Mark this process as a user of the card until it ends. Wait while another is timed."""
        fcntl.flock(self._card_lock, fcntl.LOCK_SH)

    @contextlib.contextmanager
    def alone_on_the_card(self) -> Iterator[None]:
        """Wait until every other part has ended or waits too, so that work can be timed."""
        fcntl.flock(self._card_lock, fcntl.LOCK_UN)  # or two parts would wait for each other
        fcntl.flock(self._card_lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            self.share_the_card()

    @cached_property
    def _card_lock(self) -> IO[str]:
        return (self.scratch / "card.lock").open("a")

    def begin(self) -> None:
        """Empty the files of an earlier run, so that they cannot be mistaken for this one's."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in (self.results, self.log, self.summary):
            path.write_text("")

    def add(self, finding: Finding) -> None:
        # One short append, so that parts which run in parallel do not mix their lines.
        with self.results.open("a") as file:
            file.write(json.dumps(asdict(finding)) + "\n")

    def findings(self) -> list[Finding]:
        *lines, _unfinished = self.results.read_text().split("\n")
        return [Finding(**json.loads(line)) for line in lines]


@dataclass(frozen=True)
class Report:
    """The recorder of one part's findings. Each is on disk when the call returns."""

    session: Session
    part: str

    def check(self, name: str, passed: bool, detail: str = "") -> None:
        self._add(name, "passed" if passed else "FAILED", detail)

    def within(self, name: str, value: float, limit: float, measure: str = "Error") -> None:
        """Check that `value` is at most `limit`. NaN fails."""
        detail = f"{measure} {value:.2g}, limit {limit:.2g}"
        self._add(name, "passed" if value <= limit else "FAILED", detail, value)

    def figure(self, name: str, value: float, detail: str) -> None:
        self._add(name, "measured", detail, value)

    def target(self, name: str, value: float, least: float, unit: str) -> None:
        """Record a figure beside its target, `least`. A rehearsal has no targets."""
        if self.session.rehearsal:
            return self.figure(name, value, f"{value:.3g}{unit}")
        detail = f"{value:.3g}{unit}, target {least:g}{unit}"
        self._add(name, "met" if value >= least else "missed", detail, value)

    def not_run(self, name: str, reason: str) -> None:
        self._add(name, "not run", reason)

    def needs_a_gpu(self, name: str) -> bool:
        """Return True in a rehearsal, and record that the GPU-only check `name` was not run."""
        if self.session.rehearsal:
            self.not_run(name, "It needs a GPU.")
        return self.session.rehearsal

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Turn an exception into a failed check, so that the other checks still run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            text = " ".join(str(error).split())
            brief = text if len(text) < 400 else f"{text[:200]} ... {text[-200:]}"
            self.check(name, False, f"{type(error).__name__}: {brief}")

    def _add(self, name: str, status: Status, detail: str, value: float | None = None) -> None:
        finite = value is not None and abs(value) < float("inf")  # JSON has no NaN
        self.session.add(Finding(self.part, name, status, detail, value if finite else None))


_SECTIONS = {
    "Figures": ("measured",),
    "Targets, which are for an H100": ("met", "missed"),
    "Not run": ("not run",),
    "Failures": ("FAILED",),
}


def summarise(session: Session, only: Collection[str]) -> str:
    """Format the final page: the machine, the figures, the skipped checks and the failures."""
    findings, lines = session.findings(), []
    if machine := session.machine:
        versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
        memory = "" if session.rehearsal else f", {machine.memory / 1e9:.0f} GB for JAX"
        lines += [f"{machine.devices} x {machine.card}{memory}; {versions}."]
        lines += [f"Sizes, in bf16: {session.sizes}."]
    if session.rehearsal:
        lines += ["A rehearsal on the CPU: it says nothing about any GPU."]
    for title, statuses in _SECTIONS.items():
        if rows := [f"  {finding}" for finding in findings if finding.status in statuses]:
            lines += ["", f"{title}:", *rows]
    counts = Counter(finding.status for finding in findings)
    scope = f", in {' and '.join(only)} alone" if only else ""
    lines += [
        "",
        f"{'FAILED' if counts['FAILED'] else 'Passed'}: {counts['passed']} checks passed and "
        f"{counts['FAILED']} failed{scope}. The results and the log are in {session.folder}.",
    ]
    return "\n".join(lines).lstrip() + "\n"
