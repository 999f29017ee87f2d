"""Trackers, which get each step's scalars, and sending those to Weights & Biases or MLflow."""

import itertools
import json
import math
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, Self

from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.config.loading import dotted_items, parse_toml
from jaxmoe.experiments.folder.clients import Row
from jaxmoe.experiments.folder.files import RunFolder
from jaxmoe.routing import imbalance
from jaxmoe.utils.files import write_atomically
from jaxmoe.utils.progress import heartbeat

TRACKED_RUN = "tracked_run.json"  # a run's id at each service, and the last step that was sent
SERVICES = {"wandb": "Weights & Biases", "mlflow": "MLflow"}
SEND_SECONDS = 2  # between batches, and before the first retry
MAX_RETRY_SECONDS = 300
CLOSE_SECONDS = 30  # how long a run that has ended waits for a service that makes no progress
QUEUED_ROWS = 10_000  # any more are read back from metrics.jsonl
_BATCH_ROWS = 200


class Tracker(Protocol):
    """A place that shows a run's curves."""

    def open(self, folder: RunFolder, step: int) -> None:
        """Begin or continue a run, whose `metrics.jsonl` ends at `step`."""

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """Add a step, once its row is in `metrics.jsonl`."""


def scalars_of(row: Mapping[str, Any]) -> dict[str, float]:
    """Select the numbers of a row of metrics. In the file, null stands for NaN."""
    scalars = {
        key: math.nan if value is None else float(value)
        for key, value in row.items()
        if key != "step" and isinstance(value, int | float | None)
    }
    return scalars | ({"imbalance": imbalance(row["load"])} if "load" in row else {})


class _State(BaseModel, extra="allow"):
    id: str
    step: NonNegativeInt


def read_states(folder: RunFolder) -> dict[str, Any]:
    """Read the ids of the tracked runs. Without them, a new one gets all the rows."""
    with suppress(OSError, ValueError):
        text = (folder.path / TRACKED_RUN).read_bytes()
        states = TypeAdapter(dict[str, _State]).validate_json(text)
        return {name: state.model_dump() for name, state in states.items()}
    return {}


class Service:
    """A tracker that sends to Weights & Biases or MLflow, and never holds the training up.

    Creating it checks the package and the login. A thread then feeds the client's process, which
    it starts again after any failure. Whatever the service lacks is read from `metrics.jsonl`.

    Attributes:
        interrupted: Set it if a signal has stopped the run, so that it is not marked as finished.
    """

    def __init__(self, name: str, say: Callable[[str], None]) -> None:
        self.interrupted = False
        self._name, self._title, self._say = name, SERVICES[name], say
        self._queue: deque[Row] = deque(maxlen=QUEUED_ROWS)
        self._client: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._status, self._where = "", ""
        self._is_closed = self._is_failing = False
        try:
            with heartbeat(f"connecting to {self._title}"):
                self._connect()
        except BaseException as error:
            self._disconnect()
            if isinstance(error, RunError):
                raise UsageError(f'tracker = "{name}" cannot be used. {error}') from None
            raise

    def open(self, folder: RunFolder, step: int) -> None:
        self._folder, self._logged, self._sent = folder, step, step
        self._config = dict(dotted_items(parse_toml(folder.config.read_text("utf-8"))))
        self._thread = threading.Thread(target=self._send, name="jaxmoe_tracker", daemon=True)
        self._thread.start()

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        self._queue.append((step, time.time(), dict(scalars)))
        self._logged = step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Send the rest and the run's status, for as long as that makes progress."""
        killed = self.interrupted or kind is KeyboardInterrupt
        self._status = "killed" if killed else "failed" if kind else "finished"
        self._ended.set()
        try:
            sent = None
            with heartbeat(f"sending to {self._title}"):
                while self._thread and self._thread.is_alive() and sent != self._sent:
                    sent = self._sent
                    self._thread.join(CLOSE_SECONDS)
            if self._thread and not self._is_closed:
                self._say(
                    f"{self._title} may lack some steps, which {self._folder.metrics} has. "
                    "--resume sends them, even once the run is finished."
                )
        finally:
            self._is_failing = True  # so that the thread does not report its client's end
            self._disconnect()

    def _send(self) -> None:
        """Send until the run has ended, with longer and longer waits after failures."""
        for attempt in itertools.count():
            try:
                if attempt:
                    self._connect()
                return self._session()
            except (RunError, UsageError, OSError) as error:
                self._disconnect()
                if not self._is_failing:
                    self._say(f"Cannot send to {self._title}, and will try again. {error}")
                self._is_failing = True
            if self._ended.is_set():
                return
            self._ended.wait(min(SEND_SECONDS * 2 ** min(attempt, 16), MAX_RETRY_SECONDS))

    def _session(self) -> None:
        path, states = self._folder.path.absolute(), read_states(self._folder)
        name = f"{path.parent.name}/{path.name}"
        opened = self._ask("open", states.get(self._name, {}), str(path), name, self._config)
        self._sent = min(self._sent, opened["state"]["step"])

        def save() -> None:
            states[self._name] = opened["state"] | {"step": self._sent}
            write_atomically(path / TRACKED_RUN, json.dumps(states))

        save()
        if self._where != opened["where"]:
            self._where = opened["where"]
            self._say(f"Sending the metrics to {self._title}: {self._where}")
        while True:
            ended, rows = self._ended.wait(SEND_SECONDS), self._unsent()
            while batch := list(itertools.islice(rows, _BATCH_ROWS)):
                self._ask("log", batch)
                self._sent, self._is_failing = batch[-1][0], False
                save()
            if ended:
                self._ask("close", self._status)
                self._is_closed = True
                return

    def _unsent(self) -> Iterator[Row]:
        """Yield the rows after the last one that was sent."""
        sent, logged = self._sent, self._logged
        queued = [self._queue.popleft() for _ in range(len(self._queue))]
        first = queued[0][0] if queued else logged + 1
        for row in self._folder.read_metrics() if first > sent + 1 else ():
            if row["step"] >= first:
                break
            if row["step"] > sent:
                yield row["step"], time.time(), scalars_of(row)
        yield from (row for row in queued if row[0] > sent)

    def _connect(self) -> None:
        self._client = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("clients.py"), self._name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the run to handle, and no prompt has a terminal
        )
        self._ask("connect")

    def _disconnect(self) -> None:
        if client := self._client:
            client.kill()
            with suppress(OSError), client:  # closes its pipes and waits
                pass

    def _ask(self, *request: Any) -> Any:
        client, reply = self._client, {"error": "Its client's process has ended."}
        assert client and client.stdin and client.stdout
        with suppress(OSError, ValueError):  # the pipes are closed, or the reply is empty
            client.stdin.write(json.dumps(request).encode() + b"\n")
            client.stdin.flush()
            reply = json.loads(client.stdout.readline())
        if "error" in reply:
            raise RunError(reply["error"])
        return reply["result"]
