import pytest

from jaxmoe import AllToAll
from tests.h100.topology import h100_mesh
from tests.speed.layers import temporary_bytes

pytestmark = pytest.mark.h100


def test_a_layer_s_memory_does_not_grow_with_expert_parallelism():
    # The default at expert=4 is the all-gather, which needs less than either: see figures.md.
    options = {"dtype": "bfloat16", "dispatch": AllToAll()}
    few, many = (
        temporary_bytes(h100_mesh(1, ways), 4096, 1024, 256, 256, 8, **options) for ways in (4, 64)
    )
    print(f"{few / 2**20:.0f} MiB, then {many / 2**20:.0f} MiB")
    assert many <= 1.25 * few
