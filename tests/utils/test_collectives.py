import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmoe.utils.collectives import Collective, collectives, peak_bytes

ROWS = ((0, 1, 2, 3), (4, 5, 6, 7))
COLUMNS = ((0, 4), (1, 5), (2, 6), (3, 7))
ALL = (tuple(range(8)),)


@pytest.fixture(scope="module")
def compiled():
    def exchange(x, _):
        return jnp.sin(lax.all_to_all(x, "expert", 0, 0, tiled=True)), None

    def regather(_, x):
        whole = jnp.sin(lax.all_gather(x, "data", tiled=True))
        return lax.psum_scatter(whole, "data", tiled=True)

    def body(x):
        x, _ = lax.scan(lambda x, _: lax.scan(exchange, x, length=3), x, length=5)
        return lax.fori_loop(0, lax.pmax(x[0, 0].astype(int), ("data", "expert")), regather, x)

    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "expert"))
    spec = P(("data", "expert"))
    step = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec))
    x = jax.ShapeDtypeStruct((64, 16), jnp.float32, sharding=NamedSharding(mesh, spec))
    return step.lower(x).compile()


def test_reads_a_real_program(compiled):
    found = collectives(compiled)
    assert found == [
        Collective("all-to-all", "f32", 512, ROWS, trips=15),
        Collective("all-reduce", "s32", 4, ALL),
        Collective("all-gather", "f32", 512, COLUMNS, dynamic=True),
        Collective("reduce-scatter", "f32", 1024, COLUMNS, dynamic=True),
    ]
    assert [c.axis(expert=4) for c in found] == ["expert", "both", "data", "data"]
    assert [c.sent for c in found] == [15 * 384, 7, 512, 512]


def test_names_the_context_and_the_pipeline(compiled):
    assert [c.open_ended for c in collectives(compiled)] == [False, False, True, True]

    def axis(groups, kind="all-to-all", **sizes):
        return Collective(kind, "f32", 4, groups).axis(**sizes)

    pairs = ((0, 1), (2, 3), (4, 5), (6, 7))
    assert axis(pairs, expert=4, context=2) == "context"
    assert axis(ROWS, expert=4, context=2) == axis(ROWS, expert=4, context=4) == "expert"
    assert axis(ROWS, expert=2, context=4) == "context"
    assert axis(COLUMNS, expert=2, pipeline=2) == "pipeline"
    assert axis(((0, 2), (1, 3), (4, 6), (5, 7)), expert=2, pipeline=2) == "data"
    assert axis(ALL, expert=2, pipeline=2) == "both"
    ring = tuple((rank, (rank + 2) % 8) for rank in range(8))
    assert axis(ring, "collective-permute", expert=2, pipeline=4) == "pipeline"


def test_peak_counts_temporaries(compiled):
    assert peak_bytes(compiled) >= 512 + 512 + 1024  # argument, result and the gathered rows


def module(*lines, before=""):
    body = "\n".join(f"  {line}" for line in ("%x = bf16[8,16]{1,0} parameter(0)", *lines))
    entry = f"ENTRY %main (x: bf16[8,16]) -> () {{\n{body}\n}}\n"
    return f"HloModule m, num_partitions=8\n\n{before}{entry}"


@pytest.mark.parametrize(
    ("notation", "groups"),
    [
        ("{}", ALL),
        ("{{0,4},{1,5},{2,6},{3,7}}", COLUMNS),
        ("[2,4]<=[8]", ROWS),
        ("[4,2]<=[2,4]T(1,0)", COLUMNS),
        ("mesh['d'=2,'e'=4] {'e'}", ROWS),
        ("mesh['d'=2,'e'=4] {'d'}", COLUMNS),
        ("mesh['d'=2,'e'=4] {'e','d'}", ((0, 4, 1, 5, 2, 6, 3, 7),)),
        ("mesh['a'=8] {'a':(1)2}", COLUMNS),
        ("mesh['a'=8] {'a':(2)4}", ROWS),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", COLUMNS),
        ("mesh['a'=4,'b'=2], device_ids=(0,4,1,5,2,6,3,7) {'b'}", COLUMNS),
    ],
)
def test_replica_group_notations(notation, groups):
    line = f"%y = bf16[8,16]{{1,0}} all-reduce(%x), replica_groups={notation}, channel_id=1"
    assert collectives(module(line))[0].groups == groups


def test_asynchronous_pairs_count_once():
    wrapped = (
        "%inner (p: bf16[8,16]) -> bf16[2,16] {\n  %p = bf16[8,16]{1,0} parameter(0)\n"
        "  ROOT %r = bf16[2,16]{1,0} reduce-scatter(%p), replica_groups=[2,4]<=[8]\n}\n\n"
    )
    text = module(
        "%n = s64[4]{0} constant({0, 1, 2, 3})",
        "%a = ((bf16[8,16]{1,0}, s64[4]{0}), (bf16[32,16]{1,0}, s64[16]{0})) "
        "all-gather-start(%x, %n), replica_groups=[2,4]<=[8]",
        "%b = (bf16[32,16]{1,0}, s64[16]{0}) all-gather-done(%a)",
        "%c = ((bf16[8,16]{1,0}), bf16[2,16]{1,0}) async-start(%x), calls=%inner",
        "%d = bf16[2,16]{1,0} async-done(%c), calls=%inner",
        "%e = ((bf16[8,16]{1,0}, /*index=5*/s64[4]{0}), bf16[8,16]{1,0}) "
        "ragged-all-to-all-start(%x, %x, %n, %n, %n, /*index=5*/%n), replica_groups={}",
        before=wrapped,
    )
    assert collectives(text) == [
        Collective("all-gather", "bf16+s64", 256 + 32, ROWS),
        Collective("reduce-scatter", "bf16", 256, ROWS),
        Collective("ragged-all-to-all", "bf16", 256, ALL),
    ]


def test_what_cannot_be_read_is_refused():
    with pytest.raises(ValueError, match="no ENTRY"):
        collectives(jax.jit(jnp.sin).lower(1.0).as_text())
    with pytest.raises(ValueError, match="Unknown notation"):
        collectives(module("%y = bf16[8,16]{1,0} all-reduce(%x), replica_groups=ring(8)"))
