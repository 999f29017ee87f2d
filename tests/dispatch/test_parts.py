import pytest

from jaxmoe import AllToAll
from jaxmoe.dispatch.dispatchers import slot_rows
from jaxmoe.experiments.plan.trace import choosing_for


@pytest.mark.parametrize(("peers", "parts"), [(8, 1), (32, 2), (64, 2), (128, 1), (256, 1)])
def test_parts_leave_each_slot_near_its_margin(peers, parts):
    tokens, k = 4096, 8
    with choosing_for(cpu=False):
        assert AllToAll().count_parts(tokens, k, 256 // peers, peers) == parts
    rows = tokens * k // parts
    assert parts == 1 or peers * slot_rows(rows, peers, 0.25) <= 1.3 * rows
