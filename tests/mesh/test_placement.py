import json
import math
from pathlib import Path

import jax
import pytest

from jaxmoe import UsageError, make_mesh, placement
from jaxmoe.mesh import Grid, MeshShape, divisors, expert_axes, refine

CASES = json.loads(Path(__file__).with_name("placements.json").read_text())["cases"]


def test_placement_agrees_with_colossalai():
    for devices, expert, count, expected in CASES:
        try:
            placed = placement(count, make_mesh(-1, expert, devices=jax.devices()[:devices]))
            found = [placed.ep_size, placed.dp_size, placed.local_experts]
        except ValueError:
            found = None
        assert found == expected, (devices, expert, count)


@pytest.mark.parametrize(
    ("expert", "count", "holds", "replicas"),
    [(8, 16, [10, 11], [5]), (8, 2, [1], [1, 3, 5, 7]), (4, 8, [2, 3], [1, 5])],
)
def test_what_rank_five_holds(expert, count, holds, replicas):
    placed = placement(count, make_mesh(-1, expert))
    assert list(placed.experts_of(5)) == holds
    assert list(placed.replica_group(5)) == replicas
    assert set(placed.expert_group(5)) & set(replicas) == {5}


def test_refining_keeps_the_devices_and_spans_each_size():
    mesh = make_mesh(1, 8)
    fine = refine(mesh, [2, 8])
    assert list(fine.devices.flat) == list(mesh.devices.flat)
    assert [[fine.shape[a] for a in expert_axes(fine, n)] for n in (1, 2, 8)] == [[], [2], [4, 2]]


@pytest.mark.parametrize(
    "sizes", [(2, 4, 2, 2), (2, 4, 8, 1), (8, 1, 2, 2), (1, 8, 4, 1), (4, 2, 1, 4)]
)
def test_stages_rows_and_contexts_follow_the_line_of_devices(sizes):
    shape = MeshShape(*sizes)
    fine = refine(make_mesh(**shape.named()), [min(2, shape.expert)])
    grid = Grid.of(fine)
    assert MeshShape.of(fine) == shape
    assert list(fine.devices.flat) == jax.devices()
    assert grid.all == fine.axis_names

    def span(axes):
        return math.prod(fine.shape[name] for name in axes)

    assert (span(grid.stages), span(grid.context)) == (shape.pipeline, shape.context)
    assert span(expert_axes(fine, shape.expert)) == shape.expert


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: make_mesh(4, 4), "needs 16 devices, but there are 8.*--cpu-devices 16"),
        (lambda: make_mesh(0, 2), "data size must be a whole number of at least 1"),
        (lambda: make_mesh(-1, 3), "8 devices cannot be split by 3. Use 1, 2, 4 or 8"),
        (lambda: make_mesh(2, 2, context=8), "adds no devices.*context=1, 2 or 4"),
        (lambda: make_mesh(2, 3, context=2), "context=1, 3 or 6"),
        (lambda: make_mesh(4, 2, context=4, pipeline=4), "2 devices of a stage"),
        (lambda: make_mesh(2, 4, pipeline=4), "divide data=2. Use pipeline=1 or 2"),
        (lambda: make_mesh(2, 4, context=-1), "context size must be a whole number"),
        (lambda: refine(make_mesh(1, 6, context=2), [3]), "split 3 ways.*context=2"),
        (lambda: make_mesh(-1, -1), "Only one"),
        (lambda: placement(60, make_mesh(1, 8)), "With 8 devices use expert=1, 2 or 4"),
        (lambda: placement(4, jax.make_mesh((2, 2), ("data", "model"))), "'model' of size 2"),
        (lambda: refine(make_mesh(1, 6), [2, 3]), "2 ways and 3 ways"),
        (lambda: refine(jax.make_mesh((2, 2), ("expert", "data")), [2]), "must come first"),
    ],
)
def test_impossible_requests_name_the_fix(attempt, message):
    with pytest.raises(UsageError, match=message):
        attempt()


def test_divisors_of_small_and_huge_numbers():
    assert [divisors(n) for n in (1, 12, 36)] == [
        [1],
        [1, 2, 3, 4, 6, 12],
        [1, 2, 3, 4, 6, 9, 12, 18, 36],
    ]
    assert divisors(2**31 - 1) == [1, 2**31 - 1]
