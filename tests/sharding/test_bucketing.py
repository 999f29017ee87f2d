import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmoe.errors import UsageError
from jaxmoe.sharding.bucketing import Buckets, Chunks, PerTensor

UPSTREAM = json.loads((Path(__file__).parents[1] / "training" / "upstream.json").read_text())[
    "chunks"
]
SIZES = st.lists(st.integers(0, 60), max_size=30)
SEARCHES = ["simple", "minimum_waste", "optimal"]


@pytest.mark.parametrize("case", UPSTREAM, ids=lambda case: case["search"])
def test_chunks_match_elixir(case):
    params = case["params"]
    if case["search"] == "simple":
        chunks = Chunks("simple", split_number=params["split_number"])
    elif "element_bytes" in params:  # recorded with Elixir's own range of sizes
        chunks = Chunks("minimum_waste")
    else:
        chunks = Chunks("minimum_waste", min_bytes=params["min_size"], step_bytes=params["step"])
    itemsize = params.get("element_bytes", 1)
    plan = chunks.plan(case["sizes"], itemsize=itemsize, group_size=params["group_size"])
    assert list(map(list, plan.groups)) == case["groups"]
    assert plan.chunk_size == case["chunk_size"]


def test_buckets_fill_from_the_last_tensor_and_a_large_one_travels_alone():
    plan = Buckets(40).plan([3, 4, 50, 2, 5, 5], itemsize=4, group_size=8)
    assert plan == (((5, 4), (3,), (2,), (1, 0)), None)


@given(SIZES, st.integers(1, 400))
def test_buckets_are_as_full_as_the_limit_allows(sizes, limit):
    groups = Buckets(limit).plan(sizes, itemsize=2, group_size=4).groups
    assert [i for group in groups for i in group] == list(range(len(sizes)))[::-1]
    for group in groups:
        used = 2 * sum(sizes[i] for i in group)
        assert used <= limit or len(group) == 1
        assert group[-1] == 0 or used + 2 * sizes[group[-1] - 1] > limit


@given(SIZES)
def test_per_tensor_shares_nothing(sizes):
    groups = PerTensor().plan(sizes, itemsize=4, group_size=2).groups
    assert groups == tuple((i,) for i in range(len(sizes)))


@given(SIZES, st.sampled_from(SEARCHES), st.integers(1, 8), st.integers(1, 99), st.integers(0, 999))
def test_chunks_hold_every_tensor_once_and_split_evenly(sizes, search, devices, least, cache):
    chunks = Chunks(search, **{"split_number": 4} if search == "simple" else {"min_bytes": least})
    plan = chunks.plan(sizes, itemsize=4, group_size=devices, cache_bytes=cache)
    assert [i for group in plan.groups for i in group] == list(range(len(sizes)))
    assert all(sum(sizes[i] for i in group) <= plan.chunk_size for group in plan.groups)
    assert plan.chunk_size % devices == 0


def gathered_elements(sizes, chunk_size, cache_bytes):
    """Play a forward and a backward pass against a cache that evicts the farthest next use."""
    chunks, room = 0, -1
    for size in sizes:
        if size > room:
            chunks, room = chunks + 1, chunk_size
        room -= size
    trace = [*range(chunks), *reversed(range(chunks))]
    cache, misses = set(), 0
    for now, chunk in enumerate(trace):
        if chunk not in cache:
            misses += 1
            if cache and (len(cache) + 1) * chunk_size > cache_bytes:
                cache.remove(max(cache, key=[*trace[now:], *cache].index))
            if chunk_size <= cache_bytes:
                cache.add(chunk)
    return misses * chunk_size


@given(st.lists(st.integers(20, 64), min_size=4, max_size=20), st.integers(0, 600))
def test_the_optimal_search_gathers_least(sizes, cache_bytes):
    chunks = Chunks("optimal", min_bytes=64, step_bytes=4)
    plan = chunks.plan(sizes, itemsize=1, group_size=1, cache_bytes=cache_bytes)
    best = min(range(64, 193, 4), key=lambda size: gathered_elements(sizes, size, cache_bytes))
    assert plan.chunk_size == best


def test_only_the_optimal_search_goes_by_first_use():
    packings = [PerTensor(), Buckets(), *map(Chunks, SEARCHES)]
    assert [packing.by_first_use for packing in packings] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Buckets(0), "max_bytes"),
        (lambda: Chunks("best"), "'simple', 'minimum_waste' or 'optimal'"),
        (lambda: Chunks(split_number=0), "split_number"),
        (lambda: Chunks(min_bytes=-1), "min_bytes"),
        (
            lambda: Chunks("optimal", step_bytes=1).plan([10**9] * 9, itemsize=2, group_size=2),
            "chunk sizes to try",
        ),
    ],
)
def test_refuses_nonsense(make, message):
    with pytest.raises(UsageError, match=message):
        make()
