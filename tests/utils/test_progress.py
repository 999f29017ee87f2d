"""The lines that a long task prints when there is no terminal."""

import queue

import pytest

from jaxmoe.experiments.run import display
from jaxmoe.utils import progress
from jaxmoe.utils.units import format_duration


def test_only_the_innermost_task_prints_and_it_gives_its_share(monkeypatch):
    lines = queue.SimpleQueue()
    monkeypatch.setattr(progress, "announce", lines.put)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)

    def until(text):
        return next(line for line in iter(lambda: lines.get(timeout=60), None) if text in line)

    with progress.heartbeat("starting"):
        with progress.progress("loading weights", 8, "parameters", "opening") as advance:
            assert until("loading").endswith(": opening")
            advance(2)
            line = until("25%")
            assert line.startswith("Still loading weights") and line.endswith(" s left")
            assert all("loading" in lines.get(timeout=60) for _ in range(3))
        assert until("starting").startswith("Still starting, after ")


def test_a_line_goes_to_standard_error_with_its_control_codes_escaped(capsys):
    progress.announce("a\x1b[2J")
    assert capsys.readouterr() == ("", "a\\x1b[2J\n")


def test_piped_steps_show_the_time_left_and_do_not_flood_the_log(monkeypatch, capsys):
    steps, pace, clock = 2000, 1.8, [0.0]
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(display, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with display.Display().progress(500, steps) as show:
        for step in range(501, steps + 1):
            clock[0] = 900 + step * pace  # the first step comes late
            show({"step": step, "loss": 1.0, "skipped": False})
    out, err = capsys.readouterr()
    first, *rest = err.splitlines()
    assert not out and "left" not in first and 10 < len(rest) < 25
    for line in rest:
        step = int(line.split()[1].partition("/")[0])
        assert line.endswith(f"  {format_duration((steps - step) * pace)} left")


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(45.2, "45 s"), (720, "12 min"), (3599, "1 h 0 min"), (12000, "3 h 20 min"), (2e5, "2 d 7 h")],
)
def test_a_duration_has_at_most_two_units(seconds, text):
    assert format_duration(seconds) == text
