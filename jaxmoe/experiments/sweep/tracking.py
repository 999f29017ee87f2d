"""Sending a sweep's finished runs to a tracker that they were not trained with."""

from collections.abc import Sequence
from pathlib import Path

from jaxmoe.errors import some
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.folder.trackers import SERVICES, Service, read_states
from jaxmoe.experiments.sweep.runs import Point


def send_finished(points: Sequence[Point], folder: Path, tracker: str, say: Say) -> None:
    """Send what the service lacks of these runs, and name those that are left out."""
    sent, deleted = [], []
    for point in points:
        run, step = RunFolder(folder / point.run), point.outcome.last_step
        if not (run.metrics.is_file() and run.config.is_file()):
            deleted.append(point.run)
        elif read_states(run).get(tracker, {}).get("step", -1) >= step:
            sent.append(point.run)
        else:
            with Service(tracker, say) as service:
                service.open(run, step)
    if sent:
        say(f"Already sent to {SERVICES[tracker]}: {some(sent)}.")
    if deleted:
        say(f"Not sent to {SERVICES[tracker]}, as their files are gone: {some(deleted)}.")
