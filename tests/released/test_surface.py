"""A program written against the release keeps working."""

import json
from pathlib import Path

import pytest

from jaxmoe.experiments.config import Config
from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
# The release documented every field of the state but `step` as private.
PRIVATE = {f"jaxmoe.TrainState.{name}" for name in ("working", "rest", "__init__")}
PRIVATE.add("jaxmoe.routing.Router.__init__")  # only the stub that typing.Protocol adds


def breaks(old, new):
    """Whether a call that suits the arguments `old` fails, or means another thing, with `new`."""

    def by_position(arguments):
        positional = arguments[: arguments.index("*")] if "*" in arguments else arguments
        return [argument.partition("=")[0] for argument in positional if argument != "**"]

    before, after = (dict(a.partition("=")[::2] for a in each if a != "*") for each in (old, new))
    moved = by_position(old) != by_position(new)[: len(by_position(old))]
    changed = any(
        name not in after or default not in ("", after[name]) for name, default in before.items()
    )
    required = any(not after[name] for name in after.keys() - before.keys() - {"**"})
    return moved or changed or required


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("a, b=1, c=2, *, k=3, more=4", False),
        ("a=0, b=1, k=3", False),
        ("a, c=2, b=1, *, k=3", True),
        ("a, *, b=1, k=3", True),
        ("a, b=2, *, k=3", True),
        ("a, b=1", True),
        ("a, b=1, *, k=3, more", True),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert breaks(["a", "b=1", "*", "k=3"], new.split(", ")) == broken


def test_released_names_and_arguments():
    names = RELEASED["names"]
    today = {member: found for name in names for member, found in surface.describe(name).items()}
    broken = {
        member: today.get(member, "gone")
        for member, old in RELEASED["members"].items()
        if member not in PRIVATE
        if member not in today or (old and breaks(old.split(", "), today[member] or []))
    }
    assert broken == {}


def test_released_flags_and_config_keys():
    assert set(RELEASED["flags"]) - set(surface.flags()) == set()
    assert set(RELEASED["config"]) - set(surface.config_keys(Config)) == set()
