"""Function calls in a fresh process, with a time limit and a report of how the process ended."""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from jaxmoe.distributed.devices import request_devices, use_whole_gpus
from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.sweep.results import Status

# The child copies sys.path first, so that it finds the modules that the caller found.
_CHILD = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from jaxmoe.experiments.sweep.process import serve; serve(*sys.argv[1:4])"
)
_POLL_SECONDS = 0.5


class Failure(Exception):
    """The error for a call that gave no result, with the status for its row."""

    def __init__(self, status: Status, reason: str):
        super().__init__(status, reason)
        self.status, self.reason = status, reason


def call(
    function: Callable[[], Any],
    timeout: float | None,
    log: Path,
    cpu_devices: int | None = None,
    *,
    mesh: str | None = None,
    # By default no compile is cached, as a hit would hide the real compile time.
    variables: Mapping[str, str] = {"JAX_ENABLE_COMPILATION_CACHE": "false"},
    relay: Callable[[str], None] = lambda _: None,
    grace: float = 0,
) -> Any:
    """Return `function()` from a child process, or raise `Failure`.

    The child has the environment `variables`, and without accelerators the simulated devices that
    `mesh` needs. Its output goes to `log` and, a line at a time, to `relay`. Its warnings are
    raised again here. On Ctrl-C or at `timeout`, it gets `grace` seconds to save its work.
    """
    try:
        task = cloudpickle.dumps(function)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"The workload cannot be sent to another process: {error}. Have its functions refer "
            "to no open file, lock, mesh or device."
        ) from None
    # Unpickling runs code, so pickles stay in a private folder and out of the sweep's.
    with tempfile.TemporaryDirectory() as folder, log.open("wb") as output:
        Path(folder, "task").write_bytes(task)
        with subprocess.Popen(
            [sys.executable, "-c", _CHILD, folder, str(cpu_devices or ""), mesh or "", *sys.path],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, **variables, "PYTHONUNBUFFERED": "1"},
            start_new_session=True,  # Ctrl-C must end the sweep, not become a failed row
        ) as child:
            try:
                code = _wait(child, timeout or math.inf, log, relay)
            finally:
                _stop(child, grace)
        answer = Path(folder, "answer")
        if code or not answer.exists():
            raise _died(code, log)
        result, messages = pickle.loads(answer.read_bytes())
    for message in messages:
        warnings.warn(message, stacklevel=1)  # from one place, so that each is shown once
    if isinstance(result, Failure):
        raise result
    return result


def _wait(
    child: subprocess.Popen[bytes], timeout: float, log: Path, relay: Callable[[str], None]
) -> int:
    """Pass on the log's lines until the child ends, and return its status."""
    deadline, begun = time.monotonic() + timeout, b""
    with log.open("rb") as output:
        while child.returncode is None:
            if time.monotonic() > deadline:
                fix = "repeat the command with --retry and a longer --timeout"
                raise Failure("timed out", f"no result in {timeout:g} s; {fix}")
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
            *lines, begun = (begun + output.read()).split(b"\n")
            for line in lines:
                relay(line.decode(errors="replace"))
    return child.returncode


def _stop(child: subprocess.Popen[bytes], grace: float) -> None:
    try:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(grace)
    finally:  # a second Ctrl-C ends it at once
        child.kill()
        child.wait()


def serve(folder: str, cpu_devices: str, mesh: str) -> None:
    """Run the function that `call` left in `folder`, and write its result there."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    messages: list[str] = []
    show = warnings.showwarning

    def keep(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        if category is UserWarning:
            messages.append(str(message))
        show(message, category, *where, **more)

    def run() -> Any:
        # First, because unpickling an array starts JAX.
        use_whole_gpus()
        request_devices(int(cpu_devices) if cpu_devices else None, mesh or None)
        return pickle.loads(Path(folder, "task").read_bytes())()

    warnings.showwarning = keep
    result = attempt(run)
    Path(folder, "answer").write_bytes(pickle.dumps((result, messages)))
    sys.stdout.flush()
    os._exit(0)  # a normal exit could hang on a stuck device thread


def attempt(function: Callable[[], Any]) -> Any:
    """Return `function()`, or a `Failure` that says why there is no result."""
    try:
        return function()
    except Failure as failure:
        return failure
    except RunError as error:
        return Failure(
            "out of memory" if "RESOURCE_EXHAUSTED" in str(error) else "failed", str(error)
        )
    except UsageError as error:
        return Failure("invalid", str(error))
    except Exception as error:
        traceback.print_exc()
        full = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        return Failure("out of memory" if full else "failed", reason)


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the pipe closes, however the parent ended
    os._exit(1)


def _died(code: int, log: Path) -> Failure:
    if code == -signal.SIGKILL:
        return Failure("out of memory", "killed by SIGKILL, usually for lack of host memory")
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 4096, 0))
        last = file.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
    return Failure("failed", f"ended with {how}" + f": {last}" * bool(last))
