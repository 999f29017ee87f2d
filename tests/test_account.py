"""The arithmetic of `make roofline`, on a small literal HLO program."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.flops import attention_flops
from benchmarks.roofline.job import PartRows
from benchmarks.roofline.timeline import ASSUMED, Rates, Timeline
from jaxmoe.experiments.hardware import H100_RATES, PROFILES
from jaxmoe.experiments.plan import timing
from jaxmoe.utils import hlo

# It sends 400 bytes, and meanwhile reads and writes 800.
PROGRAM = """HloModule m, num_partitions=2
ENTRY %main (x: f32[100]) -> f32[200] {
  %x = f32[100]{0} parameter(0)
  %start = (f32[100]{0}, f32[200]{0}) all-gather-start(%x), replica_groups={{0,1}}, dimensions={0}
  %y = f32[100]{0} negate(%x)
  ROOT %done = f32[200]{0} all-gather-done(%start)
}
"""


@pytest.mark.parametrize(("link", "seconds"), [(400, 8 + 1 / 4), (40, 8 + 10 / 4), (20, 20)])
def test_a_kernel_is_slower_for_as_long_as_a_collective_runs(link, seconds):
    rates = Rates({"dense": 1, "memory": 100, "link": link}, nccl_share=1 / 4)
    job = SimpleNamespace(exchange=PartRows(1, 1), document=1)
    events = Timeline(hlo.parse(PROGRAM), job, rates).run()
    assert sum(event.seconds for event in events) == pytest.approx(seconds)


# It fetches 400 bytes from the host, and meanwhile reads and writes 800.
FETCH = """HloModule m
%slice (p: f32[3,100], at: s32[]) -> f32[1,100] {
  %p = f32[3,100]{1,0:S(5)} parameter(0)
  %at = s32[] parameter(1)
  ROOT %block = f32[1,100]{1,0} dynamic-slice(%p, %at, %at)
}
ENTRY %main (w: f32[3,100], i: s32[], x: f32[100]) -> f32[1,100] {
  %w = f32[3,100]{1,0:S(5)} parameter(0)
  %i = s32[] parameter(1)
  %x = f32[100]{0} parameter(2)
  %start = ((f32[3,100]{1,0:S(5)}, s32[]), f32[1,100]{1,0}) fusion-start(%w, %i), calls=%slice
  %y = f32[100]{0} negate(%x)
  ROOT %done = f32[1,100]{1,0} fusion-done(%start)
}
"""


@pytest.mark.parametrize(("host", "seconds"), [(400, 8), (20, 20)])
def test_a_fetch_costs_only_the_time_that_kernels_do_not_hide(host, seconds):
    rates = Rates({"dense": 1, "memory": 100, "host": host})
    job = SimpleNamespace(exchange=PartRows(1, 1), document=1)
    events = Timeline(hlo.parse(FETCH), job, rates).run()
    assert sum(event.seconds for event in events) == pytest.approx(seconds)


@pytest.mark.parametrize("window", [None, 4])
def test_attention_counts_six_products_for_each_visible_pair(window):
    segments = np.random.default_rng(0).integers(3, size=(2, 19))
    distance = np.arange(19)[:, None] - np.arange(19)
    visible = (segments[:, :, None] == segments[:, None]) & (distance >= 0)
    pairs = np.count_nonzero(visible & (distance < (window or 19)))
    assert attention_flops(segments, 5, 12, 8, window) == pairs * 5 * 2 * (3 * 12 + 3 * 8)


def test_the_planner_assumes_the_account_s_rates():
    planned, rates = timing.Rates.of(PROFILES["h100"], "bf16"), ASSUMED.kernels
    names = "dense", "triton forward", "triton backward", "memory", "link"
    ours = planned.matmuls, planned.attention, planned.attention_backward, planned.memory
    assert (*ours, planned.link) == pytest.approx([rates[name] for name in names])
    experts = [rate for name, rate in H100_RATES.items() if name.startswith("experts")]
    assert min(experts) < planned.experts < max(experts)
