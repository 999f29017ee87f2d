"""Each point of a sweep runs in a process of its own."""

import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest

from jaxmoe.experiments.sweep.process import Failure, call


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "timeout", "status", "reason"),
    [
        (lambda: time.sleep(600), 1, "timed out", "1 s; repeat the command with --retry"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 600, "out of memory", "SIGKILL"),
        (lambda: np.empty(2**60, np.uint8), 600, "out of memory", "MemoryError"),
        (lambda: 1 / 0, 600, "failed", "ZeroDivisionError"),
    ],
)
def test_how_a_process_ended_is_told(tmp_path, function, timeout, status, reason):
    with pytest.raises(Failure) as failure:
        call(function, timeout, tmp_path / "log")
    assert failure.value.status == status and reason in failure.value.reason


@pytest.mark.slow
def test_an_interrupted_process_gets_time_to_save(tmp_path):
    def work():
        stopped = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopped.set())
        print(os.environ["GREETING"])
        stopped.wait(600)
        (tmp_path / "saved").touch()

    def interrupt(line):
        if line == "ready":
            raise KeyboardInterrupt

    options = {"variables": {"GREETING": "ready"}, "relay": interrupt, "grace": 600}
    with pytest.raises(KeyboardInterrupt):
        call(work, None, tmp_path / "log", **options)
    assert (tmp_path / "saved").exists()


@pytest.mark.slow
def test_a_points_warning_reaches_the_user(tmp_path):
    with pytest.warns(UserWarning, match="changes nothing"):
        assert (
            call(lambda: warnings.warn("changes nothing", stacklevel=1) or 3, 600, tmp_path / "log")
            == 3
        )
